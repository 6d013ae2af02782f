"""Collection of a dataset's labelled boxes by class. They stay in memory; only aggregates are stored."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.datasets.classes import find_track_class
from engine.datasets.dataset import Dataset
from engine.geometry.points import SortedCloud
from engine.simulation.site.object_tracking import ObjectTracker
from engine.structures.labels import Labels
from engine.utils.parallel import map_parallel
from guards.clouds import is_in_range, split_nulls
from guards.frame_ids import parse_frame_id
from guards.track import Track

GROUND_MARGIN_M = 0.1
_SIZE_LIMITS_M = (0.05, 50.0)  # the range that a size prior accepts


class ClassObservations(NamedTuple):
    """One class's boxes over all frames."""

    box: NDArray[np.float64]  # (N, 7)
    actor: NDArray[np.int64]  # (N,) actor ids from the dataset
    object_id: NDArray[np.int64]  # (N,) object ids from the tracker
    points: NDArray[np.int64]  # (N,) point counts


class LabelStatistics(NamedTuple):
    classes: dict[str, ClassObservations]
    frame_count: int
    frame_points: float  # the median number of returns in range
    unmapped: dict[str, int]
    invalid_size_count: int  # boxes with a dimension outside `_SIZE_LIMITS_M`


def collect_label_statistics(dataset: Dataset, frames: Sequence[str], track: Track) -> LabelStatistics:
    """Collect the boxes centred in the track's range. `frames` must be labelled and in temporal order."""
    trackers: defaultdict[str, ObjectTracker] = defaultdict(ObjectTracker)
    parts: defaultdict[str, list[ClassObservations]] = defaultdict(list)
    unmapped, invalid_size_count, frame_points = Counter[str](), 0, []
    results = map_parallel(partial(_count_points, dataset, track), frames, "Counting points in boxes")
    for gap, (labels, points, return_count) in zip(_compute_frame_gaps(frames), results, strict=True):
        frame_points.append(return_count)
        is_valid = (
            (labels.box[:, 3:6] >= _SIZE_LIMITS_M[0]) & (labels.box[:, 3:6] <= _SIZE_LIMITS_M[1])
        ).all(axis=1)
        invalid_size_count += int((~is_valid).sum())
        names = labels.name.tolist()
        mapped = {name: find_track_class(name, track.classes) for name in set(names)}
        unmapped.update(name for name in names if mapped[name] is None)
        for class_name in filter(None, set(mapped.values())):
            rows = is_valid & np.array([mapped[name] == class_name for name in names])
            box, actor = labels.box[rows], labels.actor[rows]
            parts[class_name].append(
                ClassObservations(box, actor, trackers[class_name].assign_ids(box, actor, gap), points[rows])
            )
    classes = {
        name: ClassObservations(*map(np.concatenate, zip(*parts[name], strict=True)))
        for name in track.classes
        if name in parts
    }
    return LabelStatistics(
        classes, len(frames), float(np.median(frame_points)), dict(unmapped.most_common()), invalid_size_count
    )


def _count_points(dataset: Dataset, track: Track, frame: str) -> tuple[Labels, NDArray[np.int64], int]:
    """Return the in-range labels, the point count of each box, and the frame's in-range point count."""
    labels = (dataset.load_labels(frame) or Labels.from_arrays()).crop_to_range(track.point_range)
    cloud = split_nulls(dataset.load_cloud(frame)[:, :3])[1]
    cloud = cloud[is_in_range(cloud, track.point_range)]
    raised_boxes = labels.box.copy()
    raised_boxes[:, 2] += GROUND_MARGIN_M / 2
    raised_boxes[:, 5] -= GROUND_MARGIN_M
    return labels, SortedCloud(cloud).count_points(raised_boxes), len(cloud)


def _compute_frame_gaps(frames: Sequence[str]) -> list[int]:
    """Return the frame-number difference to the previous frame, or 1 if the ids do not determine it."""
    ids = [parse_frame_id(frame) for frame in frames]
    return [
        max(abs(current.number - previous.number), 1)
        if current and previous and current.sequence == previous.sequence
        else 1
        for previous, current in zip([None, *ids], ids, strict=False)
    ]
