"""The lineage graph: what each source, component and alignment was derived from.

Equal bytes can have several derivations, so the graph is an AND-OR graph: a node is usable if all the
parents of any one derivation are.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Literal, NamedTuple

import msgspec

from guards.track import FRAMES
from ledger.components import Component, Lineage, StoredLineage
from ledger.inheritance import (
    get_submission_times,
    get_tuning_digests,
    select_derivations,
    select_informative_lineages,
)
from ledger.sources import (
    COMPONENT_PREFIX,
    MAP_PREFIX,
    REAL_PREFIX,
    SYNTHETIC_PREFIX,
    Source,
    get_all_sources,
)
from ledger.transaction import Transaction, get_utc_now

# Keys of `inputs`. A real split is checked by its own frames, and boxes on a split do not derive from it.
_UNRELATED_PREFIXES = ("part of ", "boxes on:")
_BOX_SOURCE_PREFIXES = ("detections:", "detector:", "test:", MAP_PREFIX)
_ALIGNMENT_PREFIX = "alignment:"

_FIRST_IMPORTS_CTE = """
WITH files AS MATERIALIZED (
    SELECT id, kind, digest, created_at, position, object, size, is_generated, is_split
    FROM source_files JOIN (
        SELECT *, json_exists(details, 'made_by') AS is_generated,
            json_exists(details, 'selection') AS is_split
        FROM sources WHERE kind IN ('synthetic', 'detections')
    ) ON id = source_id
), first_files AS MATERIALIZED (
    SELECT object, min(created_at) AS created_at, arg_min(digest, id) AS digest,
        arg_min(is_generated, id) AS is_generated
    FROM files GROUP BY object
), imported_frames AS MATERIALIZED (
    -- `component` is as in guards.identity.compute_frames_identity, for a source of (N, 3) .bin files.
    SELECT files.digest, min(first_files.created_at) AS created_at,
        sha256(string_agg(split_part(object, '.', 1), ' ' ORDER BY position)) AS component
    FROM files JOIN first_files USING (object)
    WHERE kind = 'synthetic' AND NOT files.is_generated AND NOT is_split GROUP BY id, files.digest
)
"""
# Imports of files that the engine had written before, from a generated dataset or from a component.
_REIMPORTS_QUERY = """
SELECT files.digest, 'source', first_files.digest FROM files JOIN first_files USING (object)
WHERE first_files.is_generated AND NOT files.is_generated AND NOT is_split
UNION SELECT files.digest, 'component', components.id
FROM files JOIN first_files USING (object) JOIN components USING (object)
WHERE files.size > 0 AND components.created_at < first_files.created_at
UNION SELECT digest, 'component', id FROM imported_frames JOIN components ON id = component
WHERE components.created_at < imported_frames.created_at
UNION SELECT digest, 'import time', created_at::VARCHAR FROM imported_frames
ORDER BY ALL
"""
# A source that was imported again after its supersession, such as with labels or views, is still current.
_SUPERSEDED_SOURCES_QUERY = """
WITH objects AS MATERIALIZED (SELECT source_id AS id, list(object) AS objects FROM source_files GROUP BY ALL)
SELECT digest, reason FROM sources AS old JOIN objects AS old_files USING (id)
JOIN supersessions ON supersessions.kind = 'source' AND record_id = id
WHERE NOT EXISTS (
    FROM current_sources AS new JOIN objects AS new_files USING (id)
    WHERE new.digest = old.digest OR new.created_at > supersessions.created_at AND new.kind = old.kind
        AND list_has_all(new_files.objects, old_files.objects)
)
"""


class Node(NamedTuple):
    kind: Literal["source", "component", "alignment", "copy"]  # a copy is an imported frame with origins
    digest: str
    time: datetime | None = None  # for a submission's component: when that submission was made


type Parents = Sequence[Node]


class LineageGraph:
    """A snapshot of the ledger, superseded records included."""

    def __init__(self, ledger: Transaction) -> None:
        sources = get_all_sources(ledger)
        self.sources = {source.digest: source for source in sources}
        has_superseded = ledger.fetch_rows("SELECT 1 FROM supersessions WHERE kind = 'source' LIMIT 1")
        self.supersession_reasons: dict[str, str] = dict(
            ledger.fetch_rows(_SUPERSEDED_SOURCES_QUERY) if has_superseded else ()
        )
        self.submission_times = get_submission_times(ledger)
        self.zip_times: dict[str, datetime] = dict(
            ledger.fetch_rows("SELECT zip_sha256, min(created_at) FROM submissions GROUP BY ALL")
        )
        query = f"SELECT {', '.join(Component._fields)} FROM components"
        self.components = {row[0]: Component(*row) for row in ledger.fetch_rows(query)}
        # Kept as JSON, since most commands visit few components.
        self._lineage_rows: defaultdict[str, list[str]] = defaultdict(list)
        for component_id, row in ledger.fetch_rows(
            "SELECT component, to_json(lineage) FROM lineage ORDER BY created_at, id"
        ):
            self._lineage_rows[component_id].append(row)
        self._effective_lineages: dict[Node, list[StoredLineage]] = {}
        self._alignments: defaultdict[str, list[Parents]] = defaultdict(list)
        for digest, inputs in ledger.fetch_rows("SELECT digest, inputs FROM alignments ORDER BY created_at"):
            self._alignments[digest].append(self._get_frames_parents(msgspec.json.decode(inputs)))
        self._originals: defaultdict[str, list[Node]] = defaultdict(list)
        self._import_times: dict[str, datetime] = {}
        reimport_rows = ledger.fetch_rows(_FIRST_IMPORTS_CTE + _REIMPORTS_QUERY) if sources else []
        for digest, kind, value in reimport_rows:
            if kind == "import time":
                self._import_times[digest] = datetime.fromisoformat(value)
            else:
                self._originals[digest].append(Node(kind, value))

    def add_component(self, component: Component, lineage: Lineage) -> None:
        """Add a derivation that is not committed yet."""
        self.components.setdefault(component.id, component)
        row = msgspec.structs.asdict(lineage) | {"created_at": get_utc_now()}
        self._lineage_rows[component.id].append(msgspec.json.encode(row).decode())

    def get_lineages(self, component_id: str) -> list[StoredLineage]:
        """Return every recorded derivation, oldest first."""
        # All empty classes are one component, so its lineage describes none of them.
        if (component := self.components.get(component_id)) is None or not component.size:
            return []
        return [msgspec.json.decode(row, type=StoredLineage) for row in self._lineage_rows[component_id]]

    def get_effective_lineages(self, node: Node) -> list[StoredLineage]:
        """Return the derivations of a component that can show it to be independent of rejected data."""
        if node not in self._effective_lineages:
            lineages = self.get_lineages(node.digest)
            originals = [lineage for lineage in lineages if not self._is_reimport(lineage, lineages[0])]
            self._effective_lineages[node] = select_derivations(originals, node.time)
        return self._effective_lineages[node]

    def get_derivations(self, node: Node) -> list[Parents]:
        if node.kind == "alignment":
            return self._alignments.get(node.digest, [])
        if node.kind == "component":
            return [self.get_parents(lineage) for lineage in self.get_effective_lineages(node)]
        source = self.sources.get(node.digest)
        return [[*get_input_nodes(source.inputs), *self._originals.get(node.digest, ())]] if source else []

    def get_direct_derivations(self, node: Node) -> list[Parents]:
        """Return only the direct inputs of builds, without ancestors of sources or tuning datasets."""
        lineages = self.get_lineages(node.digest) if node.kind == "component" else []
        return [self._get_direct_parents(lineage) for lineage in select_informative_lineages(lineages)]

    def get_parents(self, lineage: Lineage) -> Parents:
        tuning = (Node("source", digest) for digest in sorted(get_tuning_digests(lineage)))
        return [*self._get_direct_parents(lineage), *tuning]

    def _get_direct_parents(self, lineage: Lineage) -> Parents:
        """Return the parents, without the indirect ancestors that `inputs` also lists."""
        if self.components[lineage.component].part == FRAMES:
            return self._get_frames_parents(lineage.inputs)
        return [
            *_select_nodes("component", lineage.inputs, COMPONENT_PREFIX),
            *_select_nodes("source", lineage.inputs, _BOX_SOURCE_PREFIXES),
        ]

    def _get_frames_parents(self, inputs: Mapping[str, str]) -> Parents:
        """Return the origin of the frames, and the references of their stages."""
        if origins := _select_nodes("component", inputs, COMPONENT_PREFIX):
            # A real source that was inherited from the parent component has its digest in its key.
            direct = {key: digest for key, digest in inputs.items() if not key.endswith(f"@{digest[:8]}")}
        else:
            origins = _select_nodes("source", inputs, SYNTHETIC_PREFIX)[:1]
            origin = self.sources.get(origins[0].digest) if origins else None
            inherited = origin.inputs.values() if origin else {}.values()
            direct = {key: digest for key, digest in inputs.items() if digest not in inherited}
        return [*origins, *_select_nodes("source", direct, REAL_PREFIX)]

    def _is_reimport(self, lineage: StoredLineage, first: StoredLineage) -> bool:
        """Return whether `lineage` only reads back the bytes that the earlier derivation `first` produced."""
        if lineage.stages or first.recipe is None:
            return False
        origins = _select_nodes("source", lineage.inputs, SYNTHETIC_PREFIX)[:1]
        import_times = (self._import_times.get(origin.digest, first.created_at) for origin in origins)
        # Only a copy has derived boxes without a stage.
        return bool(first.derived) or any(time > first.created_at for time in import_times)

    def get_source(self, node: Node) -> Source | None:
        return self.sources.get(node.digest) if node.kind == "source" else None


def get_input_nodes(inputs: Mapping[str, str]) -> list[Node]:
    """Return the parents of a source or a checkpoint with these `inputs`."""
    return [
        Node("alignment" if key.startswith(_ALIGNMENT_PREFIX) else "source", digest)
        for key, digest in inputs.items()
        if not key.startswith(_UNRELATED_PREFIXES)
    ]


def _select_nodes(
    kind: Literal["source", "component"], inputs: Mapping[str, str], prefixes: str | tuple[str, ...]
) -> list[Node]:
    return [Node(kind, digest) for key, digest in inputs.items() if key.startswith(prefixes)]


class LineageEvaluator[Cause]:
    """A memoised search for why a node is unusable: the cause from `check_node` for it or an ancestor."""

    def __init__(
        self, get_derivations: Callable[[Node], list[Parents]], check_node: Callable[[Node], Cause | None]
    ) -> None:
        self._get_derivations, self._check_node = get_derivations, check_node
        self.causes: dict[Node, Cause | None] = {}

    def find_cause(self, root: Node) -> Cause | None:
        """Return the cause, or None if `root` is usable. It is iterative, since chains can be very long."""
        pending = self._collect_pending(root)
        while pending:
            pending_count = len(pending)
            for node, derivations in list(pending.items()):
                if not derivations or any(self._has_usable_parents(parents) for parents in derivations):
                    self.causes[node] = self._check_node(node)
                elif all(causes := [self._get_first_cause(parents) for parents in derivations]):
                    self.causes[node] = causes[0]
                else:
                    continue
                del pending[node]
            if len(pending) == pending_count:
                self._break_cycle(pending)
        return self.causes[root]

    def _collect_pending(self, root: Node) -> dict[Node, list[Parents]]:
        """Return the unevaluated ancestors of `root` and their derivations, in post-order."""
        visited: dict[Node, list[Parents]] = {}
        pending: dict[Node, list[Parents]] = {}
        stack = [(root, False)]
        while stack:
            node, is_expanded = stack.pop()
            if is_expanded:
                pending[node] = visited[node]
            elif node not in visited and node not in self.causes:
                visited[node] = self._get_derivations(node)
                stack.append((node, True))
                stack += [(parent, False) for parents in visited[node][::-1] for parent in parents[::-1]]
        return pending

    def _break_cycle(self, pending: dict[Node, list[Parents]]) -> None:
        """Resolve one node. A cyclic derivation proves nothing, so a rejected derivation takes precedence."""
        for node, derivations in pending.items():
            if cause := self._get_first_cause(parent for parents in derivations for parent in parents):
                self.causes[node] = cause
                break
        else:
            node = next(iter(pending))
            self.causes[node] = self._check_node(node)
        del pending[node]

    def _has_usable_parents(self, nodes: Parents) -> bool:
        return all(node in self.causes and self.causes[node] is None for node in nodes)

    def _get_first_cause(self, nodes: Iterable[Node]) -> Cause | None:
        return next((cause for node in nodes if (cause := self.causes.get(node))), None)
