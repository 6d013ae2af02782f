"""Grid search over the stage parameters given with `--vary`."""

from collections.abc import Iterator
from typing import Any

import msgspec

from engine.experiments.analysis.evaluator import SplitEvaluator
from engine.experiments.analysis.parameter_grid import ParameterGrid, ParameterRanges
from engine.experiments.analysis.pipeline_editing import with_stage
from engine.submission.build.pipeline import Pipeline
from engine.utils.parallel import with_progress
from guards.errors import InputError


class Setting(msgspec.Struct, frozen=True):
    values: dict[str, Any]
    ap: float


class GridSearch:
    def __init__(self, vary: ParameterRanges) -> None:
        self._grid = ParameterGrid(vary, "boxes")

    def evaluate_settings(
        self, evaluator: SplitEvaluator, class_name: str, initial_pipeline: Pipeline
    ) -> list[tuple[Setting, Pipeline]]:
        """Return the settings and their pipelines by descending AP. Ties keep the input order."""
        for op in self._grid.ops:
            if sum(step.op == op for step in initial_pipeline.steps) > 1:
                raise InputError(f"{class_name} has more than one '{op}', so --vary is ambiguous.")
        # Building the list validates every value before the slow evaluation.
        candidates = list(self._iter_pipelines(evaluator, initial_pipeline))
        scored, errors = [], []
        for values, pipeline in with_progress(candidates, len(candidates), f"Sweeping {class_name}"):
            try:
                scored.append((Setting(values, evaluator.compute_hits(class_name, pipeline).ap), pipeline))
            except InputError as error:  # such as a lower limit above an upper one
                errors.append(error)
        if not scored:
            raise errors[0]
        if errors:
            evaluator.eval_split.log.add_note(
                f"{len(errors):,} settings for {class_name} could not run. The first: {errors[0]}"
            )
        return sorted(scored, key=lambda pair: -pair[0].ap)

    def _iter_pipelines(
        self, evaluator: SplitEvaluator, initial_pipeline: Pipeline
    ) -> Iterator[tuple[dict[str, Any], Pipeline]]:
        for values, stages in self._grid:
            pipeline = initial_pipeline
            for op, parameters in stages.items():
                pipeline = with_stage(pipeline, evaluator.eval_split.track, op, **parameters)
            yield values, pipeline
