"""A small simulated challenge, with a reference scoring server that shares no code with the engine."""

import json
import zipfile
from functools import cache

import numpy as np

from tests.oracles.detection import compute_detection_scores

CLASSES = ["Person", "Car", "Van", "Unknown"]
SCORED_CLASSES = CLASSES[:3]
TEST_IDS = ["001000", "001100", "001200", "001300"]
FORBIDDEN_IDS = [*TEST_IDS, "001500", "001600"]
POINT_RANGE = [-40, -40, -5, 40, 40, 5]
FRAME_COUNT = 3
CLASS_SIZES = {
    "Person": (0.8, 0.7, 1.8),
    "Car": (4.4, 1.9, 1.6),
    "Van": (5.2, 2.1, 2.2),
    "Unknown": (3, 1.5, 1.2),
}
DECLARATION = "I confirm that I did not train on any frame listed in forbidden_frames.txt, and that all " \
    "submitted detections were produced by a model trained only on synthetic data I generated."  # fmt: skip


def make_cloud(seed, point_count=2000, spread=(14, 16, 0.8)):
    """Return a Gaussian (N, 3) float32 cloud. `spread` is the standard deviation per axis, in metres."""
    return (np.random.default_rng(seed).normal(size=(point_count, 3)) * spread + (1, -2, -1)).astype("<f4")


def make_synthetic_frames(seed=0, frame_count=FRAME_COUNT):
    return [make_cloud([7, seed, number], spread=(12 + seed, 13, 0.6)) for number in range(frame_count)]


def make_random_box(rng, name):
    size = np.array(CLASS_SIZES[name]) * rng.uniform(0.9, 1.1, 3)
    return [*rng.uniform(-25, 25, 2), -1.0, *size, rng.uniform(-3, 3)]


def make_ground_truth():
    rng = np.random.default_rng(1)
    return {
        frame: [
            {"box": make_random_box(rng, name), "class": name} for name in SCORED_CLASSES for _ in range(4)
        ]
        for frame in TEST_IDS
    }


def make_kit_cloud(frame):
    """Return the (N, 3) cloud of a test frame: background, and points on each labelled object."""
    rng = np.random.default_rng(int(frame))
    on_objects = [
        rng.normal(label["box"][:3], 0.15, (rng.integers(5, 60), 3)) for label in make_ground_truth()[frame]
    ]
    return np.concatenate([make_cloud(int(frame)), *on_objects]).astype("<f4")


def make_predictions(seed=0, decimals=None):
    """Return noisy labels and false positives. Rounding scores to `decimals` creates ties."""
    rng = np.random.default_rng([2, seed])
    result = {}
    for frame, labels in make_ground_truth().items():
        candidates = [
            (np.array(label["box"]) + rng.normal(0, 0.09, 7) * np.sqrt(label["box"][3]), label["class"])
            for label in labels
            if rng.random() < 0.85
        ]
        candidates += [(np.array(make_random_box(rng, name)), name) for name in CLASSES for _ in range(3)]
        result[frame] = [
            {
                "box": candidates[index][0].round(3).tolist(),
                "score": round(rng.uniform(0.1, 1), decimals or 9),
                "class": candidates[index][1],
            }
            for index in rng.permutation(len(candidates))
        ]
    return result


def write_json(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))
    return path


def write_clouds(directory, clouds):
    directory.mkdir(parents=True, exist_ok=True)
    named_clouds = (
        clouds.items()
        if isinstance(clouds, dict)
        else ((f"{index:04d}", points) for index, points in enumerate(clouds, 1))
    )
    for name, points in named_clouds:
        points.tofile(directory / f"{name}.bin")
    return directory


def write_kit(directory, clouds=True):
    config = {
        "track_name": "Toy",
        "point_cloud_range": POINT_RANGE,
        "class_names": CLASSES,
        "n_realism_frames": FRAME_COUNT,
        "normalization": {"CD": [2, 30], "MMD": [0, 0.5], "EMD": [0, 5], "FPD": [0, 50], "AP": [0, 0.7]},
    }
    write_json(directory / "config.json", config)
    write_json(directory / "detection_test_frame_ids.json", TEST_IDS)
    (directory / "forbidden_frames.txt").write_text(
        "# Do not train on these.\n" + "\n".join(FORBIDDEN_IDS) + "\n"
    )
    if clouds:
        write_clouds(
            directory / "detection_test_frames", {frame: make_kit_cloud(frame) for frame in TEST_IDS}
        )
    return directory


def make_zip_members(boxes=None, frames=None):
    frames = make_synthetic_frames() if frames is None else frames
    return {
        "predictions.json": json.dumps(make_predictions() if boxes is None else boxes).encode(),
        "declaration.txt": DECLARATION.encode(),
        **{f"synthetic/{number:04d}.bin": points.tobytes() for number, points in enumerate(frames, 1)},
    }


def write_zip(path, contents):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, data in contents.items():
            archive.writestr(name, data)
    return path


def read_zip(path):
    """Return the parsed predictions and the bytes of each synthetic frame."""
    with zipfile.ZipFile(path) as archive:
        frames = sorted(name for name in archive.namelist() if name.startswith("synthetic/"))
        return json.loads(archive.read("predictions.json")), tuple(map(archive.read, frames))


def filter_by_class(document, name):
    return {
        frame: [entry for entry in entries if entry["class"] == name] for frame, entries in document.items()
    }


def get_class_scores(document, name):
    return [entry["score"] for entries in filter_by_class(document, name).values() for entry in entries]


def summarise_scores(aps, distances=(2.5, 0.001, 1.6, 0.9)):
    """Return the server's unrounded scores for per-class `aps` and `distances` (CD, MMD, EMD, FPD)."""
    cd, mmd, emd, fpd = distances
    mean_ap = float(np.mean([ap for ap in aps.values() if ap is not None]))
    detection = min(mean_ap / 0.7, 1)
    realism = float(1 - np.clip([(cd - 2) / 28, mmd / 0.5, emd / 5, fpd / 50], 0, 1).mean())
    return {
        "score_combined": 0.6 * detection + 0.4 * realism,
        "score_detection": detection,
        "score_realism": realism,
        "mAP_3d_0.5_R40": mean_ap,
        **dict(zip(("CD", "MMD", "EMD", "FPD"), distances, strict=True)),
        "valid_submission": 1,
        **{f"AP_3d_0.5_R40_{name}": ap for name, ap in aps.items()},
    }


def round_scores(scores, decimals=6):
    return {key: value and round(value, 8 if key == "MMD" else decimals) for key, value in scores.items()}


@cache
def _compute_distances(frames):
    from tests.oracles.realism import compute_realism_distances

    clouds = [np.frombuffer(data, "<f4").reshape(-1, 3) for data in frames]
    distances = compute_realism_distances(
        clouds, [make_cloud([9, number]) for number in range(3)], POINT_RANGE, sample_size=300
    )
    return tuple(distances[key] for key in ("CD", "MMD", "EMD", "FPD"))


def score_submission(zip_path):
    """Return the scores that the challenge server would report for `zip_path`."""
    document, frames = read_zip(zip_path)
    detection = compute_detection_scores(document, make_ground_truth(), CLASSES, sort=None)
    scores = summarise_scores(
        {name: detection[f"AP_3d_0.5_R40_{name}"] for name in CLASSES}, _compute_distances(frames)
    )
    return round_scores(
        scores | {key: detection[key] for key in ("mAP_3d_0.5_R11", "mAP_3d_0.7_R40", "mAP_bev_0.5_R40")}
    )
