"""Scan of a directory of one or more sequences, which assigns each frame a unique id."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from engine.datasets.layouts import LabelLoader, SequenceListing, list_sequence, require_no_labels
from engine.io.clouds import make_no_clouds_error, require_cloud_files
from guards.bundle import is_system_file
from guards.errors import GuardError, InputError, format_truncated_list
from guards.frame_ids import FrameIds

_IMPORT_SEPARATELY_HINT = "Import each sequence's directory under its own name."


class ScannedFrame(NamedTuple):
    key: str
    path: Path
    read_labels: LabelLoader


@dataclass(frozen=True)
class DirectoryScan:
    layout: str
    is_labelled: bool
    frames: list[ScannedFrame]
    sets: dict[str, list[str]]  # frame ids, by list in ImageSets/
    notes: list[str]
    expects_labels: bool  # False with --no-labels, or if `notes` already names labels that were not read


def get_scenario(frame: str) -> str:
    """Return the scenario of a frame id: "10" for `10_000043`, and "" for `006498`."""
    return frame.rpartition("_")[0]


def scan_directory(path: Path, *, labels: bool, real_ids: FrameIds | None) -> DirectoryScan:
    """List the frames under `path`. `real_ids` is the track's id parser, or None if synthetic."""
    listings, notes = _list_sequences(path)
    if real_ids is None and (lumpi := next((listing for listing in listings if listing.is_lumpi), None)):
        raise make_real_data_error(lumpi.root, "is laid out as a LUMPI recording")
    layouts = sorted({listing.layout_name for listing in listings})
    if labels and len(layouts) > 1:
        descriptions = format_truncated_list(
            [f"{listing.root.name} ({listing.layout_name})" for listing in listings]
        )
        raise InputError(
            f"The sequences in {path} differ in layout: {descriptions}. {_IMPORT_SEPARATELY_HINT}"
        )
    if labels and listings[0].layout is None and path.is_dir():
        require_no_labels(path, [cloud for listing in listings for cloud in listing.clouds])
    frames: list[ScannedFrame] = []
    sets: dict[str, list[str]] = {}
    for listing, keys in zip(listings, _assign_frame_ids(path, listings, real_ids), strict=True):
        loaders = (listing.make_label_loaders() if labels else None) or [_read_no_labels] * len(keys)
        frames += map(ScannedFrame, keys, listing.clouds, loaders)
        notes += listing.notes if labels or listing.layout else []
        key_by_stem = {cloud.stem: key for cloud, key in zip(listing.clouds, keys, strict=True)}
        for name, stems in listing.read_image_sets().items():
            sets.setdefault(name, []).extend(key_by_stem[stem] for stem in stems if stem in key_by_stem)
            if missing_stems := [stem for stem in stems if stem not in key_by_stem]:
                notes.append(
                    f"The set '{name}' of {listing.root} lists frames with no cloud: "
                    f"{format_truncated_list(missing_stems)}."
                )
    is_labelled = labels and listings[0].layout is not None
    expects_labels = is_labelled or (labels and not listings[0].notes)
    return DirectoryScan(" and ".join(layouts), is_labelled, frames, sets, notes, expects_labels)


def make_real_data_error(path: Path, evidence: str) -> GuardError:
    return GuardError(f"{path} {evidence}, so it is real data. Import it with `engine import real`.")


def _read_no_labels() -> None:
    return None


def _list_sequences(path: Path) -> tuple[list[SequenceListing], list[str]]:
    if not path.is_dir():
        return [SequenceListing(path.parent, None, require_cloud_files(path))], []
    if listing := list_sequence(path):
        return [listing], []
    directories = sorted(
        entry for entry in path.iterdir() if entry.is_dir() and not is_system_file(entry.name)
    )
    listings_by_name = {directory.name: list_sequence(directory) for directory in directories}
    if not (listings := list(filter(None, listings_by_name.values()))):
        raise make_no_clouds_error(path)
    notes = [f"Read the sequences {format_truncated_list([listing.root.name for listing in listings])}."]
    if names_without_clouds := [name for name, listing in listings_by_name.items() if listing is None]:
        notes.append(f"Found no clouds in {format_truncated_list(names_without_clouds)}.")
    return listings, notes


def _assign_frame_ids(
    path: Path, listings: list[SequenceListing], real_ids: FrameIds | None
) -> list[list[str]]:
    """Return each sequence's frame ids: the file stems, prefixed by the directory name if ambiguous."""
    stems = [[cloud.stem for cloud in listing.clouds] for listing in listings]
    if real_ids and path.is_dir() and listings[0].root != path:
        keys = [
            [_get_real_frame_id(cloud, listing.root, real_ids) for cloud in listing.clouds]
            for listing in listings
        ]
    elif len(stems) > 1 and (
        _find_duplicates(stems) or not all(get_scenario(stem) for group in stems for stem in group)
    ):
        keys = [[f"{listing.root.name}_{cloud.stem}" for cloud in listing.clouds] for listing in listings]
    else:
        keys = stems
    if duplicates := _find_duplicates(keys):
        raise InputError(
            f"More than one sequence in {path} has the frame {format_truncated_list(duplicates)}. "
            f"{_IMPORT_SEPARATELY_HINT}"
        )
    return keys


def _get_real_frame_id(cloud: Path, sequence: Path, ids: FrameIds) -> str:
    """Return a real frame's id. A stem that is an id is kept, as a prefix could hide a forbidden one."""
    for key in (cloud.stem, f"{sequence.name}_{cloud.stem}"):
        if ids.try_parse(key):
            return key
    raise GuardError(
        f"{cloud} cannot be shown to be allowed: neither its name nor its directory's gives an id like "
        f"{next(iter(ids.forbidden.values()), 'those of the kit')}. Name each file by its id in the "
        "recording, or each directory by its scenario in those ids."
    )


def _find_duplicates(keys: list[list[str]]) -> list[str]:
    return [key for key, count in Counter(key for group in keys for key in group).items() if count > 1]
