"""The width of a headerless .bin, from 3 to 16 columns."""

import numpy as np
import pytest

from engine.io.clouds import decode_cloud, read_cloud, require_cloud_files
from guards.errors import InputError
from tests.support import toy


def make_features(kind, point_count):
    rng = np.random.default_rng(1)
    normals = rng.normal(size=(point_count, 3))
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    colours = rng.integers(0, 256, (point_count, 3))
    return {
        "nuscenes": [colours[:, 0], np.arange(point_count) % 32],
        "waymo": [rng.random(point_count), rng.random(point_count) / 5, np.full(point_count, -1)],
        "timestamp": [rng.random((point_count, 2)), np.full(point_count, 1.55e15)],
        "colours": [colours],
        "zeros": [np.zeros((point_count, 3))],
        "normals": [normals],
        "intensity and normals": [rng.random(point_count), normals],
        "colours and normals": [colours, normals],
    }[kind]


def assert_round_trip(*columns):
    table = np.column_stack(columns).astype("<f4")
    np.testing.assert_array_equal(decode_cloud(table.tobytes(), "a.bin"), table)


@pytest.mark.parametrize("point_count", [101, 600, 40_684])
@pytest.mark.parametrize(
    "kind",
    [
        "nuscenes",
        "waymo",
        "timestamp",
        "colours",
        "zeros",
        "normals",
        "intensity and normals",
        "colours and normals",
    ],
)
def test_common_layouts_are_read_at_their_width(kind, point_count):
    assert_round_trip(toy.make_cloud(0, point_count), *make_features(kind, point_count))


@pytest.mark.parametrize("width", range(3, 17))
def test_every_width_is_detected(width):
    assert_round_trip(toy.make_cloud(0, 840), np.random.default_rng(0).random((840, width - 3)))


@pytest.mark.parametrize("features", ["random colours", "unit colours", "position colours", "normals"])
def test_indoor_scan_is_read_with_six_columns(features):
    rng = np.random.default_rng(0)
    unit = rng.random((40_684, 3))
    offsets = unit - 0.5
    extra = {
        "random colours": rng.integers(0, 256, unit.shape),
        "unit colours": rng.random(unit.shape),
        "position colours": unit * 255,
        "normals": offsets / np.linalg.norm(offsets, axis=1, keepdims=True),
    }[features]
    assert_round_trip((offsets if features == "normals" else unit) * (8, 9, 3), extra)


@pytest.mark.parametrize("width", [3, 4, 5])
@pytest.mark.parametrize("origin", [(0, 0, 0), (19, 13, 2)])
@pytest.mark.parametrize("elevations", [(-15, 1, -13, 3), (-20, -10, 2), (-25, -15, -5, 1, 5)])
def test_interleaved_beams_are_not_read_as_further_columns(elevations, origin, width):
    elevation, azimuth = (
        np.radians(grid).ravel() for grid in np.meshgrid(elevations, np.arange(0, 360, 0.5))
    )
    distance = np.where(elevation < 0, 2 / np.tan(np.abs(elevation)), 40)
    points = np.column_stack([np.cos(azimuth), np.sin(azimuth), np.tan(elevation)]) * distance[:, None]
    features = np.column_stack([np.random.default_rng(0).random(len(points)), np.degrees(elevation)])
    assert_round_trip(points + origin, features[:, : width - 3])


def test_truncated_wide_file_is_not_read_at_divisor_of_its_width():
    table = np.column_stack([toy.make_cloud(0, 600), *make_features("waymo", 600)]).astype("<f4")
    with pytest.raises(InputError, match=r"6-column points.*truncated"):
        decode_cloud(table.tobytes()[:-12], "a.bin")


def test_float64_with_timestamps_is_not_read_as_twice_as_many_float32_columns():
    table = np.column_stack([toy.make_cloud(0, 600), np.full(600, 1.6e9)]).astype("<f8")
    with pytest.raises(InputError, match="float32"):
        decode_cloud(table.tobytes(), "a.bin")


def test_crops_of_real_clouds_keep_their_width(reference_data):
    for directory in ("lumpi/synthetic", "lumpi/real", "real-labelled/vehicle"):
        for file in require_cloud_files(reference_data / "data" / directory)[:10]:
            points = read_cloud(file)
            for point_count in (30, 100, 300):
                assert_round_trip(points[:point_count])
