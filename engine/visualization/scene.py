"""The data that a plot or the 3D viewer displays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from engine.datasets.classes import find_track_class
from engine.structures.labels import Labels
from guards.boxes import Boxes
from guards.clouds import Cloud
from guards.track import PointRange


@dataclass(frozen=True, eq=False)
class BoxLayer:
    """One frame's ground-truth or predicted boxes."""

    origin: str  # name of the file or source
    box: NDArray[np.float64]  # (N, 7)
    name: NDArray[np.str_]  # (N,)
    score: NDArray[np.float64]  # (N,); 1 for ground truth

    @classmethod
    def from_labels(cls, origin: str, labels: Labels) -> "BoxLayer":
        return cls(origin, labels.box, labels.name, np.ones(len(labels)))

    @classmethod
    def from_classes(cls, origin: str, classes: Mapping[str, Boxes], frame_index: int) -> "BoxLayer":
        parts = [boxes.select_rows(boxes.frame == frame_index) for boxes in classes.values()]
        return cls(
            origin,
            np.concatenate([boxes.box for boxes in parts]),
            np.repeat(list(classes), [len(boxes) for boxes in parts]),
            np.concatenate([boxes.score for boxes in parts]),
        )

    def select_rows(self, rows: NDArray[np.bool_] | NDArray[np.intp]) -> "BoxLayer":
        return BoxLayer(self.origin, self.box[rows], self.name[rows], self.score[rows])

    def map_class_names(self, classes: Sequence[str]) -> "BoxLayer":
        """Map class names to those in `classes`. A name without a match is unchanged."""
        names, rows = np.unique(self.name, return_inverse=True)
        mapped_names = [find_track_class(name, classes) or name for name in names.tolist()]
        return replace(self, name=np.array(mapped_names, np.str_)[rows])

    def count_by_class(self) -> dict[str, int]:
        names, counts = np.unique(self.name, return_counts=True)
        return dict(zip(names.tolist(), counts.tolist(), strict=True))

    def compute_footprints(self) -> NDArray[np.float64]:
        """Return the `(N, 4, 2)` footprint corners, anticlockwise from the front left."""
        x, y, _, length, width, _, yaw = self.box.T
        unit_corners = np.array([1 + 1j, -1 + 1j, -1 - 1j, 1 - 1j]) / 2
        local_corners = unit_corners.real * length[:, None] + 1j * unit_corners.imag * width[:, None]
        corners = (x + 1j * y)[:, None] + local_corners * np.exp(1j * yaw)[:, None]
        return np.stack([corners.real, corners.imag], axis=-1)


@dataclass(frozen=True)
class SquareRegion:
    centre: tuple[float, float]
    radius_m: float  # half the side length

    @classmethod
    def from_point_range(cls, point_range: PointRange) -> "SquareRegion":
        left, bottom, _, right, top, _ = point_range
        return cls(((left + right) / 2, (bottom + top) / 2), max(right - left, top - bottom) / 2)

    def mask_positions(self, positions: NDArray[np.floating]) -> NDArray[np.bool_]:
        """Return a mask of the rows of `positions`, `(N, 2+)`, whose x and y are inside the region."""
        inside_x, inside_y = (
            np.abs(positions[:, axis] - self.centre[axis]) <= self.radius_m for axis in (0, 1)
        )
        inside: NDArray[np.bool_] = inside_x & inside_y
        return inside

    def mask_overlapping_boxes(self, layer: BoxLayer) -> NDArray[np.bool_]:
        """Return a mask of the boxes whose axis-aligned bounds overlap the region."""
        corners = layer.compute_footprints() - self.centre
        overlap = (corners.min(axis=1) <= self.radius_m) & (corners.max(axis=1) >= -self.radius_m)
        return np.asarray(overlap.all(axis=1))


@dataclass(frozen=True, eq=False)
class FrameScene:
    title: str
    region: SquareRegion
    cloud: Cloud | None  # None if the gate forbids displaying it
    truth: BoxLayer | None
    predictions: BoxLayer | None
