"""Prediction of a submission's scores before its upload.

A class's AP depends only on its boxes, and realism only on the frames, so measured parts combine exactly.
"""

from collections.abc import Mapping

import msgspec

from engine.submission.results.transfer import ApEstimate, estimate_server_ap, list_transfers
from guards import score_formula as formula
from guards.score_formula import ReportedScore
from guards.track import FRAMES, Bounds
from ledger.history import HasIdentity, History
from ledger.submissions import Submission

_UNKNOWN = ReportedScore(0.5, 0.5)  # anywhere in [0, 1]


class Forecast(msgspec.Struct, frozen=True):
    """Predicted scores, null where unknown. `range` is a strict bound unless a class is `estimated`."""

    scores: dict[str, float | None]
    exact: bool
    range: dict[str, Bounds]
    unmeasured: list[str]
    measured_in: dict[str, str]  # the submission that first measured each part
    estimated: dict[str, ApEstimate] = {}  # unmeasured classes whose range comes from transfer rates
    unknown: list[str] = []  # unmeasured parts whose range is [0, 1]


def compute_forecast(
    history: History, parts: Mapping[str, HasIdentity], base: Submission | None = None
) -> Forecast:
    measured_as = {part: identity.measured_as for part, identity in parts.items()}
    track, classes = history.track, history.get_classes_with_truth()
    # An empty class scores 0 if it has ground truth, and is otherwise excluded from the mean.
    undecided = [name for name in classes if not parts[name].size and history.is_truth_unknown(name)]
    decided = [part for part in (*classes, FRAMES) if part not in undecided]
    known = {part: score for part in decided if (score := history.get_score(parts[part]))}
    scores = {formula.get_ap_key(name): known[name] for name in classes if name in known}
    if frames := history.measured.get(measured_as[FRAMES]):
        scores |= {key: frames.scores[key] for key in formula.DISTANCES if key in frames.scores}

    unmeasured = [part for part in (*classes, FRAMES) if part not in known]
    estimated = _estimate_classes(history, {part: measured_as[part] for part in unmeasured}, base)
    part_ranges = {part: estimated[part].range if part in estimated else (0.0, 1.0) for part in unmeasured}
    part_ranges |= dict.fromkeys(undecided, (0.0, 0.0))
    part_scores = known | {
        part: ReportedScore((lower + upper) / 2, (upper - lower) / 2)
        for part, (lower, upper) in part_ranges.items()
    }
    low, middle, high = (
        formula.compute_summary_scores(
            track,
            {part: getattr(part_scores[part], bound) for part in (*classes, FRAMES) if part in included},
        )
        for bound, included in (
            ("low", part_scores),
            ("value", part_scores),
            ("high", decided if decided[1:] else part_scores),
        )
    )
    depends_on = {formula.MEAN_AP: classes, formula.DETECTION: classes, formula.REALISM: [FRAMES]}
    depends_on |= {formula.COMBINED: [*classes, FRAMES], **dict.fromkeys(formula.OTHER_MEANS, classes)}
    for key, value in middle.items():
        if all(part in known for part in depends_on[key]):
            scores[key] = ReportedScore(value, max(value - low[key], high[key] - value))
    _apply_reported_summaries(history, measured_as, depends_on, scores)

    ranges = {key: (low[key], high[key]) for key in middle}
    ranges |= {formula.get_ap_key(name): part_ranges.get(name, (0.0, 1.0)) for name in classes}
    for key, reported_score in scores.items():
        is_distance = key in formula.DISTANCES
        ranges[key] = (
            (reported_score.low, reported_score.high)
            if is_distance
            else (max(reported_score.low, 0.0), min(reported_score.high, 1.0))
        )
    return Forecast(
        {key: scores[key].value if key in scores else None for key in formula.list_server_keys(track)},
        not unmeasured,
        ranges,
        unmeasured,
        {
            part: measured.submission.name
            for part in known
            if (measured := history.measured.get(measured_as[part]))
        },
        estimated,
        [part for part in unmeasured if part not in estimated],
    )


def _estimate_classes(
    history: History, unmeasured: Mapping[str, str], base: Submission | None
) -> dict[str, ApEstimate]:
    locally_scored = {
        name: identity for name, identity in unmeasured.items() if identity in history.local_scores
    }
    past_transfers = list_transfers(history) if locally_scored else []
    return {
        name: class_estimate
        for name, identity in locally_scored.items()
        if (class_estimate := estimate_server_ap(history, past_transfers, name, identity, base))
    }


def _apply_reported_summaries(
    history: History,
    measured_as: Mapping[str, str],
    depends_on: Mapping[str, list[str]],
    scores: dict[str, ReportedScore],
) -> None:
    """Update `scores` with summaries that the server reported for the same components.

    A derived score is kept if it contradicts the reported one, or is at least 50 times as precise.
    """
    reported: dict[str, ReportedScore] = {}
    for upload in history.valid_uploads:
        matching_parts = {
            part
            for part, component in upload.submission.parts.items()
            if component.measured_as == measured_as[part]
        }
        for key, parts in depends_on.items() if matching_parts else ():
            reported_score = upload.scores.get(key)
            if (
                reported_score
                and matching_parts.issuperset(parts)
                and reported_score.tolerance < reported.get(key, _UNKNOWN).tolerance
            ):
                reported[key] = reported_score
    for key, reported_score in reported.items():
        derived = scores.get(key)
        if not derived or (
            reported_score.tolerance < 50 * derived.tolerance
            and not reported_score.is_different_from(derived)
        ):
            scores[key] = reported_score
