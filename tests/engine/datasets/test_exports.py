import json
import pickle

import numpy as np
import pytest
import yaml

from engine import api
from engine.datasets.catalogue import show_dataset
from engine.datasets.openpcdet_export import export_dataset
from engine.datasets.scoring_export import export_frames
from tests.engine.datasets.samples import CAR, FAR_VAN, PEDESTRIAN, format_lumpi_row, write_lumpi, write_twin
from tests.oracles.stages import is_inside_box
from tests.support import toy

BIG_CAR = "1 -2 -1 12 9 3 0.5 Car"


@pytest.fixture(scope="module")
def template_with_datasets(template_workspace, tmp_path_factory):
    template = template_workspace.copy_to(tmp_path_factory.mktemp("exports"))
    frames = {"000000": [PEDESTRIAN, BIG_CAR, FAR_VAN], "000001": [], "000002": [CAR]}
    api.import_synthetic(template.ws, write_twin(template.directory / "sim", frames), "sim")
    rows = [format_lumpi_row(0.1), format_lumpi_row(0.1, x=70), format_lumpi_row(0.2, class_id=0)]
    api.import_real(template.ws, write_lumpi(template.directory / "M4", [0, 1, 2], rows), "lumpi")
    return template


@pytest.fixture
def workspace_fixture(template_with_datasets, tmp_path):
    return template_with_datasets.copy_to(tmp_path)


@pytest.fixture(scope="module")
def exported(template_with_datasets, tmp_path_factory):
    out = tmp_path_factory.mktemp("custom")
    return out, export_dataset(template_with_datasets.ws, out, train="sim", val="lumpi", gt_database=True)


def test_export_has_openpcdet_layout_unique_ids_and_track_classes(exported):
    out, result = exported
    assert (out / "ImageSets/train.txt").read_text() == "train_000000\ntrain_000001\ntrain_000002\n"
    assert (out / "ImageSets/val.txt").read_text() == "000001\n000002\n"
    assert (out / "labels/train_000000.txt").read_text().startswith("-3.0 4.0 -1.2 0.8 0.7 1.8 -1.5 Person\n")
    assert (out / "labels/000001.txt").read_text() == "5.5 2.0 -1.0 4.5 1.8 1.5 0.3 Car\n"
    assert np.array_equal(np.load(out / "points/train_000001.npy"), toy.make_cloud([20, 0, 1]))
    assert np.array_equal(np.load(out / "points/000001.npy"), toy.make_cloud([21, 1]))
    assert result.classes == {"train": {"Car": 2, "Person": 1, "Van": 1}, "val": {"Car": 1, "Person": 1}}
    assert "Left out the frames of 'lumpi' that have no labels: 000000." in result.notes
    assert json.loads((out / "provenance.json").read_text())["val"]["kind"] == "real"


def test_infos_include_empty_frame_and_load_in_numpy_1(exported):
    data = (exported[0] / "custom_infos_train.pkl").read_bytes()
    assert b"_core" not in data
    infos = pickle.loads(data)
    assert infos[2]["point_cloud"] == {"num_features": 3, "lidar_idx": "train_000002"}
    assert [info["annos"]["name"].tolist() for info in infos] == [["Person", "Car", "Van"], [], ["Car"]]
    assert [info["annos"]["gt_boxes_lidar"].shape for info in infos] == [(3, 7), (0, 7), (1, 7)]
    assert infos[0]["annos"]["gt_boxes_lidar"].flags.writeable


def test_object_database_holds_only_training_objects(exported):
    out = exported[0]
    database = pickle.loads((out / "custom_dbinfos_train.pkl").read_bytes())
    assert list(database) == toy.CLASSES
    record, points = database["Car"][0], toy.make_cloud([20, 0, 0])
    expected_points = points[is_inside_box(points, np.array([1, -2, -1, 12, 9, 3, 0.5]), 0)]
    assert (record["gt_idx"], record["num_points_in_gt"]) == (1, len(expected_points))
    assert np.array_equal(
        np.fromfile(out / record["path"], "<f4").reshape(-1, 3), expected_points - np.float32([1, -2, -1])
    )
    assert all(path.name.startswith("train_") for path in (out / "gt_database").iterdir())
    config = yaml.safe_load((out / "dataset.yaml").read_text())
    assert (config["DATA_PATH"], config["POINT_CLOUD_RANGE"]) == (str(out), toy.POINT_RANGE)
    assert config["DATA_AUGMENTOR"]["AUG_CONFIG_LIST"][0]["SAMPLE_GROUPS"] == ["Car:10"]


def test_export_is_importable_as_synthetic_unless_it_holds_real_frames(workspace_fixture, cli, exported):
    with pytest.raises(api.GuardError, match="holds an export of 'lumpi'"):
        api.import_synthetic(workspace_fixture.ws, exported[0], "back")
    (exported[0] / "provenance.json").unlink()
    with pytest.raises(api.GuardError, match="is not synthetic"):
        api.import_synthetic(workspace_fixture.ws, exported[0], "back")
    result = cli(
        "-C",
        workspace_fixture.ws.root,
        "dataset",
        "export",
        workspace_fixture.directory / "out",
        "--train",
        "sim",
    )
    assert "validation list is empty" in result.stderr
    api.import_synthetic(workspace_fixture.ws, workspace_fixture.directory / "out", "back")
    summary = show_dataset(workspace_fixture.ws, "back")
    assert (summary.layout, summary.first, summary.sets) == ("openpcdet", "000000", {"train": 3, "val": 0})
    assert summary.classes == {"Car": 2, "Person": 1, "Van": 1}


@pytest.mark.parametrize(
    ("parts", "message"),
    [({"train": "lumpi"}, "'lumpi' is real"), ({"train": "sim", "val": "real"}, "'real' has no labels")],
)
def test_export_rejects_real_training_data_and_unlabelled_data(
    template_with_datasets, tmp_path, parts, message
):
    with pytest.raises(api.Refusal, match=message):
        export_dataset(template_with_datasets.ws, tmp_path / "out", **parts)
    assert not (tmp_path / "out").exists()


def test_unknown_class_is_rejected_unless_renamed_or_dropped(workspace_fixture):
    rows = [CAR.replace("Car", name) for name in ("Tram", "Misc", "vehicle")]
    api.import_synthetic(
        workspace_fixture.ws, write_twin(workspace_fixture.directory / "odd", {"0": rows}, 3), "odd"
    )
    with pytest.raises(api.InputError, match=r"no class for Misc, Tram.*--rename.*--drop"):
        export_dataset(workspace_fixture.ws, workspace_fixture.directory / "out", train="odd")
    result = export_dataset(
        workspace_fixture.ws,
        workspace_fixture.directory / "out",
        train="odd",
        val="odd",
        rename={"tram": "van"},
        drop=["Misc", "Bsu"],
    )
    assert result.classes["train"] == {"Van": 1, "Car": 1}
    assert "No label has the class Bsu." in result.notes
    assert "These validation frames are also training frames: 0." in result.notes


@pytest.mark.parametrize("export", [lambda ws, out: export_dataset(ws, out, train="big"),
                                    lambda ws, out: export_frames(ws, out, "big")])  # fmt: skip
def test_export_rejects_non_empty_directory_and_leaves_no_partial_output(workspace_fixture, export):
    api.import_synthetic(workspace_fixture.ws, workspace_fixture.directory / "sim", "big", in_place=True)
    with pytest.raises(api.InputError, match="not an empty directory"):
        export(workspace_fixture.ws, workspace_fixture.directory / "kit")
    (workspace_fixture.directory / "sim/pcd/000002.npy").unlink()
    (workspace_fixture.directory / "empty").mkdir()
    for name in ("new", "empty"):
        with pytest.raises(api.InputError, match="has moved or changed"):
            export(workspace_fixture.ws, workspace_fixture.directory / name)
    assert not (workspace_fixture.directory / "new").exists()
    assert not list((workspace_fixture.directory / "empty").iterdir())


def test_exported_frames_and_truth_can_be_scored(workspace_fixture, cli):
    out = workspace_fixture.directory / "local"
    cli("-C", workspace_fixture.ws.root, "dataset", "export-frames", out, "--dataset", "lumpi")
    assert (out / "frames/000002.bin").read_bytes() == toy.make_cloud([21, 2]).tobytes()
    box = [5.5, 2, -1, 4.5, 1.8, 1.5, 0.3]
    assert json.loads((out / "truth.json").read_text()) == {
        "000001": [{"box": box, "class": "Car"}],
        "000002": [{"box": box, "class": "Person"}],
    }
    predictions = toy.write_json(
        out / "predictions.json", {"000001": [{"box": box, "class": "Car", "score": 1}], "000002": []}
    )
    scores = api.score(
        workspace_fixture.ws.track,
        predictions=predictions,
        truth=out / "truth.json",
        workspace=workspace_fixture.ws,
    ).scores
    assert (scores["AP_3d_0.5_R40_Car"], scores["AP_3d_0.5_R40_Person"]) == (1, 0)


def test_frame_within_widened_margin_is_not_exported(workspace_fixture):
    config = workspace_fixture.ws.root / "engine.toml"
    config.write_text(config.read_text().replace("margin = 20", "margin = 998"))
    with pytest.raises(api.GuardError, match="within the margin of 998"):
        export_frames(workspace_fixture.ws, workspace_fixture.directory / "out", "lumpi")


def test_export_removes_stale_staging_directory(workspace_fixture):
    (workspace_fixture.directory / "out/.export-x1.partial/points").mkdir(parents=True)
    api.export_dataset(workspace_fixture.ws, workspace_fixture.directory / "out", train="sim")
    assert not list((workspace_fixture.directory / "out").glob(".*"))
