"""Point-in-box queries."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.geometry.device import CPU, Array, Device
from engine.geometry.grid import SpatialGrid
from engine.geometry.iou import Cuboids

_ROW_HEIGHT_M = 0.5


class SortedCloud:
    """A finite (N, 3+) cloud, indexed once so that each box tests only nearby points."""

    def __init__(self, points: NDArray[np.floating], device: Device = CPU) -> None:
        self._device = device
        self._grid = SpatialGrid(points[:, :2], 0, _ROW_HEIGHT_M, device)
        # Keeping the cloud's dtype halves the memory. Arithmetic with float64 boxes promotes it exactly.
        table = device.xp.take(device.to_device(points[:, :3]), self._grid.order, axis=0)
        self._xyz = [table[:, axis] for axis in range(3)]

    def count_points(self, boxes: NDArray[np.float64], pad_m: float = 0.0) -> NDArray[np.int64]:
        """Count the points in each of the (M, 7) boxes, padded by `pad_m` per side. Faces are inclusive."""
        counts = np.zeros(len(boxes), np.int64)
        for box_indices, _ in self._iter_inside_pairs(boxes, pad_m):
            counts += np.bincount(self._device.to_host(box_indices), minlength=len(boxes))
        return counts

    def compute_centroids(
        self, boxes: NDArray[np.float64], pad_m: float = 0.0
    ) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """Return each box's point count (M,) and centroid (M, 3). An empty box's centroid is zero."""
        counts, sums = np.zeros(len(boxes), np.int64), np.zeros((len(boxes), 3))
        for device_box_indices, sorted_indices in self._iter_inside_pairs(boxes, pad_m):
            box_indices = self._device.to_host(device_box_indices)
            counts += np.bincount(box_indices, minlength=len(boxes))
            for axis, values in enumerate(self._xyz):
                # Sequential accumulation makes the sum independent of the batch size.
                np.add.at(
                    sums[:, axis],
                    box_indices,
                    self._device.to_host(values[sorted_indices]).astype(np.float64),
                )
        return counts, sums / np.maximum(counts, 1)[:, None]

    def find_point_indices(
        self, boxes: NDArray[np.float64], pad_m: float = 0.0
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the (P,) box indices and (P,) point indices of all point-in-box pairs."""
        pairs, order = [(np.empty(0, np.int64), np.empty(0, np.int64))], self._grid.order
        for box_indices, sorted_indices in self._iter_inside_pairs(boxes, pad_m):
            pairs.append((self._device.to_host(box_indices), self._device.to_host(order[sorted_indices])))
        box_rows, point_rows = zip(*pairs, strict=True)
        return np.concatenate(box_rows), np.concatenate(point_rows)

    def gather_points(self, boxes: NDArray[np.float64]) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """Return the (P,) box indices and (P, 3) point coordinates of all point-in-box pairs."""
        index_batches, point_batches = [np.empty(0, np.int64)], [np.empty((0, 3))]
        for box_indices, sorted_indices in self._iter_inside_pairs(boxes, 0.0):
            index_batches.append(self._device.to_host(box_indices))
            point_batches.append(
                np.column_stack([self._device.to_host(axis[sorted_indices]) for axis in self._xyz])
            )
        return np.concatenate(index_batches), np.concatenate(point_batches)

    def _iter_inside_pairs(self, boxes: NDArray[np.float64], pad_m: float) -> Iterator[tuple[Array, Array]]:
        xp, (x, y, z) = self._device.xp, self._xyz
        cuboids = Cuboids.from_boxes(boxes, pad_m)
        half_extents, cuboids = cuboids.compute_half_extents(), cuboids.to_device(self._device)
        for box_indices, sorted_indices in self._grid.iter_candidates(
            boxes[:, :2], half_extents, np.zeros(len(boxes), np.int64)
        ):
            # Test the height first, because most candidates are ground points below the box.
            within_height = xp.nonzero(
                xp.abs(z[sorted_indices] - cuboids.z[box_indices]) <= cuboids.half_height[box_indices]
            )[0]
            box_indices, sorted_indices = box_indices[within_height], sorted_indices[within_height]
            longitudinal, lateral = compute_local_offsets(
                xp, cuboids, box_indices, x[sorted_indices], y[sorted_indices]
            )
            inside = xp.nonzero(
                (longitudinal <= cuboids.half_length[box_indices])
                & (lateral <= cuboids.half_width[box_indices])
            )[0]
            yield box_indices[inside], sorted_indices[inside]


def compute_local_offsets(
    xp: Any, cuboids: Cuboids, box_indices: Array, x: Array, y: Array
) -> tuple[Array, Array]:
    """Return each point's absolute longitudinal and lateral offset from its box's centre, in metres."""
    dx = x - cuboids.x[box_indices]
    dy = y - cuboids.y[box_indices]
    cos = cuboids.cos[box_indices]
    sin = cuboids.sin[box_indices]
    return xp.abs(dx * cos + dy * sin), xp.abs(dy * cos - dx * sin)
