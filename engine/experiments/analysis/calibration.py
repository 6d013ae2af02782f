"""`engine calibrate`: a class's size and z bias, from confident boxes that match a label."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from engine.experiments.analysis.bootstrap import Gain
from engine.experiments.analysis.evaluation_split import open_evaluation_split
from engine.experiments.analysis.evaluator import SplitEvaluator
from engine.experiments.analysis.label_plausibility import check_label_plausibility
from engine.experiments.analysis.matching import match_boxes_to_labels
from engine.experiments.analysis.pipeline_editing import get_stage_parameters, with_stage
from engine.experiments.analysis.storage import AnalysisResult, store_analysis
from engine.experiments.analysis.subject import resolve_subject
from engine.submission.build.pipeline import Pipeline
from engine.submission.build.recipe_files import require_new_recipe_path, write_recipe_with_rollback
from engine.workspace.workspace import Workspace
from guards.boxes import NATIVE, Boxes
from guards.track import Track

MIN_SCORE, MIN_IOU = 0.3, 0.25
MIN_PAIRS = 20


class Bias(msgspec.Struct, frozen=True):
    """Medians over the matched pairs: label / box for sizes, and label - box for z, in metres."""

    pairs: int
    length: float
    width: float
    height: float
    dz: float
    dz_bottom: float


class ClassCalibration(msgspec.Struct, frozen=True):
    pairs: int
    bias: Bias | None = None
    stage: dict[str, Any] | None = None  # the class's `resize` stage, corrected for the bias
    gain: Gain | None = None  # on the split that it was fitted on


class CalibrationResult(AnalysisResult, frozen=True, kw_only=True):
    classes: dict[str, ClassCalibration]
    recipe: str | None  # path of the written recipe


def calibrate(
    workspace: Workspace,
    subject: str | Path,
    split: str,
    *,
    classes: Sequence[str] = (),
    out: str | Path | None = None,
    block_s: float | None = None,
    device: str = "auto",
) -> CalibrationResult:
    """Estimate each class's bias. Write the subject's recipe to `out`, with the stages that raised AP."""
    require_new_recipe_path(out)
    with open_evaluation_split(workspace, split, device) as eval_split:
        class_names, resolved_subject, evaluator = (
            eval_split.select_classes(classes),
            resolve_subject(eval_split, subject),
            SplitEvaluator(eval_split, block_s),
        )
        results, changed = {}, {}
        for class_name in class_names:
            pipeline = resolved_subject.get_pipeline(eval_split, class_name)
            result, fitted_pipeline = _calibrate_class(evaluator, class_name, pipeline)
            results[class_name] = result
            if fitted_pipeline is None or result.gain is None:
                continue
            is_frozen = class_name in eval_split.context.frozen_classes
            cause = (
                "it is frozen."
                if is_frozen
                else pipeline.describe_name_conflict(eval_split.resolver.config, class_name)
            )
            if result.gain.value > 0 and not cause:
                changed[class_name] = fitted_pipeline
            elif out:
                eval_split.log.add_note(f"{class_name} is unchanged: {cause or 'the stage gained nothing.'}")

    text = resolved_subject.format_updated_recipe(
        eval_split, [f"'{resolved_subject.name}', calibrated on '{split}'."], changed
    )
    calibration = CalibrationResult(
        subject=resolved_subject.name,
        split=split,
        classes=results,
        recipe=str(out) if out else None,
        notes=eval_split.log.notes,
    )
    with write_recipe_with_rollback(out or None, text):
        return store_analysis(
            workspace,
            "calibrate",
            calibration,
            [eval_split.to_split_use(fitted=True)],
            eval_split.log.input_digests,
        )


def _calibrate_class(
    evaluator: SplitEvaluator, class_name: str, pipeline: Pipeline
) -> tuple[ClassCalibration, Pipeline | None]:
    """Return the class's bias and, if a `resize` stage can be fitted, the pipeline with that stage."""
    eval_split = evaluator.eval_split
    bias = estimate_bias(evaluator.compute_boxes(class_name, pipeline), evaluator.truth[class_name])
    if cause := check_label_plausibility(eval_split, class_name):
        eval_split.log.add_note(f"{class_name} has no stage: {cause}")
    elif bias is None or bias.pairs < MIN_PAIRS:
        eval_split.log.add_note(f"{class_name} has no stage: a fit needs {MIN_PAIRS} matched pairs.")
    else:
        fitted = correct_bias(pipeline, bias, eval_split.track).with_tuning_datasets([eval_split.pinned_name])
        gain = evaluator.estimate_gain(
            class_name,
            evaluator.compute_hits(class_name, pipeline),
            evaluator.compute_hits(class_name, fitted),
        )
        stage = next(stage for stage in reversed(fitted.stages) if stage["op"] == "resize")
        return ClassCalibration(bias.pairs, bias, stage, gain), fitted
    return ClassCalibration(bias.pairs if bias else 0, bias), None


def estimate_bias(boxes: Boxes, truth: Boxes) -> Bias | None:
    """Estimate the bias from confident boxes only; false positives would dominate the medians."""
    confident = boxes.select_rows(
        (boxes.score >= MIN_SCORE) & (boxes.donor == NATIVE) & (boxes.box[:, 5] > 0)
    )
    pairs = match_boxes_to_labels(confident, truth, MIN_IOU)
    if not len(pairs.box_rows):
        return None
    predicted, labelled = confident.box[pairs.box_rows], truth.box[pairs.label_rows]
    dz = labelled[:, 2] - predicted[:, 2]
    columns = np.column_stack(
        [labelled[:, 3:6] / predicted[:, 3:6], dz, dz - (labelled[:, 5] - predicted[:, 5]) / 2]
    )
    return Bias(len(predicted), *np.median(columns, axis=0).tolist())


def correct_bias(pipeline: Pipeline, bias: Bias, track: Track, footprint_scale: float = 1.0) -> Pipeline:
    """Add or adjust the `resize` stage. `footprint_scale` additionally scales length and width."""
    parameters = get_stage_parameters(pipeline, "resize")
    factors = {
        "length": bias.length * footprint_scale,
        "width": bias.width * footprint_scale,
        "height": bias.height,
    }
    dz = parameters.get("dz", 0.0) + (bias.dz_bottom if parameters.get("about") == "bottom" else bias.dz)
    sizes = {key: round(parameters.get(key, 1.0) * factor, 3) for key, factor in factors.items()}
    return with_stage(pipeline, track, "resize", **sizes, dz=round(dz, 3) + 0.0)
