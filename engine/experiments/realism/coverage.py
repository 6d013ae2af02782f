"""Real points in voxels that a set of frames never occupies, which no reweighting can reproduce."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from engine.alignment.voxels import VoxelGrid, downsample_counts
from engine.geometry.occupancy import VOXEL_M
from guards.clouds import Cloud

CELL_M = 1.0  # as in the ECCV 2026 entry


def count_points_per_cell(clouds: Iterable[Cloud], voxels: VoxelGrid) -> NDArray[np.floating]:
    """Return the `(X, Y, Z)` point counts in cubic cells of side `CELL_M`."""
    counts = voxels.count_points(
        np.concatenate([voxels.compute_indices(voxels.crop_returns(cloud)) for cloud in clouds])
    )
    return downsample_counts(counts, round(CELL_M / VOXEL_M), (0, 1, 2))


def compute_uncovered_map(
    clouds: Iterable[Cloud], real_counts: NDArray[np.floating], voxels: VoxelGrid
) -> NDArray[np.float64]:
    """Return an `(X, Y)` map of the fraction of real points in cells that `clouds` leave empty."""
    uncovered_counts = np.where(count_points_per_cell(clouds, voxels) > 0, 0, real_counts).sum(
        axis=2, dtype=np.float64
    )
    return np.asarray(uncovered_counts / real_counts.sum(dtype=np.float64))
