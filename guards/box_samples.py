"""Identification of a detector's boxes after reformatting, rounding, filtering or renaming."""

import numpy as np
from numpy.typing import NDArray

_BOXES_PER_CLASS = 16
_MAX_FRAMES = 200
_MIN_MATCHES = 3
_DECIMALS = range(2, 9)  # with fewer than 2, the boxes of different detectors can coincide


def sample_boxes(
    frames: NDArray[np.int64],
    boxes: NDArray[np.float64],
    scores: NDArray[np.float64],
    labels: NDArray[np.int64],
) -> NDArray[np.float64]:
    """Return (N, 7): the highest-scoring boxes of each class in `labels`, and of evenly spaced frames."""
    order = np.argsort(-scores, kind="stable")
    best_per_frame = order[np.unique(frames[order], return_index=True)[1]]
    best_per_class = (order[labels[order] == label][:_BOXES_PER_CLASS] for label in np.unique(labels))
    stride = len(best_per_frame) // _MAX_FRAMES + 1
    return boxes[np.unique(np.concatenate([best_per_frame[::stride], *best_per_class]))].astype(np.float64)


def contains_sample(boxes: NDArray[np.float64], sample: NDArray[np.float64]) -> bool:
    """Return whether `boxes` (M, 7) contains rows of `sample` (N, 7), equal as float32 or after rounding."""
    variants = np.stack([sample, *(sample.round(decimals) for decimals in _DECIMALS)]).astype(np.float32)
    with np.errstate(over="ignore"):
        rows = boxes.astype(np.float32)
    candidates = set(map(tuple, rows[np.isin(rows[:, 0], variants[..., 0])].tolist()))
    match_count = sum(not candidates.isdisjoint(map(tuple, box)) for box in variants.swapaxes(0, 1).tolist())
    return match_count >= max(min(_MIN_MATCHES, len(sample), len(boxes)), 1)
