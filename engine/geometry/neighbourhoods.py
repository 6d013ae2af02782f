"""Cached points around boxes, for repeated queries while the boxes are resized."""

import numpy as np
from numpy.typing import NDArray

from engine.geometry.iou import Cuboids
from engine.geometry.occupancy import Occupancy
from engine.geometry.points import SortedCloud, compute_local_offsets
from engine.utils.arrays import Floats


def compute_enclosing_sizes(inner: Floats, outer: Floats) -> Floats:
    """Return the minimum (N, 3) sizes at which the `outer` boxes contain the `inner` boxes.

    Both are (N, 7), with equal x, y and yaw.
    """
    sizes: Floats = inner[:, 3:6] + np.outer(2 * np.abs(inner[:, 2] - outer[:, 2]), (0, 0, 1))
    return sizes


class BoxNeighbourhoods:
    """The points inside (N, 7) envelope boxes.

    Queries give the same results as on the full cloud for boxes that have the envelopes' x, y and yaw and
    satisfy `contains_boxes`.
    """

    def __init__(self, cloud: SortedCloud, envelopes: Floats) -> None:
        self.envelopes = envelopes
        self._box_indices, self._points = cloud.gather_points(envelopes)
        x, y, self._z = np.ascontiguousarray(self._points.T)
        self._longitudinal, self._lateral = compute_local_offsets(
            np, Cuboids.from_boxes(envelopes), self._box_indices, x, y
        )
        self._point_occupancy: dict[str, Floats] = {}

    def contains_boxes(self, boxes: Floats) -> bool:
        return bool((compute_enclosing_sizes(boxes, self.envelopes) + 1e-6 < self.envelopes[:, 3:6]).all())

    def count_points(self, boxes: Floats) -> NDArray[np.int64]:
        return np.bincount(self._box_indices[self._compute_inside_mask(boxes)], minlength=len(boxes))

    def compute_mean_occupancy(self, boxes: Floats, occupancy: Occupancy) -> Floats:
        """Return the (N,) mean occupancy of each box's points, or 0 for an empty box."""
        if occupancy.digest not in self._point_occupancy:
            self._point_occupancy[occupancy.digest] = occupancy.lookup_frequency(self._points)
        is_inside = self._compute_inside_mask(boxes)
        box_indices = self._box_indices[is_inside]
        totals = np.bincount(box_indices, self._point_occupancy[occupancy.digest][is_inside], len(boxes))
        return totals / np.maximum(np.bincount(box_indices, minlength=len(boxes)), 1)

    def _compute_inside_mask(self, boxes: Floats) -> NDArray[np.bool_]:
        z, (half_length, half_width, half_height) = boxes[:, 2].copy(), boxes[:, 3:6].T / 2
        is_inside: NDArray[np.bool_] = self._longitudinal <= half_length.take(self._box_indices)
        is_inside &= self._lateral <= half_width.take(self._box_indices)
        is_inside &= np.abs(self._z - z.take(self._box_indices)) <= half_height.take(self._box_indices)
        return is_inside
