"""Construction of a workspace's gate, and persistence of its access log."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from engine.workspace.workspace import Workspace
from guards.digests import compute_digest
from guards.frame_ids import FrameIds
from guards.gate import Gate, KnownFrames, Purpose
from ledger.guard_log import (
    GuardCheck,
    StoredFingerprints,
    add_accesses,
    add_checks,
    get_current_fingerprints,
)

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from guards.clouds import Cloud
    from guards.fingerprints import FingerprintSet


class FingerprintCoverage(msgspec.Struct, frozen=True):
    """Counts of forbidden frames. All are refused by id, and covered ones also by content under any id."""

    forbidden: int
    covered: int

    def __str__(self) -> str:
        return f"Fingerprints cover {self.covered} of the {self.forbidden} forbidden frames."


@contextmanager
def open_gate(workspace: Workspace) -> Iterator[Gate]:
    """Yield the gate, and write its log even if the block raises, so that refusals are recorded."""
    with workspace.database.read() as ledger:
        stored = get_current_fingerprints(ledger)
    margin, track = workspace.config.margin, workspace.track

    def compute_version(sets: Iterable[StoredFingerprints]) -> str:
        return compute_digest(
            msgspec.json.encode([margin, track.forbidden_ids, [entry.object for entry in sets]])
        )

    known_frames = KnownFrames(
        compute_version(stored),
        compute_version(entry for entry in stored if entry.forbidden),
        forbidden=lambda: [load_fingerprints(workspace, entry) for entry in stored if entry.forbidden],
        allowed=lambda: [load_fingerprints(workspace, entry) for entry in stored if not entry.forbidden],
    )
    gate = Gate(track, margin, known_frames)
    try:
        yield gate
    finally:
        if gate.log:
            with workspace.database.write() as ledger:
                add_accesses(ledger, (access._asdict() for access in gate.log))


def store_hashes(workspace: Workspace, hashes: NDArray[np.uint64]) -> str:
    return workspace.store.put_object(hashes.astype("<u8").tobytes(), ".u64")


def load_hashes(workspace: Workspace, object_name: str) -> NDArray[np.uint64]:
    import numpy as np

    return np.frombuffer(workspace.store.read_object(object_name), "<u8")


def load_fingerprints(workspace: Workspace, stored: StoredFingerprints) -> FingerprintSet:
    from guards.fingerprints import FingerprintSet

    entries = load_hashes(workspace, stored.object)
    return FingerprintSet(tuple(stored.frames), tuple(stored.sizes), stored.stride, entries)


def store_fingerprints(
    workspace: Workspace, fingerprints: FingerprintSet, *, forbidden: bool
) -> StoredFingerprints:
    name = store_hashes(workspace, fingerprints.entries)
    return StoredFingerprints(
        name, forbidden, None, list(fingerprints.frames), list(fingerprints.sizes), fingerprints.stride
    )


def get_fingerprint_coverage(workspace: Workspace) -> FingerprintCoverage:
    with workspace.database.read() as ledger:
        stored = get_current_fingerprints(ledger)
    covered = {
        frame
        for entry in stored
        if entry.forbidden
        for frame, size in zip(entry.frames, entry.sizes, strict=True)
        if size
    }
    return FingerprintCoverage(len(FrameIds(workspace.track).forbidden), len(covered))


def log_coverage(workspace: Workspace) -> FingerprintCoverage:
    result = get_fingerprint_coverage(workspace)
    with workspace.database.write() as ledger:
        add_checks(ledger, [GuardCheck("fingerprint coverage", "forbidden frames", None, str(result))])
    return result


@dataclass(frozen=True)
class FrameReader:
    """Reader of files that were not imported. `gate` is None outside a workspace."""

    gate: Gate | None
    columns: int | None

    def read_real(self, path: Path, purpose: Purpose) -> Cloud:
        from engine.io.clouds import read_cloud

        if self.gate is None:
            return read_cloud(path, self.columns)
        load, aliases = partial(read_cloud, path, self.columns), self.gate.links.find_frame_ids(path)
        return self.gate.read_frame(path.name, str(path.parent), purpose, load, aliases)

    def read_synthetic(self, path: Path) -> Cloud:
        from engine.io.clouds import read_cloud

        points = read_cloud(path, self.columns)
        if self.gate:
            self.gate.require_synthetic(str(path), points)
        return points

    def check_label_access(self, frames: Iterable[str], path: Path, purpose: Purpose) -> None:
        if self.gate:
            for frame in frames:
                self.gate.check_label_access(frame, str(path), purpose)


@contextmanager
def open_frame_reader(workspace: Workspace | None, columns: int | None) -> Iterator[FrameReader]:
    if workspace is None:
        yield FrameReader(None, columns)
    else:
        with open_gate(workspace) as gate:
            yield FrameReader(gate, columns)
