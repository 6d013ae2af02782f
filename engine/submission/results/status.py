"""`engine status`: the best scores, the remaining upload quota and the unrecorded submissions."""

from datetime import date

import msgspec

from engine.submission.results.best_parts import find_best_parts
from engine.submission.results.upload_scores import compute_upload_scores, describe_missing_aps
from engine.workspace.lineage_check import LineageCheck, open_lineage_check
from engine.workspace.workspace import Workspace
from guards import score_formula as formula
from guards.track import FRAMES
from ledger.history import History
from ledger.transaction import get_utc_now
from ledger.uploads import Upload


class BestSubmission(msgspec.Struct, frozen=True):
    name: str
    score_combined: float


class BestPart(msgspec.Struct, frozen=True):
    score: float  # AP, or realism
    component: str
    submission: str


class Status(msgspec.Struct, frozen=True):
    track: str
    team: str
    best: BestSubmission | None
    best_parts: dict[str, BestPart | None]  # for each class with truth, and the frames
    best_mix: float | None  # the combined score of those parts together
    today: date  # in UTC
    uploads_left_today: int
    uploads_left_in_all: int
    awaiting_score: list[str]  # latest first
    invalid_attributions: list[str]
    scored_uploads: int  # accepted by the server, whichever scores were recorded
    notes: list[str] = []  # about the best parts that `final` would skip, and a missing mAP


def status(workspace: Workspace) -> Status:
    with open_lineage_check(workspace) as check:
        return compute_status(check, workspace.load_history())


def compute_status(check: LineageCheck, history: History) -> Status:
    workspace, track, today = check.workspace, history.track, get_utc_now().date()
    best_parts: dict[str, BestPart | None] = dict.fromkeys((*history.get_classes_with_truth(), FRAMES))
    usable = find_best_parts(check, history, best_parts)
    for part, (score, measured) in usable.measured.items():
        best_parts[part] = BestPart(score.value, measured.component.id, measured.submission.name)
    best, upload = None, find_best_allowed_upload(check, history)
    if upload and (combined := compute_upload_scores(history, upload).combined) is not None:
        best = BestSubmission(upload.submission.name, combined)
    remaining_today, remaining_total = history.count_uploads_left(today)
    return Status(
        track.name,
        workspace.config.team,
        best,
        best_parts,
        _compute_combined_score(
            history, {part: best_part.score if best_part else None for part, best_part in best_parts.items()}
        ),
        today,
        remaining_today,
        remaining_total,
        [submission.name for submission in reversed(history.list_unrecorded_submissions())],
        [
            recorded.submission.name
            for recorded in history.uploads
            if history.control_mismatches.get(recorded.id)
        ],
        sum(recorded.rejection is None for recorded in history.uploads),
        usable.notes + (describe_missing_aps(history, upload) if upload and not best else []),
    )


def find_best_allowed_upload(check: LineageCheck, history: History) -> Upload | None:
    """Return the best upload that has no refused part."""
    return next((upload for upload in rank_uploads(history) if check.is_allowed(upload.submission)), None)


def rank_uploads(history: History) -> list[Upload]:
    """Return the valid uploads by combined score, best first, then those without one by mAP."""

    def get_sort_key(upload: Upload) -> tuple[bool, float]:
        if reported := upload.scores.get(formula.COMBINED):
            return False, -reported.value
        combined, mean_ap, _ = compute_upload_scores(history, upload)
        return (True, -(mean_ap or 0)) if combined is None else (False, -combined)

    return sorted(history.valid_uploads, key=get_sort_key)


def _compute_combined_score(history: History, scores: dict[str, float | None]) -> float | None:
    known = {part: score for part, score in scores.items() if score is not None}
    return (
        formula.compute_summary_scores(history.track, known)[formula.COMBINED]
        if len(known) == len(scores)
        else None
    )
