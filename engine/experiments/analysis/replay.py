"""Replay of a submission's classes on a split, from their lineage."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from engine.experiments.analysis.split_detections import SplitDetections
from engine.geometry.views import View
from engine.stages import STAGES
from engine.submission.build.class_part import run_class_stages
from engine.submission.build.context import BuildContext
from engine.submission.build.pipeline import Pipeline
from engine.submission.build.stage_inputs import get_origin_digests
from engine.workspace.name_resolution import MODEL_KINDS
from guards.boxes import Boxes
from guards.errors import InputError
from ledger.components import Lineage, get_lineages
from ledger.sources import COMPONENT_PREFIX, MAP_PREFIX, Source
from ledger.submissions import Submission
from recipes.loader import load_step
from recipes.schema import PartRecipe

_FRAME_INDEPENDENT_PREFIXES = ("detections:", "detector:", COMPONENT_PREFIX, MAP_PREFIX)


class ReplayResult(NamedTuple):
    pipeline: Pipeline
    boxes: Boxes


class SplitBoxProvider:
    """Boxes on a split: those imported for it, and those of submissions, which are replayed.

    Replay is recursive, because a submission's stages can read another submission.
    """

    def __init__(self, context: BuildContext, detections: SplitDetections) -> None:
        self.context = replace(context, boxes=self)
        self._detections = detections
        self._results: dict[str, ReplayResult] = {}  # by component id
        self._in_progress: set[str] = set()

    def load_imported_boxes(self, source: Source, class_name: str, view: View | None) -> Boxes:
        return self._detections.load_boxes(source.name, class_name, view)

    def load_submitted_boxes(self, submission: Submission, class_name: str) -> Boxes:
        return self.replay_class(submission, class_name).boxes

    def replay_class(self, submission: Submission, class_name: str) -> ReplayResult:
        location = f"{class_name} of '{submission.name}'"
        if class_name not in submission.parts:
            raise InputError(f"{location} could not be read. Use another submission.")
        component = submission.parts[class_name]
        if self._detections.has_source(submission.name):
            boxes = self._detections.load_boxes(submission.name, class_name)
            return ReplayResult(Pipeline(submission, PartRecipe(location)), boxes)
        if not component.size:
            return ReplayResult(Pipeline(None, PartRecipe(location)), Boxes.create_empty())
        if component.id in self._in_progress:
            raise InputError(f"{location} has a cyclic lineage.")
        if component.id not in self._results:
            self._in_progress.add(component.id)
            try:
                self._results[component.id] = self._replay_first_lineage(submission, class_name, location)
            finally:
                self._in_progress.remove(component.id)
        pipeline, boxes = self._results[component.id]
        digests = get_origin_digests(self.context.lineage, self.context.frames, submission, class_name)
        return ReplayResult(pipeline.with_lineage_datasets(digests), boxes)

    def _replay_first_lineage(self, submission: Submission, class_name: str, location: str) -> ReplayResult:
        """Replay the component's first lineage that can run on this split."""
        with self.context.workspace.database.read() as ledger:
            lineages = get_lineages(ledger, submission.parts[class_name].id)
        errors = []
        for lineage in lineages:
            try:
                if lineage.recipe is None:
                    boxes = self._detections.load_boxes(lineage.source, class_name)
                    return ReplayResult(Pipeline(submission, PartRecipe(location)), boxes)
                return _replay_stages(self.context, lineage, class_name, location)
            except InputError as error:
                errors.append(error)
        raise errors[0]


def _replay_stages(context: BuildContext, lineage: Lineage, class_name: str, location: str) -> ReplayResult:
    origin = context.resolver.find_origin(lineage.source)
    stale_source_error = InputError(
        f"{location} was built from a source that has since been superseded or rebound, so it "
        "cannot be replayed. Analyse a recipe instead."
    )
    if origin is None or (isinstance(origin, Source) and origin.kind not in MODEL_KINDS):
        raise stale_source_error
    stages = [stage for stage in lineage.stages if "automatic" not in stage]
    steps = tuple(load_step(stage, location, context.track, STAGES) for stage in stages)
    recipe = PartRecipe(location, lineage.source, steps)
    result = run_class_stages(context, class_name, recipe, origin)
    if _get_source_digests(result.input_digests) != _get_source_digests(lineage.inputs):
        raise stale_source_error
    context.log.add_input_digests(result.input_digests)
    return ReplayResult(Pipeline(origin, recipe), result.boxes)


def _get_source_digests(inputs: Mapping[str, str]) -> set[str]:
    return {digest for key, digest in inputs.items() if key.startswith(_FRAME_INDEPENDENT_PREFIXES)}
