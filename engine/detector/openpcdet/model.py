"""Inference with any LiDAR model of an installed OpenPCDet, one cloud at a time."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from engine.detector.checkpoint import load_weights
from engine.detector.config import read_settings
from engine.detector.inference import FrameDetections, NonFiniteOutputError
from engine.detector.openpcdet.pcdet_runtime import (
    import_pcdet,
    patch_numpy_aliases,
    seed_global_generators,
    wrap_pcdet_errors,
)
from engine.detector.pillars import require_columns

_logger = logging.getLogger("pcdet")


class PcdetModel:
    """The equivalent of `Detector` that uses pcdet's data processing and network, on CUDA."""

    def __init__(self, config: Path, checkpoint: Path) -> None:
        # Bases are merged here, and into a new mapping: pcdet's loader needs its tools/ as the working
        # directory, and its global config would leak one model's keys into the next.
        settings = read_settings(config)
        self._pcdet, self._checkpoint = import_pcdet(), checkpoint
        error_context = f"{config}: OpenPCDet cannot build this model"
        with (
            wrap_pcdet_errors(error_context, "Give the config that it was trained with."),
            seed_global_generators(),
            patch_numpy_aliases(),
        ):
            pcdet_config = self._pcdet.config_type(settings)
            self.class_names: tuple[str, ...] = tuple(map(str, pcdet_config.CLASS_NAMES))
            encoding = pcdet_config.DATA_CONFIG.POINT_FEATURE_ENCODING
            self._source_features = list(encoding.src_feature_list)
            self._used_features = list(encoding.used_feature_list)
            self._dataset = self._pcdet.datasets.DatasetTemplate(
                pcdet_config.DATA_CONFIG,
                pcdet_config.CLASS_NAMES,
                training=False,
                root_path=config.parent,
                logger=_logger,
            )
            self._network = self._pcdet.models.build_network(
                pcdet_config.MODEL, len(self.class_names), self._dataset
            )
            self._network.cuda().eval()
        self.origin = load_weights(self._network, checkpoint, len(self.class_names))

    def detect(self, points: NDArray[np.float32]) -> FrameDetections:
        """Detect boxes in an (N, C) cloud whose columns follow `src_feature_list`, ignoring extra ones."""
        points = self._pad_to_source_columns(points)
        low, high = np.reshape(self._dataset.point_cloud_range, (2, 3))
        if not ((points[:, :3] >= low) & (points[:, :3] < high)).all(axis=1).any():
            return FrameDetections(np.empty((0, 7)), np.empty(0), np.empty(0, np.int64), 0, 0)
        hint = "Check that the model needs only one LiDAR cloud, and that the GPU has enough memory."
        with (
            wrap_pcdet_errors(f"OpenPCDet cannot run {self._checkpoint}", hint),
            seed_global_generators(),
            torch.no_grad(),
        ):
            frame = self._dataset.prepare_data({"points": points, "frame_id": "0"})
            dropped = _count_dropped_points(frame, self._dataset)
            batch = self._dataset.collate_batch([frame])
            self._pcdet.models.load_data_to_gpu(batch)
            predictions = self._network(batch)[0][0]
            box, score, label = (
                predictions[key].cpu().double().numpy()
                for key in ("pred_boxes", "pred_scores", "pred_labels")
            )
        box = box[:, :7]  # the rest are velocities
        if not (np.isfinite(box).all() and np.isfinite(score).all()):
            raise NonFiniteOutputError(self._checkpoint, "boxes that are not finite")
        return FrameDetections(box, score, label.astype(np.int64) - 1, *dropped)

    def _pad_to_source_columns(self, cloud: NDArray[np.float32]) -> NDArray[np.float32]:
        """Zero-pad missing unused columns, because pcdet requires all of `src_feature_list`."""
        column_count = min(cloud.shape[1], len(self._source_features))
        require_columns(column_count, self._source_features, self._used_features)
        return np.pad(
            cloud[:, :column_count].astype(np.float32),
            ((0, 0), (0, len(self._source_features) - column_count)),
        )


def _count_dropped_points(frame: dict[str, Any], dataset: Any) -> tuple[int, int]:
    """Count the points dropped by the voxel cap and by the per-voxel point cap. pcdet reports neither."""
    if "voxel_coords" not in frame:  # point-based and dynamic encoders have no caps
        return 0, 0
    cells, point_counts = frame["voxel_coords"], frame["voxel_num_points"]
    if isinstance(cells, list):  # DOUBLE_FLIP: the unflipped cloud comes first
        cells, point_counts = cells[0], point_counts[0]
    low, size = np.array([dataset.point_cloud_range[:3], dataset.voxel_size], np.float32)
    index = np.floor((frame["points"][:, :3] - low) / size)
    index = index[((index >= 0) & (index < dataset.grid_size)).all(axis=1)].astype(np.int64)
    point_cells, kept_cells = (
        np.ravel_multi_index(coordinates.T, dataset.grid_size) for coordinates in (index, cells[:, ::-1])
    )
    points_in_kept_cells = int(np.isin(point_cells, kept_cells).sum())
    return len(point_cells) - points_in_kept_cells, points_in_kept_cells - int(point_counts.sum())
