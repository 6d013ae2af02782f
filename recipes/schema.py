"""Data types of a recipe that has been validated and resolved for one track."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from guards.errors import InputError

StageKind = Literal["boxes", "frames"]
REQUIRED: Any = object()


class RecipeError(InputError):
    """A recipe is malformed, or asks for something that cannot be built."""


@dataclass(frozen=True)
class Parameter:
    type: Any  # anything msgspec can convert to
    default: Any = REQUIRED


@dataclass(frozen=True)
class StageSchema:
    """A stage's kind and parameters, which the engine supplies to the loader."""

    kind: StageKind
    parameters: Mapping[str, Parameter]


@dataclass(frozen=True)
class Step:
    op: str
    parameters: dict[str, Any]  # including defaults
    location: str = field(compare=False)  # the file and key, for error messages
    again: bool = field(default=False, compare=False)  # whether the same `op` may have run before

    def to_dict(self) -> dict[str, Any]:
        return {"op": self.op, **self.parameters}


@dataclass(frozen=True)
class PartRecipe:
    """The specification of one part: a class, or the frames."""

    location: str = field(compare=False)
    source: str | None = None  # a role, a source or a submission; None selects the base
    steps: tuple[Step, ...] = ()
    best: bool = False
    empty: bool = False
    fitted_on: tuple[str, ...] = ()  # the datasets on which its parameters were tuned
    confirmed_on: tuple[str, ...] = ()  # the datasets on which those parameters were validated
    stand_in_clouds: bool = False  # whether its boxes are declared not to come from the test clouds


@dataclass(frozen=True)
class Recipe:
    name: str
    origin: str
    text: str
    shipped: bool
    base: str | None = None
    fallback: str | None = None  # builds each `best` part that has no measurement
    parts: dict[str, PartRecipe] = field(default_factory=dict)
