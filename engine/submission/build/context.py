"""The collaborators that running a recipe's stages requires."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Self

from engine.datasets.imports.kit_clouds import TEST_CLOUDS
from engine.geometry.device import Device
from engine.stages.clouds import CloudQueries
from engine.submission.build.box_provider import BoxProvider, StoredBoxProvider
from engine.submission.build.build_log import BuildLog
from engine.submission.build.frame_provider import FrameProvider, TestSetFrameProvider
from engine.submission.build.stage_cache import StageCache
from engine.workspace.lineage_check import LineageCheck
from engine.workspace.name_resolution import SourceResolver
from engine.workspace.workspace import Workspace
from guards.gate import Gate
from guards.track import Track
from ledger.hypotheses import get_frozen_classes


@dataclass(frozen=True)
class BuildContext:
    """State shared by a build's two threads. An analysis replaces members to run stages on a split."""

    workspace: Workspace
    gate: Gate
    device: Device
    resolver: SourceResolver
    frames: FrameProvider
    boxes: BoxProvider
    cache: StageCache
    log: BuildLog
    lineage: LineageCheck
    frozen_classes: Mapping[str, str]  # the reason, by class
    # Point queries on `frames`. Not thread-safe: only box stages use it, and they run on one thread.
    clouds: CloudQueries = field(init=False)

    def __post_init__(self) -> None:
        load_cloud = partial(self.frames.load_cloud, purpose="post-processing")
        object.__setattr__(self, "clouds", CloudQueries(load_cloud, self.device))

    @classmethod
    def from_workspace(cls, workspace: Workspace, gate: Gate, device: Device) -> Self:
        """Return the context for the test set."""
        log, cache = BuildLog(), StageCache(workspace)
        lineage = LineageCheck(workspace, gate, log.note_buffer)
        with workspace.database.read() as ledger:
            resolver, frozen = SourceResolver.from_ledger(workspace, ledger), get_frozen_classes(ledger)
        frames = TestSetFrameProvider(workspace, gate, resolver.sources.get(TEST_CLOUDS))
        boxes = StoredBoxProvider(workspace, cache)
        return cls(workspace, gate, device, resolver, frames, boxes, cache, log, lineage, frozen)

    @property
    def track(self) -> Track:
        return self.workspace.track
