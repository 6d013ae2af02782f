import struct

import pytest

from engine.io.clouds import decode_cloud
from guards.errors import InputError

POINTS = [[1.5, 2.25, -1, 10], [10, -4, 0.5, 20], [-7.5, 3, 2, 30]]
LISTS = [[0], [], [1, 2], [2]]
ENCODINGS = ["ascii", "binary_little_endian", "binary_big_endian"]


def encode_ply(encoding, intensity_name="intensity", lists_first=False):
    """Return POINTS and an element of variable-length lists, as in an organised cloud."""

    def encode_row(codes, values):
        if encoding == "ascii":
            return " ".join(map(str, values)).encode() + b"\n"
        return struct.pack(("<" if "little" in encoding else ">") + codes, *values)

    vertex_header = "element vertex 3\nproperty double x\nproperty float y\nproperty float z\n"
    elements = [
        (f"{vertex_header}property ushort {intensity_name}\n", [encode_row("dffH", row) for row in POINTS]),
        (
            "element range_grid 4\nproperty list uchar int vertex_indices\n",
            [encode_row(f"B{len(row)}i", [len(row), *row]) for row in LISTS],
        ),
    ][:: -1 if lists_first else 1]
    header = f"ply\nformat {encoding} 1.0\n{''.join(text for text, _ in elements)}end_header\n"
    return header.encode() + b"".join(row for _, rows in elements for row in rows)


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("lists_first", [False, True])
@pytest.mark.parametrize("trailer", [b"", b"\n", b"\r\n\r\n"])
def test_variable_length_lists_and_trailing_newlines_are_skipped(encoding, lists_first, trailer):
    assert decode_cloud(encode_ply(encoding, lists_first=lists_first) + trailer, "a.ply").tolist() == POINTS


@pytest.mark.parametrize("name", ["I", "Intensity", "scalar_intensity", "scalar_Intensity", "reflectance"])
def test_intensity_is_found_under_common_names(name):
    assert decode_cloud(encode_ply("ascii", name), "a.ply").tolist() == POINTS


def test_unrelated_field_is_not_intensity():
    assert decode_cloud(encode_ply("ascii", "ring"), "a.ply").tolist() == [row[:3] for row in POINTS]


def test_ascii_ply_with_bom_and_crlf_is_read():
    data = b"\xef\xbb\xbf" + encode_ply("ascii").replace(b"\n", b"\r\n")
    assert decode_cloud(data, "a.ply").tolist() == POINTS


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (encode_ply("ascii").replace(b"vertex 3", b"vertex 2"), "has 7 rows, and its header declares 6"),
        (encode_ply("ascii").replace(b"1.5", b"1,5"), "could not convert string '1,5'"),
        (encode_ply("ascii").replace(b"double x", b"real x"), "invalid line 'property real x'"),
        (encode_ply("ascii").replace(b"double x", b"double y"), "x, y and z once each"),
        (encode_ply("binary_little_endian")[:-1], "ends before the 4 `range_grid` rows"),
        (encode_ply("binary_little_endian").replace(b"grid 4", b"grid 99999999999"), "ends before"),
        (
            encode_ply("binary_big_endian", lists_first=True).replace(b"vertex 3", b"vertex 2"),
            "18 bytes more",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_is_rejected_with_cause(data, message):
    with pytest.raises(InputError, match=f"a.ply is not a readable PLY.*{message}"):
        decode_cloud(data, "a.ply")


@pytest.mark.parametrize(
    ("name", "column_count"),
    [
        ("pcd/float64.pcd", 4),
        ("pcd/long_rows.pcd", 4),
        ("ply-lists/organised.ply", 3),
        ("intensity-names/capital_I.ply", 4),
        ("intensity-names/scalar_intensity.ply", 4),
    ],
)
def test_reference_files_decode_to_expected_points(reference_data, name, column_count):
    points = decode_cloud((reference_data / "cases" / name).read_bytes(), name)
    assert points.tolist() == [row[:column_count] for row in POINTS]


@pytest.mark.parametrize("nan", ["-nan(ind)", "nan(snan)", "-1.#IND00", "1.#QNAN"])
def test_text_row_with_msvc_nan_is_dropped(nan):
    assert decode_cloud(encode_ply("ascii").replace(b"1.5", nan.encode()), "a.ply").tolist() == POINTS[1:]


def test_free_text_header_line_and_absent_trailing_element_are_ignored():
    data = encode_ply("ascii").replace(b"element vertex", b"Created by a scanner\nelement vertex")
    assert decode_cloud(b"\n".join(data.splitlines()[: -len(LISTS)]), "a.ply").tolist() == POINTS
