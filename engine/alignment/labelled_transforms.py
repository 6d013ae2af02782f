"""Transforms of labelled frames, in which each object moves rigidly and keeps all its points."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from engine.alignment.point_hashing import deduplicate_points
from engine.alignment.point_transforms import CoordinateTransform
from engine.alignment.voxels import Indices
from engine.geometry.points import SortedCloud
from engine.structures.frames import Transform
from engine.structures.labels import Labels
from engine.utils.arrays import Floats
from guards.clouds import Cloud, find_null_rows

_BOX_MARGIN_M = 0.1  # range noise puts some of an object's points just outside its box


def transform_labelled_frame(
    transforms: Iterable[Transform], points: Cloud, labels: Labels
) -> tuple[Cloud, Labels]:
    """Return the transformed (M, 3) cloud and labels for the (N, 3+) `points`."""
    points, boxes = points[:, :3], labels.box
    box_indices, rows = _assign_points_to_boxes(points, boxes)
    offsets, headings = points[rows] - boxes[box_indices, :3], boxes[:, 6]

    def compute_object_points(box_indices: Indices, offsets: Floats, yaw_deltas: Floats) -> Cloud:
        cos, sin, (x, y, z) = np.cos(yaw_deltas)[box_indices], np.sin(yaw_deltas)[box_indices], offsets.T
        rotated = np.column_stack([cos * x - sin * y, sin * x + cos * y, z])
        return np.asarray(rotated + boxes[box_indices, :3], np.float32)

    for transform in transforms:
        if isinstance(transform, CoordinateTransform):
            # Scaling an object with the background would move points outside its box.
            current_box_indices, current_rows = _assign_points_to_boxes(points, boxes)
            previous_boxes = boxes
            current_offsets = points[current_rows] - previous_boxes[current_box_indices, :3]
            boxes = _transform_boxes(transform, previous_boxes)
            points = transform(points)
            points[current_rows] = compute_object_points(
                current_box_indices, current_offsets, boxes[:, 6] - previous_boxes[:, 6]
            )
        else:
            points = transform(points)
    background = np.delete(points, _assign_points_to_boxes(points, boxes)[1], axis=0)
    objects = compute_object_points(box_indices, offsets, boxes[:, 6] - headings)
    return deduplicate_points(np.concatenate([objects, background])), replace(labels, box=boxes)


def _assign_points_to_boxes(points: Cloud, boxes: Floats) -> tuple[Indices, Indices]:
    """Return the box index and point index of every object point, each point once.

    A box that contains the point takes precedence over one whose margin does.
    """
    cloud = SortedCloud(points)
    box_indices, rows = map(
        np.concatenate,
        zip(cloud.find_point_indices(boxes), cloud.find_point_indices(boxes, _BOX_MARGIN_M), strict=True),
    )
    rows, first_indices = np.unique(rows, return_index=True)
    is_return = ~np.isin(rows, find_null_rows(points))
    return box_indices[first_indices][is_return], rows[is_return]


def _transform_boxes(transform: CoordinateTransform, boxes: Floats) -> Floats:
    """Move (N, 7) boxes with the centres of their bottom faces, preserving their sizes."""
    x, y, z, length, _, height, yaw = boxes.T
    bottom_z, front_dx, front_dy = z - height / 2, np.cos(yaw) * length / 2, np.sin(yaw) * length / 2
    back, middle, front = (
        transform.map_coordinates(x + side * front_dx, y + side * front_dy, bottom_z) for side in (-1, 0, 1)
    )
    heading = np.arctan2(front[1] - back[1], front[0] - back[0])
    return np.column_stack([*middle[:2], middle[2] + height / 2, boxes[:, 3:6], heading])
