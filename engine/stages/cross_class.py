"""Stages that copy boxes from another class. Each copy is marked as derived, for disclosure."""

from typing import Annotated

import numpy as np
from msgspec import Meta

from engine.geometry.canonical import argsort_scores, break_score_ties
from engine.geometry.device import Device
from engine.geometry.iou import find_overlaps
from engine.stages.fusion import Heading, get_iou_geometry
from engine.stages.registry import NamedInput, stage
from guards.boxes import Boxes

Donor = Annotated[Boxes, NamedInput("the class to copy from; `SOURCE/Class` reads it from another source")]
DonorScore = Annotated[float, Meta(ge=0, le=1, description="minimum score of a copied box")]


@stage(reorders=True)
def keep_both(
    boxes: Boxes,
    device: Device,
    *,
    donor: Donor,
    min_score: DonorScore = 0.1,
    iou: Annotated[
        float, Meta(ge=0, le=1, description="bird's-eye IoU above which a box is not copied")
    ] = 0.3,
    heading: Heading = True,
) -> Boxes:
    """Copy each donor box that overlaps no box of this class, with its score. The donor is unchanged."""
    candidates = donor.select_rows(donor.score >= min_score)
    box_arrays = get_iou_geometry(candidates, heading), get_iou_geometry(boxes, heading)
    overlapping = find_overlaps(
        *box_arrays, candidates.frame, boxes.frame, iou_threshold=iou, device=device
    ).first
    return Boxes.concatenate_by_frame(
        [boxes, candidates.select_rows(np.setdiff1d(np.arange(len(candidates)), overlapping))]
    )


@stage()
def append(boxes: Boxes, *, donor: Donor, min_score: DonorScore = 0.0) -> Boxes:
    """Copy the donor's boxes, in their order, with scores strictly below every score of this class.

    This cannot lower AP. No later stage may change the ranking.
    """
    candidates = donor.select_rows(donor.score >= min_score)
    max_appended_score = boxes.score.min() / 2 if len(boxes) else 1.0
    target_score = np.concatenate(
        [boxes.score, candidates.score / candidates.score.max(initial=1.0) * max_appended_score]
    )
    score = break_score_ties(
        target_score,
        np.concatenate([argsort_scores(boxes.score), len(boxes) + argsort_scores(candidates.score)]),
    )
    return Boxes.concatenate_by_frame(
        [
            boxes.replace_columns(score=score[: len(boxes)]),
            candidates.replace_columns(score=score[len(boxes) :], appended=np.ones(len(candidates), bool)),
        ]
    )
