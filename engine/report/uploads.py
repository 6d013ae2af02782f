"""The report's upload table: the scores of each upload and the verdicts on its parts."""

from typing import Literal, NamedTuple

from engine.submission.results.forecast import compute_forecast
from engine.submission.results.verdicts import Verdict, compute_all_verdicts
from guards.score_formula import COMBINED, MEAN_AP, REALISM
from ledger.history import History
from ledger.uploads import Upload

UploadState = Literal["scored", "invalid", "rejected"]
_CHART_SCORE_KEYS = (COMBINED, MEAN_AP, REALISM)


class UploadRow(NamedTuple):
    number: int  # 1-based position in upload order
    upload: Upload
    base: str | None
    state: UploadState
    cause: str | None  # the reason for an invalid or rejected state
    scores: dict[str, float | None]
    parts: dict[str, Verdict]


def build_upload_rows(history: History) -> list[UploadRow]:
    verdicts = compute_all_verdicts(history)
    return [
        _build_row(history, number, upload, verdicts.get(upload.id, {}))
        for number, upload in enumerate(history.uploads, 1)
    ]


def _build_row(history: History, number: int, upload: Upload, parts: dict[str, Verdict]) -> UploadRow:
    base_submission = history.get_base(upload.submission)
    base, scores = (
        base_submission.name if base_submission else None,
        dict[str, float | None].fromkeys(_CHART_SCORE_KEYS),
    )
    if upload.rejection is not None:
        return UploadRow(number, upload, base, "rejected", upload.rejection, scores, {})
    control_changes = "; ".join(map(str, history.control_mismatches[upload.id])) or None
    reported = {key: upload.scores[key].value for key in _CHART_SCORE_KEYS if key in upload.scores}
    if not control_changes and len(reported) < len(_CHART_SCORE_KEYS):
        # Derive the unreported scores from the measured parts.
        scores = compute_forecast(history, upload.submission.parts).scores
    state: UploadState = "invalid" if control_changes else "scored"
    return UploadRow(number, upload, base, state, control_changes, scores | reported, parts)
