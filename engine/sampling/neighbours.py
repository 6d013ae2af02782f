"""The covariance of each point's nearest neighbours within its instance.

SciPy's k-d tree sorts the points spatially. Each block of consecutive points then shares one short candidate
list. This finds the same neighbours as a tree query per point, and is several times faster.
"""

import numpy as np
from numba import njit
from numpy.typing import NDArray
from scipy.spatial import KDTree

from engine.utils.arrays import Floats

_Indices = NDArray[np.int64]
RADIUS_M, MAX_NEIGHBOURS = 0.5, 30  # a point is its own first neighbour
_BLOCK_SIZE = 32  # at least MAX_NEIGHBOURS, so that a full block's diagonal bounds the search
_LEAF_SIZE = 16
_MAX_SURPLUS, _MAX_ITERATIONS = 3, 8


def compute_neighbour_covariances(points: Floats, instance: _Indices) -> Floats:
    """Return the (6, N) covariances xx, yy, zz, xy, xz and yz for (N, 3) `points`, with N >= 1."""
    offset_points = points.copy()  # offset along x, so that all instances can share one tree
    offset_points[:, 0] += instance * (np.ptp(points[:, 0]) + 1)
    order = KDTree(offset_points, _LEAF_SIZE, balanced_tree=False, compact_nodes=False).indices
    order = order[np.argsort(instance[order], kind="stable")]
    xyz, instance = points.T.take(order, axis=1), instance[order]
    starts = np.flatnonzero((np.arange(len(order)) - np.searchsorted(instance, instance)) % _BLOCK_SIZE == 0)
    low, high = np.minimum.reduceat(xyz, starts, axis=1), np.maximum.reduceat(xyz, starts, axis=1)
    edges = np.append(starts, len(order))
    radius_sq = np.where(
        np.diff(edges) == _BLOCK_SIZE, np.square(high - low).sum(axis=0) * 1.001 + 1e-12, np.inf
    )
    block_instance = instance[starts]
    first_block = np.searchsorted(block_instance, block_instance)
    end_block = np.searchsorted(block_instance, block_instance, "right")
    covariances = np.empty((6, len(order)))
    scratch = np.empty((3, len(order))), np.empty(len(order)), np.empty(len(order), np.int64)
    _search_neighbours(
        xyz,
        order,
        edges,
        low,
        high,
        np.minimum(radius_sq, RADIUS_M**2),
        first_block,
        end_block,
        *scratch,
        covariances,
    )
    return covariances


@njit(cache=True, nogil=True, error_model="numpy")  # type: ignore[untyped-decorator]
def _search_neighbours(
    xyz: Floats, order: _Indices, edges: _Indices, low: Floats, high: Floats, radius_sq: Floats,
    first_block: _Indices, end_block: _Indices, candidate_xyz: Floats, distance: Floats, selected: _Indices,
    covariances: Floats,
) -> None:  # fmt: skip
    """Write each point's neighbour covariance to `covariances`.

    Distances and `radius_sq` are squared. The blocks `first_block[b]:end_block[b]` belong to the instance of
    block b. `candidate_xyz`, `distance` and `selected` are scratch buffers.
    """
    for block in range(len(radius_sq)):
        candidate_count = block * 0  # a literal 0 makes Numba compile each helper twice
        for other_block in range(first_block[block], end_block[block]):
            gap_sq = 0.0
            for axis in range(3):
                axis_gap = max(
                    low[axis, other_block] - high[axis, block],
                    low[axis, block] - high[axis, other_block],
                    0.0,
                )
                gap_sq += axis_gap * axis_gap
            for point in range(
                edges[other_block], edges[other_block + 1] if gap_sq < radius_sq[block] else 0
            ):
                gap_sq = 0.0
                for axis in range(3):
                    candidate_xyz[axis, candidate_count] = coordinate = xyz[axis, point]
                    axis_gap = max(coordinate - high[axis, block], low[axis, block] - coordinate, 0.0)
                    gap_sq += axis_gap * axis_gap
                candidate_count += gap_sq < radius_sq[block]
        limit = radius_sq[block]
        for point in range(edges[block], edges[block + 1]):
            x, y, z = xyz[0, point], xyz[1, point], xyz[2, point]
            for index in range(candidate_count):
                dx = candidate_xyz[0, index] - x
                dy = candidate_xyz[1, index] - y
                dz = candidate_xyz[2, index] - z
                distance[index] = dx * dx + dy * dy + dz * dz
            limit = _find_distance_limit(
                distance, candidate_count, min(limit, radius_sq[block]), radius_sq[block]
            )
            neighbour_count = _select_nearest(distance, candidate_count, limit, selected)
            sx = sy = sz = xx = yy = zz = xy = xz = yz = 0.0
            for index in range(neighbour_count):
                dx = candidate_xyz[0, selected[index]] - x
                dy = candidate_xyz[1, selected[index]] - y
                dz = candidate_xyz[2, selected[index]] - z
                sx, sy, sz = sx + dx, sy + dy, sz + dz
                xx, yy, zz = xx + dx * dx, yy + dy * dy, zz + dz * dz
                xy, xz, yz = xy + dx * dy, xz + dx * dz, yz + dy * dz
            inverse_count = 1 / neighbour_count
            sums = ((xx, sx * sx), (yy, sy * sy), (zz, sz * sz), (xy, sx * sy), (xz, sx * sz), (yz, sy * sz))
            for term in range(6):
                covariances[term, order[point]] = (
                    sums[term][0] - sums[term][1] * inverse_count
                ) * inverse_count


@njit(cache=True, nogil=True, error_model="numpy")  # type: ignore[untyped-decorator]
def _find_distance_limit(distance: Floats, candidate_count: int, guess: float, radius_sq: float) -> float:
    """Return a squared radius with just enough candidates inside it, or else `radius_sq`.

    Counting is much cheaper than sorting.
    """
    lower_bound, upper_bound = 0.0, radius_sq
    for _ in range(_MAX_ITERATIONS):
        neighbour_count = 0
        for index in range(candidate_count):
            neighbour_count += distance[index] < guess
        if neighbour_count < MAX_NEIGHBOURS:
            lower_bound = guess
        else:
            upper_bound = guess
        if lower_bound == radius_sq or MAX_NEIGHBOURS <= neighbour_count <= MAX_NEIGHBOURS + _MAX_SURPLUS:
            break
        # On a surface, the count is proportional to the squared distance.
        guess = min(guess * (MAX_NEIGHBOURS + _MAX_SURPLUS / 2) / max(neighbour_count, 1), radius_sq)
        if guess <= lower_bound or (guess >= upper_bound and upper_bound < radius_sq):
            guess = (lower_bound + upper_bound) / 2
    return upper_bound


@njit(cache=True, nogil=True, error_model="numpy")  # type: ignore[untyped-decorator]
def _select_nearest(distance: Floats, candidate_count: int, limit: float, selected: _Indices) -> int:
    """Write the indices of the nearest candidates below `limit` to `selected`, and return their count."""
    neighbour_count = 0
    for index in range(candidate_count):
        selected[neighbour_count] = index
        neighbour_count += distance[index] < limit
    for extra in range(MAX_NEIGHBOURS, neighbour_count):
        farthest, max_distance = extra, distance[selected[extra]]
        for index in range(MAX_NEIGHBOURS):
            if distance[selected[index]] > max_distance:
                farthest, max_distance = index, distance[selected[index]]
        selected[farthest] = selected[extra]
    return min(neighbour_count, MAX_NEIGHBOURS)
