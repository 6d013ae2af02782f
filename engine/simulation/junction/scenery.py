"""Static scenery of a junction: ground, buildings, poles and vegetation."""

from collections.abc import Iterator
from itertools import product

import numpy as np
from numpy.random import Generator

from engine.geometry.spacing import select_collision_free
from engine.simulation.junction.plan import PAVEMENT_M, Junction
from engine.simulation.meshes.primitives import (
    Triangles,
    build_cuboid,
    build_foliage,
    build_grid_mesh,
    build_tube,
)
from engine.simulation.meshes.scenery import Prop, build_tree_crown, compute_kerb_lines
from engine.simulation.raycasting.scene_layout import Scenery
from engine.utils.arrays import Floats

_EXTENT_M, _BUILDING_EXTENT_M = 130.0, 75.0
_QUADRANTS = np.array(list(product((1, -1), repeat=2)))


_PropPlacement = tuple[Floats, Prop]  # the prop's (x, y) position, and the prop


def build_scenery(junction: Junction, keep_out_boxes: Floats, seed: list[int], clutter_count: int) -> Scenery:
    """Build the scenery. `clutter_count` adds that many plants and furniture items, moving no other prop."""
    rng = np.random.default_rng(seed)
    placements = [
        *_generate_buildings(junction, rng),
        *_generate_poles(junction, rng),
        *_generate_vegetation(junction, rng, 22),
        *_generate_vegetation(junction, rng, clutter_count // 2),
        *_generate_street_furniture(junction, rng, clutter_count - clutter_count // 2),
    ]
    boxes = np.array([(*xy, 0, *prop.footprint_m, 1, 0) for xy, prop in placements])
    kept = select_collision_free(boxes, np.arange(len(boxes)), keep_out_boxes)
    boxes[:, 2] = junction.compute_height(boxes[:, 0], boxes[:, 1])
    triangles = [placements[row][1].triangles + boxes[row, :3] for row in kept]
    return Scenery.from_meshes(_build_ground(junction), triangles, boxes[kept])


def _build_ground(junction: Junction) -> Triangles:
    grid_lines = np.concatenate([np.arange(0, 60, 4.0), np.arange(60, _EXTENT_M + 1, 14)])
    half_axes = (
        np.concatenate([grid_lines, compute_kerb_lines(width)]) for width in junction.half_widths[::-1]
    )
    x, y = np.meshgrid(*(np.unique([lines, -lines]) for lines in half_axes))
    return build_grid_mesh(np.stack([x, y, junction.compute_height(x, y)], axis=2))


def _sample_roadside_position(
    junction: Junction, rng: Generator, min_distance_m: float, max_distance_m: float
) -> Floats:
    """Sample an `(x, y)` position at a given distance from one road's kerb, off the other road."""
    road = rng.integers(2)
    longitudinal = rng.uniform(junction.half_widths[1 - road] + min_distance_m, 48)
    lateral = junction.half_widths[road] + rng.uniform(min_distance_m, max_distance_m)
    position: Floats = _QUADRANTS[rng.integers(4)] * (
        (lateral, longitudinal) if road else (longitudinal, lateral)
    )
    return position


def _generate_buildings(junction: Junction, rng: Generator) -> Iterator[_PropPlacement]:
    for signs, road in product(_QUADRANTS, (0, 1)):
        longitudinal = junction.half_widths[1 - road] + rng.uniform(14, 30)
        while longitudinal < _BUILDING_EXTENT_M:
            frontage, depth, height = rng.uniform((10, 10, 7), (26, 16, 20))
            lateral = junction.half_widths[road] + PAVEMENT_M + rng.uniform(4, 18) + depth / 2
            centre = (longitudinal + frontage / 2, lateral)
            x, y = (depth, frontage) if road else (frontage, depth)
            if rng.random() < 0.7:
                yield signs * (centre[::-1] if road else centre), _build_box_prop(x, y, -1, height)
            longitudinal += frontage + rng.uniform(1, 9)


def _generate_poles(junction: Junction, rng: Generator) -> Iterator[_PropPlacement]:
    for signs in _QUADRANTS:  # traffic lights
        lamp = build_cuboid((-0.17, -0.17, 2.4), (0.17, 0.17, 3.4))
        traffic_light = Prop((0.3, 0.3), np.concatenate([_build_post(3.4), lamp]))
        yield signs * (junction.half_widths[::-1] + 0.8), traffic_light
    for _ in range(22):
        parts = [_build_post(height := float(rng.choice([2.8, 8.0])))]
        if height < 3:  # a sign; taller poles are street lamps
            parts.append(build_cuboid((-0.02, -0.3, 2.2), (0.02, 0.3, 2.8)))
        yield _sample_roadside_position(junction, rng, 0.4, 0.9), Prop((0.3, 0.3), np.concatenate(parts))


def _build_box_prop(length: float, width: float, bottom: float, top: float) -> Prop:
    return Prop(
        (length, width), build_cuboid((-length / 2, -width / 2, bottom), (length / 2, width / 2, top))
    )


def _build_post(height: float, radius: float = 0.07) -> Triangles:
    return build_tube((0, 0, -0.3), (0, 0, height), radius)


def _generate_vegetation(junction: Junction, rng: Generator, prop_count: int) -> Iterator[_PropPlacement]:
    for _ in range(prop_count):
        if rng.random() < 0.6:
            radius, trunk_height = rng.uniform(1.8, 3.8), rng.uniform(2.6, 3.8)
            crown = build_tree_crown(rng, radius, trunk_height, leaf_m=0.3)
            tree = np.concatenate([_build_post(trunk_height + radius, rng.uniform(0.12, 0.28)), crown])
            yield _sample_roadside_position(junction, rng, 3.5, 18), Prop((0.7, 0.7), tree)
        else:
            x, y, z = rng.uniform((0.5, 0.5, 0.4), (2.2, 2.2, 1.0))
            bush = build_foliage(rng, (x, y, z), 0.17) + np.array([0, 0, 0.8 * z])
            position = _sample_roadside_position(junction, rng, PAVEMENT_M + 2, 18)
            yield position, Prop((2 * x + 0.5, 2 * y + 0.5), bush)


def _generate_street_furniture(
    junction: Junction, rng: Generator, prop_count: int
) -> Iterator[_PropPlacement]:
    """Yield bollards, bins, cabinets and low walls, which are hard negatives for people and cars."""
    sizes = np.array([(0.15, 0.15, 0.9), (0.5, 0.5, 1.1), (0.45, 1.2, 1.5), (0.3, 5.0, 1.0), (1.3, 1.3, 2.8)])
    for _ in range(prop_count):
        x, y, z = sizes[rng.integers(len(sizes))] * rng.uniform(0.8, 1.2, 3)
        x, y = (x, y) if rng.random() < 0.5 else (y, x)
        min_distance_m = 0.3 + max(x, y) / 2
        position = _sample_roadside_position(junction, rng, min_distance_m, min_distance_m + PAVEMENT_M)
        yield position, _build_box_prop(x, y, -0.3, z)
