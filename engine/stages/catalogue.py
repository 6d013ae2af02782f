"""Descriptions of the registered stages, for `engine stages` and the reference page."""

import inspect
from typing import Any, get_args

import msgspec

from engine.stages import STAGES
from recipes.schema import REQUIRED, Parameter


class StageKeyDescription(msgspec.Struct, frozen=True):
    name: str
    values: str
    default: str  # as TOML, or "required"
    meaning: str


class StageDescription(msgspec.Struct, frozen=True):
    op: str
    kind: str
    needs_test_clouds: bool
    description: str
    keys: list[StageKeyDescription]


def describe_stages() -> list[StageDescription]:
    return [
        StageDescription(
            op,
            stage.kind,
            "clouds" in stage.injected_arguments,
            inspect.getdoc(stage.run) or "",
            [_describe_key(name, parameter) for name, parameter in stage.parameters.items()],
        )
        for op, stage in sorted(STAGES.items(), key=lambda item: (item[1].kind, item[0]))
    ]


def _describe_key(name: str, parameter: Parameter) -> StageKeyDescription:
    default = "required" if parameter.default is REQUIRED else msgspec.json.encode(parameter.default).decode()
    return StageKeyDescription(
        name,
        _describe_values(msgspec.json.schema(parameter.type)),
        default,
        get_args(parameter.type)[1].description,
    )


def _describe_values(schema: dict[str, Any]) -> str:
    if "items" in schema:
        return f"list of {schema['items']['type']}s"
    if "enum" in schema:
        return " or ".join(sorted(schema["enum"]))
    low = f" from {schema['minimum']}" if "minimum" in schema else ""
    high = f" to {schema['maximum']}" if "maximum" in schema else ""
    return f"{schema['type']}{low}{high}"
