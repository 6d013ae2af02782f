"""Strict reading of training configs. Misspelt or duplicate keys are rejected, as they can waste a run."""

import re
from collections.abc import Collection, Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml

from engine.detector.config import read_settings
from engine.training.schema import OptimisationConfig
from guards.errors import InputError, suggest_closest_match

BUILT_IN_CONFIGS = {path.stem: path for path in sorted((Path(__file__).parent / "configs").glob("*.yaml"))}
Settings = dict[str, Any]

_SECTIONS = ("CLASS_NAMES", "DATA_CONFIG", "MODEL", "OPTIMIZATION")
_DATA_KEYS = ("POINT_CLOUD_RANGE", "POINT_FEATURE_ENCODING", "DATA_AUGMENTOR", "DATA_PROCESSOR")
# OpenPCDet's configs carry these, though they have no effect on `adam_onecycle`.
_IGNORED_KEYS = (
    "MOMENTUM", "DECAY_STEP_LIST", "LR_DECAY", "LR_CLIP", "LR_WARMUP", "WARMUP_EPOCH", "WARMUP_ITER",
    "LOSS_SCALE_FP16",
)  # fmt: skip


class _Loader(yaml.SafeLoader):
    """A loader that parses 3e-3 as a float. YAML 1.1 parses it as a string."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), None
)


def read_training_settings(path: Path) -> Settings:
    """Read a config with its bases merged in. Missing OPTIMIZATION keys default to full.yaml's."""
    settings: Settings = yaml.load(
        yaml.safe_dump(read_settings(path, BUILT_IN_CONFIGS), sort_keys=False), _Loader
    )
    for key, line in _find_duplicate_keys(yaml.compose(path.read_text("utf-8-sig"), _Loader), set()):
        raise InputError(f"{path}, line {line}: {key} is given twice. Merge the two entries.")
    _require_known_keys(settings, _SECTIONS, path)
    if isinstance(optimisation := settings.get("OPTIMIZATION", {}), dict):
        if "USE_AMP" in optimisation:
            raise InputError(f"{path}: USE_AMP is not read. Remove it, and give --precision instead.")
        _require_known_keys(
            optimisation, (*OptimisationConfig.__struct_encode_fields__, *_IGNORED_KEYS), path
        )
        settings["OPTIMIZATION"] = (
            read_settings(BUILT_IN_CONFIGS["full"], BUILT_IN_CONFIGS)["OPTIMIZATION"] | optimisation
        )
    if isinstance(data := settings.get("DATA_CONFIG"), dict):  # unknown keys may be the dataset's
        _require_known_keys(
            [key for key in data if get_close_matches(str(key).upper(), _DATA_KEYS, 1, 0.75)],
            _DATA_KEYS,
            path,
        )
    return settings


def _require_known_keys(keys: Collection[Any], known_keys: Collection[str], path: Path) -> None:
    for key in keys:
        if key not in known_keys:
            raise InputError(
                f"{path}: {key} is not a setting of this section. "
                f"{suggest_closest_match(str(key), known_keys)}"
            )


def _find_duplicate_keys(node: yaml.Node | None, visited: set[yaml.Node]) -> Iterator[tuple[str, int]]:
    """Yield each duplicate key and its line number. `visited` guards against alias cycles."""
    if not isinstance(node, yaml.CollectionNode) or node in visited:
        return
    visited.add(node)
    keys = set()
    for item in node.value:
        if isinstance(node, yaml.MappingNode):
            key, item = item
            if key.value in keys:
                yield key.value, key.start_mark.line + 1
            keys.add(key.value)
        yield from _find_duplicate_keys(item, visited)
