"""Repair of a twin's frames: rescaling of actors, insertion of riders, and removal of empty labels."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from engine.datasets.classes import RoadUserKind
from engine.geometry.points import SortedCloud
from engine.geometry.spacing import find_collisions
from engine.simulation.raycasting.bodies import NO_HIT
from engine.simulation.raycasting.mesh_cache import sample_body
from engine.simulation.site.class_priors import DEFAULT_PRIORS, sample_sizes
from engine.simulation.twin.ground import GROUND_TOLERANCE_M, GroundModel
from engine.simulation.twin.overlay import Overlay
from engine.structures.labels import Labels
from engine.utils.arrays import Floats, Indices, Lengths
from guards.clouds import Cloud, split_nulls

TWO_WHEELERS: tuple[RoadUserKind, ...] = ("bicycle", "motorcycle")
_BOX_PADDING_M = 0.05  # range noise moves an actor's points up to this far outside its box
_MAX_BIKE_HEIGHT_M, _MIN_RIDER_HEIGHT_M = 1.45, 1.5
# A two-wheeler without a rider fills less than this fraction of the height of a box with one.
_MIN_EVIDENCE_POINTS, _BIKE_HEIGHT_FRACTION = 100, 2 / 3
_SCALE_STEPS = 10


class RepairRule(NamedTuple):
    """The output class name and scale factors for one of the twin's classes."""

    name: str
    kind: RoadUserKind | None
    scale: tuple[float, float, float]  # of length, width and height

    @property
    def is_two_wheeler(self) -> bool:
        return self.kind in TWO_WHEELERS


class FrameRepairer:
    """A frame repairer.

    Labels of classes without a rule are dropped; riders are added only with an `overlay`.
    """

    def __init__(
        self, rules: Mapping[str, RepairRule], point_range: Sequence[float], overlay: Overlay | None
    ) -> None:
        self._rules, self._point_range, self._overlay = rules, point_range, overlay

    def repair_frame(
        self, points: Cloud, labels: Labels, rng: Generator
    ) -> tuple[Cloud, Labels, dict[str, int]]:
        """Return the repaired cloud and labels, and the number of labels that each step affected."""
        labels = labels.select_rows(np.isin(labels.name, list(self._rules)))
        rules = [self._rules[name] for name in labels.name.tolist()]
        nulls, valid_points = split_nulls(points)
        ground, cloud = GroundModel(valid_points, self._point_range), SortedCloud(valid_points)
        box_indices = _assign_points_to_boxes(cloud, valid_points, ground, labels.box, _BOX_PADDING_M)

        scales = np.array([rule.scale for rule in rules]).reshape(-1, 3)
        boxes, is_limited = _scale_boxes(labels.box, scales, _count_box_points(box_indices, len(labels)) > 0)
        # Remove background points inside the enlarged boxes.
        kept = (box_indices != NO_HIT) | (
            _assign_points_to_boxes(cloud, valid_points, ground, boxes, 0) == NO_HIT
        )
        valid_points, point_heights, box_indices = (
            valid_points.compress(kept, axis=0),
            ground.point_heights[kept],
            box_indices[kept],
        )
        _rescale_points(valid_points, point_heights, box_indices, labels.box, boxes)

        rider_hits = np.zeros(len(labels), np.int64)
        if self._overlay:
            two_wheelers = _find_riderless_two_wheelers(rules, labels.box, boxes, valid_points, box_indices)
            rider_boxes = [
                (kind, _add_rider_box(boxes, row, kind, rng)) for row, kind in two_wheelers.items()
            ]
            riders = [sample_body(kind, rider_box, rng, rider_only=True) for kind, rider_box in rider_boxes]
            valid_points, kept, rider_hits[list(two_wheelers)] = self._overlay.add_bodies(
                valid_points, point_heights, riders, [None] * len(riders), rng
            )
            box_indices = box_indices[kept]

        has_points = _count_box_points(box_indices, len(labels)) + rider_hits > 0
        counts = {
            "labels_kept": int(has_points.sum()),
            "labels_without_points": int((~has_points).sum()),
            "riders_seated": int(np.count_nonzero(rider_hits)),
            "actors_short_of_room": int(is_limited.sum()),
        }
        repaired = Labels.from_arrays(boxes, [rule.name for rule in rules], labels.actor).select_rows(
            has_points
        )
        return np.concatenate([nulls, valid_points]), repaired, counts


def _count_box_points(box_indices: Indices, box_count: int) -> Indices:
    return np.bincount(box_indices[box_indices != NO_HIT], minlength=box_count)


def _find_riderless_two_wheelers(
    rules: Sequence[RepairRule], old_boxes: Floats, boxes: Floats, points: Cloud, box_indices: Indices
) -> dict[int, RoadUserKind]:
    """Return the two-wheelers without a point at rider height, by row.

    If the box is tall enough for a rider, this requires `_MIN_EVIDENCE_POINTS` points.
    """
    top, is_assigned = np.full(len(boxes), -np.inf), box_indices != NO_HIT
    np.maximum.at(top, box_indices[is_assigned], points[is_assigned, 2].astype(float))
    height = top - (boxes[:, 2] - boxes[:, 5] / 2)
    is_confirmed_empty = (_count_box_points(box_indices, len(boxes)) >= _MIN_EVIDENCE_POINTS) & (
        height < _BIKE_HEIGHT_FRACTION * boxes[:, 5]
    )
    fits_rider = (old_boxes[:, 5] >= _MAX_BIKE_HEIGHT_M) | (boxes[:, 5] >= _MIN_RIDER_HEIGHT_M)
    is_low = np.where(fits_rider, is_confirmed_empty, height < _MAX_BIKE_HEIGHT_M)
    return {
        row: rule.kind for row, rule in enumerate(rules) if rule.kind and rule.is_two_wheeler and is_low[row]
    }


def _assign_points_to_boxes(
    cloud: SortedCloud, points: Cloud, ground: GroundModel, boxes: Floats, pad_m: float
) -> Indices:
    """Return each point's box index, or NO_HIT. Ground points under an actor are excluded."""
    box, point = cloud.find_point_indices(boxes, pad_m)
    is_above_ground = (
        points[point, 2] > boxes[box, 2] - boxes[box, 5] / 2 + GROUND_TOLERANCE_M
    ) & ~ground.is_ground(point)
    box_indices = np.full(len(points), NO_HIT)
    box_indices[point[is_above_ground]] = box[is_above_ground]
    return box_indices


def _scale_boxes(
    boxes: Floats, scale: Floats, has_points: NDArray[np.bool_]
) -> tuple[Floats, NDArray[np.bool_]]:
    """Scale boxes about their bottom centres. Also return a mask of those limited to avoid new overlaps."""

    def find_overlaps(candidates: Floats) -> set[tuple[int, int]]:
        first, second = find_collisions(candidates, candidates)
        is_valid_pair = (first != second) & has_points[first] & has_points[second]
        return set(zip(first[is_valid_pair].tolist(), second[is_valid_pair].tolist(), strict=True))

    initial_overlaps, steps = find_overlaps(boxes), np.full(len(boxes), _SCALE_STEPS)
    while True:
        scaled = boxes.copy()
        scaled[:, 3:6] *= scale
        is_limited = steps < _SCALE_STEPS
        scaled[is_limited, 3:5] = boxes[is_limited, 3:5] * (
            1 + (scale[is_limited, :2] - 1) * steps[is_limited, None] / _SCALE_STEPS
        )
        scaled[:, 2] += (scaled[:, 5] - boxes[:, 5]) / 2
        overlapping = [
            row for row in {row for row, _ in find_overlaps(scaled) - initial_overlaps} if steps[row] > 0
        ]
        if not overlapping:
            return scaled, is_limited
        steps[overlapping] -= 1


def _rescale_points(
    points: Cloud, point_heights: Lengths, box_indices: Indices, old_boxes: Floats, new_boxes: Floats
) -> None:
    """Map each actor's points from its old box to its new box, in place."""
    rows = np.flatnonzero(box_indices != NO_HIT)
    old_boxes, new_boxes = old_boxes[box_indices[rows]], new_boxes[box_indices[rows]]
    cos, sin, scale = np.cos(old_boxes[:, 6]), np.sin(old_boxes[:, 6]), new_boxes[:, 3:6] / old_boxes[:, 3:6]
    x, y, z = (points[rows, :3] - old_boxes[:, :3]).T
    u, v, w = (x * cos + y * sin) * scale[:, 0], (y * cos - x * sin) * scale[:, 1], z * scale[:, 2]
    point_heights[rows] += new_boxes[:, 2] + w - points[rows, 2]
    points[rows, :3] = new_boxes[:, :3] + np.column_stack([u * cos - v * sin, u * sin + v * cos, w])


def _add_rider_box(boxes: Floats, row: int, kind: RoadUserKind, rng: Generator) -> Floats:
    """Enlarge a two-wheeler's box in place to include a rider, and return the rider's box."""
    rider: Floats = boxes[row].copy()
    _, width, height = sample_sizes(DEFAULT_PRIORS[kind].sizes, 1, rng)[0]
    bottom = rider[2] - rider[5] / 2
    rider[[2, 4, 5]] = bottom + height / 2, width, height
    boxes[row, 4:6] = np.maximum(boxes[row, 4:6], (width, height))
    boxes[row, 2] = bottom + boxes[row, 5] / 2
    return rider
