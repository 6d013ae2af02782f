"""A toy workspace with two labelled real splits, `fit` and `check`, and detections with known errors."""

import re

import numpy as np

from engine import api
from tests.engine.datasets.samples import LUMPI_HEADER, encode_lumpi_ply
from tests.oracles.detection import compute_average_precision, filter_by_class, match_predictions
from tests.support import toy

CLASS_IDS = {"Person": 0, "Car": 1, "Van": 6}
FRAME_NUMBERS = {"fit": range(0, 480, 20), "check": range(2000, 2480, 20)}  # two seconds apart
POLE_CENTRES = [(30.25, y + 0.25, -1.0) for y in range(-20, 20, 8)]


def make_labels(frame_number):
    """Return the labels of one frame, on a jittered grid so that no two boxes overlap."""
    rng = np.random.default_rng([3, frame_number])
    grid_positions = rng.permutation([(x, y) for x in range(-24, 25, 8) for y in range(-24, 25, 8)])
    class_names = [class_name for class_name in CLASS_IDS for _ in range(4)]
    return [
        {
            "box": [*(position + rng.uniform(-1, 1, 2)), *toy.make_random_box(rng, class_name)[2:]],
            "class": class_name,
        }
        for position, class_name in zip(grid_positions, class_names, strict=False)
    ]


def make_ground_truth(split):
    """Return the labels of `split` by frame id, or of the test frames if `split` is None."""
    return (
        toy.make_ground_truth()
        if split is None
        else {f"{number:06d}": make_labels(number) for number in FRAME_NUMBERS[split]}
    )


def make_cloud(frame_number, objects):
    """Return an (N, 3) cloud with 30 points around the centre of each object and pole."""
    rng = np.random.default_rng([4, frame_number])
    centres = [*(label["box"][:3] for label in objects), *POLE_CENTRES]
    return np.concatenate([rng.normal(centre, 0.08, (30, 3)) for centre in centres]).astype("<f4")


def import_split(workspace_fixture, name, frames):
    directory = workspace_fixture.directory / name
    (directory / "lidar").mkdir(parents=True)
    rows = [LUMPI_HEADER]
    for frame, objects in frames.items():
        (directory / f"lidar/{frame}.ply").write_bytes(encode_lumpi_ply(make_cloud(int(frame), objects)))
        for actor, label in enumerate(objects):
            box = ",".join(map(str, label["box"]))
            rows.append(f"{int(frame) / 10},{actor},0,0,0,0,1,{CLASS_IDS[label['class']]},1,{box}")
    (directory / "Label.csv").write_text("\n".join(rows) + "\n")
    api.import_real(workspace_fixture.ws, directory, name)


def make_predictions(frames, fault=None, seed=0, noise=0.02):
    """Return the labels in `frames` as noisy predictions. `fault(box, class_name, rng)` mutates each box."""
    rng, predictions = np.random.default_rng([5, seed]), {}
    for frame, objects in frames.items():
        predictions[frame] = []
        for label in objects:
            box = np.array(label["box"]) + rng.normal(0, noise, 7) * (1, 1, 1, 0.5, 0.5, 0.5, 1)
            if fault:
                fault(box, label["class"], rng)
            predictions[frame].append(
                {"box": box.tolist(), "score": rng.uniform(0.35, 0.9), "class": label["class"]}
            )
    return predictions


def shrink_non_car_box(box, class_name, rng):
    """Shrink a Person or Van box in place, so that about half of them fall below the IoU threshold."""
    if class_name != "Car":
        box[3:5] *= rng.uniform(0.68, 0.8)


def import_model(workspace_fixture, name, fault=None, splits=(None, "fit", "check")):
    """Import predictions for each of `splits` (None is the test set), and return them by split."""
    predictions_by_split = {
        split: make_predictions(make_ground_truth(split), fault, seed) for seed, split in enumerate(splits)
    }
    for split, document in predictions_by_split.items():
        api.import_detections(
            workspace_fixture.ws,
            toy.write_json(workspace_fixture.make_path(".json"), document),
            name,
            split=split,
        )
    return predictions_by_split


def populate_workspace(workspace_fixture):
    for split in FRAME_NUMBERS:
        import_split(workspace_fixture, split, make_ground_truth(split))
    import_model(workspace_fixture, "small", shrink_non_car_box)
    return workspace_fixture


def compute_ap(predictions, ground_truth, class_name):
    """Return the 3D AP (IoU 0.5, R40) of one class, computed by the reference implementation."""
    scores, hits = match_predictions(predictions, ground_truth, class_name, "3d", 0.5)
    label_count = sum(len(filter_by_class(objects, class_name)) for objects in ground_truth.values())
    return compute_average_precision(hits[np.argsort(-scores, kind="stable")], label_count, 40)


def write_recipe(workspace_fixture, text, name="idea"):
    (path := workspace_fixture.directory / f"{name}.toml").write_text(text)
    return path


def upload_baseline(workspace_fixture, source="small"):
    """Build, upload and record the submission `v1`."""
    result = workspace_fixture.build_recipe(
        f'[other_classes]\nsource = "{source}"\n[frames]\nsource = "twin"\n', name="v1"
    )
    return workspace_fixture.upload_zip(result.zip)


def set_margin(workspace_fixture, margin):
    """Set the guard margin, in frames. `check` is forbidden from 400, and `fit` from 540."""
    config_path = workspace_fixture.ws.root / "engine.toml"
    config_path.write_text(re.sub(r"margin = \d+", f"margin = {margin}", config_path.read_text()))
