"""The server's score keys, and the formula for its summary scores."""

from collections.abc import Collection, Mapping
from functools import cache
from typing import NamedTuple

from guards.track import FRAMES, Track

COMBINED, DETECTION, REALISM = "score_combined", "score_detection", "score_realism"
MEAN_AP = "mAP_3d_0.5_R40"
AP = "AP_3d_0.5_R40"
DISTANCES = ("CD", "MMD", "EMD", "FPD")
OTHER_MEANS = ("mAP_3d_0.5_R11", "mAP_3d_0.7_R40", "mAP_bev_0.5_R40")  # never returned per class
SUMMARY_KEYS = (COMBINED, DETECTION, REALISM, MEAN_AP, *OTHER_MEANS, *DISTANCES)
VALID, ERROR = "valid_submission", "error_message"
SIMULATED = "simulated"  # only the practice server returns it


def get_server_decimals(key: str) -> int:
    return 8 if key == "MMD" else 6


@cache
def get_ap_key(class_name: str) -> str:
    return f"{AP}_{class_name}"


def list_server_keys(track: Track) -> tuple[str, ...]:
    return (*SUMMARY_KEYS, *map(get_ap_key, track.classes))


class ReportedScore(NamedTuple):
    """A score as the server reported it. `tolerance` is half a unit of its last decimal."""

    value: float
    tolerance: float

    @property
    def low(self) -> float:
        return self.value - self.tolerance

    @property
    def high(self) -> float:
        return self.value + self.tolerance

    def is_different_from(self, other: "ReportedScore") -> bool:
        # The server is deterministic: one value cannot round to two adjacent last digits.
        return abs(self.value - other.value) > (self.tolerance + other.tolerance) * (1 - 1e-6) + 1e-14


def normalise_metric(track: Track, metric: str, value: float) -> float:
    """Map `value` linearly to [0, 1] by the track's bounds for `metric`, and clip it."""
    low, high = getattr(track.normalisation, metric)
    return float(min(max((value - low) / (high - low), 0.0), 1.0))


def compute_detection_score(track: Track, mean_ap: float) -> float:
    return normalise_metric(track, "AP", mean_ap)


def compute_realism_score(track: Track, distances: Mapping[str, float]) -> float:
    total_loss = sum(normalise_metric(track, metric, distances[metric]) for metric in DISTANCES)
    return 1 - total_loss / len(DISTANCES)


def compute_combined_score(track: Track, detection: float, realism: float) -> float:
    return track.detection_weight * detection + (1 - track.detection_weight) * realism


def compute_mean_ap(aps: Collection[float]) -> float:
    return sum(aps) / len(aps) if aps else 0.0


def compute_summary_scores(track: Track, part_scores: Mapping[str, float]) -> dict[str, float]:
    """Return the summary scores, given the AP of each class with ground truth and the frames' realism."""
    aps = {part: min(max(score, 0.0), 1.0) for part, score in part_scores.items()}
    realism = aps.pop(FRAMES)
    mean = compute_mean_ap(aps.values())
    detection = compute_detection_score(track, mean)
    combined = compute_combined_score(track, detection, realism)
    return {COMBINED: combined, DETECTION: detection, REALISM: realism, MEAN_AP: mean}


def derive_realism_score(track: Track, scores: Mapping[str, ReportedScore]) -> ReportedScore | None:
    """Return the realism score as reported or as computed from the distances, whichever is more precise."""
    candidates = [scores[REALISM]] if REALISM in scores else []
    if all(metric in scores for metric in DISTANCES):
        value = compute_realism_score(track, {metric: scores[metric].value for metric in DISTANCES})
        low = compute_realism_score(track, {metric: scores[metric].high for metric in DISTANCES})
        high = compute_realism_score(track, {metric: scores[metric].low for metric in DISTANCES})
        candidates.append(ReportedScore(value, max(value - low, high - value)))
    return min(candidates, key=lambda score: score.tolerance, default=None)
