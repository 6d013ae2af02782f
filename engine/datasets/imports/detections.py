"""Import of a model's raw output for each view, on the test frames or on a split."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np

from engine.datasets.dataset import open_dataset
from engine.datasets.imports.source_storage import ImportResult, save_source
from engine.detector.openpcdet.results import PICKLE_SUFFIXES, read_results
from engine.geometry.views import View, check_views, parse_view
from engine.utils.arguments import to_name_list
from engine.workspace.lineage_check import open_lineage_check
from engine.workspace.workspace import Workspace
from guards.archive import match_test_ids
from guards.boxes import Boxes
from guards.errors import InputError, format_count, format_truncated_list
from guards.frame_ids import parse_frame_id
from guards.limits import MAX_FILE_BYTES, read_limited_bytes
from guards.predictions import Predictions, parse_predictions
from guards.problems import format_problems
from guards.track import Track
from ledger.names import check_name
from ledger.source_details import DetectionsDetails, LocalDetectionsDetails, SourceKind
from ledger.sources import Source, SourceFile
from ledger.tables import encode_boxes

PLAIN_VIEW = "plain"
LOCAL_DETECTIONS_KIND: SourceKind = "local detections"
_REPAIRED_PROBLEM_CODES = ("byte-order-mark", "frame-spelling")

type _BoxesByView = dict[str, dict[str, Boxes]]  # by view, then by class


@dataclass(frozen=True)
class _ReadOptions:
    track: Track  # for a split, with the split's labelled frames as its test ids
    split: str | None
    renamed_classes: dict[str, str]  # the track's class name, by the model's in lower case
    dropped_classes: set[str]  # in lower case


def import_detections(
    workspace: Workspace,
    path: str | Path,
    name: str,
    *,
    views: Mapping[str, str | Path] | None = None,
    rename: Mapping[str, str] | None = None,
    drop: Collection[str] = (),
    split: str | None = None,
) -> ImportResult:
    """Import detections from files in the format of predictions.json, or of OpenPCDet's result.pkl.

    Args:
        views: The model's unmodified output for each view, in that view's coordinates.
        rename: The track's class name for each of the model's.
        drop: Classes of the model to exclude.
        split: A dataset. The files then hold the boxes of the source or submission `name` on that dataset.
    """
    path, track, views, rename = Path(path), workspace.track, views or {}, rename or {}
    check_name(name)
    if split is not None:
        with open_dataset(workspace, split, "validation") as dataset:
            dataset.require_labels("an analysis")
        track, name = with_test_ids(track, dataset.labelled_frames), format_local_name(name, split)
        check_name(name)
    check_views(views)
    renamed_classes = {old.lower(): track.resolve_class(new) for old, new in rename.items()}
    drop = to_name_list(drop)
    options = _ReadOptions(track, split, renamed_classes, {class_name.lower() for class_name in drop})

    boxes_by_view, notes = _read_views(path, views, options)
    with open_lineage_check(workspace) as check:
        check.require_boxes(
            (boxes for classes in boxes_by_view.values() for boxes in classes.values()), str(path)
        )
    files = _store_boxes(workspace, track, boxes_by_view)

    kind: SourceKind = "detections" if split is None else LOCAL_DETECTIONS_KIND
    details = DetectionsDetails(views=sorted(views), renamed=dict(rename), dropped=sorted(drop))
    if split is not None:
        details = _to_local_details(details, dataset.source, track.test_ids)
    is_new = save_source(workspace, name, kind, path, files, details)
    box_counts = {class_name: len(boxes) for class_name, boxes in boxes_by_view[PLAIN_VIEW].items()}
    return ImportResult(name, kind, is_new, box_counts, notes)


def format_local_name(name: str, split: str) -> str:
    return f"{name}@{split}"


def with_test_ids(track: Track, frames: Sequence[str]) -> Track:
    """Return a copy of `track` with `frames` as its test ids, and no forbidden ids."""
    return msgspec.structs.replace(track, test_ids=tuple(frames), forbidden_ids=())


def find_imported_view(source: Source, view: View) -> View | None:
    """Return the name under which `view` was imported, or None if the source lacks it."""
    imported_views = source.get_details(DetectionsDetails).views
    return next((name for name in imported_views if parse_view(name) == parse_view(view)), None)


def _read_views(
    path: Path, views: Mapping[str, str | Path], options: _ReadOptions
) -> tuple[_BoxesByView, list[str]]:
    """Return the boxes of the plain view at `path` and of `views`, and notes for the user."""
    boxes_by_view, notes = {}, [f"With the views {', '.join(views)}."] if views else []
    for view, file in {PLAIN_VIEW: path, **views}.items():
        predictions, warnings = _read_predictions(Path(file))
        if options.split is not None:
            predictions, skipped_count = _select_split_frames(predictions, options.track, options.split)
            if skipped_count:
                notes.append(
                    f"{file}: left out {format_count(skipped_count, 'frame')} that '{options.split}' has no "
                    "labels for."
                )
        boxes_by_view[view] = _group_by_class(predictions.exclude_classes(options.dropped_classes), options)
        notes += warnings
    return boxes_by_view, notes


def _read_predictions(path: Path) -> tuple[Predictions, list[str]]:
    if path.suffix.lower() in PICKLE_SUFFIXES:
        return read_results(path)
    return parse_predictions(read_limited_bytes(path, MAX_FILE_BYTES), str(path)), []


def _select_split_frames(predictions: Predictions, track: Track, split: str) -> tuple[Predictions, int]:
    """Return the boxes on the split's frames, with its ids and indices, and the number of other frames."""
    index_by_id = {parse_frame_id(frame) or frame: index for index, frame in enumerate(track.test_ids)}
    key_indices = np.array(
        [index_by_id.get(parse_frame_id(key) or key, -1) for key in predictions.keys], np.int64
    )
    key_counts = np.bincount(key_indices[key_indices >= 0], minlength=len(track.test_ids))
    for cause, mask in (("lacks", key_counts == 0), ("has several keys for", key_counts > 1)):
        if mask.any():
            frames = format_truncated_list(np.array(track.test_ids)[mask].tolist())
            raise InputError(
                f"{predictions.file} does not hold the frames of '{split}': it {cause} {frames}. Give each "
                "labelled frame one list, even an empty one."
            )
    frame_indices = key_indices[predictions.boxes.frame]
    is_in_split = frame_indices >= 0
    selected = replace(
        predictions,
        keys=track.test_ids,
        boxes=predictions.boxes.replace_columns(frame=frame_indices).select_rows(is_in_split),
        name_index=predictions.name_index[is_in_split],
    )
    return selected, int((key_indices < 0).sum())


def _group_by_class(predictions: Predictions, options: _ReadOptions) -> dict[str, Boxes]:
    """Rename the classes, validate the predictions, and return the boxes of each class."""
    track = options.track
    names = tuple(name and options.renamed_classes.get(name.lower(), name) for name in predictions.names)
    predictions = replace(predictions, names=names)
    frame_indices, key_problems = (
        match_test_ids(predictions, track) if options.split is None else ([*range(len(predictions.keys))], [])
    )
    problems = [
        problem
        for problem in predictions.problems + key_problems + predictions.find_class_problems(track)
        if problem.code not in _REPAIRED_PROBLEM_CODES
    ]
    if problems or frame_indices is None:
        has_unknown_class = any(problem.code == "unknown-class" for problem in problems)
        hint = "\n--rename OLD=NEW maps a class, and --drop CLASS excludes it." if has_unknown_class else ""
        raise InputError(f"{predictions.file} cannot be imported:{format_problems(problems)}{hint}")
    return predictions.split_by_class(track, frame_indices)


def _store_boxes(workspace: Workspace, track: Track, boxes_by_view: _BoxesByView) -> list[SourceFile]:
    files = []
    for view, classes in sorted(boxes_by_view.items()):
        for class_name, boxes in classes.items():
            stored_name = workspace.store.put_object(encode_boxes(boxes, class_name, track), ".parquet")
            files.append(SourceFile(f"{view}/{class_name}", stored_name, len(boxes)))
    return files


def _to_local_details(
    details: DetectionsDetails, split: Source, frames: Sequence[str]
) -> LocalDetectionsDetails:
    return LocalDetectionsDetails(
        views=details.views,
        renamed=details.renamed,
        dropped=details.dropped,
        inputs={f"boxes on:{split.name}": split.digest},
        frames=list(frames),
    )
