"""Ground-truth sampling: objects from the training frames are pasted into other frames, at the same pose."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from engine.geometry.points import SortedCloud
from engine.geometry.spacing import find_collisions
from engine.structures.labels import Labels
from engine.training.schema import PasteStep, parse_class_counts
from engine.utils.parallel import map_parallel
from guards.clouds import Cloud

_OBJECTS_PER_CLASS, _MAX_SOURCE_FRAMES = 1000, 1000
_GROUND_MARGIN_M = 0.4  # points higher than this above a box's bottom are obstacles, not ground
_MAX_OBSTACLE_POINTS = 2


class _ObjectPool(NamedTuple):
    """The extracted objects of one class: (N, 7) boxes, and the points in each."""

    box: NDArray[np.float64]
    points: list[Cloud]


class ObjectPaster:
    def __init__(
        self,
        frame_labels: Sequence[Labels],
        read_cloud: Callable[[int], Cloud],
        settings: PasteStep,
        seed: int,
    ) -> None:
        self._settings = settings
        self._target_counts = {
            name: count for name, count in parse_class_counts(settings.sample_groups).items() if count
        }
        min_points = parse_class_counts(settings.prepare.filter_by_min_points)

        def extract_objects(frame_index: int) -> list[tuple[str, NDArray[np.float64], Cloud]]:
            cloud, labels = read_cloud(frame_index), frame_labels[frame_index]
            box_indices, point_indices = SortedCloud(cloud).find_point_indices(labels.box)
            objects = (
                (name, labels.box[index], cloud[point_indices[box_indices == index]])
                for index, name in enumerate(labels.name.tolist())
            )
            return [
                (name, box, points)
                for name, box, points in objects
                if len(points) >= max(min_points.get(name, 1), 1)
            ]

        pools: dict[str, list[tuple[NDArray[np.float64], Cloud]]] = {name: [] for name in self._target_counts}
        for objects in map_parallel(
            extract_objects,
            _select_source_frames(frame_labels, self._target_counts, seed),
            "Extracting objects",
        ):
            for name, box, points in objects:
                if name in pools and len(pools[name]) < _OBJECTS_PER_CLASS:
                    pools[name].append((box, points))
        self._pools = {
            name: _ObjectPool(np.array([box for box, _ in pool]), [points for _, points in pool])
            for name, pool in pools.items()
            if pool
        }

    def __call__(
        self, cloud: Cloud, labels: Labels, sorted_cloud: SortedCloud, rng: Generator
    ) -> tuple[Cloud, Labels]:
        """Return the frame with objects added, skipping any that overlaps another box or an obstacle."""
        sampled = [
            (name, row)
            for name, pool in self._pools.items()
            for row in rng.permutation(len(pool.box))[: self._count_objects_to_add(name, labels)]
        ]
        candidates = Labels.from_arrays(
            [self._pools[name].box[row] for name, row in sampled], [name for name, _ in sampled]
        )
        box_indices, point_indices = sorted_cloud.find_point_indices(
            candidates.box + np.r_[0, 0, 0, self._settings.remove_extra_width, 0]
        )
        bottom_z = candidates.box[:, 2] - candidates.box[:, 5] / 2
        obstacle_counts = np.bincount(
            box_indices[cloud[point_indices, 2] > bottom_z[box_indices] + _GROUND_MARGIN_M],
            minlength=len(sampled),
        )
        is_accepted = obstacle_counts <= _MAX_OBSTACLE_POINTS

        candidate_indices, other_indices = find_collisions(
            candidates.box, np.concatenate([labels.box, candidates.box])
        )
        is_accepted[candidate_indices[other_indices < len(labels) + candidate_indices]] = False

        pasted_points = [
            self._pools[name].points[row]
            for (name, row), accepted in zip(sampled, is_accepted, strict=True)
            if accepted
        ]
        is_kept = np.ones(len(cloud), bool)
        is_kept[point_indices[is_accepted[box_indices]]] = False
        cloud = np.concatenate([cloud.compress(is_kept, axis=0), *pasted_points])
        return cloud, Labels.concatenate_labels([labels, candidates.select_rows(is_accepted)])

    def _count_objects_to_add(self, name: str, labels: Labels) -> int:
        existing_count = int((labels.name == name).sum()) if self._settings.limit_whole_scene else 0
        return max(self._target_counts[name] - existing_count, 0)


def _select_source_frames(labels: Sequence[Labels], classes: Mapping[str, int], seed: int) -> list[int]:
    """Return random frame indices, each with a class that has too few objects so far."""
    object_counts: Counter[str] = Counter()
    frame_indices = []
    for frame_index in np.random.default_rng(seed).permutation(len(labels)).tolist():
        names = labels[frame_index].name.tolist()
        if any(name in classes and object_counts[name] < _OBJECTS_PER_CLASS for name in names):
            frame_indices.append(frame_index)
            object_counts.update(names)
    return frame_indices[:_MAX_SOURCE_FRAMES]
