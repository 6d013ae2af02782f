"""Inference with a trained PointPillars model, one cloud at a time."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from engine.detector.checkpoint import load_weights
from engine.detector.config import load_config
from engine.detector.decoding import BoxDecoder
from engine.detector.layers import fold_batch_norm
from engine.detector.network import PointPillars
from engine.detector.origin import compute_geometry_digest
from engine.detector.pillars import make_pillars, prepare_points
from engine.detector.precision import disable_tf32
from engine.geometry.device import CPU, Device
from guards.errors import InputError


class FrameDetections(NamedTuple):
    """A frame's boxes by descending score. With separate heads, they are grouped by class."""

    box: NDArray[np.float64]  # (N, 7)
    score: NDArray[np.float64]
    label: NDArray[np.int64]  # 0-based indices into `class_names`
    dropped_by_pillar_cap: int  # points lost to MAX_NUMBER_OF_VOXELS
    dropped_by_point_cap: int  # points lost to MAX_POINTS_PER_VOXEL


class NonFiniteOutputError(InputError):
    def __init__(self, checkpoint: Path, description: str) -> None:
        super().__init__(checkpoint, description)
        self.checkpoint, self.description = checkpoint, description

    def __str__(self) -> str:
        return (
            f"{self.checkpoint} gives {self.description} on this cloud. Check that the cloud's columns have "
            "the scale that it was trained on, or use an earlier checkpoint."
        )


class Detector:
    """A PointPillars detector, loaded from an OpenPCDet config and checkpoint."""

    def __init__(self, config: Path, checkpoint: Path, device: Device = CPU) -> None:
        settings = load_config(config)
        self.class_names: tuple[str, ...] = settings.class_names
        self._data, self._checkpoint = settings.data_config, checkpoint

        self._network = PointPillars(settings)
        self.origin = load_weights(self._network, checkpoint, len(self.class_names))
        if self.origin and self.origin.geometry != compute_geometry_digest(settings):
            raise InputError(
                f"{checkpoint} was trained with other classes, range, voxel size or anchors than {config} "
                "has, so its boxes would be wrong. Give the config.yaml of its run."
            )
        fold_batch_norm(self._network)
        self._network.move_to_device(device.name)
        self._decode = BoxDecoder(settings, self._network.dense_head.predictors, device)

    def detect(self, points: NDArray[np.float32]) -> FrameDetections:
        """Detect boxes in an (N, C) cloud whose columns follow `src_feature_list`, ignoring extra ones."""
        max_pillars = self._data.voxels.max_number_of_voxels.test
        pillars = make_pillars(prepare_points(points, self._data), self._data, max_pillars)
        if not len(pillars.points):
            # The biases alone could produce detections on an empty feature map.
            return FrameDetections(np.empty((0, 7)), np.empty(0), np.empty(0, np.int64), 0, 0)
        try:
            with torch.inference_mode(), disable_tf32():
                boxes = self._decode(self._network.extract_features([pillars])[0])
        except FloatingPointError as error:
            raise NonFiniteOutputError(self._checkpoint, str(error)) from error
        return FrameDetections(*boxes, pillars.dropped_by_pillar_cap, pillars.dropped_by_point_cap)
