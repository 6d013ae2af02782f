"""Anchor generation, and conversion between boxes and residuals."""

from itertools import product

import numpy as np
from numpy.typing import NDArray

from engine.detector.schema import DetectorConfig, HeadConfig

_MIN_SIZE_M = 1e-5


class Anchors:
    """Anchors, addressed by their index within a cell and by the row-major cell index.

    A cell's anchors are ordered by class, size, rotation, then bottom height. That is the channel order of
    both head types, so OpenPCDet's two flattening orders are not needed.
    """

    def __init__(self, config: DetectorConfig) -> None:
        anchor_sets = config.model.dense_head.anchor_generator_config
        anchor_types = [
            (anchor_set.align_center, bottom + size[2] / 2, *size, rotation)
            for anchor_set in anchor_sets
            for size, rotation, bottom in product(
                anchor_set.anchor_sizes, anchor_set.anchor_rotations, anchor_set.anchor_bottom_heights
            )
        ]
        table = np.array(anchor_types, np.float64)
        self._is_centred, self._z_size_yaw = table[:, :1] == 1, table[:, 1:]
        # The number of cells along x and y.
        self.cell_counts = np.array(config.data_config.grid[:2]) // anchor_sets[0].feature_map_stride
        self.label = np.repeat(
            np.arange(len(anchor_sets)), [anchor_set.anchors_per_cell for anchor_set in anchor_sets]
        )
        self._low, self._high = np.reshape(config.data_config.point_cloud_range, (2, 3))[:, :2]

    def get_boxes(self, anchor: NDArray[np.int64], cell: NDArray[np.int64]) -> NDArray[np.float64]:
        """Return the anchors as (N, 7) boxes."""
        grid_index = np.column_stack([cell % self.cell_counts[0], cell // self.cell_counts[0]])
        return np.hstack([self.compute_centres(anchor, grid_index), self._z_size_yaw[anchor]])

    def compute_centres(
        self, anchor: NDArray[np.int64], grid_index: NDArray[np.int64]
    ) -> NDArray[np.float64]:
        """Return the (N, 2) x and y, in metres, of anchors at the (N, 2) columns and rows `grid_index`."""
        is_centred = self._is_centred[anchor]
        fraction = (grid_index + 0.5 * is_centred) / (self.cell_counts - ~is_centred)
        return np.asarray(self._low + fraction * (self._high - self._low))


def encode_boxes(anchors: NDArray[np.float64], boxes: NDArray[np.float64]) -> NDArray[np.float32]:
    """Return the (N, 7) residuals of `boxes` relative to `anchors`: the inverse of `decode_boxes`."""
    residuals = boxes - anchors
    residuals[:, :2] /= np.hypot(anchors[:, 3:4], anchors[:, 4:5])
    residuals[:, 2] /= anchors[:, 5]
    residuals[:, 3:6] = np.log(np.maximum(boxes[:, 3:6], _MIN_SIZE_M) / anchors[:, 3:6])
    return residuals.astype(np.float32)


def decode_boxes(anchors: NDArray[np.float64], residuals: NDArray[np.float32]) -> NDArray[np.float64]:
    """Return boxes from anchors and residuals, all (N, 7). A size that overflows float32 becomes inf."""
    boxes = np.empty_like(anchors)
    boxes[:, :2] = anchors[:, :2] + residuals[:, :2] * np.hypot(anchors[:, 3:4], anchors[:, 4:5])
    boxes[:, 2] = anchors[:, 2] + residuals[:, 2] * anchors[:, 5]
    with np.errstate(over="ignore"):
        boxes[:, 3:6] = anchors[:, 3:6] * np.exp(residuals[:, 3:6])
    boxes[:, 6] = anchors[:, 6] + residuals[:, 6]
    return boxes


def apply_direction_bins(
    yaw: NDArray[np.float64], direction_logits: NDArray[np.float32], head: HeadConfig
) -> NDArray[np.float64]:
    """Rotate each yaw, in radians, into the bin with the highest of its (N, bins) direction logits."""
    period, offset = 2 * np.pi / direction_logits.shape[1], head.dir_offset or 0.0
    period_count = direction_logits.argmax(axis=1) - np.floor(
        (yaw - offset) / period + (head.dir_limit_offset or 0.0)
    )
    return np.asarray(yaw + period_count * period)


def compute_direction_bins(yaw: NDArray[np.float64], head: HeadConfig) -> NDArray[np.int64]:
    """Return the direction bin of each yaw: the target for `apply_direction_bins`."""
    bin_count = head.num_dir_bins or 1
    fraction = (yaw - (head.dir_offset or 0.0)) / (2 * np.pi) % 1
    return np.minimum(fraction * bin_count, bin_count - 1).astype(np.int64)
