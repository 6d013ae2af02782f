"""Tuning of one class: a search on one split, and evaluation of the best pipeline on another."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import msgspec

from engine.experiments.analysis.bootstrap import Gain
from engine.experiments.analysis.evaluation_split import EvaluationSplit
from engine.experiments.analysis.evaluator import SplitEvaluator
from engine.experiments.planning.queue import HypothesisOptions, create_hypothesis
from engine.experiments.tuning.grid import GridSearch, Setting
from engine.experiments.tuning.search import GreedySearch
from engine.geometry.views import FLIPS, View, check_views
from engine.stages import STAGES
from engine.submission.build.pipeline import Pipeline
from guards.errors import InputError
from ledger.hypotheses import Hypothesis

Outcome = Literal["confirmed", "within noise", "no interval", "rejected", "nothing better"]
_MAX_REPORTED_SETTINGS = 20
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SearchOptions:
    grid: GridSearch | None
    views: Sequence[View]
    models: Sequence[str]

    def __post_init__(self) -> None:
        if self.grid and (self.views or self.models):
            raise InputError(
                "--view and --model configure the default search, which --vary replaces. Do not combine them."
            )
        check_views(self.views)


class ClassTuning(msgspec.Struct, frozen=True, kw_only=True):
    outcome: Outcome
    settings: int  # number of settings evaluated
    stages: list[dict[str, Any]]  # of the best setting
    search_gain: Gain  # optimistic, because the best setting was selected on this split
    ap_before: float  # on the confirming split
    gain: Gain
    best_settings: list[Setting] = []  # grid search only


class ClassTuningResult(NamedTuple):
    result: ClassTuning
    best: Pipeline
    hypotheses: list[Hypothesis]  # each improves AP on the confirming split


def tune_class(
    evaluator: SplitEvaluator,
    confirm_evaluator: SplitEvaluator,
    class_name: str,
    initial_pipeline: Pipeline,
    search_options: SearchOptions,
) -> ClassTuningResult:
    _log.info("Tuning %s", class_name)
    search_split, confirm_split = evaluator.eval_split, confirm_evaluator.eval_split
    if {confirm_split.name, confirm_split.pinned_name} & {*initial_pipeline.recipe.fitted_on}:
        search_split.log.add_note(
            f"{class_name}'s stages were fitted on '{confirm_split.name}', which biases the comparison."
        )
    baseline_hits = confirm_evaluator.compute_hits(class_name, initial_pipeline)
    if search_options.grid:
        ranked = search_options.grid.evaluate_settings(evaluator, class_name, initial_pipeline)
        best, setting_count, settings = (
            ranked[0][1],
            len(ranked),
            [setting for setting, _ in ranked[:_MAX_REPORTED_SETTINGS]],
        )
    else:
        views = search_options.views or _select_views(
            class_name, initial_pipeline, search_options.models, search_split, confirm_split
        )
        search = GreedySearch(evaluator, class_name, views, search_options.models)
        best, setting_count, settings = search.find_best(initial_pipeline), search.evaluation_count, []
    search_gain = evaluator.estimate_gain(
        class_name,
        evaluator.compute_hits(class_name, initial_pipeline),
        evaluator.compute_hits(class_name, best),
    )
    is_better = search_gain.value > 0
    best = (
        best.with_tuning_datasets([search_split.pinned_name], [confirm_split.pinned_name])
        if is_better
        else initial_pipeline
    )
    gain = confirm_evaluator.estimate_gain(
        class_name, baseline_hits, confirm_evaluator.compute_hits(class_name, best)
    )
    result = ClassTuning(
        outcome=_classify_outcome(gain) if is_better else "nothing better",
        settings=setting_count,
        stages=best.stages,
        search_gain=search_gain if is_better else Gain(0.0),
        ap_before=baseline_hits.ap,
        gain=gain,
        best_settings=settings,
    )
    hypotheses = [
        create_hypothesis(
            search_split.resolver, class_name, pipeline, HypothesisOptions(ap_gain, confirm_split.name, note)
        )
        for note, pipeline in _select_pipelines_to_queue(initial_pipeline, best).items()
        if (ap_gain := confirm_evaluator.compute_hits(class_name, pipeline).ap - baseline_hits.ap) > 0
    ]
    return ClassTuningResult(result, best, hypotheses)


def _select_views(
    class_name: str, initial_pipeline: Pipeline, models: Sequence[str], *eval_splits: EvaluationSplit
) -> list[View]:
    """Return the views that the pipeline fuses, or else the flips that all sources have on all frames."""
    for step in initial_pipeline.steps:
        if "views" in step.parameters:
            return list(step.parameters["views"])
    origins = [
        initial_pipeline.origin,
        *(eval_splits[0].resolver.resolve_model(model, class_name) for model in models),
    ]
    return [
        view
        for view in FLIPS
        if all(
            eval_split.has_view(origin, view) for eval_split in eval_splits for origin in origins if origin
        )
    ]


def _classify_outcome(gain: Gain) -> Outcome:
    if gain.value <= 0:
        return "rejected"
    return "no interval" if gain.low is None else "confirmed" if gain.is_significant else "within noise"


def _select_pipelines_to_queue(initial_pipeline: Pipeline, best: Pipeline) -> dict[str, Pipeline]:
    """Return the pipelines to queue, by note: `best`, and `best` without its new score stages.

    Gains from score stages transfer to the server less reliably than gains from geometry stages.
    """
    existing_ops = {step.op for step in initial_pipeline.steps}
    without_score_stages = best.with_steps(
        step for step in best.steps if step.op in existing_ops or STAGES[step.op].changes != "score"
    )
    is_distinct = without_score_stages.stages not in (best.stages, initial_pipeline.stages)
    return {"tuned": best} | (
        {"tuned, without new score stages": without_score_stages} if is_distinct else {}
    )
