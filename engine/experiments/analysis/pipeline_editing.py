"""Insertion, update and removal of one stage of a pipeline."""

from dataclasses import replace
from typing import Any

from engine.stages import STAGES
from engine.submission.build.pipeline import Pipeline
from guards.errors import InputError
from guards.track import Track
from recipes.loader import load_step

DEFAULT_STAGE_ORDER = (
    "threshold", "fuse", "blend", "nms", "keep_both", "recentre", "resize",
    "background", "demote_size", "demote_points", "rerank", "append", "rescale",
)  # fmt: skip


def get_stage_parameters(pipeline: Pipeline, op: str) -> dict[str, Any]:
    """Return the parameters of the last `op` stage, or an empty dict if there is none."""
    return next((step.parameters for step in reversed(pipeline.steps) if step.op == op), {})


def with_stage(pipeline: Pipeline, track: Track, op: str, **parameters: Any) -> Pipeline:
    """Update the last `op` stage, or insert one in the default order.

    Omitted parameters keep their values. `blend` and `fuse` replace each other, keeping `views` and `iou`.
    """
    steps, equivalent_ops = list(pipeline.steps), {"fuse", "blend"} if op in ("fuse", "blend") else {op}
    inherited = get_stage_parameters(pipeline, op)
    for other in (existing for existing in steps if existing.op in equivalent_ops - {op}):
        if other.parameters.get("models"):
            raise InputError(
                f"{pipeline.recipe.location} blends several models, which 'fuse' cannot. Vary 'blend'."
            )
        inherited = {key: other.parameters[key] for key in ("views", "iou")}
    step = load_step({"op": op, **inherited, **parameters}, pipeline.recipe.location, track, STAGES)
    if indices := [index for index, existing in enumerate(steps) if existing.op in equivalent_ops]:
        steps[indices[-1]] = replace(step, again=steps[indices[-1]].again)
    else:
        later_ops = DEFAULT_STAGE_ORDER[DEFAULT_STAGE_ORDER.index(op) :] if op in DEFAULT_STAGE_ORDER else ()
        steps.insert(
            next((index for index, existing in enumerate(steps) if existing.op in later_ops), len(steps)),
            step,
        )
    return pipeline.with_steps(steps)


def remove_stage(pipeline: Pipeline, stage_index: int) -> Pipeline:
    return pipeline.with_steps(step for index, step in enumerate(pipeline.steps) if index != stage_index)
