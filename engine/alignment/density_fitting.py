"""Fitting of the density and fill transforms from a twin's per-voxel surplus and deficit of mass."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from engine.alignment.ground_plane import (
    GROUND_FRAME_COUNT,
    MAX_GROUND_HEIGHT_M,
    GroundPlane,
    fit_ground_plane,
)
from engine.alignment.reference_statistics import ReferenceStatistics
from engine.alignment.resampling import (
    MAX_OBJECT_HEIGHT_M,
    DensityTransform,
    FillTransform,
    find_object_points,
)
from engine.alignment.voxels import Indices, VoxelField, pack_float16
from engine.geometry.occupancy import VOXEL_M
from engine.geometry.subsampling import sample_evenly
from engine.utils.parallel import map_parallel
from guards.clouds import Cloud

# Object points protected per voxel. The largest quota within `_MAX_PROTECTED_FRACTION` is used.
_QUOTAS = (8, 4, 2, 1)
_MAX_PROTECTED_FRACTION = 0.2  # of a frame
# A voxel that is occupied in more than this fraction of frames is static, and gets a smaller quota.
_STATIC_OCCUPANCY, _STATIC_QUOTA_FACTOR = 0.6, 0.25
_MIN_RADIUS_M, _MAX_RADIUS_M = 0.5, 16.0
_MAX_CAR_HEIGHT_M, _MIN_BUS_LENGTH_M = 2.75, 5.0
_TRAFFIC_BLUR_SIGMA = 2  # voxels
_EPSILON = 1e-6


def fit_density(
    clouds: list[Cloud], statistics: ReferenceStatistics, target_size: float, radius_m: float
) -> DensityTransform:
    """Fit per-voxel keep probabilities that subsample `clouds` toward the reference density.

    Protected points at object height are matched to reference mass first. Other points are kept where
    reference mass remains within `radius_m`. `clouds` are (N, 3) returns in range, and `target_size` is the
    assumed number of returns in a real frame.
    """
    voxels, ground = statistics.voxels, _fit_twin_ground(clouds, statistics)

    def count_object_points(cloud: Cloud) -> tuple[Indices, Indices, Indices]:
        rows, _ = find_object_points(cloud, indices := voxels.compute_indices(cloud), ground)
        return indices, *np.unique(indices[rows], return_counts=True)

    point_voxels, object_voxels, object_counts = map(
        np.concatenate, zip(*map_parallel(count_object_points, clouds, None), strict=True)
    )
    quota_factors = np.where(
        voxels.count_points(object_voxels) > _STATIC_OCCUPANCY * len(clouds), _STATIC_QUOTA_FACTOR, 1
    )
    for quota in _QUOTAS:
        quotas = np.maximum(quota * quota_factors, 1)
        protected_mass = voxels.count_points(
            object_voxels, np.minimum(object_counts, quotas.ravel()[object_voxels])
        ) / len(clouds)
        if protected_mass.sum() <= _MAX_PROTECTED_FRACTION * target_size:
            break

    unprotected_mass = np.maximum(voxels.count_points(point_voxels) / len(clouds) - protected_mass, 0)
    surplus, _ = _match_mass(
        unprotected_mass,
        _match_mass(protected_mass, statistics.mass * target_size, _MAX_RADIUS_M)[1],
        radius_m,
    )
    kept_fraction = round(1 - float(surplus.sum()) * len(clouds) / len(point_voxels), 3)
    # Voxels that are empty here use their neighbours' rate, because other frames have other traffic.
    surplus, unprotected_mass = (
        np.where(unprotected_mass > _EPSILON, mass, _apply_box_filter(mass, 2))
        for mass in (surplus, unprotected_mass)
    )
    keep_rates = (1 - surplus / np.maximum(unprotected_mass, _EPSILON)).clip(0, 1)
    return DensityTransform(voxels, ground, pack_float16(keep_rates), pack_float16(quotas), kept_fraction)


def fit_fill(
    clouds: list[Cloud], statistics: ReferenceStatistics, target_size: float | None, max_share: float
) -> FillTransform:
    """Fit a transform that adds points where reference mass remains after matching all points of `clouds`.

    `target_size` is the number of returns per frame after filling. If it is None or 0, the fill fraction is
    the fraction of reference mass with no point within `_MIN_RADIUS_M`. It is at most `max_share`.
    """
    voxels = statistics.voxels
    point_voxels = np.concatenate([*map_parallel(voxels.compute_indices, clouds, None)])
    mass = voxels.count_points(point_voxels) / len(clouds)
    mean_size = sum(map(len, clouds)) / len(clouds)
    fill_fraction = (
        1 - mean_size / target_size
        if target_size
        else float(_match_mass(mass, statistics.mass * mean_size, _MIN_RADIUS_M)[1].sum()) / mean_size
    )
    fill_fraction = min(max(fill_fraction, 0), max_share)
    _, deficit = _match_mass(mass, statistics.mass * (mean_size / (1 - fill_fraction)), _MAX_RADIUS_M)

    # Filling traffic and parked cars would add unlabelled objects, so their mass is moved to the ground.
    height = statistics.ground.compute_voxel_heights(voxels)
    is_raised, is_structure = height > MAX_GROUND_HEIGHT_M, _find_structures(statistics, height)
    traffic_deficit = ndimage.gaussian_filter(
        (deficit * (is_raised & ~is_structure)).sum(axis=2), _TRAFFIC_BLUR_SIGMA
    )
    ground_deficit = (deficit * ~is_raised).sum(axis=2) + traffic_deficit
    weights = np.concatenate([(deficit * is_structure).ravel(), ground_deficit.ravel()])
    weights = weights / max(float(weights.max()), _EPSILON) * 60_000  # near the float16 maximum
    return FillTransform(
        voxels,
        _fit_twin_ground(clouds, statistics),
        pack_float16(weights),
        round(fill_fraction / (1 - fill_fraction), 4),
    )


def _find_structures(statistics: ReferenceStatistics, height: VoxelField) -> NDArray[np.bool_]:
    """Return an (X, Y, Z) mask of static structures, given each voxel's `height` above ground in metres.

    These are the voxels above all traffic, and static objects that are taller than a car and not bus-shaped.
    """
    is_overhead = height > MAX_OBJECT_HEIGHT_M
    is_tall = (statistics.is_static & (height > _MAX_CAR_HEIGHT_M) & ~is_overhead).any(axis=2)
    component_ids, _ = ndimage.label(is_tall, np.ones((3, 3)))
    component_lengths = [
        max(axis.stop - axis.start for axis in bounds)
        for bounds in ndimage.find_objects(component_ids)
        if bounds
    ]
    # `is_static` is dilated by one voxel on each side.
    is_bus = np.array([0, *component_lengths]) * VOXEL_M >= _MIN_BUS_LENGTH_M + 2 * VOXEL_M
    is_bus[component_ids[(statistics.is_static & (statistics.mass > 0) & is_overhead).any(axis=2)]] = False
    is_structure_column: NDArray[np.bool_] = (is_tall & ~is_bus[component_ids])[..., None]
    return is_overhead | (statistics.is_static & (height > MAX_GROUND_HEIGHT_M) & is_structure_column)


def _fit_twin_ground(clouds: list[Cloud], statistics: ReferenceStatistics) -> GroundPlane:
    return fit_ground_plane(
        sample_evenly([cloud for cloud in clouds if len(cloud)], GROUND_FRAME_COUNT), statistics.voxels
    )


def _match_mass(supply: VoxelField, demand: VoxelField, radius_m: float) -> tuple[VoxelField, VoxelField]:
    """Match `supply` to `demand` at increasing radii up to `radius_m`, and return the remainder of both.

    In each round, a voxel distributes its supply over the voxels within the radius in proportion to their
    demand, and no voxel receives more than its demand.
    """
    max_radius = math.ceil(radius_m / VOXEL_M)
    for radius in [*(step for step in (0, 1, 1, 2, 4, 8, 16) if step < max_radius), max_radius, max_radius]:
        local_demand = _apply_box_filter(demand, radius)
        supply_per_demand = np.where(
            local_demand > _EPSILON / (2 * radius + 1) ** 3, supply / np.maximum(local_demand, 1e-20), 0
        )
        coverage = _apply_box_filter(supply_per_demand, radius)
        supply = np.maximum(
            supply - supply_per_demand * _apply_box_filter(demand / np.maximum(coverage, 1), radius), 0
        )
        demand = demand * np.maximum(1 - coverage, 0)
    return supply, demand


def _apply_box_filter(field: VoxelField, radius: int) -> VoxelField:
    """Return the mean of `field` over a cube of `radius` voxels around each voxel."""
    filtered: VoxelField = np.maximum(ndimage.uniform_filter(field, 2 * radius + 1, mode="constant"), 0)
    return filtered
