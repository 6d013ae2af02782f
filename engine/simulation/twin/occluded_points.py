"""Detection of points that inserted bodies occlude.

A twin's points have no sensor id, so each point's sensor is inferred from the beam elevations.
"""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from engine.simulation.raycasting.bodies import Body
from engine.simulation.raycasting.scanner import Scanner
from engine.utils.arrays import Floats, Indices, Vectors

_BEAM_TOLERANCE_M = 0.004
_MIN_TOLERANCE_M = 0.0001  # ten times the float32 position error
_SAMPLE_SIZE = 2000


def find_occluded_points(
    scanner: Scanner, points: Vectors, bodies: Sequence[tuple[Body, Sequence[Indices]]], rng: Generator
) -> Indices:
    """Return the indices of the occluded points. Each body is paired with its candidate points per sensor.

    A point on the beams of several sensors is occluded if any of them is blocked. A point on no beam is
    occluded with the probability that its sensor is a blocked one.
    """
    is_blocked = np.zeros((len(scanner.steps), len(points)), bool)
    for body, candidates in bodies:
        rows = np.concatenate(candidates)
        sensors = np.repeat(np.arange(len(candidates)), [*map(len, candidates)])
        origins = scanner.origins.astype(np.float32).take(sensors, axis=0)
        hit, hit_fraction = body.cast_rays(origins, points.take(rows, axis=0) - origins)
        hit = hit[hit_fraction < 1]
        is_blocked[sensors[hit], rows[hit]] = True
    rows = np.flatnonzero(is_blocked.any(axis=0))
    is_blocked = is_blocked[:, rows]
    residuals, densities = _compute_beam_residuals(scanner, points[rows])
    min_residuals = residuals.min(axis=0)
    is_on_beam = min_residuals < _BEAM_TOLERANCE_M
    # Scale the tolerance with the median residual of the points that lie on a beam.
    tolerance = _MIN_TOLERANCE_M + 4 * np.median(min_residuals[is_on_beam]) if is_on_beam.any() else 0
    blocked_by_beam = (is_blocked & (residuals <= min_residuals + tolerance)).any(axis=0)
    blocked_at_random = rng.random(len(rows)) * densities.sum(axis=0) <= (densities * is_blocked).sum(axis=0)
    return rows.compress(np.where(is_on_beam, blocked_by_beam, blocked_at_random))


def compute_on_beam_fraction(scanner: Scanner, points: Vectors) -> float:
    """Return the fraction of points on a beam, which is close to 1 if this rig scanned the frame."""
    residuals, _ = _compute_beam_residuals(scanner, points[:: max(len(points) // _SAMPLE_SIZE, 1)])
    return float((residuals.min(axis=0) < _BEAM_TOLERANCE_M).mean())


def _compute_beam_residuals(scanner: Scanner, points: Vectors) -> tuple[Floats, Floats]:
    """Return the distance to the nearest beam and the expected return density, both `(sensors, points)`."""
    residuals, densities = np.empty((2, len(scanner.steps), len(points)))
    for sensor, steps in enumerate(scanner.steps):
        x, y, z = scanner.axes[sensor] @ (points - scanner.origins[sensor]).T
        distance = np.maximum(np.sqrt(x * x + y * y + z * z), 1e-3)
        elevation = np.arcsin((z / distance).clip(-1, 1))
        beams = _add_sentinels(scanner.get_beam_elevations(sensor))
        upper = np.searchsorted(beams, elevation)
        lower_gap, upper_gap = elevation - beams[upper - 1], beams[upper] - elevation
        residuals[sensor] = np.minimum(lower_gap, upper_gap) * distance
        # Most occluded points are on the ground, where a beam's footprint grows as the cube of the distance.
        range_weight = np.where(distance <= scanner.max_range_m[sensor] + 1, 1, 1e-9)
        densities[sensor] = range_weight * steps / (lower_gap + upper_gap) / distance**3
    return residuals, densities


def _add_sentinels(beams: Floats) -> Floats:
    """Add sentinel elevations, so that a point outside the field of view gets a negligible density."""
    return np.concatenate([[-1e6], beams, [1e6]])
