"""Loading of one frame's boxes from a file, a detections source or a submission."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from engine.datasets.label_text import parse_labels
from engine.visualization.scene import BoxLayer
from engine.workspace.lineage_check import open_lineage_check
from engine.workspace.name_resolution import SourceResolver
from engine.workspace.workspace import Workspace
from guards.errors import InputError, format_truncated_list
from guards.frame_ids import parse_frame_id
from guards.limits import MAX_FILE_BYTES, MAX_TEXT_BYTES, read_limited_bytes
from guards.predictions import parse_predictions
from ledger.sources import get_source_files

_NO_CLASS = "no class"


def find_frame(requested: str, frames: Sequence[str], origin: str) -> str:
    """Return the frame that matches `requested`, ignoring directory, suffix and leading zeros."""
    if requested in frames:
        return requested
    matches = [
        frame
        for frame in frames
        if (parse_frame_id(frame) or frame) == (parse_frame_id(requested) or Path(requested).stem)
    ]
    if len(matches) > 1:
        raise InputError(
            f"'{requested}' could be {format_truncated_list(matches)} in {origin}. Write it exactly as one "
            "of them."
        )
    if not matches:
        raise InputError(
            f"{origin} has no frame '{requested}'. It has {format_truncated_list(frames) or 'none'}."
        )
    return matches[0]


def read_truth(path: Path, frame: str) -> BoxLayer:
    """Read ground truth from a single-frame .txt file, or from a file in the predictions.json format."""
    if path.suffix.lower() == ".txt":
        return BoxLayer.from_labels(
            path.name, parse_labels(read_limited_bytes(path, MAX_TEXT_BYTES), str(path))
        )
    return read_boxes(path, frame, scored=False)


def read_boxes(path: Path, frame: str, *, scored: bool) -> BoxLayer:
    parsed = parse_predictions(read_limited_bytes(path, MAX_FILE_BYTES), str(path), has_scores=scored)
    parsed.require_usable("drawn")
    rows = parsed.boxes.frame == parsed.keys.index(find_frame(frame, parsed.keys, str(path)))
    names = np.array([name or _NO_CLASS for name in parsed.names], np.str_)[parsed.name_index[rows]]
    return BoxLayer(path.name, parsed.boxes.box[rows], names, parsed.boxes.score[rows])


def list_prediction_names(workspace: Workspace) -> set[str]:
    """Return the names of the detections sources and the submissions."""
    return SourceResolver.from_workspace(workspace).prediction_names


def load_stored_predictions(workspace: Workspace, name: str, test_id: str) -> BoxLayer:
    from engine.workspace.components import load_boxes  # loads PyArrow, which a file does not need

    classes = {
        part: load_boxes(workspace, object_name)
        for part, object_name in _get_class_objects(workspace, name).items()
    }
    return BoxLayer.from_classes(name, classes, workspace.track.test_ids.index(test_id))


def _get_class_objects(workspace: Workspace, name: str) -> dict[str, str]:
    """Return the object name of each class's boxes in the source or submission `name`."""
    from engine.datasets.imports.detections import PLAIN_VIEW

    classes = workspace.track.classes
    with workspace.database.read() as ledger:
        resolver = SourceResolver.from_ledger(workspace, ledger)
        source = resolver.sources.get(name)
        files = {file.key: file.object for file in get_source_files(ledger, source)} if source else {}
    with open_lineage_check(workspace) as check:
        if source:
            check.require_source(source)
            return {class_name: files[f"{PLAIN_VIEW}/{class_name}"] for class_name in classes}
        submission = resolver.history.get_submission(name)
        if not submission.parts.keys() >= set(classes):
            raise InputError(
                f"The predictions of '{name}' could not be read. Run `engine validate` for the cause."
            )
        for class_name in classes:
            check.require_part(submission, class_name)
    return {class_name: submission.parts[class_name].object for class_name in classes}
