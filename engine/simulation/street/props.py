"""Roadside prop meshes, each with its origin at the centre of its base and its length along x."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from engine.simulation.meshes.primitives import (
    Triangles,
    build_cuboid,
    build_ellipsoid,
    build_foliage,
    build_tube,
    build_wheel_rim,
)
from engine.simulation.meshes.scenery import Prop, build_tree_crown

FOUNDATION_DEPTH_M = 0.6  # depth below the ground, so that no gap shows on a slope
_CUBE = build_cuboid((0, 0, 0), (1, 1, 1))
_POST = build_tube((0, 0, 0), (0, 0, 1), 1)
_SPHERE = build_ellipsoid((0, 0, 0), 1, 2)
_BICYCLE = np.concatenate(
    [
        *(build_wheel_rim(x, 0.34, 0.03) for x in (-0.54, 0.54)),
        *(build_tube((-0.1, 0, 0.3), (x, 0, 0.97), 0.03, sides=4) for x in (-0.3, 0.4)),
        build_tube((-0.35, 0, 0.9), (0.4, 0, 0.9), 0.03, sides=4),
        build_tube((0.38, -0.3, 1.03), (0.38, 0.3, 1.03), 0.02, sides=4),
    ]
)


def _build_cuboids(
    length: float, width: float, bottom: float, top: float, x: ArrayLike = 0, y: float = 0
) -> Triangles:
    """Build one cuboid centred at each `x`."""
    cuboid = _CUBE * (length, width, top - bottom) + (-length / 2, y - width / 2, bottom)
    return _repeat_along_x(cuboid, x)


def _repeat_along_x(triangles: Triangles, x: ArrayLike) -> Triangles:
    copies: Triangles = triangles + np.reshape(x, (-1, 1, 1, 1)) * (1, 0, 0)
    return copies.reshape(-1, 3, 3)


def _build_post(radius: float, height: float) -> Triangles:
    return _POST * (radius, radius, height + FOUNDATION_DEPTH_M) - (0, 0, FOUNDATION_DEPTH_M)


def _assemble_prop(length: float, width: float, *parts: Triangles) -> Prop:
    return Prop((length, width), np.concatenate(parts))


def build_house(rng: Generator, length: float, depth: float) -> Prop:
    """Build a building that faces -y, with piers between recessed windows, and optional steps or a bay."""
    height, front, sill = rng.uniform(4, 14), -depth / 2, rng.uniform(0.3, 1.5)
    recess = rng.uniform(0.1, 0.5)
    piers = np.linspace(0.7 - length / 2, length / 2 - 0.7, int(length / 3) + 2)
    parts = [
        _build_cuboids(length, depth - recess, -2, height, y=recess / 2),
        _build_cuboids(length, recess, -2, sill, y=front + recess / 2),
        _build_cuboids(length, recess, sill + 1.5, height, y=front + recess / 2),
        _build_cuboids(1.4, recess, sill, sill + 1.5, piers, front + recess / 2),
    ]
    porch_m, x = rng.uniform(0.4, 1.0) * (rng.random() < 0.5), rng.uniform(-0.3, 0.3) * length
    if porch_m:
        parts.append(
            _build_cuboids(rng.uniform(1.2, 3.5), 2 * porch_m, -1, float(rng.choice([0.4, 0.9, 3])), x, front)
        )
    return _assemble_prop(length, depth + 2 * porch_m, *parts)


def build_wall(rng: Generator, length: float, height: float) -> Prop:
    thickness = rng.uniform(0.2, 0.4)
    pier = _build_cuboids(0.4, 0.4, -FOUNDATION_DEPTH_M, height + 0.2, 0.2 - length / 2)
    return _assemble_prop(length, 0.4, _build_cuboids(length, thickness, -FOUNDATION_DEPTH_M, height), pier)


def build_fence(rng: Generator, length: float, height: float) -> Prop:
    pitch = rng.uniform(0.14, 0.3)
    pickets = _build_cuboids(
        pitch * rng.uniform(0.15, 0.7), 0.03, 0, height, np.arange(-length / 2, length / 2, pitch)
    )
    plinth = _build_cuboids(length, 0.2, -FOUNDATION_DEPTH_M, rng.uniform(0, 0.5))
    return _assemble_prop(
        length, 0.2, pickets, plinth, _build_cuboids(length, 0.04, height - 0.2, height - 0.13)
    )


def build_guard_rail(rng: Generator, length: float, height: float) -> Prop:
    top = min(height, 0.75)
    posts = _build_cuboids(
        0.08, 0.1, -FOUNDATION_DEPTH_M, top, np.arange(-length / 2, length / 2, rng.choice([2, 4]))
    )
    return _assemble_prop(length, 0.2, posts, _build_cuboids(length, 0.16, top - 0.31, top))


def build_hedge(rng: Generator, length: float, height: float) -> Prop:
    """Build a rectangular hedge: leaves around an opaque core."""
    width, leaf_size = rng.uniform(0.6, 1.7), rng.uniform(0.08, 0.2)
    centres = rng.uniform(-1, 1, (int(70 * length), 1, 3))
    centres *= rng.uniform(0.85, 1, (len(centres), 1, 1)) / np.abs(centres).max(axis=2, keepdims=True)
    leaves = (centres + np.array([0, 0, 1])) * (length, width, height) / 2
    leaves = leaves + rng.uniform(-leaf_size, leaf_size, (len(centres), 3, 3))
    core = _build_cuboids(length - 0.3, width * rng.uniform(0.3, 0.8), -FOUNDATION_DEPTH_M, 0.85 * height)
    return _assemble_prop(length + 0.2, width + 0.3, leaves, core)


def build_bush(rng: Generator) -> Prop:
    x, y, z = rng.uniform((0.5, 0.5, 0.35), (2.4, 1.3, 1.3))
    core = _SPHERE * (x, y, z) * rng.uniform(0.3, 0.8)
    leaves = np.concatenate([build_foliage(rng, (x, y, z), rng.uniform(0.1, 0.2)), core])
    return Prop((2 * x + 0.4, 2 * y + 0.4), leaves + np.array([0, 0, 0.7 * z]))


def build_weeds(rng: Generator) -> Prop:
    x, y, z = rng.uniform((1, 0.4, 0.1), (3.5, 1.2, 0.7))
    return Prop((2 * x, 2 * y), build_foliage(rng, (x, y, z), 0.08))


def build_tree(rng: Generator) -> Prop:
    radius, trunk_height, trunk_radius = rng.uniform(1.2, 3.5), rng.uniform(1.7, 3.5), rng.uniform(0.07, 0.4)
    crown = build_tree_crown(rng, radius, trunk_height, leaf_m=0.25)
    return _assemble_prop(
        2 * trunk_radius + 0.2,
        2 * trunk_radius + 0.2,
        _build_post(trunk_radius, trunk_height + radius),
        crown,
    )


def build_pole(rng: Generator) -> Prop:
    """Build a bollard, a sign or a street lamp."""
    height, half_size = float(rng.choice([0.9, 1.6, 2.8, 7.0])), rng.uniform(0.2, 0.45)
    sign = [_build_cuboids(0.04, 2 * half_size, height - 2 * half_size, height)] if 1 < height < 3 else []
    return _assemble_prop(0.25, 0.25, _build_post(rng.uniform(0.035, 0.1), height), *sign)


def build_bins(rng: Generator) -> Prop:
    item_count = int(rng.integers(1, 5))
    (length, width, height) = rng.uniform((0.5, 0.5, 0.9), (1.1, 1.0, 1.35))
    offsets = (np.arange(item_count) - (item_count - 1) / 2) * (length + 0.1)
    return _assemble_prop(
        item_count * (length + 0.1), width, _build_cuboids(length, width, -0.1, height, offsets)
    )


def build_cabinet(rng: Generator) -> Prop:
    length, width, height = rng.uniform((0.5, 0.3, 0.7), (2.0, 0.8, 2.0))
    return _assemble_prop(length, width, _build_cuboids(length, width, -FOUNDATION_DEPTH_M, height))


def build_container(rng: Generator) -> Prop:
    """Build a skip, a bottle bank or a shed, similar in size to a car."""
    length, width, height = rng.uniform((1.5, 1.3, 0.9), (6, 2.3, 2.6))
    return _assemble_prop(length, width, _build_cuboids(length, width, -FOUNDATION_DEPTH_M, height))


def build_shelter(rng: Generator) -> Prop:
    length = rng.uniform(3, 5)
    parts = [
        _build_cuboids(length, 1.5, 2.2, 2.35),
        _build_cuboids(0.08, 0.08, -FOUNDATION_DEPTH_M, 2.2, (-length / 2, 0, length / 2), 0.7),
    ]
    parts += [
        _build_cuboids(0.15, 1.3, 0.2, 2.1, length / 2),
        _build_cuboids(length / 2, 0.4, 0.4, 0.48, y=0.4),
    ]
    return _assemble_prop(length + 0.2, 1.5, *parts)


def build_parked_bicycles(rng: Generator) -> Prop:
    """Build a row of parked bicycles without riders."""
    item_count, pitch = int(rng.integers(1, 7)), rng.uniform(0.5, 0.8)
    return Prop(
        (item_count * pitch + 0.1, 1.8),
        _repeat_along_x(_BICYCLE[..., [1, 0, 2]], (np.arange(item_count) - (item_count - 1) / 2) * pitch),
    )


BarrierBuilder = Callable[[Generator, float, float], Prop]  # (rng, length, height)
