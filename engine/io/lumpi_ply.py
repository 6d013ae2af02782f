"""LUMPI's PLY format, which records each point's sensor, beam and measured range."""

import numpy as np
from numpy.typing import ArrayLike

from engine.io.clouds import decode_cloud
from engine.io.ply import decode_ply_fields
from guards.clouds import Cloud
from guards.errors import InputError

SENSOR, BEAM, AZIMUTH_DEG, DISTANCE_M = range(3, 7)  # the decoded columns after x, y and z
LUMPI_COLUMN_COUNT = 7
DISTANCE_STEP_M, AZIMUTH_STEP_DEG = 0.005, 0.01
_MAX_DISTANCE_STEPS = 65_535
MAX_DISTANCE_M = _MAX_DISTANCE_STEPS * DISTANCE_STEP_M  # longer distances are clipped to this

_PROPERTIES = {
    "x": "float", "y": "float", "z": "float", "time": "uint",
    "id": "uchar", "intensity": "uchar", "ray": "uchar", "azimuth": "ushort", "distance": "ushort",
}  # fmt: skip
_TYPES = {"float": "<f4", "uint": "<u4", "uchar": "u1", "ushort": "<u2"}
_VERTEX = np.dtype([(name, _TYPES[kind]) for name, kind in _PROPERTIES.items()])
_SCALES = {
    "x": 1,
    "y": 1,
    "z": 1,
    "id": 1,
    "ray": 1,
    "azimuth": AZIMUTH_STEP_DEG,
    "distance": DISTANCE_STEP_M,
}


def encode_lumpi_ply(
    xyz: ArrayLike,
    sensor: ArrayLike,
    beam: ArrayLike,
    azimuth_deg: ArrayLike,
    distance_m: ArrayLike,
    time_us: int = 0,
) -> bytes:
    """Encode (N, 3) `xyz` and its (N,) fields. Intensity is written as zero, and time wraps at 32 bits."""
    positions = np.asarray(xyz)
    vertices = np.zeros(len(positions), _VERTEX)
    vertices["x"], vertices["y"], vertices["z"] = positions.T
    vertices["time"] = time_us % 2**32
    for field, values in (("id", np.asarray(sensor)), ("ray", np.asarray(beam))):
        if values.size and not 0 <= values.min() <= values.max() <= 255:
            raise InputError("A LUMPI PLY numbers sensors and beams from 0 to 255. Use a rig with fewer.")
        vertices[field] = values
    vertices["azimuth"] = np.rint(np.divide(azimuth_deg, AZIMUTH_STEP_DEG)) % round(360 / AZIMUTH_STEP_DEG)
    vertices["distance"] = np.rint(np.divide(distance_m, DISTANCE_STEP_M)).clip(0, _MAX_DISTANCE_STEPS)
    header = [
        "ply",
        "format binary_little_endian 1.0",
        f"element vertex {len(vertices)}",
        *(f"property {kind} {name}" for name, kind in _PROPERTIES.items()),
        "end_header\n",
    ]
    return "\n".join(header).encode() + vertices.tobytes()


def decode_lumpi_ply(data: bytes, name: str, columns: int | None = None) -> Cloud:
    """Return (N, 7) x, y, z, sensor, beam, azimuth (degrees) and distance (metres).

    For a cloud without LUMPI's fields, return (N, 3) x, y, z.
    """
    fields = decode_ply_fields(data, name) if name.lower().endswith(".ply") else {}
    if _SCALES.keys() <= fields.keys():
        points: Cloud = np.column_stack(
            [fields[field].astype(np.float32) * _SCALES[field] for field in _SCALES]
        )
        return points[np.isfinite(points[:, :3]).all(axis=1)]
    return decode_cloud(data, name, columns)[:, :3]
