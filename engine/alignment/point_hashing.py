"""Deterministic, permutation-invariant random values derived from point hashes."""

import numpy as np
from numpy.typing import NDArray

from guards.clouds import Cloud
from guards.fingerprints import hash_points, mix_bits

_FRACTION_BITS = 53


def compute_frame_seed(points: Cloud) -> int:
    return int(hash_points(points).sum())


def hash_to_uniform(points: Cloud, stream: int) -> NDArray[np.float64]:
    """Return an (N,) value in [0, 1) per point, which depends on the point, its frame and `stream`."""
    hashes = hash_points(points)
    return to_unit_interval(mix_bits(hashes ^ mix_bits(np.array([hashes.sum()]) + np.uint64(stream))))


def to_unit_interval(bits: NDArray[np.uint64]) -> NDArray[np.float64]:
    return (bits >> np.uint64(64 - _FRACTION_BITS)).view(np.int64) / 2.0**_FRACTION_BITS


def deduplicate_points(points: Cloud) -> Cloud:
    """Keep the first occurrence of each point, and every null return."""
    hashes = hash_points(points)
    hashes = hashes[rows := np.flatnonzero(hashes)]
    if np.diff(np.sort(hashes)).all():
        return points
    return np.delete(points, np.delete(rows, np.unique(hashes, return_index=True)[1]), axis=0)
