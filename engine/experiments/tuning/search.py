"""Greedy search that varies one stage at a time and keeps statistically supported gains."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from engine.experiments.analysis.calibration import MIN_PAIRS, correct_bias, estimate_bias
from engine.experiments.analysis.evaluator import SplitEvaluator
from engine.experiments.analysis.pipeline_editing import get_stage_parameters, remove_stage, with_stage
from engine.geometry.views import View
from engine.stages import STAGES
from engine.submission.build.pipeline import Pipeline
from engine.submission.build.stage_inputs import MIN_MAP_FRAMES

_MAX_ROUNDS = 2
_MIN_GAIN = 0.002
_CONFIDENCE = 0.6  # the interval must lie above zero, so 80% of resamples must show a gain


@dataclass
class GreedySearch:
    evaluator: SplitEvaluator
    class_name: str
    views: Sequence[View]
    models: Sequence[str]
    evaluation_count: int = 0

    def find_best(self, initial_pipeline: Pipeline) -> Pipeline:
        best, hits = initial_pipeline, self.evaluator.compute_hits(self.class_name, initial_pipeline)
        for _ in range(_MAX_ROUNDS):
            previous_best = best
            for propose in self._list_proposers(initial_pipeline):
                scored = [
                    (self.evaluator.compute_hits(self.class_name, candidate), candidate)
                    for candidate in propose(best)
                    if candidate != best
                ]
                self.evaluation_count += len(scored)
                for candidate_hits, pipeline in sorted(scored, key=lambda pair: -pair[0].ap)[:1]:
                    # Require a minimum gain: removing a no-op stage would cost an upload to measure.
                    if candidate_hits.ap - hits.ap >= _MIN_GAIN:
                        gain = self.evaluator.estimate_gain(
                            self.class_name, hits, candidate_hits, _CONFIDENCE
                        )
                        if gain.low is None or gain.low > 0:
                            best, hits = pipeline, candidate_hits
            if best == previous_best:
                break
        return best

    def _list_proposers(self, initial_pipeline: Pipeline) -> list[Callable[[Pipeline], Iterable[Pipeline]]]:
        proposers: list[Callable[[Pipeline], Iterable[Pipeline]]] = [
            self._propose_removals,
            self._make_parameter_proposer("nms", iou=(0.01, 0.1, 0.3, 0.5)),
            self._make_parameter_proposer("recentre", pad=(0.02, 0.1, 0.2, 0.3)),
            self._propose_resizes,
        ]
        source_pipeline = initial_pipeline.with_steps(())
        if self.evaluator.eval_split.run_pipeline(self.class_name, source_pipeline).appended.any():
            self.evaluator.eval_split.log.add_note(
                f"{self.class_name} starts from appended boxes, so its scores were not tuned."
            )
            return proposers
        return [
            proposers[0],
            self._propose_blends,
            *proposers[1:],
            self._propose_background_demotion,
            self._make_parameter_proposer("demote_points", min_points=(1, 3, 10, 30)),
            self._propose_size_limits,
            self._make_parameter_proposer("rerank", beta=(0.2, 0.5, 0.7, 1.0, 1.5)),
        ]

    def _set_stage(self, pipeline: Pipeline, op: str, **parameters: Any) -> Pipeline:
        return with_stage(pipeline, self.evaluator.eval_split.track, op, **parameters)

    def _make_parameter_proposer(
        self, op: str, **values: Sequence[float]
    ) -> Callable[[Pipeline], Iterable[Pipeline]]:
        ((key, choices),) = values.items()
        return lambda pipeline: (self._set_stage(pipeline, op, **{key: value}) for value in choices)

    def _propose_removals(self, pipeline: Pipeline) -> Iterator[Pipeline]:
        for index, step in enumerate(pipeline.steps):
            if STAGES[step.op].changes != "nothing":
                yield remove_stage(pipeline, index)

    def _propose_blends(self, pipeline: Pipeline) -> Iterator[Pipeline]:
        parameters = get_stage_parameters(pipeline, "blend")
        origin_name = pipeline.origin.name if pipeline.origin else None
        models = [
            *dict.fromkeys(
                model for model in (*parameters.get("models", ()), *self.models) if model != origin_name
            )
        ]
        weights = (
            [*parameters["weights"], *[1.0] * (len(models) - len(parameters["models"]))]
            if parameters.get("weights")
            else []
        )
        for iou in (0.1, 0.2, 0.3, 0.45, 0.6):
            yield self._set_stage(
                pipeline, "blend", views=self.views, models=models, weights=weights, iou=iou
            )

    def _propose_resizes(self, pipeline: Pipeline) -> Iterator[Pipeline]:
        """Yield resizes from the measured bias; AP alone is too noisy to fit four parameters."""
        bias = estimate_bias(
            self.evaluator.compute_boxes(self.class_name, pipeline), self.evaluator.truth[self.class_name]
        )
        if bias and bias.pairs >= MIN_PAIRS:
            for footprint_scale in (1.0, 0.96, 1.04, 1.08):
                yield correct_bias(pipeline, bias, self.evaluator.eval_split.track, footprint_scale)

    def _propose_background_demotion(self, pipeline: Pipeline) -> Iterator[Pipeline]:
        eval_split = self.evaluator.eval_split
        frames = get_stage_parameters(pipeline, "background").get("frames", eval_split.name)
        if frames != eval_split.name or (
            eval_split.dataset.is_real and len(eval_split.dataset.frames) >= MIN_MAP_FRAMES
        ):
            for strength in (0.5, 0.8, 0.9, 1.0):
                yield self._set_stage(pipeline, "background", frames=frames, strength=strength)

    def _propose_size_limits(self, pipeline: Pipeline) -> Iterator[Pipeline]:
        sizes = self.evaluator.truth[self.class_name].box[:, 3:6]
        if len(sizes) >= MIN_PAIRS:
            min_size, max_size = np.quantile(sizes, [0.01, 0.99], axis=0)
            for margin_factor in (1.1, 1.25):
                limits = {"min": min_size / margin_factor, "max": max_size * margin_factor}
                parameters = {
                    f"{bound}_{dimension}": round(float(np.clip(metres, 0, 100)), 2)
                    for bound, bound_sizes in limits.items()
                    for dimension, metres in zip(("length", "width", "height"), bound_sizes, strict=True)
                }
                yield self._set_stage(pipeline, "demote_size", **parameters)
