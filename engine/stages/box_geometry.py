"""Stages that move and resize boxes."""

from typing import Annotated, Literal

from msgspec import Meta

from engine.geometry.canonical import replace_geometry
from engine.stages.clouds import CloudQueries
from engine.stages.registry import stage
from guards.boxes import Boxes


@stage(changes="geometry")
def recentre(
    boxes: Boxes,
    clouds: CloudQueries,
    *,
    pad: Annotated[
        float, Meta(ge=0, le=10, description="padding per side when collecting points, in metres")
    ] = 0.02,
    min_points: Annotated[int, Meta(ge=1, le=10**6, description="a box with fewer points is not moved")] = 3,
) -> Boxes:
    """Move each box's x and y to the centroid of the points inside it.

    Use it for pedestrians. A vehicle is scanned from one side, so its centroid is offset from its centre.
    """
    box = boxes.box.copy()
    point_counts, centroids = clouds.compute_centroids(boxes, pad)
    box[point_counts >= min_points, :2] = centroids[point_counts >= min_points, :2]
    return replace_geometry(boxes, box)


@stage(changes="geometry")
def resize(
    boxes: Boxes,
    *,
    length: Annotated[float, Meta(ge=0.01, le=100, description="scale factor of the length")] = 1.0,
    width: Annotated[float, Meta(ge=0.01, le=100, description="scale factor of the width")] = 1.0,
    height: Annotated[float, Meta(ge=0.01, le=100, description="scale factor of the height")] = 1.0,
    dz: Annotated[float, Meta(ge=-100, le=100, description="offset added to z, in metres")] = 0.0,
    about: Annotated[
        Literal["centre", "bottom"], Meta(description="the fixed point when the height is scaled")
    ] = "centre",
) -> Boxes:
    """Scale each box about its centre or its bottom face, and shift it along z."""
    box = boxes.box.copy()
    box[:, 3:6] *= (length, width, height)
    box[:, 2] += dz
    if about == "bottom":
        box[:, 2] += (box[:, 5] - boxes.box[:, 5]) / 2
    return replace_geometry(boxes, box)
