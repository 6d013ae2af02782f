"""Summaries of a workspace's datasets. They come from the ledger, and no frame or label file is read."""

from collections import Counter
from typing import Any

import msgspec

from engine.datasets.directory_scan import get_scenario
from engine.workspace.workspace import Workspace
from guards.track import Track
from ledger.source_details import DatasetDetails
from ledger.sources import Source, get_current_sources, get_source_by_name, get_source_files
from ledger.transaction import Transaction

_DATASET_KINDS = ("synthetic", "real")


class DatasetSummary(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    kind: str
    simulated: bool
    layout: str | None
    digest: str
    frames: int
    first: str
    last: str
    in_place: bool
    scenarios: dict[str, int]  # frame count, by scenario
    sets: dict[str, int]  # frame count, by list in ImageSets/
    labelled_frames: int
    classes: dict[str, int]  # label count, by the dataset's class name
    split: dict[str, Any] | None  # selection and subsampling parameters
    made_from: dict[str, str]
    made_by: dict[str, Any] | None
    disclosure: list[str]


def is_simulated(track: Track, source: Source) -> bool:
    """Return whether a source is simulated. On a practice track, "real" sources are simulated too."""
    return track.simulated or bool(source.details.simulated)


def list_datasets(workspace: Workspace) -> list[DatasetSummary]:
    with workspace.database.read() as ledger:
        return [
            _summarise_dataset(workspace.track, ledger, source)
            for source in get_current_sources(ledger).values()
            if source.kind in _DATASET_KINDS
        ]


def show_dataset(workspace: Workspace, name: str) -> DatasetSummary:
    with workspace.database.read() as ledger:
        return _summarise_dataset(
            workspace.track, ledger, get_source_by_name(ledger, name, "synthetic", "real")
        )


def _summarise_dataset(track: Track, ledger: Transaction, source: Source) -> DatasetSummary:
    files, details = get_source_files(ledger, source), source.get_details(DatasetDetails)
    subsampling = {} if details.points is None else {"points": details.points, "seed": details.seed}
    return DatasetSummary(
        name=source.name,
        kind=source.kind,
        simulated=is_simulated(track, source),
        layout=details.layout,
        digest=source.digest,
        frames=len(files),
        first=files[0].key,
        last=files[-1].key,
        in_place=any(file.path for file in files),
        scenarios=dict(Counter(filter(None, (get_scenario(file.key) for file in files)))),
        sets={name: len(frames) for name, frames in (details.sets or {}).items()},
        labelled_frames=len(files) - len(details.unlabelled or []) if details.labels else 0,
        classes=details.classes or {},
        split=(details.selection or {}) | subsampling or None,
        made_from=source.inputs,
        made_by=source.made_by,
        disclosure=source.disclosure,
    )
