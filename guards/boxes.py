"""One class's detections over a list of frames."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

NATIVE = -1
BOX_COLUMNS = ("x", "y", "z", "length", "width", "height", "yaw")


@dataclass(frozen=True, eq=False)
class Boxes:
    """Columnar boxes, sorted by frame. The file's order is kept within a frame, and affects the hash."""

    frame: NDArray[np.int64]  # (N,): indices into the list of frame ids
    box: NDArray[np.float64]  # (N, 7): x, y, z, length, width, height in metres, and yaw in radians
    score: NDArray[np.float64]  # (N,)
    donor: NDArray[np.int16]  # (N,): the index of the class that a box was copied from, or NATIVE
    appended: NDArray[np.bool_]  # (N,): copies that must rank below the other boxes of the class
    view: NDArray[np.int16]  # (N,): the index of the model and view that detected a box; zero after fusion

    @classmethod
    def from_arrays(
        cls, frame: NDArray[np.int64], box: NDArray[np.float64], score: NDArray[np.float64]
    ) -> "Boxes":
        provenance_columns = (
            np.full(len(frame), NATIVE, np.int16),
            np.zeros(len(frame), bool),
            np.zeros(len(frame), np.int16),
        )
        return cls(frame, box, score, *provenance_columns)._sort_by_frame()

    @classmethod
    def create_empty(cls) -> "Boxes":
        return cls.from_arrays(np.empty(0, np.int64), np.empty((0, 7)), np.empty(0))

    @classmethod
    def concatenate_by_frame(cls, parts: Sequence["Boxes"]) -> "Boxes":
        """Concatenate `parts`, keeping their order within each frame."""
        columns = zip(*(part._get_columns() for part in parts), strict=True)
        return cls(*map(np.concatenate, columns))._sort_by_frame()

    @classmethod
    def from_views(cls, views: Sequence["Boxes"]) -> "Boxes":
        return cls.concatenate_by_frame(
            [
                boxes.replace_columns(view=np.full(len(boxes), index, np.int16))
                for index, boxes in enumerate(views)
            ]
        )

    def __len__(self) -> int:
        return len(self.frame)

    def select_rows(self, rows: NDArray[np.int64] | NDArray[np.bool_]) -> "Boxes":
        return Boxes(*(column[rows] for column in self._get_columns()))

    def replace_columns(self, **columns: NDArray[Any]) -> "Boxes":
        return replace(self, **columns)

    def compute_score_ranks(self) -> NDArray[np.intp]:
        """Return each score's dense rank, from the lowest. AP depends on the scores only through these."""
        return np.unique(self.score, return_inverse=True)[1]

    def count_derived(self, classes: Sequence[str]) -> dict[str, int]:
        """Return the number of boxes copied from each donor class."""
        donors, counts = np.unique(self.donor[self.donor != NATIVE], return_counts=True)
        return {classes[donor]: int(count) for donor, count in zip(donors, counts, strict=True)}

    def iter_frames(self) -> Iterator[tuple[int, slice]]:
        """Yield the index and the row slice of each frame that has boxes."""
        frames, starts, counts = np.unique(self.frame, return_index=True, return_counts=True)
        for frame, start, count in zip(frames.tolist(), starts.tolist(), counts.tolist(), strict=True):
            yield frame, slice(start, start + count)

    def _get_columns(self) -> list[NDArray[Any]]:
        return [getattr(self, field.name) for field in fields(self)]

    def _sort_by_frame(self) -> "Boxes":
        is_sorted = (self.frame[:-1] <= self.frame[1:]).all()
        return self if is_sorted else self.select_rows(np.argsort(self.frame, kind="stable"))
