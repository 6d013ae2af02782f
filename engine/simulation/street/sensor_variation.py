"""Per-unit deviations from a sensor's data sheet, and culling of rays outside the point range."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from engine.simulation.raycasting.scanner import Rays, Scanner
from engine.utils.arrays import Mask

_BEAM_STD_RAD, _SENSOR_STD_RAD = np.radians(0.06), np.radians(0.25)
_MAX_OFFSET_M, _MAX_ELEVATION_ERROR_RAD = 0.025, np.radians(0.04)
_MIN_RANGE_M, _MARGIN_M = 0.5, 0.1


def perturb_elevations(scanner: Scanner, rng: Generator) -> Scanner:
    """Return a copy of `scanner` with Gaussian noise added to its beam elevations."""
    sensor_elevations = [
        scanner.get_beam_elevations(sensor) + rng.normal(0, _SENSOR_STD_RAD)
        for sensor in range(len(scanner.steps))
    ]
    beams = [
        np.sort(elevations + rng.normal(0, _BEAM_STD_RAD, len(elevations)))
        for elevations in sensor_elevations
    ]
    return scanner._replace(elevations=np.concatenate(beams).clip(-1.57, 1.57))


def add_calibration_errors(rays: Rays, scanner: Scanner, rng: Generator) -> Rays:
    """Return `rays` with per-beam calibration errors in range, height and elevation."""
    rays_per_beam = scanner.steps.repeat(np.diff(scanner.first_beam))
    error_stds = rng.random((3, 1)) * [[_MAX_OFFSET_M], [_MAX_OFFSET_M / 2], [_MAX_ELEVATION_ERROR_RAD]]
    errors = rng.normal(0, error_stds, (3, len(rays_per_beam))).astype(np.float32)
    range_error, height_error, elevation_error = errors.repeat(rays_per_beam, axis=1)
    origins, directions = rays.origins + range_error[:, None] * rays.directions, rays.directions.copy()
    origins[:, 2] += height_error
    directions[:, 2] += elevation_error
    return rays._replace(origins=origins, directions=directions)


def mask_rays_in_range(rays: Rays, point_range: Sequence[float]) -> Mask:
    """Return a mask of the rays whose xy projection intersects `point_range`."""
    edges = np.reshape(point_range, (2, 1, 3))[..., :2] + np.reshape([-_MARGIN_M, _MARGIN_M], (2, 1, 1))
    with np.errstate(divide="ignore", invalid="ignore"):
        crossings = (edges - rays.origins[:, :2]) / rays.directions[:, :2]
    t_enter, t_exit = crossings.min(axis=0).max(axis=1), crossings.max(axis=0).min(axis=1)
    intersects: Mask = t_exit > np.maximum(t_enter, _MIN_RANGE_M)
    return intersects
