"""Point cloud files: .bin, .npy, .ply and .pcd. A cloud is (N, 3+) float32, with finite x, y, z in metres."""

import logging
from collections import Counter
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.io.npy import decode_npy
from engine.io.pcd import decode_pcd
from engine.io.ply import decode_ply
from guards.bin_layout import WIDTHS, contains_coordinates, contains_float64, infer_width
from guards.bundle import is_system_file
from guards.clouds import Cloud
from guards.errors import InputError, format_truncated_list
from guards.limits import MAX_FILE_BYTES, read_limited_bytes

_SUFFIXES = (".bin", ".npy", ".ply", ".pcd")
_UNSUPPORTED_SUFFIXES = (".las", ".laz")
_STANDARD_SUBDIRECTORIES = ("pcd", "lidar", "velodyne", "points", "synthetic", "detection_test_frames")

_log = logging.getLogger(__name__)


def require_cloud_files(path: Path) -> list[Path]:
    """Return `[path]` for a cloud file, or else `find_cloud_files(path)`. Raise if there are none."""
    if path.is_file():
        _require_supported_suffix(str(path))
        return [path]
    if not path.is_dir():
        raise InputError(f"{path} does not exist. Check the path.")
    if not (paths := find_cloud_files(path)):
        raise make_no_clouds_error(path)
    return paths


def find_cloud_files(path: Path) -> list[Path]:
    """Return the cloud files in `path`, or else in its first standard subdirectory that has any."""
    return next(
        filter(None, map(list_cloud_files, (path, *(path / name for name in _STANDARD_SUBDIRECTORIES)))), []
    )


def list_cloud_files(directory: Path) -> list[Path]:
    """Return the cloud files directly in `directory`, sorted by name, or [] if it does not exist."""
    paths = list_files(directory, *_SUFFIXES, *_UNSUPPORTED_SUFFIXES)
    if duplicate_stems := [stem for stem, count in Counter(file.stem for file in paths).items() if count > 1]:
        raise InputError(
            f"{directory} holds {format_truncated_list(duplicate_stems)} in more than one format. Keep one "
            "file per frame."
        )
    return paths


def list_files(directory: Path, *suffixes: str) -> list[Path]:
    files = (
        (file for file in directory.iterdir() if not is_system_file(file.name)) if directory.is_dir() else ()
    )
    return sorted((file for file in files if file.suffix.lower() in suffixes), key=lambda file: file.name)


def make_no_clouds_error(path: Path) -> InputError:
    return InputError(f"{path} holds no {', '.join(_SUFFIXES)} file. Give the frames' directory.")


def read_cloud(path: Path, columns: int | None = None) -> Cloud:
    return decode_cloud(read_limited_bytes(path, MAX_FILE_BYTES), str(path), columns)


def decode_cloud(data: bytes, name: str, columns: int | None = None, *, strict: bool = False) -> Cloud:
    """Decode a cloud in the format of `name`'s suffix. `columns` is the number of floats per point in a .bin.

    A non-finite value after x, y and z is an error if `strict`, and is otherwise logged and kept.
    """
    suffix = _require_supported_suffix(name)
    if not data:
        raise InputError(f"{name} is empty. Write the frame again, or remove the file.")
    decoders = {".npy": _decode_npy_cloud, ".ply": decode_ply, ".pcd": decode_pcd}
    table = decoders[suffix](data, name) if suffix in decoders else _decode_bin(data, name, columns)
    with np.errstate(over="ignore"):
        points = table.astype(np.float32, copy=False)
    if not np.isfinite(points).all():
        has_position = np.isfinite(points[:, :3]).all(axis=1)
        if problem := _describe_non_finite_features(points, has_position):
            if strict:
                raise InputError(
                    f"{name}: {problem}. Replace them, remove those points or save only x, y, z."
                )
            _log.info("%s: %s", name, problem)
        points = points[has_position]
        if len(points) < len(table):
            _log.info("%s: dropped %d points with a NaN or infinite position", name, len(table) - len(points))
    if not len(points):
        raise InputError(f"{name} holds no points. Write the frame again, or remove the file.")
    return points


def _describe_non_finite_features(points: Cloud, has_position: NDArray[np.bool_]) -> str | None:
    is_invalid = ~np.isfinite(points) & has_position[:, None]
    if not is_invalid.any():
        return None
    row, column = divmod(int(is_invalid.argmax()), points.shape[1])
    return (
        f"column {column}, row {row} (both counted from 0) is {points[row, column]}; "
        f"non-finite values after x, y, z: {is_invalid.sum():,}"
    )


def _require_supported_suffix(name: str) -> str:
    if (suffix := PurePath(name).suffix.lower()) not in _SUFFIXES:
        raise InputError(f"{name} has an unsupported cloud format. Convert it to {', '.join(_SUFFIXES)}.")
    return suffix


def _decode_bin(data: bytes, name: str, columns: int | None) -> NDArray[Any]:
    if len(data) % 4:
        raise InputError(f"{name} holds {len(data):,} bytes, not a multiple of 4. Copy it again.")
    values = np.frombuffer(data, "<f8" if contains_float64(data) else "<f4")
    candidate_widths = [width for width in (3, 4) if len(values) % width == 0]
    width = columns or infer_width(values)
    # With a known width each axis is checked alone, since further columns may hold any value.
    axes = [values[axis::width] for axis in range(3)] if width else [values]
    if not all(map(contains_coordinates, axes)):
        raise InputError(f"{name} does not hold positions in metres. Write little-endian float32, no header.")
    if width is None and len(candidate_widths) == 2:
        raise InputError(
            f"{name} could be N x 3 or N x 4, or wider, by its size and by its content. Give the number of "
            "floats per point with --columns."
        )
    width = width or next(iter(candidate_widths), 3)
    if len(values) % width:
        raise InputError(
            f"{name} holds {len(values):,} floats, not a whole number of {width}-column points, so it may be "
            "truncated. Copy it again, or give its true width with --columns."
        )
    return values.reshape(-1, width)


def _decode_npy_cloud(data: bytes, name: str) -> NDArray[Any]:
    try:
        table = decode_npy(data)
    except ValueError as error:
        raise InputError(f"{name} is not a readable .npy file ({error}). Save it again.") from error
    if table.ndim != 2 or table.shape[1] not in WIDTHS or table.dtype.kind not in "fiu":
        raise InputError(
            f"{name} holds {table.dtype} of shape {table.shape}. Save one row of x, y, z per point."
        )
    return np.ascontiguousarray(table)
