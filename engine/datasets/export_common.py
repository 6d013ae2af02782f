"""The result type, frame loading and provenance that the dataset exports share."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
import numpy as np

from engine.datasets.catalogue import is_simulated
from engine.datasets.dataset import Dataset
from engine.datasets.provenance import Provenance, write_provenance
from engine.datasets.track_classes import TrackClassMapping
from engine.structures.labels import Labels
from engine.structures.rig import Rig
from engine.workspace.frames import get_aliases
from guards.clouds import Cloud
from guards.errors import InputError, format_truncated_list
from guards.track import Track


class DatasetExportResult(msgspec.Struct, frozen=True):
    out: str
    frames: dict[str, int]  # frame count, by part
    classes: dict[str, dict[str, int]]  # label count, by part and then by class
    notes: list[str]


def load_labelled_frame(dataset: Dataset, classes: TrackClassMapping, frame: str) -> tuple[Cloud, Labels]:
    """Return a frame's (N, 3) points and its labels. Other columns are dropped, as test frames have none."""
    points = np.ascontiguousarray(dataset.load_cloud(frame)[:, :3], "<f4")
    if not len(points):
        raise InputError(
            f"Frame {frame} of '{dataset.name}' has no point in the track's range. Check the cloud's origin "
            "and units, or split without that frame."
        )
    return points, classes.map_labels(dataset.load_labels(frame) or Labels.from_arrays())


def describe_unlabelled_frames(datasets: Sequence[Dataset]) -> list[str]:
    return [
        f"Left out the frames of '{dataset.name}' that have no labels: {format_truncated_list(unlabelled)}."
        for dataset in datasets
        if (unlabelled := dataset.details.unlabelled)
    ]


def write_export_provenance(directory: Path, track: Track, parts: Mapping[str, Dataset]) -> None:
    write_provenance(directory, {part: _make_provenance(track, dataset) for part, dataset in parts.items()})


def _make_provenance(track: Track, dataset: Dataset) -> Provenance:
    source = dataset.source
    return Provenance(
        name=source.name,
        kind=source.kind,
        simulated=is_simulated(track, source),
        made_from=source.inputs,
        disclosure=source.disclosure,
        digest=source.digest,
        rig=msgspec.convert(dataset.details.rig or None, Rig | None),
        aliases={
            frame: aliases for frame, file in dataset.files.items() if (aliases := get_aliases(source, file))
        },
    )
