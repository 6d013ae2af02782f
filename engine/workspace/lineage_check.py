"""The check, shared by all commands, that nothing derives from data that the gate now refuses.

This module and the gate import NumPy only to read content, so that cached verdicts keep `status` fast.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from engine.workspace.access_control import load_hashes, open_gate
from engine.workspace.audit import NO_REAL_POINTS, require_allowed, require_no_real_points
from engine.workspace.frame_origins import FrameHashes, FrameOrigins, hash_frames
from engine.workspace.workspace import Workspace
from guards.errors import GuardError, InputError, LedgerError, Refusal
from guards.gate import Gate
from guards.track import FRAMES
from ledger.components import Component, Lineage, StoredLineage
from ledger.detect_outputs import DetectOutput, get_detect_outputs
from ledger.guard_log import FAILURE_PREFIX, GuardCheck, add_checks, get_check_result
from ledger.inheritance import get_tuning_digests
from ledger.lineage_graph import LineageEvaluator, LineageGraph, Node, Parents, get_input_nodes
from ledger.source_details import LocalDetectionsDetails
from ledger.sources import Source, SourceKind, get_source_files, select_training_inputs
from ledger.submissions import Submission
from ledger.transaction import get_utc_now

if TYPE_CHECKING:
    from engine.workspace.components import Content
    from guards.boxes import Boxes
    from guards.clouds import Cloud
    from guards.fingerprints import Trace

_DERIVES_FROM = "derives from"


class Cause(NamedTuple):
    """The node that failed its own check, and its error."""

    node: Node
    error: Refusal
    source_kind: SourceKind | None  # None for a component

    def format_message(self, subject: str, verb: str, *, is_model: bool) -> str:
        if self.source_kind == "real":
            return f"{subject} {verb} {self.error}"
        if self.source_kind == "synthetic":
            data = "training data" if is_model else "data"
            return f"{subject} derives from {data} that holds real points. {self.error}"
        return f"{subject} cannot be used. {self.error}"


class LineageCheck:
    """Thread-safe lineage checker. It writes its results, so it must not run inside a ledger transaction."""

    def __init__(self, workspace: Workspace, gate: Gate, notes: list[str] | None = None) -> None:
        """`notes` receives a message for each input that could not be checked."""
        self.workspace, self.gate, self.notes = workspace, gate, [] if notes is None else notes
        with workspace.database.read() as ledger:
            self.graph, self._detect_outputs = LineageGraph(ledger), get_detect_outputs(ledger)
        self._lock = threading.RLock()
        self._refusals = LineageEvaluator(self._get_derivations, self._check_node)
        self._supersessions = LineageEvaluator(self.graph.get_direct_derivations, self._get_superseded_source)
        self._unchecked: dict[Node, Refusal] = {}
        self._frames_results: dict[str, str] = {}
        self._frame_origins = FrameOrigins(workspace, self.graph)
        self._copy_derivations: dict[Node, list[Parents]] = {}

    def require_source(self, source: Source, subject: str | None = None, verb: str = _DERIVES_FROM) -> None:
        """Raise if `source` is refused. The message starts with `subject`, and `verb` names its use."""
        node = Node("source", source.digest)
        if subject is None and (cause := self.find_cause(node)) and cause.node == node:
            raise cause.error
        self._require_nodes([node], subject or f"'{source.name}'", verb, is_model=source.kind == "detector")
        self._warn_of_external_training(source.inputs, f"'{source.name}'")

    def require_inputs(self, inputs: Mapping[str, str], subject: str) -> None:
        """Raise if any of the `inputs` of a checkpoint is refused."""
        self._require_nodes(get_input_nodes(inputs), subject, _DERIVES_FROM, is_model=True)
        self._warn_of_external_training(inputs, subject)

    def require_part(self, submission: Submission, part: str) -> None:
        node = self.get_part_node(submission, part)
        self._require_component(node, part, f"'{submission.name}'")
        for lineage in self.get_allowed_lineages(submission, part):
            self._warn_of_external_training(lineage.inputs, f"'{submission.name}'")

    def require_submission(self, submission: Submission) -> None:
        for part in submission.parts:
            self.require_part(submission, part)

    def require_current(self, submission: Submission, part: str) -> None:
        """Raise if the part was built from a source that is now superseded."""
        self._require_current(submission.parts[part].id, f"{part} of '{submission.name}'")

    def require_new_component(self, component: Component, lineage: Lineage | None) -> None:
        """Check a build's result, since its bytes can have an earlier, refused derivation."""
        assert lineage is not None
        with self._lock:
            self.graph.add_component(component, lineage)
            self._supersessions.causes.pop(Node("component", component.id), None)
        self._require_component(Node("component", component.id, get_utc_now()), component.part, "this build")
        self._require_current(component.id, f"{component.part} of this build")

    def require_archive_part(self, part: str, component_id: str, sha256: str, content: Content) -> None:
        """Check a part of the zip with the hash `sha256`, recorded or not."""
        from guards.boxes import Boxes

        node = Node("component", component_id, self.graph.zip_times.get(sha256, get_utc_now()))
        self._require_component(node, part, "the zip")
        if isinstance(content, Boxes):
            self.require_boxes([content], f"{part} of the zip")
        elif component_id not in self.graph.components:
            self.require_frames(hash_frames(content), "A frame of the zip")

    def require_frames(self, hashes: FrameHashes, subject: str) -> None:
        """Raise if a frame is a copy of a derived one, and every derivation of it is refused."""
        with self._lock:
            copies = [*map(self._add_copy_node, self._frame_origins.find_origins(hashes))]
        self._require_nodes(copies, subject, _DERIVES_FROM, is_model=False)

    def require_boxes(self, boxes: Iterable[Boxes], subject: str) -> None:
        """Raise if `engine detect` wrote these boxes with a detector that is now refused."""
        if outputs := self._refused_outputs:
            import numpy as np

            from guards.box_samples import contains_sample

            rows = np.concatenate([np.empty((0, 7)), *(group.box for group in boxes)])
            for output in outputs:
                if contains_sample(rows, np.array(output.sample)):
                    self.require_inputs(output.inputs, f"{subject} holds boxes of {output.checkpoint}, which")

    def require_synthetic_frames(
        self, component: Component, clouds: Sequence[Cloud] | None, traces: Iterable[str | None], origin: str
    ) -> None:
        """Raise if the frames, or the `traces` of their inputs, hold real points.

        If `clouds` is None, the frames are loaded from the store.
        """
        check = GuardCheck(NO_REAL_POINTS, component.id, self.gate.version, "passed")
        if component.id not in self._frames_results:
            with self.workspace.database.read() as ledger:
                result = get_check_result(ledger, check)
            if result is None:
                if clouds is None and (fault := self.workspace.store.find_fault(component.object)):
                    self._add_note(f"The frames from '{origin}' could not be checked: their file is {fault}.")
                    return
                result = self._check_frames(component, clouds, traces, origin)
                self.record_verdict(check._replace(result=result))
            self._frames_results[component.id] = result
        if (result := self._frames_results[component.id]).startswith(FAILURE_PREFIX):
            raise GuardError(result.removeprefix(FAILURE_PREFIX))

    def is_allowed(self, submission: Submission) -> bool:
        causes = (self.find_cause(self.get_part_node(submission, part)) for part in submission.parts)
        return not any(cause and isinstance(cause.error, GuardError) for cause in causes)

    def find_refusals(self, submission: Submission) -> dict[str, str]:
        """Return the error message of each part that is refused, or whose real inputs cannot be checked."""
        refusals = {}
        for part in submission.parts:
            try:
                self.require_part(submission, part)
            except Refusal as error:
                refusals[part] = str(error)
        return refusals

    def get_contaminated_digests(self, submission: Submission) -> set[str]:
        """Return the digests refused for real points, among the parts and the sources checked so far."""
        parts = {self.get_part_node(submission, part) for part in submission.parts}
        return {
            node.digest
            for node, cause in self._refusals.causes.items()
            if (node in parts or node.kind == "source")
            and cause
            and cause.source_kind != "real"
            and isinstance(cause.error, GuardError)
        }

    def describe_superseded(self, submission: Submission, part: str) -> list[str]:
        """Return a note for each superseded ancestor, using the allowed derivation that has the fewest."""
        reasons = self.graph.supersession_reasons
        candidates = (
            [digest for digest in dict.fromkeys(lineage.inputs.values()) if digest in reasons]
            for lineage in self.get_allowed_lineages(submission, part)
        )
        return [
            f"'{submission.name}' derives from the source '{self.graph.sources[digest].name}', which is "
            f"superseded ({reasons[digest]})."
            for digest in min(candidates, key=len, default=[])
        ]

    def get_allowed_lineages(self, submission: Submission, part: str) -> list[StoredLineage]:
        """Return the derivations of a part that have no refused parent."""
        return [
            lineage
            for lineage in self.graph.get_effective_lineages(self.get_part_node(submission, part))
            if not any(map(self.find_cause, self.graph.get_parents(lineage)))
        ]

    def get_part_node(self, submission: Submission, part: str) -> Node:
        return Node("component", submission.parts[part].id, self.graph.submission_times.get(submission.id))

    def find_cause(self, node: Node) -> Cause | None:
        with self._lock:
            return self._refusals.find_cause(node)

    def record_verdict(self, check: GuardCheck) -> None:
        """Cache a check's result in the ledger. A read-only ledger is not an error."""
        with suppress(LedgerError), self.workspace.database.write() as ledger:
            add_checks(ledger, [check])

    def _get_derivations(self, node: Node) -> list[Parents]:
        """Return the derivations of `node`. An import also depends on each frame that it copies."""
        if node in self._copy_derivations:
            return self._copy_derivations[node]
        derivations = self.graph.get_derivations(node)
        if not self._is_frames_import(node):
            return derivations
        copies = [*map(self._add_copy_node, self._frame_origins.find_import_origins(node))]
        return [[*parents, *copies] for parents in derivations]

    def _is_frames_import(self, node: Node) -> bool:
        if source := self.graph.get_source(node):
            return source.kind == "synthetic" and source.made_by is None and not source.is_split
        component = self.graph.components.get(node.digest) if node.kind == "component" else None
        if component is None or component.part != FRAMES:
            return False
        return not any(lineage.recipe for lineage in self.graph.get_effective_lineages(node))

    def _add_copy_node(self, origins: Sequence[Node]) -> Node:
        """Return a node that is allowed if any of `origins` is."""
        node = Node("copy", " ".join(origin.digest for origin in origins))
        self._copy_derivations[node] = [[origin] for origin in origins]
        return node

    def _require_component(self, node: Node, part: str, owner: str) -> None:
        if part == FRAMES:
            subject, verb = f"The frames of {owner}", "were fitted on"
        else:
            cause, lineages = self.find_cause(node), self.graph.get_effective_lineages(node)
            is_tuning = cause and any(
                cause.node.digest in get_tuning_digests(lineage) for lineage in lineages
            )
            subject, verb = f"{part} of {owner}", "was tuned on" if is_tuning else _DERIVES_FROM
        self._require_nodes([node], subject, verb, is_model=part != FRAMES and verb == _DERIVES_FROM)

    def _require_nodes(self, nodes: Iterable[Node], subject: str, verb: str, *, is_model: bool) -> None:
        for node in nodes:
            if cause := self.find_cause(node):
                raise type(cause.error)(
                    cause.format_message(subject, verb, is_model=is_model)
                ) from cause.error
        with self._lock:
            for node, error in self._unchecked.items():
                name = self.graph.sources[node.digest].name
                self._add_note(f"'{name}' could not be checked against the newest real frames. {error}")

    def _require_current(self, component_id: str, subject: str) -> None:
        if not self.graph.supersession_reasons:
            return
        with self._lock:
            source = self._supersessions.find_cause(Node("component", component_id))
        if source:
            reason = self.graph.supersession_reasons[source.digest]
            raise GuardError(
                f"{subject} was built from the source '{source.name}', which is superseded ({reason}). "
                "Build the part from a current source or, to keep it, import the same files again."
            )

    def _warn_of_external_training(self, inputs: Mapping[str, str], subject: str) -> None:
        if not self.graph.sources.keys() >= set(select_training_inputs(inputs).values()):
            self._add_note(
                f"{subject} derives from training data that is not in this workspace, so this gate could "
                "not check it."
            )

    def _add_note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def _get_superseded_source(self, node: Node) -> Source | None:
        return self.graph.get_source(node) if node.digest in self.graph.supersession_reasons else None

    @cached_property
    def _refused_outputs(self) -> list[DetectOutput]:
        return [
            output
            for output in self._detect_outputs
            if any(map(self.find_cause, get_input_nodes(output.inputs)))
        ]

    def _check_node(self, node: Node) -> Cause | None:
        """Check the node's own content. Its parents have passed."""
        source = self.graph.get_source(node)
        try:
            if source:
                self._check_source(node, source)
            elif node.kind == "component" and (lineages := self.graph.get_lineages(node.digest)):
                self._check_component(self.graph.components[node.digest], lineages)
        except Refusal as error:
            return Cause(node, error, source.kind if source else None)
        return None

    def _check_source(self, node: Node, source: Source) -> None:
        if source.kind == "real":
            require_allowed(self.workspace, self.gate, source)
        elif source.kind == "synthetic":
            try:
                require_no_real_points(self.workspace, self.gate, source)
            except (InputError, LedgerError) as error:  # the files of a large dataset may have been deleted
                self._unchecked[node] = error
        elif source.kind in ("detections", "local detections"):
            self.require_boxes(self._load_source_boxes(source), f"'{source.name}'")

    def _check_component(self, component: Component, lineages: Sequence[Lineage]) -> None:
        origin = lineages[0].source
        if component.part == FRAMES:
            self.require_synthetic_frames(component, None, (lineage.trace for lineage in lineages), origin)
        elif lineages[0].recipe is None:
            self.require_boxes(self._load_boxes([component.object]), f"'{origin}'")

    def _check_frames(
        self, component: Component, clouds: Sequence[Cloud] | None, traces: Iterable[str | None], origin: str
    ) -> str:
        """Return the result for `guard_checks`."""
        from engine.workspace.components import load_frames  # imports PyArrow
        from guards.archive import list_frame_names

        clouds = clouds or load_frames(self.workspace, component)
        try:
            for name, points in zip(list_frame_names(self.workspace.track), clouds, strict=True):
                self.gate.require_synthetic(f"{name}, from '{origin}',", points)
            hashes = load_trace(self.workspace, traces).hashes
            self.gate.require_synthetic_hashes(f"What '{origin}' was made from", hashes)
        except GuardError as error:
            return f"{FAILURE_PREFIX}{error}"
        return "passed"

    def _load_source_boxes(self, source: Source) -> Iterator[Boxes]:
        with self.workspace.database.read() as ledger:
            files = get_source_files(ledger, source)
        frame_ids = source.details.frames if isinstance(source.details, LocalDetectionsDetails) else None
        yield from self._load_boxes((file.object for file in files), frame_ids)

    def _load_boxes(self, objects: Iterable[str], frame_ids: Sequence[str] | None = None) -> Iterator[Boxes]:
        """Yield boxes lazily, since they are needed only if a detector is refused."""
        from ledger.tables import decode_boxes  # imports PyArrow

        track = self.workspace.track
        track = msgspec.structs.replace(track, test_ids=tuple(frame_ids or track.test_ids))
        for name in objects:
            yield decode_boxes(self.workspace.store.read_object(name), track)


@contextmanager
def open_lineage_check(workspace: Workspace) -> Iterator[LineageCheck]:
    with open_gate(workspace) as gate:
        yield LineageCheck(workspace, gate)


def load_trace(workspace: Workspace, objects: Iterable[str | None]) -> Trace:
    """Return the union of the stored traces. None stands for imported frames, which have no trace."""
    from guards.fingerprints import Trace

    trace = Trace()
    for name in set(filter(None, objects)):
        trace.add_hashes(load_hashes(workspace, name))
    return trace
