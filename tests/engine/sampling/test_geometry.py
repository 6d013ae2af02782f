import math
from importlib.util import find_spec

import numpy as np
import pytest

from engine.datasets.kitti_labels import read_kitti_labels
from engine.sampling.class_counts import ClassCounts
from engine.sampling.geometry import measure_classes, measure_instances
from engine.sampling.normals import (
    compute_normal_entropies,
    compute_orientation_bins,
    estimate_instance_normals,
)
from engine.structures.labels import Labels
from tests.engine.sampling import scenes
from tests.oracles import sampling as oracle

requires_open3d = pytest.mark.skipif(find_spec("open3d") is None, reason="the Open3D extra is not installed")


def estimate_single_instance_normals(points):
    return estimate_instance_normals(points, np.zeros(len(points), np.int64))


def measure_class_geometry(frames):
    clouds, labels = zip(*frames, strict=True)
    class_counts = ClassCounts.from_labels(labels)
    measured = measure_classes(class_counts, labels, clouds.__getitem__)
    return dict(zip(class_counts.classes.tolist(), np.transpose([*vars(measured).values()]), strict=True))


def assert_same_geometry(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        assert actual[name] == pytest.approx(values, abs=tolerance, nan_ok=True)


@pytest.mark.parametrize(
    "reference",
    [oracle.estimate_scipy_normals, pytest.param(oracle.estimate_open3d_normals, marks=requires_open3d)],
)
def test_normals_match_reference_at_all_densities_and_ignore_other_instances(reference):
    rng = np.random.default_rng(0)
    sizes = [(1, 1), (2, 0.1), (29, 0.1), (31, 0.1), (32, 0.1), (33, 0.2), (80, 1.0), (900, 0.5), (600, 0.05)]
    instances = [rng.normal(0, spread, (count, 3)) * (2, 1, 0.3) for count, spread in sizes]
    instance_indices = np.repeat(np.arange(len(sizes)), [count for count, _ in sizes])
    permutation = rng.permutation(len(instance_indices))
    actual = estimate_instance_normals(np.concatenate(instances)[permutation], instance_indices[permutation])
    expected = np.concatenate([reference(points) for points in instances])[permutation]
    assert np.linalg.norm(np.cross(actual, expected), axis=1).max() < 1e-6
    assert np.linalg.norm(actual, axis=1) == pytest.approx(1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "points",
    [
        np.arange(12.0)[:, None] * (0.6, 0, 0.6),
        np.full((500, 3), 0.3),
        (np.linspace(0, 1, 50)[:, None] * (0.3, 0.5, 0.8) + 30).astype(np.float32).astype(float),
    ],
    ids=["isolated", "coincident", "collinear"],
)
def test_degenerate_neighbourhood_gets_vertical_normal(points):
    assert (estimate_single_instance_normals(points) == (0, 0, 1)).all()


def test_equidistant_grid_neighbours_give_exact_normal():
    grid = np.mgrid[:20, :1, :20].reshape(3, -1).T / 16
    assert (abs(estimate_single_instance_normals(grid)) == (0, 1, 0)).all()


def test_orientation_bins_are_sign_invariant():
    lattice = np.mgrid[-1:2, -1:2, -1:2].reshape(3, -1).T.astype(float)
    rng = np.random.default_rng(1)
    normals = np.concatenate([lattice[lattice.any(axis=1)], rng.normal(size=(20_000, 3))])
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    bins = compute_orientation_bins(normals)
    assert np.array_equal(bins, compute_orientation_bins(-normals))
    axes = np.tile(np.eye(3), (20, 1))
    assert np.array_equal(
        compute_orientation_bins(axes), compute_orientation_bins(rng.normal(0, 1e-9, (60, 3)) - axes)
    )
    assert (len(set(bins[:26])), len(set(bins))) == (13, 128)


def test_entropy_is_per_instance():
    normals = np.array([(0, 0, 1), (0, 0, -1), (1, 0, 0), (-1, 0, 0), (0, 1, 0), (0, -1, 0)], float)
    assert compute_normal_entropies(normals, np.array([0, 0, 2, 2, 2, 2]), 4) == pytest.approx(
        [0, 0, math.log(2), 0]
    )


@pytest.mark.parametrize("yaw", [0, 0.7, math.pi / 2])
def test_planar_instances_have_zero_entropy_despite_rounding(yaw):
    along, up = np.random.default_rng(2).uniform(-1, 1, (2, 400))
    wall = np.column_stack([along * math.cos(yaw) + 30, along * math.sin(yaw) - 20, up])
    roof = np.column_stack([along, up, np.full(400, 0.7)])
    boxes = np.array([[30, -20, 0, 3, 3, 3, yaw], [0, 0, 0, 3, 3, 3, yaw]])
    assert measure_instances(np.float32([*wall, *roof]), boxes).entropy.tolist() == [0, 0]


def test_instance_under_ten_points_is_excluded_only_from_entropy():
    cluster = np.random.default_rng(3).uniform(-0.4, 0.4, (10, 3))
    cloud = np.float32([*cluster, *(cluster[:9] + 5), *(cluster[:2] + 10)])
    labels = Labels.from_arrays(
        [[offset, offset, offset, 1, 1, 1, 0] for offset in (0, 5, 10, 15)], ["a", "a", "b", "b"]
    )
    entropy = oracle.compute_normal_entropy(oracle.estimate_scipy_normals(cloud[:10].astype(float)))
    expected = {"a": [9.5, 9.5 / 6, entropy], "b": [1, 1 / 6, math.nan]}
    assert_same_geometry(measure_class_geometry([(cloud, labels)]), expected, 1e-12)
    expected_empty = {name: [0, 0, math.nan] for name in "ab"}
    assert_same_geometry(measure_class_geometry([(cloud[:0], labels)]), expected_empty, 0)


def test_class_means_match_the_oracle():
    assert_same_geometry(
        measure_class_geometry(scenes.make_frames()),
        oracle.compute_class_geometry(scenes.make_frames()),
        1e-9,
    )


@requires_open3d
def test_class_means_match_open3d_on_real_kitti_frames(reference_data):
    kitti = reference_data / "data/kitti"
    frames = [
        (
            np.fromfile(kitti / f"velodyne/{file.stem}.bin", "<f4").reshape(-1, 4),
            read_kitti_labels(file, kitti / "calib" / file.name),
        )
        for file in sorted((kitti / "label_2").iterdir())
    ]
    assert_same_geometry(
        measure_class_geometry(frames),
        oracle.compute_class_geometry(frames, oracle.estimate_open3d_normals),
        0.01,
    )
