"""Randomised vehicle meshes, facing +x with their base at z = 0. Instances are scaled to their boxes."""

from collections.abc import Iterable

import numpy as np
from numpy.random import Generator

from engine.simulation.meshes.primitives import Triangles, build_cuboid, build_loft, build_wheel


def build_car(rng: Generator) -> Triangles:
    """Build a car whose profile ranges from a saloon to an estate."""
    belt_height = rng.uniform(0.9, 1.05)
    rear_window = rng.uniform(-2.15, -1.5)
    windscreen_x = rng.uniform(0.9, 1.2)
    outline = [
        (-2.25, 0.75, 0.7),
        (-2.2, belt_height, 0.85),
        (rear_window, belt_height + 0.03, 0.92),
        (rear_window + rng.uniform(0.35, 0.7), 1.48, 0.93),
        (-0.3, 1.53, 0.93),
        (windscreen_x - 0.75, 1.48, 0.93),
        (windscreen_x, belt_height, 0.93),
        (1.95, belt_height - 0.14, 0.86),
        (2.25, 0.62, 0.6),
    ]
    mirrors = build_cuboid(
        (windscreen_x - 0.3, -1.0, belt_height), (windscreen_x - 0.2, 1.0, belt_height + 0.11)
    )
    return np.concatenate(
        [_build_shell(outline, 0.2, belt_height, 0.72), mirrors, *_build_wheels((-1.35, 1.4), 0.92, 0.33)]
    )


def build_van(rng: Generator) -> Triangles:
    windscreen_x = rng.uniform(1.6, 2.0)
    outline = [
        (-2.7, 2.2, 0.95),
        (-2.6, 2.3, 1.0),
        (windscreen_x - 0.8, 2.3, 1.0),
        (windscreen_x, 1.3, 1.0),
        (2.55, 1.05, 0.92),
        (2.7, 0.7, 0.75),
    ]
    return np.concatenate([_build_shell(outline, 0.25, 1.25, 0.86), *_build_wheels((-1.55, 1.8), 0.99, 0.36)])


def build_bus(rng: Generator) -> Triangles:
    outline = [(-6.0, 2.85, 1.15), (-5.85, 3.0, 1.27), (5.7, 3.0, 1.27), (6.0, 2.7, 1.1)]
    roof_unit_x = rng.uniform(-4, 2)
    roof = build_cuboid((roof_unit_x, -0.9, 3.0), (roof_unit_x + 2.5, 0.9, 3.25))
    return np.concatenate(
        [_build_shell(outline, 0.3, 2.6, 0.93), roof, *_build_wheels((-2.7, 3.3), 1.26, 0.48)]
    )


def build_truck(rng: Generator, length: float) -> Triangles:
    """Build a cab with a cargo box or an open bed."""
    front, cab_top = length / 2, rng.uniform(2.5, 3.0)
    cab = [(front - 1.9, cab_top, 1.15), (front - 0.35, cab_top, 1.15), (front, 1.5, 1.1)]
    load_top = 3.3 if rng.random() < 0.75 else rng.uniform(1.7, 2.4)
    axles = (front - 1.2, 1.6 - front, *([2.9 - front] if length > 9 else []))
    return np.concatenate(
        [
            _build_shell(cab, 0.4, 1.5, 0.92),
            build_cuboid((-front, -1.25, 1.0), (front - 2.1, 1.25, load_top)),
            build_cuboid((0.2 - front, -0.6, 0.5), (front - 1.9, 0.6, 1.0)),
            *_build_wheels(axles, 1.2, 0.48),
        ]
    )


def _build_shell(
    outline: Iterable[tuple[float, float, float]], floor_height: float, belt_height: float, taper: float
) -> Triangles:
    """Loft `(x, top, half_width)` stations. Above the belt line, the width is scaled by `taper`."""
    sections = []
    for x, top, half_width in outline:
        roof = half_width * (taper if top > belt_height + 0.2 else 0.85)
        side = [
            (0.94 * half_width, floor_height),
            (half_width, min(belt_height, top - 0.1)),
            (roof, top - 0.03),
            (roof / 2, top),
        ]
        sections.append([(x, y, z) for y, z in side] + [(x, -y, z) for y, z in reversed(side)])
    return build_loft(sections)


def _build_wheels(positions: Iterable[float], half_track: float, radius: float) -> list[Triangles]:
    return [build_wheel(x, side * (half_track - 0.12), radius, 0.24) for x in positions for side in (1, -1)]
