"""Cached point-in-box queries on the clouds in which boxes were detected."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.geometry.device import CPU, Device
from engine.geometry.neighbourhoods import BoxNeighbourhoods, compute_enclosing_sizes
from engine.geometry.occupancy import Occupancy
from engine.geometry.points import SortedCloud
from engine.utils.arrays import Floats
from engine.utils.lru_cache import LruCache
from engine.utils.parallel import map_parallel
from guards.boxes import Boxes
from guards.clouds import Cloud
from guards.digests import compute_digest

_SWEEP_QUERY_THRESHOLD = 3  # more queries than this on the same box poses indicate a parameter sweep
_MAX_SWEEP_BOXES = 200_000  # limits the memory of cached neighbourhoods
_ENVELOPE_SCALE = 1.15


class CloudQueries:
    """Point-in-box queries over all frames. Each cloud is loaded and indexed once.

    A parameter sweep queries the same boxes repeatedly, possibly resized, so results and box neighbourhoods
    are cached.
    """

    def __init__(self, load: Callable[[int], Cloud], device: Device = CPU) -> None:
        self._load_sorted: Callable[[int], SortedCloud] = lambda frame: SortedCloud(load(frame), device)
        self._sorted_clouds: dict[int, SortedCloud] = {}
        self._results = LruCache[Floats]()
        self._pose_digest, self._query_count = "", 0
        self._neighbourhoods: dict[int, BoxNeighbourhoods] = {}

    def count_points(self, boxes: Boxes) -> Floats:
        """Return the (N,) number of points in each box."""
        return self._run_query(
            boxes,
            "count",
            1,
            lambda frame, box: (
                self._get_neighbourhoods(frame, box) or self._sorted_clouds[frame]
            ).count_points(box),
        )[:, 0]

    def compute_centroids(self, boxes: Boxes, pad_m: float) -> tuple[Floats, Floats]:
        """Return the point count (N,) and centroid (N, 3) of each box, padded by `pad_m` per side."""
        result = self._run_query(
            boxes,
            pad_m,
            4,
            lambda frame, box: np.column_stack(self._sorted_clouds[frame].compute_centroids(box, pad_m)),
        )
        return result[:, 0], result[:, 1:]

    def compute_mean_occupancy(self, boxes: Boxes, occupancy: Occupancy) -> Floats:
        """Return the (N,) mean occupancy of each box's points, or 0 for an empty box."""

        def query_frame(frame: int, box: Floats) -> Floats:
            neighbourhoods = self._get_neighbourhoods(frame, box) or BoxNeighbourhoods(
                self._sorted_clouds[frame], box
            )
            return neighbourhoods.compute_mean_occupancy(box, occupancy)

        return self._run_query(boxes, occupancy.digest, 1, query_frame)[:, 0]

    def _run_query(
        self,
        boxes: Boxes,
        query_key: object,
        column_count: int,
        query_frame: Callable[[int, Floats], NDArray[Any]],
    ) -> Floats:
        """Return the cached (N, column_count) result of `query_frame(frame, box)` over all frames."""
        pose_digest = compute_digest(boxes.frame.tobytes() + boxes.box[:, [0, 1, 6]].tobytes())

        def compute_result() -> Floats:
            if pose_digest != self._pose_digest:
                self._pose_digest, self._query_count, self._neighbourhoods = pose_digest, 0, {}
            self._query_count += len(boxes) <= _MAX_SWEEP_BOXES
            result, frames = np.zeros((len(boxes), column_count)), [*boxes.iter_frames()]
            if unloaded := [frame for frame, _ in frames if frame not in self._sorted_clouds]:
                self._sorted_clouds |= zip(
                    unloaded, map_parallel(self._load_sorted, unloaded, None), strict=True
                )
            for frame, rows in frames:
                result[rows] = query_frame(frame, boxes.box[rows]).reshape(-1, column_count)
            return result

        return self._results.get_or_compute(
            (query_key, pose_digest, compute_digest(boxes.box[:, 2:6].tobytes())), compute_result
        )

    def _get_neighbourhoods(self, frame: int, box: Floats) -> BoxNeighbourhoods | None:
        """Return cached neighbourhoods that contain the (N, 7) `box`, or None outside a parameter sweep."""
        if self._query_count <= _SWEEP_QUERY_THRESHOLD:
            return None
        cached = self._neighbourhoods.get(frame)
        if cached is None or not cached.contains_boxes(box):
            envelopes = box.copy()
            envelopes[:, 3:6] *= _ENVELOPE_SCALE
            if cached:
                envelopes[:, 3:6] = np.maximum(
                    envelopes[:, 3:6], compute_enclosing_sizes(cached.envelopes, box)
                )
            self._neighbourhoods[frame] = BoxNeighbourhoods(self._sorted_clouds[frame], envelopes)
        return self._neighbourhoods[frame]
