"""The stage registry. A stage's recipe keys, validation and reference page derive from its signature.

The first argument is the boxes or the frames. Further positional arguments are injected by name: `clouds`,
`device` and `track`. Keyword-only arguments are the recipe keys.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

import msgspec

from guards.boxes import Boxes
from recipes.schema import REQUIRED, Parameter, StageSchema

ChangeKind = Literal["geometry", "score", "both", "nothing"]


@dataclass(frozen=True)
class NamedInput:
    """A marker for an argument that a recipe gives by name, and that resolves to boxes, frames or a map."""

    description: str


@dataclass(frozen=True)
class StageDefinition(StageSchema):
    run: Callable[..., Any]
    injected_arguments: tuple[str, ...]
    named_inputs: Mapping[str, type]  # each `NamedInput` argument and the type that it resolves to
    reorders: bool
    changes: ChangeKind
    compounds: bool

    @property
    def copies_boxes(self) -> bool:
        """Whether the stage copies boxes from a donor."""
        return Boxes in self.named_inputs.values()


STAGES: dict[str, StageDefinition] = {}


def stage[Function: Callable[..., Any]](
    *, changes: ChangeKind = "both", reorders: bool = False, compounds: bool = True
) -> Callable[[Function], Function]:
    """Return a decorator that registers a function as the stage of the same name.

    `changes` is the kind of change, by which transfer rates are grouped. `reorders` is true if the stage can
    change the ranking. `compounds` is false if applying the stage to its own output is harmless, as for a
    filter.
    """

    def register_function(function: Function) -> Function:
        hints = get_type_hints(function, include_extras=True)
        data_argument, *arguments = inspect.signature(function).parameters.values()
        parameters, named_inputs = {}, {}
        for argument in (parameter for parameter in arguments if parameter.kind is parameter.KEYWORD_ONLY):
            hint = hints[argument.name]
            if get_origin(hint) is Annotated and isinstance(marker := get_args(hint)[1], NamedInput):
                named_inputs[argument.name] = get_args(hint)[0]
                hint = Annotated[str, msgspec.Meta(min_length=1, description=marker.description)]
            default = REQUIRED if argument.default is argument.empty else argument.default
            parameters[argument.name] = Parameter(hint, default)
        STAGES[function.__name__] = StageDefinition(
            "boxes" if hints[data_argument.name] is Boxes else "frames",
            parameters,
            function,
            tuple(parameter.name for parameter in arguments if parameter.name not in parameters),
            named_inputs,
            reorders,
            changes,
            compounds,
        )
        return function

    return register_function
