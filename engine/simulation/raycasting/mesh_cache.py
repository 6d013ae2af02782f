"""Cache of road-user meshes. Each variant is built on first use, from a fixed seed."""

import zlib
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.random import Generator

from engine.datasets.classes import RoadUserKind
from engine.simulation.meshes import pedestrians, vehicles
from engine.simulation.meshes.primitives import Triangles
from engine.simulation.raycasting.bodies import Body, Shape
from engine.simulation.raycasting.caching import cache_with_lock
from engine.utils.arrays import Floats

_LONG_TRUCK_M = 9.0
_BOX_FILL_RATIO = 0.98  # labels have a small margin around their objects


# Per mesh type: the builder, the variant count, and the minimum label length and width in metres.
_MESH_TYPES: dict[str, tuple[Callable[[Generator], Triangles], int, tuple[float, float]]] = {
    "person": (pedestrians.build_pedestrian, 64, (0.76, 0.74)),
    "bicycle": (pedestrians.build_cyclist, 32, (1.8, 0.72)),
    "motorcycle": (pedestrians.build_motorcyclist, 16, (2.15, 0.9)),
    "bicycle rider": (pedestrians.build_bicycle_rider, 32, (1.8, 0.72)),
    "motorcycle rider": (pedestrians.build_motorcycle_rider, 16, (2.15, 0.9)),
    "car": (vehicles.build_car, 24, (0, 0)),
    "van": (vehicles.build_van, 6, (0, 0)),
    "bus": (vehicles.build_bus, 4, (0, 0)),
    "truck": (partial(vehicles.build_truck, length=6.8), 8, (0, 0)),
    "long truck": (partial(vehicles.build_truck, length=11.5), 8, (0, 0)),
}


def sample_body(kind: RoadUserKind, box: Floats, rng: Generator, *, rider_only: bool = False) -> Body:
    """Return a random mesh variant of `kind` that fits inside `box` and touches its bottom face."""
    mesh_type = "long truck" if kind == "truck" and box[3] > _LONG_TRUCK_M else kind + " rider" * rider_only
    variant = int(rng.integers(_MESH_TYPES[mesh_type][1]))
    return Body(_get_shape(mesh_type, variant), box)


def create_mesh_rng(mesh_type: str, variant: int) -> Generator:
    """Return a generator that gives a mesh variant the same geometry in every run."""
    return np.random.default_rng([zlib.crc32(mesh_type.encode()), variant])


@cache_with_lock
def _get_shape(mesh_type: str, variant: int) -> Shape:
    build_mesh, _, footprint = _MESH_TYPES[mesh_type]
    triangles = build_mesh(create_mesh_rng(mesh_type, variant))
    low, high = triangles.min(axis=(0, 1)), triangles.max(axis=(0, 1))
    if mesh_type.endswith("rider"):  # keep the rider's position relative to the omitted two-wheeler
        low, high = np.minimum(low, -high) * (1, 1, 0), np.maximum(high, -low)
    size = np.maximum((high - low) / (_BOX_FILL_RATIO, _BOX_FILL_RATIO, 1), (*footprint, 0))
    return Shape((triangles - (low + high) / 2) / size)
