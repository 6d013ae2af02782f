"""A source's frames and labels, loaded lazily and always through the gate."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

from engine.datasets.label_store import LabelReader
from engine.io.clouds import decode_cloud
from engine.structures.labels import Labels
from engine.workspace.audit import require_no_real_points
from engine.workspace.frames import Decoder, get_aliases, load_frame
from engine.workspace.lineage_check import open_lineage_check
from engine.workspace.workspace import Workspace
from guards.clouds import Cloud
from guards.errors import GuardError, InputError
from guards.gate import Gate, Purpose
from ledger.source_details import DatasetDetails
from ledger.sources import Source, get_source_by_name, get_source_files

_log = logging.getLogger(__name__)


class Dataset:
    """A synthetic or real source, opened for one purpose. Thread-safe."""

    def __init__(self, workspace: Workspace, gate: Gate, source: Source, purpose: Purpose) -> None:
        self.source, self.name, self.is_real = source, source.name, source.kind != "synthetic"
        self.details = source.get_details(DatasetDetails)
        self._workspace, self.gate, self._purpose = workspace, gate, purpose
        with workspace.database.read() as ledger:
            self.files = {file.key: file for file in get_source_files(ledger, source)}
        self.frames = tuple(self.files)
        self._frame_indices = {frame: index for index, frame in enumerate(self.frames)}
        self._unlabelled = set((self.details.unlabelled or ()) if self.details.labels else self.frames)
        self.labelled_frames = tuple(frame for frame in self.frames if frame not in self._unlabelled)

    def load_cloud(self, frame: str, decode: Decoder = decode_cloud) -> Cloud:
        """Return a frame's points as (N, 3+). `decode` may keep more fields, as columns after x, y and z."""
        return load_frame(self._workspace, self.gate, self.source, self.files[frame], self._purpose, decode)

    def load_labels(self, frame: str) -> Labels | None:
        """Return None for an unlabelled frame, and zero rows for a labelled frame without objects."""
        if frame in self._unlabelled:
            return None
        if self.is_real:
            aliases = get_aliases(self.source, self.files[frame])
            self.gate.check_label_access(frame, f"the labels of '{self.name}'", self._purpose, aliases)
        return self._label_reader.read_labels(frame, self._frame_indices[frame])

    def require_synthetic(self, use: str) -> None:
        if self.is_real:
            raise GuardError(
                f"'{self.name}' is real, and the rules allow no real frame or label in training data. "
                f"Give a synthetic dataset for {use}."
            )

    def require_no_real_points(self) -> None:
        """Raise if a frame has real points, or is unreadable, which `open_dataset` tolerates."""
        require_no_real_points(self._workspace, self.gate, self.source)

    def require_labels(self, use: str) -> None:
        if not self.labelled_frames:
            raise InputError(
                f"'{self.name}' has no labels, and {use} needs them. Import the directory that holds both "
                "the clouds and their labels."
            )

    def require_all_labelled(self, fix: str) -> None:
        if unlabelled_count := len(self.frames) - len(self.labelled_frames):
            raise InputError(
                f"{unlabelled_count:,} frames of '{self.name}' have no labels, so their objects would be "
                f"learnt as background. {fix}"
            )

    @cached_property
    def _label_reader(self) -> LabelReader:
        assert self.details.labels is not None
        return LabelReader(self._workspace.store, self.details.labels)


@contextmanager
def open_dataset(workspace: Workspace, name: str, purpose: Purpose) -> Iterator[Dataset]:
    """Raise if the gate refuses the dataset, or anything that it derives from."""
    with workspace.database.read() as ledger:
        source = get_source_by_name(ledger, name, "synthetic", "real")
    with open_lineage_check(workspace) as check:
        # The allowed frames of a refused real source can still be viewed, or selected as a split.
        if source.kind == "synthetic" or purpose not in ("import", "inspection"):
            check.require_source(source)
        for note in check.notes:
            _log.warning("Note: %s", note)
        yield Dataset(workspace, check.gate, source, purpose)
