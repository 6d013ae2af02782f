"""Stages that resolve overlapping boxes: fusion of views and models, and non-maximum suppression."""

from typing import Annotated

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from engine.geometry import suppression
from engine.geometry.canonical import argsort_scores, break_score_ties, round_geometry
from engine.geometry.device import Device
from engine.geometry.views import FLIPS, View
from engine.stages.registry import stage
from engine.utils.arrays import Floats
from guards.boxes import Boxes
from guards.errors import InputError

Heading = Annotated[
    bool, Meta(description="false computes IoU with every yaw set to 0, as in the ECCV 2026 entry")
]
Views = Annotated[
    tuple[View, ...], Meta(min_length=1, max_length=100, description="the [views](recipes.md#views) to read")
]
MergeIou = Annotated[float, Meta(ge=0, le=1, description="bird's-eye IoU above which boxes merge")]
_MIN_ELONGATION = 1.5  # the aspect ratio from which a footprint has a distinct long axis


@stage(reorders=True)
def fuse(
    boxes: Boxes, device: Device, *, views: Views = FLIPS, iou: MergeIou = 0.55, heading: Heading = True
) -> Boxes:
    """Merge the boxes of several views, as the ECCV 2026 entry did.

    Prefer `blend`, because here opposite headings cancel. Boxes are clustered greedily by descending score.
    Geometry and heading vectors are averaged, weighted by score. The new score is the cluster's mean score
    times the fraction of views in it. Earlier stages apply to each view separately.
    """
    clusters = _Clusters(boxes, get_iou_geometry(boxes, heading), boxes.score, iou, device)
    has_view = np.zeros((len(clusters.leaders), len(views)), bool)
    has_view[clusters.cluster_ids, boxes.view] = True
    score = clusters.sum_values(boxes.score) / clusters.sum_values(None) * has_view.mean(axis=1)
    return clusters.merge_boxes(boxes.box, clusters.average_angles(boxes.box[:, 6]), score)


@stage(reorders=True)
def blend(
    boxes: Boxes,
    device: Device,
    *,
    models: Annotated[
        tuple[str, ...], Meta(max_length=100, description="additional detection sources, or their roles")
    ] = (),
    weights: Annotated[
        tuple[Annotated[float, Meta(gt=0, le=1000)], ...],
        Meta(description="one for the class's source, then one per entry of `models`; equal if empty"),
    ] = (),
    views: Views = ("id",),
    iou: MergeIou = 0.55,
) -> Boxes:
    """Apply weighted box fusion to the `views` of the class's source and of `models`.

    Boxes are clustered greedily by descending score times weight, and geometry is averaged with the same
    weights. A box described at 90 degrees to its cluster's top box has its length and width swapped first.
    Headings are averaged modulo 180 degrees, and the weighted majority sets the direction. The new score is
    the weighted mean, over all models and views, of each one's highest score in the cluster (0 if absent).
    Earlier stages apply to each model and view separately.
    """
    if weights and len(weights) != 1 + len(models):
        raise InputError(
            f"there are {len(weights)} weights for {1 + len(models)} sources. Give one for the class's "
            "source, then one per entry of `models`."
        )
    view_weights = np.repeat(weights or np.ones(1 + len(models)), len(views))
    view_weights = view_weights / view_weights.sum()
    clusters = _Clusters(boxes, boxes.box, boxes.score * view_weights[boxes.view], iou, device)

    cluster_view_keys, key_indices = np.unique(
        clusters.cluster_ids * len(view_weights) + boxes.view, return_inverse=True
    )
    max_scores = np.full(len(cluster_view_keys), -np.inf)
    np.maximum.at(max_scores, key_indices, boxes.score)
    score = np.bincount(
        cluster_view_keys // len(view_weights),
        max_scores * view_weights[cluster_view_keys % len(view_weights)],
        len(clusters.leaders),
    )

    aligned = _align_sides(boxes.box, boxes.box[clusters.leaders[clusters.cluster_ids]])
    yaw = aligned[:, 6]
    axis = clusters.average_angles(2 * yaw) / 2
    # Rounded, so that an exact tie does not depend on a cosine's last bit.
    is_reversed = clusters.average_values(np.cos(yaw - axis[clusters.cluster_ids])).round(9) < 0
    return clusters.merge_boxes(
        aligned, np.where(is_reversed, axis - np.copysign(np.pi, axis), axis), score.astype(np.float64)
    )


@stage(changes="score", compounds=False)
def nms(
    boxes: Boxes,
    device: Device,
    *,
    iou: Annotated[
        float, Meta(ge=0, le=1, description="bird's-eye IoU above which a box is suppressed")
    ] = 0.1,
) -> Boxes:
    """Remove each box that overlaps a higher-scoring box of this class. Ties keep the earlier box."""
    group = np.unique(boxes.frame << 16 | boxes.view, return_inverse=True)[1]
    return boxes.select_rows(np.sort(suppression.apply_nms(boxes.box, boxes.score, group, iou, device)))


def get_iou_geometry(boxes: Boxes, heading: bool) -> NDArray[np.float64]:
    """Return the (N, 7) geometry to compute IoU on, with every yaw set to 0 unless `heading`."""
    return boxes.box if heading else np.column_stack([boxes.box[:, :6], np.zeros(len(boxes))])


def _align_sides(box: Floats, reference: Floats) -> Floats:
    """Return equivalent (N, 7) boxes whose length axes correspond to those of the `reference` rows.

    Two elongated boxes are matched by their long sides, and any other pair by the smaller rotation.
    """
    yaw_difference = box[:, 6] - reference[:, 6]
    length, width = np.stack([box[:, 3:5].T, reference[:, 3:5].T], axis=1)
    are_elongated = (np.maximum(length, width) >= _MIN_ELONGATION * np.minimum(length, width)).all(axis=0)
    is_lengthwise = length > width
    # Rounded, so that a difference of 45 degrees does not depend on a cosine's last bit.
    swap = np.where(
        are_elongated, is_lengthwise[0] != is_lengthwise[1], np.cos(2 * yaw_difference).round(9) < 0
    )
    swapped = box[:, [0, 1, 2, 4, 3, 5, 6]]
    swapped[:, 6] -= np.where(np.sin(yaw_difference).round(9) < 0, -np.pi / 2, np.pi / 2)
    return np.where(swap[:, None], swapped, box)


class _Clusters:
    """Greedy IoU clusters of boxes, with per-cluster reductions weighted by `priority`."""

    def __init__(self, boxes: Boxes, geometry: Floats, priority: Floats, iou: float, device: Device) -> None:
        leader = suppression.find_cluster_leaders(geometry, priority, boxes.frame, iou, device)
        self.leaders, self.cluster_ids = np.unique(leader, return_inverse=True)
        self._boxes = boxes
        self._weight = np.where(self.sum_values(priority)[self.cluster_ids] > 0, np.maximum(priority, 0), 1.0)

    def sum_values(self, values: Floats | None) -> Floats:
        return np.bincount(self.cluster_ids, values, len(self.leaders)).astype(np.float64)

    def average_values(self, values: Floats) -> Floats:
        return self.sum_values(self._weight * values) / self.sum_values(self._weight)

    def average_angles(self, angle: Floats) -> Floats:
        return np.arctan2(
            self.sum_values(self._weight * np.sin(angle)), self.sum_values(self._weight * np.cos(angle))
        )

    def merge_boxes(self, member_boxes: Floats, yaw: Floats, score: Floats) -> Boxes:
        """Return one box per cluster, by descending `score`, averaged from the (N, 7) `member_boxes`."""
        box = round_geometry(np.column_stack([*map(self.average_values, member_boxes[:, :6].T), yaw]))
        fused = self._boxes.select_rows(self.leaders).replace_columns(
            box=box, score=score, view=np.zeros(len(yaw), np.int16)
        )
        ranked = Boxes.concatenate_by_frame([fused.select_rows(argsort_scores(score))])
        return ranked.replace_columns(score=break_score_ties(ranked.score))
