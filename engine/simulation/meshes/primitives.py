"""Mesh primitives as `(T, 3, 3)` triangle arrays, in metres."""

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray

Triangles = NDArray[np.float64]


def build_grid_mesh(grid: NDArray[np.float64]) -> Triangles:
    """Triangulate a `(K, M, 3)` vertex grid."""
    a, b, c, d = grid[:-1, :-1], grid[:-1, 1:], grid[1:, 1:], grid[1:, :-1]
    return np.stack([a, b, c, a, c, d], axis=2).reshape(-1, 3, 3)


def build_loft(sections: ArrayLike) -> Triangles:
    """Build a closed surface through K convex cross-sections of M vertices, given as `(K, M, 3)`."""
    rings = np.asarray(sections, np.float64)
    first, last = (np.broadcast_to(ring.mean(axis=0), (1, *ring.shape)) for ring in (rings[0], rings[-1]))
    closed = np.concatenate([first, rings, last])
    return build_grid_mesh(np.concatenate([closed, closed[:, :1]], axis=1))


def build_cuboid(low: ArrayLike, high: ArrayLike) -> Triangles:
    (x0, y0, z0), (x1, y1, z1) = np.asarray(low), np.asarray(high)
    return build_loft([[(x0, y0, z), (x1, y0, z), (x1, y1, z), (x0, y1, z)] for z in (z0, z1)])


def build_tube(
    start: ArrayLike, end: ArrayLike, radii: ArrayLike, depth: float = 1.0, sides: int = 8
) -> Triangles:
    """Build a tube with `radii` evenly spaced along its axis. `depth` scales a vertical tube along x."""
    start, end, radii = np.asarray(start, float), np.asarray(end, float), np.asarray(radii, float)
    axis = (end - start) / np.linalg.norm(end - start)
    forward = np.cross((0, 1, 0) if abs(axis[1]) < 0.9 else (0, 0, 1), axis)
    forward /= np.linalg.norm(forward)
    angles = np.arange(sides)[:, None] * (2 * np.pi / sides)
    circle = np.cos(angles) * forward * depth + np.sin(angles) * np.cross(axis, forward)
    radii = np.broadcast_to(radii, max(radii.size, 2))
    return build_loft(np.linspace(start, end, len(radii))[:, None] + radii[:, None, None] * circle)


def build_ellipsoid(centre: ArrayLike, radius: float, height: float) -> Triangles:
    half_height = np.array([0, 0, height / 2])
    return build_tube(
        np.subtract(centre, half_height),
        np.add(centre, half_height),
        radius * np.array([0.45, 0.9, 1, 0.9, 0.45]),
    )


def build_wheel(x: float, y: float, radius: float, width: float) -> Triangles:
    return build_tube((x, y - width / 2, radius), (x, y + width / 2, radius), radius, sides=12)


def build_wheel_rim(x: float, radius: float, thickness: float) -> Triangles:
    """Build the rim of a spoked wheel. Spokes are omitted because most beams pass between them."""
    angles, section_angles = np.linspace(0, 2 * np.pi, 13)[:, None], np.linspace(0, 2 * np.pi, 5)
    radial = radius - thickness + thickness * np.cos(section_angles)
    lateral = np.broadcast_to(thickness * np.sin(section_angles), (13, 5))
    return build_grid_mesh(
        np.stack([x + radial * np.cos(angles), lateral, radius + radial * np.sin(angles)], axis=2)
    )


def build_foliage(rng: Generator, radii: tuple[float, float, float], leaf_m: float) -> Triangles:
    """Build disconnected leaves inside an ellipsoid, so that some rays penetrate it or pass through."""
    centres = rng.standard_normal((320, 1, 3))
    centres *= rng.uniform(0.2, 1, (len(centres), 1, 1)) ** (1 / 3) / np.linalg.norm(
        centres, axis=2, keepdims=True
    )
    return centres * radii + rng.uniform(-1.5 * leaf_m, 1.5 * leaf_m, (len(centres), 3, 3))
