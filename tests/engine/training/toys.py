"""A dataset and a config that train in a second, on the toy track."""

import numpy as np
import yaml

from engine.datasets.label_text import format_labels
from engine.detector.config import read_settings
from engine.structures.labels import Labels
from engine.training.settings_file import BUILT_IN_CONFIGS
from tests.support import toy

GRID_POSITIONS = np.array([(x, y) for x in range(-12, 13, 8) for y in range(-12, 13, 8)])
GROUND_Z = -2.0


def make_frame(index):
    """Return a cloud and labels: flat ground, and boxes filled with points. Every fourth has a Van."""
    rng = np.random.default_rng([11, index])
    names = ["Car", "Car", "Car", "Person", "Person", *["Van"] * (index % 4 == 0)]
    size = np.array([toy.CLASS_SIZES[name] for name in names]) * rng.uniform(0.95, 1.05, (len(names), 3))
    centres = rng.permutation(GRID_POSITIONS)[: len(names)] + rng.uniform(-1, 1, (len(names), 2))
    yaw = rng.integers(4, size=len(names)) * np.pi / 2 + rng.normal(0, 0.1, len(names))
    boxes = np.column_stack([centres, GROUND_Z + size[:, 2] / 2, size, yaw])
    parts = [np.column_stack([rng.uniform(-16, 16, (600, 2)), np.full(600, GROUND_Z - 0.1)])]
    for box in boxes:
        local = rng.uniform(-0.49, 0.49, (120, 3)) * box[3:6]
        xy = (local[:, 0] + 1j * local[:, 1]) * np.exp(1j * box[6])
        parts.append(np.column_stack([xy.real, xy.imag, local[:, 2]]) + box[:3])
    return np.concatenate(parts).astype(np.float32), Labels.from_arrays(boxes, names)


def write_dataset(directory, frames):
    """Write `frames` in the twin's layout."""
    for subdirectory in ("pcd", "lbl"):
        (directory / subdirectory).mkdir(parents=True)
    for index, (cloud, labels) in enumerate(frames):
        np.save(directory / "pcd" / f"{index:06d}.npy", cloud)
        (directory / "lbl" / f"{index:06d}.txt").write_text(format_labels(labels, actors=True))
    return directory


def make_small_settings():
    settings = read_settings(BUILT_IN_CONFIGS["cpu"])
    settings["DATA_CONFIG"]["POINT_CLOUD_RANGE"] = [-16, -16, -5, 16, 16, 5]
    settings["DATA_CONFIG"]["DATA_PROCESSOR"][2]["VOXEL_SIZE"] = [0.5, 0.5]
    model = settings["MODEL"]
    model["VFE"]["NUM_FILTERS"], model["MAP_TO_BEV"]["NUM_BEV_FEATURES"] = [16], 16
    model["BACKBONE_2D"] |= {"LAYER_NUMS": [1, 1], "NUM_FILTERS": [16, 16], "NUM_UPSAMPLE_FILTERS": [16, 16]}
    settings["OPTIMIZATION"] |= {"NUM_EPOCHS": 2, "BATCH_SIZE_PER_GPU": 2, "LR": 0.02}
    return settings


def write_config(path, settings=None):
    path.write_text(yaml.safe_dump(settings or make_small_settings(), sort_keys=False))
    return path
