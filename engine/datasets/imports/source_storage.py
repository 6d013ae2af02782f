"""The result type of the imports, and the transaction that records a source."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from engine.workspace.workspace import Workspace
from ledger.guard_log import StoredFingerprints, add_checks, add_fingerprints, make_self_test_check
from ledger.source_details import SourceDetails, SourceKind
from ledger.sources import SourceFile, add_source


class ImportResult(msgspec.Struct, frozen=True):
    name: str
    kind: str
    new: bool  # False if the same content was already imported under this name
    counts: dict[str, int]
    notes: list[str] = []


def save_source(
    workspace: Workspace,
    name: str,
    kind: SourceKind,
    origin: Path,
    files: Sequence[SourceFile],
    details: SourceDetails,
    fingerprints: StoredFingerprints | None = None,
) -> bool:
    """Record a source whose objects are already in the store, and return whether it is new."""
    with workspace.database.write() as ledger:
        source, is_new = add_source(
            ledger, name, kind, workspace.to_recorded_path(origin.resolve()), files, details
        )
        if is_new and fingerprints:
            add_fingerprints(ledger, fingerprints._replace(source_id=source.id))
            add_checks(ledger, [make_self_test_check(fingerprints.object)])
    return is_new
