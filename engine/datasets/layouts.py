"""Detection of a sequence's directory layout, and pairing of its clouds with their labels."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from engine.datasets.kitti_labels import read_kitti_labels
from engine.datasets.label_text import parse_labels
from engine.datasets.lumpi_labels import read_label_csv
from engine.io.clouds import find_cloud_files, list_cloud_files, list_files
from engine.structures.labels import Labels
from guards.bundle import decode_text, is_system_file
from guards.errors import InputError, format_truncated_list
from guards.frame_ids import parse_frame_id
from guards.limits import MAX_TEXT_BYTES, read_limited_bytes

PLAIN, LUMPI = "plain", "lumpi"
_NO_LABELS_HINT = "or import only the clouds with --no-labels."
_MISSING_LABELS_HINT = "Add each one (an empty file is a frame without objects)"
_LABEL_NAME = re.compile(
    r"(?<![a-z])(label|lbl|annotation|anno?|(ground)?truth|gt|b?box(es)?|infos|tracklet|cuboid|objects)s?"
    r"(?![a-z])",
    re.IGNORECASE,
)
# Directories with one file per frame that holds no labels.
_METADATA_NAME = re.compile(r"calib|pose|oxts|plane|time|image|imu|gps", re.IGNORECASE)
_MEDIA_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".mp4")
_MAX_DEPTH = 4

LabelLoader = Callable[[], Labels | None]


class DatasetLayout(NamedTuple):
    name: str
    clouds: str  # name of the cloud directory
    labels: str  # name of the label directory or file
    pair_labels: Callable[[Sequence[Path], Path], list[LabelLoader]]  # takes the cloud and label paths


@dataclass(frozen=True)
class SequenceListing:
    """The file paths of one sequence, before any cloud or label is read."""

    root: Path
    layout: DatasetLayout | None
    clouds: list[Path]
    notes: list[str] = field(default_factory=list)

    @property
    def layout_name(self) -> str:
        return self.layout.name if self.layout else PLAIN

    @property
    def is_lumpi(self) -> bool:
        """Whether the layout is LUMPI's, even if only its cloud directory was given."""
        directory = self.clouds[0].parent.absolute()
        layout = self.layout or _find_parent_layout(directory)
        return layout is not None and layout.name == LUMPI

    def make_label_loaders(self) -> list[LabelLoader] | None:
        """Return one loader for each cloud. Raise unless clouds and label files match one to one."""
        if self.layout is None:
            return None
        return self.layout.pair_labels(self.clouds, self.clouds[0].parent.parent / self.layout.labels)

    def read_image_sets(self) -> dict[str, list[str]]:
        """Return the file stems of each list in `ImageSets/`."""
        sets = {
            path.stem: decode_text(read_limited_bytes(path, MAX_TEXT_BYTES), path).splitlines()
            for path in list_files(self.root / "ImageSets", ".txt")
        }
        if self.clouds[0].parent.parent != self.root:
            sets.pop("test", None)  # KITTI numbers testing/ from 0 again
        return {name: [line.strip() for line in lines if line.strip()] for name, lines in sets.items()}


def list_sequence(root: Path) -> SequenceListing | None:
    """Return the listing of `root`, or None if it holds no sequence."""
    for base in (root, root / "training"):
        for layout in _LAYOUTS:
            if (base / layout.labels).exists() and (clouds := list_cloud_files(base / layout.clouds)):
                has_testing_split = base != root and (root / "testing").is_dir()
                note = f"{root / 'testing'} was left out. Import it under its own name."
                return SequenceListing(root, layout, clouds, [note] if has_testing_split else [])
    if not (clouds := find_cloud_files(root)):
        return None
    return SequenceListing(root, None, clouds, _describe_unread_labels(clouds[0].parent.absolute()))


def _find_parent_layout(directory: Path) -> DatasetLayout | None:
    candidates = (layout for layout in _LAYOUTS if layout.clouds == directory.name)
    return next((layout for layout in candidates if (directory.parent / layout.labels).exists()), None)


def _describe_unread_labels(directory: Path) -> list[str]:
    if layout := _find_parent_layout(directory):
        return [
            f"The labels in {directory.parent / layout.labels} were not read. To read them, import "
            f"{directory.parent}."
        ]
    if directory.name not in {layout.clouds for layout in _LAYOUTS}:
        return []
    siblings = sorted(entry for entry in directory.parent.iterdir() if _is_label_name(entry.name))
    return [f"{entry} was not read. {_describe_layouts()}." for entry in siblings]


def require_no_labels(directory: Path, clouds: Sequence[Path]) -> None:
    """Raise if a directory in an unsupported layout appears to hold labels, which an import would drop."""
    if file := _find_label_file(directory, clouds) or _find_sibling_label_file(directory, clouds):
        raise InputError(
            f"{file} appears to hold labels, but {directory} is in no supported layout. "
            f"{_describe_layouts()}. Convert them, for example to points/ with labels/<id>.txt and rows of "
            f"`x y z length width height yaw Class`, {_NO_LABELS_HINT}"
        )


def _is_label_name(name: str) -> bool:
    return _LABEL_NAME.search(name) is not None


def _find_label_file(directory: Path, clouds: Sequence[Path]) -> Path | None:
    """Return a file under `directory` that pairs with a cloud, or whose path denotes labels."""
    cloud_paths, stems = set(clouds), {_tokenise_name(cloud.stem) for cloud in clouds}
    for file in _walk_files(directory, _MAX_DEPTH):
        if file in cloud_paths or file.suffix.lower() in _MEDIA_SUFFIXES:
            continue
        parts = file.relative_to(directory).parts
        is_sidecar = _is_paired(file, stems) and not any(map(_METADATA_NAME.match, parts[:-1]))
        if is_sidecar or any(map(_is_label_name, parts)):
            return file
    return None


def _find_sibling_label_file(directory: Path, clouds: Sequence[Path]) -> Path | None:
    """Return a file that pairs with a cloud, from a label directory beside `directory`."""
    directory = directory.absolute()
    # In a supported layout, the labels belong to its cloud directory, which may be imported alone.
    if clouds[0].parent.absolute() != directory or any(
        (directory.parent / layout.clouds).is_dir() and (directory.parent / layout.labels).exists()
        for layout in _LAYOUTS
    ):
        return None
    stems = {_tokenise_name(cloud.stem) for cloud in clouds}
    with suppress(PermissionError):
        for sibling in sorted(directory.parent.iterdir()):
            if _LABEL_NAME.match(sibling.name) and sibling.is_dir() and not find_cloud_files(sibling):
                files = _walk_files(sibling, _MAX_DEPTH)
                if file := next((file for file in files if _is_paired(file, stems)), None):
                    return file
    return None


def _tokenise_name(name: str) -> tuple[str, ...]:
    """Split a file name at separators, and strip leading zeros."""
    return tuple(token.lstrip("0") for token in re.split(r"[._\- ]", name))


def _is_paired(file: Path, stems: Collection[tuple[str, ...]]) -> bool:
    """Return whether a name starts with a cloud's tokenised stem, as `1.json` and `000001.bin.json` do."""
    tokens = _tokenise_name(file.stem)
    return file.suffix.lower() not in _MEDIA_SUFFIXES and any(
        tokens[:length] in stems and not any(map(_METADATA_NAME.match, tokens[length:]))
        for length in range(1, len(tokens) + 1)
    )


def _walk_files(directory: Path, depth: int) -> Iterator[Path]:
    for entry in sorted(directory.iterdir()):
        if is_system_file(entry.name):
            continue
        if not entry.is_dir():
            yield entry
        elif depth > 1:
            yield from _walk_files(entry, depth - 1)


def _describe_layouts() -> str:
    pairs = ", ".join(f"{layout.clouds}/ with {layout.labels}" for layout in _LAYOUTS)
    return f"Labels come from these pairs: {pairs}"


def _match_text_labels(clouds: Sequence[Path], directory: Path) -> list[LabelLoader]:
    def read_label_file(path: Path) -> Labels:
        return parse_labels(read_limited_bytes(path, MAX_TEXT_BYTES), str(path))

    return [partial(read_label_file, path) for path in _match_label_files(clouds, directory)]


def _match_kitti_labels(clouds: Sequence[Path], directory: Path) -> list[LabelLoader]:
    calibrations = _match_text_files(
        clouds, directory.parent / "calib", "Copy each frame's calibration there"
    )
    pairs = zip(_match_label_files(clouds, directory), calibrations, strict=True)
    return [partial(read_kitti_labels, *pair) for pair in pairs]


def _match_lumpi_labels(clouds: Sequence[Path], path: Path) -> list[LabelLoader]:
    frames = [parse_frame_id(cloud.stem) for cloud in clouds]
    if unnumbered := [cloud.name for cloud, frame in zip(clouds, frames, strict=True) if frame is None]:
        raise InputError(
            f"{path} labels frames by their time, and {format_truncated_list(unnumbered)} has no frame "
            f"number. Name each cloud like 000123.ply, {_NO_LABELS_HINT}"
        )
    recording = read_label_csv(path)
    return [partial(recording.get_labels, frame.number) for frame in frames if frame]


def _match_label_files(clouds: Sequence[Path], directory: Path) -> list[Path]:
    files = _match_text_files(clouds, directory, _MISSING_LABELS_HINT)
    stems = {cloud.stem for cloud in clouds}
    if unmatched := [file.name for file in list_files(directory, ".txt") if file.stem not in stems]:
        raise InputError(
            f"{directory} holds {format_truncated_list(unmatched)}, for which {clouds[0].parent} has no "
            f"cloud. Add the clouds or remove those files, {_NO_LABELS_HINT}"
        )
    return files


def _match_text_files(clouds: Sequence[Path], directory: Path, fix: str) -> list[Path]:
    files = {file.stem: file for file in list_files(directory, ".txt")}
    if missing := [f"{cloud.stem}.txt" for cloud in clouds if cloud.stem not in files]:
        raise InputError(f"{directory} lacks {format_truncated_list(missing)}. {fix}, {_NO_LABELS_HINT}")
    return [files[cloud.stem] for cloud in clouds]


_LAYOUTS = (
    DatasetLayout("twin", "pcd", "lbl", _match_text_labels),
    DatasetLayout(LUMPI, "lidar", "Label.csv", _match_lumpi_labels),
    DatasetLayout("kitti", "velodyne", "label_2", _match_kitti_labels),
    DatasetLayout("openpcdet", "points", "labels", _match_text_labels),
)
