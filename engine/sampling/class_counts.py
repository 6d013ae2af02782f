"""Instance counts per frame and class."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from engine.structures.labels import Labels


@dataclass(frozen=True, eq=False)
class ClassCounts:
    classes: NDArray[np.str_]  # sorted, and only those that occur
    counts: NDArray[np.int64]  # (frames, classes)

    @classmethod
    def from_labels(cls, labels: Sequence[Labels]) -> "ClassCounts":
        classes, class_indices = np.unique(Labels.concatenate_labels(labels).name, return_inverse=True)
        counts = np.zeros((len(labels), len(classes)), np.int64)
        np.add.at(
            counts,
            (
                np.repeat(np.arange(len(labels)), [len(frame_labels) for frame_labels in labels]),
                class_indices,
            ),
            1,
        )
        return cls(classes, counts)

    @property
    def instance_counts(self) -> NDArray[np.int64]:
        return np.asarray(self.counts.sum(axis=0))

    @property
    def frame_counts(self) -> NDArray[np.int64]:
        """The number of frames that contain each class."""
        return np.asarray(np.count_nonzero(self.counts, axis=0))
