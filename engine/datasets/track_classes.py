"""Mapping of a dataset's class names to a track's."""

from collections.abc import Collection, Mapping, Sequence
from copy import copy

import numpy as np

from engine.datasets.classes import find_track_class
from engine.datasets.dataset import Dataset
from engine.structures.labels import Labels
from engine.utils.arguments import to_name_list
from guards.errors import InputError, format_truncated_list
from guards.track import Track


class TrackClassMapping:
    """A mapping from each class of some datasets to a class of the track. Dropped classes are omitted."""

    def __init__(
        self,
        track: Track,
        datasets: Sequence[Dataset],
        rename: Mapping[str, str] | None,
        drop: Collection[str],
    ) -> None:
        overrides: dict[str, str | None] = {
            old: track.resolve_class(new) for old, new in (rename or {}).items()
        }
        overrides |= dict.fromkeys(to_name_list(drop))
        overrides_by_lower_name = {old.lower(): new for old, new in overrides.items()}
        names = sorted({name for dataset in datasets for name in dataset.details.classes or {}})
        mapped = {
            name: overrides_by_lower_name.get(name.lower(), find_track_class(name, track.classes))
            for name in names
        }
        if unknown := [
            name for name in names if not mapped[name] and name.lower() not in overrides_by_lower_name
        ]:
            raise InputError(
                f"{track.name} has no class for {format_truncated_list(unknown, 20)}. Map each to one of "
                f"{format_truncated_list(track.classes, 20)} with --rename OLD=NEW, or exclude it with "
                "--drop CLASS."
            )
        self.mapping = {old: new for old, new in mapped.items() if new}
        renamed = [f"{old} as {new}" for old, new in self.mapping.items() if new != old]
        dropped = [old for old, new in mapped.items() if new is None]
        unused = [old for old in overrides if old.lower() not in map(str.lower, names)]
        names_by_prefix = {"Wrote": renamed, "Dropped": dropped, "No label has the class": unused}
        self.notes = [
            f"{prefix} {format_truncated_list(items, 20)}."
            for prefix, items in names_by_prefix.items()
            if items
        ]

    def select_classes(self, names: Collection[str]) -> "TrackClassMapping":
        """Return a copy that keeps only the track classes in `names`."""
        subset = copy(self)
        subset.mapping = {old: new for old, new in self.mapping.items() if new in names}
        return subset

    def map_labels(self, labels: Labels) -> Labels:
        """Return `labels` with the track's class names, and without the dropped classes."""
        names = np.array([self.mapping.get(name, "") for name in labels.name.tolist()], np.str_)
        return Labels(labels.box, names, labels.actor).select_rows(names != "")
