"""The report's bird's-eye-view images. Captions and legends are HTML, to stay legible at any width."""

from typing import NamedTuple

import numpy as np
from matplotlib.colors import to_hex

from engine.experiments.analysis.evaluation_split import open_evaluation_split
from engine.visualization.colours import get_class_colours
from engine.visualization.frame_lookup import load_submitted_frame
from engine.visualization.plot import render_map_png
from engine.visualization.scene import BoxLayer, FrameScene, SquareRegion
from engine.workspace.components import load_boxes
from engine.workspace.workspace import Workspace
from guards.boxes import Boxes
from guards.clouds import Cloud
from guards.errors import GuardError, InputError, format_count
from guards.track import Track
from ledger.submissions import Submission

_IMAGE_SIZE_PX = 720
_MAX_BOXES = 60  # a frame can have thousands of boxes, which would cover the image


class ReportImage(NamedTuple):
    title: str
    caption: str
    png: bytes | None = None  # None if the image is unavailable; the caption gives the cause
    colours: tuple[tuple[str, str], ...] = ()  # (class name, hex colour) of the visible classes


def render_predictions_image(workspace: Workspace, submission: Submission) -> ReportImage:
    """Render the boxes of the test frame with the highest score sum.

    The gate allows a test cloud for inference only, so the cloud is not read, as in `engine view`.
    """
    track = workspace.track
    boxes_by_class = {name: load_boxes(workspace, submission.parts[name].object) for name in track.classes}
    all_boxes = Boxes.concatenate_by_frame(list(boxes_by_class.values()))
    frame_index = int(np.bincount(all_boxes.frame, all_boxes.score, minlength=1).argmax())
    boxes, description = _select_top_boxes(
        BoxLayer.from_classes(submission.name, boxes_by_class, frame_index), track
    )
    caption = f"{description}. A test cloud is for inference only, so only the boxes are drawn."
    return _render_image(track, f"Test frame {track.test_ids[frame_index]}", caption, None, None, boxes)


def render_synthetic_image(workspace: Workspace, submission: Submission) -> ReportImage:
    title = "Synthetic frame 0001"
    try:
        cloud = load_submitted_frame(workspace, submission, 1)
    except GuardError as error:
        return ReportImage(title, f"The gate refuses this frame. {error}")
    caption = (
        f"As submitted: {format_count(len(cloud), 'point')}, coloured by height from blue (low) to beige "
        "(high)."
    )
    return _render_image(workspace.track, title, caption, cloud, None, None)


def render_split_image(workspace: Workspace, submission: Submission, split: str, device: str) -> ReportImage:
    """Render the submission's predictions on the frame of `split` that has the most labels."""
    track, boxes_by_class, skipped_classes = workspace.track, {}, []
    with open_evaluation_split(workspace, split, device) as eval_split:
        label_frames = np.concatenate([boxes.frame for boxes in eval_split.truth.values()])
        frame_index = int(np.bincount(label_frames, minlength=1).argmax())
        for name in track.classes:
            try:
                boxes_by_class[name] = eval_split.run_pipeline(
                    name, eval_split.get_submission_pipeline(submission, name)
                )
            except InputError:  # the diagnosis requires only labelled classes, and reports the cause
                skipped_classes.append(name)
        cloud = eval_split.frames.load_cloud(frame_index, "validation")
    truth = BoxLayer.from_classes(split, eval_split.truth, frame_index)
    boxes, description = _select_top_boxes(
        BoxLayer.from_classes(submission.name, boxes_by_class, frame_index), track
    )
    caption = f"{description}, outlined, on {format_count(len(truth.box), 'label')}, filled."
    caption += f" {', '.join(skipped_classes)} could not be run on this split." if skipped_classes else ""
    return _render_image(
        track, f"Frame {eval_split.frame_ids[frame_index]} of '{split}'", caption, cloud, truth, boxes
    )


def _select_top_boxes(layer: BoxLayer, track: Track) -> tuple[BoxLayer, str]:
    """Return up to `_MAX_BOXES` finite, in-range boxes by score, and a description for the caption."""
    layer = layer.select_rows(np.isfinite(layer.box).all(axis=1) & np.isfinite(layer.score))
    layer = layer.select_rows(SquareRegion.from_point_range(track.point_range).mask_overlapping_boxes(layer))
    if len(layer.box) <= _MAX_BOXES:
        return layer, format_count(len(layer.box), "box", "boxes")
    top_boxes = layer.select_rows(np.argsort(-layer.score, kind="stable")[:_MAX_BOXES])
    return top_boxes, f"The {_MAX_BOXES} highest-scoring of {len(layer.box):,} boxes"


def _render_image(
    track: Track,
    title: str,
    caption: str,
    cloud: Cloud | None,
    truth: BoxLayer | None,
    boxes: BoxLayer | None,
) -> ReportImage:
    region = SquareRegion.from_point_range(track.point_range)
    if cloud is not None:  # an imported zip can contain NaN
        cloud = cloud[region.mask_positions(cloud) & np.isfinite(cloud[:, 2])]
    scene = FrameScene(title, region, cloud, truth, boxes)
    names = [name for name in track.classes if any(layer and name in layer.name for layer in (truth, boxes))]
    colours = map(to_hex, get_class_colours(np.array(names, np.str_)))
    return ReportImage(
        title, caption, render_map_png(scene, _IMAGE_SIZE_PX), tuple(zip(names, colours, strict=True))
    )
