"""Conversion of a labelled frame to pillars and anchor targets."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from engine.datasets.examples import LabelledExamples
from engine.detector.pillars import make_pillars, prepare_points, require_columns
from engine.geometry.points import SortedCloud
from engine.structures.labels import Labels
from engine.training.augmentation import apply_global_augmentation
from engine.training.config import RunConfig
from engine.training.losses import TrainingSample
from engine.training.object_pasting import ObjectPaster
from engine.training.schema import PasteStep
from engine.training.targets import TargetAssigner
from guards.clouds import Cloud


class SampleBuilder:
    """A builder of training samples.

    A sample depends only on the seed, frame index and draw key, so it is the same for any number of threads
    or ranks, and after resuming.
    """

    def __init__(self, examples: LabelledExamples, config: RunConfig, seed: int) -> None:
        self._examples, self._seed, self._data = examples, seed, config.detector.data_config
        steps = config.training.data_config.data_augmentor.aug_config_list
        self._pasters = [
            ObjectPaster(examples.labels, partial(self._read_cloud, seed=seed), step, seed)
            for step in steps
            if isinstance(step, PasteStep)
        ]
        self._global_augmentations = [step for step in steps if not isinstance(step, PasteStep)]
        self._assign_targets = TargetAssigner(config.detector, config.training.model.dense_head.thresholds)
        self._class_indices = {name: label for label, name in enumerate(config.detector.class_names)}

    def load_augmented_frame(self, frame_index: int, draw_key: Sequence[int]) -> tuple[Cloud, Labels]:
        """Return the augmented frame, without labels that are out of range or empty after subsampling."""
        rng = np.random.default_rng([self._seed, *draw_key])
        cloud = self._read_cloud(frame_index, int(rng.integers(2**63)))
        labels, sorted_cloud = self._examples.labels[frame_index], SortedCloud(cloud)
        labels = labels.select_rows(sorted_cloud.count_points(labels.box) > 0)
        for paste in self._pasters:
            cloud, labels = paste(cloud, labels, sorted_cloud, rng)
        boxes = labels.box
        for step in self._global_augmentations:
            cloud, boxes = apply_global_augmentation(cloud, boxes, step, rng)
        labels = Labels(boxes, labels.name, labels.actor).crop_to_range(self._data.point_cloud_range)
        return prepare_points(cloud, self._data, rng), labels

    def __call__(self, frame_index: int, draw_key: Sequence[int]) -> TrainingSample:
        """Build a sample. A frame without boxes is kept: replacing it would bias the sampler."""
        cloud, labels = self.load_augmented_frame(frame_index, draw_key)
        caps = self._data.voxels.max_number_of_voxels
        class_indices = np.array([self._class_indices[name] for name in labels.name.tolist()], np.int64)
        return TrainingSample(
            make_pillars(cloud, self._data, caps.train or caps.test),
            self._assign_targets(labels.box, class_indices),
        )

    def _read_cloud(self, frame_index: int, seed: int) -> Cloud:
        """Read a cloud without trailing unused columns, so objects can be pasted across datasets."""
        cloud, encoding = self._examples.load_cloud(frame_index, seed), self._data.point_feature_encoding
        require_columns(cloud.shape[1], encoding.src_feature_list, encoding.used_feature_list)
        return cloud[:, : max(encoding.columns) + 1]
