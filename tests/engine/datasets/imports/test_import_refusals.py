"""Inputs that an import must reject instead of storing a wrong or partial source."""

import logging
import os
import tracemalloc

import numpy as np
import pytest

from engine import api
from engine.datasets.imports import frames
from engine.io.clouds import read_cloud
from guards import limits
from ledger import store
from tests.engine.datasets.samples import format_lumpi_row, write_lumpi
from tests.support import toy

IMPORTERS = pytest.mark.parametrize("import_frames", [api.import_real, api.import_synthetic])


def write_dataset(directory, cloud_directory, *other_files):
    toy.write_clouds(
        directory / cloud_directory, {"000009": toy.make_cloud(31), "000010": toy.make_cloud(32)}
    )
    for name in other_files:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("[]")
    return directory


def list_objects(workspace):
    return sorted(workspace.store.root.rglob("*"))


@IMPORTERS
@pytest.mark.parametrize(
    ("cloud_directory", "label_file"),
    [
        ("velodyne", "label/virtuallidar/000009.json"),
        (".", "000009.yaml"),
        ("-1", "-1/000010.yaml"),
        ("points", "objects/000009.txt"),
        ("pcd", "annotations.json"),
        ("M4/lidar", "Label/M4/Label.csv"),
        (".", "ann/000009.bin.json"),
        (".", "000009_shapes.json"),
        (".", "objects.csv"),
        (".", "shapes/9.json"),
    ],
)
def test_labels_in_an_unsupported_layout_are_rejected(
    workspace_fixture, import_frames, cloud_directory, label_file
):
    directory = write_dataset(workspace_fixture.directory / "data", cloud_directory, label_file)
    with pytest.raises(api.InputError, match=f"{label_file} appears to hold labels.*--no-labels"):
        import_frames(workspace_fixture.ws, directory, "data")
    assert import_frames(workspace_fixture.ws, directory, "data", labels=False).counts["frames"] == 2


def test_files_that_are_not_labels_are_ignored(workspace_fixture):
    other_files = ["calib/000009.txt", "image_2/000009.png", "README.md", "length.txt", ".labels/000009.txt"]
    directory = write_dataset(workspace_fixture.directory / "labelled", "velodyne", *other_files)
    assert api.import_real(workspace_fixture.ws, directory, "data").counts["frames"] == 2


def test_labels_beside_the_given_cloud_directory_are_reported(workspace_fixture):
    directory = write_dataset(workspace_fixture.directory / "data", "velodyne", "label/all.json")
    assert (
        "label was not read" in api.import_real(workspace_fixture.ws, directory / "velodyne", "data").notes[0]
    )


@IMPORTERS
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300])
def test_a_non_finite_feature_is_rejected_with_its_file_column_and_row(
    workspace_fixture, caplog, import_frames, value
):
    table = np.column_stack([toy.make_cloud(33), np.ones(2000)])
    table[2], table[7, 3] = np.nan, value  # row 2 has no position, so it is dropped and is no error
    np.save(path := workspace_fixture.directory / "000001.npy", table)
    with pytest.raises(api.InputError, match=r"000001\.npy: column 3, row 7 "):
        import_frames(workspace_fixture.ws, path, "data")
    with caplog.at_level(logging.INFO, "engine"):  # a source that is already stored still loads
        assert len(read_cloud(path)) == 1999
    assert "000001.npy: column 3, row 7 " in caplog.text


def test_an_oversized_test_cloud_is_rejected(workspace_fixture):
    directory = toy.write_clouds(
        workspace_fixture.directory / "test", {workspace_fixture.ws.track.test_ids[0]: toy.make_cloud(34)}
    )
    os.truncate(next(directory.iterdir()), limits.MAX_FILE_BYTES + 1)
    with pytest.raises(api.InputError, match="past the limit of 1,000,000,000"):
        api.import_test_clouds(workspace_fixture.ws, directory)


@IMPORTERS
def test_an_oversized_frame_is_rejected_before_any_is_stored(workspace_fixture, import_frames):
    directory = write_dataset(workspace_fixture.directory / "data", ".")
    os.truncate(directory / "000010.bin", limits.MAX_FILE_BYTES + 1)
    objects_before = list_objects(workspace_fixture.ws)
    with pytest.raises(api.InputError, match=r"000010\.bin holds 1,000,000,001 bytes"):
        import_frames(workspace_fixture.ws, directory, "data", in_place=False)
    assert list_objects(workspace_fixture.ws) == objects_before


def test_an_oversized_label_csv_is_rejected(workspace_fixture):
    directory = write_lumpi(workspace_fixture.directory / "M4", [1], [format_lumpi_row(0.1)])
    os.truncate(directory / "Label.csv", limits.MAX_ARCHIVE_BYTES + 1)
    with pytest.raises(api.InputError, match=r"Label\.csv holds 4,000,000,001 bytes"):
        api.import_real(workspace_fixture.ws, directory, "data")


def test_a_stored_file_that_grew_past_the_limit_is_not_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "MAX_FILE_BYTES", 2)
    (path := tmp_path / "000001.bin").write_bytes(b"data")
    name = store.compute_object_name(b"data", ".bin")
    assert store.read_verified(path, name) == b"data"
    os.truncate(path, 20_000_000)
    tracemalloc.start()
    try:
        assert store.read_verified(path, name) is None
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["data/provenance.json", "ws/track.json"])
def test_an_oversized_json_file_is_rejected(workspace_fixture, name):
    directory = write_dataset(workspace_fixture.directory / "data", "pcd", "provenance.json")
    os.truncate(workspace_fixture.directory / name, limits.MAX_FILE_BYTES + 1)
    with pytest.raises(api.InputError, match=f"{name} holds 1,000,000,001 bytes"):
        api.import_synthetic(api.Workspace(workspace_fixture.ws.root), directory, "data")


def test_the_frame_count_is_checked_before_any_frame_is_stored(workspace_fixture, monkeypatch):
    directory = write_dataset(workspace_fixture.directory / "data", ".")
    toy.write_clouds(
        directory, {workspace_fixture.ws.track.test_ids[0]: toy.make_cloud(35)}
    )  # skipped, so not counted
    objects_before = list_objects(workspace_fixture.ws)
    monkeypatch.setattr(frames, "MAX_REAL_FRAMES", 1)
    with pytest.raises(api.InputError, match="holds 2 allowed frames, past the limit of 1 "):
        api.import_real(workspace_fixture.ws, directory, "data", skip_forbidden=True)
    assert list_objects(workspace_fixture.ws) == objects_before
    monkeypatch.setattr(frames, "MAX_REAL_FRAMES", 2)
    assert api.import_real(workspace_fixture.ws, directory, "data", skip_forbidden=True).counts["frames"] == 2


@IMPORTERS
def test_paired_labels_beside_the_cloud_directory_are_rejected(workspace_fixture, import_frames):
    directory = write_dataset(workspace_fixture.directory / "data", "clouds", "labels/000009.txt")
    with pytest.raises(api.InputError, match=r"labels/000009\.txt appears to hold labels"):
        import_frames(workspace_fixture.ws, directory / "clouds", "data")


@IMPORTERS
@pytest.mark.parametrize("labels", [True, False])
def test_import_that_finds_no_labels_adds_a_note(workspace_fixture, import_frames, labels):
    directory = write_dataset(workspace_fixture.directory / "data", ".", "000009_pose.txt")
    notes = import_frames(workspace_fixture.ws, directory, "data", labels=labels).notes
    assert any("No labels were found" in note for note in notes) == labels
