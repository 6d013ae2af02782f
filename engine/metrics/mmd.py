"""Maximum mean discrepancy under a Gaussian kernel, without the kernel matrix.

In units of the kernel's width, exp(-(x - y)^2 / 2) is the sum over k of f_k(x) f_k(y), where
f_k(x) = exp(-x^2 / 2) x^k / sqrt(k!). The squares f_k(x)^2 are the Poisson probabilities for mean x^2, so
by Cauchy-Schwarz the truncation error is at most that distribution's tail. The 3D kernel is the product
of three such series. Points beyond `_SERIES_RADIUS` are summed directly.

Products use einsum because many small threaded BLAS calls stall for seconds when a core is busy.
"""

import numpy as np
from scipy.spatial.distance import cdist, pdist
from scipy.special import pdtrc

from engine.utils.arrays import Floats

_MAX_TRUNCATION_ERROR = 1e-11  # per axis and kernel value
_SERIES_RADIUS = 3.0  # kernel widths from the centre; the series' cost grows as the cube of its length
_NEGLIGIBLE_EXPONENT = -50.0
_ENTRIES_PER_BATCH = 1 << 18


def compute_median_gamma(points: Floats) -> float:
    """Return 1 / (2m) for the median non-zero squared distance m of (N, 3) `points`, or 0.5 if none."""
    squared = pdist(points, "sqeuclidean")
    squared = squared[squared > 0]
    return 1 / (2 * float(np.median(squared, overwrite_input=True))) if len(squared) else 0.5


def compute_squared_mmd(first: Floats, second: Floats, gamma: float) -> float:
    """Return the unbiased estimate for (N, 3) and (M, 3) samples, within 2e-10 plus rounding error."""
    n, m = len(first), len(second)
    points = np.concatenate([first, second])
    points = (points - np.median(points, axis=0)) * np.sqrt(2 * gamma)
    memberships = np.repeat(np.eye(2), [n, m], axis=1)
    is_central = np.abs(points).max(axis=1) <= _SERIES_RADIUS

    moments = np.stack(
        [_compute_moments(points[is_central], membership) for membership in memberships[:, is_central]]
    )
    order = np.argsort(is_central, kind="stable")
    sums = np.einsum("ak,bk->ab", moments, moments)
    sums += _sum_kernel_directly(points[order], memberships.take(order, axis=1), int(np.sum(~is_central)))
    within = (sums[0, 0] - n) / (n * (n - 1)) + (sums[1, 1] - m) / (m * (m - 1))
    return float(within - 2 * sums[0, 1] / (n * m))


def _compute_moments(points: Floats, membership: Floats) -> Floats:
    """Sum each product of three series terms over the members. All `points` determine the series length."""
    x, y, z = (_compute_series(axis[membership > 0], np.abs(axis).max(initial=0)) for axis in points.T)
    return np.ravel([np.einsum("in,jn->ij", x * term, y) for term in z])


def _compute_series(x: Floats, radius: float) -> Floats:
    """Return f_k(x) as (K, N), with enough terms for |x| <= `radius`."""
    terms = [np.exp(-x * x / 2)]
    while pdtrc(len(terms) - 1, radius**2) > _MAX_TRUNCATION_ERROR:
        terms.append(terms[-1] * x / np.sqrt(len(terms)))
    return np.stack(terms)


def _sum_kernel_directly(points: Floats, memberships: Floats, outlier_count: int) -> Floats:
    """Return (2, 2) kernel sums by sample, over ordered pairs that involve `points[:outlier_count]`."""
    sums = np.zeros((2, 2))
    batch_size = max(1, _ENTRIES_PER_BATCH // len(points))
    for start in range(0, outlier_count, batch_size):
        stop = min(start + batch_size, outlier_count)
        kernel = cdist(points[start:stop], points[start:], "sqeuclidean")
        kernel *= -0.5
        # Underflow is many times slower than an ordinary exponential.
        np.exp(np.maximum(kernel, _NEGLIGIBLE_EXPONENT, out=kernel), out=kernel)
        kernel[:, : stop - start] /= 2  # these pairs appear in both orders already
        sums += np.einsum(
            "ai,ib->ab", memberships[:, start:stop], np.einsum("ij,bj->ib", kernel, memberships[:, start:])
        )
    return sums + sums.T
