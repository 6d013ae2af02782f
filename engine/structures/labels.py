"""One frame's labelled boxes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from guards.clouds import is_in_range
from guards.predictions import PredictionEntry

NO_ACTOR = -1


@dataclass(frozen=True, eq=False)
class Labels:
    # (N, 7) in cloud coordinates: centre x, y, z, length, width and height in metres, yaw in radians
    box: NDArray[np.float64]
    name: NDArray[np.str_]  # (N,) class names, as the dataset spells them
    actor: NDArray[np.int64]  # (N,) object ids that are stable across frames, or NO_ACTOR

    @classmethod
    def from_arrays(cls, box: ArrayLike = (), name: ArrayLike = (), actor: ArrayLike = NO_ACTOR) -> "Labels":
        boxes = np.asarray(box, np.float64).reshape(-1, 7)
        actors = np.broadcast_to(np.asarray(actor, np.int64), len(boxes))
        return cls(boxes, np.asarray(name, np.str_), actors)

    @classmethod
    def concatenate_labels(cls, parts: Sequence["Labels"]) -> "Labels":
        columns = zip(
            *((part.box, part.name, part.actor) for part in (cls.from_arrays(), *parts)), strict=True
        )
        return cls(*map(np.concatenate, columns))

    def __len__(self) -> int:
        return len(self.box)

    def select_rows(self, rows: NDArray[np.integer] | NDArray[np.bool_] | slice) -> "Labels":
        return Labels(self.box[rows], self.name[rows], self.actor[rows])

    def crop_to_range(self, point_range: Sequence[float]) -> "Labels":
        """Return the labels whose box centres lie in `point_range`."""
        return self.select_rows(is_in_range(self.box, point_range))

    def as_entries(self) -> list[PredictionEntry]:
        """Return the labels as entries of a ground-truth file."""
        return [
            PredictionEntry(box, name=name)
            for box, name in zip(self.box.tolist(), self.name.tolist(), strict=True)
        ]
