"""The summary scores of one upload: as reported, or else derived from its parts."""

from typing import NamedTuple

from guards import score_formula as formula
from guards.errors import format_truncated_list
from guards.track import FRAMES
from ledger.history import History, derive_part_score
from ledger.uploads import Upload


class UploadScores(NamedTuple):
    """Each score is None if it was not reported and cannot be derived."""

    combined: float | None
    mean_ap: float | None
    realism: float | None


def compute_upload_scores(history: History, upload: Upload) -> UploadScores:
    """Return the summary scores. Other uploads supply unreported parts, unless a control has changed."""
    if upload.rejection is not None:
        return UploadScores(None, None, None)
    track = history.track

    combined, detection, mean_ap = (
        upload.scores[key].value if key in upload.scores else None
        for key in (formula.COMBINED, formula.DETECTION, formula.MEAN_AP)
    )
    realism = _get_part_score(history, upload, FRAMES)
    if mean_ap is None:
        class_names = history.get_classes_with_truth()
        aps = [ap for name in class_names if (ap := _get_part_score(history, upload, name)) is not None]
        mean_ap = formula.compute_mean_ap(aps) if len(aps) == len(class_names) else None
    if detection is None and mean_ap is not None:
        detection = formula.compute_detection_score(track, mean_ap)
    if combined is None and detection is not None and realism is not None:
        combined = formula.compute_combined_score(track, detection, realism)
    return UploadScores(combined, mean_ap, realism)


def describe_missing_aps(history: History, upload: Upload) -> list[str]:
    """Return a note if an accepted upload lacks its mAP, and a class without an AP may lack ground truth."""
    missing_classes = [
        name for name in history.get_classes_with_truth() if _get_part_score(history, upload, name) is None
    ]
    undecided_classes = [name for name in missing_classes if history.is_truth_unknown(name)]
    if not undecided_classes or compute_upload_scores(history, upload).mean_ap is not None:
        return []
    return [
        f"'{upload.submission.name}' has no mAP, because no AP is recorded for "
        f"{format_truncated_list(missing_classes, 10)}. Record the upload again with every class's AP, and "
        f"with null for a class that has no ground truth, as in {undecided_classes[-1]}=null."
    ]


def _get_part_score(history: History, upload: Upload, part: str) -> float | None:
    score = derive_part_score(history.track, part, upload.scores)
    if score is None and not history.control_mismatches[upload.id]:
        score = history.get_score(upload.submission.parts[part])
    return score.value if score else None
