"""Time the full-size detector's inference and training step on one real frame.

    ENGINE_TEST_DATA=DIR python -m benchmarks.detector

The baselines are reference implementations of OpenPCDet's passes. The weights are random, as no trained ones
are published. Both sides use the engine's NMS. If a GPU is available, the engine is also timed on it.
"""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial import KDTree

from benchmarks.reference_data import get_reference_data_directory
from benchmarks.timing import measure_median_seconds
from engine.detector.config import convert_settings, load_config, read_settings
from engine.detector.inference import Detector
from engine.detector.pillars import make_pillars
from engine.detector.precision import choose_precision
from engine.geometry.device import CPU, Device, choose_device
from engine.geometry.suppression import apply_nms
from engine.training.config import RunConfig
from engine.training.distributed import join_process_group
from engine.training.losses import TrainingSample
from engine.training.schema import TrainingConfig
from engine.training.settings_file import read_training_settings
from engine.training.targets import TargetAssigner
from engine.training.trainer import Trainer
from guards.clouds import Cloud
from tests.engine.detector.tiny import make_seeded_state
from tests.oracles.pointpillars import ReferencePointPillars
from tests.oracles.training import ReferenceTrainer

ROUNDS = 7
CANDIDATE_FRACTION = 0.005  # anchors above the score threshold: a few hundred per class
TOLERANCE = 1e-3


def apply_engine_nms(
    boxes: NDArray[np.float64], scores: NDArray[np.float64], iou_threshold: float
) -> NDArray[np.int64]:
    return apply_nms(boxes, scores, np.zeros(len(boxes), np.int64), iou_threshold)


def compare_timings(
    title: str, baseline: Callable[[], object], engines: dict[str, Callable[[], object]]
) -> None:
    baseline_s, *engine_times = measure_median_seconds([baseline, *engines.values()], ROUNDS)
    for name, engine_s in zip(engines, engine_times, strict=True):
        print(
            f"{title}: baseline {baseline_s:.3f} s, engine on {name} {engine_s:.3f} s: "
            f"{baseline_s / engine_s:.2f}x"
        )


def benchmark_inference(config: Path, cloud: Cloud, devices: dict[str, Device]) -> None:
    state = make_seeded_state(config, cloud, CANDIDATE_FRACTION)
    baseline = ReferencePointPillars(read_settings(config), state, apply_engine_nms)
    with tempfile.TemporaryDirectory() as directory:
        torch.save({"model_state": state}, checkpoint := Path(directory, "full-size.pth"))
        detectors = {name: Detector(config, checkpoint, device) for name, device in devices.items()}

    # These runs are also the warm-up. Boxes are matched by distance, as rounding can reorder close scores.
    expected, actual = (
        np.column_stack(baseline.detect(cloud)),
        np.column_stack(detectors["cpu"].detect(cloud)[:3]),
    )
    if not len(actual) or len(actual) != len(expected):
        raise SystemExit(f"The engine finds {len(actual):,} boxes and the baseline {len(expected):,}.")
    error = np.max(KDTree(actual).query(expected, p=np.inf)[0])
    if error > TOLERANCE:
        raise SystemExit(f"The engine's boxes differ from the baseline's by {error:.1e}.")
    print(f"{len(actual):,} boxes agree to {error:.1e}")
    engines = {name: lambda detector=detector: detector.detect(cloud) for name, detector in detectors.items()}
    compare_timings("Inference", lambda: baseline.detect(cloud), engines)


def benchmark_training(config: Path, cloud: Cloud, devices: dict[str, Device]) -> None:
    """Time one step: voxelisation, target assignment, forward and backward passes, clipping and AdamW."""
    settings = read_training_settings(config)
    run_config = RunConfig("", load_config(config), convert_settings(settings, TrainingConfig, config))
    annotations = json.loads(config.with_name("multi-head.loss.json").read_text())["boxes"]
    boxes = np.array([label["box"] for label in annotations])
    labels = np.array([run_config.detector.class_names.index(label["class"]) for label in annotations])
    data, assigner = (
        run_config.detector.data_config,
        TargetAssigner(run_config.detector, run_config.training.model.dense_head.thresholds),
    )
    trainers = {}
    for name, device in devices.items():
        with join_process_group(device) as context:
            trainers[name] = Trainer(run_config, 100, 0, choose_precision("auto", device), context)
    baseline = ReferenceTrainer(settings, trainers["cpu"].get_model_state())
    optimiser = torch.optim.AdamW(baseline.weights.values(), 3e-4)

    def run_engine_step(trainer: Trainer) -> float:
        return sum(
            trainer.train_step(
                [TrainingSample(make_pillars(cloud, data, len(cloud)), assigner(boxes, labels))]
            )
        )

    def run_baseline_step() -> float:
        optimiser.zero_grad()
        (loss := baseline.compute_losses([(cloud, boxes, labels)]).sum()).backward()
        torch.nn.utils.clip_grad_norm_(baseline.weights.values(), 10)
        optimiser.step()
        return loss.item()

    if (error := abs(run_engine_step(trainers["cpu"]) / run_baseline_step() - 1)) > TOLERANCE:
        raise SystemExit(f"The engine's loss differs from the baseline's by {error:.1e}.")
    print(f"The losses agree to {error:.1e}")
    compare_timings(
        "Training step",
        run_baseline_step,
        {name: lambda trainer=trainer: run_engine_step(trainer) for name, trainer in trainers.items()},
    )


def main() -> None:
    data = get_reference_data_directory()
    cloud = np.fromfile(data / "data/lumpi/real/0001.bin", "<f4").reshape(-1, 3)
    print(f"{len(cloud):,} points, {torch.get_num_threads()} CPU threads, median of {ROUNDS}")
    devices = {device.name: device for device in (CPU, choose_device("auto"))}
    for run_benchmark in (benchmark_inference, benchmark_training):
        run_benchmark(data / "expected/pointpillars/full-size.yaml", cloud, devices)


if __name__ == "__main__":
    main()
