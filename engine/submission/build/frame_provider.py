"""The frames that box stages run on: the test set in a build, a labelled split in an analysis."""

import threading
from collections.abc import Callable, Sequence
from typing import Protocol

from engine.datasets.imports.kit_clouds import TEST_CLOUDS
from engine.workspace.frames import make_frame_loaders
from engine.workspace.workspace import Workspace
from guards.clouds import Cloud
from guards.errors import InputError
from guards.gate import Gate, Purpose
from ledger.sources import Source


class FrameProvider(Protocol):
    frame_ids: Sequence[str]
    description: str  # for messages

    def get_input_digests(self) -> dict[str, str]:
        """Return the lineage inputs of a result that depends on the clouds."""

    def load_cloud(self, frame_index: int, purpose: Purpose) -> Cloud: ...


class TestSetFrameProvider:
    """The track's test frames, read through the gate. Thread-safe."""

    def __init__(self, workspace: Workspace, gate: Gate, source: Source | None) -> None:
        """`source` is None if the test clouds have not been imported."""
        self.frame_ids: Sequence[str] = workspace.track.test_ids
        self.description = "the test clouds"
        self._workspace, self._gate, self._source = workspace, gate, source
        self._loaders: dict[Purpose, dict[str, Callable[[], Cloud]]] = {}
        self._lock = threading.Lock()

    def get_input_digests(self) -> dict[str, str]:
        return {f"test:{TEST_CLOUDS}": self._source.digest} if self._source else {}

    def load_cloud(self, frame_index: int, purpose: Purpose) -> Cloud:
        frame_id = self.frame_ids[frame_index]
        if (load := self._get_loaders(purpose).get(frame_id)) is None:
            raise InputError(
                f"this needs the test cloud {frame_id}, which the workspace lacks. Run `engine import "
                "test-clouds KIT` with a kit that has detection_test_frames/."
            )
        return load()

    def _get_loaders(self, purpose: Purpose) -> dict[str, Callable[[], Cloud]]:
        if self._source is None:
            return {}
        with self._lock:
            if purpose not in self._loaders:
                self._loaders[purpose] = make_frame_loaders(
                    self._workspace, self._gate, self._source, purpose
                )
            return self._loaders[purpose]
