"""One class's source and stages, as a value that analyses and the planner vary."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from engine.stages import STAGES
from engine.submission.build.repeated_stages import mark_repeats_allowed
from engine.workspace.config import Config
from engine.workspace.name_resolution import Origin, SourceResolver, format_pinned_name
from ledger.sources import CONFIRMED_PREFIX, FITTED_PREFIX
from recipes.schema import PartRecipe, Step
from recipes.writer import build_stage_table


@dataclass(frozen=True)
class Pipeline:
    origin: Origin | None  # None for a class that is left empty
    recipe: PartRecipe

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.recipe.steps

    @property
    def stages(self) -> list[dict[str, Any]]:
        """The stages as recipe tables, without the keys that have default values."""
        return [build_stage_table(step, STAGES) for step in self.steps]

    def with_steps(self, steps: Iterable[Step]) -> "Pipeline":
        return replace(self, recipe=replace(self.recipe, steps=tuple(steps)))

    def with_tuning_datasets(self, fitted: Iterable[str], confirmed: Iterable[str] = ()) -> "Pipeline":
        """Return a copy with these datasets added to `fitted_on` and `confirmed_on`."""
        recipe = replace(
            self.recipe,
            fitted_on=tuple(dict.fromkeys((*self.recipe.fitted_on, *fitted))),
            confirmed_on=tuple(dict.fromkeys((*self.recipe.confirmed_on, *confirmed))),
        )
        return replace(self, recipe=recipe)

    def with_lineage_datasets(self, inputs: Mapping[str, str]) -> "Pipeline":
        """Return a copy with the tuning datasets in a component's lineage `inputs` added."""
        fitted, confirmed = (
            [
                format_pinned_name(key.removeprefix(prefix), digest)
                for key, digest in inputs.items()
                if key.startswith(prefix)
            ]
            for prefix in (FITTED_PREFIX, CONFIRMED_PREFIX)
        )
        return self.with_tuning_datasets(fitted, confirmed)

    def describe_name_conflict(self, config: Config, part: str) -> str | None:
        """Return why no recipe can name the origin, or None.

        A recipe's source is resolved as a role, so a name that was bound later refers to another source.
        """
        if (
            self.origin is None
            or (bound_name := config.resolve_role(self.origin.name, part)) == self.origin.name
        ):
            return None
        return f"it comes from '{self.origin.name}', a name that engine.toml now binds to '{bound_name}'."

    def to_part_recipe(self, resolver: SourceResolver, part: str) -> PartRecipe:
        """Return the part's table for a recipe file. It names the origin directly, not by role."""
        if self.origin is None:
            return PartRecipe(self.recipe.location, empty=True)
        recipe = self.recipe if self.steps else PartRecipe(self.recipe.location)
        return replace(mark_repeats_allowed(resolver, recipe, self.origin, part), source=self.origin.name)
