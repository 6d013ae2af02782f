"""Stages that lower the scores of implausible boxes. Unlike a removed box, a demoted one can add recall."""

from typing import Annotated

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from engine.geometry.canonical import multiply_scores
from engine.geometry.occupancy import Occupancy
from engine.stages.clouds import CloudQueries
from engine.stages.registry import NamedInput, stage
from guards.boxes import Boxes
from guards.errors import InputError

Factor = Annotated[float, Meta(ge=0, le=1, description="score multiplier for a demoted box")]
MinSize = Annotated[float, Meta(ge=0, le=100, description="lower limit, in metres")]
MaxSize = Annotated[float, Meta(ge=0, le=100, description="upper limit, in metres")]


@stage(changes="score", reorders=True)
def demote_size(
    boxes: Boxes,
    *,
    min_length: MinSize = 0.0,
    max_length: MaxSize = 100.0,
    min_width: MinSize = 0.0,
    max_width: MaxSize = 100.0,
    min_height: MinSize = 0.0,
    max_height: MaxSize = 100.0,
    factor: Factor = 0.1,
) -> Boxes:
    """Multiply the score by `factor` if a box's length, width or height is outside its limits."""
    minimum, maximum = np.array([(min_length, min_width, min_height), (max_length, max_width, max_height)])
    return _demote_outside_limits(boxes, boxes.box[:, 3:6], minimum, maximum, factor)


@stage(changes="score", reorders=True)
def demote_points(
    boxes: Boxes,
    clouds: CloudQueries,
    *,
    min_points: Annotated[int, Meta(ge=0, le=10**7, description="lower limit on the point count")] = 1,
    max_points: Annotated[int, Meta(ge=0, le=10**7, description="upper limit on the point count")] = 10**7,
    factor: Factor = 0.1,
) -> Boxes:
    """Multiply the score by `factor` if the number of points in a box is outside its limits."""
    minimum, maximum = np.array([[min_points], [max_points]], np.float64)
    return _demote_outside_limits(boxes, clouds.count_points(boxes)[:, None], minimum, maximum, factor)


@stage(changes="score", reorders=True)
def background(
    boxes: Boxes,
    clouds: CloudQueries,
    *,
    frames: Annotated[
        Occupancy, NamedInput("a source of 10 or more real frames, or its role; labels are not read")
    ],
    strength: Annotated[float, Meta(ge=0, le=1, description="0 disables the demotion")] = 0.9,
    clearance: Annotated[
        float, Meta(ge=0, le=10, description="height above a box's bottom face, in metres, ignored as ground")
    ] = 0.5,
) -> Boxes:
    """Lower the scores of boxes on static structures, such as poles and bushes.

    A 0.5 m voxel's occupancy is the fraction of `frames` (up to 200, evenly spaced) with a point in it. Each
    score is multiplied by `1 - strength * p`, where p is the mean occupancy of the box's points. Anything
    stationary in `frames` counts as static, including parked cars, so they should span minutes.
    """
    ground_height = np.minimum(clearance, boxes.box[:, 5] / 2)
    above_ground = boxes.box + np.outer(ground_height, (0, 0, 0.5, 0, 0, -1, 0))
    return multiply_scores(
        boxes, 1 - strength * clouds.compute_mean_occupancy(boxes.replace_columns(box=above_ground), frames)
    )


def _demote_outside_limits(
    boxes: Boxes,
    values: NDArray[np.float64],
    minimum: NDArray[np.float64],
    maximum: NDArray[np.float64],
    factor: float,
) -> Boxes:
    if (minimum > maximum).any():
        raise InputError("a min_* value exceeds its max_* value, so every box would be demoted. Swap them.")
    return multiply_scores(
        boxes, np.where(((values < minimum) | (values > maximum)).any(axis=1), factor, 1.0)
    )
