"""The kinds of road user, and their class names in each dataset and track."""

from collections.abc import Sequence
from typing import Literal, get_args

RoadUserKind = Literal["person", "car", "bicycle", "motorcycle", "bus", "truck", "van"]
ROAD_USER_KINDS: tuple[RoadUserKind, ...] = get_args(RoadUserKind)

_NAMES_BY_KIND: dict[RoadUserKind, tuple[str, ...]] = {
    "person": ("person", "pedestrian", "walker", "personsitting"),
    "car": ("car", "vehicle"),
    "bicycle": ("bicycle", "cyclist", "bike"),
    "motorcycle": ("motorcycle", "motorbike", "motorcyclist"),
    "bus": ("bus",),
    "truck": ("truck", "lorry"),
    "van": ("van",),
}
# V2X-Real counts riders as pedestrians, and vans and buses as trucks.
_V2X_REAL_CLASSES = {"vehicle", "pedestrian", "truck"}
_V2X_REAL_KINDS: dict[RoadUserKind, RoadUserKind] = {
    "bicycle": "person",
    "motorcycle": "person",
    "bus": "truck",
    "van": "truck",
}


def find_road_user_kind(name: str) -> RoadUserKind | None:
    """Return the kind that a class name denotes, ignoring case and punctuation, or None."""
    normalised_name = "".join(filter(str.isalpha, name.lower()))
    return next((kind for kind, names in _NAMES_BY_KIND.items() if normalised_name in names), None)


def find_class_for_kind(kind: RoadUserKind, classes: Sequence[str]) -> str | None:
    """Return the class in `classes` that contains `kind`, or None."""
    target_kind = _V2X_REAL_KINDS.get(kind, kind) if set(classes) == _V2X_REAL_CLASSES else kind
    return next((name for name in classes if find_road_user_kind(name) == target_kind), None)


def find_track_class(name: str, classes: Sequence[str]) -> str | None:
    """Return the class in `classes` that corresponds to a dataset's class `name`, or None."""
    if exact_match := next((candidate for candidate in classes if candidate.lower() == name.lower()), None):
        return exact_match
    return find_class_for_kind(kind, classes) if (kind := find_road_user_kind(name)) else None
