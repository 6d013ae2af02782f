import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from engine import api
from engine.detector.inference import Detector
from engine.operations.export_detector import export_detector
from tests.engine.datasets.samples import PEDESTRIAN, make_numbered_frames, write_twin
from tests.engine.detector.tiny import make_random_cloud, make_tiny_settings, write_detector

GT_SAMPLING = {
    "NAME": "gt_sampling",
    "SAMPLE_GROUPS": ["Car:5", "Van:5"],
    "PREPARE": {"filter_by_min_points": ["Car:5"]},
    "LIMIT_WHOLE_SCENE": True,
}


@pytest.fixture(scope="module")
def datasets(template_workspace, tmp_path_factory):
    """A directory with two exported datasets that have cars to paste, but no vans."""
    workspace_fixture = template_workspace.copy_to(tmp_path_factory.mktemp("datasets"))
    frames = make_numbered_frames(2, ["1 -2 -1 12 9 3 0.5 Car", PEDESTRIAN])
    api.import_synthetic(workspace_fixture.ws, write_twin(workspace_fixture.directory / "sim", frames), "sim")
    for name in ("objects", "plain"):
        api.export_dataset(
            workspace_fixture.ws,
            workspace_fixture.directory / name,
            train="sim",
            gt_database=name == "objects",
        )
    return workspace_fixture.directory


def import_tiny_detector(workspace_fixture, classes=("Car", "Van"), checkpoint_extras=None, **data):
    settings = make_tiny_settings(classes) | {"OPTIMIZATION": {"LR": 0.001}}
    settings["DATA_CONFIG"] |= {"DATA_AUGMENTOR": {"AUG_CONFIG_LIST": [GT_SAMPLING]}} | data
    config, checkpoint = write_detector(
        workspace_fixture.directory / "model", settings, make_random_cloud(columns=4)
    )
    torch.save(torch.load(checkpoint) | {"version": "0.6"} | (checkpoint_extras or {}), checkpoint)
    api.import_detector(workspace_fixture.ws, checkpoint, config, "runs/1")
    return config, checkpoint


def export_and_read_config(workspace_fixture, **options):
    result = export_detector(workspace_fixture.ws, "runs/1", workspace_fixture.directory / "out", **options)
    return yaml.safe_load(Path(result.config).read_text()), " ".join(result.notes)


def make_feature_encoding(*used):
    lists = {"used_feature_list": ["x", "y", "z", *used], "src_feature_list": ["x", "y", "z", "intensity"]}
    return {"POINT_FEATURE_ENCODING": {"encoding_type": "absolute_coordinates_encoding", **lists}}


def test_export_gives_same_detections_and_needs_no_torch(workspace_fixture):
    config, checkpoint = import_tiny_detector(workspace_fixture)
    script = "import sys; sys.modules['torch'] = None; from engine.cli import main; main()"
    arguments = [
        "-C",
        workspace_fixture.ws.root,
        "export-detector",
        "runs/1",
        "--out",
        out := workspace_fixture.directory / "out",
    ]
    subprocess.run([sys.executable, "-c", script, *arguments], check=True, capture_output=True)
    assert (out / "detector.pth").read_bytes() == checkpoint.read_bytes()
    actual = Detector(out / "detector.yaml", out / "detector.pth").detect(make_random_cloud())
    np.testing.assert_equal(actual, Detector(config, checkpoint).detect(make_random_cloud()))


def test_export_adds_required_keys_and_keeps_existing_values(workspace_fixture, datasets):
    import_tiny_detector(workspace_fixture, **make_feature_encoding())
    settings, notes = export_and_read_config(workspace_fixture, data=datasets / "objects")
    data, head = settings["DATA_CONFIG"], settings["MODEL"]["DENSE_HEAD"]
    dataset_config = yaml.safe_load((datasets / "objects/dataset.yaml").read_text())
    for key in ("DATASET", "DATA_PATH", "DATA_SPLIT", "INFO_PATH", "POINT_FEATURE_ENCODING"):
        assert data[key] == dataset_config[key]
    assert data["MAP_CLASS_TO_KITTI"] == {"Car": "Car", "Van": "Van"}
    gt_sampling = (
        dataset_config["DATA_AUGMENTOR"]["AUG_CONFIG_LIST"][0] | GT_SAMPLING | {"SAMPLE_GROUPS": ["Car:5"]}
    )
    assert data["DATA_AUGMENTOR"] == {"DISABLE_AUG_LIST": [], "AUG_CONFIG_LIST": [gt_sampling]}
    assert (settings["OPTIMIZATION"]["LR"], settings["OPTIMIZATION"]["OPTIMIZER"]) == (0.001, "adam_onecycle")
    assert head["LOSS_CONFIG"]["LOSS_WEIGHTS"]["code_weights"] == [1] * 7
    assert all("matched_threshold" in anchor_set for anchor_set in head["ANCHOR_GENERATOR_CONFIG"])
    assert not notes


@pytest.mark.parametrize(
    ("classes", "directory", "cause"),
    [(["Car"], "plain", "without --gt-database"), (["Car", "Tram"], "objects", "cannot have Tram")],
)
def test_gt_sampling_is_disabled_when_openpcdet_would_fail(
    workspace_fixture, datasets, classes, directory, cause
):
    import_tiny_detector(workspace_fixture, classes)
    settings, notes = export_and_read_config(workspace_fixture, data=datasets / directory)
    assert settings["DATA_CONFIG"]["DATA_AUGMENTOR"]["DISABLE_AUG_LIST"] == ["gt_sampling"]
    assert cause in notes


def test_export_keeps_existing_dataset_settings(workspace_fixture):
    config, _ = import_tiny_detector(workspace_fixture, DATASET="KittiDataset", DATA_PATH="../data/kitti")
    assert (
        export_and_read_config(workspace_fixture)[0]["DATA_CONFIG"]
        == yaml.safe_load(config.read_text())["DATA_CONFIG"]
    )


def test_export_removes_numpy_scalars_for_weights_only_load(workspace_fixture):
    extras = {"optimizer_state": {"lr": np.float64(0.1)}, "it": np.int64(7)}
    import_tiny_detector(workspace_fixture, checkpoint_extras=extras)
    assert "optimiser's state is left out" in export_and_read_config(workspace_fixture)[1]
    contents = torch.load(workspace_fixture.directory / "out/detector.pth", weights_only=True)
    assert contents.pop("model_state")
    assert contents == {"epoch": 1, "it": 7, "version": "0.6"}


def test_legacy_checkpoint_is_exported_in_the_zip_format(workspace_fixture):
    config, checkpoint = write_detector(
        workspace_fixture.directory / "model", make_tiny_settings(("Car",)), make_random_cloud()
    )
    expected = torch.load(checkpoint)
    torch.save(expected, checkpoint, _use_new_zipfile_serialization=False)
    api.import_detector(workspace_fixture.ws, checkpoint, config, "legacy")
    result = export_detector(workspace_fixture.ws, "legacy", workspace_fixture.directory / "out")
    torch.testing.assert_close(torch.load(result.checkpoint, weights_only=True), expected, rtol=0, atol=0)


def test_failed_export_writes_nothing(workspace_fixture, datasets):
    import_tiny_detector(workspace_fixture, **make_feature_encoding("intensity"))
    with pytest.raises(api.InputError, match=r"uses intensity.*Leave out --data"):
        export_and_read_config(workspace_fixture, data=datasets / "plain")
    with pytest.raises(api.InputError, match=r"no custom_infos_val\.pkl.*engine dataset export"):
        export_and_read_config(workspace_fixture, data=workspace_fixture.directory / "twin")
    with pytest.raises(api.InputError, match="No detector source is called 'model'"):
        export_detector(workspace_fixture.ws, "model", workspace_fixture.directory / "out")
    assert not (workspace_fixture.directory / "out").exists()
    (workspace_fixture.directory / "out").mkdir()
    (user_file := workspace_fixture.directory / "out/detector.yaml").write_text("user data")
    with pytest.raises(api.InputError, match="not an empty directory"):
        export_and_read_config(workspace_fixture)
    assert user_file.read_text() == "user data"


def test_malformed_training_settings_are_rejected(workspace_fixture):
    import_tiny_detector(workspace_fixture, DATA_AUGMENTOR={"AUG_CONFIG_LIST": [{"name": "gt_sampling"}]})
    with pytest.raises(api.InputError, match=r"malformed training settings \(KeyError: 'NAME'\)"):
        export_and_read_config(workspace_fixture)
