import ctypes
import json
import sys
from collections import Counter
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from engine import api
from engine.visualization.plot import MAP_BOTTOM, MAP_LEFT, MAP_PIXELS
from engine.visualization.scene import BoxLayer, FrameScene, SquareRegion
from engine.visualization.view import view
from engine.visualization.window import build_geometries
from guards.errors import GuardError, InputError
from guards.gate import ForbiddenFrameError
from tests.engine.simulation.site import traffic
from tests.support import toy

TEST_ID = toy.TEST_IDS[1]


@pytest.fixture(autouse=True)
def _temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cloud_file(tmp_path):
    points = np.array([(-20, 10, -2), (-20, 10, 1), (30, -5, -2), (35, 35, -2), (70, 0, 0)], "<f4")
    np.save(path := tmp_path / "000007.npy", points)
    return path


def make_prediction(x, y, name, score=1.0, yaw=0.0):
    return {"box": [x, y, 0, 12, 6, 2, yaw], "score": score, "class": name}


class PlotPixels:
    """A plot's pixels, addressed by x and y in metres."""

    def __init__(self, result, centre=(0, 0), radius=40):
        image = np.asarray(Image.open(result.out), int)
        self.pixels = image[-MAP_BOTTOM - MAP_PIXELS : -MAP_BOTTOM, MAP_LEFT : MAP_LEFT + MAP_PIXELS]
        self._corner, self._scale = (centre[0] - radius, centre[1] + radius), MAP_PIXELS / (2 * radius)

    def get_colour(self, x, y):
        """Return the per-channel maximum within two pixels of the position."""
        column, row = int((x - self._corner[0]) * self._scale), int((self._corner[1] - y) * self._scale)
        return self.pixels[row - 2 : row + 3, column - 2 : column + 3].max(axis=(0, 1))

    def is_dark(self, *positions):
        return all(self.get_colour(*position).max() < 30 for position in positions)

    def count_bright_pixels(self):
        return int((self.pixels[4:-4, 4:-4].max(axis=2) > 30).sum())


def test_pixels_match_point_positions_and_highest_point_colour(cloud_file):
    result = view(cloud_file)
    plot = PlotPixels(result)
    assert (result.out, result.points, plot.count_bright_pixels()) == ("000007.png", 4, 3)
    high, low = plot.get_colour(-20, 10), plot.get_colour(30, -5)
    assert (high[0] > high[2], low[2] > low[0] > 30) == (True, True)

    zoomed = view(cloud_file, centre=(28, -3), radius=5)
    assert zoomed.points == 1
    assert not PlotPixels(zoomed, (28, -3), 5).is_dark((30, -5))
    assert "No point is inside the displayed region" in view(cloud_file, centre=(500, 0)).notes[0]


def test_default_region_covers_cloud_far_from_origin(tmp_path):
    np.save(path := tmp_path / "far.npy", toy.make_cloud(0) + np.float32((5000, -9000, 0)))
    assert view(path).points > 1800


def test_truth_is_filled_and_predictions_outlined_with_class_colour_and_heading(cloud_file, tmp_path):
    (truth := tmp_path / "labels.txt").write_text(f"0 -20 0 12 6 2 {np.pi / 2} Car\n")
    boxes = toy.write_json(
        tmp_path / "boxes.json", {"7": [make_prediction(0, 20, "Person", yaw=np.pi)], "8": []}
    )
    result = view(cloud_file, truth=truth, predictions=boxes)
    assert (result.truth, result.predictions) == ({"Car": 1}, {"Person": 1})
    plot = PlotPixels(result)
    interior, heading_marker = plot.get_colour(2, -24), plot.get_colour(0, -15.5)
    assert (interior.argmax(), heading_marker[1] > 1.5 * interior[1] > 90) == (1, True)
    # Beside the ground-truth box, and behind the prediction's centre.
    assert plot.is_dark((4, -20), (3, 21.5), (3, 20))
    for position in [(0, 23), (6, 21), (-3, 20)]:
        assert plot.get_colour(*position)[0] > 2 * plot.get_colour(*position)[1] > 60


def test_min_score_and_class_options_filter_boxes(cloud_file, tmp_path, cli):
    predictions = [
        make_prediction(0, 0, "Car", 0.3),
        make_prediction(0, 9, "Car", 0.29),
        make_prediction(9, 0, "pedestrian"),
        make_prediction(60, 0, "Car"),
    ]
    arguments = (
        "view",
        cloud_file,
        "--predictions",
        toy.write_json(tmp_path / "b.json", {"000007": predictions}),
    )
    assert cli(*arguments, "--min-score", 0.3, "--json")["predictions"] == {"Car": 1, "pedestrian": 1}
    assert "Predictions: 1 pedestrian\n" in cli(*arguments, "--class", "Person", "--class", "bus").stdout
    assert "Did you mean 'Car'" in cli(*arguments, "--class", "Cart", status=1).output


def test_user_text_is_not_parsed_as_mathtext(cloud_file, tmp_path):
    boxes = toy.write_json(tmp_path / "$\\nope{$.json", {"7": [make_prediction(0, 0, "_$\\frac$")]})
    result = view(cloud_file.rename(tmp_path / "$\\bad^$7.npy"), "7", predictions=boxes)
    assert (result.predictions, PlotPixels(result).is_dark((0, 3))) == ({"_$\\frac$": 1}, False)


@pytest.mark.parametrize(("name", "cause"), [("notes.png", "is not a PNG"), ("notes.txt", "ends in .png")])
def test_only_existing_png_is_overwritten(cloud_file, tmp_path, name, cause):
    (path := tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=cause):
        view(cloud_file, out=path)
    assert path.read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"radius": 0}, "radius"),
        ({"centre": (float("nan"), 0)}, "centre"),
        ({"min_score": 0.5}, "no predictions"),
        ({"predictions": "absent.json"}, "neither a file"),
        ({"predictions": {"8": []}}, "has no frame '000007'. It has 8"),
        ({"predictions": {"7": [], "07": []}}, "could be 7, 07"),
        ({"truth": {"7": [{"box": [1, 2]}]}}, "cannot be drawn"),
    ],
)
def test_invalid_option_raises_input_error(cloud_file, tmp_path, options, cause):
    for key, value in options.items():
        if isinstance(value, dict):
            options = {key: toy.write_json(tmp_path / "b.json", value)}
    with pytest.raises(InputError, match=cause):
        view(cloud_file, **options)
    assert not list(tmp_path.glob("*.png"))


def test_dataset_frame_is_shown_with_labels(workspace_fixture):
    traffic.import_frames(
        workspace_fixture,
        [[], [traffic.make_label_row(5, 5, name="vehicle"), traffic.make_label_row(9, 9, name="Tram")]],
    )
    first = view("street", workspace=workspace_fixture.ws)
    assert (first.frame, first.truth, first.out) == ("002000", {}, "street-002000.png")
    assert view("street", "2001.bin", workspace=workspace_fixture.ws).truth == {"Car": 1, "Tram": 1}
    assert (
        len(
            workspace_fixture.run_sql(
                "SELECT DISTINCT frame FROM frame_accesses WHERE purpose = 'inspection'"
            )
        )
        == 2
    )
    assert "simulated" not in first.title
    with pytest.raises(InputError, match="has no frame '5'"):
        view("street", "5", workspace=workspace_fixture.ws)
    with pytest.raises(InputError, match="for the test frames only"):
        view("street", predictions="model", workspace=workspace_fixture.ws)


def test_title_marks_simulated_track(workspace_fixture):
    track = workspace_fixture.ws.root / "track.json"
    toy.write_json(track, json.loads(track.read_text()) | {"simulated": True})
    assert "simulated" in view("real", workspace=api.Workspace(workspace_fixture.ws.root)).title


def test_view_of_test_frame_shows_predictions_without_cloud(workspace_fixture):
    workspace_fixture.import_submission("v1", toy.make_predictions(decimals=1))
    expected = Counter(box["class"] for box in toy.make_predictions(decimals=1)[TEST_ID])
    cloud = workspace_fixture.directory / "kit" / "detection_test_frames" / f"{TEST_ID}.bin"
    for arguments, predictions in [(("model", "1100"), None), (("v1", "1100"), None), ((cloud,), "v1")]:
        result = view(*arguments, predictions=predictions, workspace=workspace_fixture.ws)
        assert (result.points, result.predictions) == (None, expected)
        assert "is a test frame" in result.notes[0]
    assert (
        PlotPixels(
            view("test-clouds", TEST_ID, predictions="model", min_score=2, workspace=workspace_fixture.ws)
        ).count_bright_pixels()
        == 0
    )
    assert (
        view("v1", "2", radius=500, workspace=workspace_fixture.ws).points == 2000
    )  # one of its synthetic frames


def test_gate_refuses_forbidden_clouds_and_truth(workspace_fixture, tmp_path):
    test_cloud = toy.make_kit_cloud(TEST_ID)
    files = toy.write_clouds(
        tmp_path / "c", {"001500": toy.make_cloud(3), "000042": test_cloud, TEST_ID: test_cloud}
    )
    truth = toy.write_json(tmp_path / "truth.json", toy.make_ground_truth())
    (text := tmp_path / "001500.txt").write_text("")
    refused = [
        ((files / "001500.bin",), {}),
        ((files / "001500.bin", "7"), {}),
        ((files / "000042.bin",), {}),
        ((files / f"{TEST_ID}.bin",), {}),
        (("test-clouds",), {}),
        (("real", TEST_ID), {}),
        (("model", TEST_ID), {"truth": truth}),
        (("real",), {"truth": text}),
    ]
    for arguments, options in refused:
        with pytest.raises(ForbiddenFrameError):
            view(*arguments, **options, workspace=workspace_fixture.ws)
    assert len(workspace_fixture.run_sql("SELECT 1 FROM frame_accesses WHERE NOT allowed")) == len(refused)
    with pytest.raises(GuardError, match="is not synthetic"):
        view(files / "000042.bin", synthetic=True, workspace=workspace_fixture.ws)
    assert not list(tmp_path.glob("*.png"))
    assert view(files / "001500.bin", synthetic=True, workspace=workspace_fixture.ws).points


def test_real_frame_plot_resolves_scan_rings(reference_data):
    plot = PlotPixels(
        view(reference_data / "data/lumpi/real/0001.bin", centre=(-9.55, 16.3), radius=6), (-9.55, 16.3), 6
    )
    rows, columns = np.nonzero(plot.pixels[4:-4, 4:-4].max(axis=2) > 30)
    per_ring, _ = np.histogram(np.hypot(rows - 596, columns - 596) / 100, np.arange(2.5, 5.1, 0.25))
    assert per_ring[3] > 10 * max(
        per_ring[1], per_ring[5]
    )  # the Pandar64's lowest beam, and ground without returns


def test_window_reports_missing_display_or_open3d(cloud_file, monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setitem(sys.modules, "open3d", None)
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(InputError, match="needs a display"):
        view(cloud_file, window=True)
    x11 = Mock(**{"XOpenDisplay.return_value": None})
    monkeypatch.setattr(ctypes, "CDLL", lambda name: x11)
    monkeypatch.setenv("DISPLAY", "stale")
    with pytest.raises(InputError, match="needs a display"):
        view(cloud_file, window=True)
    x11.XOpenDisplay.return_value = 1
    with pytest.raises(InputError, match="needs the Open3D extra"):
        view(cloud_file, window=True)


def test_wireframe_corners_match_open3d():
    open3d = pytest.importorskip("open3d", exc_type=ImportError)
    box = np.array([[3.0, -4, 1, 5, 2, 1.5, 0.7]])
    layer = BoxLayer("file", box, np.array(["Car"]), np.ones(1))
    points, wireframe, bottom_face = build_geometries(
        open3d, FrameScene("", SquareRegion((0, 0), 40), toy.make_cloud(0), layer, None)
    )
    rotation = open3d.geometry.get_rotation_matrix_from_xyz((0, 0, 0.7))
    expected = open3d.geometry.OrientedBoundingBox(box[0, :3], rotation, box[0, 3:6]).get_box_points()
    np.testing.assert_allclose(
        *(sorted(np.round(corners, 6).tolist()) for corners in (wireframe.points, expected))
    )
    assert (len(points.points), bottom_face.get_surface_area()) == (2000, pytest.approx(10))
