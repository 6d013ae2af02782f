"""The guards' records: real-frame accesses, fingerprint sets and completed checks."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import msgspec

from ledger.transaction import Transaction

FAILURE_PREFIX = "failed: "


class StoredFingerprints(NamedTuple):
    object: str
    forbidden: bool
    source_id: int | None
    frames: list[str]
    sizes: list[int]
    stride: int


class GuardCheck(NamedTuple):
    guard: str
    subject: str
    against: str | None  # what `subject` was checked against, such as a gate version
    result: str


def make_self_test_check(fingerprints: str) -> GuardCheck:
    return GuardCheck("fingerprint self-test", fingerprints, None, "passed")


def add_accesses(ledger: Transaction, accesses: Iterable[Mapping[str, Any]]) -> None:
    ledger.append_rows("frame_accesses", list(accesses))


def add_checks(ledger: Transaction, checks: Iterable[GuardCheck]) -> None:
    ledger.append_rows("guard_checks", [check._asdict() for check in checks])


def has_check(ledger: Transaction, check: GuardCheck) -> bool:
    query = "SELECT 1 FROM guard_checks WHERE guard = ? AND subject = ? AND against = ? AND result = ?"
    return bool(ledger.fetch_rows(query, *check))


def get_check_result(ledger: Transaction, check: GuardCheck) -> str | None:
    """Return the latest result for the guard, subject and version of `check`."""
    query = (
        "SELECT arg_max(result, created_at) FROM guard_checks WHERE guard = ? AND subject = ? AND against = ?"
    )
    result: str | None = ledger.fetch_rows(query, check.guard, check.subject, check.against)[0][0]
    return result


def get_failed_subjects(ledger: Transaction, guard: str) -> set[str]:
    """Return the subjects whose latest check by `guard` failed."""
    query = "SELECT subject FROM guard_checks WHERE guard = ? GROUP BY subject "
    return {
        row[0] for row in ledger.fetch_rows(query + "HAVING arg_max(result, created_at) <> 'passed'", guard)
    }


def add_fingerprints(ledger: Transaction, fingerprints: StoredFingerprints) -> None:
    if fingerprints not in get_current_fingerprints(ledger):
        ledger.append_rows("fingerprint_sets", [fingerprints._asdict()])


def get_current_fingerprints(ledger: Transaction) -> list[StoredFingerprints]:
    """Return the fingerprint sets in force. Superseding a source does not withdraw its fingerprints."""
    rows = ledger.fetch_rows(
        "SELECT object, forbidden, source_id, frames, sizes, stride FROM fingerprint_sets "
        "WHERE forbidden "
        "OR source_id NOT IN (SELECT record_id FROM supersessions WHERE kind = 'fingerprints') "
        "ORDER BY created_at"
    )
    return [
        StoredFingerprints(
            name, forbidden, source, msgspec.json.decode(frames), msgspec.json.decode(sizes), stride
        )
        for name, forbidden, source, frames, sizes, stride in rows
    ]


def get_failure_causes(ledger: Transaction, guard: str, subject: str) -> dict[str, str]:
    """Return the causes of the subject's failures, keyed by the version that it was checked against.

    A later pass clears a failure. So does withdrawing fingerprints, which may have caused it.
    """
    query = """
        WITH checks AS (SELECT * FROM guard_checks WHERE guard = ? AND subject = ?)
        SELECT against, result FROM checks WHERE starts_with(result, ?) AND created_at > ALL (
            SELECT created_at FROM checks WHERE result = 'passed'
            UNION ALL SELECT created_at FROM supersessions WHERE kind = 'fingerprints'
        )"""
    return {
        against: text.removeprefix(FAILURE_PREFIX)
        for against, text in ledger.fetch_rows(query, guard, subject, FAILURE_PREFIX)
    }
