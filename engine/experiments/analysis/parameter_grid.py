"""The Cartesian product of the stage parameter values given with `--vary`."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from itertools import product
from typing import Any, get_args, get_origin

import msgspec
import numpy as np

from engine.experiments.analysis.pipeline_editing import DEFAULT_STAGE_ORDER
from engine.stages import STAGES
from guards.errors import InputError, suggest_closest_match
from recipes.schema import StageKind

MAX_SETTINGS = 100_000
ParameterRanges = Mapping[str, Iterable[Any] | float]


class ParameterGrid:
    def __init__(self, vary: ParameterRanges, kind: StageKind, max_settings: int = MAX_SETTINGS) -> None:
        """Keys of `vary` have the form `resize.length`, or `resize.length+width` to set both."""
        axes = [(axis := _Axis(key, kind), _parse_values(axis, values)) for key, values in vary.items()]
        # The last stage's parameters vary fastest, so that cached results of earlier stages are reused.
        axes.sort(key=lambda pair: (*DEFAULT_STAGE_ORDER, pair[0].op).index(pair[0].op))
        self._axes, self._values = [axis for axis, _ in axes], [values for _, values in axes]
        keys = [f"{axis.op}.{key}" for axis in self._axes for key in axis.keys]
        for key in (key for key in keys if keys.count(key) > 1):
            raise InputError(f"--vary gives {key} twice. Keep one.")
        if (setting_count := math.prod(map(len, self._values))) > max_settings:
            raise InputError(
                f"--vary gives {setting_count:,} settings, of {max_settings:,} at most. Use fewer."
            )

    @property
    def ops(self) -> list[str]:
        return [axis.op for axis in self._axes]

    def __iter__(self) -> Iterator[tuple[dict[str, Any], dict[str, dict[str, Any]]]]:
        """Yield each setting's values twice: by `vary` key, and by stage and parameter."""
        for values in product(*self._values):
            stages: dict[str, dict[str, Any]] = {}
            for axis, value in zip(self._axes, values, strict=True):
                stages.setdefault(axis.op, {}).update(dict.fromkeys(axis.keys, value))
            yield {axis.text: value for axis, value in zip(self._axes, values, strict=True)}, stages


class _Axis:
    def __init__(self, text: str, kind: StageKind) -> None:
        self.text, (self.op, _, keys) = text, text.partition(".")
        self.keys = keys.split("+")
        ops = [op for op, stage in STAGES.items() if stage.kind == kind]
        if self.op not in ops:
            subject = "a class" if kind == "boxes" else "the frames"
            raise InputError(
                f"--vary {text}: '{self.op}' is not a stage for {subject}. "
                f"{suggest_closest_match(self.op, ops)}"
            )
        parameters = STAGES[self.op].parameters
        for key in (key for key in self.keys if key not in parameters):
            raise InputError(
                f"--vary {text}: '{self.op}' has no key '{key}'. {suggest_closest_match(key, parameters)}"
            )
        self._type = parameters[self.keys[0]].type

    def parse_value(self, token: str) -> Any:
        """Parse one value; `+` separates list items. The recipe loader reports invalid values."""
        separator = r"(?<!yaw)(?<!z)\+" if self.keys[0] == "views" else r"\+"
        is_list = get_origin(get_args(self._type)[0]) is tuple
        items = re.split(separator, token) if is_list else [token]
        try:
            return msgspec.convert(items if is_list else token, self._type, strict=False)
        except msgspec.ValidationError:
            return [*map(_parse_number, items)] if is_list else _parse_number(token)


def _parse_values(axis: _Axis, specification: Any) -> list[Any]:
    """Parse `START:STOP:STEP` (inclusive) or comma-separated text, or normalise Python values."""
    key = axis.text
    if isinstance(specification, str):
        tokens = (
            _expand_range(key, specification)
            if specification.count(":") == 2
            else map(str.strip, specification.split(","))
        )
        values = [axis.parse_value(token) for token in tokens if token]
    else:
        items = specification if isinstance(specification, Iterable) else [specification]
        values = [item.tolist() if isinstance(item, np.ndarray | np.generic) else item for item in items]
    if not values:
        raise InputError(f"--vary {key} has no value. Write it like {key}=0.9:1.2:0.05, or {key}=0.5,1.")
    return values


def _expand_range(key: str, text: str) -> list[str]:
    try:
        start, stop, step = map(Decimal, text.split(":"))  # float rounding could skip the last value
        value_count = int((stop - start) // step) + 1 if step > 0 and stop >= start else 0
    except (ArithmeticError, ValueError):
        value_count = 0
    if not 1 <= value_count <= MAX_SETTINGS:
        raise InputError(
            f"--vary {key}={text} is not a range of 1 to {MAX_SETTINGS:,} values. Write START:STOP:STEP, "
            "ascending, like 0.9:1.2:0.05."
        )
    return [format(start + index * step, "f") for index in range(value_count)]


def _parse_number(token: str) -> float | str:
    """Parse numbers such as `.5` and `+1`, which msgspec's JSON syntax rejects."""
    try:
        return float(token)
    except ValueError:
        return token
