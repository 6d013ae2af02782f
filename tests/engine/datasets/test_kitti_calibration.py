import math

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from engine.datasets.kitti_labels import read_kitti_labels
from guards.errors import InputError

FORWARD_CAMERA = "0 -1 0 0 0 0 -1 0 1 0 0 0"


@pytest.fixture
def read_box(tmp_path):
    def read_first_box(location_and_rotation, *matrices):
        label, calibration = tmp_path / "label.txt", tmp_path / "calib.txt"
        label.write_text(f"Car 0 0 0 0 0 50 50 1.5 2 4.5 {location_and_rotation}")
        lines = ["R0_rect: 1 0 0 0 1 0 0 0 1", *(f"Tr_velo_to_cam: {matrix}" for matrix in matrices)]
        calibration.write_text("\n".join(lines))
        return read_kitti_labels(label, calibration).box[0]

    return read_first_box


def test_side_camera_rotates_the_heading(read_box):
    box = read_box("0 1.75 10 0", "1 0 0 0 0 0 -1 0 0 1 0 0")
    np.testing.assert_allclose(box, [0, 10, -1, 4.5, 2, 1.5, 0], atol=1e-9)


@pytest.mark.parametrize("camera_yaw", [0.3, -1.0, 2.5])
def test_box_rotates_with_camera_yaw(read_box, camera_yaw):
    matrix = np.array(FORWARD_CAMERA.split(), float).reshape(3, 4)
    matrix[:, :3] = matrix[:, :3] @ Rotation.from_euler("z", -camera_yaw).as_matrix()
    box = read_box(f"0 1.75 10 {-math.pi / 2 - 0.2}", " ".join(map(str, matrix.ravel())))
    expected = [10 * math.cos(camera_yaw), 10 * math.sin(camera_yaw), -1, 4.5, 2, 1.5, camera_yaw + 0.2]
    np.testing.assert_allclose(box, expected, atol=1e-9)


def test_inverted_lidar_gives_centre_below_base(read_box):
    box = read_box(f"0 1.75 10 {-math.pi / 2 - 0.2}", "0 1 0 0 0 0 1 0 1 0 0 0")
    np.testing.assert_allclose(box, [10, 0, 1, 4.5, 2, 1.5, -0.2], atol=1e-9)


@pytest.mark.parametrize(
    ("camera_y", "matrices"),
    [(1.4525, ["0 -1 0 0 0 0 -0.83 0 1 0 0 0"]), (1.75, [FORWARD_CAMERA, FORWARD_CAMERA])],
    ids=["scaled", "repeated"],
)
def test_scaled_and_repeated_dair_v2x_matrices_are_accepted(read_box, camera_y, matrices):
    box = read_box(f"0 {camera_y} 10 -1.570796", *matrices)
    np.testing.assert_allclose(box, [10, 0, -1, 4.5, 2, 1.5, 0], atol=1e-6)


@pytest.mark.parametrize(
    ("matrices", "message"),
    [
        ([FORWARD_CAMERA, FORWARD_CAMERA[:-1] + "2"], "line 3: Tr_velo_to_cam differs from that on line 2"),
        ([FORWARD_CAMERA.replace("1", "1000")], "holds no rotation"),
        (["1 0 0 0 0 1 0 0 0 0 1 0"], "90 degrees from the LiDAR's z axis"),
    ],
)
def test_invalid_calibrations_are_rejected(read_box, matrices, message):
    with pytest.raises(InputError, match=rf"calib\.txt.*{message}"):
        read_box("0 1.75 10 0", *matrices)
