"""Inference over many clouds in one view."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from engine.geometry.canonical import round_geometry
from engine.geometry.views import View, apply_view, invert_view
from guards.boxes import Boxes
from guards.clouds import Cloud

if TYPE_CHECKING:
    from engine.detector.inference import FrameDetections
    from engine.detector.origin import TrainingOrigin


class DetectorBackend(Protocol):
    """The interface of a detector, for any back end."""

    @property
    def class_names(self) -> tuple[str, ...]: ...

    @property
    def origin(self) -> "TrainingOrigin | None": ...

    def detect(self, points: Cloud) -> "FrameDetections": ...


class InferenceResult(NamedTuple):
    """Detections for a sequence of frames, in the original coordinates regardless of the view."""

    frame: NDArray[np.int64]
    box: NDArray[np.float64]
    score: NDArray[np.float64]
    label: NDArray[np.int64]
    class_names: NDArray[np.str_]
    dropped: NDArray[np.int64]  # (frames, 2): points dropped by the pillar cap and by the point cap

    def get_class_boxes(self, class_name: str) -> Boxes:
        mask = (np.char.lower(self.class_names) == class_name.lower())[self.label]
        return Boxes.from_arrays(self.frame[mask], self.box[mask], self.score[mask])

    def describe_dropped_points(self) -> list[str]:
        caps = (
            "The pillar cap (MAX_NUMBER_OF_VOXELS)",
            "The cap on a pillar's points (MAX_POINTS_PER_VOXEL)",
        )
        return [
            f"{cap} dropped {counts.sum():,} points, in {np.count_nonzero(counts)} of {len(counts)} frames."
            for cap, counts in zip(caps, self.dropped.T, strict=True)
            if counts.any()
        ]


def run_inference(detector: DetectorBackend, clouds: Iterable[Cloud], view: View) -> InferenceResult:
    results = [detector.detect(apply_view(points, view)) for points in clouds]
    return InferenceResult(
        np.repeat(np.arange(len(results)), [len(result.score) for result in results]),
        round_geometry(invert_view(np.concatenate([result.box for result in results]), view)),
        np.round(np.concatenate([result.score for result in results]), 8),
        np.concatenate([result.label for result in results]),
        np.array(detector.class_names),
        np.array([(result.dropped_by_pillar_cap, result.dropped_by_point_cap) for result in results]),
    )
