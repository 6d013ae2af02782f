"""Validation of output paths, and output writes that never replace a user's file.

Content cannot identify an output: labels have the layout of detections. So each write leaves an empty
marker file, named by the hash of the output's kind, path and content. Only a file with a marker is replaced.
"""

import logging
import os
from contextlib import suppress
from enum import Enum
from pathlib import Path

from engine.workspace.workspace import (
    CACHE_DIRECTORY,
    CONFIG_FILE,
    LEDGER_FILE,
    OBJECTS_DIRECTORY,
    TRACK_FILE,
)
from guards.digests import compute_digest
from guards.errors import InputError
from ledger.store import hash_file, write_durably

MARKER_DIRECTORY = ".outputs"
_RESERVED_NAMES = (
    OBJECTS_DIRECTORY,
    CACHE_DIRECTORY,
    MARKER_DIRECTORY,
    CONFIG_FILE,
    TRACK_FILE,
    LEDGER_FILE,
    f"{LEDGER_FILE}.wal",
)
_log = logging.getLogger(__name__)


class OutputKind(Enum):
    """Member names are hashed into markers, so they must not change. Values are error message text."""

    DETECTIONS = "holds no detections that `engine detect` wrote there"
    ROWS = "is not a file of rows that the engine exported there"
    REPORT = "is not a report that `engine report` wrote there"
    FRAME_PLOT = "is not a PNG that `engine view` wrote there"
    REALISM_PLOT = "is not a PNG that `engine realism` wrote there"
    SAMPLING_PLOT = "is not a PNG that `engine sampling` wrote there"
    DATASET_METADATA = "is not dataset metadata that the engine wrote there"
    TRAINING_FILE = "is not a file that `engine train` wrote there"


def check_output_location(path: Path) -> Path:
    """Resolve the path of an output file or directory, and reject one that a workspace reserves."""
    target = _resolve_path(path)
    # The unresolved parents and the working directory find a workspace whose `objects` is itself a symlink.
    directories = {*target.parents, *map(_resolve_path, path.absolute().parents)}
    with suppress(FileNotFoundError):  # the working directory was deleted
        directories |= {Path.cwd(), *Path.cwd().parents}
    roots = filter(_is_workspace_root, directories)
    reserved_paths = [target.with_name(CONFIG_FILE)] if target.name else []  # it would mark a workspace
    reserved_paths += [_resolve_path(root / name) for root in roots for name in _RESERVED_NAMES]
    for reserved_path in reserved_paths:
        # Some file systems ignore case.
        if Path(str(target).lower()).is_relative_to(str(reserved_path).lower()):
            raise InputError(
                f"{path} cannot be an output: {reserved_path} is reserved for a workspace's own files. "
                "Choose another path."
            )
    existing_parent = next(filter(os.path.lexists, target.parents), None)
    if existing_parent and not existing_parent.is_dir():
        raise InputError(f"{path} cannot be written: {existing_parent} is not a directory. Check the path.")
    return target


def check_output_file(path: Path, kind: OutputKind | None, data: bytes | None = None) -> Path | None:
    """Raise unless `path` is absent, empty, equal to `data`, or an unmodified earlier output of `kind`.

    Call it before slow work. With `kind` None, no earlier output is replaced. Return the existing file's
    marker, if it has one.
    """
    target = check_output_location(path)
    if not os.path.lexists(target):
        return None
    if target.is_dir():
        raise InputError(f"{path} is a directory. Give the path of a file.")
    if target.is_file():
        sha256 = hash_file(target)
        if kind and (marker := _get_marker_path(target, kind, sha256)).exists():
            return marker
        if sha256 in (compute_digest(b""), compute_digest(data or b"")):
            return None
    cause = f"{kind.value}, or was modified since" if kind else "may hold your edits"
    raise InputError(
        f"{path} already exists and {cause}. It was not changed. Move or delete it, or choose another path."
    )


def write_output(path: Path, data: bytes, kind: OutputKind | None) -> None:
    """Repeat `check_output_file`, then write atomically. A symlink is kept, and its target is written."""
    old_marker, target = check_output_file(path, kind, data), _resolve_path(path)
    new_marker = _get_marker_path(target, kind, compute_digest(data)) if kind else None
    if new_marker:
        _create_marker(new_marker, path)  # first, so that a killed process leaves no unmarked output
    stale_marker = new_marker
    try:
        write_durably(target, data)
        stale_marker = old_marker
    finally:
        if stale_marker and old_marker != new_marker:
            with suppress(OSError):
                stale_marker.unlink()


def _create_marker(marker: Path, output_path: Path) -> None:
    try:
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
    except OSError as error:  # a read-only home directory must not prevent the write
        _log.warning(
            "%s cannot be recorded as an output in %s (%s). Delete it before writing it again.",
            output_path,
            marker.parent,
            error.strerror,
        )


def _get_marker_path(target: Path, kind: OutputKind, sha256: str) -> Path:
    """Return the marker's path. For an output in a workspace it hashes the relative path, so it can move."""
    if root := next(filter(_is_workspace_root, target.parents), None):
        directory, target = root / MARKER_DIRECTORY, target.relative_to(root)
    else:
        state_home = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
        directory = Path(state_home, "urbantwin-engine", "outputs")
    return directory / compute_digest(os.fsencode(f"{kind.name}\0{target}\0{sha256}"))


def _is_workspace_root(directory: Path) -> bool:
    return any((directory / name).is_file() for name in (CONFIG_FILE, LEDGER_FILE))


def _resolve_path(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `Path.resolve` raises on a symlink loop before Python 3.13


def check_png_path(out: str | Path, kind: OutputKind) -> Path:
    """Check the suffix of `out`, and that a PNG of `kind` may be written there."""
    if (path := Path(out)).suffix.lower() != ".png":
        raise InputError(f"{path} would hold a PNG. Give a name that ends in .png.")
    check_output_file(path, kind)
    return path
