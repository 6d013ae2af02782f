"""Small frames whose classes differ in rarity, point count and shape."""

import numpy as np

from engine.structures.labels import Labels

SHAPES = {"Car": ((4.4, 1.9, 1.6), 260), "Van": ((5.2, 2.1, 2.2), 120), "Person": ((0.8, 0.7, 1.8), 25)}
FRAME_CLASS_NAMES = (
    ["Car", "Car"],
    ["Car"],
    [],
    ["Car", "Person"],
    ["Car", "Van"],
    ["Car"],
    ["Van", "Car", "Car"],
)


def make_frame(names, seed):
    """Return a cloud and labels: vehicles as one noisy side, people as filled boxes, and clutter."""
    rng = np.random.default_rng(seed)
    boxes, parts = [], [rng.uniform((-30, -30, -2), (30, 30, 1), (300, 3))]
    for index, name in enumerate(names):
        size, point_count = SHAPES[name]
        centre, yaw = (8 * index - 10, rng.uniform(-20, 20), -0.8), rng.uniform(-3, 3)
        local = rng.uniform(-0.49, 0.49, (point_count, 3)) * size
        if name != "Person":
            local[:, 1] = rng.normal(0.4 * size[1], 0.02, point_count)
        rotation = np.array([[np.cos(yaw), np.sin(yaw), 0], [-np.sin(yaw), np.cos(yaw), 0], [0, 0, 1]])
        parts.append(local @ rotation + centre)
        boxes.append([*centre, *size, yaw])
    return np.concatenate(parts).astype(np.float32), Labels.from_arrays(boxes, names)


def make_frames():
    return [make_frame(names, seed) for seed, names in enumerate(FRAME_CLASS_NAMES)]


def make_labels(names):
    """Return labels with placeholder boxes, for tests that read no cloud."""
    return Labels.from_arrays(np.ones((len(names), 7)), names)


def write_dataset(directory, scenes):
    for subdirectory in ("pcd", "lbl"):
        (directory / subdirectory).mkdir(parents=True)
    for index, (cloud, labels) in enumerate(scenes):
        np.save(directory / f"pcd/{index:06d}.npy", cloud)
        rows = [
            f"{' '.join(map(str, box))} {name}\n" for box, name in zip(labels.box, labels.name, strict=True)
        ]
        (directory / f"lbl/{index:06d}.txt").write_text("".join(rows))
    return directory
