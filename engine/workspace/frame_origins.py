"""Matching of imported frames, by content, to the datasets and components that the engine derived."""

from __future__ import annotations

import hashlib
import io
from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import datetime
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

from engine.workspace.workspace import Workspace
from guards.errors import Refusal
from guards.track import FRAMES
from ledger.lineage_graph import LineageGraph, Node
from ledger.source_details import CloudDetails
from ledger.sources import SYNTHETIC_PREFIX, Source, SourceFile, get_source_files
from ledger.store import read_verified

if TYPE_CHECKING:
    from engine.workspace.cache import Arrays
    from guards.clouds import Cloud


# The content of a set of frames: the point count of each, by its hash.
type FrameHashes = dict[str, int]

# Splits are omitted, since they share their parents' files.
_CONTAINERS_QUERY = """
SELECT 'source', digest, min(created_at) AS time, coalesce(details->>'inputs', '{}') <> '{}'
    OR json_exists(details, 'made_by') AS is_derived
FROM sources WHERE kind = 'synthetic' AND NOT json_exists(details, 'selection') GROUP BY digest, is_derived
UNION ALL SELECT 'component', component, min(lineage.created_at), recipe IS NOT NULL
    OR contains(inputs::VARCHAR, '"' || $2) AS is_derived
FROM lineage JOIN components ON components.id = component WHERE part = $1 GROUP BY component, is_derived
ORDER BY time
"""


class _FrameContainer(NamedTuple):
    """A synthetic source or a frames component."""

    node: Node
    created_at: datetime
    is_derived: bool  # False for an import without recorded inputs


def hash_frame(points: Cloud) -> str:
    """Return the SHA-256 of x, y and z as a .npy file, which equals a generated frame's recorded hash."""
    import numpy as np

    from guards.identity import serialize_frame

    header = io.BytesIO()
    fields = {"descr": "<f4", "fortran_order": False, "shape": (len(points), 3)}
    np.lib.format.write_array_header_1_0(header, fields)
    sha256 = hashlib.sha256(header.getvalue())
    sha256.update(serialize_frame(points))
    return sha256.hexdigest()


def hash_frames(clouds: Iterable[Cloud]) -> FrameHashes:
    return {hash_frame(points): len(points) for points in clouds if len(points)}


class FrameOrigins:
    """A lazy index of frames by content. Hashes are cached on disk, and do not depend on the gate.

    A frame is a copy if its oldest container is derived. Every derived container of it is then an origin.
    """

    def __init__(self, workspace: Workspace, graph: LineageGraph) -> None:
        self._workspace, self._graph = workspace, graph
        self._files: dict[Node, list[SourceFile]] = {}
        self._component_hashes: dict[Node, FrameHashes] = {}

    def find_origins(self, hashes: FrameHashes) -> list[tuple[Node, ...]]:
        """Return the alternative origins of each copied frame in `hashes`, without duplicates."""
        derived = [container for container in self._containers if container.is_derived]
        if not (copies := self._select_shared_frames(hashes, derived)):
            return []
        containers_by_frame: dict[str, list[_FrameContainer]] = {frame: [] for frame in copies}
        for container in self._containers:
            for frame in self._select_shared_frames(copies, [container]):
                containers_by_frame[frame].append(container)
        origins = (
            tuple(container.node for container in containers if container.is_derived)
            for containers in containers_by_frame.values()
            if containers and containers[0].is_derived
        )
        return list(dict.fromkeys(origins))

    def find_import_origins(self, node: Node) -> list[tuple[Node, ...]]:
        """Return `find_origins` for a recorded import. No frame is read unless derived ones are older."""
        node = node._replace(time=None)
        index = next((index for index, entry in enumerate(self._containers) if entry.node == node), 0)
        if not (older := [container for container in self._containers[:index] if container.is_derived]):
            return []
        point_counts = {count for container in older for count in self._get_point_counts(container.node)}
        copies = self._select_shared_frames(self._get_hashes(node, point_counts), older)
        return [
            tuple(origin for origin in origins if origin != node) for origins in self.find_origins(copies)
        ]

    @cached_property
    def _containers(self) -> list[_FrameContainer]:
        """The containers, oldest first, except any that were recorded after the graph was loaded."""
        with self._workspace.database.read() as ledger:
            rows = ledger.fetch_rows(_CONTAINERS_QUERY, FRAMES, SYNTHETIC_PREFIX)
        return [
            _FrameContainer(Node(kind, digest), created_at, is_derived)
            for kind, digest, created_at, is_derived in rows
            if digest in (self._graph.sources if kind == "source" else self._graph.components)
        ]

    def _select_shared_frames(
        self, hashes: FrameHashes, containers: Sequence[_FrameContainer]
    ) -> FrameHashes:
        """Return the frames of `hashes` that occur in any of `containers`."""
        if not (point_counts := set(hashes.values())):
            return {}
        known = {
            frame for container in containers for frame in self._get_hashes(container.node, point_counts)
        }
        return {frame: count for frame, count in hashes.items() if frame in known}

    def _get_point_counts(self, node: Node) -> Iterable[int]:
        if source := self._graph.get_source(node):
            return (file.size for file in self._get_files(node, source))
        return self._get_hashes(node, ()).values()

    def _get_files(self, node: Node, source: Source) -> list[SourceFile]:
        if node not in self._files:
            with self._workspace.database.read() as ledger:
                self._files[node] = get_source_files(ledger, source)
        return self._files[node]

    def _get_hashes(self, node: Node, point_counts: Collection[int]) -> FrameHashes:
        """Return a container's hashes. A source can be large, so only frames with `point_counts` are read."""
        if source := self._graph.get_source(node):
            files = [file for file in self._get_files(node, source) if file.size in point_counts]
            key = [node.digest, [file.object for file in files]]
            return self._get_cached_hashes(key, partial(self._hash_files, source, files)) if files else {}
        if node not in self._component_hashes:
            self._component_hashes[node] = self._get_cached_hashes(
                node.digest, partial(self._hash_component, node)
            )
        return self._component_hashes[node]

    def _get_cached_hashes(
        self, key: object, compute_hashes: Callable[[], tuple[FrameHashes, bool]]
    ) -> FrameHashes:
        """Return the hashes from `compute_hashes`, which runs again unless it could read every frame."""
        import numpy as np

        from engine.workspace.cache import open_workspace_cache

        def compute_entry() -> Arrays:
            hashes, is_complete = compute_hashes()
            return {
                "hashes": np.array([*hashes], str),
                "point_counts": np.array([*hashes.values()], np.int64),
                "is_complete": np.array(is_complete),
            }

        cache = open_workspace_cache(self._workspace)
        try:
            entry = cache.get_or_compute_arrays(
                ["frame hashes", key], compute_entry, lambda cached: bool(cached["is_complete"])
            )
        except OSError:  # the workspace is read-only
            entry = compute_entry()
        return dict(zip(entry["hashes"].tolist(), entry["point_counts"].tolist(), strict=True))

    def _hash_component(self, node: Node) -> tuple[FrameHashes, bool]:
        from engine.workspace.components import load_frames  # imports PyArrow

        try:
            return hash_frames(load_frames(self._workspace, self._graph.components[node.digest])), True
        except Refusal:  # the object is missing or damaged
            return {}, False

    def _hash_files(self, source: Source, files: Sequence[SourceFile]) -> tuple[FrameHashes, bool]:
        from engine.io.clouds import decode_cloud

        hashes, is_complete = {}, True
        for file in files:
            path = self._workspace.root / file.path if file.path else self._workspace.store.root / file.object
            if (data := read_verified(path, file.object)) is None:
                hashes[file.object.partition(".")[0]], is_complete = file.size, False
            else:
                points = decode_cloud(data, file.object, source.get_details(CloudDetails).columns)
                hashes[hash_frame(points)] = file.size
        return hashes, is_complete
