"""The earth mover's distance between two samples of equal size, with a certified error bound."""

from math import sqrt

import numpy as np
from numpy.typing import NDArray

from engine.metrics.auction import Auction

TOLERANCE = 2e-7
_STEP_RATIO = 4
_MIN_STEP_ULPS = 8


def compute_emd(first: NDArray[np.float64], second: NDArray[np.float64]) -> float:
    """Return the square root of the minimum mean distance over matchings of two finite (N, 3) samples.

    The value is that of an actual matching, and a lower bound certifies it within TOLERANCE of the optimum.
    For a value near zero, float64 precision can limit the bound to about 1e-7 * sqrt(extent).
    """
    point_count = len(first)
    sources, sinks, capacities = _remove_common_points(first, second)
    if len(sinks) == 0:
        return 0.0
    total, gap = _match_along_principal_axis(sources, np.repeat(sinks, capacities, axis=0))
    if len(sinks) == 1 or _is_within_tolerance(total / point_count, gap / point_count):
        return sqrt(total / point_count)

    auction = Auction(sources, sinks, capacities)
    # A single outlier may have to cross the whole extent, however small the mean distance is.
    extent = float(np.linalg.norm(np.ptp(np.concatenate([sources, sinks]), axis=0)))
    step = extent / 16
    while True:
        total, gap = auction.run_round(step)
        min_step = _MIN_STEP_ULPS * float(np.spacing(auction.prices.max() + extent))
        if _is_within_tolerance(total / point_count, gap / point_count) or step <= min_step:
            return sqrt(total / point_count)
        step = max(step / _STEP_RATIO, min_step)


def _is_within_tolerance(cost: float, gap: float) -> bool:
    return sqrt(cost) - sqrt(max(cost - gap, 0)) <= TOLERANCE


def _remove_common_points(
    first: NDArray[np.float64], second: NDArray[np.float64]
) -> tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.int64]]:
    """Return the (S, 3) sources, the (M, 3) distinct sinks and their (M,) capacities.

    By the triangle inequality, some optimal matching pairs each common point with itself.
    """
    points, inverse = np.unique(np.concatenate([first, second]), axis=0, return_inverse=True)
    excess = np.bincount(inverse, np.repeat([1, -1], len(first))).astype(np.int64)
    # Coincident sinks can be merged and sources cannot, so the side with fewer distinct points is the sinks.
    if np.sum(excess > 0) < np.sum(excess < 0):
        excess = -excess
    return np.repeat(points, np.maximum(excess, 0), axis=0), points[excess < 0], -excess[excess < 0]


def _match_along_principal_axis(
    first: NDArray[np.float64], second: NDArray[np.float64]
) -> tuple[float, float]:
    """Match in sorted order along the principal axis. Return the total distance and an optimality gap.

    Projection never increases distances and sorting is optimal in 1D, so this solves collinear clouds, whose
    many ties are the auction's worst case.
    """
    axis = np.linalg.eigh(np.cov(np.concatenate([first, second]), rowvar=False)).eigenvectors[:, -1]
    displacements = (
        first[np.argsort(first @ axis, kind="stable")] - second[np.argsort(second @ axis, kind="stable")]
    )
    distances = np.linalg.norm(displacements, axis=1)
    return float(distances.sum()), float(np.sum(distances - np.abs(displacements @ axis)))
