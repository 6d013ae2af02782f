"""Reading an OpenPCDet YAML file, without importing torch."""

import re
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import msgspec
import yaml

from engine.detector.config_validation import find_config_errors
from engine.detector.schema import DetectorConfig, Section
from guards.errors import InputError
from guards.file_types import identify_file_type
from guards.limits import MAX_TEXT_BYTES, MAX_YAML_VALUES, read_limited_bytes

_BASE_KEY = "_BASE_CONFIG_"
_PCDET_HINT = (
    "train and run the model in OpenPCDet: `import detector` and `detect` take --backend pcdet, and "
    "`import detections` takes its result.pkl"
)


def resolve_config(path: Path) -> str:
    """Return the config as self-contained YAML text, with its bases merged in."""
    return yaml.safe_dump(read_settings(path), sort_keys=False, default_flow_style=None)


def load_config(path: Path) -> DetectorConfig:
    """Read a config, and check that the native PointPillars gives OpenPCDet's results for it."""
    return parse_config(read_settings(path), path)


def parse_config(settings: dict[Any, Any], path: Path) -> DetectorConfig:
    """Convert and validate `settings`. `path` is used only in error messages."""
    model = settings.get("MODEL")
    if isinstance(model, dict) and model.get("NAME", "PointPillar") != "PointPillar":
        raise InputError(
            f"{path} describes another model: MODEL.NAME is {model['NAME']}, and only PointPillar is "
            f"supported natively. For another, {_PCDET_HINT}."
        )
    config = convert_settings(settings, DetectorConfig, path)
    if message := next(find_config_errors(config), None):
        raise InputError(f"{path}: {message}")
    return config


def convert_settings[T](settings: dict[Any, Any], schema: type[T], path: Path) -> T:
    try:
        return msgspec.convert(settings, schema)
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: {_format_validation_error(error)}") from error


def read_settings(path: Path, named_bases: Mapping[str, Path] | None = None) -> dict[Any, Any]:
    """Read a config with its bases merged in. `named_bases` maps short base names to their files."""
    overrides, inherited = _read_yaml(path), {}
    if named_bases and str(overrides.get(_BASE_KEY)) in named_bases:
        inherited = read_settings(named_bases[overrides.pop(_BASE_KEY)], named_bases)
    try:
        return _merge_settings(inherited, overrides, path)
    except RecursionError as error:
        raise InputError(f"{path} is nested too deeply, or is its own base. Simplify it.") from error


def _check_value_count(document: yaml.Node | None, path: Path) -> None:
    stack, value_count = [document], 0
    while stack:
        if isinstance(node := stack.pop(), yaml.CollectionNode):
            value_count += len(node.value)
            stack += [value for _, value in node.value] if isinstance(node, yaml.MappingNode) else node.value
        if value_count > MAX_YAML_VALUES:
            raise InputError(
                f"{path} has over {MAX_YAML_VALUES:,} values once its aliases are expanded, or a list or "
                "mapping that contains itself. Remove that YAML alias."
            )


def _read_yaml(path: Path) -> dict[Any, Any]:
    try:
        if file_type := identify_file_type(data := read_limited_bytes(path, MAX_TEXT_BYTES)):
            raise ValueError(f"it is {file_type}")
        text = data.decode("utf-8-sig")
        _check_value_count(yaml.compose(text, yaml.SafeLoader), path)
        settings = yaml.safe_load(text)
    except OSError as error:
        raise InputError(f"Cannot read the config {path}: {error.strerror}. Check the path.") from error
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{path} is not UTF-8 YAML: {cause}. Give the model's OpenPCDet config.") from error
    if not isinstance(settings, dict):
        raise InputError(f"{path} holds no YAML mapping. Give the model's OpenPCDet config.")
    return settings


def _merge_settings(inherited: dict[Any, Any], overrides: dict[Any, Any], path: Path) -> dict[Any, Any]:
    """Merge mappings recursively. Scalars and lists in `overrides` replace the inherited values."""
    merged = dict(inherited)
    if _BASE_KEY in overrides:
        merged |= _remove_base_keys(_read_yaml(_find_base(overrides[_BASE_KEY], path)))
    for key, value in overrides.items():
        if key == _BASE_KEY:
            continue
        if isinstance(value, dict):
            inherited_value = merged.get(key)
            value = _merge_settings(inherited_value if isinstance(inherited_value, dict) else {}, value, path)
        merged[key] = value
    return merged


def _remove_base_keys(base: dict[Any, Any]) -> dict[Any, Any]:
    """Remove nested base keys. OpenPCDet ignores them, but the next load would follow them."""
    return {
        key: _remove_base_keys(value) if isinstance(value, dict) else value
        for key, value in base.items()
        if key != _BASE_KEY
    }


def _find_base(name: object, path: Path) -> Path:
    if not isinstance(name, str):
        raise InputError(f"{path}: {_BASE_KEY} is {name!r}. Set it to the path of one YAML file.")
    # OpenPCDet runs from tools/. Searching the config's parents first works from any directory.
    search_directories = [
        directory for parent in path.resolve().parents for directory in (parent, parent / "tools")
    ]
    for directory in [*search_directories, Path()]:
        try:
            if (directory / name).is_file():
                return directory / name
        except OSError:  # a parent directory without search permission
            continue
    raise InputError(
        f"{path}: its {_BASE_KEY}, {name}, is not under any parent directory or the working directory. "
        "Keep the config inside OpenPCDet's tools/ directory, or give the base's absolute path."
    )


def _format_validation_error(error: msgspec.ValidationError) -> str:
    cause, _, location = str(error).partition(" - at ")
    location = location.replace("`", "").replace("$.", "") or "the config"
    if missing := re.match(r"Object missing required field `(.*)`", cause):
        return f"{location} lacks {missing[1]}. Add it, with the value that the model was trained with."
    if unknown := re.match(r"Object contains unknown field `(.*)`", cause):
        known_keys = [key for section in Section.__subclasses__() for key in section.__struct_encode_fields__]
        close_matches = get_close_matches(unknown[1], set(known_keys) - {unknown[1]}, n=1, cutoff=0.85)
        hint = (
            f"Did you mean {close_matches[0]}?"
            if close_matches
            else "Remove it if it has no effect on detections."
        )
        return f"{location}.{unknown[1]} is not a supported setting. {hint}"
    if cause.startswith("Expected `null`"):
        return f"{location} is not supported. To use it, {_PCDET_HINT}."
    if choice := re.match(r"Invalid (?:enum )?value (.*)", cause):
        return f"{location} is {choice[1]}, which is not supported. Correct it, or {_PCDET_HINT}."
    return f"{location} has a wrong value. {cause}. Correct it."
