"""Estimation of a frame's ground surface and the free height above it, from its points."""

from collections.abc import Sequence

import numpy as np
from numba import njit
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial import KDTree

from engine.utils.arrays import Floats, Indices, Lengths
from guards.clouds import Cloud

GROUND_BAND_M = 0.2  # points up to this height are ground or kerb
GROUND_TOLERANCE_M = 0.05  # points up to this height never belong to an object
_CELL_M, _FINE_CELL_M = 0.5, 0.25
_MAX_SLOPE = 0.2
_MAX_OBJECT_WIDTH_M = 8.0
_OBSTACLE_HEIGHT_M = 2.0  # a cell with a point between GROUND_BAND_M and this height is occupied
_MAX_SAMPLE_DISTANCE_M = 1.5
_SAMPLE_COUNT, _NEAR_SAMPLE_COUNT = 32, 8
_MAX_PLANE_RESIDUAL_M = 0.3
_MARGIN_M = 0.1
_BLOCK_SIZE, _MAX_DIP_M = 8, 0.6  # block size in cells; maximum depth of a cell below nearby blocks
_MAX_EXTRAPOLATION_M = 3.0
_GROUND_COUNT_COLUMN, _OBSTACLE_COUNT_COLUMN = 3, 4  # in the result of `_accumulate_cell_sums`


class GroundModel:
    def __init__(self, points: Cloud, point_range: Sequence[float]) -> None:
        self._corner = np.array(point_range[:2], float) - _MAX_OBJECT_WIDTH_M
        self._extent = np.array(point_range[3:5], float) + _MAX_OBJECT_WIDTH_M - self._corner
        x, y, z = np.ascontiguousarray(points[:, :3].T)
        cell, shape = self._compute_cell_indices(x, y, _CELL_M)
        min_z = _compute_cell_minima(cell, z, shape)
        sums = _accumulate_cell_sums(cell, x, y, z, min_z.ravel())
        is_ground = _classify_ground_cells(min_z) & (sums[:, _OBSTACLE_COUNT_COLUMN] == 0).reshape(shape)
        sums = sums[is_ground.ravel()]
        self._samples = sums[:, :3] / sums[:, _GROUND_COUNT_COLUMN, None]
        self._tree = KDTree(self._samples[:, :2], balanced_tree=False)
        ground_distance_m, nearest = ndimage.distance_transform_edt(~is_ground, _CELL_M, return_indices=True)
        self._cell = cell
        self._is_known = (
            np.pad(ground_distance_m[1:-1, 1:-1] < _MAX_EXTRAPOLATION_M, 1).ravel() & is_ground.any()
        )
        # Each point's height above the nearest ground cell.
        self.point_heights: Lengths = z - min_z[tuple(nearest)].ravel().take(cell)

        elevated_rows = np.flatnonzero(self.point_heights > GROUND_BAND_M)
        cell, shape = self._compute_cell_indices(x[elevated_rows], y[elevated_rows], _FINE_CELL_M)
        self._free_height = _compute_cell_minima(cell, self.point_heights[elevated_rows], shape).ravel()

    def is_ground(self, rows: Indices) -> NDArray[np.bool_]:
        """Return a mask of the points in `rows` that are classified as ground."""
        is_ground: NDArray[np.bool_] = self._is_known[self._cell[rows]] & (
            self.point_heights[rows] <= GROUND_TOLERANCE_M
        )
        return is_ground

    def estimate_support_heights(self, boxes: Floats) -> Floats:
        """Return the ground height under `(N, 7)` boxes; NaN if it is occupied, uneven or unobserved."""
        if len(self._samples) < _SAMPLE_COUNT or not len(boxes):
            return np.full(len(boxes), np.nan)
        distances, rows = map(np.asarray, self._tree.query(boxes[:, :2], _SAMPLE_COUNT))
        samples = self._samples[rows]
        # Fit a plane to the nearest samples. They may all lie on one ring, so the slope is regularised.
        design = np.dstack([np.ones(samples.shape[:2]), samples[..., :2] - boxes[:, None, :2]])
        weighted = (design / (distances[..., None] + 0.2) ** 3).transpose(0, 2, 1)
        plane = np.linalg.solve(weighted @ design + np.diag([0, 0.002, 0.002]), weighted @ samples[..., 2:])
        is_planar = (
            np.abs(design @ plane - samples[..., 2:])[:, :_NEAR_SAMPLE_COUNT].max(axis=(1, 2))
            < _MAX_PLANE_RESIDUAL_M
        )
        is_observed = distances[:, 2] < _MAX_SAMPLE_DISTANCE_M
        return np.where(is_observed & is_planar & self._has_free_space(boxes), plane[:, 0, 0], np.nan)

    def _has_free_space(self, boxes: Floats) -> NDArray[np.bool_]:
        sides = boxes[:, 3:5] + 2 * _MARGIN_M
        # At this spacing, the probes hit every cell that the footprint covers.
        counts = np.ceil(sides.max(axis=0) / (_FINE_CELL_M / 2)).astype(int) + 1
        longitudinal, lateral = (
            grid.ravel()
            for grid in np.meshgrid(*(np.linspace(-0.5, 0.5, probe_count) for probe_count in counts))
        )
        u = longitudinal * sides[:, :1]
        v = lateral * sides[:, 1:]
        cos = np.cos(boxes[:, 6:])
        sin = np.sin(boxes[:, 6:])
        cell, _ = self._compute_cell_indices(
            boxes[:, :1] + u * cos - v * sin, boxes[:, 1:2] + u * sin + v * cos, _FINE_CELL_M
        )
        is_free: NDArray[np.bool_] = self._free_height[cell].min(axis=1) > boxes[:, 5] + _MARGIN_M
        return is_free

    def _compute_cell_indices(
        self, x: NDArray[np.floating], y: NDArray[np.floating], size_m: float
    ) -> tuple[Indices, tuple[int, int]]:
        """Return flat cell indices and the grid shape. Points outside the grid are clamped to its border."""
        rows, columns = (int(size) for size in np.ceil(self._extent / size_m))
        row = ((x - float(self._corner[0])) / size_m).clip(0, rows - 1).astype(np.int64)
        column = ((y - float(self._corner[1])) / size_m).clip(0, columns - 1).astype(np.int64)
        return row * columns + column, (rows, columns)


def _compute_cell_minima(
    cell: Indices, values: NDArray[np.float32], shape: tuple[int, int]
) -> NDArray[np.float32]:
    minima = np.full(shape, np.inf, np.float32)
    np.minimum.at(minima.ravel(), cell, values)
    return minima


@njit(cache=True, nogil=True)  # type: ignore[untyped-decorator]
def _accumulate_cell_sums(cell: Indices, x: Lengths, y: Lengths, z: Lengths, min_z: Lengths) -> Floats:
    """Return per cell the x, y and z sums of its ground-band points, their count, and the obstacle count."""
    sums = np.zeros((len(min_z), 5))
    for row in range(len(cell)):
        cell_index, height = cell[row], z[row] - min_z[cell[row]]
        if height <= GROUND_BAND_M:
            for column, value in enumerate((x[row], y[row], z[row], np.float32(1))):
                sums[cell_index, column] += value
        elif height < _OBSTACLE_HEIGHT_M:
            sums[cell_index, _OBSTACLE_COUNT_COLUMN] += 1
    return sums


def _remove_low_outliers(min_z: NDArray[np.float32]) -> NDArray[np.float32]:
    """Set cells far below their surroundings to infinity, so that an outlier does not lower the ground."""
    padded = np.pad(min_z, [(0, -size % _BLOCK_SIZE) for size in min_z.shape], constant_values=np.inf)
    rows, columns = (size // _BLOCK_SIZE for size in padded.shape)
    blocks = np.sort(
        padded.reshape(rows, _BLOCK_SIZE, columns, _BLOCK_SIZE).swapaxes(1, 2).reshape(rows, columns, -1)
    )
    finite_counts = np.isfinite(blocks).sum(axis=2, keepdims=True)
    quartile = np.where(
        finite_counts >= _BLOCK_SIZE, np.take_along_axis(blocks, finite_counts // 4, axis=2), np.inf
    )[..., 0]
    # Use the second lowest neighbour, so that a whole block of outliers is also rejected.
    floor = ndimage.rank_filter(quartile, 1, size=3, mode="constant", cval=np.inf)
    if not (has_floor := np.isfinite(floor)).any():
        return min_z
    floor = floor[
        tuple(ndimage.distance_transform_edt(~has_floor, return_distances=False, return_indices=True))
    ]
    is_outlier = padded < floor.repeat(_BLOCK_SIZE, axis=0).repeat(_BLOCK_SIZE, axis=1) - _MAX_DIP_M
    return np.where(is_outlier, np.float32(np.inf), padded)[: min_z.shape[0], : min_z.shape[1]]


def _classify_ground_cells(min_z: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Return a mask of the cells that pass the morphological opening and maximum slope tests."""
    interior = _remove_low_outliers(np.pad(min_z[1:-1, 1:-1], 1, constant_values=np.inf))
    envelope = interior
    for _ in range(4):  # one sweep in each direction
        ramp = np.arange(envelope.shape[1], dtype=np.float32) * (_MAX_SLOPE * _CELL_M)
        envelope = np.rot90(np.minimum.accumulate(envelope - ramp, axis=1) + ramp)
    opened = ndimage.grey_opening(interior, size=(int(_MAX_OBJECT_WIDTH_M / _CELL_M) + 1,) * 2)
    return np.ascontiguousarray(interior < np.minimum(envelope, opened) + GROUND_BAND_M)
