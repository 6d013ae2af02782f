"""Collection of the data that the report displays."""

from dataclasses import dataclass
from datetime import date
from pathlib import Path

import msgspec

from engine.experiments.analysis.diagnosis import DIAGNOSIS_KIND, DiagnosisResult, diagnose
from engine.metrics.headroom import Headroom, compute_realism_headroom
from engine.report.disclosure import Disclosure, build_disclosure
from engine.report.guard_results import LineageVerdict, get_lineage_verdict
from engine.report.images import (
    ReportImage,
    render_predictions_image,
    render_split_image,
    render_synthetic_image,
)
from engine.report.submission_selection import SelectedSubmission, get_unambiguous_name, select_submission
from engine.report.uploads import UploadRow, build_upload_rows
from engine.submission.results.forecast import Forecast, compute_forecast
from engine.submission.results.status import Status, compute_status
from engine.workspace.lineage_check import LineageCheck, open_lineage_check
from engine.workspace.workspace import Workspace
from guards.errors import InputError
from guards.score_formula import DISTANCES
from guards.track import Track
from ledger.analyses import get_analysis_result, list_analyses
from ledger.findings import Finding, get_current_findings
from ledger.history import History
from ledger.hypotheses import get_frozen_classes
from ledger.transaction import Transaction, get_utc_now


@dataclass(frozen=True, kw_only=True)
class ReportContents:
    """The variables of the page template."""

    track: Track
    today: date
    status: Status
    selected: SelectedSubmission | None
    forecast: Forecast | None
    is_scored: bool  # whether the selected submission has a valid upload
    uploads: list[UploadRow]
    frozen: dict[str, str]  # the reason, by frozen class
    diagnosis: DiagnosisResult | None
    diagnosis_matches_submission: bool
    images: list[ReportImage]
    headroom: dict[str, Headroom]  # empty until all four distances are measured
    findings: list[Finding]
    disclosure: Disclosure


def collect_contents(
    workspace: Workspace, zip_or_name: str | Path | None, split: str | None, device: str
) -> ReportContents:
    history, images = workspace.load_history(), []
    with open_lineage_check(workspace) as check:
        selected, current_status = (
            select_submission(check, history, zip_or_name),
            compute_status(check, history),
        )
        verdict = get_lineage_verdict(check, selected.submission if selected else None)
    if selected is None and split is not None:
        raise InputError(f"There is no submission to run on '{split}'. Build one, or omit --split.")
    if selected:
        submission = selected.submission
        if split is not None:
            diagnose(workspace, get_unambiguous_name(history, submission), split, device=device)
            images.append(render_split_image(workspace, submission, split, device))
        images += [
            render_predictions_image(workspace, submission),
            render_synthetic_image(workspace, submission),
        ]
    # Read last, so that the disclosure includes the frame reads made for this report.
    with workspace.database.read() as ledger:
        return _load_contents(check, ledger, selected, images, current_status, verdict)


def _load_contents(
    check: LineageCheck,
    ledger: Transaction,
    selected: SelectedSubmission | None,
    images: list[ReportImage],
    status: Status,
    verdict: LineageVerdict,
) -> ReportContents:
    workspace = check.workspace
    history, submission = (
        History.from_ledger(ledger, workspace.track),
        selected.submission if selected else None,
    )
    subject_names = [submission.name, get_unambiguous_name(history, submission)] if submission else []
    score_forecast = (
        compute_forecast(history, submission.parts, history.get_base(submission)) if submission else None
    )
    diagnosis = find_stored_diagnosis(ledger, subject_names)
    distances = {
        key: value
        for key in DISTANCES
        if score_forecast and (value := score_forecast.scores[key]) is not None
    }
    return ReportContents(
        track=workspace.track,
        today=get_utc_now().date(),
        status=status,
        selected=selected,
        forecast=score_forecast,
        is_scored=submission is not None
        and any(upload in history.valid_uploads for upload in history.get_uploads(submission)),
        uploads=build_upload_rows(history),
        frozen=get_frozen_classes(ledger),
        diagnosis=diagnosis,
        diagnosis_matches_submission=diagnosis is not None and diagnosis.subject in subject_names,
        images=images,
        headroom=compute_realism_headroom(workspace.track, distances)
        if len(distances) == len(DISTANCES)
        else {},
        findings=get_current_findings(ledger),
        disclosure=build_disclosure(check, ledger, history, selected, verdict),
    )


def find_stored_diagnosis(ledger: Transaction, subject_names: list[str]) -> DiagnosisResult | None:
    """Return the latest diagnosis whose subject is in `subject_names`, else the latest of any subject."""
    diagnoses = [
        analysis for analysis in list_analyses(ledger) if analysis.kind == DIAGNOSIS_KIND and analysis.counts
    ]
    if not diagnoses:
        return None
    latest = max(diagnoses, key=lambda analysis: (analysis.subject in subject_names, analysis.id))
    return msgspec.json.decode(get_analysis_result(ledger, latest.id)[1], type=DiagnosisResult)
