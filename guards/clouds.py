"""The point cloud type (float32, N rows of 3 or more columns), and point selections."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Cloud = NDArray[np.float32]


def is_in_range(points: NDArray[np.floating], point_range: Sequence[float]) -> NDArray[np.bool_]:
    """Return the (N,) mask of points within `point_range` (x, y, z minima, then maxima), bounds included."""
    inside = np.ones(len(points), bool)
    for axis in range(3):
        inside &= (points[:, axis] >= point_range[axis]) & (points[:, axis] <= point_range[axis + 3])
    return inside


def find_null_rows(points: Cloud) -> NDArray[np.intp]:
    """Return the indices of points at (0, 0, 0), which some sensors write for a ray with no return."""
    rows = np.flatnonzero(points[:, 0] == 0)
    return np.compress((points[rows, 1] == 0) & (points[rows, 2] == 0), rows)


def split_nulls(points: Cloud) -> tuple[Cloud, Cloud]:
    """Return the null returns, and the other points."""
    rows = find_null_rows(points)
    return points[rows], np.delete(points, rows, axis=0) if len(rows) else points
