"""A submission's dependencies according to its lineage: real data, training data and untraced sources."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime

import msgspec

from engine.report.accesses import FrameSpan
from engine.workspace.config import Config
from ledger.components import Lineage, get_lineages
from ledger.inheritance import get_submission_times, select_derivations
from ledger.sources import (
    COMPONENT_PREFIX,
    CONFIRMED_PREFIX,
    FITTED_PREFIX,
    REAL_PREFIX,
    TRAINING_PREFIX,
    Source,
    find_sources_by_digests,
    get_source_files,
)
from ledger.submissions import Submission
from ledger.transaction import Transaction

_TEST_PREFIX = "test:"
_USE_BY_PREFIX = {
    FITTED_PREFIX: "stage parameters were fitted on it",
    CONFIRMED_PREFIX: "tuned stages were confirmed on it",
}
_PartsByKey = defaultdict[str, dict[str, None]]  # an ordered set of parts, by use or by lineage gap


class SourceDependency(msgspec.Struct, frozen=True):
    source: str
    digest: str
    frames: FrameSpan | None  # None for a source of another workspace
    uses: dict[str, list[str]]  # the parts that each use affects


class SubmissionProvenance(msgspec.Struct, frozen=True):
    real: list[SourceDependency] = []
    training: list[SourceDependency] = []  # synthetic
    statements: list[str] = []  # the disclosure sentences stored with its sources
    untraced: dict[str, list[str]] = {}  # each gap in the lineage, and the parts that it affects


def collect_provenance(ledger: Transaction, config: Config, submission: Submission) -> SubmissionProvenance:
    collector, created_at = _ProvenanceCollector(ledger, config), get_submission_times(ledger)[submission.id]
    for part, component in submission.parts.items():
        if component.size:  # all empty classes share one component, so its lineage is not specific
            collector.add_part(part, list(_iter_lineages(ledger, component.id, created_at, set())))
    return collector.build_provenance()


def _iter_lineages(
    ledger: Transaction, component_id: str, created_at: datetime, visited: set[str]
) -> Iterator[Lineage]:
    """Yield the lineages of a component and, recursively, of its parent components."""
    visited.add(component_id)
    for lineage in select_derivations(get_lineages(ledger, component_id), created_at):
        yield lineage
        for key, parent in lineage.inputs.items():
            if key.startswith(COMPONENT_PREFIX) and parent not in visited:
                yield from _iter_lineages(ledger, parent, created_at, visited)


class _ProvenanceCollector:
    """An accumulator of the sources that a submission's parts depend on."""

    def __init__(self, ledger: Transaction, config: Config) -> None:
        self._ledger, self._config = ledger, config
        self._sources: dict[str, Source | None] = {}  # this and the next three are keyed by digest
        self._names: dict[str, str] = {}
        self._real: dict[str, _PartsByKey] = defaultdict(lambda: defaultdict(dict))
        self._training: dict[str, _PartsByKey] = defaultdict(lambda: defaultdict(dict))
        self._untraced: _PartsByKey = defaultdict(dict)
        self._statements: dict[str, None] = {}

    def add_part(self, part: str, lineages: list[Lineage]) -> None:
        inputs = dict.fromkeys(pair for lineage in lineages for pair in lineage.inputs.items())
        for lineage in lineages:
            if lineage.recipe is None:
                gap = f"The imported zip '{lineage.source}' carries no record of its training or its making"
                self._untraced[gap][part] = None
        sources = [
            source for key, digest in inputs if ":" in key and (source := self._find_source(key, digest))
        ]
        for source in sources:
            self._add_source(part, source)
        for key, digest in inputs:
            if key.startswith(REAL_PREFIX):
                for use in self._describe_uses(part, digest, lineages, sources):
                    self._real[digest][use][part] = None
            elif key.startswith(_TEST_PREFIX):
                self._real[digest]["inference or post-processing"][part] = None
            elif key.startswith(TRAINING_PREFIX):
                self._training[digest]["trained the detector"][part] = None

    def build_provenance(self) -> SubmissionProvenance:
        return SubmissionProvenance(
            self._build_dependencies(self._real),
            self._build_dependencies(self._training),
            list(self._statements),
            {gap: list(parts) for gap, parts in self._untraced.items()},
        )

    def _find_source(self, key: str, digest: str) -> Source | None:
        # A real split is disclosed without its parent.
        if key.startswith((COMPONENT_PREFIX, "part of real:")):
            return None
        if digest not in self._sources:
            self._sources[digest] = source = next(iter(find_sources_by_digests(self._ledger, [digest])), None)
            self._names[digest] = source.name if source else key.partition(":")[2]
        return self._sources[digest]

    def _add_source(self, part: str, source: Source) -> None:
        training = source.details.training or {}
        sentences = [*source.disclosure, *training.get("disclosure", ())]
        self._statements |= dict.fromkeys(sentences)
        if gap := _describe_lineage_gap(source):
            self._untraced[gap][part] = None
        if validation := training.get("plan", {}).get("validation"):
            name, digest = validation
            if (split := self._find_source(REAL_PREFIX + name, digest)) is None:
                gap = f"'{source.name}' was validated on '{name}', which is not here and may be real"
                self._untraced[gap][part] = None
            elif split.kind == "real":
                self._real[digest][f"validated '{source.name}' during its training"][part] = None

    def _describe_uses(
        self, part: str, digest: str, lineages: list[Lineage], sources: list[Source]
    ) -> list[str]:
        keys = [key for lineage in lineages for key, value in lineage.inputs.items() if value == digest]
        uses = [use for prefix, use in _USE_BY_PREFIX.items() if any(key.startswith(prefix) for key in keys)]
        dependents = [source for source in sources if digest in source.inputs.values()]
        # Name the detector only if its training data is in another workspace.
        uses += [
            f"shaped the synthetic data '{source.name}'"
            for source in dependents
            if source.kind == "synthetic"
        ] or [
            f"shaped the training data of '{source.name}'"
            for source in dependents
            if source.kind == "detector"
        ]
        uses += [
            f"reference of the stage {stage['op']}"
            for lineage in lineages
            for stage in lineage.stages
            for key, role in stage.items()
            if key != "op" and isinstance(role, str) and digest in lineage.inputs.values()
            if self._names[digest] in (role, self._config.resolve_role(role, part))
        ]
        return uses or ["an input of its stages"]

    def _build_dependencies(self, uses_by_digest: dict[str, _PartsByKey]) -> list[SourceDependency]:
        return [
            SourceDependency(
                self._names[digest],
                digest,
                self._get_frame_span(digest),
                {use: [*parts] for use, parts in uses.items()},
            )
            for digest, uses in uses_by_digest.items()
        ]

    def _get_frame_span(self, digest: str) -> FrameSpan | None:
        source = self._sources[digest]
        return (
            FrameSpan.from_names(file.key for file in get_source_files(self._ledger, source))
            if source
            else None
        )


def _describe_lineage_gap(source: Source) -> str | None:
    """Describe the provenance that is missing from an imported source, or return None if none is."""
    if source.kind == "detections":
        return f"The imported detections '{source.name}' carry no record of what their model was trained on"
    if source.kind == "detector" and source.details.training is None:
        return f"The imported detector '{source.name}' carries no record of what it was trained on"
    if source.kind == "synthetic" and not source.inputs and source.made_by is None:
        return f"The imported synthetic frames '{source.name}' carry no record of real data that shaped them"
    return None
