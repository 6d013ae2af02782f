"""The vertices of a PLY file: ascii or binary, with any other elements and list properties skipped.

NumPy maps the records directly: plyfile is under the GPL, and trimesh misreads lists of varying length.
"""

import codecs
import re
import struct
from dataclasses import dataclass, field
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

_HEADER_END = re.compile(rb"^[ \t]*end_header[ \t]*\r?\n", re.MULTILINE)
_MAX_HEADER_BYTES = 1_000_000
_BYTE_ORDERS = {"ascii": "", "binary_little_endian": "<", "binary_big_endian": ">"}
# Type codes that mean the same to `struct` and to NumPy.
_TYPE_CODES = {
    "char": "b", "uchar": "B", "short": "h", "ushort": "H", "int": "i", "uint": "I",
    "int8": "b", "uint8": "B", "int16": "h", "uint16": "H", "int32": "i", "uint32": "I",
    "int64": "q", "uint64": "Q", "float": "f", "double": "d", "float16": "e", "float32": "f", "float64": "d",
}  # fmt: skip


class _PlyProperty(NamedTuple):
    name: str
    type_code: str
    length_code: str | None  # the type of a list's length prefix; None for a scalar


@dataclass
class _PlyElement:
    name: str
    row_count: int
    properties: list[_PlyProperty] = field(default_factory=list)

    @property
    def scalars(self) -> list[_PlyProperty]:
        return [prop for prop in self.properties if prop.length_code is None]

    @property
    def has_lists(self) -> bool:
        return len(self.scalars) < len(self.properties)


class _PlyHeader(NamedTuple):
    byte_order: str  # empty for ascii
    elements: list[_PlyElement]
    vertex: _PlyElement
    body_offset: int


def decode_ply(data: bytes, name: str) -> NDArray[Any]:
    """Return (N, 3) x, y, z, or (N, 4) with intensity. `name` identifies the file in errors."""
    return stack_point_fields(decode_ply_fields(data, name))


def decode_ply_fields(data: bytes, name: str) -> PointFields:
    """Return every scalar vertex property as an (N,) array, including x, y and z."""
    try:
        header = _parse_header(data)
        return _decode_binary(data, header) if header.byte_order else _decode_text(data, header)
    except ValueError as error:
        raise InputError(f"{name} is not a readable PLY ({error}). Copy or save it again.") from error


def parse_ply_property_names(data: bytes) -> set[str]:
    """Return the scalar vertex properties' names from the header alone, or none for any other format."""
    try:
        return {prop.name for prop in _parse_header(data).vertex.scalars}
    except ValueError:
        return set()


def _parse_header(data: bytes) -> _PlyHeader:
    signature = data[:6].removeprefix(codecs.BOM_UTF8)[:3].lower()
    if signature != b"ply" or (end := _HEADER_END.search(data, 0, _MAX_HEADER_BYTES)) is None:
        raise ValueError("it has no header from `ply` to `end_header`")
    byte_order, elements = None, list[_PlyElement]()
    for line in data[: end.start()].lower().splitlines()[1:]:
        match line.decode("latin-1").split():
            case ["format", encoding, *_] if encoding in _BYTE_ORDERS:
                byte_order = _BYTE_ORDERS[encoding]
            case ["element", name, count] if count.isdecimal():
                elements.append(_PlyElement(name, int(count)))
            case ["property", kind, name] if elements and kind in _TYPE_CODES:
                elements[-1].properties.append(_PlyProperty(name, _TYPE_CODES[kind], None))
            case ["property", "list", length, kind, name] if (
                elements and kind in _TYPE_CODES and _TYPE_CODES.get(length, "f") not in "efd"
            ):
                elements[-1].properties.append(_PlyProperty(name, _TYPE_CODES[kind], _TYPE_CODES[length]))
            case ["format" | "element" | "property", *_] as words:  # any other line is a comment
                raise ValueError(f"its header has the invalid line {' '.join(words)[:80]!r}")
    vertices = [element for element in elements if element.name == "vertex"]
    if byte_order is None or len(vertices) != 1:
        raise ValueError("its header needs a `format` line and one `element vertex` line")
    require_position_fields([prop.name for prop in vertices[0].scalars])
    return _PlyHeader(byte_order, [item for item in elements if item.properties], vertices[0], end.end())


def _decode_text(data: bytes, header: _PlyHeader) -> PointFields:
    rows, vertex = split_text_rows(data[header.body_offset :]), header.vertex
    start = sum(element.row_count for element in header.elements[: header.elements.index(vertex)])
    expected_count = sum(element.row_count for element in header.elements)
    if len(rows) not in (expected_count, start + vertex.row_count):  # declared faces may be absent
        raise ValueError(f"it has {len(rows):,} rows, and its header declares {expected_count:,}")
    rows = rows[start : start + vertex.row_count]
    if vertex.has_lists:
        rows = [_remove_text_lists(row, vertex) for row in rows]
    table = parse_text_rows(rows, len(vertex.scalars))
    return {prop.name: column for prop, column in zip(vertex.scalars, table.T, strict=True)}


def _remove_text_lists(row: bytes, element: _PlyElement) -> bytes:
    tokens, scalars, index = row.split(), [], 0
    for prop in element.properties:
        token = tokens[index] if index < len(tokens) else b"0"  # a short row fails the check below
        if prop.length_code is None:
            scalars.append(token)
        index += 1 + (abs(int(token)) if prop.length_code else 0)
    if index != len(tokens):
        raise ValueError(f"a vertex row has {len(tokens)} values, and its properties need {index}")
    return b" ".join(scalars)


def _decode_binary(data: bytes, header: _PlyHeader) -> PointFields:
    """Decode the vertices. Every element is traversed, because only the total size reveals corruption."""
    offset, fields = header.body_offset, {}
    for element in header.elements:
        dtype = np.dtype([("", header.byte_order + prop.type_code) for prop in element.scalars])
        records: bytes | memoryview
        if element.has_lists:
            records, offset = _remove_binary_lists(data, offset, element, header.byte_order)
        else:
            records = memoryview(data)[offset : (offset := offset + element.row_count * dtype.itemsize)]
        if offset > len(data):
            raise _make_truncation_error(element)
        if element is header.vertex:
            table = np.frombuffer(records, dtype)
            fields = {prop.name: table[f"f{index}"] for index, prop in enumerate(element.scalars)}
    if data[offset:].strip():
        raise ValueError(f"it has {len(data) - offset:,} bytes more than its header declares")
    return fields


def _remove_binary_lists(
    data: bytes, offset: int, element: _PlyElement, byte_order: str
) -> tuple[bytes, int]:
    """Return the element's records with their scalars only, and the offset of the next element."""
    layout = [
        (struct.calcsize(byte_order + code), struct.Struct(byte_order + length) if length else None)
        for _, code, length in element.properties
    ]
    records = bytearray()
    for _ in range(element.row_count):
        for size, prefix in layout:
            if prefix is None:
                records += data[offset : offset + size]
                offset += size
            elif offset + prefix.size <= len(data) and (length := prefix.unpack_from(data, offset)[0]) >= 0:
                offset += prefix.size + length * size
            else:
                raise _make_truncation_error(element)
    return bytes(records), offset


def _make_truncation_error(element: _PlyElement) -> ValueError:
    return ValueError(f"it ends before the {element.row_count:,} `{element.name}` rows that it declares")
