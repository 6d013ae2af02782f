"""Occlusion of each sensor's rays by a frame's points, and of those points by inserted bodies."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from engine.simulation.raycasting.bodies import Body
from engine.simulation.raycasting.scanner import Scanner, compute_angular_bounds
from engine.simulation.twin.ground import GROUND_BAND_M
from engine.utils.arrays import Floats, Indices, Lengths, Vectors

_MAX_GROUNDED_HEIGHT_M = 2.0  # a lower point is assumed to extend to the ground, and occludes rays below it
_MIN_SPLAT_M, _MIN_SPLAT_STEPS = 0.06, 0.6  # minimum splat radius, at full point density
_MAX_SPLAT_RAD, _MAX_SPLAT_M = np.radians(1.5), 0.25  # maximum splat radius
_AZIMUTH_TOLERANCE = 3e-5
_GROUND_NOISE_M = 0.05  # keeps ground noise from occluding the base of an object
_MIN_SLOPE, _MAX_DISTANCE = range(2)  # per azimuth column: the boxes' minimum slope and maximum distance


class VisibilityResult(NamedTuple):
    max_depth_m: Lengths  # unoccluded distance per ray; valid only up to the bodies
    # Per body and sensor: the indices of the points that the body may occlude.
    occlusion_candidates: list[list[Indices]]


def compute_visibility(
    scanner: Scanner, points: Vectors, point_heights: Lengths, bodies: Sequence[Body], density: float
) -> VisibilityResult:
    """Compute visibility by splatting `(N, 3)` points. The splat radius grows as `density` decreases."""
    max_depth_m, candidates = np.empty(scanner.first_ray[-1], np.float32), [list[Indices]() for _ in bodies]
    x, y, z = np.ascontiguousarray(points.T)
    for sensor, steps in enumerate(scanner.steps):
        origin, axes = (
            tuple(array[sensor].astype(np.float32).ravel()) for array in (scanner.origins, scanner.axes)
        )
        body_bounds = [compute_angular_bounds(scanner, sensor, body.box) for body in bodies]
        columns = np.tile([np.inf, 0.0], (steps, 1))
        for body, (left, right, min_elevation, _, near) in zip(bodies, body_bounds, strict=True):
            _update_column_bounds(
                columns, left, right, np.tan(min_elevation), near + float(np.linalg.norm(body.box[3:6]))
            )
        rows, azimuths, radii, height = _filter_toward_boxes(columns, *_to_cylindrical(origin, axes, x, y, z))
        for body_candidates, bounds in zip(candidates, body_bounds, strict=True):
            body_candidates.append(rows[_mask_within_bounds(azimuths, radii, height, bounds)])
        elevations = scanner.get_beam_elevations(sensor)
        nearest = _render_depth(
            (azimuths, radii, height), point_heights[rows], np.tan(elevations), columns, density
        )
        sensor_depth = max_depth_m[scanner.first_ray[sensor] : scanner.first_ray[sensor + 1]].reshape(
            nearest.shape
        )
        np.divide(nearest, np.cos(elevations, dtype=np.float32)[:, None], out=sensor_depth)
    return VisibilityResult(max_depth_m, candidates)


@njit(cache=True, nogil=True)  # type: ignore[untyped-decorator]
def _update_column_bounds(columns: Floats, left: float, right: float, min_slope: float, far: float) -> None:
    per_radian = len(columns) / (2 * np.pi)
    for position in range(
        int((left - _MAX_SPLAT_RAD) * per_radian) - 2, int((right + _MAX_SPLAT_RAD) * per_radian) + 3
    ):
        column = columns[position % len(columns)]
        column[_MIN_SLOPE], column[_MAX_DISTANCE] = (
            min(column[_MIN_SLOPE], min_slope),
            max(column[_MAX_DISTANCE], far),
        )


@njit(cache=True, nogil=True, error_model="numpy")  # type: ignore[untyped-decorator]
def _to_cylindrical(
    origin: tuple[float, ...], axes: tuple[float, ...], x: Lengths, y: Lengths, z: Lengths
) -> tuple[Lengths, Lengths, Lengths]:
    """Return each point's azimuth in revolutions (0.5 to 1.5), horizontal distance and height."""
    azimuths, radii, height = np.empty_like(x), np.empty_like(x), np.empty_like(x)
    for row in range(len(x)):
        u, v, w = x[row] - origin[0], y[row] - origin[1], z[row] - origin[2]
        forward, left = u * axes[0] + v * axes[1] + w * axes[2], u * axes[3] + v * axes[4] + w * axes[5]
        radii[row] = np.sqrt(forward * forward + left * left)
        height[row] = u * axes[6] + v * axes[7] + w * axes[8]
        # Polynomial arctan2, accurate to 0.005 degrees. The exact one would take a third of a frame's time.
        ratio = (abs(left) - abs(forward)) / (abs(left) + abs(forward) + np.float32(1e-30))
        ratio = ratio if abs(ratio) <= 1 else np.float32(0)  # an overflow must not become an index
        square = ratio * ratio
        angle = np.pi / 4 + ratio * (
            0.9992138 - square * (0.321175 - square * (0.1462645 - square * 0.0389865))
        )
        angle = np.pi - angle if forward < 0 else angle
        azimuths[row] = 1 + (-angle if left < 0 else angle) * (0.5 / np.pi)
    return azimuths, radii, height


@njit(cache=True, nogil=True)  # type: ignore[untyped-decorator]
def _filter_toward_boxes(
    columns: Floats, azimuths: Lengths, radii: Lengths, height: Lengths
) -> tuple[Indices, Lengths, Lengths, Lengths]:
    """Compact the arrays in place to the few points in the direction of a box and not far below it."""
    rows, kept_count = np.empty(len(azimuths), np.int64), 0
    for row in range(len(azimuths)):
        min_slope = columns[_wrap_step(azimuths[row] * len(columns) + 0.5, len(columns)), _MIN_SLOPE]
        rows[kept_count], azimuths[kept_count], radii[kept_count], height[kept_count] = (
            row,
            azimuths[row],
            radii[row],
            height[row],
        )
        kept_count += (radii[row] > 0) & (height[row] + _MAX_SPLAT_M >= min_slope * radii[row])
    return rows[:kept_count], azimuths[:kept_count], radii[:kept_count], height[:kept_count]


@njit(inline="always")  # type: ignore[untyped-decorator]
def _wrap_step(position: float, steps: int) -> int:
    """Wrap a position of less than two revolutions to a step index, without a division."""
    return int(position) - steps * (int(position) >= steps)


@njit(cache=True, nogil=True)  # type: ignore[untyped-decorator]
def _mask_within_bounds(
    azimuths: Lengths, radii: Lengths, height: Lengths, bounds: tuple[float, float, float, float, float]
) -> NDArray[np.bool_]:
    """Return a mask of the points inside a box's angular bounds and not in front of it."""
    left, right, min_elevation, max_elevation, near = bounds
    middle, half_width = (left + right) / (4 * np.pi), (right - left) / (4 * np.pi) + _AZIMUTH_TOLERANCE
    inside, low, high = np.empty(len(azimuths), np.bool_), np.tan(min_elevation), np.tan(max_elevation)
    for row in range(len(azimuths)):
        offset, radius, z = azimuths[row] - middle, radii[row], height[row]
        inside[row] = (
            (abs(offset - np.rint(offset)) <= half_width)
            & (radius >= near)
            & (low * radius <= z)
            & (z <= high * radius)
        )
    return inside


@njit(cache=True, nogil=True, error_model="numpy")  # type: ignore[untyped-decorator]
def _render_depth(
    cylindrical: tuple[Lengths, Lengths, Lengths],
    point_heights: Lengths,
    slopes: Floats,
    columns: Floats,
    density: float,
) -> Lengths:
    """Return the horizontal distance to the nearest splat, with shape `(beams, steps)`."""
    azimuths, radii, height = cylindrical
    steps, splat_m = len(columns), min(_MIN_SPLAT_M / np.sqrt(density), _MAX_SPLAT_M)
    step_angle = 2 * np.pi / steps
    max_half_width = max(_MAX_SPLAT_RAD / step_angle, _MIN_SPLAT_STEPS)
    # Layer 0 is for grounded points, and layer 1 for overhanging points.
    nearest = np.full((2, len(slopes), steps), np.inf, np.float32)
    for row in range(len(azimuths)):
        azimuth_step, radius, z = azimuths[row] * steps, radii[row], height[row]
        column = _wrap_step(azimuth_step + 0.5, steps)
        is_overhanging = point_heights[row] > _MAX_GROUNDED_HEIGHT_M
        top = z + (
            splat_m
            if is_overhanging
            else splat_m / 2
            if point_heights[row] > GROUND_BAND_M
            else -_GROUND_NOISE_M
        )
        if radius > columns[column, _MAX_DISTANCE] or top < columns[column, _MIN_SLOPE] * radius:
            continue
        last = np.searchsorted(slopes, top / radius)
        first = np.searchsorted(slopes, (z - splat_m) / radius) if is_overhanging else max(last - 1, 0)
        half_width = min(max(splat_m / radius / step_angle, _MIN_SPLAT_STEPS / density), max_half_width)
        for position in range(int(azimuth_step - half_width) + 1, int(azimuth_step + half_width) + 1):
            step = _wrap_step(position, steps)
            for beam in range(first, last):
                nearest[int(is_overhanging), beam, step] = min(
                    nearest[int(is_overhanging), beam, step], radius
                )
    for beam in range(len(slopes) - 1, -1, -1):
        for step in range(steps):
            nearest[0, beam, step] = min(
                nearest[0, beam, step], nearest[0, min(beam + 1, len(slopes) - 1), step]
            )
            nearest[1, beam, step] = min(nearest[1, beam, step], nearest[0, beam, step])
    combined: Lengths = nearest[1]
    return combined
