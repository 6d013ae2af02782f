"""Pairs of point samples that are edge cases for at least one distance."""

import numpy as np


def sample_uniform_points(rng, point_count):
    return rng.uniform(-1, 1, (point_count, 3)) * [40, 40, 5]


def replace_leading_points(points, fraction, position):
    return np.where((np.arange(len(points)) < fraction * len(points))[:, None], position, points)


def resample_points(rng, points, distinct_count):
    return points[rng.integers(0, distinct_count, len(points))]


# Each takes a generator and two independent uniform samples.
SHAPES = {
    "uniform": lambda rng, a, b: (a, b),
    "nulls on both sides": lambda rng, a, b: (
        replace_leading_points(a, 0.25, 0),
        replace_leading_points(b, 0.31, 0),
    ),
    "nulls on one side": lambda rng, a, b: (a, replace_leading_points(b, 0.31, 0)),
    "nulls moved apart": lambda rng, a, b: (
        replace_leading_points(a, 0.31, 7.0),
        replace_leading_points(b, 0.31, 0),
    ),
    "nearly coincident": lambda rng, a, b: (replace_leading_points(a, 0.4, a * 1e-6 + 30), b),
    "few points": lambda rng, a, b: (resample_points(rng, a, 7), resample_points(rng, b, 40)),
    "one point against many": lambda rng, a, b: (resample_points(rng, a, 1), b),
    "one point each": lambda rng, a, b: (resample_points(rng, a, 1), resample_points(rng, b, 1)),
    "identical": lambda rng, a, b: (a, rng.permutation(a)),
    "jittered": lambda rng, a, b: (a, a + b * 1e-7),
    "jittered with an outlier": lambda rng, a, b: (a, replace_leading_points(a + b * 1e-7, 1e-9, 40.0)),
    "shifted": lambda rng, a, b: (a, np.add(a, [3, 1, 0])),
    "flat": lambda rng, a, b: (a * [1, 1, 0], b * [1, 1, 0]),
    "collinear": lambda rng, a, b: (a[:, :1] * [0.6, 0.8, 0.1], b[:, :1] * [0.6, 0.8, 0.1]),
    "nearly collinear": lambda rng, a, b: (a * [1, 1e-3, 1e-3], b * [0.7, 1e-3, 1e-3]),
    "crossed lines": lambda rng, a, b: (a * [1, 0, 0], b * [0, 1, 0]),
    "far apart": lambda rng, a, b: (a / 10 - [35, 35, 0], b / 10 + [35, 35, 0]),
    "lattice": lambda rng, a, b: (np.round(a / 8) * 8, np.round(b / 8) * 8 + 4),
    "dense core": lambda rng, a, b: (
        replace_leading_points(a, 0.8, a / 100),
        replace_leading_points(b, 0.9, b / 100),
    ),
}


def sample_pair(shape, point_count, seed=0):
    """Return two (point_count, 3) float64 samples whose values are exact in float32, as in frames."""
    rng = np.random.default_rng(seed)
    pair = SHAPES[shape](
        rng, sample_uniform_points(rng, point_count), sample_uniform_points(rng, point_count)
    )
    return tuple(side.astype(np.float32).astype(np.float64) for side in pair)
