"""Rigid registration of a twin to the real site: ground planes first, then bird's-eye density maps."""

import math

import numpy as np
from scipy import fft, ndimage, optimize
from scipy.spatial.transform import Rotation

from engine.alignment.ground_plane import GroundPlane, fit_ground_plane
from engine.alignment.point_transforms import RigidTransform
from engine.alignment.reference_statistics import ReferenceStatistics
from engine.alignment.voxels import VoxelGrid, downsample_counts
from engine.geometry.occupancy import VOXEL_M
from engine.geometry.subsampling import sample_evenly
from engine.structures.frames import Frames
from engine.utils.arrays import Floats
from engine.utils.parallel import map_parallel
from guards.clouds import split_nulls
from guards.errors import InputError

_FRAME_COUNT = 20
_MIN_OBJECT_HEIGHT_M = 0.5
_VOXELS_PER_CELL, _YAW_STEPS = 4, 90  # resolution of the coarse search
_ZERO_YAW_BONUS = 1.03  # prefers no rotation if the map is rotationally symmetric, as bare scan rings are
_YAW_SCALE_M = 30.0  # converts yaw to arc length, so that one optimiser step size suits all parameters


def fit_rigid(frames: Frames, statistics: ReferenceStatistics) -> RigidTransform:
    """Fit a rigid transform with any yaw and translation, and a tilt of up to a few degrees."""
    voxels = statistics.voxels
    low, high = np.reshape(voxels.point_range, (2, 3))
    clouds = map_parallel(
        lambda load: split_nulls(load()[:, :3])[1], sample_evenly(frames.loaders, _FRAME_COUNT), None
    )
    if not len(points := np.concatenate([*clouds])):
        raise InputError("the frames contain only null returns. Check the source.")
    # Both point sets are centred, so that the twin's origin does not matter.
    twin_centre, real_centre = np.median(points, axis=0).round().astype(np.float64), (low + high) / 2
    # The window is twice the size of the range.
    half_size_m = VOXEL_M * _VOXELS_PER_CELL * math.ceil(max(voxels.shape[:2]) / _VOXELS_PER_CELL)
    window = VoxelGrid((-half_size_m, -half_size_m, -12, half_size_m, half_size_m, 12))
    if not len(points := window.crop_returns((points - twin_centre).astype(np.float32))):
        raise InputError(
            f"no point of the frames lies within {half_size_m:g} m of their median. Give them in metres."
        )
    ground = fit_ground_plane([points], window)

    is_point_elevated = ground.compute_point_heights(points) > _MIN_OBJECT_HEIGHT_M
    column = window.compute_indices(points) // window.shape[2]
    twin_map = np.bincount(2 * column + is_point_elevated, minlength=2 * math.prod(window.shape[:2]))
    is_voxel_elevated = statistics.ground.compute_voxel_heights(voxels) > _MIN_OBJECT_HEIGHT_M
    real_map = np.stack(
        [
            (statistics.mass * mask).sum(axis=2, dtype=np.float64)
            for mask in (~is_voxel_elevated, is_voxel_elevated)
        ]
    )
    x, y, yaw = _estimate_pose(
        np.moveaxis(twin_map.reshape(*window.shape[:2], 2), 2, 0) / len(points), real_map
    )

    rotation = (
        _compute_tilt(statistics.ground) * Rotation.from_euler("z", yaw) * _compute_tilt(ground).inv()
    ).as_matrix()
    target_x, target_y = np.array([x]) + real_centre[0], np.array([y]) + real_centre[1]
    ground_target = np.concatenate([target_x, target_y, statistics.ground.compute_z(target_x, target_y)])
    return RigidTransform(
        *RigidTransform.round_parameters(
            rotation, ground_target - rotation @ (twin_centre + np.array([0, 0, ground.height_m]))
        )
    )


def _compute_tilt(ground: GroundPlane) -> Rotation:
    return Rotation.align_vectors([[-ground.slope_x, -ground.slope_y, 1]], [[0, 0, 1]])[0]


def _estimate_pose(twin: Floats, real: Floats) -> tuple[float, float, float]:
    """Return the x and y (metres) of the twin map's centre relative to the real map's, and its yaw (radians).

    Each map is (2, X, Y): ground mass and elevated mass. Square roots are compared, because the few dense
    cells near a sensor would otherwise dominate.
    """
    coarse_pose = _search_coarse_pose(
        *(np.sqrt(downsample_counts(layers, _VOXELS_PER_CELL, (1, 2))) for layers in (twin, real))
    )
    twin, real = (np.sqrt(ndimage.gaussian_filter(layers, (0, 1, 1))) for layers in (twin, real))

    def compute_loss(pose: Floats) -> float:
        warped = _warp_map(twin, real.shape, pose[:2] / VOXEL_M, pose[2] / _YAW_SCALE_M)
        return -float((warped * real).sum() / np.sqrt((warped * warped).sum() + 1e-12))

    initial_pose = coarse_pose * (VOXEL_M * _VOXELS_PER_CELL, VOXEL_M * _VOXELS_PER_CELL, _YAW_SCALE_M)
    options = {
        "initial_simplex": np.vstack([initial_pose, initial_pose + np.eye(3)]),
        "xatol": 0.01,
        "fatol": 1e-5,
    }
    x, y, scaled_yaw = optimize.minimize(compute_loss, initial_pose, method="Nelder-Mead", options=options).x  # type: ignore[call-overload]
    return x, y, scaled_yaw / _YAW_SCALE_M


def _search_coarse_pose(twin: Floats, real: Floats) -> Floats:
    """Return the x and y shift (cells) and yaw (radians) that maximise the cross-correlation."""
    size = [fft.next_fast_len(a + b) for a, b in zip(twin.shape[1:], real.shape[1:], strict=True)]
    spectrum, best = fft.rfft2(real, size), (-1.0, np.zeros(3))
    for yaw in np.arange(_YAW_STEPS) * (2 * math.pi / _YAW_STEPS):
        rotated = _warp_map(twin, twin.shape, np.zeros(2), yaw)[:, ::-1, ::-1]
        correlation = fft.irfft2((spectrum * fft.rfft2(rotated, size)).sum(axis=0), size)
        if (score := correlation.max() * (1 if yaw else _ZERO_YAW_BONUS)) > best[0]:
            peak = np.unravel_index(correlation.argmax(), size)
            best = score, np.append(peak - np.add(twin.shape[1:], real.shape[1:]) / 2 + 1, yaw)
    return best[1]


def _warp_map(layers: Floats, shape: tuple[int, ...], shift: Floats, yaw: float) -> Floats:
    """Return a map of `shape`: the (2, X, Y) `layers`, rotated by `yaw` radians and moved `shift` cells."""
    inverse_rotation = np.array([[math.cos(yaw), math.sin(yaw)], [-math.sin(yaw), math.cos(yaw)]])
    source_centre, target_centre = (np.subtract(size[1:], 1) / 2 for size in (layers.shape, shape))
    offset = source_centre - inverse_rotation @ (target_centre + shift)
    return np.stack(
        [ndimage.affine_transform(layer, inverse_rotation, offset, shape[1:], order=1) for layer in layers]
    )
