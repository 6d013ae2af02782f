import numpy as np
import pytest

from engine.io.clouds import decode_cloud, read_cloud, require_cloud_files
from guards.errors import InputError
from tests.support import toy

POINTS = toy.make_cloud(0, 1200)  # 3,600 floats, divisible by both 3 and 4
INTENSITIES = {
    "unit": np.random.default_rng(0).random(1200),
    "byte": np.random.default_rng(0).integers(0, 256, 1200),
    "zero": np.zeros(1200),
}


def encode_ply(points, newline=b"\n"):
    """Encode (N, 3) `points` in LUMPI's layout."""
    fields = [
        ("x", "<f4"),
        ("y", "<f4"),
        ("z", "<f4"),
        ("time", "<u4"),
        ("intensity", "u1"),
        ("distance", "<u2"),
    ]
    rows = np.zeros(len(points), fields)
    rows["x"], rows["y"], rows["z"], rows["intensity"] = *points.T, 7
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(points)}"]
    kinds = ("float", "float", "float", "uint", "uchar", "ushort")
    header += [f"property {kind} {name}" for kind, (name, _) in zip(kinds, fields, strict=True)]
    return newline.join([*(line.encode() for line in header), b"end_header", rows.tobytes()])


def test_three_columns_are_inferred_from_content():
    assert np.array_equal(decode_cloud(POINTS.tobytes(), "a.bin"), POINTS)


@pytest.mark.parametrize("intensity", INTENSITIES)
@pytest.mark.parametrize("null_percent", [0, 31])
def test_four_columns_are_inferred_from_content(intensity, null_percent):
    table = np.column_stack([POINTS, INTENSITIES[intensity]]).astype("<f4")
    table[np.arange(1200) % 100 < null_percent] = 0
    assert np.array_equal(decode_cloud(table.tobytes(), "a.bin"), table)


@pytest.mark.parametrize("values", [np.zeros(1200), np.random.default_rng(0).normal(size=1200)])
def test_ambiguous_width_is_rejected_unless_columns_is_given(values):
    data = values.astype("<f4").tobytes()
    with pytest.raises(InputError, match=r"a\.bin could be N x 3 or N x 4.*--columns"):
        decode_cloud(data, "a.bin")
    assert decode_cloud(data, "a.bin", 4).shape == (300, 4)
    assert decode_cloud(data[:-12], "a.bin").shape == (399, 3)  # the size now determines the width


def test_float64_bin_is_detected():
    assert np.array_equal(decode_cloud(POINTS.astype("<f8").tobytes(), "a.bin"), POINTS)


def test_truncated_bin_is_not_read_at_another_width():
    with pytest.raises(InputError, match="may be truncated"):
        decode_cloud(POINTS.tobytes()[:-16], "a.bin")


def test_points_with_nan_position_are_dropped():
    points_with_nans = np.insert(POINTS, [3, 50, 70, 90], np.nan, axis=0)
    assert np.array_equal(decode_cloud(points_with_nans.tobytes(), "a.bin"), POINTS)


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_lumpi_ply_is_decoded_with_intensity(newline):
    assert np.array_equal(
        decode_cloud(encode_ply(POINTS, newline), "a.PLY"), np.column_stack([POINTS, np.full(1200, 7)])
    )


def test_fortran_order_float64_npy_is_read(tmp_path):
    np.save(tmp_path / "a.npy", np.asfortranarray(POINTS, float))
    assert np.array_equal(read_cloud(tmp_path / "a.npy"), POINTS)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.bin", b"", "is empty"),
        ("a.bin", b"abcde", "not a multiple of 4"),
        ("a.bin", b"version https://git-lfs.github.com/spec/v1 oid sha256:abcdef", "metres"),
        ("a.npy", b"not an array", "not a readable"),
        ("a.ply", b"not a ply", "not a readable"),
        ("a.ply", encode_ply(POINTS)[:-50], "not a readable"),
        ("a.las", b"LASF", "Convert it"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_error_includes_name_and_cause(name, data, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        decode_cloud(data, name)


def test_object_npy_is_rejected_without_unpickling(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}], object))
    with pytest.raises(InputError, match="not a readable"):
        read_cloud(tmp_path / "a.npy")


def test_directory_listing_is_sorted_and_skips_metadata_files(tmp_path):
    toy.write_clouds(tmp_path / "pcd", dict.fromkeys(["0002", "._0001", "0001"], POINTS))
    (tmp_path / "pcd/notes.txt").touch()
    assert [file.name for file in require_cloud_files(tmp_path)] == ["0001.bin", "0002.bin"]
    np.save(tmp_path / "pcd/0001.npy", POINTS)
    with pytest.raises(InputError, match="0001 in more than one format"):
        require_cloud_files(tmp_path)


def test_width_is_inferred_for_all_reference_clouds(reference_data):
    widths = {
        "lumpi/real": 3,
        "lumpi/real-full": 3,
        "lumpi/synthetic": 3,
        "kitti/velodyne": 4,
        "kitti/gt_database": 4,
    }
    for directory, width in widths.items():
        for file in require_cloud_files(reference_data / "data" / directory):
            assert read_cloud(file).shape == (file.stat().st_size // (4 * width), width), file
