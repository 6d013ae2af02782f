"""One challenge's rules, as data."""

from importlib.resources import files
from typing import Annotated

import msgspec

from guards.errors import InputError, suggest_closest_match

FRAMES = "frames"  # the one part of a submission that is not a class

Bounds = tuple[float, float]
PointRange = tuple[float, float, float, float, float, float]  # x, y, z minima, then maxima, in metres
_Count = Annotated[int, msgspec.Meta(ge=1)]


class Normalisation(msgspec.Struct, frozen=True):
    """The values that each metric maps to 0 and to 1."""

    CD: Bounds = (2.0, 30.0)
    MMD: Bounds = (0.0, 0.5)
    EMD: Bounds = (0.0, 5.0)
    FPD: Bounds = (0.0, 50.0)
    AP: Bounds = (0.0, 0.7)

    def __post_init__(self) -> None:
        for metric, (low, high) in msgspec.structs.asdict(self).items():
            if not low < high:
                raise ValueError(f"the lower bound of {metric} must be below its upper bound")


class Track(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: str
    simulated: bool = False  # true for a practice track, whose scores do not predict real ones
    point_range: PointRange
    classes: tuple[str, ...]
    truth_counts: dict[str, int] = {}  # objects per class in the hidden set, if the organisers published them
    default_class: str = "Car"  # the class that the server assigns to a box that has none
    normalisation: Normalisation = Normalisation()
    detection_weight: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.6
    frame_count: _Count = 50
    max_frame_bytes: _Count = 1_500_000
    advised_archive_bytes: _Count = 75_000_000
    uploads_per_day: _Count = 5
    uploads_in_all: _Count = 100
    test_ids: tuple[str, ...] = ()
    forbidden_ids: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.classes or len({part.lower() for part in self.parts}) != len(self.parts):
            raise ValueError(f"there must be classes, with distinct names other than '{FRAMES}'")
        if not all(self.point_range[axis] < self.point_range[axis + 3] for axis in range(3)):
            raise ValueError("the range must be x, y, z minimum, then maximum")
        if len(set(self.test_ids)) != len(self.test_ids):
            raise ValueError("a test id is listed twice")

    @property
    def parts(self) -> tuple[str, ...]:
        return (*self.classes, FRAMES)

    @property
    def max_frame_points(self) -> int:
        return self.max_frame_bytes // 12

    def find_class(self, name: str) -> str | None:
        """Return the track's spelling of a class, or None. Like the server, ignore letter case."""
        return next((class_name for class_name in self.classes if class_name.lower() == name.lower()), None)

    def resolve_class(self, name: str) -> str:
        if (class_name := self.find_class(name)) is None:
            raise InputError(
                f"'{name}' is not a class of {self.name}. {suggest_closest_match(name, self.classes)}"
            )
        return class_name


def load_preset_tracks() -> dict[str, Track]:
    """Return the built-in tracks by name. They have every rule except the frame ids, which need a kit."""
    presets = sorted(files("guards").joinpath("tracks").iterdir(), key=lambda preset: preset.name)
    tracks = (msgspec.toml.decode(preset.read_bytes(), type=Track) for preset in presets)
    return {track.name: track for track in tracks}
