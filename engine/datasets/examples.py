"""Labelled frames as detector input: mapped to the track's classes, cropped and subsampled."""

from collections.abc import Sequence

from engine.datasets.dataset import Dataset
from engine.datasets.track_classes import TrackClassMapping
from engine.geometry.subsampling import subsample_points
from engine.structures.labels import Labels
from guards.clouds import Cloud, is_in_range
from guards.errors import InputError

_MAX_CACHED_POINTS = 40_000_000  # about 500 MB


class LabelledExamples:
    """The labelled frames of some datasets, indexed from 0. Thread-safe."""

    def __init__(
        self,
        frames: Sequence[tuple[Dataset, str]],
        classes: TrackClassMapping,
        point_range: Sequence[float],
        points: int,
        label_range: Sequence[float] | None = None,
    ) -> None:
        """`points` is the maximum per frame. `label_range` crops the labels further, to a model's range."""
        self._label_range = tuple(label_range or point_range)
        self.frames, self.point_range, self.points = tuple(frames), tuple(point_range), points
        self._classes = classes
        self._cloud_cache: dict[int, Cloud] | None = None
        self.labels = [
            classes.map_labels(dataset.load_labels(frame) or Labels.from_arrays())
            .crop_to_range(point_range)
            .crop_to_range(self._label_range)
            for dataset, frame in frames
        ]

    def __len__(self) -> int:
        return len(self.frames)

    def load_cloud(self, index: int, seed: int = 0) -> Cloud:
        if (points := (self._cloud_cache or {}).get(index)) is None:
            dataset, frame = self.frames[index]
            points = dataset.load_cloud(frame)
            points = points.compress(is_in_range(points, self.point_range), axis=0)
            if self._cloud_cache is not None:
                self._cloud_cache[index] = points
        return subsample_points(points, self.points, seed)

    def enable_cloud_cache(self) -> None:
        """Cache clouds in memory if they fit, so that each is read and passes the gate only once."""
        if sum(dataset.files[frame].size for dataset, frame in self.frames) <= _MAX_CACHED_POINTS:
            self._cloud_cache = {}

    def get_cache_key(self) -> list[object]:
        """Return every value that determines the examples' content, or whether the gate admits them."""
        frames = [(dataset.source.digest, dataset.gate.version, frame) for dataset, frame in self.frames]
        return [
            frames,
            sorted(self._classes.mapping.items()),
            self.point_range,
            self._label_range,
            self.points,
        ]


def list_labelled_frames(datasets: Sequence[Dataset], use: str) -> list[tuple[Dataset, str]]:
    if not (names := [dataset.name for dataset in datasets]) or len(set(names)) < len(names):
        raise InputError(f"Name one or more datasets for {use}, each once.")
    for dataset in datasets:
        dataset.require_labels(use)
    return [(dataset, frame) for dataset in datasets for frame in dataset.labelled_frames]
