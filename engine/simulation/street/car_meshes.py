"""Car and van meshes with rounded corners, windows and seats, facing +x with their base at z = 0."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from engine.datasets.classes import RoadUserKind
from engine.simulation.meshes.primitives import (
    Triangles,
    build_cuboid,
    build_grid_mesh,
    build_loft,
    build_wheel,
)
from engine.simulation.raycasting.bodies import Body, Shape
from engine.simulation.raycasting.caching import cache_with_lock
from engine.simulation.raycasting.mesh_cache import create_mesh_rng, sample_body
from engine.utils.arrays import Floats

_VARIANT_COUNT = 16  # per style
_HALF_LENGTH_M, _HALF_WIDTH_M, _HEIGHT_M = 2.05, 0.85, 1.5  # before scaling to the label


class GlazedBody(NamedTuple):
    body: Body
    glass: Body | None


class _CarStyle(NamedTuple):
    """The minimum and maximum of each dimension, in metres."""

    belt: tuple[float, float]
    boot: tuple[float, float]  # from the tail to the rear window
    rear_rake: tuple[float, float]  # longitudinal extent of the rear window
    bonnet: tuple[float, float]
    screen_rake: tuple[float, float]
    panel_probability: float = 0.0  # probability of no windows behind the front seats


_STYLES = {
    "hatchback": _CarStyle((0.88, 1.02), (0.06, 0.2), (0.3, 0.65), (0.7, 1.05), (0.65, 0.95)),
    "saloon": _CarStyle((0.9, 1.04), (0.45, 0.7), (0.5, 0.8), (0.95, 1.2), (0.6, 0.8)),
    "estate": _CarStyle((0.88, 1.0), (0.06, 0.14), (0.25, 0.5), (0.95, 1.2), (0.6, 0.8)),
    "suv": _CarStyle((0.88, 0.98), (0.05, 0.12), (0.12, 0.4), (0.6, 1.1), (0.5, 0.9), 0.08),
    "van": _CarStyle((0.75, 0.88), (0.03, 0.05), (0.03, 0.1), (0.4, 0.7), (0.45, 0.65), 0.6),
}


def sample_glazed_body(kind: RoadUserKind, box: Floats, rng: Generator) -> GlazedBody:
    """Return a road user's mesh, scaled to `box`. A car's style is selected by the box size."""
    if kind not in ("car", "van"):
        return GlazedBody(sample_body(kind, box, rng), None)
    styles = (
        ["suv"]
        if box[5] > 1.62
        else ["hatchback"] * int(box[3] < 4.4) + ["saloon", "estate"] * int(box[3] > 4)
    )
    style = "van" if kind == "van" else styles[rng.integers(len(styles))]
    opaque, glass = _get_shapes(style, int(rng.integers(_VARIANT_COUNT)))
    return GlazedBody(Body(opaque, box), Body(glass, box))


@cache_with_lock
def _get_shapes(style: str, variant: int) -> tuple[Shape, Shape]:
    opaque, glass = _build_car(_STYLES[style], create_mesh_rng(style, variant))
    low, high = opaque.min(axis=(0, 1)), opaque.max(axis=(0, 1))
    centre, size = (low + high) / 2, (high - low) / (0.99, 0.99, 1)
    return Shape((opaque - centre) / size), Shape((glass - centre) / size)


def _build_car(style: _CarStyle, rng: Generator) -> tuple[Triangles, Triangles]:
    belt, boot, rear_rake, bonnet, screen_rake = (rng.uniform(*limits) for limits in style[:5])
    back, front = boot - _HALF_LENGTH_M, _HALF_LENGTH_M - bonnet
    taper = rng.uniform(0.82, 0.92) if bonnet < 0.7 else rng.uniform(0.68, 0.8)
    sill = _build_cabin_outline(back, front, 0.94 * _HALF_WIDTH_M, belt - 0.02, 0.25)
    roof_edge = _build_cabin_outline(
        back + rear_rake, front - screen_rake, taper * _HALF_WIDTH_M, _HEIGHT_M - 0.09, 0.12
    )
    roof_ring = roof_edge.mean(axis=0) + (roof_edge - roof_edge.mean(axis=0)) * (0.7, 0.75, 1) + (0, 0, 0.08)
    top = np.broadcast_to(roof_ring.mean(axis=0) + np.array([0, 0, 0.01]), roof_ring.shape)
    panes = build_grid_mesh(np.stack([sill, roof_edge])).reshape(-1, 2, 3, 3)
    # From the tail: rear window, pillar, window, pillar, window, pillar, window, pillar, windscreen.
    is_glass = np.array(
        [0, 0, 0, 0, 0, 0, 1, 0, 1] if rng.random() < style.panel_probability else [1, 0] * 4 + [1], bool
    )
    is_glass = np.concatenate([is_glass, is_glass[::-1]])
    parts = [
        _build_lower_body(back, front, belt, rng),
        build_grid_mesh(np.stack([roof_edge, roof_ring, top])),
        *panes[~is_glass],
    ]
    radius, axles = rng.uniform(0.28, 0.33), rng.uniform((-1.4, 1.2), (-1.2, 1.35))
    for side in (1, -1):
        parts += [build_wheel(x, side * (_HALF_WIDTH_M - 0.11), radius, 0.2) for x in axles]
        for x in (front - screen_rake - 0.5, max(front - screen_rake - 1.35, back + rear_rake + 0.1)):
            parts.append(
                build_cuboid((x - 0.1, side * 0.36 - 0.24, 0.4), (x + 0.08, side * 0.36 + 0.24, belt + 0.08))
            )
            parts.append(
                build_cuboid((x - 0.1, side * 0.36 - 0.12, belt), (x, side * 0.36 + 0.12, belt + 0.3))
            )
    return np.concatenate(parts), np.concatenate(panes[is_glass])


def _build_cabin_outline(back: float, front: float, half_width: float, z: float, bulge: float) -> Floats:
    """Return the cabin's closed outline at height `z`, with a vertex at each pillar edge."""
    fractions = np.array([0, 0, 0.07, 0.24, 0.28, 0.55, 0.6, 0.96, 1, 1])
    x = back + 0.4 * bulge + fractions * (front - back - 1.4 * bulge)
    x[0], x[-1] = back, front
    y = half_width * np.array([0, 0.8, 0.98, 1, 1, 1, 1, 0.98, 0.9, 0])
    left = np.column_stack([x, y, np.full(len(x), z)])
    return np.concatenate([left, left[-2::-1] * (1, -1, 1)])


def _build_lower_body(back: float, front: float, belt: float, rng: Generator) -> Triangles:
    """Build the body below the belt line, with a recess for the seats."""
    floor, nose, corner = rng.uniform(0.16, 0.27), belt - rng.uniform(0.14, 0.3), rng.uniform(0.5, 0.75)
    tail, end, bumper = -_HALF_LENGTH_M, _HALF_LENGTH_M, rng.uniform(0.26, 0.42)
    stations = [  # x, bottom, top, fraction of the full width, centre-line height
        (tail, bumper + 0.04, 0.62, corner + 0.08, 0.63),
        (tail + 0.06, bumper, belt - 0.06, 0.86, belt - 0.03),
        (tail + 0.3, bumper - 0.04, belt, 0.96, belt + 0.02),
        (max(back + 0.3, tail + 0.7), floor, belt, 1, belt),
        (max(back + 0.4, tail + 0.8), floor, belt, 1, 0.5),
        (front - 0.5, floor, belt, 1, 0.5),
        (front - 0.4, floor, belt - 0.02, 1, belt),
        (end - 0.45, floor, (belt + 2 * nose) / 3, 0.97, (belt + 2 * nose) / 3 + 0.05),
        (end - 0.14, floor + 0.02, nose - 0.03, 0.85, nose + 0.02),
        (end, floor + 0.08, nose - 0.16, corner - 0.1, nose - 0.14),
    ]
    sections = []
    for x, bottom, top, width_fraction, centre_height in stations:
        side = [
            (0.92, bottom),
            (1, (bottom + top) / 2),
            (0.95, top - 0.03),
            (0.86, top),
            (0.7, centre_height),
        ]
        left = [(x, y * width_fraction * _HALF_WIDTH_M, z) for y, z in side]
        sections.append(left + [(x, -y, z) for x, y, z in reversed(left)])
    return build_loft(sections)
