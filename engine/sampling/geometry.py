"""Per-class geometry statistics, from one pass over the points of every labelled instance."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from engine.geometry.points import SortedCloud
from engine.sampling.class_counts import ClassCounts
from engine.sampling.factors import ClassGeometry
from engine.sampling.normals import compute_normal_entropies, estimate_instance_normals
from engine.structures.labels import Labels
from engine.utils.parallel import map_parallel
from guards.clouds import Cloud

MIN_POINTS_FOR_ENTROPY = 10  # with fewer, normals are too noisy for an entropy
MAX_POINTS_PER_M2 = 100  # the authors' code counts at most one point per 0.1 m surface cell


@dataclass(frozen=True, eq=False)
class InstanceGeometry:
    points: NDArray[np.float64]
    points_per_m2: NDArray[np.float64]  # of the box's surface, up to MAX_POINTS_PER_M2
    entropy: NDArray[np.float64]  # NaN with too few points


def measure_instances(cloud: Cloud, boxes: NDArray[np.float64]) -> InstanceGeometry:
    """Return the geometry statistics of each of the (M, 7) boxes."""
    instance, point_indices = SortedCloud(cloud).find_point_indices(boxes)
    counts = np.bincount(instance, minlength=len(boxes))
    has_enough_points = counts >= MIN_POINTS_FOR_ENTROPY
    instance, point_indices = (
        instance[has_enough_points[instance]],
        point_indices[has_enough_points[instance]],
    )
    normals = estimate_instance_normals(cloud[point_indices, :3] - boxes[instance, :3], instance)
    entropy = np.where(has_enough_points, compute_normal_entropies(normals, instance, len(boxes)), np.nan)
    length, width, height = boxes[:, 3:6].T
    area = 2 * (length * width + length * height + width * height)
    return InstanceGeometry(counts.astype(np.float64), np.minimum(counts / area, MAX_POINTS_PER_M2), entropy)


def measure_classes(
    class_counts: ClassCounts, labels: Sequence[Labels], read_cloud: Callable[[int], Cloud]
) -> ClassGeometry:
    """Return per-class means. Frames are streamed and summed in order, so threads do not affect rounding."""

    def measure_frame(frame: int) -> InstanceGeometry:
        return measure_instances(read_cloud(frame), labels[frame].box)

    frames = [frame for frame, frame_labels in enumerate(labels) if len(frame_labels)]
    sums, counts = np.zeros((2, len(class_counts.classes), 3))
    for measured, frame in zip(
        map_parallel(measure_frame, frames, "Measuring geometry"), frames, strict=True
    ):
        values = np.column_stack([measured.points, measured.points_per_m2, measured.entropy])
        class_indices = np.searchsorted(class_counts.classes, labels[frame].name)
        np.add.at(sums, class_indices, np.nan_to_num(values))
        np.add.at(counts, class_indices, ~np.isnan(values))
    return ClassGeometry(*np.divide(sums, counts, out=np.full_like(sums, np.nan), where=counts > 0).T)
