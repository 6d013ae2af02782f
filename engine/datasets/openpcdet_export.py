"""Export of training and validation data in OpenPCDet's custom layout."""

from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from engine.datasets import openpcdet_files as files
from engine.datasets.dataset import Dataset, open_dataset
from engine.datasets.export_common import (
    DatasetExportResult,
    describe_unlabelled_frames,
    load_labelled_frame,
    write_export_provenance,
)
from engine.datasets.label_text import format_labels
from engine.datasets.openpcdet_files import InfoRecord
from engine.datasets.track_classes import TrackClassMapping
from engine.structures.labels import Labels
from engine.utils.parallel import map_parallel
from engine.workspace.output_directories import create_output_directory
from engine.workspace.workspace import Workspace
from guards.errors import InputError, format_truncated_list
from guards.track import Track

TRAIN, VAL = "train", "val"


@dataclass(frozen=True)
class _ExportWriter:
    directory: Path
    track: Track
    classes: TrackClassMapping
    with_objects: bool
    objects: list[InfoRecord] = field(default_factory=list)

    def write_part(self, part: str, dataset: Dataset | None, prefix: str = "") -> list[InfoRecord]:
        """Write a part and return its infos. OpenPCDet needs the files even if `dataset` is None."""
        infos = []
        if dataset:
            write_frame = partial(self._write_frame, part, dataset, prefix)
            for info, objects in map_parallel(
                write_frame, dataset.labelled_frames, f"Exporting '{dataset.name}'"
            ):
                infos.append(info)
                self.objects.extend(objects)
        ids = "".join(info["point_cloud"]["lidar_idx"] + "\n" for info in infos)
        (self.directory / "ImageSets" / f"{part}.txt").write_bytes(ids.encode())
        files.write_pickle(self.directory / files.get_infos_file_name(part), infos)
        return infos

    def write_config(self, out: Path) -> None:
        objects = {
            name: [record for record in self.objects if record["name"] == name] for name in self.track.classes
        }
        if self.with_objects:
            files.write_pickle(self.directory / files.DATABASE_INFOS, objects)
        sampled_classes = [name for name, records in objects.items() if files.can_sample(records)]
        config = files.format_dataset_yaml(self.track, out.resolve(), sampled_classes)
        (self.directory / "dataset.yaml").write_bytes(config.encode())

    def _write_frame(
        self, part: str, dataset: Dataset, prefix: str, frame: str
    ) -> tuple[InfoRecord, list[InfoRecord]]:
        points, labels = load_labelled_frame(dataset, self.classes, frame)
        if part == VAL:  # training crops after it rotates, but evaluation would count the far boxes as misses
            labels = labels.crop_to_range(self.track.point_range)
        name = prefix + frame
        np.save(self.directory / "points" / f"{name}.npy", points)
        (self.directory / "labels" / f"{name}.txt").write_bytes(format_labels(labels, actors=False).encode())
        writes_objects = self.with_objects and part == TRAIN
        objects = files.write_objects(self.directory, name, points, labels) if writes_objects else []
        return files.make_frame_info(name, labels), objects


def export_dataset(
    workspace: Workspace,
    out: str | Path,
    *,
    train: str,
    val: str | None = None,
    rename: Mapping[str, str] | None = None,
    drop: Collection[str] = (),
    gt_database: bool = False,
) -> DatasetExportResult:
    """Export the synthetic dataset `train`, and optionally `val`, in OpenPCDet's custom layout.

    `gt_database` adds the object database for OpenPCDet's `gt_sampling`. `rename` maps the datasets' class
    names to the track's, and `drop` excludes classes.
    """
    out, names = Path(out), {TRAIN: train} | ({VAL: val} if val else {})
    with ExitStack() as stack:
        parts = {
            part: stack.enter_context(open_dataset(workspace, name, "export")) for part, name in names.items()
        }
        datasets = list(parts.values())
        parts[TRAIN].require_synthetic("--train")
        for part, dataset in parts.items():
            dataset.require_labels(f"--{part}")
        classes = TrackClassMapping(workspace.track, datasets, rename, drop)
        prefix = _choose_training_prefix(parts)
        empty_frames = _find_empty_frames(parts[TRAIN], classes, workspace.track)
        writer = _ExportWriter(
            stack.enter_context(create_output_directory(out)), workspace.track, classes, gt_database
        )
        for name in ("ImageSets", "points", "labels", *([files.DATABASE_DIRECTORY] if gt_database else [])):
            (writer.directory / name).mkdir()
        infos = {
            TRAIN: writer.write_part(TRAIN, parts[TRAIN], prefix),
            VAL: writer.write_part(VAL, parts.get(VAL)),
        }
        writer.write_config(out)
        write_export_provenance(writer.directory, workspace.track, parts)
    notes = [*classes.notes, *describe_unlabelled_frames(datasets), *_make_notes(parts, prefix, empty_frames)]
    counts = {part: _count_classes(infos[part]) for part in parts}
    return DatasetExportResult(str(out), {part: len(infos[part]) for part in parts}, counts, notes)


def _choose_training_prefix(parts: Mapping[str, Dataset]) -> str:
    """Return a prefix that makes training ids distinct from validation ids in their shared directory.

    Validation ids are unchanged, because the gate identifies real frames by them.
    """
    validation_ids = {frame.lower() for frame in parts[VAL].labelled_frames} if VAL in parts else set()
    prefix = ""
    while any((prefix + frame).lower() in validation_ids for frame in parts[TRAIN].labelled_frames):
        prefix += f"{TRAIN}_"
    return prefix


def _find_empty_frames(dataset: Dataset, classes: TrackClassMapping, track: Track) -> list[str]:
    """Return the frames that OpenPCDet would skip. Raise if all are, since it would resample forever."""
    frames = dataset.labelled_frames
    frame_labels = (
        classes.map_labels(dataset.load_labels(frame) or Labels.from_arrays()).crop_to_range(
            track.point_range
        )
        for frame in frames
    )
    empty_frames = [frame for frame, labels in zip(frames, frame_labels, strict=True) if not len(labels)]
    if len(empty_frames) == len(frames):
        raise InputError(
            f"No frame of '{dataset.name}' has a label of the track's classes within the range "
            f"{list(track.point_range)}, so there is nothing to train on. Check the labels, --rename and "
            "--drop."
        )
    return empty_frames


def _count_classes(infos: list[InfoRecord]) -> dict[str, int]:
    return dict(Counter(name for info in infos for name in info["annos"]["name"].tolist()).most_common())


def _make_notes(parts: Mapping[str, Dataset], prefix: str, empty_frames: list[str]) -> list[str]:
    notes = []
    if prefix:
        notes.append(f"Training ids start with '{prefix}', since some were also validation ids.")
    if VAL not in parts:
        notes.append("The validation list is empty, so OpenPCDet's evaluation after training will fail.")
    else:
        training_objects = {file.object for file in parts[TRAIN].files.values()}
        if shared := [frame for frame, file in parts[VAL].files.items() if file.object in training_objects]:
            notes.append(
                f"These validation frames are also training frames: {format_truncated_list(shared)}."
            )
    if names := [prefix + frame for frame in empty_frames]:
        notes.append(
            f"OpenPCDet samples another frame instead of one without objects: {format_truncated_list(names)}."
        )
    return notes
