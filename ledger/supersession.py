"""Supersession: marking a record as invalid, with a reason. The record is not deleted."""

from typing import Literal

from guards.errors import InputError, suggest_closest_match
from guards.track import Track
from ledger.history import History, update_attributions
from ledger.transaction import Transaction

RecordKind = Literal["source", "submission", "upload", "fingerprints", "analysis"]
_CURRENT_RECORD_QUERIES = {
    "source": "SELECT name, id FROM current_sources",
    "submission": "SELECT name, id FROM current_submissions",
    "upload": "SELECT id::VARCHAR, id FROM quota_uploads",
    "analysis": "SELECT id::VARCHAR, id FROM analyses ANTI JOIN superseded_analyses ON id = analysis_id",
    "fingerprints": (
        "SELECT name, id FROM sources WHERE kind = 'real' AND id NOT IN (SELECT id FROM current_sources) "
        "AND id NOT IN (SELECT record_id FROM supersessions WHERE kind = 'fingerprints')"
    ),
}


def supersede_record(ledger: Transaction, track: Track, kind: RecordKind, name: str, reason: str) -> History:
    """Supersede a record, and update the attributions.

    `name` is a number for an upload or an analysis. For `fingerprints`, it is a superseded real source.
    """
    mark_superseded(ledger, kind, name, reason)
    return update_attributions(ledger, track)


def mark_superseded(ledger: Transaction, kind: RecordKind, name: str, reason: str) -> None:
    if not reason.strip():
        raise InputError("The reason is empty. Say what was wrong with the record.")
    id_by_name = dict(ledger.fetch_rows(_CURRENT_RECORD_QUERIES[kind]))
    if name not in id_by_name:
        subject = "superseded real source" if kind == "fingerprints" else f"current {kind}"
        raise InputError(f"There is no {subject} '{name}'. {suggest_closest_match(name, id_by_name)}")
    if kind == "analysis":  # the first schema restricts `supersessions.kind` to the other kinds
        ledger.append_rows("superseded_analyses", [{"analysis_id": id_by_name[name], "reason": reason}])
    else:
        ledger.append_rows("supersessions", [{"kind": kind, "record_id": id_by_name[name], "reason": reason}])
