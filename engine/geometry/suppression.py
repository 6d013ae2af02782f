"""Greedy clustering by IoU, and non-maximum suppression (NMS)."""

import numpy as np
from numpy.typing import NDArray

from engine.geometry.device import CPU, Device
from engine.geometry.iou import find_overlaps

_INITIAL_BATCH_SIZE = 64


def find_cluster_leaders(
    boxes: NDArray[np.float64],
    scores: NDArray[np.float64],
    group: NDArray[np.int64],
    iou_threshold: float,
    device: Device = CPU,
) -> NDArray[np.int64]:
    """Return, for each of the (N, 7) boxes, the index of its cluster's leader.

    Within each group, the highest-scoring unassigned box becomes a leader and is assigned every unassigned
    box whose bird's-eye IoU with it is strictly above `iou_threshold`. Score ties go to the lower index.
    """
    leader = np.arange(len(boxes))
    remaining = np.lexsort((-scores, group))
    batch_size = _INITIAL_BATCH_SIZE
    # Resolving the top-scoring boxes first removes most duplicates before their pairs are formed.
    while len(remaining):
        rank = np.arange(len(remaining)) - np.searchsorted(group[remaining], group[remaining])
        head, tail = remaining[rank < batch_size], remaining[rank >= batch_size]

        pairs = find_overlaps(
            boxes[head], boxes[head], group[head], group[head], iou_threshold=iou_threshold, device=device
        )
        is_ordered = pairs.first < pairs.second
        leader_by_member: dict[int, int] = {}
        for higher, lower in zip(
            pairs.first[is_ordered].tolist(), pairs.second[is_ordered].tolist(), strict=True
        ):
            if higher not in leader_by_member:
                leader_by_member.setdefault(lower, higher)
        leader[head[list(leader_by_member)]] = head[list(leader_by_member.values())]

        leaders = head[leader[head] == head]
        pairs = find_overlaps(
            boxes[leaders],
            boxes[tail],
            group[leaders],
            group[tail],
            iou_threshold=iou_threshold,
            device=device,
        )
        suppressed, first_pair = np.unique(pairs.second, return_index=True)
        leader[tail[suppressed]] = leaders[pairs.first[first_pair]]
        remaining = np.delete(tail, suppressed)
        batch_size *= 2
    return leader


def apply_nms(
    boxes: NDArray[np.float64],
    scores: NDArray[np.float64],
    group: NDArray[np.int64],
    iou_threshold: float,
    device: Device = CPU,
) -> NDArray[np.int64]:
    """Return the indices of the (N, 7) boxes that rotated NMS keeps, by group, then descending score."""
    kept = np.flatnonzero(
        find_cluster_leaders(boxes, scores, group, iou_threshold, device) == np.arange(len(boxes))
    )
    return kept[np.lexsort((-scores[kept], group[kept]))]
