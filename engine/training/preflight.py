"""Checks on a sample of frames before training starts."""

from pathlib import Path

import numpy as np

from engine.datasets.examples import LabelledExamples
from engine.detector.pillars import find_missing_columns
from engine.detector.schema import PointFeatureEncoding
from engine.geometry.points import SortedCloud
from engine.geometry.subsampling import sample_evenly
from guards.errors import InputError, format_truncated_list

_SAMPLED_FRAME_COUNT = 10  # per dataset
_MIN_NON_EMPTY_FRACTION = 0.5


def validate_training_data(
    examples: LabelledExamples, encoding: PointFeatureEncoding, config_path: Path
) -> list[str]:
    """Raise if a dataset lacks a used column, or if none of its sampled boxes contains a point.

    Return a note for each dataset in which most boxes are empty.
    """
    indices_by_dataset: dict[str, list[int]] = {}
    for index, (dataset, _) in enumerate(examples.frames):
        if len(examples.labels[index]):
            indices_by_dataset.setdefault(dataset.name, []).append(index)
    notes = []
    for name, indices in indices_by_dataset.items():
        frames = [
            (examples.load_cloud(index), examples.labels[index].box)
            for index in sample_evenly(indices, _SAMPLED_FRAME_COUNT)
        ]
        column_count = min(cloud.shape[1] for cloud, _ in frames)
        if missing_columns := find_missing_columns(
            column_count, encoding.src_feature_list, encoding.used_feature_list
        ):
            raise InputError(
                f"The clouds of '{name}' lack {format_truncated_list(missing_columns)}. Remove that from "
                f"used_feature_list in {config_path}."
            )
        non_empty_fraction = np.concatenate(
            [SortedCloud(cloud).count_points(boxes) > 0 for cloud, boxes in frames]
        ).mean()
        if not non_empty_fraction:
            raise InputError(
                f"In {len(frames)} evenly spaced frames of '{name}', no label holds a point. Check with "
                "`engine view` that its boxes are in the clouds' frame, with z at their centres."
            )
        if non_empty_fraction < _MIN_NON_EMPTY_FRACTION:
            notes.append(
                f"Only about {non_empty_fraction:.0%} of the labels of '{name}' hold a point. "
                "Training ignored the rest."
            )
    return notes
