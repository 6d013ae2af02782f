"""Transforms that remove points where a twin is too dense, and add points where it is too sparse.

Their parameters are fractions, so they apply to frames of any size.
"""

from functools import cached_property

import msgspec
import numpy as np
from numpy.typing import NDArray

from engine.alignment.ground_plane import MAX_GROUND_HEIGHT_M, GroundPlane
from engine.alignment.point_hashing import compute_frame_seed, hash_to_uniform, to_unit_interval
from engine.alignment.voxels import Indices, VoxelGrid, unpack_float16
from engine.geometry.occupancy import VOXEL_M
from engine.structures.frames import Transform
from guards.clouds import Cloud, find_null_rows

MAX_OBJECT_HEIGHT_M = 4.25  # of a road user, above the ground
_DENSITY_STREAM = 2
_GROUND_NOISE_M = 0.02


def find_object_points(
    points: Cloud, voxel_indices: Indices, ground: GroundPlane
) -> tuple[Indices, NDArray[np.int64]]:
    """Return the indices of the points at road-user height, and how many of them share each one's voxel."""
    height = ground.compute_point_heights(points)
    rows = np.flatnonzero((height > MAX_GROUND_HEIGHT_M) & (height < MAX_OBJECT_HEIGHT_M))
    return rows, np.bincount(voxel_indices[rows])[voxel_indices[rows]]


def _scale_null_returns(points: Cloud, factor: float) -> Cloud:
    """Return `factor` times the frame's null returns, to preserve their fraction after resampling."""
    return np.zeros((round(len(find_null_rows(points)) * factor), 3), np.float32)


class DensityTransform(Transform, frozen=True, tag="Density"):
    voxels: VoxelGrid
    ground: GroundPlane
    keep_rates: bytes = msgspec.field(name="rates")  # per voxel: the probability of keeping a point
    protected_counts: bytes = msgspec.field(name="spared")  # per voxel: object points that are exempt
    kept_fraction: float = msgspec.field(name="kept_share")

    def __call__(self, points: Cloud) -> Cloud:
        returns = self.voxels.crop_returns(points)
        indices = self.voxels.compute_indices(returns)
        keep_probability = unpack_float16(self.keep_rates)[indices].astype(np.float64)
        rows, object_counts = find_object_points(returns, indices, self.ground)
        keep_probability[rows] += (1 - keep_probability[rows]) * np.minimum(
            unpack_float16(self.protected_counts)[indices[rows]] / object_counts, 1
        )
        kept = np.compress(hash_to_uniform(returns, _DENSITY_STREAM) < keep_probability, returns, axis=0)
        return np.concatenate([kept, _scale_null_returns(points, len(kept) / max(len(returns), 1))])

    def __str__(self) -> str:
        return f"thinned toward the real density, keeping {self.kept_fraction:.0%} of its returns"


class FillTransform(Transform, frozen=True, tag="Fill"):
    is_fill = True
    voxels: VoxelGrid
    ground: GroundPlane
    # Sampling weights: one per voxel, followed by one per column for its ground.
    deficit_weights: bytes = msgspec.field(name="lacking")
    fill_ratio: float = msgspec.field(name="added")  # points added per existing return in range

    @cached_property
    def _cumulative_weights(self) -> tuple[Indices, NDArray[np.float64]]:
        """The indices of the non-zero weights, and their cumulative sum."""
        weights = unpack_float16(self.deficit_weights)
        weight_indices = np.flatnonzero(weights)
        return weight_indices, np.cumsum(weights[weight_indices], dtype=np.float64)

    def __call__(self, points: Cloud) -> Cloud:
        voxels, (weight_indices, cumulative) = self.voxels, self._cumulative_weights
        returns = voxels.crop_returns(points)
        fill_count = round(self.fill_ratio * len(returns))
        if not fill_count or not len(weight_indices):
            return points[:, :3]
        stratum_offsets, *voxel_offsets = to_unit_interval(
            np.random.PCG64(compute_frame_seed(returns)).random_raw((4, fill_count))
        )
        sampled_indices = weight_indices[
            np.searchsorted(
                cumulative, (np.arange(fill_count) + stratum_offsets) * (cumulative[-1] / (fill_count + 1e-6))
            )
        ]
        is_ground = sampled_indices >= voxels.size
        cells = np.unravel_index(
            np.where(is_ground, (sampled_indices - voxels.size) * voxels.shape[2], sampled_indices),
            voxels.shape,
        )
        x, y, z = (
            voxels.point_range[axis] + VOXEL_M * (cells[axis] + voxel_offsets[axis]) for axis in range(3)
        )
        z = np.where(is_ground, self.ground.compute_z(x, y) + _GROUND_NOISE_M * (2 * voxel_offsets[2] - 1), z)
        filled = np.stack([x, y, z], axis=1, dtype=np.float32)
        return np.concatenate([points[:, :3], filled, _scale_null_returns(points, self.fill_ratio)])

    def __str__(self) -> str:
        fill_fraction = self.fill_ratio / (1 + self.fill_ratio)
        return (
            f"filled from the real occupancy of {VOXEL_M} m voxels, "
            f"which makes up {fill_fraction:.0%} of its returns"
        )
