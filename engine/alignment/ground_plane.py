"""Robust fitting of a single ground plane to a site."""

from collections.abc import Iterable

import msgspec
import numpy as np
from numpy.typing import NDArray

from engine.alignment.voxels import VoxelField, VoxelGrid
from guards.clouds import Cloud

MAX_GROUND_HEIGHT_M = 0.3  # above the plane; higher points are not ground
GROUND_FRAME_COUNT = 10  # enough for a stable fit
_COLUMN_M, _LAYER_M = 4.0, 0.04
_TOLERANCES_M = (2.0, 1.0, 0.5, 0.25, 0.15, 0.15)


class GroundPlane(msgspec.Struct, frozen=True):
    slope_x: float
    slope_y: float
    height_m: float  # at the origin

    def compute_z(self, x: NDArray[np.floating], y: NDArray[np.floating]) -> NDArray[np.floating]:
        return np.asarray(self.slope_x * x + self.slope_y * y + self.height_m)

    def compute_point_heights(self, points: Cloud) -> NDArray[np.floating]:
        """Return the (N,) heights of (N, 3+) `points` above the plane, in metres."""
        return np.asarray(points[:, 2] - self.compute_z(points[:, 0], points[:, 1]))

    def compute_voxel_heights(self, voxels: VoxelGrid) -> VoxelField:
        """Return the (X, Y, Z) heights of the voxel centres above the plane, in metres."""
        x, y, z = np.ix_(*map(voxels.compute_centres, range(3)))
        return (z - self.compute_z(x, y)).astype(np.float32)


def fit_ground_plane(clouds: Iterable[Cloud], voxels: VoxelGrid) -> GroundPlane:
    """Fit a plane through the densest layer of each column, rejecting outliers such as roofs.

    `clouds` are (N, 3), with every point inside the range of `voxels`.
    """
    low, cell_sizes = np.array(voxels.point_range[:3]), np.array([_COLUMN_M, _COLUMN_M, _LAYER_M])
    shape = ((voxels.point_range[3:] - low) // cell_sizes).astype(int) + 2
    cells = ((np.concatenate([*clouds]) - low) / cell_sizes).astype(np.intp)
    counts = np.bincount(np.ravel_multi_index(cells.T, shape), minlength=shape.prod()).reshape(shape)
    x, y = np.nonzero(counts.any(axis=2))
    pair_counts = counts[x, y, :-1] + counts[x, y, 1:]  # a flat ground may straddle two layers
    layer, mass = pair_counts.argmax(axis=1), pair_counts.max(axis=1)
    z = low[2] + _LAYER_M * (layer + 0.5 + counts[x, y, layer + 1] / mass)
    design_matrix = np.column_stack(
        [low[0] + _COLUMN_M * (x + 0.5), low[1] + _COLUMN_M * (y + 0.5), np.ones(len(z))]
    )
    weights = np.sqrt(mass)
    plane = np.array([0, 0, np.quantile(z, 0.5, weights=weights, method="inverted_cdf")])
    for tolerance in _TOLERANCES_M:
        weighted = design_matrix.T * weights * (np.abs(design_matrix @ plane - z) < tolerance)
        # Regularised, because the columns may be few or collinear.
        plane += np.linalg.solve(
            weighted @ design_matrix + np.diag([10, 10, 1e-6]), weighted @ (z - design_matrix @ plane)
        )
    slope_x, slope_y, height_m = plane.tolist()
    return GroundPlane(round(slope_x, 5), round(slope_y, 5), round(height_m, 2))
