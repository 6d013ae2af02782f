"""Time sweeps of 1,000 settings for one class on 120 frames, against the reference implementation.

    python -m benchmarks.sweep

The frames come from the practice track. The boxes are its labels with noise, plus as many false positives as
the ECCV 2026 entry has. Each time covers the whole command, which also confirms on 120 other frames. The
baseline's time is extrapolated from two settings.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from engine import api
from engine.datasets.dataset import open_dataset
from tests.oracles import detection, stages
from tests.support import labelled_site, toy

FRAME_COUNT = 120
BOXES_PER_FRAME = {"Person": 130, "Car": 45}
FOOTPRINTS = {"resize.length": "1.00:1.18:0.02", "resize.width": "1.00:1.18:0.02"}
SIZES = FOOTPRINTS | {"resize.height": "0.96:1.05:0.01"}
SWEEPS = {
    "100 sizes, 10 re-ranks": FOOTPRINTS | {"rerank.beta": "0.1:1.0:0.1"},
    "1,000 sizes": SIZES,
    "1,000 sizes, each re-ranked": SIZES | {"rerank.beta": "0.7"},
}


def generate_split_inputs(workspace: api.Workspace, split: str) -> tuple[dict, dict, dict]:
    """Return a split's clouds, labels and generated predictions, each by frame id."""
    rng, boxes = np.random.default_rng(len(split)), {}
    with open_dataset(workspace, split, "inspection") as dataset:
        clouds = {frame: dataset.load_cloud(frame) for frame in dataset.frames}
        labels = {frame: dataset.load_labels(frame) for frame in dataset.frames}
    truth = {
        frame: [
            {"box": box, "class": name}
            for box, name in zip(frame_labels.box.tolist(), frame_labels.name, strict=True)
        ]
        for frame, frame_labels in labels.items()
    }
    for frame, frame_labels in labels.items():
        boxes[frame] = []
        for name, box_count in BOXES_PER_FRAME.items():
            true_boxes = frame_labels.box[frame_labels.name == name][:box_count]
            predicted = np.resize(true_boxes, (box_count, 7)) * (1, 1, 1, 0.9, 0.9, 1, 1) + rng.normal(
                0, 0.07, (box_count, 7)
            )
            # Centre false positives on points, as a detector does, so that point counting costs as much.
            predicted[len(true_boxes) :, :2] = rng.choice(clouds[frame], box_count - len(true_boxes))[:, :2]
            score = rng.uniform(0.1, np.where(np.arange(box_count) < len(true_boxes), 1.0, 0.5))
            boxes[frame] += [
                {"box": box, "score": score, "class": name}
                for box, score in zip(predicted.tolist(), score.tolist(), strict=True)
            ]
    return clouds, truth, boxes


def compute_reference_ap(clouds: dict, truth: dict, boxes: dict, name: str, setting: dict) -> float:
    scale = (1, 1, 1, *(setting.get(f"resize.{side}", 1) for side in ("length", "width", "height")), 1)
    predictions = {}
    for frame, entries in boxes.items():
        pairs = [
            (np.multiply(entry["box"], scale), entry["score"])
            for entry in detection.filter_by_class(entries, name)
        ]
        if "rerank.beta" in setting:
            pairs = stages.rerank_boxes(pairs, clouds[frame], setting["rerank.beta"])
        predictions[frame] = [{"box": box, "score": score, "class": name} for box, score in pairs]
    return labelled_site.compute_ap(predictions, truth, name)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(scratch, "practice")
        api.create_practice(directory, twin_frames=50, real_frames=FRAME_COUNT)
        workspace, data = api.Workspace(directory), {}
        for split in ("real", "val"):
            data[split] = generate_split_inputs(workspace, split)
            path = toy.write_json(Path(scratch, f"{split}.json"), data[split][2])
            api.import_detections(workspace, path, "model", split=split)
        for name in BOXES_PER_FRAME:
            for title, values in SWEEPS.items():
                vary = [f"--vary={key}={value}" for key, value in values.items()]
                command = [
                    "tune",
                    "model",
                    "--split=real",
                    "--confirm=val",
                    f"--class={name}",
                    "--json",
                    *vary,
                ]
                start = time.perf_counter()
                process = subprocess.run(
                    [sys.executable, "-m", "engine", "-C", directory, *command],
                    capture_output=True,
                    check=True,
                )
                seconds, result = time.perf_counter() - start, json.loads(process.stdout)["classes"][name]
                start = time.perf_counter()
                for setting in (checked_settings := result["best_settings"][::10]):
                    assert (
                        abs(compute_reference_ap(*data["real"], name, setting["values"]) - setting["ap"])
                        < 1e-6
                    )
                baseline_s = (time.perf_counter() - start) / len(checked_settings) * result["settings"]
                print(
                    f"{name}, {title}: {result['settings']:,} settings in {seconds:.1f} s; "
                    f"baseline {baseline_s:,.0f} s; {baseline_s / seconds:,.0f}x",
                    flush=True,
                )


if __name__ == "__main__":
    main()
