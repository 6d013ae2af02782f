"""Placement of road users in a junction's lanes, pavements and crossings."""

import numpy as np
from numpy.random import Generator

from engine.datasets.classes import RoadUserKind
from engine.simulation.junction.plan import CYCLE_LANE_M, LANE_M, PAVEMENT_M, Junction
from engine.simulation.raycasting.placement import (
    sample_density_factor,
    sample_object_count,
    select_proposals,
)
from engine.simulation.site.class_priors import Priors, compute_mean_size, sample_sizes
from engine.utils.arrays import Floats

_PROPOSALS_PER_OBJECT = 5
_DENSITY_GAMMA_SHAPE = 5.0  # of the per-frame traffic density factor


def sample_junction_traffic(
    junction: Junction, priors: Priors, obstacles: Floats, max_distance_m: float, rng: Generator
) -> tuple[list[RoadUserKind], Floats]:
    """Sample kinds and non-overlapping `(N, 7)` ground boxes, up to `max_distance_m` along each road."""
    kinds: list[RoadUserKind] = []
    proposals = []
    # Longest kinds first, or most of their proposals would be rejected for overlap.
    for kind in sorted(priors, key=lambda kind: -compute_mean_size(priors[kind].sizes)[0]):
        density = sample_density_factor(_DENSITY_GAMMA_SHAPE, rng)
        object_count = sample_object_count(priors[kind], rng, density)
        sizes = sample_sizes(priors[kind].sizes, object_count, rng).repeat(_PROPOSALS_PER_OBJECT, axis=0)
        x, y, yaw = _sample_poses(junction, kind, len(sizes), max_distance_m, rng)
        proposals.append(np.column_stack([x, y, junction.compute_height(x, y) + sizes[:, 2] / 2, sizes, yaw]))
        kinds += [kind] * object_count
    boxes = np.concatenate(proposals)
    return select_proposals(kinds, boxes, np.arange(len(boxes)) // _PROPOSALS_PER_OBJECT, obstacles)


def _sample_poses(
    junction: Junction, kind: RoadUserKind, pose_count: int, max_distance_m: float, rng: Generator
) -> tuple[Floats, Floats, Floats]:
    """Sample x, y and yaw for right-hand traffic along +x, then rotate them onto one of four approaches."""
    approach, uniform = rng.integers(4, size=pose_count), rng.random(pose_count)
    kerb, crossing_kerb = junction.half_widths[approach % 2], junction.half_widths[1 - approach % 2]
    longitudinal = rng.uniform(-max_distance_m, max_distance_m, pose_count)
    yaw = rng.normal(0, 0.03, pose_count)
    if kind == "person":
        is_crossing = uniform < 0.25
        longitudinal = np.where(
            is_crossing,
            -crossing_kerb - rng.uniform(1, 4, pose_count),
            longitudinal * rng.uniform(0.5, 1, pose_count),
        )
        lateral = np.where(
            is_crossing,
            kerb * rng.uniform(-0.9, 0.9, pose_count),
            kerb + rng.uniform(0.6, PAVEMENT_M, pose_count),
        )
        yaw = np.pi * (rng.integers(2, size=pose_count) + is_crossing / 2) + rng.normal(0, 0.5, pose_count)
    elif kind == "bicycle":
        lateral = np.where(uniform < 0.7, kerb - CYCLE_LANE_M / 2, kerb + rng.uniform(1, 3, pose_count))
        yaw *= 4
    else:
        lane = rng.integers(np.array(junction.lanes)[approach % 2])
        lateral = (lane + 0.5) * LANE_M + rng.normal(0, 0.15, pose_count)
        is_turning = uniform < 0.12
        longitudinal = np.where(is_turning, crossing_kerb * rng.uniform(-0.6, 0.6, pose_count), longitudinal)
        lateral = np.where(is_turning, kerb * rng.uniform(-0.5, 0.5, pose_count), lateral)
        yaw = np.where(is_turning, rng.uniform(-np.pi / 2, np.pi / 2, pose_count), yaw)
        if kind in ("car", "van"):  # some are parked beyond the pavement
            is_parked = (uniform > 0.82) & (np.abs(longitudinal) > crossing_kerb + PAVEMENT_M)
            lateral = np.where(is_parked, kerb + PAVEMENT_M + rng.uniform(2.5, 4, pose_count), lateral)
            yaw = np.where(is_parked, yaw + np.pi / 2 * rng.integers(4, size=pose_count), yaw)
    rotation = approach * np.pi / 2
    return (
        longitudinal * np.cos(rotation) + lateral * np.sin(rotation),
        longitudinal * np.sin(rotation) - lateral * np.cos(rotation),
        yaw + rotation,
    )
