"""Anchor fitting: for each class, the smallest set of sizes that covers its labels, at their height."""

import warnings
from typing import Any

import numpy as np

from engine.utils.arrays import Floats

_MAX_MODES = 4
_SUFFICIENT_IOU = 0.8  # IoU is clipped here, or a unimodal class such as Person would be split too
_MIN_IOU_GAIN = 0.015
_MIN_CLUSTER_SIZE = 5
# Rows of (minimum footprint in square metres, matched_threshold, unmatched_threshold).
_THRESHOLDS = ((15.0, 0.55, 0.4), (4.0, 0.6, 0.45), (1.0, 0.5, 0.35), (0.0, 0.45, 0.3))


def fit_anchors(class_name: str, boxes: Floats, stride: int) -> dict[str, Any]:
    """Return one entry of ANCHOR_GENERATOR_CONFIG, fitted to the (N, 7) boxes of a class."""
    footprint = np.median(boxes[:, 3] * boxes[:, 4])
    matched, unmatched = next(
        thresholds for min_footprint, *thresholds in _THRESHOLDS if footprint >= min_footprint
    )
    return {
        "class_name": class_name,
        "anchor_sizes": np.maximum(find_size_modes(boxes[:, 3:6]).round(2), 0.01).tolist(),
        "anchor_rotations": [0, 1.57],
        "anchor_bottom_heights": [round(float(np.median(boxes[:, 2] - boxes[:, 5] / 2)), 2)],
        "align_center": True,
        "feature_map_stride": stride,
        "matched_threshold": matched,
        "unmatched_threshold": unmatched,
    }


def find_size_modes(sizes: Floats) -> Floats:
    """Return the (K, 3) modes of the (N, 3) `sizes`, by increasing length.

    More modes are used only if they raise the mean IoU by at least `_MIN_IOU_GAIN`.
    """
    modes = np.median(sizes, axis=0, keepdims=True)
    for cluster_count in range(2, _MAX_MODES + 1):
        candidate_modes = _cluster_sizes(sizes, cluster_count)
        if (
            candidate_modes is not None
            and _compute_mean_iou(sizes, candidate_modes) >= _compute_mean_iou(sizes, modes) + _MIN_IOU_GAIN
        ):
            modes = candidate_modes
    return modes[np.argsort(modes[:, 0])]


def _cluster_sizes(sizes: Floats, cluster_count: int) -> Floats | None:
    """Return the median size of each k-means cluster, or None if a cluster is too small."""
    from scipy.cluster.vq import kmeans2

    log_sizes = np.log(sizes)
    initial_centroids = np.linspace(
        np.quantile(log_sizes, 0.02, axis=0), np.quantile(log_sizes, 0.98, axis=0), cluster_count
    )
    with warnings.catch_warnings(action="ignore"):  # kmeans2 warns of empty clusters, rejected below
        _, assignments = kmeans2(log_sizes, initial_centroids, iter=20, minit="matrix")
    if np.bincount(assignments, minlength=cluster_count).min() < _MIN_CLUSTER_SIZE:
        return None
    return np.array([np.median(sizes[assignments == cluster], axis=0) for cluster in range(cluster_count)])


def _compute_mean_iou(sizes: Floats, modes: Floats) -> float:
    """Return the mean clipped bird's-eye IoU of each size with its best mode, centred and aligned."""
    sizes, modes = sizes[:, None, :2], modes[:, :2]
    intersection = np.minimum(sizes, modes).prod(axis=2)
    iou = intersection / (sizes.prod(axis=2) + modes.prod(axis=1) - intersection)
    return float(np.minimum(iou.max(axis=1), _SUFFICIENT_IOU).mean())
