"""The only statistics of real frames that a fit may use: voxel counts and a few site-wide values."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.alignment.ground_plane import GROUND_FRAME_COUNT, GroundPlane, fit_ground_plane
from engine.alignment.moments import compute_axis_moments, compute_mean_and_covariance, compute_moment_sums
from engine.alignment.voxels import VoxelField, VoxelGrid
from engine.geometry.subsampling import sample_evenly
from engine.structures.frames import MAX_CACHED_FRAMES, Frames
from engine.utils.arrays import Floats
from engine.utils.parallel import map_parallel
from guards.clouds import Cloud, is_in_range
from guards.errors import InputError

MAX_REFERENCE_FRAMES = 200
_STATIC_OCCUPANCY = 0.7


class ReferenceStatistics(NamedTuple):
    voxels: VoxelGrid
    mass: VoxelField  # (X, Y, Z) fraction of the returns in each voxel
    is_static: NDArray[np.bool_]  # (X, Y, Z); the voxel or a neighbour is occupied in most frames
    null_fraction: float  # of the points in range
    ground: GroundPlane
    mean: Floats  # (3,) of the returns in range, in metres
    covariance: Floats  # (3, 3)


@dataclass(frozen=True)
class Reference:
    """The real frames that a stage receives. Each statistic is computed once and shared between stages."""

    _frames: Frames
    voxels: VoxelGrid

    @cached_property
    def axis_moments(self) -> tuple[Floats, Floats]:
        return compute_axis_moments(self._frames)

    @cached_property
    def statistics(self) -> ReferenceStatistics:
        voxels, loaders = self.voxels, sample_evenly(self._frames.loaders, MAX_REFERENCE_FRAMES)
        ground_frame_indices = set(sample_evenly(range(len(loaders)), GROUND_FRAME_COUNT))

        def summarise_frame(
            load: Callable[[], Cloud],
        ) -> tuple[Cloud, int, VoxelField, NDArray[np.bool_], Floats]:
            returns = voxels.crop_returns(points := load())
            counts = voxels.count_points(voxels.compute_indices(returns))
            in_range_count = int(is_in_range(points, voxels.point_range).sum())
            return returns, in_range_count, counts, _dilate_mask(counts > 0), compute_moment_sums(returns)

        mass = np.zeros(voxels.shape)
        occupied_frame_counts = np.zeros(voxels.shape, np.int16)
        sums = np.zeros((4, 4))
        clouds, point_count = list[Cloud](), 0
        for index, (returns, in_range_count, counts, is_occupied, frame_sums) in enumerate(
            map_parallel(summarise_frame, loaders, None)
        ):
            mass = mass + counts
            occupied_frame_counts = occupied_frame_counts + is_occupied
            sums = sums + frame_sums
            point_count = point_count + in_range_count
            if len(returns) and (index in ground_frame_indices or not clouds):
                clouds.append(returns)
        if not clouds:
            raise InputError(
                "the reference has no point in the track's range, other than null returns. Give real frames "
                "in metres, in the track's coordinates."
            )
        return ReferenceStatistics(
            voxels,
            (mass / mass.sum()).astype(np.float32),
            occupied_frame_counts >= _STATIC_OCCUPANCY * len(loaders),
            round(1 - float(mass.sum()) / point_count, 4),
            fit_ground_plane(clouds, voxels),
            *compute_mean_and_covariance(sums),
        )


def _dilate_mask(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Dilate an (X, Y, Z) mask by one voxel in every direction."""
    for axis in range(3):
        dilated, original = np.moveaxis(mask := mask.copy(), axis, 0), np.moveaxis(mask.copy(), axis, 0)
        dilated[1:] |= original[:-1]
        dilated[:-1] |= original[1:]
    return mask


def load_returns(frames: Frames, voxels: VoxelGrid) -> list[Cloud]:
    """Return the (N, 3) in-range returns of at most `MAX_CACHED_FRAMES` evenly spaced synthetic frames."""
    clouds = [
        *map_parallel(
            lambda load: voxels.crop_returns(load()), sample_evenly(frames.loaders, MAX_CACHED_FRAMES), None
        )
    ]
    if not any(map(len, clouds)):
        raise InputError(
            "the frames have no point in the track's range, other than null returns. Check their units, or "
            'put { op = "register" } first.'
        )
    return clouds
