"""Mesh instances for ray casting. Embree indexes each mesh once; rays are transformed to its coordinates."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from embreex import mesh_construction, rtcore, rtcore_scene
from numba import njit

from engine.simulation.meshes.primitives import Triangles
from engine.utils.arrays import Floats, Indices, Lengths, Vectors

NO_HIT = -1
_DEVICE = rtcore.EmbreeDevice()


class Shape:
    """A triangle mesh normalised to the unit cube, from -0.5 to 0.5."""

    def __init__(self, triangles: Triangles) -> None:
        self.triangles = triangles.astype(np.float32)
        self._scene = rtcore_scene.EmbreeScene(_DEVICE)
        mesh_construction.TriangleMesh(self._scene, self.triangles)
        # The first query builds the BVH. After that, the scene is thread-safe.
        self.query_distances(np.empty((0, 3), np.float32), np.empty((0, 3), np.float32))

    def query_distances(self, origins: Vectors, directions: Vectors) -> Lengths:
        """Return each ray's hit distance, or infinity for a miss."""
        distances = np.full(len(origins), np.inf, np.float32)
        self._scene.run(origins, directions, distances, "DISTANCE")
        return distances

    def query_hits(self, origins: Vectors, directions: Vectors) -> tuple[Indices, Lengths, Vectors]:
        """Return each ray's triangle index (NO_HIT for a miss), hit distance and unnormalised normal."""
        result = self._scene.run(origins, directions, output=True)
        return result["primID"], result["tfar"], result["Ng"]


class RayIntersections(NamedTuple):
    rows: Indices  # indices of the rays that hit
    distances: Lengths
    triangles: Indices
    cosines: Lengths  # of the incidence angle: 1 at normal incidence, 0 at grazing incidence


class Body(NamedTuple):
    """An instance of a `Shape`, scaled and posed to fill a box of shape `(7,)`."""

    shape: Shape
    box: Floats

    @classmethod
    def from_triangles(cls, triangles: Triangles) -> "Body":
        low, high = triangles.min(axis=(0, 1)), triangles.max(axis=(0, 1))
        centre, size = (low + high) / 2, high - low + 0.01
        return cls(Shape((triangles - centre) / size), np.array([*centre, *size, 0.0]))

    def cast_rays(self, origins: Vectors, directions: Vectors) -> tuple[Indices, Lengths]:
        """Return the indices of the rays that hit the body, and their hit distances."""
        rows, local_origins, local_directions = _transform_rays_to_unit_cube(self.box, origins, directions)
        distances = self.shape.query_distances(local_origins, local_directions)
        hit = distances < np.inf
        return rows[hit], distances[hit]

    def compute_intersections(self, origins: Vectors, directions: Vectors) -> RayIntersections:
        """Like `cast_rays`, but also return triangle indices and incidence cosines."""
        rows, local_origins, local_directions = _transform_rays_to_unit_cube(self.box, origins, directions)
        triangles, distances, normals = self.shape.query_hits(local_origins, local_directions)
        hit, scaled_normals = triangles != NO_HIT, normals / self.box[3:6].astype(np.float32)
        dot_products = np.abs(np.einsum("ij,ij->i", normals, local_directions))[hit]
        lengths = np.sqrt(np.einsum("ij,ij->i", scaled_normals, scaled_normals))[hit]
        return RayIntersections(rows[hit], distances[hit], triangles[hit], dot_products / lengths)


def find_first_hits(bodies: Sequence[Body], origins: Vectors, directions: Vectors) -> Indices:
    """Return the index of the body that each ray hits first, or NO_HIT."""
    body_indices, nearest = np.full(len(origins), NO_HIT), np.full(len(origins), np.inf, np.float32)
    for body_index, body in enumerate(bodies):
        rows, distances = body.cast_rays(origins, directions)
        closer = distances < nearest[rows]
        body_indices[rows[closer]], nearest[rows[closer]] = body_index, distances[closer]
    return body_indices


@njit(cache=True, nogil=True, error_model="numpy")  # type: ignore[untyped-decorator]
def _transform_rays_to_unit_cube(
    box: Floats, origins: Vectors, directions: Vectors
) -> tuple[Indices, Vectors, Vectors]:
    """Return the rays that intersect `box`, in unit-cube coordinates.

    Directions are not renormalised, so hit distances are preserved.
    """
    rows = np.empty(len(origins), np.int64)
    local_origins = np.empty_like(origins)
    local_directions = np.empty_like(origins)
    cos, sin, hit_count = np.cos(box[6]), np.sin(box[6]), 0
    inverse_length, inverse_width, inverse_height = 1 / box[3], 1 / box[4], 1 / box[5]
    for row in range(len(origins)):
        x, y, z = origins[row, 0] - box[0], origins[row, 1] - box[1], origins[row, 2] - box[2]
        u, v, w = directions[row, 0], directions[row, 1], directions[row, 2]
        origin = (
            (x * cos + y * sin) * inverse_length,
            (y * cos - x * sin) * inverse_width,
            z * inverse_height,
        )
        direction = (
            (u * cos + v * sin) * inverse_length,
            (v * cos - u * sin) * inverse_width,
            w * inverse_height,
        )
        if (origin[0] * direction[1] - origin[1] * direction[0]) ** 2 > 0.25 * (
            abs(direction[0]) + abs(direction[1])
        ) ** 2:
            continue  # the ray's xy projection misses the square
        t_enter, t_exit = 0.0, np.inf
        for axis in range(3):
            a, b = (-0.5 - origin[axis]) / direction[axis], (0.5 - origin[axis]) / direction[axis]
            t_enter, t_exit = max(t_enter, min(a, b)), min(t_exit, max(a, b))
            local_origins[hit_count, axis], local_directions[hit_count, axis] = origin[axis], direction[axis]
        if t_enter <= t_exit:
            rows[hit_count] = row
            hit_count += 1
    return rows[:hit_count], local_origins[:hit_count], local_directions[:hit_count]
