"""Serialiser for recipe TOML, the inverse of the loader."""

from collections.abc import Mapping, Sequence
from typing import Any

from guards.track import FRAMES
from recipes.schema import PartRecipe, StageSchema, Step


def build_stage_table(step: Step, stages: Mapping[str, StageSchema]) -> dict[str, Any]:
    """Return the step's TOML table, without the parameters that have their default values."""
    schema = stages[step.op].parameters
    overrides = {key: value for key, value in step.parameters.items() if value != schema[key].default}
    return {"op": step.op} | overrides | ({"again": True} if step.again else {})


def format_stage(table: Mapping[str, Any]) -> str:
    import tomlkit

    return (
        "{ " + ", ".join(f"{key} = {tomlkit.item(value).as_string()}" for key, value in table.items()) + " }"
    )


def format_recipe(
    heading: Sequence[str],
    parts: Mapping[str, PartRecipe],
    stages: Mapping[str, StageSchema],
    *,
    base: str | None = None,
    fallback: str | None = None,
) -> str:
    import tomlkit

    lines = [f"# {' '.join(line.split())}" for line in heading]
    lines += _format_keys({"base": base, "fallback": fallback})
    lines += _format_keys({"stand_in_clouds": any(part.stand_in_clouds for part in parts.values())})
    for name, part in parts.items():
        lines += ["", f"[{FRAMES}]" if name == FRAMES else f"[classes.{tomlkit.key(name).as_string()}]"]
        lines += _format_keys({"source": part.source, "best": part.best, "empty": part.empty})
        lines += _format_keys({"fitted_on": part.fitted_on, "confirmed_on": part.confirmed_on})
        if part.steps:
            lines += [
                "stages = [",
                *(f"  {format_stage(build_stage_table(step, stages))}," for step in part.steps),
                "]",
            ]
    return "\n".join(lines) + "\n"


def _format_keys(values: Mapping[str, Any]) -> list[str]:
    import tomlkit

    text = tomlkit.dumps({key: value for key, value in values.items() if value})
    return text.split("\n")[:-1]  # `splitlines` would also split a value at U+0085 or U+2028
