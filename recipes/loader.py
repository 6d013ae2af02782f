"""Parser for recipe TOML. Every error names the file and the key."""

import os
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec

from guards.bundle import decode_text
from guards.errors import suggest_closest_match
from guards.limits import MAX_TEXT_BYTES, read_limited_bytes
from guards.track import FRAMES, Track, load_preset_tracks
from recipes.schema import REQUIRED, PartRecipe, Recipe, RecipeError, StageKind, StageSchema, Step

_Name = Annotated[str, msgspec.Meta(min_length=1)]  # an empty source would be treated as the base
_TOP_KEYS = ("base", "fallback", "extends", "stand_in_clouds")
_RECIPE_KEYS = (*_TOP_KEYS, "classes", "other_classes", FRAMES, "tracks")
_PART_KEYS = ("source", "stages", "best")
_DATASET_KEYS = ("fitted_on", "confirmed_on")
_CLASS_KEYS = (*_PART_KEYS, "empty", *_DATASET_KEYS)


def read_shipped_recipes() -> dict[str, bytes]:
    entries = sorted(files("recipes").iterdir(), key=lambda file: file.name)
    return {
        file.name.removesuffix(".toml"): file.read_bytes() for file in entries if file.name.endswith(".toml")
    }


def is_possible_recipe(name: str) -> bool:
    """Return whether `name` could be a recipe. A missing .toml file counts, so `load_recipe` reports it."""
    # Unlike `Path.is_file`, `os.path.isfile` returns False for a name that is too long.
    return os.path.isfile(name) or name in read_shipped_recipes() or name.endswith(".toml")  # noqa: PTH113


def load_recipe(
    name_or_file: str | Path, track: Track, stages: Mapping[str, StageSchema], extended_by: str | None = None
) -> Recipe:
    """Load a shipped recipe by its name, or a recipe file by its path."""
    shipped, path = read_shipped_recipes(), Path(name_or_file)
    if is_shipped := isinstance(name_or_file, str) and name_or_file in shipped:
        origin = f"{extended_by}, extending '{path}'" if extended_by else f"recipe '{path}'"
        data = shipped[path.name]
    elif path.is_file():
        origin, data = str(path), read_limited_bytes(path, MAX_TEXT_BYTES)
    else:
        choices = [*shipped, *map(str, path.parent.glob("*.toml"))]
        raise RecipeError(
            f"'{path}' is neither a shipped recipe nor a file. {suggest_closest_match(str(path), choices)}"
        )
    text = decode_text(data, origin)
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise RecipeError(f"{origin} is not valid TOML: {error}. Correct that line.") from error

    parser = _RecipeParser(origin, track, stages)
    parser.parse_table(document, "", _RECIPE_KEYS)
    base, fallback = (
        parser.convert_value(document.get(key), str | None, key) for key in ("base", "fallback")
    )
    if fallback and fallback not in shipped:
        fallback = str(path.parent / fallback)
    parts = parser.parse_parts(document)
    if (parent := parser.convert_value(document.get("extends"), str | None, "extends")) is not None:
        if parent not in shipped:
            raise parser.make_error(
                "extends", f"'{parent}' is not a shipped recipe. {suggest_closest_match(parent, shipped)}"
            )
        if base is not None:
            raise parser.make_error(
                "extends", "it and `base` both say where the other parts come from. Keep one."
            )
        extended = load_recipe(parent, track, stages, origin)
        parts, fallback = extended.parts | parts, fallback or extended.fallback
    if parser.convert_value(document.get("stand_in_clouds", False), bool, "stand_in_clouds"):
        parts = {name: replace(part, stand_in_clouds=True) for name, part in parts.items()}
    return Recipe(path.stem, origin, text, is_shipped, base, fallback, parts)


def load_step(
    table: Mapping[str, Any],
    origin: str,
    track: Track,
    stages: Mapping[str, StageSchema],
    kind: StageKind = "boxes",
) -> Step:
    """Parse one stage table, with the same validation as in a recipe."""
    return _RecipeParser(origin, track, stages).parse_step(dict(table), "stage", kind)


@dataclass(frozen=True)
class _RecipeParser:
    origin: str
    track: Track
    stages: Mapping[str, StageSchema]

    def make_error(self, key: str, message: str) -> RecipeError:
        return RecipeError(f"{self.origin}: {key}: {message}")

    def convert_value(self, value: Any, schema: Any, key: str) -> Any:
        try:
            return msgspec.convert(value, schema)
        except msgspec.ValidationError as error:
            expected = str(error).replace(" | null", "").replace("`object`", "a table")
            choices = _list_literal_choices(schema)
            fix = f"Choose from: {', '.join(choices)}." if choices else "Correct the value."
            raise self.make_error(key, f"{value!r} is invalid. {expected}. {fix}") from error

    def parse_table(self, value: Any, key: str, allowed: Collection[str]) -> dict[str, Any]:
        table: dict[str, Any] = self.convert_value(value, dict, key)
        for name in table:
            if name not in allowed:
                # In TOML, a key below a [header] belongs to that header.
                is_top_level_key = key and name in _TOP_KEYS
                fix = (
                    "Move it above the first [table]."
                    if is_top_level_key
                    else suggest_closest_match(name, allowed)
                )
                raise self.make_error(f"{key}.{name}".lstrip("."), f"unknown key. {fix}")
        return table

    def parse_parts(self, document: dict[str, Any]) -> dict[str, PartRecipe]:
        parts = {}
        if "other_classes" in document:
            parts = dict.fromkeys(
                self.track.classes, self.parse_part(document["other_classes"], "other_classes", "boxes")
            )
        parts |= self.parse_named_parts(document, "")
        tracks = self.parse_table(
            document.get("tracks", {}), "tracks", {*load_preset_tracks(), self.track.name}
        )
        if self.track.name in tracks:
            key = f"tracks.{self.track.name}"
            parts |= self.parse_named_parts(
                self.parse_table(tracks[self.track.name], key, ("classes", FRAMES)), f"{key}."
            )
        return parts

    def parse_named_parts(self, table: dict[str, Any], prefix: str) -> dict[str, PartRecipe]:
        parts = {}
        for name, value in self.convert_value(table.get("classes", {}), dict, f"{prefix}classes").items():
            key = f"{prefix}classes.{name}"
            if (class_name := self.track.find_class(name)) is None:
                raise self.make_error(
                    key,
                    f"not a class of {self.track.name}. {suggest_closest_match(name, self.track.classes)}",
                )
            if class_name in parts:
                raise self.make_error(key, f"{class_name} is named twice. Keep one.")
            parts[class_name] = self.parse_part(value, key, "boxes")
        if FRAMES in table:
            parts[FRAMES] = self.parse_part(table[FRAMES], prefix + FRAMES, "frames")
        return parts

    def parse_part(self, value: Any, key: str, kind: StageKind) -> PartRecipe:
        table = self.parse_table(value, key, _CLASS_KEYS if kind == "boxes" else _PART_KEYS)
        source = self.convert_value(table.get("source"), _Name | None, f"{key}.source")
        best, empty = (
            self.convert_value(table.get(flag, False), bool, f"{key}.{flag}") for flag in ("best", "empty")
        )
        stage_tables = self.convert_value(table.get("stages", []), list, f"{key}.stages")
        steps = tuple(
            self.parse_step(stage, f"{key}.stages[{index}]", kind) for index, stage in enumerate(stage_tables)
        )
        if best + empty + (source is not None or bool(steps)) != 1:
            raise self.make_error(
                key, "give either a `source` and its `stages`, or `best = true`, or `empty = true`."
            )
        datasets = [
            self.convert_value(table.get(name, []), tuple[str, ...], f"{key}.{name}")
            for name in _DATASET_KEYS
        ]
        if any(datasets) and not steps:
            raise self.make_error(
                key, "it names datasets, but has no `stages` that were tuned on them. Remove them."
            )
        return PartRecipe(f"{self.origin}: {key}", source, steps, best, empty, *datasets)

    def parse_step(self, value: Any, key: str, kind: StageKind) -> Step:
        table = self.convert_value(value, dict, key)
        if "op" not in table:
            raise self.make_error(
                key, 'there is no `op`. Write a stage like { op = "resize", length = 1.1 }.'
            )
        op = self.convert_value(table["op"], str, f"{key}.op")
        valid_ops = [name for name, schema in self.stages.items() if schema.kind == kind]
        if op not in valid_ops:
            cause = f"is a stage for {self.stages[op].kind}" if op in self.stages else "is not a stage"
            raise self.make_error(f"{key}.op", f"'{op}' {cause}. {suggest_closest_match(op, valid_ops)}")
        schema = self.stages[op].parameters
        self.parse_table(table, key, ("op", *schema, "again"))
        parameters = {}
        for name, parameter in schema.items():
            if name in table:
                parameters[name] = self.convert_value(table[name], parameter.type, f"{key}.{name}")
            elif parameter.default is REQUIRED:
                raise self.make_error(f"{key}.{name}", f"missing. Add it; '{op}' has no default for it.")
            else:
                parameters[name] = parameter.default
        again = self.convert_value(table.get("again", False), bool, f"{key}.again")
        return Step(op, parameters, f"{self.origin}: {key}", again)


def _list_literal_choices(schema: Any) -> list[str]:
    if get_origin(schema) is Literal:
        return list(get_args(schema))
    return [choice for inner in get_args(schema) for choice in _list_literal_choices(inner)]
