"""Validation of a checkpoint on labelled frames, with the server's metrics."""

from pathlib import Path

import numpy as np

from engine.datasets.examples import LabelledExamples
from engine.detector.batch_inference import run_inference
from engine.detector.inference import Detector
from engine.geometry.device import Device
from engine.geometry.points import SortedCloud
from engine.metrics.detection import score_detections
from engine.structures.labels import Labels
from engine.utils.parallel import map_parallel, with_progress
from guards.boxes import Boxes
from guards.score_formula import MEAN_AP, get_ap_key


class CheckpointValidator:
    """In-memory validation frames. Boxes without points are dropped: a twin also labels occluded actors."""

    def __init__(self, examples: LabelledExamples) -> None:
        self._clouds = list(
            map_parallel(examples.load_cloud, range(len(examples)), "Reading the validation frames")
        )
        visible_labels = [
            labels.select_rows(SortedCloud(cloud).count_points(labels.box) > 0)
            for cloud, labels in zip(self._clouds, examples.labels, strict=True)
        ]
        self._frame_indices = np.repeat(np.arange(len(visible_labels)), list(map(len, visible_labels)))
        self._labels = Labels.concatenate_labels(visible_labels)

    def __call__(self, config: Path, checkpoint: Path, device: Device) -> dict[str, float | None]:
        """Return mAP and per-class AP under the server's keys. A class that the detector lacks scores 0."""
        detector = Detector(config, checkpoint, device)
        detections = run_inference(
            detector, with_progress(self._clouds, len(self._clouds), "Validating"), "id"
        )
        all_boxes = Boxes.from_arrays(
            self._frame_indices, self._labels.box, np.ones(len(self._frame_indices))
        )
        class_names = dict.fromkeys([*detector.class_names, *np.unique(self._labels.name).tolist()])
        ground_truth = {name: all_boxes.select_rows(self._labels.name == name) for name in class_names}
        scores = score_detections(
            {name: detections.get_class_boxes(name) for name in ground_truth}, ground_truth
        ).scores
        return {key: scores[key] for key in (MEAN_AP, *map(get_ap_key, ground_truth))}
