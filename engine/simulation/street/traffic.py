"""Placement of road users on a street: vehicles in rows, people on pavements, cyclists by the kerb."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.random import Generator

from engine.datasets.classes import RoadUserKind
from engine.simulation.raycasting.placement import (
    sample_density_factor,
    sample_object_count,
    select_proposals,
)
from engine.simulation.site.class_priors import Priors, sample_sizes
from engine.simulation.street.plan import Street
from engine.simulation.street.strips import Strip, Strips
from engine.utils.arrays import Floats, Mask

_PROPOSALS_PER_OBJECT, _ROW_LENGTH_LIMIT, _START_STEP_M = 4, 9, 2.0
_DENSITY_GAMMA_SHAPE, _LOW_TRAFFIC_PROBABILITY, _IRREGULAR_POSE_PROBABILITY = 7.0, 0.06, 0.05
_VEHICLE_GROUPS: tuple[tuple[RoadUserKind, ...], ...] = (("bus", "truck"), ("car", "van"), ("motorcycle",))
_FrenetPose = tuple[float, float, float]  # longitudinal, lateral, heading


def sample_street_traffic(
    street: Street,
    strips: Strips,
    priors: Priors,
    obstacles: Floats,
    is_in_range: Callable[[Floats], Mask],
    rng: Generator,
) -> tuple[list[RoadUserKind], Floats]:
    """Sample kinds and non-overlapping `(N, 7)` boxes on the ground that satisfy `is_in_range`."""
    density_scale = 0.08 if rng.random() < _LOW_TRAFFIC_PROBABILITY else 1.06
    density = density_scale * street.traffic_density * sample_density_factor(_DENSITY_GAMMA_SHAPE, rng)
    all_strips = [*strips.on_street, *strips.off_street]
    starts, weights = _list_row_starts(street, all_strips, is_in_range)
    kinds: list[RoadUserKind] = []
    proposals, object_indices = [np.empty((0, 7))], [np.empty(0, np.int64)]
    for group in (*_VEHICLE_GROUPS, ("bicycle",), ("person",)):
        group_kinds, sizes = _sample_group(group, priors, density, rng)
        if not group_kinds or not len(starts):
            continue
        # Only cars and vans park in bays and driveways.
        is_allowed = np.array(
            ["car" in group or not (strip.is_side_by_side or strip.outward) for strip in all_strips]
        )
        group_weights = weights * np.where(is_allowed[starts[:, 0].astype(int)], 1, 1e-6)
        for _ in range(_PROPOSALS_PER_OBJECT):
            selected_starts = starts[
                rng.choice(len(starts), len(group_kinds), p=group_weights / group_weights.sum())
            ]
            if group in _VEHICLE_GROUPS:
                poses = np.array(
                    list(_generate_vehicle_poses(street, all_strips, selected_starts, sizes, rng))
                )
            else:
                poses = _sample_pavement_poses(street, group_kinds[0], selected_starts[:, 2], rng)
            boxes = street.create_ground_boxes(poses, sizes)
            rows = np.flatnonzero(is_in_range(boxes))
            proposals.append(boxes[rows])
            object_indices.append(len(kinds) + rows)
        kinds += group_kinds
    return select_proposals(kinds, np.concatenate(proposals), np.concatenate(object_indices), obstacles)


def _sample_group(
    group: tuple[RoadUserKind, ...], priors: Priors, density: float, rng: Generator
) -> tuple[list[RoadUserKind], Floats]:
    """Sample the kinds and `(N, 3)` sizes of a group's objects, in random order."""
    counts = {kind: sample_object_count(priors[kind], rng, density) for kind in group if kind in priors}
    kinds = [kind for kind, count in counts.items() for _ in range(count)]
    sizes = [sample_sizes(priors[kind].sizes, count, rng) for kind, count in counts.items()]
    order = rng.permutation(len(kinds))
    return [kinds[index] for index in order], np.concatenate([np.empty((0, 3)), *sizes])[order]


def _list_row_starts(
    street: Street, strips: list[Strip], is_in_range: Callable[[Floats], Mask]
) -> tuple[Floats, Floats]:
    """Return candidate row starts and their sampling weights.

    The starts are `(N, 4)`: strip index, offset along the strip, longitudinal and lateral position.
    """
    rows = []
    for strip_index, strip in enumerate(strips):
        offset = np.arange(0, strip.length, _START_STEP_M)
        longitudinal = strip.longitudinal + offset * (not strip.outward)
        lateral = strip.lateral + offset * strip.outward
        rows.append(np.column_stack([np.full(len(offset), strip_index), offset, longitudinal, lateral]))
    starts = np.concatenate(rows)
    poses = np.column_stack([starts[:, 2:], np.zeros(len(starts))])
    starts = starts[is_in_range(street.create_ground_boxes(poses, np.ones_like(poses)))]
    return starts, np.array([strip.weight for strip in strips])[starts[:, 0].astype(int)]


def _generate_vehicle_poses(
    street: Street, strips: list[Strip], starts: Floats, sizes: Floats, rng: Generator
) -> Iterator[_FrenetPose]:
    """Yield a pose per vehicle: next to the previous one, or at its entry in `starts` for a new row."""
    remaining, offset, direction, max_gap_m, strip = 0, 0.0, 1, 0.0, strips[0]
    for (strip_index, start, longitudinal, lateral), (length, width, _) in zip(starts, sizes, strict=True):
        if rng.random() < _IRREGULAR_POSE_PROBABILITY:  # turning, or parked irregularly
            yield longitudinal, lateral * rng.uniform(0.2, 1.1), rng.uniform(-np.pi, np.pi)
            continue
        if not remaining or not 0 <= offset + direction <= strip.length + 1:
            strip, offset = strips[int(strip_index)], start + rng.uniform(0, _START_STEP_M)
            remaining, direction = int(rng.integers(1, _ROW_LENGTH_LIMIT)), int(rng.choice([-1, 1]))
            max_gap_m = rng.uniform(1.2, 3) if strip.is_parking else float(rng.choice([4, 12, 30]))
        if strip.is_side_by_side:
            spacing = (width + rng.uniform(0.5, 1.1)) / strip.skew
        else:
            spacing = length + rng.uniform(0.5 if strip.is_parking else 1.5, max_gap_m)
        # Arc length is shorter on the inside of a bend.
        spacing /= 1 if strip.outward else 1 - street.curvature * strip.lateral
        centre, jitter = offset + direction * spacing / 2, rng.normal(0, 0.13 if strip.is_parking else 0.25)
        offset, remaining = offset + direction * spacing, remaining - 1
        is_reversed = strip.is_parking and rng.random() < (0.35 if strip.is_side_by_side else 0.15)
        heading = strip.heading + np.pi * is_reversed + rng.normal(0, 0.03)
        if strip.outward:
            yield strip.longitudinal + jitter, strip.lateral + strip.outward * centre, heading
        else:
            yield strip.longitudinal + centre, strip.lateral + jitter, heading


def _sample_pavement_poses(
    street: Street, kind: RoadUserKind, longitudinal: Floats, rng: Generator
) -> Floats:
    pose_count = len(longitudinal)
    sides = np.array([(side.sign, side.kerb_offset_m, side.pavement_m) for side in street.sides])
    (sign, kerb, pavement), uniform = sides[rng.integers(2, size=pose_count)].T, rng.random(pose_count)
    offset = kerb + pavement * rng.uniform(0.15, 0.9, pose_count)
    heading = np.pi * rng.integers(2, size=pose_count)
    if kind == "person":
        is_crossing = uniform < 0.2
        offset = np.where(is_crossing, kerb * rng.random(pose_count), offset)
        heading = heading + is_crossing * np.pi / 2 + rng.normal(0, 0.5, pose_count)
    else:
        offset = np.where(uniform < 0.6, street.median_m + street.lanes * street.lane_m - 0.5, offset)
        heading = np.pi * (sign > 0) + rng.normal(0, 0.12, pose_count)
    return np.column_stack([longitudinal + rng.uniform(-1, 1, pose_count), sign * offset, heading])
