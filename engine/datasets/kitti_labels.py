"""KITTI labels, transformed from the rectified camera frame to the LiDAR frame."""

import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from engine.datasets.label_rows import TextRow, parse_text_rows
from engine.structures.labels import Labels
from guards.bundle import decode_text
from guards.errors import InputError
from guards.limits import MAX_TEXT_BYTES, read_limited_bytes

_BOX_COLUMN = 8
_FIELDS = ("height", "width", "length", "x", "y", "z", "rotation_y")
_ROW_FORMAT = (
    f"KITTI does: the class, seven values of the image, then `{' '.join(_FIELDS)}`, with spaces between"
)
_MAX_SCALE = 2.0  # DAIR-V2X's fitted matrices scale one axis by about 0.8
_MAX_TILT_DEG = 60


def read_kitti_labels(path: Path, calibration: Path) -> Labels:
    """Read a label file, skipping DontCare rows, which mark an image region and have no 3D box."""
    rows = [
        row
        for row in parse_text_rows(read_limited_bytes(path, MAX_TEXT_BYTES), str(path))
        if row.fields[0].lower() != "dontcare"
    ]
    for row in rows:
        row.require_fields(_BOX_COLUMN + len(_FIELDS), _ROW_FORMAT)
        row.parse_float(1, "the truncation")  # a two-word class name would shift the columns
    values = np.reshape([row.parse_floats(_BOX_COLUMN, _FIELDS) for row in rows], (-1, len(_FIELDS)))
    height, width, length = values[:, :3].T
    to_camera = _read_lidar_to_camera(calibration)
    x, y, bottom = np.linalg.solve(to_camera[:, :3], (values[:, 3:6] - to_camera[:, 3]).T)
    right, down, forward = np.linalg.inv(to_camera[:, :3]).T  # the camera's axes in the LiDAR's frame
    if (tilt_deg := math.degrees(math.atan2(math.hypot(*down[:2]), abs(down[2])))) > _MAX_TILT_DEG:
        raise InputError(
            f"{calibration} puts the camera's y axis {tilt_deg:.0f} degrees from the LiDAR's z axis, so the "
            "boxes would not be upright. Correct Tr_velo_to_cam: a camera has x right, y down, z forward."
        )
    heading = np.outer(right, np.cos(values[:, 6])) - np.outer(forward, np.sin(values[:, 6]))
    yaw = (np.arctan2(heading[1], heading[0]) + math.pi) % math.tau - math.pi
    box = np.column_stack([x, y, bottom - np.sign(down[2]) * height / 2, length, width, height, yaw])
    return Labels.from_arrays(box, [row.fields[0] for row in rows])


def read_lidar_to_image(calibration: Path) -> NDArray[np.float64]:
    """Return the (3, 4) projection from homogeneous LiDAR coordinates to the left colour camera's image."""
    to_camera = np.vstack([_read_lidar_to_camera(calibration), [0, 0, 0, 1]])
    projection = _parse_matrix(_read_calibration_rows(calibration), "P2", 4, calibration, is_rigid=False)
    return np.asarray(projection @ to_camera)


def _read_lidar_to_camera(path: Path) -> NDArray[np.float64]:
    """Return a (3, 4) transform: a rotation, possibly scaled, and a translation."""
    rows = _read_calibration_rows(path)
    return _parse_matrix(rows, "R0_rect", 3, path) @ _parse_matrix(rows, "Tr_velo_to_cam", 4, path)


def _read_calibration_rows(path: Path) -> list[TextRow]:
    lines = enumerate(decode_text(read_limited_bytes(path, MAX_TEXT_BYTES), path).splitlines(), 1)
    return [TextRow(str(path), line_number, line.replace(":", " ").split()) for line_number, line in lines]


def _parse_matrix(
    rows: list[TextRow], key: str, column_count: int, path: Path, *, is_rigid: bool = True
) -> NDArray[np.float64]:
    layout = f"`{key}:` and {3 * column_count} numbers, with spaces between"
    matching_rows = [row for row in rows if row.fields and row.fields[0].lower() == key.lower()]
    if not matching_rows:
        raise InputError(f"{path} has 0 lines for {key}. Give it one: {layout}.")
    matrices = []
    for line in matching_rows:
        row = line._replace(fields=line.fields[1:])
        row.require_fields(3 * column_count, layout)
        matrices.append(
            np.reshape(row.parse_floats(0, [f"a value of {key}"] * 3 * column_count), (3, column_count))
        )
        if not np.array_equal(matrices[-1], matrices[0]):
            raise row.make_error(
                f"{key} differs from that on line {matching_rows[0].line}. Keep the correct one."
            )
    scales = np.linalg.svd(matrices[0][:, :3], compute_uv=False)
    if is_rigid and not 1 / _MAX_SCALE <= scales.min() <= scales.max() <= _MAX_SCALE:
        raise matching_rows[0].make_error(f"{key} holds no rotation. Write it as {layout}, row by row.")
    return matrices[0]
