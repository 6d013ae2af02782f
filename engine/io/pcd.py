"""PCL's PCD format: ascii, binary and binary_compressed.

NumPy maps the records directly, because Open3D and pypcd4's LZF extension have no Python 3.15 build.
"""

import codecs
import re
import struct
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.io.point_fields import (
    PointFields,
    parse_text_rows,
    require_position_fields,
    split_text_rows,
    stack_point_fields,
)
from guards.errors import InputError
from guards.limits import MAX_FILE_BYTES, require_within_limit

_DATA_LINE = re.compile(rb"^DATA[ \t]+(ascii|binary|binary_compressed)[ \t]*\r?\n", re.MULTILINE)
_MAX_HEADER_BYTES = 65_536
_COMPRESSED_SIZES = struct.Struct("<II")
_MAX_LZF_EXPANSION = 88  # 3 bytes encode at most 264
_DTYPES: dict[tuple[str, int], np.dtype[Any]] = {
    (kind, size): np.dtype(f"<{kind.lower()}{size}")
    for kind, sizes in {"F": (2, 4, 8), "I": (1, 2, 4, 8), "U": (1, 2, 4, 8)}.items()
    for size in sizes
}


class _PcdField(NamedTuple):
    name: str
    size: int  # bytes in one value
    kind: str
    value_count: int

    @property
    def is_scalar(self) -> bool:
        return self.value_count == 1 and self.name != "_"  # PCL's name for padding

    @property
    def dtype(self) -> np.dtype[Any]:
        if (self.kind, self.size) not in _DTYPES:
            raise ValueError(f"field {self.name} has the unknown TYPE {self.kind} with SIZE {self.size}")
        return _DTYPES[self.kind, self.size]


def decode_pcd(data: bytes, name: str) -> NDArray[Any]:
    """Return (N, 3) x, y, z, or (N, 4) with intensity. `name` identifies the file in errors."""
    try:
        return stack_point_fields(_decode_fields(data.removeprefix(codecs.BOM_UTF8), name))
    except ValueError as error:
        raise InputError(f"{name} is not a readable PCD ({error}). Copy or save it again.") from error


def _decode_fields(data: bytes, name: str) -> PointFields:
    if (data_line := _DATA_LINE.search(data, 0, _MAX_HEADER_BYTES)) is None:
        raise ValueError("it has no DATA line")
    fields, point_count = _parse_header(data[: data_line.start()].decode("latin-1"))
    require_position_fields([field.name for field in fields if field.is_scalar])
    body = data[data_line.end() :]
    if not point_count:
        return dict.fromkeys("xyz", np.empty(0))
    if data_line[1] == b"ascii":
        return _decode_text(body, fields, point_count)

    *offsets, record_size = accumulate((field.size * field.value_count for field in fields), initial=0)
    is_columnar = data_line[1] == b"binary_compressed"
    if is_columnar:
        body = _decompress_lzf(body, point_count * record_size, name)
    # PCL may pad a binary file with zeros, up to a memory page.
    if len(body) < point_count * record_size or body[point_count * record_size :].strip(b"\0\r\n"):
        raise _make_point_count_error(point_count)
    return {
        field.name: np.frombuffer(body, field.dtype, point_count, offset * point_count)
        if is_columnar
        else np.ndarray(point_count, field.dtype, body, offset, (record_size,))
        for field, offset in zip(fields, offsets, strict=True)
        if field.is_scalar
    }


def _parse_header(text: str) -> tuple[list[_PcdField], int]:
    header = {key: values for key, *values in filter(None, map(str.split, text.splitlines()))}
    try:
        names = [name.lower() for name in header["FIELDS"]]
        sizes, counts = map(int, header["SIZE"]), map(int, header.get("COUNT", ["1"] * len(names)))
        fields = [_PcdField(*row) for row in zip(names, sizes, header["TYPE"], counts, strict=True)]
        point_count = int(header["POINTS"][0])
    except (KeyError, IndexError, ValueError) as error:
        raise ValueError("its header lacks a complete FIELDS, SIZE, TYPE, COUNT or POINTS") from error
    if point_count < 0 or any(field.size < 1 or field.value_count < 0 for field in fields):
        raise ValueError("its header has a negative POINTS or COUNT, or a SIZE below 1")
    return fields, point_count


def _decode_text(body: bytes, fields: list[_PcdField], point_count: int) -> PointFields:
    *columns, column_count = accumulate((field.value_count for field in fields), initial=0)
    if len(rows := split_text_rows(body)) != point_count:
        raise _make_point_count_error(point_count)
    table = parse_text_rows(rows, column_count)
    return {
        field.name: table[:, column] for field, column in zip(fields, columns, strict=True) if field.is_scalar
    }


def _decompress_lzf(body: bytes, expected_size: int, name: str) -> bytes:
    from imagecodecs import LzfError, lzf_decode

    compressed = body[_COMPRESSED_SIZES.size :]
    compressed_size, size = _COMPRESSED_SIZES.unpack_from(body.ljust(_COMPRESSED_SIZES.size, b"\0"))
    require_within_limit(name, size, MAX_FILE_BYTES, "bytes unpacked")
    if compressed_size > len(compressed) or not size == expected_size <= _MAX_LZF_EXPANSION * compressed_size:
        raise ValueError(f"it does not hold the {expected_size:,} bytes of points that its header declares")
    try:
        return bytes(lzf_decode(compressed[:compressed_size], header=False, out=size))
    except LzfError as error:
        raise ValueError("its compressed data is damaged") from error


def _make_point_count_error(point_count: int) -> ValueError:
    return ValueError(f"it does not hold the {point_count:,} points that its header declares")
