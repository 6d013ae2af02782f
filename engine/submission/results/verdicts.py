"""Per-part verdicts: an upload's scores compared with earlier measurements."""

from typing import Literal

import msgspec

from engine.submission.results.noise import NoiseModel
from guards.score_formula import ReportedScore
from guards.track import FRAMES
from ledger.history import History, derive_part_score
from ledger.uploads import Upload

Outcome = Literal["better", "worse", "same", "first", "held", "moved", "unattributed", "not reported"]


class Verdict(msgspec.Struct, frozen=True):
    role: Literal["change", "control"]
    verdict: Outcome
    score: float | None  # AP, or realism
    before: float | None
    against: str | None  # the submission that `before` is from
    gain: float | None
    within_noise: bool = False  # whether a class's gain or loss is within its noise threshold
    kept: bool | None = None  # for an attributed change: whether `final` now selects it


def compute_verdicts(history: History, upload: Upload) -> dict[str, Verdict]:
    """Return each part's verdict. A change is compared with the base, or else the best earlier score."""
    return _evaluate_upload(history, history.truncate_before(upload), upload, NoiseModel(history))


def compute_all_verdicts(history: History, start_index: int = 0) -> dict[int, dict[str, Verdict]]:
    """Return the verdicts of each accepted upload from `start_index` onward, by upload id, in one pass."""
    if not (uploads := history.uploads[start_index:]):
        return {}
    verdicts_by_upload, previous_history, noise = {}, history.truncate_before(uploads[0]), NoiseModel(history)
    for upload in uploads:
        if upload.rejection is None:
            verdicts_by_upload[upload.id] = _evaluate_upload(history, previous_history, upload, noise)
        previous_history.add_upload(upload)
    return verdicts_by_upload


def _evaluate_upload(
    history: History, previous_history: History, upload: Upload, noise: NoiseModel
) -> dict[str, Verdict]:
    base = history.get_base(upload.submission)
    mismatched_parts = {mismatch.part for mismatch in history.control_mismatches[upload.id]}
    result = {}
    for part in (*history.get_classes_with_truth(), FRAMES):
        measured_as = upload.submission.parts[part].measured_as
        base_part = base.parts.get(part) if base else None
        is_control = (
            base_part.measured_as == measured_as if base_part else measured_as in previous_history.measured
        )
        before, against = None, None
        if is_control and (measured := previous_history.measured.get(measured_as)):
            before, against = measured.get_score(history.track), measured.submission.name
        elif not is_control and base and base_part and (before := history.get_score(base_part)):
            against = base.name
        elif not is_control and (ranked := previous_history.rank_components(part)):
            before, against = ranked[0][0], ranked[0][1].submission.name

        score = derive_part_score(history.track, part, upload.scores)
        gain = score.value - before.value if score and before else None
        within_noise, kept = False, None
        if score and not is_control and not mismatched_parts:
            kept = history.rank_components(part)[0][1].component.measured_as == measured_as
            if before and gain and part != FRAMES:
                within_noise = abs(gain) <= noise.get_threshold(part, (score.value + before.value) / 2)
        result[part] = Verdict(
            "control" if is_control else "change",
            "moved"
            if part in mismatched_parts
            else _classify_outcome(is_control, score, before, is_attributed=not mismatched_parts),
            score.value if score else None,
            before.value if before else None,
            against,
            gain,
            within_noise,
            kept,
        )
    return result


def _classify_outcome(
    is_control: bool, score: ReportedScore | None, before: ReportedScore | None, *, is_attributed: bool
) -> Outcome:
    if score is None:
        return "not reported"
    if is_control and before:
        return "held"
    if not is_attributed:
        return "unattributed"
    if before is None:
        return "first"
    if not score.is_different_from(before):
        return "same"
    return "better" if score.value > before.value else "worse"
