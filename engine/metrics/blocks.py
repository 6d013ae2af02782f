"""Partitioning of points into compact blocks, so that a search can prune whole blocks."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

BLOCK_SIZE = 32


class PointBlocks(NamedTuple):
    """Points in B consecutive blocks of BLOCK_SIZE; the last may be shorter. Axes come first, for SIMD."""

    points: NDArray[np.float64]  # (3, N)
    centre: NDArray[np.float64]  # (3, B) of the bounding box
    half_size: NDArray[np.float64]  # (3, B)
    slope_weights: NDArray[np.float64]  # (3, N) least-squares weights of a block's gradient


def compute_block_order(points: NDArray[np.float64]) -> NDArray[np.intp]:
    """Return the k-d tree leaf order of (N, 3) `points`, which makes each block spatially compact."""
    if len(points) <= BLOCK_SIZE:
        return np.arange(len(points))
    order = np.argsort(points[:, np.ptp(points, axis=0).argmax()], kind="stable")
    middle = BLOCK_SIZE * max(1, len(points) // BLOCK_SIZE // 2)
    return np.concatenate(
        [half[compute_block_order(points[half])] for half in (order[:middle], order[middle:])]
    )


def build_blocks(points: NDArray[np.float64]) -> PointBlocks:
    """Build the blocks of (N, 3) `points`, which must be sorted by `compute_block_order`."""
    starts = np.arange(0, len(points), BLOCK_SIZE)
    block = np.arange(len(points)) // BLOCK_SIZE
    centre = (np.minimum.reduceat(points, starts) + np.maximum.reduceat(points, starts)) / 2
    half_size = np.maximum.reduceat(np.abs(points - centre[block]), starts)

    # Offsets from the centre keep their precision in a block that is tiny and far from the origin.
    offsets = points - centre[block]
    offsets -= (np.add.reduceat(offsets, starts) / np.bincount(block)[:, None])[block]
    scatter = np.add.reduceat(offsets[:, :, None] * offsets[:, None, :], starts)
    # A slope along a block's near-degenerate direction would be noise, so its weights are zero.
    weights = np.einsum("nij,nj->ni", np.linalg.pinv(scatter, 1e-4, hermitian=True)[block], offsets)
    return PointBlocks(*(np.ascontiguousarray(array.T) for array in (points, centre, half_size, weights)))
