"""Resolution of a recipe's `base`, `best` and `fallback`, for builds and analyses alike."""

from functools import cached_property

from engine.stages import STAGES
from engine.submission.build.context import BuildContext
from engine.submission.build.measured_part import find_best_part
from engine.submission.build.parts import Part, add_error_context
from engine.submission.build.pipeline import Pipeline
from engine.submission.build.repeated_stages import require_no_repeats
from engine.workspace.name_resolution import MODEL_KINDS, Origin, SourceResolver
from guards.track import FRAMES
from ledger.sources import SourceKind
from ledger.submissions import Submission
from recipes.loader import load_recipe
from recipes.schema import PartRecipe, Recipe, RecipeError


class ResolvedRecipe:
    """A recipe with its base, best parts and fallback, each resolved once.

    Resolution is lazy, so that an analysis of one class does not fail on an error in another.
    """

    def __init__(self, context: BuildContext, recipe: Recipe, *, is_fallback: bool = False) -> None:
        self.recipe, self.is_fallback = recipe, is_fallback
        self._context = context
        self._best_parts: dict[str, Part | None] = {}

    @cached_property
    def base(self) -> Submission | None:
        if self.recipe.base is None:
            return None
        with add_error_context(f"{self.recipe.origin}: base"):
            return self._context.resolver.history.get_submission(self.recipe.base)

    @cached_property
    def fallback(self) -> "ResolvedRecipe | None":
        """The recipe for `best` parts that have no measurement. A fallback has no fallback."""
        if self.is_fallback or not self.recipe.fallback:
            return None
        recipe = load_recipe(self.recipe.fallback, self._context.track, STAGES)
        return ResolvedRecipe(self._context, recipe, is_fallback=True)

    def find_best_part(self, part: str) -> Part | None:
        if part not in self._best_parts:
            self._best_parts[part] = find_best_part(self._context, part, self.recipe.name)
        return self._best_parts[part]

    def resolve_pipeline(self, part: str) -> Pipeline:
        """Return the origin and stages of `part`, with its repeated stages checked."""
        pipeline = self.resolve_unchecked_pipeline(part)
        if pipeline.origin is not None:
            require_no_repeats(self._context.resolver, pipeline.recipe, pipeline.origin, part)
        return pipeline

    def resolve_unchecked_pipeline(self, part: str) -> Pipeline:
        """Return the origin and stages of `part`. The origin is None for an empty or missing part."""
        resolver, base, part_recipe = self._context.resolver, self.base, self.recipe.parts.get(part)
        no_stages = PartRecipe(f"{self.recipe.origin}: {FRAMES if part == FRAMES else f'classes.{part}'}")
        if part_recipe is None:
            return Pipeline(base, no_stages)
        if part_recipe.empty:
            return Pipeline(None, no_stages)
        if not part_recipe.best:
            return Pipeline(resolve_part_origin(resolver, self.recipe, part), part_recipe)
        best = self.find_best_part(part)
        if best and (submission := resolver.history.submissions.get(best.source)):
            return Pipeline(submission, no_stages)
        if self.fallback is None:
            raise RecipeError(
                f"{part_recipe.location}: the server has measured no usable {part}. Name a source for it."
            )
        return self.fallback.resolve_unchecked_pipeline(part)


def resolve_part_origin(resolver: SourceResolver, recipe: Recipe, part: str) -> Origin:
    """Return the origin that the recipe's table for `part` names. It defaults to the base."""
    part_recipe = recipe.parts[part]
    if (role := part_recipe.source or recipe.base) is None:
        raise RecipeError(
            f"{part_recipe.location}.source: missing. Name one, or set `base` to change its {part}."
        )
    kinds: tuple[SourceKind, ...] = ("synthetic",) if part == FRAMES else MODEL_KINDS
    with add_error_context(f"{part_recipe.location}.source"):
        return resolver.resolve_role(role, part, *kinds)
