"""`engine tune`: search on one split, confirm on another, write the recipe and queue its changes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from engine.experiments.analysis.evaluation_split import EvaluationSplit, open_evaluation_split
from engine.experiments.analysis.evaluator import SplitEvaluator
from engine.experiments.analysis.frame_overlap import find_shared_frames
from engine.experiments.analysis.label_plausibility import check_label_plausibility
from engine.experiments.analysis.parameter_grid import ParameterRanges
from engine.experiments.analysis.storage import AnalysisResult, assign_analysis_id, insert_analysis
from engine.experiments.analysis.subject import AnalysisSubject, resolve_subject
from engine.experiments.tuning.class_tuning import ClassTuning, SearchOptions, tune_class
from engine.experiments.tuning.grid import GridSearch
from engine.geometry.views import View
from engine.submission.build.pipeline import Pipeline
from engine.submission.build.recipe_files import (
    require_new_recipe_path,
    write_numbered_recipe_with_rollback,
    write_recipe_with_rollback,
)
from engine.utils.arguments import to_name_list
from engine.workspace.workspace import Workspace
from guards.errors import GuardError, InputError, format_count, format_truncated_list
from ledger.analyses import SplitUse
from ledger.hypotheses import Hypothesis, add_hypothesis
from ledger.sources import merge_inputs


class TuningResult(AnalysisResult, frozen=True, kw_only=True):
    confirm: str
    blocks: int  # number of time blocks in the confirming split
    classes: dict[str, ClassTuning]
    recipe: str | None  # path of the written recipe; None if no class improved
    queued: list[Hypothesis]


@dataclass(frozen=True)
class TuningOptions:
    classes: Sequence[str]
    search: SearchOptions
    output_path: str | Path | None
    should_queue: bool
    block_s: float | None
    device: str


class _TuningRun(NamedTuple):
    """A finished search, before anything is written."""

    result: TuningResult
    recipe_text: str | None  # None if no class improved
    hypotheses: list[Hypothesis]
    splits: list[SplitUse]
    inputs: dict[str, str]


def tune(
    workspace: Workspace,
    subject: str | Path,
    split: str,
    confirm: str,
    *,
    classes: Sequence[str] = (),
    vary: ParameterRanges | None = None,
    views: Sequence[View] = (),
    models: Sequence[str] = (),
    out: str | Path | None = None,
    queue: bool = True,
    block_s: float | None = None,
    device: str = "auto",
) -> TuningResult:
    """Tune on `split` and confirm on `confirm`.

    Without `vary`, search the default stages, including blends of `views` of the source and of `models`.
    """
    search_options = SearchOptions(
        GridSearch(vary) if vary else None, to_name_list(views), to_name_list(models)
    )
    options = TuningOptions(classes, search_options, out, queue, block_s, device)
    require_new_recipe_path(out)
    return _store_tuning(workspace, _tune_classes(workspace, subject, split, confirm, options), options)


def _tune_classes(
    workspace: Workspace, subject: str | Path, split: str, confirm: str, options: TuningOptions
) -> _TuningRun:
    with (
        open_evaluation_split(workspace, split, options.device) as search_split,
        open_evaluation_split(workspace, confirm, options.device) as confirm_split,
    ):
        evaluator = SplitEvaluator(search_split, options.block_s)
        confirm_evaluator = SplitEvaluator(
            confirm_split, options.block_s, _find_near_duplicate_frames(confirm_split, search_split)
        )
        resolved_subject = resolve_subject(search_split, subject)
        initial_pipelines = _get_tunable_pipelines(
            evaluator, confirm_evaluator, resolved_subject, options.classes
        )
        tuned = {
            name: tune_class(evaluator, confirm_evaluator, name, initial_pipeline, options.search)
            for name, initial_pipeline in initial_pipelines.items()
        }
    changed = {name: tuning.best for name, tuning in tuned.items() if tuning.result.gain.value > 0}
    if not changed:
        search_split.log.add_note(f"No change gained on '{confirm}', so no recipe was written.")
    heading = [
        f"'{resolved_subject.name}', tuned on '{split}'. Gains in AP on '{confirm}', with 95% intervals:"
    ]
    heading += [f"{name} {tuned[name].result.gain}" for name in changed]
    recipe_text = resolved_subject.format_updated_recipe(search_split, heading, changed)
    result = TuningResult(
        subject=resolved_subject.name,
        split=split,
        confirm=confirm,
        blocks=confirm_evaluator.block_count,
        classes={name: tuning.result for name, tuning in tuned.items()},
        recipe=None,
        queued=[],
        notes=[*dict.fromkeys(search_split.log.notes + confirm_split.log.notes)],
    )
    return _TuningRun(
        result,
        recipe_text if changed else None,
        [hypothesis for name in changed for hypothesis in tuned[name].hypotheses],
        [search_split.to_split_use(fitted=True), confirm_split.to_split_use()],
        merge_inputs(search_split.log.input_digests, confirm_split.log.input_digests),
    )


def _store_tuning(workspace: Workspace, run: _TuningRun, options: TuningOptions) -> TuningResult:
    """Write the recipe, then store the analysis and its hypotheses in one transaction."""
    hypotheses = run.hypotheses if options.should_queue else []
    with (
        _write_tuned_recipe(workspace, run.recipe_text, options) as recipe_path,
        workspace.database.write() as ledger,
    ):
        result = assign_analysis_id(ledger, run.result)
        queued = [
            add_hypothesis(ledger, replace(hypothesis, analysis_id=result.analysis))
            for hypothesis in hypotheses
        ]
        result = replace(result, queued=queued, recipe=str(recipe_path) if recipe_path else None)
        insert_analysis(ledger, "tune", result, run.splits, run.inputs)
    return result


@contextmanager
def _write_tuned_recipe(
    workspace: Workspace, text: str | None, options: TuningOptions
) -> Iterator[str | Path | None]:
    """Write the recipe, if any, and yield its path. Undo the write if the block raises an exception."""
    if text is None:
        yield None
    elif options.output_path:
        with write_recipe_with_rollback(options.output_path, text):
            yield options.output_path
    else:
        with write_numbered_recipe_with_rollback(workspace.root / "recipes", "tuned", text) as path:
            yield path


def _find_near_duplicate_frames(confirm_split: EvaluationSplit, search_split: EvaluationSplit) -> set[str]:
    """Return the confirming frames within 1 s of a search frame.

    Raise GuardError if the splits share a frame, or if over half of the confirming frames are that close.
    """
    same_frames, near_frames = find_shared_frames(
        confirm_split.context.workspace,
        confirm_split.context.gate,
        confirm_split.dataset.source,
        search_split.dataset.source,
    )
    near_frames = [frame for frame in near_frames if frame in confirm_split.frame_ids]
    if same_frames or 2 * len(near_frames) > len(confirm_split.frame_ids):
        cause = (
            f"shares frames with '{search_split.name}': {format_truncated_list(same_frames)}"
            if same_frames
            else f"has {len(near_frames)} frames within a second of those of '{search_split.name}'"
        )
        raise GuardError(
            f"'{confirm_split.name}' {cause}. It is not an independent confirmation. Split the recording "
            "into two time intervals with `engine dataset split --seconds`."
        )
    if near_frames:
        confirm_split.log.add_note(
            f"Left out: {format_count(len(near_frames), 'frame')} of '{confirm_split.name}', "
            f"within 1 s of '{search_split.name}'."
        )
    return set(near_frames)


def _get_tunable_pipelines(
    evaluator: SplitEvaluator,
    confirm_evaluator: SplitEvaluator,
    subject: AnalysisSubject,
    requested: Sequence[str],
) -> dict[str, Pipeline]:
    """Return the initial pipeline of each tunable class. Raise if a requested class is not tunable."""
    eval_split, initial_pipelines = evaluator.eval_split, {}
    for class_name in eval_split.select_classes(requested):
        if class_name in eval_split.context.frozen_classes:
            cause: str | None = (
                f"it is frozen ({eval_split.context.frozen_classes[class_name]}). "
                f"Run `engine unfreeze {class_name}`."
            )
        elif not len(confirm_evaluator.truth[class_name]):
            cause = f"'{confirm_evaluator.eval_split.name}' has no label to confirm it on."
        elif (initial_pipeline := subject.get_pipeline(eval_split, class_name)).origin is None:
            cause = f"it is empty in '{subject.name}'."
        else:
            cause = check_label_plausibility(eval_split, class_name) or check_label_plausibility(
                confirm_evaluator.eval_split, class_name
            )
            cause = cause or initial_pipeline.describe_name_conflict(eval_split.resolver.config, class_name)
        if cause and requested:
            raise InputError(f"{class_name} cannot be tuned: {cause}")
        if cause:
            eval_split.log.add_note(f"{class_name} was not tuned: {cause}")
        else:
            initial_pipelines[class_name] = initial_pipeline
    return initial_pipelines
