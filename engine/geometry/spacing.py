"""Greedy selection of collision-free boxes from proposals."""

from collections import defaultdict

import numpy as np

from engine.geometry.iou import find_overlaps
from engine.utils.arrays import Floats, Indices

GAP_M = 0.2
SENSOR_EXCLUSION_BOX = (3.0, 3.0, 1.0, 0.0)  # length, width, height and yaw of the zone around a sensor


def find_collisions(first: Floats, second: Floats, gap_m: float = 0.0) -> tuple[Indices, Indices]:
    """Return the index pairs whose footprints overlap after padding `first` by `gap_m` per side.

    `first` is (N, 7) and `second` is (M, 7).
    """
    padded = first + np.array([0, 0, 0, 2 * gap_m, 2 * gap_m, 0, 0])
    pairs = find_overlaps(padded, second, np.zeros(len(first), np.int64), np.zeros(len(second), np.int64))
    return pairs.first, pairs.second


def select_collision_free(proposals: Floats, request_ids: Indices, obstacles: Floats) -> Indices:
    """Return the index of each request's first proposal that collides with no obstacle or earlier selection.

    `proposals` is (N, 7), `request_ids` is (N,) and `obstacles` is (M, 7). A request with no such proposal is
    omitted.
    """
    neighbours = defaultdict(set)
    first, second = find_collisions(proposals, np.concatenate([proposals, obstacles]), GAP_M)
    for row, other in zip(first.tolist(), second.tolist(), strict=True):
        neighbours[row].add(other)
    occupied, row_by_request = set(range(len(proposals), len(proposals) + len(obstacles))), {}
    for row, request_id in enumerate(request_ids.tolist()):
        if request_id not in row_by_request and occupied.isdisjoint(neighbours[row]):
            row_by_request[request_id] = row
            occupied.add(row)
    return np.array(list(row_by_request.values()), np.int64)
