"""Conventions of the GA-EIRFS authors' code that the paper does not state."""

import numpy as np
import pytest

from engine.sampling.openpcdet import weigh_infos
from guards.errors import InputError
from tests.engine.sampling.test_infos import write_bin, write_infos, write_kitti_entry, write_pickle


def make_adapted_layout(columns, **extra_keys):
    def write_entry(root, frame, cloud, labels):
        write_bin(root / (path := f"training/velodyne/{frame}.bin"), cloud, columns)
        return {"lidar_path": path, "gt_names": labels.name, "gt_boxes": labels.box, **extra_keys}

    return write_entry


@pytest.mark.parametrize(
    "layout",
    [
        make_adapted_layout(4, num_point_features=4, point_cloud={"num_features": 4}, calib={}),
        make_adapted_layout(6, num_point_features=6, sweeps=[]),
        make_adapted_layout(4, point_cloud={"num_features": 4}, sweeps=[]),
        make_adapted_layout(4),
    ],
)
def test_adapted_infos_are_read_with_their_column_count(tmp_path, expected, layout):
    assert weigh_infos(write_infos(tmp_path, layout)).probabilities == pytest.approx(expected, rel=1e-9)


def test_kitti_infos_are_read_with_declared_column_count(tmp_path, expected):
    def write_entry(root, frame, cloud, labels):
        entry = write_kitti_entry(root, frame, cloud, labels)
        write_bin(root / f"training/velodyne/{frame}.bin", cloud, 7)
        entry["point_cloud"]["num_features"] = 7
        return entry

    assert weigh_infos(write_infos(tmp_path, write_entry)).probabilities == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("feature_count", [0, 2, 4.5, "4"])
def test_invalid_feature_count_is_rejected(tmp_path, feature_count):
    with pytest.raises(InputError, match=r"entry 0 .* features per point"):
        weigh_infos(write_infos(tmp_path, make_adapted_layout(4, num_point_features=feature_count)))


def test_surface_density_is_capped_per_instance_before_averaging(tmp_path):
    # Unit cubes have 6 square metres: Car has 10 and 500 points per square metre, Van 80 and Bus 5.
    names, counts = ["Car", "Car", "Van", "Bus"], [60, 3000, 480, 30]
    boxes = np.array([[5.0 * index, 0, 0, 1, 1, 1, 0] for index in range(4)])
    rng = np.random.default_rng(0)
    points = np.repeat(boxes[:, :3], counts, axis=0) + rng.uniform(-0.4, 0.4, (sum(counts), 3))
    write_bin(tmp_path / "a.pcd.bin", points.astype("<f4"), 5)
    entry = {"lidar_path": "a.pcd.bin", "gt_names": np.array(names), "gt_boxes": boxes}
    rows = weigh_infos(write_pickle(tmp_path / "infos.pkl", [entry])).table.rows
    expected = {"Car": 1 - ((10 + 100) / 2 - 5) / (80 - 5), "Van": 0, "Bus": 1}
    assert {row.name: row.surface_sparsity for row in rows} == pytest.approx(expected)
