"""Random subsampling of clouds, as applied to the test frames, and even subsampling of sequences."""

from collections.abc import Sequence

import numpy as np

from guards.clouds import Cloud

TEST_FRAME_POINTS = 50_000


def subsample_points(points: Cloud, max_points: int, seed: int = 0) -> Cloud:
    """Return a random subset of at most `max_points` points, in their original order."""
    if len(points) <= max_points:
        return points
    # A bit generator's raw stream is stable across NumPy releases; `choice` is not guaranteed to be.
    random_keys = np.random.PCG64([seed, len(points)]).random_raw(len(points))
    return points.take(
        np.flatnonzero(random_keys <= np.partition(random_keys, max_points - 1)[max_points - 1])[:max_points],
        axis=0,
    )


def sample_evenly[T](items: Sequence[T], max_count: int) -> list[T]:
    """Return at most `max_count` items, evenly spaced from the first to the last."""
    return [
        items[index]
        for index in np.linspace(0, len(items) - 1, min(max_count, len(items))).round().astype(int)
    ]
