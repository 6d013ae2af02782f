"""Adaptation of an OpenPCDet model config to a directory written by `engine dataset export`."""

from pathlib import Path

import msgspec
import yaml

from engine.datasets.openpcdet_files import DATABASE_INFOS, format_dataset_yaml, get_infos_file_name
from engine.detector.openpcdet.config_defaults import Settings, fill_defaults
from engine.io.pickles import read_pickle
from guards.errors import InputError, format_truncated_list
from guards.track import Track

DEFAULT_DATA_PATH = Path("../data/custom")  # relative to OpenPCDet's tools/
_LAYOUT_KEYS = ("DATASET", "DATA_PATH", "DATA_SPLIT", "INFO_PATH", "MAP_CLASS_TO_KITTI")
_GT_SAMPLING = "gt_sampling"


def configure_dataset(settings: Settings, track: Track, data_directory: Path | None) -> list[str]:
    """Point `settings` at an exported dataset, in place, and return notes.

    If `data_directory` is None, a config that already names a dataset is left unchanged.
    """
    data_config, classes = settings["DATA_CONFIG"], settings["CLASS_NAMES"]
    if data_directory is None and "DATASET" in data_config:
        return []
    if data_directory and not (data_directory / get_infos_file_name("val")).is_file():
        raise InputError(
            f"{data_directory} has no {get_infos_file_name('val')}. "
            "Give --data a directory from `engine dataset export`."
        )
    path = data_directory.resolve() if data_directory else DEFAULT_DATA_PATH
    defaults = yaml.safe_load(
        format_dataset_yaml(msgspec.structs.replace(track, classes=tuple(classes)), path, classes)
    )
    data_config.update({key: defaults[key] for key in _LAYOUT_KEYS})
    settings["MODEL"]["POST_PROCESSING"]["EVAL_METRIC"] = "kitti"  # the only one that CustomDataset has

    notes = (
        []
        if data_directory
        else [f"DATA_PATH is {path}, relative to OpenPCDet's tools/. Change it with --data."]
    )
    notes += _match_columns(
        data_config["POINT_FEATURE_ENCODING"], defaults["POINT_FEATURE_ENCODING"], data_directory
    )
    if unlabelled := [name for name in classes if name not in track.classes]:
        notes.append(
            f"An exported dataset has no labels spelt {format_truncated_list(unlabelled)}, so those will "
            "not train."
        )
    default_gt_sampling, *other_steps = defaults["DATA_AUGMENTOR"]["AUG_CONFIG_LIST"]
    if isinstance(data_config.get("DATA_AUGMENTOR"), list):
        data_config["DATA_AUGMENTOR"] = {"AUG_CONFIG_LIST": data_config["DATA_AUGMENTOR"]}
    fill_defaults(data_config, {"DATA_AUGMENTOR": {"DISABLE_AUG_LIST": [], "AUG_CONFIG_LIST": other_steps}})
    augmentor = data_config["DATA_AUGMENTOR"]
    for step in augmentor["AUG_CONFIG_LIST"]:
        if step["NAME"] == _GT_SAMPLING and _GT_SAMPLING not in augmentor["DISABLE_AUG_LIST"]:
            step.update({key: default_gt_sampling[key] for key in ("DB_INFO_PATH", "NUM_POINT_FEATURES")})
            step.pop("USE_ROAD_PLANE", None)  # only KITTI has those planes
            fill_defaults(
                step, {"PREPARE": {}, "REMOVE_EXTRA_WIDTH": default_gt_sampling["REMOVE_EXTRA_WIDTH"]}
            )
            if reason := _filter_gt_sampling(step, unlabelled, data_directory):
                augmentor["DISABLE_AUG_LIST"].append(_GT_SAMPLING)
                notes.append(f"{_GT_SAMPLING} is in DISABLE_AUG_LIST, since {reason}.")
    return notes


def _match_columns(encoding: Settings, exported: Settings, data_directory: Path | None) -> list[str]:
    """Set `src_feature_list` to the exported columns, as OpenPCDet requires, and return notes."""
    if missing_features := [
        name for name in encoding["used_feature_list"] if name not in exported["src_feature_list"]
    ]:
        cause = (
            f"The detector uses {format_truncated_list(missing_features)}, but an exported dataset holds "
            "only x, y and z."
        )
        if data_directory:
            raise InputError(
                f"{data_directory} is incompatible. {cause} Leave out --data, and set DATA_PATH."
            )
        return [cause]
    encoding["src_feature_list"] = exported["src_feature_list"]
    return []


def _filter_gt_sampling(step: Settings, unlabelled: list[str], data_directory: Path | None) -> str | None:
    """Remove from `SAMPLE_GROUPS` the classes that have no usable object, on which OpenPCDet fails.

    Return the reason if gt_sampling cannot run at all, otherwise None.
    """
    if unlabelled:
        return (
            "OpenPCDet needs every class in the object database, which cannot have "
            f"{format_truncated_list(unlabelled)}"
        )
    if data_directory is None:
        return None
    if not (database := data_directory / DATABASE_INFOS).exists():
        return f"{data_directory} was exported without --gt-database"
    try:
        objects = msgspec.convert(read_pickle(database), dict[str, list[Settings]])
        max_points = {
            name: max((entry["num_points_in_gt"] for entry in rows), default=0)
            for name, rows in objects.items()
        }
    except (msgspec.ValidationError, KeyError) as error:
        raise InputError(f"{database} is not an object database. Export the dataset again.") from error
    min_points = dict(entry.split(":") for entry in step["PREPARE"].get("filter_by_min_points", []))
    usable_classes = {
        name for name, points in max_points.items() if points >= max(int(min_points.get(name, 1)), 1)
    }
    step["SAMPLE_GROUPS"] = [
        entry for entry in step["SAMPLE_GROUPS"] if entry.split(":")[0] in usable_classes
    ]
    return None
