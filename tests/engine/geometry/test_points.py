import math

import numpy as np
import pytest

from engine.geometry.points import SortedCloud
from engine.geometry.views import FLIPS, apply_view, invert_view
from engine.io.clouds import read_cloud
from tests.oracles.stages import is_inside_box
from tests.support import toy


def make_random_boxes(box_count=80):
    rng = np.random.default_rng(0)
    return np.array([toy.make_random_box(rng, name) for name in toy.CLASSES for _ in range(box_count // 4)])


def test_positive_yaw_is_anticlockwise(device):
    box = np.array([[0, 0, 0, 4, 1, 2, math.pi / 4]])
    assert SortedCloud(np.array([[1.0, 1, 0]]), device).count_points(box).tolist() == [1]
    assert SortedCloud(np.array([[1.0, -1, 0]]), device).count_points(box).tolist() == [0]


def test_count_includes_faces_and_padding(device):
    cloud = SortedCloud(np.array([[2.0, 0, 0], [0, 0, 1], [0, 0.6, 0]]), device)
    box = np.array([[0, 0, 0, 4, 1, 2, 0.0]])
    assert (cloud.count_points(box)[0], cloud.count_points(box, 0.11)[0]) == (2, 3)


def test_counts_and_centroids_match_per_box_oracle(device):
    points, boxes = toy.make_cloud(0, 40_000), make_random_boxes()
    counts, centroids = SortedCloud(points, device).compute_centroids(boxes, 0.02)
    points_per_box = [points[is_inside_box(points, box, 0.02)].astype(float) for box in boxes]
    assert counts.tolist() == [len(box_points) for box_points in points_per_box]
    assert counts.sum() > 1000
    np.testing.assert_allclose(
        centroids[counts > 0],
        [box_points.mean(axis=0) for box_points in points_per_box if len(box_points)],
        atol=1e-12,
    )
    assert centroids.tobytes() == SortedCloud(points).compute_centroids(boxes, 0.02)[1].tobytes()


def test_count_handles_empty_cloud_and_empty_boxes(device):
    assert SortedCloud(np.empty((0, 3)), device).count_points(make_random_boxes(4)).tolist() == [0] * 4
    assert SortedCloud(toy.make_cloud(0), device).count_points(np.empty((0, 7))).tolist() == []


@pytest.mark.parametrize("view", FLIPS)
def test_inverted_flip_preserves_point_counts_and_mirrors_heading(view):
    points, boxes = toy.make_cloud(0, 20_000), make_random_boxes()
    unflipped = invert_view(boxes, view)
    assert (
        SortedCloud(apply_view(points, view)).count_points(boxes)
        == SortedCloud(points).count_points(unflipped)
    ).all()
    headings = [
        np.column_stack([np.cos(box_array[:, 6]), np.sin(box_array[:, 6])])
        for box_array in (boxes, unflipped)
    ]
    np.testing.assert_allclose(apply_view(headings[0], view), headings[1], atol=1e-12)


def read_kitti_box(directory, frame, label_index):
    """Return a label's box, converted from rectified camera coordinates to LiDAR coordinates."""
    lines = (line.split(":") for line in (directory / f"calib/{frame}.txt").read_text().splitlines() if line)
    calibration = {key: np.array(values.split(), float) for key, values in lines}
    to_camera = calibration["R0_rect"].reshape(3, 3) @ calibration["Tr_velo_to_cam"].reshape(3, 4)
    label = (directory / f"label_2/{frame}.txt").read_text().splitlines()[label_index].split()
    height, width, length, *bottom, rotation = map(float, label[8:15])
    x, y, z = np.linalg.solve(to_camera[:, :3], bottom - to_camera[:, 3])
    return [x, y, z + height / 2, length, width, height, -rotation - math.pi / 2]


def test_counts_match_kitti_object_database(reference_data, device):
    directory = reference_data / "data/kitti"
    crops = sorted((directory / "gt_database").iterdir())
    assert len(crops) == 10
    for crop in crops:
        frame, _, label_index = crop.stem.split("_")
        cloud = SortedCloud(read_cloud(directory / f"velodyne/{frame}.bin"), device)
        count = cloud.count_points(np.array([read_kitti_box(directory, frame, int(label_index))]))[0]
        assert count == pytest.approx(crop.stat().st_size / 16, rel=0.02), crop.name
