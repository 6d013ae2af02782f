"""Box-to-label matching below the server's IoU threshold, to analyse localisation errors."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.geometry.iou import find_overlaps
from engine.metrics.detection import compute_score_ranks, match_greedily
from guards.boxes import Boxes


class MatchedPairs(NamedTuple):
    """One `(N,)` array per field, with an element for each matched pair."""

    box_rows: NDArray[np.int64]
    label_rows: NDArray[np.int64]
    iou: NDArray[np.float64]  # 3D


def match_boxes_to_labels(boxes: Boxes, truth: Boxes, iou_threshold: float) -> MatchedPairs:
    """Match one-to-one by descending score, at a bird's-eye IoU strictly above `iou_threshold`."""
    overlapping = find_overlaps(boxes.box, truth.box, boxes.frame, truth.frame, iou_threshold=iou_threshold)
    matched = match_greedily(
        compute_score_ranks(boxes)[overlapping.first], overlapping.second, overlapping.bev
    )
    return MatchedPairs(overlapping.first[matched], overlapping.second[matched], overlapping.volume[matched])
