"""Build planning: resolves every part first, so that recipe errors are raised before any slow work."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from engine.submission.build.class_part import build_class, check_stage_order
from engine.submission.build.context import BuildContext
from engine.submission.build.frames_part import build_frames
from engine.submission.build.frames_plan import FramesPlan
from engine.submission.build.measured_part import create_empty_part, reuse_part
from engine.submission.build.parts import Part
from engine.submission.build.recipe_resolution import ResolvedRecipe
from engine.submission.build.repeated_stages import require_no_repeats
from guards.errors import GuardError, format_truncated_list
from guards.track import FRAMES
from ledger.history import History
from ledger.submissions import PartOrigin, Submission
from recipes.schema import Recipe, RecipeError

PartBuilder = Callable[[], Part]


class BuildPlan(NamedTuple):
    base: Submission | None
    builders: dict[str, PartBuilder]  # by part


def plan_parts(context: BuildContext, recipe: Recipe, *, exact: bool) -> BuildPlan:
    resolved = ResolvedRecipe(context, recipe)
    base = resolved.base
    best_parts = {part: resolved.find_best_part(part) for part, table in recipe.parts.items() if table.best}
    unmeasured = [part for part in best_parts if best_parts[part] is None]
    if unmeasured and (exact or not recipe.fallback):
        alternative = "leave out --exact" if exact else 'add fallback = "paper" to the recipe'
        raise GuardError(
            f"The server has measured no usable {format_truncated_list(unmeasured, 10)}. Upload and `engine "
            f"record` a submission first, or {alternative} to build those parts unmeasured."
            + "".join(f"\n{note}" for note in context.log.notes)
        )
    fallback = resolved.fallback if unmeasured else None
    builders: dict[str, PartBuilder] = {}
    for part in context.track.parts:
        if best_part := best_parts.get(part):
            builders[part] = _create_constant_builder(best_part)
        elif fallback and part in unmeasured:
            builders[part] = _plan_fallback_part(context, recipe, fallback, part)
        else:
            builders[part] = _plan_part(context, resolved, part)
    return BuildPlan(base, builders)


def _create_constant_builder(part: Part) -> PartBuilder:
    return lambda: part


def _plan_fallback_part(
    context: BuildContext, recipe: Recipe, fallback: ResolvedRecipe, part: str
) -> PartBuilder:
    name, part_recipe = fallback.recipe.name, fallback.recipe.parts.get(part)
    if part_recipe and part_recipe.best:
        raise RecipeError(f"{recipe.origin}: fallback: '{name}' does not build {part}. Name one that does.")
    try:
        builder = _plan_part(context, fallback, part)
    except RecipeError as error:
        raise RecipeError(f"{part} has no measurement, so it is built as in '{name}'.\n{error}") from error
    context.log.add_note(f"{part} has no measurement, so it was built as in '{name}'.")
    return builder


def _plan_part(context: BuildContext, resolved: ResolvedRecipe, part: str) -> PartBuilder:
    pipeline, recipe_name = resolved.resolve_unchecked_pipeline(part), resolved.recipe.name
    origin, is_declared = pipeline.origin, part in resolved.recipe.parts
    how: PartOrigin = "fallback" if resolved.is_fallback else "built"
    if origin is None:
        if not is_declared:
            _require_optional_part(context.resolver.history, part, pipeline.recipe.location)
        return partial(create_empty_part, context.workspace, part, recipe_name, how)
    if isinstance(origin, Submission) and not pipeline.steps:
        if not resolved.is_fallback:
            how = "copied" if is_declared else "carried"
        return partial(reuse_part, context, part, origin, how, recipe_name)
    check_stage_order(pipeline.recipe)
    require_no_repeats(context.resolver, pipeline.recipe, origin, part)
    if part == FRAMES:
        return partial(build_frames, context, FramesPlan(context, pipeline.recipe, origin), recipe_name, how)
    return partial(build_class, context, part, pipeline.recipe, origin, recipe_name, how)


def _require_optional_part(history: History, part: str, location: str) -> None:
    """Raise unless a recipe may omit `part`: only a class without ground truth is optional."""
    if part == FRAMES:
        raise RecipeError(f"{location}: missing. Set `base` to carry it, or add [{FRAMES}] with a `source`.")
    if part in history.get_classes_with_truth():
        raise RecipeError(
            f"{location}: missing. Set `base` to carry it, or add [classes.{part}] with a `source`, or "
            "`empty = true`; [other_classes] covers all that are not named."
        )
