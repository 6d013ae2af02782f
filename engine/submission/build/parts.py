"""A build's finished parts, and helpers for calling stages."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from engine.stages.registry import StageDefinition
from engine.submission.build.context import BuildContext
from engine.utils.code_version import get_code_version
from engine.workspace.components import Content
from guards.errors import InputError
from ledger.components import Component, Lineage
from ledger.submissions import PartOrigin
from recipes.schema import RecipeError, Step


@dataclass(frozen=True)
class Part:
    component: Component
    content: Content
    how: PartOrigin
    source: str
    lineage: Lineage | None = None  # None if an existing component is reused unchanged

    @classmethod
    def from_build(
        cls,
        component: Component,
        content: Content,
        how: PartOrigin,
        source: str,
        recipe: str,
        **lineage_fields: Any,
    ) -> "Part":
        """Return a newly built part. `lineage_fields` are the remaining fields of its `Lineage`."""
        lineage = Lineage(
            component=component.id,
            source=source,
            recipe=recipe,
            code_version=get_code_version(),
            **lineage_fields,
        )
        return cls(component, content, how, source, lineage)


@dataclass
class StageCall:
    """A stage's keyword arguments, and the digests of the inputs among them."""

    arguments: dict[str, Any]
    input_digests: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_step(cls, stage: StageDefinition, step: Step, context: BuildContext) -> "StageCall":
        dependencies = {"clouds": context.clouds, "device": context.device, "track": context.track}
        input_digests = context.frames.get_input_digests() if "clouds" in stage.injected_arguments else {}
        return cls(
            {name: dependencies[name] for name in stage.injected_arguments} | step.parameters, input_digests
        )


@contextmanager
def add_error_context(location: str) -> Iterator[None]:
    """Re-raise an InputError as a RecipeError prefixed with `location`, the recipe's file and key."""
    try:
        yield
    except RecipeError:
        raise
    except InputError as error:
        raise RecipeError(f"{location}: {error}") from error
