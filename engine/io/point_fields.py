"""Helpers shared by the PCD and PLY readers: named per-point fields, and text rows."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

type PointFields = Mapping[str, NDArray[Any]]  # lower-case field name -> (N,) values

# In order of preference. CloudCompare adds the prefix `scalar_`.
_INTENSITY_NAMES = [
    prefix + name
    for name in ("intensity", "intensities", "i", "reflectance", "reflectivity", "remission")
    for prefix in ("", "scalar_")
]
_MSVC_NAN = re.compile(rb"nan\(\w+\)|1\.#(?:IND|QNAN)0*")


def stack_point_fields(fields: PointFields) -> NDArray[Any]:
    """Return (N, 3) x, y, z, or (N, 4) if a field holds the intensity."""
    intensity_names = [name for name in _INTENSITY_NAMES if name in fields]
    with np.errstate(invalid="ignore"):  # casting a signalling NaN warns
        return np.column_stack([fields[name] for name in ("x", "y", "z", *intensity_names[:1])])


def require_position_fields(names: Sequence[str]) -> None:
    if any(names.count(axis) != 1 for axis in "xyz"):
        raise ValueError(f"its scalar fields {list(names)} do not include x, y and z once each")


def split_text_rows(body: bytes) -> list[bytes]:
    return [line for line in _MSVC_NAN.sub(b"nan", body).splitlines() if line.strip()]


def parse_text_rows(rows: Sequence[bytes], column_count: int) -> NDArray[np.float64]:
    """Return (len(rows), column_count) values. Raise ValueError for any other shape."""
    if not rows:
        return np.empty((0, column_count))
    try:
        table = np.loadtxt(rows, comments=None, ndmin=2, encoding="ascii")
    except ValueError as error:
        raise ValueError(str(error).partition(";")[0].rstrip(".")) from error  # drops advice on `usecols`
    if table.shape[1] != column_count:
        raise ValueError(f"its rows have {table.shape[1]} values, and its header declares {column_count}")
    return table
