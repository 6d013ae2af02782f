"""Detection of reported scores that contradict the score formula."""

from collections.abc import Collection, Mapping
from math import inf
from typing import NamedTuple

from guards import score_formula as formula
from guards.score_formula import ReportedScore
from guards.track import Bounds, Track

_EPSILON = 1e-9


class Contradiction(NamedTuple):
    key: str
    value: float
    implied: Bounds
    basis: str


def find_contradictions(
    scores: Mapping[str, ReportedScore], track: Track, classes: Collection[str]
) -> list[Contradiction]:
    """Check `scores` against the formula by interval arithmetic. An omitted score can have any value.

    `classes` are the classes with ground truth.
    """
    violations = []

    def get_interval(key: str, default: Bounds) -> Bounds:
        return (scores[key].low, scores[key].high) if key in scores else default

    def intersect_interval(key: str, low: float, high: float, basis: str) -> Bounds:
        reported_low, reported_high = get_interval(key, (low, high))
        if reported_low > high + _EPSILON or reported_high < low - _EPSILON:
            violations.append(Contradiction(key, scores[key].value, (low, high), basis))
            return low, high
        return max(low, reported_low), min(high, reported_high)

    aps = [get_interval(formula.get_ap_key(name), (0.0, 1.0)) for name in classes]
    low, high = (formula.compute_mean_ap([ap[end] for ap in aps]) for end in (0, 1))
    mean_ap = intersect_interval(formula.MEAN_AP, low, high, "the classes' APs")

    low, high = (formula.compute_detection_score(track, end) for end in mean_ap)
    detection = intersect_interval(formula.DETECTION, low, high, "the APs and their mean")

    distances = {metric: get_interval(metric, (-inf, inf)) for metric in formula.DISTANCES}
    high, low = (
        formula.compute_realism_score(track, {metric: bounds[end] for metric, bounds in distances.items()})
        for end in (0, 1)
    )
    realism = intersect_interval(formula.REALISM, low, high, "CD, MMD, EMD and FPD")

    low, high = (formula.compute_combined_score(track, detection[end], realism[end]) for end in (0, 1))
    intersect_interval(formula.COMBINED, low, high, "the detection and realism scores")
    return violations
