"""Records of the files that `engine detect` wrote, so that imported boxes keep their lineage."""

import msgspec

from ledger.guard_log import GuardCheck, add_checks, has_check
from ledger.transaction import Transaction, as_json

_GUARD = "detector passes the gate"


class DetectOutput(msgspec.Struct, frozen=True):
    checkpoint: str  # the file name
    inputs: dict[str, str]  # the checkpoint's inputs
    sample: list[list[float]]  # from guards.box_samples


def add_detect_output(ledger: Transaction, sha256: str, output: DetectOutput) -> None:
    """Record `output` for the predictions file with digest `sha256`, unless it is already recorded."""
    if not has_check(ledger, check := GuardCheck(_GUARD, sha256, as_json(output), "passed")):
        add_checks(ledger, [check])


def get_detect_outputs(ledger: Transaction) -> list[DetectOutput]:
    rows = ledger.fetch_rows("SELECT against FROM guard_checks WHERE guard = ? ORDER BY created_at", _GUARD)
    return [msgspec.json.decode(row, type=DetectOutput) for (row,) in rows]
