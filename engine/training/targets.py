"""Target assignment: OpenPCDet's axis-aligned assigner, evaluated only at anchors that overlap a box."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.detector.anchors import Anchors, compute_direction_bins, encode_boxes
from engine.detector.schema import DetectorConfig
from engine.training.schema import MatchThresholds

_Indices = NDArray[np.int64]


class AnchorTargets(NamedTuple):
    """A frame's targets. Anchor indices are `cell * anchors_per_cell + anchor`; the rest are negatives."""

    positive: _Indices
    ignored: _Indices
    residuals: NDArray[np.float32]  # (len(positive), 7)
    directions: _Indices


class _AxisOverlaps(NamedTuple):
    """Overlaps along one axis, for each (box, anchor type) pair, concatenated in pair order."""

    start: _Indices  # per pair: the offset of its overlaps in the three arrays after `length`
    length: _Indices  # per pair: the number of overlaps
    grid_index: _Indices
    intersection: NDArray[np.float32]
    anchor_extent: NDArray[np.floating]
    box_extent: NDArray[np.floating]  # one per pair


class TargetAssigner:
    """An assigner that computes IoU in float32, as OpenPCDet does, because rounding decides ties."""

    def __init__(self, config: DetectorConfig, thresholds: Sequence[MatchThresholds]) -> None:
        self._anchors, self._head = Anchors(config), config.model.dense_head
        label, max_cell_count = self._anchors.label, self._anchors.cell_counts.max()
        anchor_types = np.arange(len(label))
        self._extents = _compute_aligned_extents(
            self._anchors.get_boxes(anchor_types, np.zeros_like(anchor_types)).astype(np.float32)
        )
        grid_indices = np.tile(np.arange(max_cell_count), len(anchor_types))[:, None].repeat(2, axis=1)
        centres = self._anchors.compute_centres(anchor_types.repeat(max_cell_count), grid_indices).reshape(
            len(anchor_types), max_cell_count, 2
        )
        self._centres = centres.astype(np.float32)
        self._matched_thresholds, self._unmatched_thresholds = np.array(
            [(pair.matched_threshold, pair.unmatched_threshold) for pair in thresholds], np.float32
        )[label].T

    def __call__(self, boxes: NDArray[np.float64], labels: _Indices) -> AnchorTargets:
        """Assign anchors to (N, 7) `boxes`. `labels` holds 0-based indices into CLASS_NAMES."""
        box, anchor, iou = self._compute_overlaps(boxes.astype(np.float32), labels)
        anchors_per_cell = len(self._matched_thresholds)
        max_iou_per_box = np.zeros(len(boxes), np.float32)
        np.maximum.at(max_iou_per_box, box, iou)
        forced = anchor[(iou == max_iou_per_box[box]) & (iou > 0)]

        non_background = np.flatnonzero(
            (iou >= self._unmatched_thresholds[anchor % anchors_per_cell]) | np.isin(anchor, forced)
        )
        by_descending_iou = non_background[np.argsort(-iou[non_background], kind="stable")]
        anchor, first = np.unique(anchor[by_descending_iou], return_index=True)
        box, iou = box[by_descending_iou[first]], iou[by_descending_iou[first]]
        is_positive = (iou >= self._matched_thresholds[anchor % anchors_per_cell]) | np.isin(anchor, forced)

        cell, anchor_type = np.divmod(anchor[is_positive], anchors_per_cell)
        matched_boxes = boxes[box[is_positive]]
        return AnchorTargets(
            anchor[is_positive],
            anchor[~is_positive],
            encode_boxes(self._anchors.get_boxes(anchor_type, cell), matched_boxes),
            compute_direction_bins(matched_boxes[:, 6], self._head),
        )

    def _compute_overlaps(
        self, boxes: NDArray[np.float32], labels: _Indices
    ) -> tuple[_Indices, _Indices, NDArray[np.float32]]:
        """Return (box index, anchor index, IoU) arrays for overlapping same-class pairs, ordered by box."""
        box, anchor_type = np.nonzero(labels[:, None] == self._anchors.label)
        extents = _compute_aligned_extents(boxes)
        x, y = (
            self._compute_axis_overlaps(axis, boxes[box, axis], extents[box, axis], anchor_type)
            for axis in range(2)
        )
        cell_counts = x.length * y.length
        pair = np.repeat(np.arange(len(box)), cell_counts)
        row, column = np.divmod(
            np.arange(len(pair)) - (np.cumsum(cell_counts) - cell_counts)[pair], x.length[pair]
        )
        x_index, y_index = x.start[pair] + column, y.start[pair] + row
        intersection = x.intersection[x_index] * y.intersection[y_index]
        union = (
            x.anchor_extent[x_index] * y.anchor_extent[y_index]
            + (x.box_extent * y.box_extent)[pair]
            - intersection
        )
        cell = y.grid_index[y_index] * self._anchors.cell_counts[0] + x.grid_index[x_index]
        return (
            box[pair],
            cell * len(self._matched_thresholds) + anchor_type[pair],
            intersection / np.maximum(union, 1e-6),
        )

    def _compute_axis_overlaps(
        self, axis: int, centre: NDArray[np.float32], extent: NDArray[np.float32], anchor_type: _Indices
    ) -> _AxisOverlaps:
        centres = self._centres[anchor_type, : self._anchors.cell_counts[axis], axis]
        half_extent = self._extents[anchor_type, axis, None] / 2
        low = centres - half_extent
        high = centres + half_extent
        box_low = centre - extent / 2
        box_high = centre + extent / 2
        intersection = np.minimum(high, box_high[:, None]) - np.maximum(low, box_low[:, None])
        overlap_counts, overlapping = (intersection > 0).sum(axis=1), np.nonzero(intersection > 0)
        return _AxisOverlaps(
            np.cumsum(overlap_counts) - overlap_counts,
            overlap_counts,
            overlapping[1],
            intersection[overlapping],
            high[overlapping] - low[overlapping],
            box_high - box_low,
        )


def _compute_aligned_extents(boxes: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the (N, 2) x and y extents of boxes that are rotated to the nearest axis."""
    yaw = boxes[:, 6:]
    is_along_x = np.abs(yaw - np.floor(yaw / np.pi + 0.5) * np.pi) < np.pi / 4
    return np.where(is_along_x, boxes[:, [3, 4]], boxes[:, [4, 3]])
