"""`engine detect`: inference with a checkpoint on a directory of point clouds."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from engine.detector.batch_inference import DetectorBackend, InferenceResult, run_inference
from engine.detector.openpcdet.backends import Backend, open_detector
from engine.geometry.device import Device, choose_device
from engine.geometry.views import View, check_views
from engine.io.clouds import require_cloud_files
from engine.stages.fusion import blend
from engine.utils.parallel import with_progress
from engine.workspace.access_control import open_frame_reader
from engine.workspace.lineage_check import open_lineage_check
from engine.workspace.outputs import OutputKind, check_output_file, write_output
from engine.workspace.workspace import Workspace
from guards.box_samples import sample_boxes
from guards.boxes import Boxes
from guards.digests import compute_digest
from guards.predictions import PredictionEntry
from ledger.detect_outputs import DetectOutput, add_detect_output

# Frame indices (N,), boxes (N, 7), scores (N,) and class indices (N,).
_DetectionArrays = tuple[NDArray[Any], ...]


class DetectResult(msgspec.Struct, frozen=True):
    out: str
    frames: int
    boxes: int
    dropped_by_pillar_cap: int
    dropped_by_point_cap: int
    notes: list[str]


class _InferenceOptions(NamedTuple):
    """The model to run, and how to read and transform its input."""

    config: Path
    checkpoint: Path
    backend: Backend
    views: list[View]
    columns: int | None
    synthetic: bool


def detect(
    frames: str | Path,
    config: str | Path,
    checkpoint: str | Path,
    out: str | Path,
    *,
    views: Sequence[View] = ("id",),
    device: str = "auto",
    backend: Backend = "native",
    columns: int | None = None,
    synthetic: bool = False,
    workspace: Workspace | None = None,
) -> DetectResult:
    """Write detections to `out` in predictions.json layout, keyed by file stem, in the clouds' coordinates.

    Several `views` are fused as by the `blend` stage. The gate of `workspace` treats the frames as real
    unless `synthetic` is set. It defaults to the workspace that contains `out`, `frames` or `checkpoint`.
    Each of those workspaces checks the detector's lineage, and records the output.
    """
    out, views = Path(out), list(dict.fromkeys(views or ["id"]))
    check_views(views)
    options = _InferenceOptions(Path(config), Path(checkpoint), backend, views, columns, synthetic)
    paths, compute_device = require_cloud_files(Path(frames)), choose_device(device)
    check_output_file(out, OutputKind.DETECTIONS)
    detector = open_detector(options.config, options.checkpoint, options.backend, compute_device)
    workspaces = _find_workspaces(workspace, [out, Path(frames), options.checkpoint])
    notes: list[str] = []
    if detector.origin:
        for enclosing_workspace in workspaces:
            with open_lineage_check(enclosing_workspace) as check:
                check.require_inputs(detector.origin.made_from, str(options.checkpoint))
            notes += [note for note in check.notes if note not in notes]
    results = _run_inference(detector, paths, options, next(iter(workspaces), None))
    groups = _fuse_views(results, views, detector.class_names, compute_device)

    frame_entries: list[list[PredictionEntry]] = [[] for _ in paths]
    for group in groups:
        for frame, box, score, label in zip(*(column.tolist() for column in group), strict=True):
            frame_entries[frame].append(PredictionEntry(box, score, detector.class_names[label]))
    data = msgspec.json.encode(
        {path.stem: entries for path, entries in zip(paths, frame_entries, strict=True)}
    )
    if detector.origin and any(frame_entries):
        sample = sample_boxes(*map(np.concatenate, zip(*groups, strict=True))).tolist()
        output = DetectOutput(options.checkpoint.name, detector.origin.made_from, sample)
        for enclosing_workspace in workspaces:
            with enclosing_workspace.database.write() as ledger:
                add_detect_output(ledger, compute_digest(data), output)
    write_output(out, data, OutputKind.DETECTIONS)

    by_pillar_cap, by_point_cap = np.concatenate([result.dropped for result in results]).sum(axis=0).tolist()
    for view, result in zip(views, results, strict=True):
        notes += [f"View {view}: {note}" for note in result.describe_dropped_points()]
    return DetectResult(
        str(out), len(paths), sum(map(len, frame_entries)), by_pillar_cap, by_point_cap, notes
    )


def _find_workspaces(workspace: Workspace | None, paths: Sequence[Path]) -> list[Workspace]:
    """Return `workspace`, then every other workspace that contains one of `paths`."""
    candidates = filter(None, [workspace, *map(Workspace.find_enclosing, paths)])
    return list({candidate.root: candidate for candidate in candidates}.values())


def _run_inference(
    detector: DetectorBackend, paths: list[Path], options: _InferenceOptions, workspace: Workspace | None
) -> list[InferenceResult]:
    """Return one result per view."""
    with open_frame_reader(workspace, options.columns) as reader:
        results = []
        for view in options.views:
            clouds = (
                reader.read_synthetic(path) if options.synthetic else reader.read_real(path, "inference")
                for path in with_progress(paths, len(paths), "Detecting")
            )
            results.append(run_inference(detector, clouds, view))
    return results


def _fuse_views(
    results: list[InferenceResult], views: list[View], class_names: Sequence[str], device: Device
) -> list[_DetectionArrays]:
    """Return a single view's detections as one group, or several views blended into one group per class."""
    if len(views) == 1:
        return [results[0][:4]]
    groups: list[_DetectionArrays] = []
    for label, name in enumerate(class_names):
        fused = blend(
            Boxes.from_views([result.get_class_boxes(name) for result in results]), device, views=tuple(views)
        )
        groups.append((fused.frame, fused.box, fused.score, np.full(len(fused), label)))
    return groups
