"""The voxel grid in which real frames are counted. No finer detail of them is retained."""

import math
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from engine.geometry.occupancy import VOXEL_M
from guards.clouds import Cloud, is_in_range, split_nulls
from guards.errors import InputError

VoxelField = NDArray[np.floating]  # (X, Y, Z), one value per voxel
Indices = NDArray[np.intp]
_MAX_VOXELS = 30_000_000


class VoxelGrid(msgspec.Struct, frozen=True, dict=True):
    point_range: tuple[float, ...]

    @cached_property
    def shape(self) -> tuple[int, ...]:
        sides = np.subtract(self.point_range[3:], self.point_range[:3])
        shape = tuple(math.ceil(side / VOXEL_M) for side in sides)
        if math.prod(shape) > _MAX_VOXELS:
            raise InputError(
                f"the track's range holds over {_MAX_VOXELS:,} voxels of {VOXEL_M} m. Check the kit's "
                "point_cloud_range, or use `affine`."
            )
        return shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def compute_centres(self, axis: int) -> NDArray[np.float64]:
        return self.point_range[axis] + VOXEL_M * (np.arange(self.shape[axis]) + 0.5)

    def crop_returns(self, points: Cloud) -> Cloud:
        """Return the (M, 3) points that are in range and are not null returns."""
        inside = np.compress(is_in_range(points, self.point_range), points[:, :3], axis=0)
        return split_nulls(inside)[1]

    def compute_indices(self, points: Cloud) -> Indices:
        """Return the (N,) flat voxel indices of (N, 3+) `points`, which must be in range."""
        flat_indices = np.zeros(len(points), np.intp)
        for axis, voxel_count in enumerate(self.shape):
            cell = (points[:, axis].astype(np.float64) - self.point_range[axis]) / VOXEL_M
            flat_indices = flat_indices * voxel_count + np.minimum(cell.astype(np.intp), voxel_count - 1)
        return flat_indices

    def count_points(self, indices: Indices, weights: NDArray[np.floating] | None = None) -> VoxelField:
        """Return the (X, Y, Z) histogram of the flat voxel `indices`."""
        return np.bincount(indices, weights, self.size).astype(np.float32).reshape(self.shape)


def pack_float16(field: NDArray[np.floating]) -> bytes:
    """Encode as float16, which is precise enough and drops the low bits that differ between machines."""
    return field.astype("<f2").tobytes()


def unpack_float16(data: bytes) -> NDArray[np.float16]:
    return np.frombuffer(data, "<f2")


def downsample_counts(counts: NDArray[Any], factor: int, axes: Iterable[int]) -> NDArray[Any]:
    """Sum each run of `factor` cells along `axes`. The last run may be shorter."""
    for axis in axes:
        counts = np.add.reduceat(counts, np.arange(0, counts.shape[axis], factor), axis)
    return counts
