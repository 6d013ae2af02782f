"""Labelled frames with known statistics, written in OpenPCDet's custom layout and imported as real."""

import numpy as np

from engine import api

GROUND_Z, FIRST_FRAME = -2.0, 2000
CAR = (4.5, 1.9, 1.6)


def make_label_row(x, y, size=CAR, name="Car", actor=None, yaw=0.0):
    return ([x, y, GROUND_Z + size[2] / 2, *size, yaw], name, actor)


def sample_box_points(box, count, rng):
    """Sample `count` points in the upper part of `box`, and 20 ground points inside it."""
    local = rng.uniform(-0.45, 0.45, (count + 20, 3)) * box[3:6]
    local[:count, 2] = rng.uniform(0.15, box[5] - 0.05, count)
    local[count:, 2] = rng.uniform(0.01, 0.08, 20)
    xy = complex(*box[:2]) + (local[:, 0] + 1j * local[:, 1]) * np.exp(1j * box[6])
    return np.c_[xy.real, xy.imag, GROUND_Z + local[:, 2]]


def import_frames(workspace_fixture, frames, name="street", count=lambda box: 30, synthetic=False):
    """Import `frames`, each a list of label rows, padded to 2,000 points with ground points."""
    directory, rng = workspace_fixture.make_path(""), np.random.default_rng(int(synthetic))
    for subdirectory in ("points", "labels"):
        (directory / subdirectory).mkdir(parents=True)
    for number, rows in enumerate(frames, FIRST_FRAME):
        on_objects = np.concatenate(
            [np.empty((0, 3)), *(sample_box_points(box, count(box), rng) for box, _, _ in rows)]
        )
        ground = rng.uniform((-39, -39, GROUND_Z - 0.1), (39, 39, GROUND_Z), (2000 - len(on_objects), 3))
        np.save(directory / "points" / f"{number:06d}.npy", np.r_[on_objects, ground].astype("<f4"))
        lines = ([*box, label, *([] if actor is None else [actor])] for box, label, actor in rows)
        text = "".join(" ".join(map(str, line)) + "\n" for line in lines)
        (directory / "labels" / f"{number:06d}.txt").write_text(text)
    (api.import_synthetic if synthetic else api.import_real)(workspace_fixture.ws, directory, name)


def make_car_frames(frames=12):
    """Return frames with four new cars each, on a road along x."""
    rng = np.random.default_rng(3)
    return [
        [
            make_label_row(-30 + 16 * slot + rng.uniform(0, 9), rng.uniform(9, 13),
                rng.normal(CAR, (0.3, 0.1, 0.1)), actor=10 * frame + slot)
            for slot in range(4)
        ]
        for frame in range(frames)
    ]  # fmt: skip
