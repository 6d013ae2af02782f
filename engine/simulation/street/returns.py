"""The return model: range attenuation on asphalt, dropout on dark paint, and transmission through glass."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from engine.simulation.raycasting.bodies import NO_HIT, Body
from engine.simulation.raycasting.scanner import Rays, Scanner, scan_body
from engine.simulation.raycasting.scene_layout import ObjectIndices, cast_bodies
from engine.simulation.street.car_meshes import GlazedBody
from engine.simulation.street.scenery import StreetScenery
from engine.utils.arrays import Floats, Indices, Lengths, Mask, Vectors

_DARK_PAINT_PROBABILITY = 0.3
_REFLECTOR_FRACTION = 0.12  # of a car's returns: plates, lamps and reflectors, which never drop out


def cast_scenery(
    scenery: StreetScenery, origins: Vectors, directions: Vectors, rng: Generator
) -> tuple[Lengths, Mask]:
    """Return each ray's hit distance and whether attenuation drops it. Rays are in street coordinates."""
    depth, is_attenuated = np.full(len(origins), np.inf, np.float32), np.zeros(len(origins), bool)
    hits = scenery.geometry.body.compute_intersections(origins, directions)
    depth[hits.rows] = hits.distances
    is_attenuated[hits.rows] = _sample_range_dropout(
        hits.distances, scenery.dropout_range_m[hits.triangles], rng
    )
    return depth, is_attenuated


def cast_road_users(
    scanner: Scanner, rays: Rays, bodies: Sequence[GlazedBody], depth: Lengths, rng: Generator
) -> tuple[ObjectIndices, Mask]:
    """Reduce `depth` in place as `cast_bodies` does. Also return a mask of rays lost on paint or glass."""
    object_indices = cast_bodies(scanner, [glazed.body for glazed in bodies], depth)
    is_dropped = np.zeros(len(depth), bool)
    object_rays = np.flatnonzero(object_indices != NO_HIT)
    for body_index, (body, glass) in enumerate(bodies):
        if glass is not None:
            is_dropped[
                _sample_paint_dropout(
                    body, rays.select_rows(object_rays[object_indices[object_rays] == body_index]), rng
                )
            ] = True
    for body_index, (_, glass) in enumerate(bodies):
        if glass is not None:
            glass_rays, distances = scan_body(scanner, glass, max_depth_m=depth)
            uniform = rng.random(len(distances))
            return_probability = rng.uniform(0, 0.2)
            transmittance = rng.uniform(0.2, 0.75)
            is_blocked = (distances < depth[glass_rays.ray_index]) & (uniform > transmittance)
            ray_indices = glass_rays.ray_index[is_blocked]
            depth[ray_indices] = distances[is_blocked]
            object_indices[ray_indices] = body_index
            is_dropped[ray_indices] = uniform[is_blocked] < 1 - return_probability
    return object_indices, is_dropped


def _sample_paint_dropout(body: Body, rays: Rays, rng: Generator) -> Indices:
    hits = body.compute_intersections(rays.origins, rays.directions)
    is_dark = rng.random() < _DARK_PAINT_PROBABILITY
    normal_incidence_range_m, specularity = (
        (rng.uniform(25, 70), rng.uniform(0.4, 1)) if is_dark else rng.uniform((80, 0.2), (160, 0.5))
    )
    dropout_range_m = normal_incidence_range_m * np.maximum(hits.cosines, 1e-3) ** specularity
    is_random_dropout = rng.random(len(dropout_range_m)) < rng.uniform(0, 0.45 if is_dark else 0.1)
    is_dropped = (_sample_range_dropout(hits.distances, dropout_range_m, rng) | is_random_dropout) & (
        rng.random(len(dropout_range_m)) > _REFLECTOR_FRACTION
    )
    return rays.ray_index[hits.rows[is_dropped]]


def _sample_range_dropout(distances: Lengths, dropout_range_m: Floats, rng: Generator) -> Mask:
    """Sample a dropout mask, with probability 4%, 50% and 96% at 2/3, 1 and 1.5 times `dropout_range_m`."""
    odds = (distances / dropout_range_m) ** 8
    is_dropped: Mask = rng.random(len(distances)) * (1 + odds) > 1
    return is_dropped
