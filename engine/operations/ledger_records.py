"""The history, query, integrity and findings operations on a workspace's ledger."""

from collections.abc import Sequence
from datetime import date
from typing import Any

import msgspec

from engine.submission.results.best_parts import find_best_parts
from engine.submission.results.drafts import DraftUpdater
from engine.submission.results.upload_scores import compute_upload_scores
from engine.utils.arguments import to_name_list
from engine.workspace.lineage_check import open_lineage_check
from engine.workspace.workspace import Workspace
from guards.score_formula import MEAN_AP, get_server_decimals
from ledger import findings, integrity, queries, supersession
from ledger.findings import Finding
from ledger.predefined_queries import build_predefined_query


class HistoryRow(msgspec.Struct, frozen=True):
    """One upload, or a submission that has none."""

    submission: str
    base: str | None
    state: str  # awaiting, scored, invalid or rejected
    upload: int | None = None
    uploaded_on: date | None = None
    score_combined: float | None = None
    mean_ap: float | None = msgspec.field(name=MEAN_AP, default=None)
    score_realism: float | None = None


class SupersedeResult(msgspec.Struct, frozen=True):
    kind: str
    name: str
    reason: str
    notes: list[str]  # about the drafted findings that changed as a result


class Retraction(Finding, frozen=True, kw_only=True):
    resting: list[findings.FindingDependent]  # the records that depend on the finding

    @property
    def notes(self) -> list[str]:
        return findings.describe_dependents(self.resting) or [f"Nothing depends on finding {self.number}."]


def history(workspace: Workspace) -> list[HistoryRow]:
    """Return one row per upload, then one per submission that awaits a score."""
    ledger_history = workspace.load_history()
    names = {submission.id: submission.name for submission in ledger_history.submissions.values()}
    rows = [
        HistoryRow(
            upload.submission.name,
            names.get(upload.submission.base_id or 0),
            "rejected"
            if upload.rejection
            else "invalid"
            if ledger_history.control_mismatches[upload.id]
            else "scored",
            upload.id,
            upload.uploaded_on,
            *(
                score and round(score, get_server_decimals(MEAN_AP))
                for score in compute_upload_scores(ledger_history, upload)
            ),
        )
        for upload in ledger_history.uploads
    ]
    return rows + [
        HistoryRow(submission.name, names.get(submission.base_id or 0), "awaiting")
        for submission in ledger_history.list_unrecorded_submissions()
    ]


def sql(workspace: Workspace, query: str) -> list[dict[str, Any]]:
    """Run one read-only SELECT statement, and return its rows."""
    return queries.run_query(
        workspace.database, workspace.store, workspace.track, query, queries.fetch_json_rows
    )


def query(workspace: Workspace, name: str | None = None, argument: str | None = None) -> list[dict[str, Any]]:
    """Return the rows of the predefined query `name`, or list the queries if `name` is None."""
    return sql(workspace, get_query_sql(workspace, name, argument))


def get_query_sql(workspace: Workspace, name: str | None, argument: str | None = None) -> str:
    """Return a predefined query's SQL. As in `status`, `best` omits components that `final` cannot use."""
    skipped_components = []
    if name is not None and name.lower() == "best":
        with open_lineage_check(workspace) as check:
            best = find_best_parts(check, workspace.load_history(), workspace.track.parts)
        skipped_components = best.skipped_components
    return build_predefined_query(workspace.database, workspace.track, name, argument, skipped_components)


def check(workspace: Workspace) -> integrity.IntegrityResult:
    """Verify that every stored file is present and unchanged."""
    return integrity.check_integrity(workspace.database, workspace.store)


def supersede(
    workspace: Workspace, kind: supersession.RecordKind, name: str | int, reason: str
) -> SupersedeResult:
    """Mark a record as superseded. For an upload or an analysis, `name` is its number."""
    with workspace.database.write() as ledger:
        draft_updater = DraftUpdater(ledger)
        ledger_history = supersession.supersede_record(ledger, workspace.track, kind, str(name), reason)
        draft_update = draft_updater.update_drafts(ledger_history, f"{kind} {name} was superseded: {reason}")
    return SupersedeResult(kind, str(name), reason, draft_update.notes)


def list_findings(workspace: Workspace) -> list[Finding]:
    with workspace.database.read() as ledger:
        return findings.get_current_findings(ledger)


def search_findings(workspace: Workspace, words: str | Sequence[str]) -> list[Finding]:
    """Return the findings whose revisions contain every word in text, reason or evidence, ignoring case."""
    with workspace.database.read() as ledger:
        return findings.search_findings(ledger, to_name_list(words))


def show_finding(workspace: Workspace, number: int) -> list[findings.FindingRevision]:
    """Return every revision of a finding, earliest first."""
    with workspace.database.read() as ledger:
        return findings.get_revisions(ledger, number)


def add_finding(workspace: Workspace, text: str, evidence: Sequence[str] = ()) -> Finding:
    with workspace.database.write() as ledger:
        return findings.add_finding(ledger, text, to_name_list(evidence))


def correct_finding(workspace: Workspace, number: int, text: str, reason: str) -> Finding:
    with workspace.database.write() as ledger:
        return findings.revise_finding(ledger, number, reason, text)


def retract_finding(workspace: Workspace, number: int, reason: str) -> Retraction:
    with workspace.database.write() as ledger:
        finding = findings.revise_finding(ledger, number, reason)
        dependents = findings.find_dependents(ledger, [finding.number])
    return Retraction(**msgspec.structs.asdict(finding), resting=dependents)
