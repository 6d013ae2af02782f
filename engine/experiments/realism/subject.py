"""Resolution of a realism command's subject, a submission or a recipe, to its frames plan."""

from pathlib import Path

from engine.stages import STAGES
from engine.submission.build.context import BuildContext
from engine.submission.build.frames_plan import FramesPlan
from engine.submission.build.recipe_resolution import ResolvedRecipe
from engine.workspace.name_resolution import require_submission
from guards.errors import InputError
from guards.track import FRAMES
from recipes.loader import load_recipe
from recipes.schema import PartRecipe, RecipeError


def resolve_frames_plan(context: BuildContext, subject: str | Path) -> FramesPlan:
    """Return the subject's frames plan. A submission takes precedence over a recipe of the same name."""
    resolver, name = context.resolver, str(subject)
    if resolver.is_submission_name(subject) or name.lower().endswith(".zip"):
        submission = require_submission(resolver.history, subject)
        if FRAMES not in submission.parts:
            raise InputError(f"The frames of '{submission.name}' could not be read. Name another submission.")
        return FramesPlan(context, PartRecipe(f"'{submission.name}'"), submission)
    resolver.require_recipe_name(name)
    recipe = load_recipe(subject, context.track, STAGES)
    pipeline = ResolvedRecipe(context, recipe).resolve_pipeline(FRAMES)
    if pipeline.origin is None:
        raise RecipeError(f"{recipe.origin}: frames: missing. Add [frames] with a `source` and its `stages`.")
    return FramesPlan(context, pipeline.recipe, pipeline.origin)
