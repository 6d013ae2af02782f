"""Association of boxes with objects, and weights that limit one object's influence on a statistic."""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from engine.structures.labels import NO_ACTOR

MIN_OBJECTS = 10  # per statistic
_STATIONARY_RADIUS_M, _STATIONARY_RADIUS_LENGTHS = 0.5, 0.25
# Maximum absolute difference in log length, log width or log height.
_SIMILAR_SIZE_TOLERANCE, _IDENTICAL_SIZE_TOLERANCE = 0.25, 0.001
_MAX_SPEED_M_PER_FRAME = 3.0


class ObjectTracker:
    """A frame-by-frame tracker for one class. Ambiguous boxes are merged into one object."""

    def __init__(self) -> None:
        self._latest_boxes = np.empty((0, 7))  # each object's latest box
        self._previous_objects = np.empty(0, np.int64)  # object ids in the previous frame
        self._object_by_actor: dict[int, int] = {}

    def assign_ids(self, box: NDArray[np.float64], actor: NDArray[np.int64], gap: int) -> NDArray[np.int64]:
        """Return the object id of each `(N, 7)` box.

        `gap` is the number of frames since the previous call.
        """
        objects = np.array([self._object_by_actor.get(actor_id, -1) for actor_id in actor.tolist()], np.int64)
        unassigned = np.flatnonzero(objects < 0)
        distance, is_candidate = self._find_candidates(box[unassigned], actor[unassigned] == NO_ACTOR, gap)
        is_candidate[:, objects[objects >= 0]] = False
        candidates = np.flatnonzero(is_candidate.any(axis=0))
        rows, columns = linear_sum_assignment(np.where(is_candidate, distance, 1e9)[:, candidates])
        matched = is_candidate[rows, candidates[columns]]
        objects[unassigned[rows[matched]]] = candidates[columns[matched]]

        is_new = objects < 0
        objects[is_new] = len(self._latest_boxes) + np.arange(is_new.sum())
        self._latest_boxes = np.concatenate([self._latest_boxes, box[is_new]])
        self._latest_boxes[objects], self._previous_objects = box, objects
        self._object_by_actor.update(zip(actor.tolist(), objects.tolist(), strict=True))
        self._object_by_actor.pop(NO_ACTOR, None)
        return objects

    def _find_candidates(
        self, box: NDArray[np.float64], has_no_id: NDArray[np.bool_], gap: int
    ) -> tuple[NDArray[np.floating], NDArray[np.bool_]]:
        """Return the distance matrix and the mask of permitted matches between boxes and known objects.

        A new actor id matches a known object only at the same position, since the labels' tracker can lose an
        object and assign it a new id.
        """
        distance = cdist(box[:, :2], self._latest_boxes[:, :2])
        size_difference = cdist(np.log(box[:, 3:6]), np.log(self._latest_boxes[:, 3:6]), "chebyshev")
        is_stationary = distance < np.maximum(_STATIONARY_RADIUS_M, _STATIONARY_RADIUS_LENGTHS * box[:, 3:4])
        is_reachable = np.zeros_like(is_stationary)
        is_reachable[:, self._previous_objects] = (
            distance[:, self._previous_objects] < _MAX_SPEED_M_PER_FRAME * gap
        )
        is_similar = size_difference < _SIMILAR_SIZE_TOLERANCE
        return distance, (is_stationary & is_similar) | (
            has_no_id[:, None] & ((is_reachable & is_similar) | (size_difference < _IDENTICAL_SIZE_TOLERANCE))
        )


def count_objects(objects: NDArray[np.int64]) -> int:
    return len(np.unique(objects))


def cap_object_weights(
    objects: NDArray[np.int64], weights: NDArray[np.float64] | None = None
) -> NDArray[np.float64]:
    """Cap per-object weight totals so that the largest `MIN_OBJECTS` are equal.

    `objects` holds the `(N,)` object id of each box, with at least `MIN_OBJECTS` distinct ids.
    """
    weights = np.ones(len(objects)) if weights is None else weights
    object_indices = np.unique(objects, return_inverse=True)[1]
    totals = np.bincount(object_indices, weights)
    capped: NDArray[np.float64] = (
        weights * np.minimum(np.sort(totals)[-MIN_OBJECTS] / totals, 1)[object_indices]
    )
    return capped
