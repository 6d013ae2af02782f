"""Parser for the organisers' starting kit, which defines a track."""

import re
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

import msgspec

from guards.bundle import Bundle, decode_text, is_system_file, open_bundle
from guards.errors import InputError, format_truncated_list, suggest_closest_match
from guards.frame_ids import parse_frame_id
from guards.limits import MAX_TEXT_BYTES
from guards.track import Normalisation, PointRange, Track, load_preset_tracks

_TEST_CLOUD_DIRECTORY = "detection_test_frames"
_DUMMY_FRAME_COUNT = 5
_FULL_AP_RANGE = (0.0, 1.0)


class _KitConfig(msgspec.Struct):
    track_name: Annotated[str, msgspec.Meta(pattern=r"\S")]
    point_cloud_range: PointRange
    class_names: tuple[str, ...]
    normalization: dict[str, Any] = {}
    normalisation: dict[str, Any] = {}  # as track.json spells it
    n_realism_frames: int = 50
    detection_test_frame_ids: tuple[str, ...] = ()
    simulated: bool = False
    uploads_per_day: int = 5


def find_track(name_or_kit: str | Path) -> Track:
    """Return the known track of this name, or the track of the kit at this path."""
    return find_track_with_notes(name_or_kit)[0]


def find_track_with_notes(name_or_kit: str | Path) -> tuple[Track, list[str]]:
    presets = load_preset_tracks()
    if (name := str(name_or_kit).lower()) in presets:
        return presets[name], []
    if not Path(name_or_kit).exists():
        raise InputError(
            f"'{name_or_kit}' is neither a known track nor a kit. {suggest_closest_match(name, presets)}"
        )
    return read_kit_with_notes(Path(name_or_kit))


def read_kit(path: Path) -> Track:
    return read_kit_with_notes(path)[0]


def read_kit_with_notes(path: Path) -> tuple[Track, list[str]]:
    """Return the kit's track, and notes that name each omitted score bound and its default."""
    with open_bundle(path) as kit:
        forbidden_file = _find_unique_member(kit, "forbidden_frames.txt")
        config_file = _find_config_file(kit, forbidden_file)
        config = _decode_json_member(kit, config_file, _KitConfig)
        test_ids = config.detection_test_frame_ids
        if kit.find_members("detection_test_frame_ids.json") or not test_ids:
            test_ids = _decode_json_member(
                kit, _find_unique_member(kit, "detection_test_frame_ids.json"), tuple[str, ...]
            )
        _check_ids(test_ids, f"{path}: the list of test frames")
        forbidden_ids = _read_forbidden_ids(kit, forbidden_file, test_ids)

    name = re.sub(r"[\s_]+", "-", config.track_name.strip().lower())
    preset = load_preset_tracks().get(name)
    rules: dict[str, Any] = msgspec.to_builtins(preset) if preset else {}
    # The kit's dummy config specifies 5 frames, which is not the server's requirement.
    is_dummy = "dummy" in config_file and config.n_realism_frames == _DUMMY_FRAME_COUNT
    if preset is None and not is_dummy:
        rules["frame_count"] = config.n_realism_frames
    bounds, notes = _resolve_bounds(config, preset, f"{path}: {config_file}")
    rules |= {
        "name": name,
        "simulated": config.simulated,
        "uploads_per_day": config.uploads_per_day,
        "point_range": config.point_cloud_range,
        "classes": config.class_names,
        "normalisation": bounds,
        "test_ids": test_ids,
        "forbidden_ids": forbidden_ids,
    }
    try:
        return msgspec.convert(rules, Track), notes
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: {config_file}: {error}. Restore the file from the kit.") from error


def _resolve_bounds(
    config: _KitConfig, preset: Track | None, location: str
) -> tuple[dict[str, Any], list[str]]:
    """Return every metric's bounds, and notes. An unknown track does not inherit the 0.7 bound on AP."""
    configured = config.normalisation | config.normalization
    defaults = msgspec.structs.asdict(preset.normalisation if preset else Normalisation(AP=_FULL_AP_RANGE))
    omitted = [metric for metric in defaults if metric not in configured]
    if omitted and (unknown := [key for key in configured if key not in defaults]):
        raise InputError(
            f"{location}: `normalization` has the unknown key {format_truncated_list(unknown)} "
            f"and lacks {format_truncated_list(omitted)}. "
            f"Use the keys {format_truncated_list(list(defaults))}."
        )
    if preset or not omitted:
        return defaults | configured, []
    assumed = ", ".join(f"{metric} {list(defaults[metric])}" for metric in omitted)
    note = (
        f"{location} omits bounds from `normalization`, so these apply: {assumed}. If the server's differ, "
        "set them there, or under `normalisation` in a workspace's track.json."
    )
    return defaults | configured, [note]


def list_test_clouds(kit: Bundle) -> list[str]:
    """Return the names of the kit's members that are test clouds."""
    members = (PurePosixPath(name) for name in kit.sizes if not is_system_file(name))
    return [
        str(name) for name in members if name.parent.name == _TEST_CLOUD_DIRECTORY and name.suffix == ".bin"
    ]


def _find_unique_member(kit: Bundle, file_name: str) -> str:
    members = kit.find_members(file_name)
    if not members:
        raise InputError(f"{kit.path} holds no {file_name}. Give the whole starting kit, or its zip.")
    if len({kit.read(name, MAX_TEXT_BYTES) for name in members}) > 1:
        raise InputError(f"{kit.path} holds differing {' and '.join(members)}. Give the kit of one track.")
    return members[0]


def _find_config_file(kit: Bundle, forbidden_file: str) -> str:
    root = PurePosixPath(forbidden_file).parent
    standard_paths = (str(root / "config.json"), str(root / "reference_data_dummy" / "config.json"))
    return next((name for name in standard_paths if name in kit.sizes), None) or _find_unique_member(
        kit, "config.json"
    )


def _decode_json_member[T](kit: Bundle, name: str, schema: type[T]) -> T:
    location = f"{kit.path}: {name}"
    try:
        return msgspec.json.decode(decode_text(kit.read(name, MAX_TEXT_BYTES), location), type=schema)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{location}: {error}. Restore the file from the kit.") from error


def _read_forbidden_ids(kit: Bundle, name: str, test_ids: tuple[str, ...]) -> tuple[str, ...]:
    location = f"{kit.path}: {name}"
    lines = decode_text(kit.read(name, MAX_TEXT_BYTES), location).splitlines()
    ids = tuple(dict.fromkeys(text for line in lines if (text := line.partition("#")[0].strip())))
    _check_ids(ids, location)
    id_patterns = {frame.pattern for frame in map(parse_frame_id, test_ids) if frame}
    for text in ids:
        if (frame := parse_frame_id(text)) and frame.pattern not in id_patterns:
            raise InputError(
                f"{location}: '{text}' is not an id like {test_ids[0]}. Put one id on each line."
            )
    return ids


def _check_ids(ids: tuple[str, ...], location: str) -> None:
    if not ids:
        raise InputError(f"{location} names no frame. Restore the file from the kit.")
    for text in ids:
        if parse_frame_id(text) is None:
            raise InputError(
                f"{location}: '{text}' does not end in a frame number. Put one id in each entry."
            )
