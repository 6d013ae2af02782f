import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

from engine import api
from engine.datasets.catalogue import show_dataset
from engine.datasets.imports import frames
from tests.engine.datasets.samples import (
    CAR,
    PEDESTRIAN,
    encode_lumpi_ply,
    format_lumpi_row,
    load_all_clouds,
    load_all_labels,
    make_numbered_frames,
    write_lumpi,
    write_twin,
)
from tests.support import toy


@pytest.fixture
def twin(workspace_fixture):
    return write_twin(
        workspace_fixture.directory / "Seq-1", {"000000": [CAR, PEDESTRIAN], "000001": [], "000002": [CAR]}
    )


@pytest.fixture
def scenario_workspace(tmp_path):
    """A workspace whose frame ids have V2X-Real's `scenario_number` format."""
    kit = toy.write_kit(tmp_path / "kit", clouds=False)
    toy.write_json(kit / "detection_test_frame_ids.json", ["10_000043"])
    (kit / "forbidden_frames.txt").write_text("10_000043\n")
    return api.init(tmp_path / "ws", kit, "Team")


def test_twin_import_reads_labels_and_empty_file_is_an_empty_frame(workspace_fixture, twin):
    assert api.import_synthetic(workspace_fixture.ws, twin, "t").counts == {
        "frames": 3,
        "points": 6000,
        "labels": 3,
    }
    actual_labels = load_all_labels(workspace_fixture.ws, "t")
    assert actual_labels["000001"] == []
    assert actual_labels["000002"] == [(10.5, -2, -1, 4.4, 1.9, 1.6, 0.25, "Car", 7)]
    summary = show_dataset(workspace_fixture.ws, "t")
    assert (summary.layout, summary.labelled_frames, summary.classes) == (
        "twin",
        3,
        {"Car": 2, "Pedestrian": 1},
    )
    assert not api.import_synthetic(workspace_fixture.ws, twin, "t").new
    assert api.check(workspace_fixture.ws).ok


@pytest.mark.parametrize(
    ("corrupt_twin", "message"),
    [
        (lambda twin: (twin / "lbl/000001.txt").unlink(), r"lbl lacks 000001\.txt.*--no-labels"),
        (lambda twin: (twin / "pcd/000001.npy").unlink(), r"000001\.txt, for which .* has no cloud"),
        (lambda twin: (twin / "lbl/000002.txt").write_text("1 2"), r"000002\.txt, line 1"),
    ],
)
def test_invalid_labels_fail_the_import_unless_no_labels_is_given(
    workspace_fixture, cli, twin, corrupt_twin, message
):
    corrupt_twin(twin)
    with pytest.raises(api.InputError, match=message):
        api.import_synthetic(workspace_fixture.ws, twin, "t")
    cli("-C", workspace_fixture.ws.root, "import", "synthetic", twin, "--name", "t", "--no-labels")
    assert set(load_all_labels(workspace_fixture.ws, "t").values()) == {None}


def test_unread_labels_are_reported(workspace_fixture, twin):
    assert "lbl were not read" in api.import_synthetic(workspace_fixture.ws, twin / "pcd", "a").notes[0]
    (twin / "lbl").rename(twin / "labels")
    for directory in (twin, twin / "pcd"):
        with pytest.raises(api.InputError, match=r"labels/000000\.txt appears to hold labels"):
            api.import_synthetic(workspace_fixture.ws, directory, "b")


@pytest.mark.parametrize("in_place", [False, True])
def test_reimport_with_labels_keeps_unlabelled_source_and_adds_note(workspace_fixture, twin, in_place):
    api.import_synthetic(workspace_fixture.ws, twin / "pcd", "t", in_place=in_place)
    result = api.import_synthetic(workspace_fixture.ws, twin, "t", in_place=in_place)
    assert not result.new
    assert "supersede source t" in result.notes[0]
    np.save(twin / "pcd/000000.npy", toy.make_cloud(5))
    with pytest.raises(api.Refusal, match="already called 't'"):
        api.import_synthetic(workspace_fixture.ws, twin, "t", in_place=in_place)


def test_directory_inside_workspace_is_in_place_only_if_large_and_survives_move(
    workspace_fixture, monkeypatch
):
    directory = write_twin(workspace_fixture.ws.root / "data", make_numbered_frames(2))
    api.import_synthetic(workspace_fixture.ws, directory, "small")
    monkeypatch.setattr(frames, "COPY_LIMIT_BYTES", 10)
    api.import_synthetic(workspace_fixture.ws, directory, "large")
    moved = api.Workspace(workspace_fixture.ws.root.rename(workspace_fixture.directory / "moved"))
    assert [show_dataset(moved, name).in_place for name in ("small", "large")] == [False, True]
    assert np.array_equal(load_all_clouds(moved, "large")["000001"], toy.make_cloud([20, 0, 1]))


def test_lumpi_frames_outside_the_labelled_time_are_unlabelled_not_empty(workspace_fixture):
    directory = write_lumpi(
        workspace_fixture.directory / "M4", range(5), [format_lumpi_row(0.1), format_lumpi_row(0.3)]
    )
    assert "000000, 000004" in api.import_real(workspace_fixture.ws, directory, "m").notes[0]
    assert [rows and len(rows) for rows in load_all_labels(workspace_fixture.ws, "m").values()] == [
        None,
        1,
        [],
        1,
        None,
    ]


def test_labels_of_refused_frames_are_never_stored(workspace_fixture):
    numbers = [10, 11, 1000, 1510]  # allowed, a renamed test frame, a test frame, and within the margin
    rows = [format_lumpi_row(number / 10, actor=number) for number in [*numbers, 1100]]
    directory = write_lumpi(workspace_fixture.directory / "M4", numbers, rows)
    (directory / "lidar/000011.ply").write_bytes(encode_lumpi_ply(toy.make_kit_cloud("001200")))
    objects_before = set(workspace_fixture.ws.store.root.glob("*.parquet"))
    with pytest.raises(api.GuardError, match="--skip-forbidden"):
        api.import_real(workspace_fixture.ws, directory, "m")
    assert api.import_real(workspace_fixture.ws, directory, "m", skip_forbidden=True).counts["left_out"] == 3
    (stored,) = set(workspace_fixture.ws.store.root.glob("*.parquet")) - objects_before
    assert pq.read_table(stored)["actor"].to_pylist() == [10]


def test_label_file_of_forbidden_frame_is_not_read(workspace_fixture):
    directory = write_twin(workspace_fixture.directory / "r", {"000010": [CAR], "001000": ["unreadable"]})
    assert api.import_real(workspace_fixture.ws, directory, "r", skip_forbidden=True).counts["labels"] == 1


@pytest.mark.parametrize("relative_path", ["LUMPI", "LUMPI/M4", "LUMPI/M4/lidar"])
def test_lumpi_layout_is_rejected_as_synthetic(workspace_fixture, relative_path):
    directory = write_lumpi(workspace_fixture.directory / "LUMPI/M4", [], [format_lumpi_row(0)])
    toy.write_clouds(directory / "lidar", [toy.make_cloud(4)])
    with pytest.raises(api.GuardError, match="laid out as a LUMPI recording, so it is real"):
        api.import_synthetic(
            workspace_fixture.ws, workspace_fixture.directory / relative_path, "s", labels=False
        )


def test_lumpi_point_fields_are_rejected_as_synthetic(workspace_fixture):
    (path := workspace_fixture.make_path(".ply")).write_bytes(encode_lumpi_ply(toy.make_cloud(4)))
    with pytest.raises(api.GuardError, match="per-point fields of a LUMPI recording"):
        api.import_synthetic(workspace_fixture.ws, path, "s")
    path.write_bytes(path.read_bytes().replace(b"azimuth", b"unknown"))
    assert api.import_synthetic(workspace_fixture.ws, path, "s").new


@pytest.mark.parametrize("subdirectory", ["", "training"])
def test_kitti_layout_is_imported_and_requires_calibration(workspace_fixture, reference_data, subdirectory):
    directory = workspace_fixture.directory / "kitti"
    (directory / subdirectory).mkdir(parents=True)
    for name in ("velodyne", "label_2", "calib"):
        (directory / subdirectory / name).symlink_to(reference_data / "data/kitti" / name)
    api.import_real(workspace_fixture.ws, directory, "kitti", in_place=True)
    assert show_dataset(workspace_fixture.ws, "kitti").layout == "kitti"
    assert [row[7] for row in load_all_labels(workspace_fixture.ws, "kitti")["000001"]] == [
        "Truck",
        "Car",
        "Cyclist",
    ]
    (directory / subdirectory / "calib").unlink()
    with pytest.raises(api.InputError, match=r"calib lacks 000000\.txt"):
        api.import_real(workspace_fixture.ws, directory, "other")


def test_synthetic_frame_ids_are_prefixed_with_their_sequence_directory(workspace_fixture):
    for seed, rows in ((1, [CAR]), (2, [PEDESTRIAN])):
        write_twin(workspace_fixture.directory / f"all/Seq-{seed}", make_numbered_frames(2, rows), seed)
    (workspace_fixture.directory / "all/maps").mkdir()
    assert (
        "no clouds in maps"
        in api.import_synthetic(workspace_fixture.ws, workspace_fixture.directory / "all", "all").notes[1]
    )
    assert {frame: rows[0][7] for frame, rows in load_all_labels(workspace_fixture.ws, "all").items()} == {
        "Seq-1_000000": "Car",
        "Seq-1_000001": "Car",
        "Seq-2_000000": "Pedestrian",
        "Seq-2_000001": "Pedestrian",
    }
    shutil.rmtree(workspace_fixture.directory / "all/Seq-2/lbl")
    with pytest.raises(api.InputError, match=r"Seq-1 \(twin\), Seq-2 \(plain\)"):
        api.import_synthetic(workspace_fixture.ws, workspace_fixture.directory / "all", "mixed")


def test_gate_reads_scenario_from_real_directory_name(scenario_workspace, tmp_path):
    for seed, directory in enumerate(["10", "11"]):
        toy.write_clouds(tmp_path / "all" / directory, {"000043": toy.make_cloud(seed)})
    toy.write_clouds(tmp_path / "all/12", {"10_000044": toy.make_cloud(2)})
    assert (
        api.import_real(scenario_workspace, tmp_path / "all", "r", skip_forbidden=True).counts["left_out"]
        == 2
    )
    assert list(load_all_labels(scenario_workspace, "r")) == ["11_000043"]
    (tmp_path / "all/10").rename(tmp_path / "all/tenth")
    with pytest.raises(api.GuardError, match=r"tenth/000043\.bin cannot be shown to be allowed"):
        api.import_real(scenario_workspace, tmp_path / "all", "other", skip_forbidden=True)


def test_real_recordings_with_duplicate_frame_id_are_rejected(workspace_fixture):
    for name in ("M4", "M5"):
        write_lumpi(workspace_fixture.directory / "all" / name, [3], [format_lumpi_row(0.3)])
    with pytest.raises(api.InputError, match=r"has the frame 000003\. Import each sequence"):
        api.import_real(workspace_fixture.ws, workspace_fixture.directory / "all", "r")
