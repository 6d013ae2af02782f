"""Lookup of the frame that `engine view` displays. Real clouds are read through the gate."""

import os
from dataclasses import dataclass
from pathlib import Path

from engine.visualization.layers import find_frame
from engine.visualization.scene import BoxLayer
from engine.workspace.access_control import open_frame_reader
from engine.workspace.lineage_check import open_lineage_check
from engine.workspace.name_resolution import SourceResolver
from engine.workspace.workspace import Workspace
from guards.clouds import Cloud
from guards.errors import InputError, suggest_closest_match
from guards.frame_ids import FrameIds, parse_frame_id
from guards.track import FRAMES
from ledger.sources import Source
from ledger.submissions import Submission


@dataclass(frozen=True, eq=False)
class ViewTarget:
    origin: str  # the name of its file, source or submission
    frame: str
    is_real: bool
    cloud: Cloud | None = None  # None for a test frame, whose cloud is never read
    truth: BoxLayer | None = None
    predictions: str | None = None  # name of the source or submission that has its predictions
    simulated: bool = False


def resolve_view_target(
    workspace: Workspace | None, target: str, frame: str | None, *, synthetic: bool, columns: int | None
) -> ViewTarget:
    # Unlike `Path.is_file`, this returns False for a name that exceeds the file name length limit.
    is_file = os.path.isfile(target)  # noqa: PTH113
    resolver = SourceResolver.from_workspace(workspace) if workspace else None
    if workspace is None or resolver is None or (origin := resolver.find_origin(target)) is None:
        if not is_file:
            hint = "Sources need a workspace."
            if resolver:
                hint = suggest_closest_match(target, [*resolver.sources, *resolver.prediction_names])
            raise InputError(f"'{target}' is neither a cloud file nor a source or submission. {hint}")
        return _load_file_target(workspace, Path(target), frame, synthetic, columns)
    if synthetic or columns:
        raise InputError(f"--synthetic and --columns describe a file, and '{target}' is stored. Omit them.")
    if isinstance(origin, Submission):
        return _load_submission_target(workspace, target, frame)
    if origin.kind in ("real", "synthetic"):
        return _load_dataset_target(workspace, origin, frame)
    if origin.kind not in ("detections", "test"):
        raise InputError(f"'{target}' is a {origin.kind}, which has no frames. Give frames or detections.")
    test_ids = workspace.track.test_ids
    test_id = find_frame(frame or test_ids[0], test_ids, f"'{target}'")
    return ViewTarget(target, test_id, True, predictions=target if origin.kind == "detections" else None)


def _find_test_id(workspace: Workspace | None, text: str) -> str | None:
    return FrameIds(workspace.track).find_test_id(text) if workspace else None


def _load_file_target(
    workspace: Workspace | None, path: Path, frame: str | None, synthetic: bool, columns: int | None
) -> ViewTarget:
    """Load a cloud file. `frame` is its key in box files; the gate checks the file name instead."""
    if not synthetic and (test_id := _find_test_id(workspace, path.name)):
        return ViewTarget(path.name, test_id, True)
    with open_frame_reader(workspace, columns) as reader:
        cloud = reader.read_synthetic(path) if synthetic else reader.read_real(path, "inspection")
    return ViewTarget(path.name, frame or path.stem, not synthetic, cloud)


def _load_dataset_target(workspace: Workspace, source: Source, frame: str | None) -> ViewTarget:
    from engine.datasets.dataset import open_dataset  # loads PyArrow, which a cloud file does not need

    if frame and source.kind == "real" and (test_id := _find_test_id(workspace, frame)):
        return ViewTarget(source.name, test_id, True)
    with open_dataset(workspace, source.name, "inspection") as dataset:
        frame_id = find_frame(frame or dataset.frames[0], dataset.frames, f"'{source.name}'")
        cloud, labels = dataset.load_cloud(frame_id), dataset.load_labels(frame_id)
    truth = None if labels is None else BoxLayer.from_labels(source.name, labels)
    simulated = bool(source.details.simulated)
    return ViewTarget(source.name, frame_id, dataset.is_real, cloud, truth, simulated=simulated)


def _load_submission_target(workspace: Workspace, name: str, frame: str | None) -> ViewTarget:
    """Select a submission's predictions if `frame` is a test id, else its synthetic frame of that number."""
    track = workspace.track
    if test_id := _find_test_id(workspace, frame or track.test_ids[0]):
        return ViewTarget(name, test_id, True, predictions=name)
    submission, parsed_id = workspace.load_history().get_submission(name), parse_frame_id(frame or "")
    if FRAMES not in submission.parts or parsed_id is None or not 1 <= parsed_id.number <= track.frame_count:
        raise InputError(
            f"'{name}' has no frame '{frame}'. Give a test id such as {track.test_ids[0]} for its "
            f"predictions, or 1 to {track.frame_count} for a synthetic frame."
        )
    return ViewTarget(
        name, f"{parsed_id.number:04d}", False, load_submitted_frame(workspace, submission, parsed_id.number)
    )


def load_submitted_frame(workspace: Workspace, submission: Submission, number: int) -> Cloud:
    """Load a submission's synthetic frame by 1-based `number`. Raise if its frames are refused."""
    from engine.workspace.components import load_frames

    with open_lineage_check(workspace) as check:
        check.require_part(submission, FRAMES)
    return load_frames(workspace, submission.parts[FRAMES])[number - 1]
