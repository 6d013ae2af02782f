"""Realism scores under several scorer seeds, with common random numbers for precise differences.

A seed fixes the indices that the scorer samples from the pooled cloud. With both clouds sorted along one
Hilbert curve, equal indices select nearby locations. Each score remains an unbiased sample of the server's,
but the sampling noise is correlated, so it cancels in a difference.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from engine.metrics.realism import compute_realism_distances
from engine.utils.parallel import map_parallel
from guards import score_formula as formula
from guards.clouds import Cloud, is_in_range
from guards.fingerprints import hash_points
from guards.track import Track

_GRID_SIZE = 256  # cells per axis


def score_by_seed(
    clouds: Sequence[Cloud], real_points: Cloud, track: Track, seed_count: int
) -> list[dict[str, float]]:
    """Return the realism score and distances for each seed. `real_points` is from `sort_along_curve`."""
    points = sort_along_curve(clouds, track)
    distances_by_seed = map_parallel(
        lambda seed: compute_realism_distances([points], [real_points], track.point_range, seed),
        range(seed_count),
        None,
    )
    return [
        distances | {formula.REALISM: formula.compute_realism_score(track, distances)}
        for distances in distances_by_seed
    ]


def sort_along_curve(clouds: Sequence[Cloud], track: Track) -> Cloud:
    """Return the pooled in-range points, `(N, 3)`, in an order independent of the input order."""
    points = np.concatenate([cloud[is_in_range(cloud, track.point_range), :3] for cloud in clouds])
    low, high = np.reshape(track.point_range, (2, 3))
    x, y, z = np.minimum((points - low) / (high - low) * _GRID_SIZE, _GRID_SIZE - 1).astype(np.intp).T
    cell_index = (_compute_hilbert_indices()[x, y] * _GRID_SIZE + z).astype(np.uint64)
    return points.take(np.argsort(cell_index << np.uint64(40) | hash_points(points) >> np.uint64(24)), axis=0)


def _compute_hilbert_indices() -> NDArray[np.int64]:
    """Return each xy cell's index along the Hilbert curve, `(_GRID_SIZE, _GRID_SIZE)`."""
    indices = np.zeros((1, 1), np.int64)
    while len(indices) < _GRID_SIZE:
        quadrant_size = indices.size
        indices = np.block(
            [
                [indices.T, indices + quadrant_size],
                [indices[::-1, ::-1].T + 3 * quadrant_size, indices + 2 * quadrant_size],
            ]
        )
    return indices
