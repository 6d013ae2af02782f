"""Train on simulated HDL-64E streets only, then score Car on real KITTI frames.

    python -m benchmarks.sim_to_real KITTI_DIR [--work DIR]

KITTI_DIR contains velodyne/, label_2/ and calib/. `--work` keeps the scenes and the detector, so that later
runs skip training. No KITTI data is used in training.

Every Car label is ground truth, regardless of distance, occlusion and truncation. Every detection with a
corner in the camera's view is scored, even on a Van or in a DontCare region. That is stricter than KITTI's
protocol.
"""

import argparse
import json
import logging
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine import api
from engine.datasets.kitti_labels import read_kitti_labels, read_lidar_to_image
from engine.detector.batch_inference import run_inference
from engine.detector.inference import Detector
from engine.io.clouds import read_cloud
from engine.metrics.detection import score_class
from guards.boxes import Boxes

FRAME_COUNT, POINT_COUNT = 6000, 100_000  # more points than a frame has, so that none is subsampled
RANGE = [0, -40, -4, 70, 40, 2]
CLASSES = ["Car", "Van", "Truck", "Bus", "Person", "Bicycle", "Motorcycle"]
IMAGE_WIDTH = 1242


def train_on_streets(work_directory: Path) -> Detector:
    if not (work_directory / "engine.toml").exists():
        (kit := work_directory / "kit").mkdir(parents=True, exist_ok=True)
        track = {
            "track_name": "streets",
            "point_cloud_range": RANGE,
            "class_names": CLASSES,
            "simulated": True,
        }
        (kit / "config.json").write_text(json.dumps(track | {"detection_test_frame_ids": ["999999"]}))
        (kit / "forbidden_frames.txt").write_text("999999\n")
        api.init(work_directory, kit, "Benchmark")
    workspace, start = api.Workspace(work_directory), time.perf_counter()
    if [dataset.frames for dataset in api.list_datasets(workspace)] != [FRAME_COUNT]:
        api.simulate_scenes(
            workspace, "streets", FRAME_COUNT, layout="street", rig="hdl64", points=POINT_COUNT
        )
    simulated = time.perf_counter()
    config = Path(__file__).with_name("street.yaml")
    result = api.train(workspace, "streets", "detector", config=config, points=POINT_COUNT)
    minutes = np.diff([start, simulated, time.perf_counter()]) / 60
    print(f"Simulated for {minutes[0]:.1f} min, and trained for {minutes[1]:.1f} min")
    print(f"Car 3D AP on held-out simulated frames: {result.epochs[-1].validation['AP_3d_0.5_R40_Car']:.3f}")
    return Detector(Path(result.config), Path(result.checkpoint))


def is_in_camera_view(boxes: NDArray[np.float64], to_image: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Return whether each (N, 7) box has a footprint corner in the camera's horizontal field of view."""
    x, y, z, length, width, _, yaw = boxes.T[:, :, None]
    offsets = (length * [1, 1, -1, -1] + 1j * width * [1, -1, 1, -1]) / 2 * np.exp(1j * yaw)
    corners = np.stack(np.broadcast_arrays(x + offsets.real, y + offsets.imag, z, 1.0), axis=2)
    column, _, depth = np.moveaxis(corners @ to_image.T, 2, 0)
    return ((depth > 0) & (column >= 0) & (column <= IMAGE_WIDTH * depth)).any(axis=1)


class KittiData(NamedTuple):
    clouds: list[Path]
    cameras: list[NDArray[np.float64]]
    cars: Boxes


def read_kitti(directory: Path) -> KittiData:
    """Read labels and calibrations. Call this before training, so that an invalid file fails early."""
    directory = directory / "training" if (directory / "training").is_dir() else directory
    labels = sorted(directory.glob("label_2/[!.]*.txt"))
    clouds = [directory / "velodyne" / f"{path.stem}.bin" for path in labels]
    calibrations = [directory / "calib" / path.name for path in labels]
    if missing := [
        path for path in clouds + calibrations or [directory / "label_2/*.txt"] if not path.is_file()
    ]:
        raise SystemExit(f"{missing[0]} is missing. Pass a directory with velodyne/, label_2/ and calib/.")
    cars = [
        frame_labels.box[frame_labels.name == "Car"]
        for frame_labels in map(read_kitti_labels, labels, calibrations)
    ]
    frame = np.repeat(np.arange(len(cars)), list(map(len, cars)))
    if not len(frame):
        raise SystemExit(f"{directory} has no Car label to score.")
    truth = Boxes.from_arrays(frame, np.concatenate(cars), np.ones(len(frame)))
    return KittiData(clouds, list(map(read_lidar_to_image, calibrations)), truth)


def score_detector(detector: Detector, kitti: KittiData) -> None:
    detections = run_inference(
        detector, (read_cloud(path, 4) for path in kitti.clouds), "id"
    ).get_class_boxes("Car")
    in_view = np.zeros(len(detections), bool)
    for frame, rows in detections.iter_frames():
        in_view[rows] = is_in_camera_view(detections.box[rows], kitti.cameras[frame])
    ap = score_class(detections.select_rows(in_view), kitti.cars).ap
    print(f"{len(kitti.clouds)} real frames, {len(kitti.cars)} cars, {in_view.sum()} detections in view")
    print(f"Car BEV AP (IoU 0.5, R40): {ap['bev_0.5_R40']:.3f}")
    print(f"Car BEV AP at IoU 0.7: {ap['bev_0.7_R40']:.3f}; 3D AP at IoU 0.5: {ap['3d_0.5_R40']:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kitti", type=Path)
    parser.add_argument("--work", type=Path)
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("engine").setLevel(logging.INFO)
    try:
        kitti = read_kitti(arguments.kitti)
        with tempfile.TemporaryDirectory() as scratch:
            score_detector(train_on_streets(arguments.work or Path(scratch)), kitti)
    except api.Refusal as error:
        raise SystemExit(str(error)) from error


if __name__ == "__main__":
    main()
