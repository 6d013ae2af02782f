"""Stages that filter or change scores."""

from typing import Annotated

import numpy as np
from msgspec import Meta

from engine.geometry.canonical import (
    MIN_RESCALED_SCORE,
    argsort_scores,
    break_score_ties,
    multiply_scores,
    rescale_scores,
)
from engine.stages.clouds import CloudQueries
from engine.stages.registry import stage
from guards.boxes import Boxes
from guards.errors import InputError


@stage(changes="score", compounds=False)
def threshold(
    boxes: Boxes, *, min_score: Annotated[float, Meta(ge=0, le=1, description="minimum score to keep")]
) -> Boxes:
    """Keep the boxes whose score is at least `min_score`."""
    return boxes.select_rows(boxes.score >= min_score)


@stage(changes="score", reorders=True)
def rerank(
    boxes: Boxes,
    clouds: CloudQueries,
    *,
    beta: Annotated[float, Meta(ge=0, le=10, description="weight of the point count; 0 changes nothing")],
    pivot: Annotated[
        int, Meta(ge=1, le=10**6, description="the point count at which a score is unchanged")
    ] = 40,
) -> Boxes:
    """Raise the scores of boxes with many points, and lower those of boxes with few.

    With n points in a box, its score is multiplied by `max(1 - beta + beta * log1p(n) / log1p(pivot), 1e-6)`.
    """
    return multiply_scores(
        boxes, 1 - beta + beta * np.log1p(clouds.count_points(boxes)) / np.log1p(float(pivot))
    )


@stage(changes="nothing", compounds=False)
def rescale(
    boxes: Boxes,
    *,
    low: Annotated[float, Meta(ge=0, le=1, description="new minimum score")] = MIN_RESCALED_SCORE,
    high: Annotated[float, Meta(ge=0, le=1, description="new maximum score")] = 1.0,
) -> Boxes:
    """Map this class's scores linearly onto the range from `low` to `high`, preserving their order."""
    if low >= high:
        raise InputError(f"`low` is {low} and `high` is {high}. Make `low` the smaller.")
    return boxes.replace_columns(
        score=break_score_ties(rescale_scores(boxes.score, low, high), argsort_scores(boxes.score))
    )
