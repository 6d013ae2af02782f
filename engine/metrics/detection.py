"""The server's average precision, with tied scores taken in file order."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.geometry.iou import Overlaps, find_overlaps
from guards import score_formula as formula
from guards.boxes import Boxes

_IOU_THRESHOLDS = (0.5, 0.7)
# These must equal the server's floats: its fourth R11 point is slightly above 0.3.
R40 = np.linspace(1 / 40, 1, 40)
_RECALL_POINTS = {"R40": R40, "R11": np.linspace(0, 1, 11)}
_METRICS = [
    f"{kind}_{iou}_{points}" for kind in ("3d", "bev") for iou in _IOU_THRESHOLDS for points in _RECALL_POINTS
]
_OFFICIAL_METRIC = "3d_0.5_R40"


class ClassScores(NamedTuple):
    ap: dict[str, float]  # under keys like "3d_0.5_R40"
    tie_range: tuple[float, float]  # of the official AP, over all orders of tied scores


class DetectionScores(NamedTuple):
    scores: dict[str, float | None]
    tie_ranges: dict[str, tuple[float, float]]


class MatchResult(NamedTuple):
    """The ranked predictions of one class, and which of them are true positives."""

    frames: NDArray[np.int64]  # (N,) frame of each prediction, by descending score
    ranks: NDArray[np.int64]  # ranks of the true positives, ascending
    truth_count: int

    @property
    def ap(self) -> float:
        return _compute_average_precision(self.ranks, self.truth_count, R40)

    @property
    def recall(self) -> float:
        return len(self.ranks) / self.truth_count

    def compute_precision(self) -> NDArray[np.float64]:
        """Return the (40,) interpolated precision at the R40 recall points."""
        return _compute_precision(self.ranks, self.truth_count, R40)


def match_predictions(predictions: Boxes, truth: Boxes, threshold: float = 0.5) -> MatchResult:
    """Match by 3D IoU, as for the official AP. `truth` must not be empty."""
    rank, pairs = compute_score_ranks(predictions), _find_candidate_pairs(predictions, truth, threshold)
    frames = np.empty_like(rank)
    frames[rank] = predictions.frame
    return MatchResult(frames, _find_true_positive_ranks(pairs, pairs.volume, rank, threshold), len(truth))


def compute_score_ranks(boxes: Boxes) -> NDArray[np.int64]:
    """Return each box's 0-based rank by descending score, with ties in file order."""
    order = np.argsort(-boxes.score, kind="stable")
    rank = np.empty_like(order)
    rank[order] = np.arange(len(order))
    return rank


def score_detections(predictions: Mapping[str, Boxes], truth: Mapping[str, Boxes]) -> DetectionScores:
    """Score every class. Both mappings must use the same frame indices, in the order of pooling."""
    classes = {name: score_class(predictions[name], boxes) for name, boxes in truth.items() if len(boxes)}
    scores: dict[str, float | None] = {
        f"mAP_{metric}": formula.compute_mean_ap(
            [class_scores.ap[metric] for class_scores in classes.values()]
        )
        for metric in _METRICS
    }
    for name in truth:
        scores[formula.get_ap_key(name)] = classes[name].ap[_OFFICIAL_METRIC] if name in classes else None
    return DetectionScores(scores, {name: class_scores.tie_range for name, class_scores in classes.items()})


def score_class(predictions: Boxes, truth: Boxes) -> ClassScores:
    rank = compute_score_ranks(predictions)
    pairs = _find_candidate_pairs(predictions, truth, min(_IOU_THRESHOLDS))
    true_positive_ranks = {
        f"{kind}_{threshold}": _find_true_positive_ranks(pairs, iou, rank, threshold)
        for kind, iou in (("3d", pairs.volume), ("bev", pairs.bev))
        for threshold in _IOU_THRESHOLDS
    }
    ap = {
        f"{metric}_{name}": _compute_average_precision(ranks, len(truth), recall_points)
        for metric, ranks in true_positive_ranks.items()
        for name, recall_points in _RECALL_POINTS.items()
    }
    return ClassScores(
        ap, _compute_tie_range(true_positive_ranks["3d_0.5"], np.sort(-predictions.score), len(truth))
    )


def _find_candidate_pairs(predictions: Boxes, truth: Boxes, threshold: float) -> Overlaps:
    """Return a superset of the matching pairs, using the fact that 3D IoU never exceeds bird's-eye IoU."""
    return find_overlaps(
        predictions.box, truth.box, predictions.frame, truth.frame, iou_threshold=threshold - 1e-9
    )


def _find_true_positive_ranks(
    pairs: Overlaps, iou: NDArray[np.float64], rank: NDArray[np.int64], threshold: float
) -> NDArray[np.int64]:
    """Return the ascending ranks of the true positives.

    A false positive consumes no ground-truth box, so pairs below `threshold` can be ignored.
    """
    meets_threshold = iou >= threshold
    ranks = rank[pairs.first[meets_threshold]]
    return ranks[match_greedily(ranks, pairs.second[meets_threshold], iou[meets_threshold])]


def match_greedily(
    ranks: NDArray[np.int64], truths: NDArray[np.int64], iou: NDArray[np.float64]
) -> NDArray[np.int64]:
    """Return the indices of the matched pairs, given (P,) arrays that describe the candidate pairs.

    In rank order, each prediction is matched to the unmatched ground-truth box with the highest IoU.
    """
    order = np.lexsort((truths, -iou, ranks))
    matched_pairs: list[int] = []
    matched_truths: set[int] = set()
    last_prediction = -1
    for pair, prediction, truth in zip(
        *(column.tolist() for column in (order, ranks[order], truths[order])), strict=True
    ):
        if truth not in matched_truths and prediction != last_prediction:
            matched_truths.add(truth)
            matched_pairs.append(pair)
            last_prediction = prediction
    return np.array(matched_pairs, np.int64)


def interpolate_precision(
    true_positive_counts: NDArray[np.number],
    prediction_counts: NDArray[np.number],
    truth_count: float,
    recall_points: NDArray[np.float64],
) -> NDArray[np.float64]:
    """Return the maximum precision at or above each recall point.

    Both counts are cumulative, with one entry per true positive.
    """
    envelope = np.maximum.accumulate(np.append(true_positive_counts / prediction_counts, 0.0)[::-1])[::-1]
    return envelope[np.searchsorted(true_positive_counts / truth_count, recall_points)]


def _compute_precision(
    true_positive_ranks: NDArray[np.int64], truth_count: int, recall_points: NDArray[np.float64]
) -> NDArray[np.float64]:
    return interpolate_precision(
        np.arange(1, len(true_positive_ranks) + 1), true_positive_ranks + 1, truth_count, recall_points
    )


def _compute_average_precision(
    true_positive_ranks: NDArray[np.int64], truth_count: int, recall_points: NDArray[np.float64]
) -> float:
    return float(_compute_precision(true_positive_ranks, truth_count, recall_points).mean())


def _compute_tie_range(
    true_positive_ranks: NDArray[np.int64], sorted_negated_scores: NDArray[np.float64], truth_count: int
) -> tuple[float, float]:
    """Return the minimum and maximum AP: with true positives last, and first, among tied scores."""
    tied_scores, offsets = sorted_negated_scores[true_positive_ranks], np.arange(len(true_positive_ranks))
    best_ranks = (
        np.searchsorted(sorted_negated_scores, tied_scores, "left")
        + offsets
        - np.searchsorted(tied_scores, tied_scores, "left")
    )
    worst_ranks = (
        np.searchsorted(sorted_negated_scores, tied_scores, "right")
        + offsets
        - np.searchsorted(tied_scores, tied_scores, "right")
    )
    return (
        _compute_average_precision(worst_ranks, truth_count, R40),
        _compute_average_precision(best_ranks, truth_count, R40),
    )
