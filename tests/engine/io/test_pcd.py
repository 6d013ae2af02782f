import struct
import sys

import numpy as np
import pytest

from engine.io import open3d_extra
from engine.io.clouds import decode_cloud, read_cloud
from guards.errors import InputError

ENCODINGS = ["ascii", "binary", "binary_compressed"]
ROWS = np.array(
    [(9, 1.5, -2.25, 0.125, 200), (9, np.nan, np.nan, np.nan, 0), (9, -30.75, 4, -1.5, 17)],
    [("time", "<f8"), ("x", "<f4"), ("y", "<f4"), ("z", "<f4"), ("intensity", "u1")],
)


def encode_pcd(encoding, rows=ROWS):
    types = [rows.dtype[name] for name in rows.dtype.names]
    header = (
        f"# .PCD v0.7\nVERSION 0.7\nFIELDS {' '.join(rows.dtype.names)}\n"
        f"SIZE {' '.join(str(dtype.itemsize) for dtype in types)}\n"
        f"TYPE {' '.join(dtype.kind.upper() for dtype in types)}\n"
        f"WIDTH {len(rows)}\nHEIGHT 1\nPOINTS {len(rows)}\nDATA {encoding}\n"
    ).encode()
    if encoding == "ascii":
        return header + "".join(" ".join(map(str, row)) + "\n" for row in rows.tolist()).encode()
    if encoding == "binary":
        return header + rows.tobytes()
    columns = b"".join(rows[name].tobytes() for name in rows.dtype.names)
    packed = b"".join(bytes([0, byte]) for byte in columns)  # LZF, with each byte a run of one literal
    return header + struct.pack("<II", len(packed), len(columns)) + packed


@pytest.mark.parametrize(
    "data", [*map(encode_pcd, ENCODINGS), b"\xef\xbb\xbf" + encode_pcd("ascii").replace(b"\n", b"\r\n")]
)
def test_all_encodings_keep_intensity_and_drop_nan_rows(monkeypatch, data):
    monkeypatch.setitem(sys.modules, "open3d", None)
    assert decode_cloud(data, "a.pcd").tolist() == [[1.5, -2.25, 0.125, 200], [-30.75, 4, -1.5, 17]]


def test_real_pcd_with_padding_fields_is_read(reference_data):
    path = reference_data / "data/pcd/padded-binary.pcd"
    points = read_cloud(path)
    assert points.shape == (68_242, 4)
    np.testing.assert_allclose(points[:, :3].mean(0, dtype=float), (3.88479, 2.56170, -0.55866), atol=1e-5)
    records = np.frombuffer(path.read_bytes().partition(b"DATA binary\n")[2], "<f4", 68_242 * 12)
    assert np.array_equal(points[:, 3], records[4::12])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        *((encode_pcd(encoding)[:-5], "not a readable PCD") for encoding in ENCODINGS),
        (encode_pcd("ascii").replace(b"POINTS 3", b"POINTS 4"), "does not hold the 4 points"),
        (encode_pcd("ascii").replace(b"1.5", b"1,5"), "could not convert string '1,5'"),
        (encode_pcd("binary").replace(b"SIZE 8 ", b"SIZE "), "header lacks"),
        (encode_pcd("binary").replace(b"POINTS 3", b"POINTS 2"), "does not hold the 2 points"),
        (encode_pcd("binary").replace(b"TYPE F F", b"TYPE F Q"), "unknown TYPE Q"),
        (encode_pcd("binary").replace(b"time x", b"time u"), "do not include x, y and z"),
        (encode_pcd("ascii").replace(b"9.0 ", b""), "rows have 4 values, and its header declares 5"),
        (encode_pcd("binary", ROWS[:0]), "holds no points"),
        (b"not a cloud", "no DATA line"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_is_rejected_with_cause(data, message):
    with pytest.raises(InputError, match=f"a.pcd.*{message}"):
        decode_cloud(data, "a.pcd")


def test_corrupt_compression_is_rejected_without_writing_to_stdout(capfd):
    with pytest.raises(InputError, match="compressed data is damaged"):
        decode_cloud(encode_pcd("binary_compressed")[:-20] + b"\xff" * 20, "a.pcd")
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize(
    ("error", "fix"),
    [(ModuleNotFoundError("open3d"), r'pip install "\.\[open3d\]"'), (OSError("libGL.so.1"), "apt install")],
)
def test_open3d_import_error_includes_install_command(monkeypatch, error, fix):
    def raise_error(name):
        raise error

    monkeypatch.setattr(open3d_extra, "import_module", raise_error)
    with pytest.raises(InputError, match=f"The 3D window needs.*{fix}"):
        open3d_extra.load_open3d("The 3D window")


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(
    "intensity_name", ["intensity", "Intensity", "I", "scalar_intensity", "reflectivity"]
)
def test_float64_fields_and_intensity_aliases_are_read(encoding, intensity_name):
    rows = np.array([(1.5, 2.25, -1, 10)], [(name, "<f8") for name in ("x", "y", "z", intensity_name)])
    assert decode_cloud(encode_pcd(encoding, rows), "a.pcd").tolist() == [[1.5, 2.25, -1, 10]]


def test_ascii_position_is_read_after_multi_value_field():
    header = "FIELDS descriptor x y z\nSIZE 4 4 4 4\nTYPE F F F F\nCOUNT 153 1 1 1\nPOINTS 2\nDATA ascii\n"
    rows = "".join("0.00653595 " * 153 + position for position in ("1 2 3\n", "4 5 6\n"))
    assert decode_cloud((header + rows).encode(), "a.pcd").tolist() == [[1, 2, 3], [4, 5, 6]]


def test_zero_padding_after_binary_records_is_ignored():
    assert len(decode_cloud(encode_pcd("binary") + bytes(4000), "a.pcd")) == 2


@pytest.mark.parametrize("suffix", [".pcd", ".ply"])
@pytest.mark.parametrize("options", [{"write_ascii": True}, {}, {"compressed": True}])
def test_files_written_by_open3d_are_read(tmp_path, suffix, options):
    open3d = pytest.importorskip("open3d", exc_type=ImportError)
    points = np.random.default_rng(0).integers(-40, 40, (5000, 3)) / 4  # repetitive, so LZF finds matches
    cloud = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(points))
    cloud.paint_uniform_color([0.2, 0.4, 0.6])
    assert open3d.io.write_point_cloud(str(path := tmp_path / f"a{suffix}"), cloud, **options)
    assert np.array_equal(read_cloud(path), points)
