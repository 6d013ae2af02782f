"""A rig's rays, and culling of them against a box. Rays are indexed by sensor, beam, then azimuth step."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numba import njit

from engine.simulation.raycasting.bodies import Body
from engine.structures.rig import Rig
from engine.utils.arrays import Floats, Indices, Lengths, Vectors
from guards.clouds import is_in_range

_NOISE_DOUBLES_AT_M = 80.0
_NO_DEPTH_LIMIT = np.empty(0, np.float32)


class Scanner(NamedTuple):
    """A rig as arrays that Numba accepts, with one row per sensor."""

    origins: Floats  # (S, 3)
    axes: Floats  # (S, 3, 3), with each sensor's axes as rows
    steps: Indices  # azimuth steps per revolution
    max_range_m: Floats
    noise_m: Floats
    first_beam: Indices  # (S + 1,) offsets into `elevations`
    elevations: Floats  # radians, ascending within a sensor
    first_ray: Indices  # (S + 1,) ray index offsets

    @classmethod
    def from_rig(cls, rig: Rig) -> "Scanner":
        sensors = rig.sensors
        beam_counts = np.array([len(sensor.elevations_deg) for sensor in sensors], np.int64)
        steps = np.array([sensor.azimuth_steps for sensor in sensors], np.int64)
        return cls(
            np.array([sensor.origin for sensor in sensors], float),
            np.array([sensor.compute_axes() for sensor in sensors]),
            steps,
            np.array([sensor.max_range_m for sensor in sensors], float),
            np.array([sensor.noise_m for sensor in sensors], float),
            np.cumsum([0, *beam_counts]),
            np.radians(np.concatenate([np.sort(sensor.elevations_deg) for sensor in sensors])),
            np.cumsum([0, *(beam_counts * steps)]),
        )

    def get_beam_elevations(self, sensor: int) -> Floats:
        return self.elevations[self.first_beam[sensor] : self.first_beam[sensor + 1]]

    def get_sensor_indices(self, rays: Indices) -> Indices:
        return np.searchsorted(self.first_ray, rays, "right") - 1

    def compute_range_noise(self, sensors: Indices, distances: Lengths) -> Lengths:
        """Return the standard deviation of each measured range, in metres."""
        return self.noise_m.astype(np.float32)[sensors] * (1 + distances / np.float32(_NOISE_DOUBLES_AT_M))


class Rays(NamedTuple):
    """N rays, with `(N, 3)` origins in metres and `(N, 3)` unit directions."""

    ray_index: Indices
    sensor: Indices
    origins: Vectors
    directions: Vectors

    def select_rows(self, rows: Indices) -> "Rays":
        return Rays(*(column.take(rows, axis=0) for column in self))  # type: ignore[arg-type]

    def compute_points(self, distances: Lengths) -> Vectors:
        return self.origins + self.directions * distances[:, None]


def generate_all_rays(scanner: Scanner) -> Rays:
    return Rays(
        *_generate_rays_toward_box(scanner, np.array([0, 0, 0, 1e5, 1e5, 1e5, 0.0]), 1, _NO_DEPTH_LIMIT)
    )


def count_ground_returns(scanner: Scanner, ground_z: float, point_range: Sequence[float]) -> int:
    """Count the in-range returns from flat ground alone, a lower bound for a scene with objects."""
    rays = generate_all_rays(scanner)
    rays = rays.select_rows(np.flatnonzero(rays.directions[:, 2] < 0))
    ground_distances = (np.float32(ground_z) - rays.origins[:, 2]) / rays.directions[:, 2]
    within_range = is_in_range(rays.compute_points(ground_distances), point_range) & (
        ground_distances <= scanner.max_range_m[rays.sensor]
    )
    return max(int(within_range.sum()), 1)


def scan_body(
    scanner: Scanner, body: Body, oversampling: int = 1, max_depth_m: Lengths = _NO_DEPTH_LIMIT
) -> tuple[Rays, Lengths]:
    """Return the rays that hit `body` within their sensor's range, and their hit distances.

    `oversampling` splits each azimuth step into that many rays, which share the step's ray index. A ray whose
    `max_depth_m` ends before the body is not cast.
    """
    rays = Rays(*_generate_rays_toward_box(scanner, body.box, oversampling, max_depth_m))
    rows, distances = body.cast_rays(rays.origins, rays.directions)
    within_range = distances <= scanner.max_range_m[rays.sensor[rows]]
    return rays.select_rows(rows[within_range]), distances[within_range]


@njit(cache=True, nogil=True)  # type: ignore[untyped-decorator]
def compute_angular_bounds(
    scanner: Scanner, sensor: int, box: Floats
) -> tuple[float, float, float, float, float]:
    """Return the angular bounds of `box` from one sensor.

    The result is (min azimuth, max azimuth, min elevation, max elevation) in radians, followed by the minimum
    horizontal distance in metres.
    """
    x, y, _ = _to_sensor_coordinates(scanner, sensor, box[0], box[1], box[2])
    centre_azimuth, cos, sin = np.arctan2(y, x), np.cos(box[6]), np.sin(box[6])
    min_azimuth, max_azimuth, bottom, top, near, far = np.inf, -np.inf, np.inf, -np.inf, np.inf, 0.0
    for corner in range(8):
        u, v, w = ((corner & 1) - 0.5) * box[3], ((corner >> 1 & 1) - 0.5) * box[4], (corner >> 2) - 0.5
        x, y, z = _to_sensor_coordinates(
            scanner, sensor, box[0] + u * cos - v * sin, box[1] + u * sin + v * cos, box[2] + w * box[5]
        )
        depth = x * np.cos(centre_azimuth) + y * np.sin(centre_azimuth)
        lateral = y * np.cos(centre_azimuth) - x * np.sin(centre_azimuth)
        azimuth = centre_azimuth + np.arctan2(lateral, depth)
        min_azimuth, max_azimuth, bottom, top = (
            min(min_azimuth, azimuth),
            max(max_azimuth, azimuth),
            min(bottom, z),
            max(top, z),
        )
        near, far = min(near, max(depth, 0.0)), max(far, np.hypot(x, y))
    min_elevation = np.arctan2(bottom, near if bottom < 0 else far)
    max_elevation = np.arctan2(top, near if top > 0 else far)
    return (
        (min_azimuth, max_azimuth, min_elevation, max_elevation, near)
        if near > 0
        else (0.0, 2 * np.pi, min_elevation, max_elevation, near)
    )


@njit(cache=True, nogil=True)  # type: ignore[untyped-decorator]
def _to_sensor_coordinates(
    scanner: Scanner, sensor: int, x: float, y: float, z: float
) -> tuple[float, float, float]:
    origin, axes = scanner.origins[sensor], scanner.axes[sensor]
    x, y, z = x - origin[0], y - origin[1], z - origin[2]
    return (
        x * axes[0, 0] + y * axes[0, 1] + z * axes[0, 2],
        x * axes[1, 0] + y * axes[1, 1] + z * axes[1, 2],
        x * axes[2, 0] + y * axes[2, 1] + z * axes[2, 2],
    )


@njit(cache=True, nogil=True)  # type: ignore[untyped-decorator]
def _generate_rays_toward_box(
    scanner: Scanner, box: Floats, oversampling: int, max_depth_m: Lengths
) -> tuple[Indices, Indices, Vectors, Vectors]:
    """Return the fields of `Rays` for the rays within the angular bounds of `box`.

    Numba compiles plain loops several times faster than array expressions.
    """
    # Per sensor: the start and stop column, then the start and stop beam.
    spans, ray_count = np.zeros((len(scanner.steps), 4), np.int64), 0
    min_distances = np.empty(len(spans))
    for sensor in range(len(spans)):
        min_azimuth, max_azimuth, min_elevation, max_elevation, min_distances[sensor] = (
            compute_angular_bounds(scanner, sensor, box)
        )
        if min_distances[sensor] > scanner.max_range_m[sensor]:
            continue
        span, columns = spans[sensor], scanner.steps[sensor] * oversampling
        span[0] = math.ceil(min_azimuth * columns / (2 * np.pi))
        span[1] = min(math.floor(max_azimuth * columns / (2 * np.pi)) + 1, span[0] + columns)
        for beam in range(scanner.first_beam[sensor], scanner.first_beam[sensor + 1]):
            span[2] += scanner.elevations[beam] < min_elevation
            span[3] += scanner.elevations[beam] <= max_elevation
        ray_count += (span[1] - span[0]) * (span[3] - span[2])

    ray_indices, sensors, row = np.empty(ray_count, np.int64), np.empty(ray_count, np.int64), 0
    origins, directions = np.empty((ray_count, 3), np.float32), np.empty((ray_count, 3), np.float32)
    for sensor in range(len(spans)):
        span, steps, axes = spans[sensor], scanner.steps[sensor], scanner.axes[sensor]
        headings, step = np.empty((span[1] - span[0], 3)), np.empty(span[1] - span[0], np.int64)
        for column in range(len(step)):
            azimuth = (span[0] + column) * 2 * np.pi / (steps * oversampling)
            step[column] = (span[0] + column + oversampling // 2) // oversampling % steps
            for axis in range(3):
                headings[column, axis] = np.cos(azimuth) * axes[0, axis] + np.sin(azimuth) * axes[1, axis]
        for beam in range(span[2], span[3]):
            elevation = scanner.elevations[scanner.first_beam[sensor] + beam]
            cos_elevation, sin_elevation = np.cos(elevation), np.sin(elevation)
            for column in range(len(step)):
                ray_indices[row] = scanner.first_ray[sensor] + beam * steps + step[column]
                sensors[row] = sensor
                if len(max_depth_m) and max_depth_m[ray_indices[row]] <= min_distances[sensor]:
                    continue
                for axis in range(3):
                    origins[row, axis] = scanner.origins[sensor, axis]
                    directions[row, axis] = (
                        cos_elevation * headings[column, axis] + sin_elevation * axes[2, axis]
                    )
                row += 1
    return ray_indices[:row], sensors[:row], origins[:row], directions[:row]
