"""The subject of an analysis: a source's raw boxes, a submission or a recipe."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from engine.experiments.analysis.evaluation_split import EvaluationSplit
from engine.stages import STAGES
from engine.submission.build.pipeline import Pipeline
from engine.submission.build.recipe_resolution import ResolvedRecipe
from guards.track import FRAMES
from ledger.submissions import Submission
from recipes.loader import load_recipe, read_shipped_recipes
from recipes.schema import PartRecipe, Recipe
from recipes.writer import format_recipe


@dataclass(frozen=True)
class AnalysisSubject:
    name: str
    resolved: ResolvedRecipe  # the recipe that would build it

    def get_pipeline(self, eval_split: EvaluationSplit, class_name: str) -> Pipeline:
        pipeline = self.resolved.resolve_pipeline(class_name)
        if isinstance(pipeline.origin, Submission) and not pipeline.steps:
            return eval_split.get_submission_pipeline(pipeline.origin, class_name)
        return pipeline

    def format_updated_recipe(
        self, eval_split: EvaluationSplit, heading: Sequence[str], changed: Mapping[str, Pipeline]
    ) -> str:
        """Return the recipe's TOML text, with the pipelines in `changed` substituted."""
        recipe = self.resolved.recipe
        parts = recipe.parts | {
            class_name: pipeline.to_part_recipe(eval_split.resolver, class_name)
            for class_name, pipeline in changed.items()
        }
        fallback = recipe.fallback
        if fallback and fallback not in read_shipped_recipes():
            fallback = str(Path(fallback).resolve())
        return format_recipe(heading, parts, STAGES, base=recipe.base, fallback=fallback)


def resolve_subject(eval_split: EvaluationSplit, subject: str | Path) -> AnalysisSubject:
    return AnalysisSubject(
        str(subject), ResolvedRecipe(eval_split.context, _load_subject_recipe(eval_split, subject))
    )


def _load_subject_recipe(eval_split: EvaluationSplit, subject: str | Path) -> Recipe:
    """Return a recipe that builds `subject`. Submissions, sources and roles take precedence over recipes."""
    resolver, name, location = eval_split.resolver, str(subject), f"'{subject}'"
    if resolver.is_submission_name(subject):
        return Recipe(name, location, "", False, base=name)
    if isinstance(subject, str):
        bound_names = resolver.get_bound_names(name)
        if any(bound in resolver.sources or eval_split.detections.has_source(bound) for bound in bound_names):
            # A source has no frames, so a recipe written from it takes the best that were measured.
            parts = dict.fromkeys(eval_split.track.classes, PartRecipe(location, name))
            parts[FRAMES] = PartRecipe(location, best=True)
            return Recipe(name, location, "", False, fallback="paper", parts=parts)
        resolver.require_recipe_name(name, accepts_models=True)
    return load_recipe(subject, eval_split.track, STAGES)
