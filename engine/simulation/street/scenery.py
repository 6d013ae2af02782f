"""Static scenery of a street: the ground mesh and roadside props."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from engine.geometry.spacing import find_collisions
from engine.simulation.meshes.primitives import Triangles, build_grid_mesh
from engine.simulation.meshes.scenery import Prop, compute_kerb_lines
from engine.simulation.raycasting.scene_layout import Scenery
from engine.simulation.street import props
from engine.simulation.street.plan import (
    HALF_LENGTH_M,
    MAX_DEPTH_M,
    LandParcel,
    Street,
    StreetSide,
    choose_weighted,
)
from engine.simulation.street.strips import Strips, get_off_street_boxes
from engine.utils.arrays import Floats

_GROUND_STEP_M = 1.5
_TERRAIN_GRID_OFFSETS_M = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 5, 6, 7, 9, 11, 14, 18, 24, 32, 45, MAX_DEPTH_M])
_FURNITURE_BUILDERS = (
    props.build_pole,
    props.build_bins,
    props.build_cabinet,
    props.build_parked_bicycles,
    props.build_bush,
    props.build_shelter,
    props.build_container,
)
_FURNITURE_WEIGHTS = (10, 2.5, 2, 1.5, 1.5, 0.4, 0.4)
_BARRIER_BUILDERS = (props.build_hedge, props.build_wall, props.build_fence, None)
_CLUTTER_BUILDERS = (
    props.build_bush,
    props.build_tree,
    props.build_weeds,
    props.build_container,
    props.build_pole,
    props.build_bins,
)
# Per land use: the prop count per 100 m, and the mean distance from the parcel boundary in metres.
_CLUTTER_BY_LAND_USE = {
    "house": (28, 3),
    "terrace": (3, 0.1),
    "green": (75, 7),
    "field": (22, 14),
    "car park": (25, 12),
    "side street": (0, 0),
}
_PropPlacement = tuple[float, float, float, Prop]  # longitudinal, lateral, heading


class StreetScenery(NamedTuple):
    geometry: Scenery
    dropout_range_m: Floats  # per triangle: the range at which half of the returns drop out


def build_street_scenery(street: Street, strips: Strips, rng: Generator) -> StreetScenery:
    placements = list(_generate_median_props(street, rng))
    for side in street.sides:
        placements += _generate_kerbside_props(street, side, rng)
        for parcel in side.parcels:
            placements += _generate_parcel_props(street, side, parcel, rng)
    sizes = np.array([(*prop.footprint_m, 1) for *_, prop in placements])
    boxes = street.create_ground_boxes(np.array([placement[:3] for placement in placements]), sizes)
    kept = np.setdiff1d(
        np.arange(len(boxes)), find_collisions(boxes, get_off_street_boxes(street, strips))[0]
    )
    ground, ground_dropout_range_m = _build_ground(street, rng)
    triangles = [_transform_to_box(placements[row][3].triangles, boxes[row]) for row in kept]
    prop_dropout_range_m = np.repeat(rng.uniform(55, 130, len(kept)), [len(mesh) for mesh in triangles])
    geometry = Scenery.from_meshes(ground, triangles, boxes[kept])
    return StreetScenery(geometry, np.concatenate([ground_dropout_range_m, prop_dropout_range_m]))


def _transform_to_box(triangles: Triangles, box: Floats) -> Triangles:
    cos, sin = np.cos(box[6]), np.sin(box[6])
    rotated = triangles.reshape(-1, 3) @ np.array([(cos, sin, 0), (-sin, cos, 0), (0, 0, 1)])
    transformed: Triangles = rotated + np.array([box[0], box[1], box[2] - box[5] / 2])
    return transformed.reshape(-1, 3, 3)


def _build_ground(street: Street, rng: Generator) -> tuple[Triangles, Floats]:
    """Return the ground mesh, and each triangle's dropout range in metres."""
    lines = [np.zeros(1)]
    for side in street.sides:
        kerbs = compute_kerb_lines((street.median_m, side.kerb_offset_m))
        lines.append(side.sign * np.concatenate([kerbs, side.boundary_offset_m + _TERRAIN_GRID_OFFSETS_M]))
    steps = np.arange(-HALF_LENGTH_M - 15, HALF_LENGTH_M + 15, _GROUND_STEP_M)
    longitudinal, lateral = np.meshgrid(steps, np.unique(np.concatenate(lines)))
    grass_weight = np.zeros_like(longitudinal)
    for side in street.sides:
        verge_offset_m = side.kerb_offset_m if street.is_rural else side.boundary_offset_m
        grass_weight += (side.sign * lateral > verge_offset_m) * street.compute_unpaved_weight(
            side, longitudinal
        )
    roughness = rng.standard_normal(longitudinal.shape) * (0.004 + rng.uniform(0.01, 0.06) * grass_weight)
    heights = street.compute_height(longitudinal, lateral) + roughness
    triangles = build_grid_mesh(np.stack([*street.to_cartesian(longitudinal, lateral), heights], axis=2))
    return triangles, (rng.uniform(28, 55) + 25 * grass_weight[1:, 1:]).repeat(2)


def _generate_barrier(
    build_barrier: props.BarrierBuilder,
    start: float,
    end: float,
    lateral: float,
    height: float,
    rng: Generator,
) -> Iterator[_PropPlacement]:
    """Yield a barrier in segments short enough to follow the street's curvature."""
    segment_count = int((end - start) / 5) + 1
    length = (end - start) / segment_count
    prop = build_barrier(rng, length, height)
    for index in range(segment_count):
        yield start + (index + 0.5) * length, lateral, 0, prop


def _sample_poisson_positions(rng: Generator, per_100_m: float, start: float, end: float) -> Floats:
    return rng.uniform(start, end, rng.poisson(per_100_m * (end - start) / 100))


def _generate_median_props(street: Street, rng: Generator) -> Iterator[_PropPlacement]:
    if street.median_m and street.is_rural:
        for lateral in (0.3 - street.median_m, street.median_m - 0.3):
            yield from _generate_barrier(
                props.build_guard_rail, -HALF_LENGTH_M, HALF_LENGTH_M, lateral, 0.75, rng
            )
    for longitudinal in _sample_poisson_positions(
        rng, rng.uniform(2, 16) * bool(street.median_m), -HALF_LENGTH_M, HALF_LENGTH_M
    ):
        prop = choose_weighted(
            rng, (props.build_pole, props.build_tree, props.build_bush, props.build_weeds), (1, 1, 1, 1)
        )(rng)
        if prop.footprint_m[1] < 2 * street.median_m:
            yield longitudinal, 0, 0, prop


def _generate_kerbside_props(street: Street, side: StreetSide, rng: Generator) -> Iterator[_PropPlacement]:
    ends, kerb = (-HALF_LENGTH_M, HALF_LENGTH_M), side.kerb_offset_m
    for longitudinal in _sample_poisson_positions(
        rng, rng.uniform(2, 7) if street.is_rural else rng.uniform(8, 28), *ends
    ):
        prop = (
            props.build_pole(rng)
            if street.is_rural
            else choose_weighted(rng, _FURNITURE_BUILDERS, _FURNITURE_WEIGHTS)(rng)
        )
        offset = kerb + prop.footprint_m[1] / 2 + rng.uniform(0.1, side.pavement_m - 0.5)
        yield longitudinal, side.sign * offset, rng.normal(0, 0.08), prop
    if rng.random() < 0.35:  # a row of trees
        for longitudinal in np.arange(*ends, rng.uniform(8, 20)):
            yield longitudinal + rng.normal(), side.sign * (kerb + 0.9), 0, props.build_tree(rng)
    if street.is_rural and rng.random() < 0.55:
        start, end = np.sort(rng.uniform(-2 * HALF_LENGTH_M, 2 * HALF_LENGTH_M, 2)).clip(*ends)
        if end - start > 5:
            yield from _generate_barrier(
                props.build_guard_rail, start, end, side.sign * (kerb + 0.5), 0.75, rng
            )
    if side.parking in ("kerb", "bays"):  # hard negatives in parking spaces
        for longitudinal in _sample_poisson_positions(rng, 1.5, *ends):
            prop = choose_weighted(
                rng,
                (props.build_container, props.build_bush, props.build_bins, props.build_tree),
                (1, 2, 1, 2),
            )(rng)
            yield longitudinal, side.sign * (kerb - 1.8 + prop.footprint_m[1] / 2), 0, prop


def _generate_parcel_props(
    street: Street, side: StreetSide, parcel: LandParcel, rng: Generator
) -> Iterator[_PropPlacement]:
    start, end, use = parcel
    edge, heading = side.boundary_offset_m, 0 if side.sign > 0 else np.pi
    if use in ("house", "terrace", "car park"):
        length, depth = end - start - (0.2 if use == "terrace" else rng.uniform(3, 7)), rng.uniform(8, 14)
        setback = {"house": side.garden_m + rng.uniform(0, 2), "terrace": rng.uniform(0, 0.8), "car park": 26}
        offset = edge + setback[use] + depth / 2
        yield start + length / 2, side.sign * offset, heading, props.build_house(rng, length, depth)
    if use in ("house", "green", "field"):
        longitudinal = start
        while longitudinal < end - 2:
            barrier_length, height = min(rng.uniform(2.5, 16), end - longitudinal), rng.uniform(0.6, 2.1)
            if build_barrier := choose_weighted(
                rng, _BARRIER_BUILDERS, (4, 3, 3, 1.5 if use == "house" else 14)
            ):
                yield from _generate_barrier(
                    build_barrier,
                    longitudinal,
                    longitudinal + barrier_length,
                    side.sign * (edge + 0.5),
                    height,
                    rng,
                )
            longitudinal += barrier_length + rng.uniform(0, 3)
    # A boundary between adjacent parcels.
    if use == "house" and (build_barrier := choose_weighted(rng, _BARRIER_BUILDERS, (2, 1, 2, 2))):
        prop = build_barrier(rng, side.garden_m, rng.uniform(0.7, 1.9))
        yield start, side.sign * (edge + 0.5 + side.garden_m / 2), np.pi / 2, prop
    # Prop density decreases away from the road, where most props would be occluded.
    per_100_m, depth = _CLUTTER_BY_LAND_USE[use]
    for longitudinal in _sample_poisson_positions(rng, per_100_m * rng.uniform(0.3, 1.7), start, end):
        prop = choose_weighted(rng, _CLUTTER_BUILDERS, (6, 4, 2, 0.4, 1, 0.6))(rng)
        offset = edge + prop.footprint_m[1] / 2 + min(rng.exponential(depth), 40)
        yield longitudinal, side.sign * offset, rng.normal(0, 0.3), prop
    if use != "side street" and rng.random() < 0.45:  # background, visible through gaps
        prop = (
            props.build_house(rng, rng.uniform(8, 20), 10)
            if rng.random() < 0.6
            else props.build_hedge(rng, 8, 2.5)
        )
        if not street.is_rural:
            yield rng.uniform(start, end), side.sign * (edge + rng.uniform(22, 40)), heading, prop
