"""First and second moments of pooled clouds, independent of point order."""

from collections.abc import Iterable

import numpy as np

from engine.utils.arrays import Floats
from guards.clouds import Cloud

_STEPS_PER_M = 256


def compute_moment_sums(points: Cloud) -> Floats:
    """Return the (4, 4) sum of outer products of (x, y, z, 1) over (N, 3) `points`.

    Coordinates are quantised to integers, so the sums are exact in any order.
    """
    homogeneous = np.ones((4, len(points)))
    homogeneous[:3] = np.rint(points.T * _STEPS_PER_M)
    return np.einsum("in,jn->ij", homogeneous, homogeneous)  # type: ignore[no-any-return]


def compute_mean_and_covariance(sums: Floats) -> tuple[Floats, Floats]:
    """Return the (3,) mean in metres and the (3, 3) covariance from `compute_moment_sums` totals."""
    mean = sums[3, :3] / sums[3, 3]
    return mean / _STEPS_PER_M, (sums[:3, :3] / sums[3, 3] - np.outer(mean, mean)) / _STEPS_PER_M**2


def compute_axis_moments(frames: Iterable[Cloud]) -> tuple[Floats, Floats]:
    """Return the (3,) mean and standard deviation over all points, as the ECCV 2026 entry computed them."""
    point_count, sums, squares = 0, np.zeros(3), np.zeros(3)
    for points in frames:
        axes = np.ascontiguousarray(points[:, :3].T, np.float64)
        point_count = point_count + len(points)
        sums = sums + axes.sum(axis=1)
        squares = squares + (axes**2).sum(axis=1)
    mean = sums / max(point_count, 1)
    std = np.sqrt(np.maximum(squares / max(point_count, 1) - mean**2, 0))
    std[std < 1e-5] = 0  # cancellation error of a zero variance
    # Rounding makes the output frames independent of the summation order.
    return mean.round(9), std.round(9)
