"""`engine audit recipe`: each stage's effect on AP in isolation, by ablation and cumulatively."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from engine.experiments.analysis.bootstrap import Gain
from engine.experiments.analysis.evaluation_split import open_evaluation_split
from engine.experiments.analysis.evaluator import SplitEvaluator
from engine.experiments.analysis.pipeline_editing import remove_stage
from engine.experiments.analysis.storage import AnalysisResult, store_analysis
from engine.experiments.analysis.subject import resolve_subject
from engine.submission.build.pipeline import Pipeline
from engine.workspace.workspace import Workspace

_MIN_AP_LOSS = 0.001


class StageAudit(msgspec.Struct, frozen=True, kw_only=True):
    stage: dict[str, Any]
    alone: float  # AP gain of this stage alone over the source's boxes
    left_out: Gain  # AP gain from removing this stage
    cumulative: float  # AP after this stage
    boxes: int  # box count after this stage
    found: int  # true positives after this stage
    hurts: bool


class ClassAudit(msgspec.Struct, frozen=True, kw_only=True):
    source: str | None
    labels: int
    source_ap: float
    source_boxes: int
    source_found: int
    ap: float
    stages: list[StageAudit]


class RecipeAuditResult(AnalysisResult, frozen=True, kw_only=True):
    classes: dict[str, ClassAudit]


def audit_recipe(
    workspace: Workspace,
    recipe: str | Path,
    split: str,
    *,
    classes: Sequence[str] = (),
    block_s: float | None = None,
    device: str = "auto",
) -> RecipeAuditResult:
    """Audit the stages of `recipe`, or those that a submission of that name was built with."""
    with open_evaluation_split(workspace, split, device) as eval_split:
        class_names, resolved_subject, evaluator = (
            eval_split.select_classes(classes),
            resolve_subject(eval_split, recipe),
            SplitEvaluator(eval_split, block_s),
        )
        results = {
            class_name: _audit_class(
                evaluator, class_name, resolved_subject.get_pipeline(eval_split, class_name)
            )
            for class_name in class_names
        }
    result = RecipeAuditResult(
        subject=resolved_subject.name, split=split, classes=results, notes=eval_split.log.notes
    )
    return store_analysis(
        workspace, "audit recipe", result, [eval_split.to_split_use()], eval_split.log.input_digests
    )


def _audit_class(evaluator: SplitEvaluator, class_name: str, pipeline: Pipeline) -> ClassAudit:
    steps = pipeline.steps
    cumulative_hits = [
        evaluator.compute_hits(class_name, pipeline.with_steps(steps[:step_count]))
        for step_count in range(len(steps) + 1)
    ]
    source_hits, final_hits, stages = cumulative_hits[0], cumulative_hits[-1], []
    for index, stage in enumerate(pipeline.stages):
        before, after = cumulative_hits[index : index + 2]
        isolated_gain = (
            evaluator.compute_hits(class_name, pipeline.with_steps([steps[index]])).ap - source_hits.ap
        )
        ablation_gain = evaluator.estimate_gain(
            class_name, final_hits, evaluator.compute_hits(class_name, remove_stage(pipeline, index))
        )
        # Two stages with the same harmful effect mask each other in a single-stage ablation.
        is_masked = (
            isolated_gain < -_MIN_AP_LOSS
            and abs(ablation_gain.value) <= _MIN_AP_LOSS
            and after.ap < source_hits.ap
        )
        stages.append(
            StageAudit(
                stage=stage,
                alone=isolated_gain,
                left_out=ablation_gain,
                cumulative=after.ap,
                boxes=len(after.frames),
                found=len(after.ranks),
                hurts=ablation_gain.value > _MIN_AP_LOSS or (is_masked and after.ap <= before.ap),
            )
        )
    return ClassAudit(
        source=pipeline.origin.name if pipeline.origin else None,
        labels=source_hits.truth_count,
        source_ap=source_hits.ap,
        source_boxes=len(source_hits.frames),
        source_found=len(source_hits.ranks),
        ap=final_hits.ap,
        stages=stages,
    )
