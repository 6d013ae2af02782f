"""A labelled split as a frame provider."""

from collections.abc import Sequence

import numpy as np

from engine.datasets.classes import find_track_class
from engine.datasets.dataset import Dataset
from engine.datasets.examples import LabelledExamples, list_labelled_frames
from engine.datasets.track_classes import TrackClassMapping
from engine.geometry.subsampling import TEST_FRAME_POINTS
from engine.structures.labels import Labels
from engine.submission.build.build_log import BuildLog
from guards.boxes import Boxes
from guards.clouds import Cloud
from guards.errors import format_count, format_truncated_list
from guards.gate import Purpose
from guards.track import Track
from ledger.source_details import DatasetDetails


class SplitFrameProvider:
    """The labelled frames of a dataset, cropped and subsampled like test frames."""

    def __init__(self, dataset: Dataset, track: Track, log: BuildLog) -> None:
        self.frame_ids: Sequence[str] = dataset.labelled_frames
        self.description = f"'{dataset.name}'"
        self._dataset, self._track = dataset, track
        details = dataset.source.get_details(DatasetDetails)
        if unmapped := [name for name in details.classes or () if not find_track_class(name, track.classes)]:
            log.add_note(
                f"{track.name} has no class for the labels {format_truncated_list(unmapped)}; they were "
                "left out."
            )
        if unlabelled_count := len(dataset.frames) - len(self.frame_ids):
            log.add_note(
                f"Left out: {format_count(unlabelled_count, 'frame')} of {self.description} with no labels."
            )
        self._examples = LabelledExamples(
            list_labelled_frames([dataset], "an analysis"),
            TrackClassMapping(track, [dataset], None, unmapped),
            track.point_range,
            TEST_FRAME_POINTS if details.points is None else details.points,
        )
        self._examples.enable_cloud_cache()

    def get_input_digests(self) -> dict[str, str]:
        return {f"split:{self._dataset.name}": self._dataset.source.digest}

    def load_cloud(self, frame_index: int, purpose: Purpose) -> Cloud:
        return self._examples.load_cloud(frame_index)

    def load_labels(self) -> dict[str, Boxes]:
        """Return the labels of all frames by class, with a score of 1."""
        labels = Labels.concatenate_labels(self._examples.labels)
        frame = np.repeat(np.arange(len(self.frame_ids)), list(map(len, self._examples.labels)))
        boxes = Boxes.from_arrays(frame, labels.box, np.ones(len(frame)))
        return {name: boxes.select_rows(labels.name == name) for name in self._track.classes}
