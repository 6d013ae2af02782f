"""Execution of one class's stages."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from engine.geometry.canonical import break_score_ties, is_in_unit_interval
from engine.geometry.occupancy import Occupancy
from engine.geometry.views import check_views
from engine.stages import STAGES
from engine.stages.scores import rescale
from engine.submission.build.cloud_consistency import require_matching_clouds
from engine.submission.build.context import BuildContext
from engine.submission.build.parts import Part, StageCall, add_error_context
from engine.submission.build.stage_inputs import get_origin_digests, load_background_map, load_origin_boxes
from engine.submission.build.tuning_datasets import get_tuning_digests
from engine.workspace.cache import hash_boxes
from engine.workspace.components import store_component
from engine.workspace.name_resolution import Origin, SourceResolver
from guards.boxes import Boxes
from guards.errors import InputError
from ledger.sources import MAP_PREFIX, get_input_digests, merge_inputs
from ledger.submissions import PartOrigin
from recipes.schema import PartRecipe, RecipeError, Step

AUTOMATIC_RESCALE = {"op": "rescale", "automatic": True}


class StagedBoxes(NamedTuple):
    boxes: Boxes
    stages: list[dict[str, Any]]  # as executed, including defaults and the automatic rescale
    input_digests: dict[str, str]


def check_stage_order(recipe: PartRecipe) -> None:
    """Raise RecipeError if a fusion has invalid views, or follows a fusion or a copying stage."""
    for index, step in enumerate(recipe.steps):
        if views := step.parameters.get("views"):
            previous_steps = recipe.steps[:index]
            if any(
                "views" in previous.parameters or STAGES[previous.op].copies_boxes
                for previous in previous_steps
            ):
                raise RecipeError(f"{step.location}: fuse once, and before copying from another class.")
            with add_error_context(f"{step.location}.views"):
                check_views(views)


def build_class(
    context: BuildContext,
    class_name: str,
    recipe: PartRecipe,
    origin: Origin,
    recipe_name: str,
    how: PartOrigin,
) -> Part:
    boxes, stages, input_digests = run_class_stages(context, class_name, recipe, origin)
    if not recipe.stand_in_clouds and any(
        "clouds" in STAGES[step.op].injected_arguments for step in recipe.steps
    ):
        with add_error_context(recipe.location):
            for box_origin in (
                *resolve_models(context.resolver, class_name, recipe, origin),
                *_resolve_cloud_stage_donors(context.resolver, recipe, origin),
            ):
                require_matching_clouds(context, box_origin)
    if AUTOMATIC_RESCALE in stages:
        context.log.add_note(f"{class_name}'s scores left [0, 1], so they were rescaled, preserving rank.")
    component = store_component(context.workspace, class_name, boxes)
    derived_counts = boxes.count_derived(context.track.classes)
    part = Part.from_build(
        component,
        boxes,
        how,
        origin.name,
        recipe_name,
        stages=stages,
        inputs=input_digests,
        derived=derived_counts,
    )
    context.lineage.require_new_component(component, part.lineage)
    return part


def run_class_stages(
    context: BuildContext, class_name: str, recipe: PartRecipe, origin: Origin
) -> StagedBoxes:
    """Run the recipe's stages. The resulting scores are distinct and in [0, 1]."""
    boxes, input_digests = _load_input_boxes(context, class_name, recipe, origin)
    input_digests, stages = (
        merge_inputs(input_digests, get_tuning_digests(context.resolver, context.lineage, recipe)),
        [],
    )
    for step in recipe.steps:
        with add_error_context(f"{step.location} ({step.op})"):
            boxes = _run_stage(context, step, boxes, class_name, origin, input_digests)
        stages.append(step.to_dict())

    if not is_in_unit_interval(boxes.score):
        boxes = rescale(boxes)
        stages.append(AUTOMATIC_RESCALE)
    elif len(np.unique(boxes.score)) < len(boxes):
        boxes = boxes.replace_columns(score=break_score_ties(boxes.score))
    return StagedBoxes(boxes, stages, input_digests)


def _get_fusion_parameters(recipe: PartRecipe) -> dict[str, Any]:
    return next((step.parameters for step in recipe.steps if "views" in step.parameters), {})


def resolve_models(
    resolver: SourceResolver, class_name: str, recipe: PartRecipe, origin: Origin
) -> list[Origin]:
    """Return `origin`, followed by the other models that the recipe's fusion names."""
    roles = _get_fusion_parameters(recipe).get("models", ())
    models = [origin, *(resolver.resolve_model(role, class_name) for role in roles)]
    if len({model.name for model in models}) < len(models):
        raise InputError(f"a source is blended twice. Leave '{origin.name}' and repeats out of `models`.")
    return models


def _resolve_cloud_stage_donors(resolver: SourceResolver, recipe: PartRecipe, origin: Origin) -> list[Origin]:
    """Return the origins of the boxes that are copied in before the last stage that reads the clouds."""
    last_cloud_index = max(
        i for i, step in enumerate(recipe.steps) if "clouds" in STAGES[step.op].injected_arguments
    )
    copying_steps = (step for step in recipe.steps[:last_cloud_index] if STAGES[step.op].copies_boxes)
    return [resolve_donor(resolver, step.parameters["donor"], origin)[0] for step in copying_steps]


def _load_input_boxes(
    context: BuildContext, class_name: str, recipe: PartRecipe, origin: Origin
) -> tuple[Boxes, dict[str, str]]:
    """Return the input boxes and digests. For a fusion, these cover every model in every view."""
    with add_error_context(recipe.location):
        models, views = (
            resolve_models(context.resolver, class_name, recipe, origin),
            _get_fusion_parameters(recipe).get("views", [None]),
        )
        input_digests: dict[str, str] = {}
        for model in models:
            input_digests = merge_inputs(
                input_digests, get_origin_digests(context.lineage, context.frames, model, class_name)
            )
        members = [load_origin_boxes(context, model, class_name, view) for model in models for view in views]
    return Boxes.from_views(members), input_digests


def _run_stage(
    context: BuildContext,
    step: Step,
    boxes: Boxes,
    class_name: str,
    origin: Origin,
    input_digests: dict[str, str],
) -> Boxes:
    """Run one stage through the cache, and add the digests of its inputs to `input_digests`."""
    stage = STAGES[step.op]
    if stage.reorders and boxes.appended.any():
        raise InputError(
            "this could rank appended boxes above the others. Run it before 'append', from the source."
        )
    call = StageCall.from_step(stage, step, context)
    key = [step.to_dict(), context.track, hash_boxes(boxes), call.input_digests]
    for argument, kind in stage.named_inputs.items():
        if kind is Occupancy:
            call.arguments[argument] = occupancy = _load_map_argument(
                context, step.parameters[argument], class_name, input_digests
            )
            key.append(occupancy.digest)
        else:
            call.arguments[argument] = donor = _load_donor_boxes(
                context, step.parameters[argument], class_name, origin, input_digests
            )
            key.append(hash_boxes(donor))
    input_digests |= call.input_digests
    return context.cache.get_boxes(key, partial(stage.run, boxes, **call.arguments))


def _load_map_argument(
    context: BuildContext, role: str, class_name: str, input_digests: dict[str, str]
) -> Occupancy:
    source = context.resolver.resolve_real_source(role, class_name)
    input_digests |= merge_inputs(
        input_digests, {MAP_PREFIX + source.name: source.digest} | get_input_digests(source)
    )
    return load_background_map(context, source)


def resolve_donor(resolver: SourceResolver, donor_reference: str, origin: Origin) -> tuple[Origin, str]:
    """Return a donor's origin and class. `Class` refers to `origin`, and `SOURCE/Class` to SOURCE."""
    role, _, class_name = donor_reference.rpartition("/")
    class_name = resolver.track.resolve_class(class_name)
    return resolver.resolve_model(role, class_name) if role else origin, class_name


def _load_donor_boxes(
    context: BuildContext,
    donor_reference: str,
    target_class: str,
    origin: Origin,
    input_digests: dict[str, str],
) -> Boxes:
    origin, class_name = resolve_donor(context.resolver, donor_reference, origin)
    if class_name == target_class and not donor_reference.rpartition("/")[0]:
        raise InputError(
            f"{target_class} cannot be its own donor. Name another class, or SOURCE/{target_class}."
        )
    input_digests |= merge_inputs(
        input_digests, get_origin_digests(context.lineage, context.frames, origin, class_name)
    )
    boxes = load_origin_boxes(context, origin, class_name)
    # The `appended` flag applies only to the donor's ranking.
    boxes = boxes.replace_columns(appended=np.zeros(len(boxes), bool))
    if class_name == target_class:
        return boxes
    return boxes.replace_columns(donor=np.full(len(boxes), context.track.classes.index(class_name), np.int16))
