"""Per-voxel occupancy frequency over a sequence of frames."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from guards.clouds import Cloud
from guards.digests import compute_digest

VOXEL_M = 0.5
_BITS_PER_AXIS = 20


class Occupancy:
    def __init__(self, voxels: NDArray[np.int64], share: NDArray[np.float64]) -> None:
        """Store (V,) ascending voxel keys, and the `share` of frames in which each contains a point.

        The parameter names are also the names of the cached arrays.
        """
        self.voxels, self.share = voxels, share

    @classmethod
    def from_clouds(cls, clouds: Iterable[Cloud]) -> "Occupancy":
        keys_per_frame = [np.unique(_compute_voxel_keys(points)) for points in clouds]
        voxel_keys, frame_counts = np.unique(np.concatenate(keys_per_frame), return_counts=True)
        return cls(voxel_keys, frame_counts / len(keys_per_frame))

    @cached_property
    def digest(self) -> str:
        return compute_digest(self.voxels.tobytes() + self.share.tobytes())

    def lookup_frequency(self, points: NDArray[np.floating]) -> NDArray[np.float64]:
        """Return the (N,) occupancy frequency at (N, 3+) `points`."""
        if not len(self.voxels):
            return np.zeros(len(points))
        keys = _compute_voxel_keys(points)
        indices = np.minimum(np.searchsorted(self.voxels, keys), len(self.voxels) - 1)
        return np.where(self.voxels[indices] == keys, self.share[indices], 0.0)


def _compute_voxel_keys(points: NDArray[np.floating]) -> NDArray[np.int64]:
    cells = np.floor(points[:, :3].astype(np.float64) / VOXEL_M) + 2 ** (_BITS_PER_AXIS - 1)
    x, y, z = cells.clip(0, 2**_BITS_PER_AXIS - 1).astype(np.int64).T
    keys: NDArray[np.int64] = (x << _BITS_PER_AXIS | y) << _BITS_PER_AXIS | z
    return keys
