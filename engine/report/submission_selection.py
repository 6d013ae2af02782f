"""Selection of the submission that a report or disclosure describes."""

from pathlib import Path
from typing import NamedTuple

from engine.submission.results.best_parts import find_best_parts
from engine.submission.results.status import find_best_allowed_upload, rank_uploads
from engine.workspace.lineage_check import LineageCheck
from engine.workspace.name_resolution import require_submission
from guards.errors import InputError
from guards.track import FRAMES
from ledger.history import History
from ledger.submissions import Submission

_FINAL_RECIPE = "final"


class SelectedSubmission(NamedTuple):
    submission: Submission
    reason: str


def select_submission(
    check: LineageCheck, history: History, zip_or_name: str | Path | None
) -> SelectedSubmission | None:
    """Return the named submission, or else the default one.

    Return None only if `zip_or_name` is None and the ledger has no complete submission.
    """
    if zip_or_name is not None:
        return SelectedSubmission(
            _require_complete_submission(history, zip_or_name), "the submission that was asked for"
        )
    complete = [
        submission for submission in history.submissions.values() if _is_complete(history, submission)
    ]
    final_builds = [submission for submission in complete if submission.recipe == _FINAL_RECIPE]
    for final in reversed(final_builds) if history.measured else ():
        if _is_still_best(check, history, final):
            return SelectedSubmission(
                final, f"the latest build of {_FINAL_RECIPE} whose measured parts are all still the best"
            )
    if upload := find_best_allowed_upload(check, history) or next(iter(rank_uploads(history)), None):
        return SelectedSubmission(upload.submission, "the best upload")
    return (
        SelectedSubmission(complete[-1], "the latest submission, since no upload counts yet")
        if complete
        else None
    )


def get_unambiguous_name(history: History, submission: Submission) -> str:
    """Return a name that resolves to `submission`: the first of several builds of `v2` may need `v2-1`."""
    try:
        history.get_submission(submission.name)
    except InputError:
        return f"{submission.name}-1"
    return submission.name


def _require_complete_submission(history: History, zip_or_name: str | Path) -> Submission:
    submission = require_submission(history, zip_or_name)
    if not _is_complete(history, submission):
        raise InputError(f"Parts of '{submission.name}' are unreadable. Name another submission.")
    return submission


def _is_complete(history: History, submission: Submission) -> bool:
    return len(submission.parts) == len(history.track.parts)


def _is_still_best(check: LineageCheck, history: History, submission: Submission) -> bool:
    """Return whether `submission` is allowed and has the best components that `final` can currently use."""
    best = find_best_parts(check, history, (*history.get_classes_with_truth(), FRAMES))
    for part, (score, _) in best.measured.items():
        if (
            part_score := history.get_score(submission.parts[part])
        ) is None or part_score.value < score.value:
            return False
    has_skipped_part = any(component.id in best.skipped_components for component in submission.parts.values())
    return not has_skipped_part and check.is_allowed(submission)
