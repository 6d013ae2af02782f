"""The recorded guard results of the workspace and of one submission."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from engine.report.accesses import AccessSummary, list_accesses
from engine.report.dependencies import SubmissionProvenance
from engine.report.path_redaction import strip_directories
from engine.workspace.access_control import FingerprintCoverage, get_fingerprint_coverage
from engine.workspace.audit import NO_REAL_POINTS
from engine.workspace.lineage_check import LineageCheck
from guards.frame_ids import FrameIds
from guards.gate import Gate
from guards.track import FRAMES
from ledger.guard_log import FAILURE_PREFIX, make_self_test_check
from ledger.submissions import Submission
from ledger.transaction import Transaction


class GuardCheckSummary(msgspec.Struct, frozen=True):
    subject: str
    guard: str
    passed: bool | None  # the latest result; None if none is recorded
    stale: bool = False  # the margin or the fingerprints changed after the check


class GuardResults(msgspec.Struct, frozen=True):
    margin: int  # the current setting
    nearest_allowed: int | None  # the minimum id distance between a used frame and a forbidden one
    coverage: FingerprintCoverage
    self_tests: int  # number of fingerprint sets that passed the self-test
    refused: list[AccessSummary]
    checks: list[GuardCheckSummary]  # on the submission and its dependencies
    failures: list[str]  # in the whole workspace, even if a later check passed
    refused_parts: dict[str, str] = {}  # the cause, by refused part of the submission


class LineageVerdict(NamedTuple):
    """The lineage check's result for a submission. It is computed outside any ledger transaction."""

    refused_parts: dict[str, str]
    contaminated: set[str]  # digests of frames and datasets that contain or derive from real points


def get_lineage_verdict(check: LineageCheck, submission: Submission | None) -> LineageVerdict:
    refused_parts = check.find_refusals(submission) if submission else {}
    return LineageVerdict(refused_parts, check.get_contaminated_digests(submission) if submission else set())


def collect_guard_results(
    check: LineageCheck,
    ledger: Transaction,
    submission: Submission | None,
    provenance: SubmissionProvenance,
    verdict: LineageVerdict,
) -> GuardResults:
    self_test = make_self_test_check("")
    ((self_test_count,),) = ledger.fetch_rows(
        "SELECT count(DISTINCT subject) FROM guard_checks WHERE guard = ? AND result = ?",
        self_test.guard,
        self_test.result,
    )
    failures = ledger.fetch_rows(
        "SELECT guard, result FROM guard_checks WHERE starts_with(result, ?) "
        "GROUP BY ALL ORDER BY min(created_at)",
        FAILURE_PREFIX,
    )
    return GuardResults(
        check.workspace.config.margin,
        _compute_min_forbidden_distance(ledger, check.gate.ids),
        get_fingerprint_coverage(check.workspace),
        self_test_count,
        list_accesses(ledger, allowed=False),
        list(_iter_checks(ledger, check.gate, submission, provenance, verdict)) if submission else [],
        [strip_directories(f"{guard}: {result.removeprefix(FAILURE_PREFIX)}") for guard, result in failures],
        {part: strip_directories(cause) for part, cause in verdict.refused_parts.items()},
    )


def _iter_checks(
    ledger: Transaction,
    gate: Gate,
    submission: Submission,
    provenance: SubmissionProvenance,
    verdict: LineageVerdict,
) -> Iterator[GuardCheckSummary]:
    for guard in ("valid archive", "byte identity"):
        yield _find_latest_check(ledger, "The zip", guard, submission.zip_sha256, None)
    datasets = ((f"'{dataset.source}'", dataset.digest) for dataset in provenance.training)
    for label, digest in (("Its frames", submission.parts[FRAMES].id), *datasets):
        if digest in verdict.contaminated:
            yield GuardCheckSummary(label, NO_REAL_POINTS, False)
        else:
            yield _find_latest_check(ledger, label, NO_REAL_POINTS, digest, gate.version)
    for dependency in provenance.real:
        check = _find_latest_check(
            ledger,
            f"'{dependency.source}'",
            "source passes the gate",
            dependency.digest,
            gate.forbidden_version,
        )
        # A real source may have no source-level check, because the gate checks each read.
        if check.passed is not None:
            yield check


def _find_latest_check(
    ledger: Transaction, label: str, guard: str, subject: str, version: str | None
) -> GuardCheckSummary:
    """Return the latest recorded check, preferring checks against the current gate `version`."""
    rows = ledger.fetch_rows(
        "SELECT result, against FROM guard_checks WHERE guard = ? AND subject = ? "
        "ORDER BY against IS NOT DISTINCT FROM ? DESC, created_at DESC",
        guard,
        subject,
        version or "",
    )
    for result, checked_version in rows[:1]:
        return GuardCheckSummary(
            label, guard, not result.startswith(FAILURE_PREFIX), version not in (None, checked_version)
        )
    return GuardCheckSummary(label, guard, None)


def _compute_min_forbidden_distance(ledger: Transaction, frame_ids: FrameIds) -> int | None:
    """Return the minimum id distance between an allowed frame and a forbidden one.

    The configured margin can be edited, so this is computed from the access log. It excludes
    fingerprinting and the permitted uses of test frames.
    """
    rows = ledger.fetch_rows(
        "SELECT DISTINCT frame, purpose IN ('inference', 'post-processing') FROM frame_accesses "
        "WHERE allowed AND purpose <> 'fingerprinting'"
    )
    frames = {
        frame_ids.try_parse(name)
        for name, is_test_purpose in rows
        if not (is_test_purpose and frame_ids.find_test_id(name))
    }
    return min(
        (nearest[0] for frame in frames if frame and (nearest := frame_ids.find_nearest_forbidden(frame))),
        default=None,
    )
