"""The files that OpenPCDet's CustomDataset reads besides points and labels."""

import math
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from engine.datasets.classes import RoadUserKind, find_road_user_kind
from engine.geometry.points import SortedCloud
from engine.structures.labels import Labels
from guards.clouds import Cloud
from guards.track import Track

DATABASE_DIRECTORY, DATABASE_INFOS = "gt_database", "custom_dbinfos_train.pkl"
_FEATURES = ("x", "y", "z")
_PILLARS_PER_SIDE = 512
_SAMPLED_PER_CLASS, _MIN_SAMPLED_POINTS = 10, 5
# OpenPCDet's own evaluation supports only KITTI's names, and requires one for every class.
_KITTI_NAMES: dict[RoadUserKind | None, str] = {
    "person": "Pedestrian", "car": "Car", "bicycle": "Cyclist", "motorcycle": "Cyclist",
    "bus": "Truck", "truck": "Truck", "van": "Van", None: "Person_sitting",
}  # fmt: skip

InfoRecord = dict[str, Any]


class _Pickler(pickle.Pickler):
    """Pickler that references no NumPy 2 module, because OpenPCDet usually runs on NumPy 1."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return np.ndarray, (value.shape, value.dtype.str, bytearray(value.tobytes()))
        return NotImplemented


def write_pickle(path: Path, value: object) -> None:
    with path.open("wb") as file:
        _Pickler(file, protocol=4).dump(value)


def get_infos_file_name(part: str) -> str:
    return f"custom_infos_{part}.pkl"


def make_frame_info(frame: str, labels: Labels) -> InfoRecord:
    return {
        "point_cloud": {"num_features": len(_FEATURES), "lidar_idx": frame},
        "annos": {"name": labels.name, "gt_boxes_lidar": labels.box.astype(np.float32)},
    }


def write_objects(directory: Path, frame: str, points: Cloud, labels: Labels) -> list[InfoRecord]:
    """Write each object's points relative to its centre, for `gt_sampling`, and return their records."""
    records = []
    box_indices, point_indices = SortedCloud(points).find_point_indices(labels.box)
    for index, (name, box) in enumerate(zip(labels.name.tolist(), labels.box.astype("<f4"), strict=True)):
        if len(rows := np.sort(point_indices[box_indices == index])):
            path = f"{DATABASE_DIRECTORY}/{frame}_{name}_{index}.bin"
            (points[rows] - box[:3]).tofile(directory / path)
            records.append(
                {
                    "name": name,
                    "path": path,
                    "gt_idx": index,
                    "box3d_lidar": box,
                    "num_points_in_gt": len(rows),
                }
            )
    return records


def can_sample(records: list[InfoRecord]) -> bool:
    """Return whether a record passes the point filter. `gt_sampling` fails on a class with none."""
    return any(record["num_points_in_gt"] >= _MIN_SAMPLED_POINTS for record in records)


def format_dataset_yaml(track: Track, data_path: Path, sampled: list[str]) -> str:
    """Return the dataset config. `sampled` lists the classes in the object database, if there is one."""
    x, y, z = (track.point_range[axis + 3] - track.point_range[axis] for axis in range(3))
    augmentations = [
        *([_make_sampling_config(sampled)] if sampled else []),
        {"NAME": "random_world_flip", "ALONG_AXIS_LIST": ["x", "y"]},
        {"NAME": "random_world_rotation", "WORLD_ROT_ANGLE": [-math.pi / 4, math.pi / 4]},
        {"NAME": "random_world_scaling", "WORLD_SCALE_RANGE": [0.95, 1.05]},
    ]
    config = {
        "DATASET": "CustomDataset",
        "DATA_PATH": str(data_path),
        "POINT_CLOUD_RANGE": list(track.point_range),
        "MAP_CLASS_TO_KITTI": {name: _KITTI_NAMES[find_road_user_kind(name)] for name in track.classes},
        "DATA_SPLIT": {"train": "train", "test": "val"},
        "INFO_PATH": {"train": [get_infos_file_name("train")], "test": [get_infos_file_name("val")]},
        "POINT_FEATURE_ENCODING": {
            "encoding_type": "absolute_coordinates_encoding",
            "used_feature_list": list(_FEATURES),
            "src_feature_list": list(_FEATURES),
        },
        "DATA_AUGMENTOR": {"DISABLE_AUG_LIST": [], "AUG_CONFIG_LIST": augmentations},
        "DATA_PROCESSOR": [
            {"NAME": "mask_points_and_boxes_outside_range", "REMOVE_OUTSIDE_BOXES": True},
            {"NAME": "shuffle_points", "SHUFFLE_ENABLED": {"train": True, "test": False}},
            {
                "NAME": "transform_points_to_voxels",
                "VOXEL_SIZE": [x / _PILLARS_PER_SIDE, y / _PILLARS_PER_SIDE, z],
                "MAX_POINTS_PER_VOXEL": 32,
                "MAX_NUMBER_OF_VOXELS": {"train": 40_000, "test": 40_000},
            },
        ],
    }
    header = (
        "# Give this file as DATA_CONFIG._BASE_CONFIG_ of a model. Edit DATA_PATH if the directory moves.\n"
    )
    return header + yaml.safe_dump(config, sort_keys=False, default_flow_style=None, allow_unicode=True)


def _make_sampling_config(classes: list[str]) -> dict[str, Any]:
    return {
        "NAME": "gt_sampling",
        "DB_INFO_PATH": [DATABASE_INFOS],
        "PREPARE": {"filter_by_min_points": [f"{name}:{_MIN_SAMPLED_POINTS}" for name in classes]},
        "SAMPLE_GROUPS": [f"{name}:{_SAMPLED_PER_CLASS}" for name in classes],
        "NUM_POINT_FEATURES": len(_FEATURES),
        "REMOVE_EXTRA_WIDTH": [0.0, 0.0, 0.0],
        "LIMIT_WHOLE_SCENE": True,
    }
