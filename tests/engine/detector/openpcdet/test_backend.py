import json
import sys

import numpy as np
import pytest
import torch
import yaml

from engine import api
from engine.detector.openpcdet.backends import open_detector
from tests.engine.detector.openpcdet import fake_pcdet
from tests.support import toy

MODULES = ("pcdet", "pcdet.datasets", "pcdet.models", "easydict")


@pytest.fixture
def pcdet(tmp_path, monkeypatch):
    """The fake pcdet on the import path, with `.cuda()` as a no-op."""
    (site := tmp_path / "site").joinpath("pcdet").mkdir(parents=True)
    for file in ("pcdet/__init__.py", "pcdet/datasets.py", "pcdet/models.py", "easydict.py"):
        (site / file).write_text(f"from {fake_pcdet.__name__} import *\n")
    monkeypatch.syspath_prepend(site)
    for cls in (torch.Tensor, torch.nn.Module):
        monkeypatch.setattr(cls, "cuda", lambda self: self)
    yield
    for name in MODULES:
        sys.modules.pop(name, None)


def write_model(directory, name="CenterPoint", used=("x", "y", "z"), **weights):
    """Write a checkpoint, and a config under OpenPCDet's tools/ with a base relative to that directory."""
    (configs := directory / "tools/cfgs").mkdir(parents=True, exist_ok=True)
    encoding = {"src_feature_list": ["x", "y", "z", "intensity"], "used_feature_list": list(used)}
    base = {"POINT_CLOUD_RANGE": toy.POINT_RANGE, "POINT_FEATURE_ENCODING": encoding}
    (configs / "base.yaml").write_text(yaml.safe_dump(base))
    data = {"_BASE_CONFIG_": "cfgs/base.yaml"}
    settings = {"CLASS_NAMES": ["Car", "Person"], "DATA_CONFIG": data, "MODEL": {"NAME": name}}
    (configs / "model.yaml").write_text(yaml.safe_dump(settings))
    state = fake_pcdet.Network(2).state_dict() | {"size": torch.zeros(3)} | weights
    torch.save({"model_state": state}, directory / "model.pth")
    return configs / "model.yaml", directory / "model.pth"


def test_detect_uses_checkpoint_weights_and_keeps_stdout_for_json(pcdet, tmp_path, cli):
    config, checkpoint = write_model(tmp_path)
    dense_points = [[-30, y, 0] for y in (-30, -30, -30, -10, 10, 30)]
    frames = toy.write_clouds(tmp_path / "frames", [np.float32([*dense_points, [30, 30, 0], [99, 0, 0]])])
    options = ("--config", config, "--checkpoint", checkpoint, "--out", out := tmp_path / "out.json")
    result = cli("detect", frames, *options, "--backend", "pcdet", "--columns", 3, "--json")
    assert (result["dropped_by_pillar_cap"], result["dropped_by_point_cap"]) == (1, 2)
    detections = json.loads(out.read_text())["0001"]
    assert [detection["class"] for detection in detections] == ["Car", "Person"] * 3
    assert all(detection["box"][3:] == [1, 1, 1, 0] for detection in detections)


def test_detection_is_deterministic_and_restores_global_random_state(pcdet, tmp_path):
    detector = open_detector(*write_model(tmp_path), "pcdet")
    first = detector.detect(toy.make_cloud(0))
    np.random.random(), torch.rand(1)  # noqa: NPY002
    before = np.random.get_state()[2], torch.get_rng_state().tolist()  # noqa: NPY002
    np.testing.assert_equal(detector.detect(toy.make_cloud(0)), first)
    assert (np.random.get_state()[2], torch.get_rng_state().tolist()) == before  # noqa: NPY002
    assert not len(detector.detect(toy.make_cloud(0) + 500).box)
    assert "int" not in vars(np)


def test_recipe_fuses_views_and_cached_rebuild_needs_no_pcdet(pcdet, workspace_fixture, cli, monkeypatch):
    config, checkpoint = write_model(workspace_fixture.directory)
    options = ("--config", config, "--name", "centre", "--backend", "pcdet")
    cli("-C", workspace_fixture.ws.root, "import", "detector", checkpoint, *options)
    recipe = """
        [classes.Car]
        source = "centre"
        stages = [{ op = "fuse", views = ["id", "fx"] }]
        [other_classes]
        source = "centre"
        [frames]
        source = "twin"
    """
    build_result = workspace_fixture.build_recipe(recipe)
    assert build_result.parts["Person"].size == 3 * len(toy.TEST_IDS)
    assert build_result.parts["Car"].size > 0
    monkeypatch.setitem(sys.modules, "pcdet.models", None)
    assert workspace_fixture.build_recipe(recipe).sha256 == build_result.sha256
    with pytest.raises(api.InputError, match=r"cannot import OpenPCDet.*Install it.*result\.pkl"):
        workspace_fixture.build_recipe(recipe.replace("fx", "fy"))


def test_native_backend_error_suggests_pcdet_when_installed(pcdet, tmp_path):
    with pytest.raises(api.InputError, match=r"MODEL\.NAME is CenterPoint.*--backend pcdet"):
        open_detector(*write_model(tmp_path), "native")
    with pytest.raises(api.InputError, match="Did you mean 'pcdet'"):
        open_detector(*write_model(tmp_path), "openpcdet")


def test_missing_cuda_error_suggests_gpu_machine(pcdet, tmp_path, monkeypatch):
    def raise_cuda_error(_):
        raise AssertionError("Torch not compiled with CUDA enabled")

    monkeypatch.setattr(torch.Tensor, "cuda", raise_cuda_error)
    with pytest.raises(api.InputError, match=r"only on CUDA.*not compiled.*GPU machine"):
        open_detector(*write_model(tmp_path), "pcdet")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"size": torch.zeros(4)}, r"model\.pth does not fit.*size is float \[4\]"),
        ({"extra": torch.zeros(4)}, "unexpected keys extra"),
        ({"kernel": torch.zeros(3, 3, 3, 2, 5)}, "kernel is float"),
        ({"size": torch.full([3], 500.0)}, r"model\.pth gives boxes that are not finite"),
        ({"name": "Centrepoint"}, r"model\.yaml: OpenPCDet cannot build.*KeyError: 'Centrepoint'"),
        ({"used": ["x", "y", "z", "intensity"]}, "3 columns, so it lacks intensity"),
    ],
)
def test_mismatched_config_checkpoint_or_cloud_is_rejected(pcdet, tmp_path, change, message):
    with pytest.raises(api.InputError, match=message):
        open_detector(*write_model(tmp_path, **change), "pcdet").detect(toy.make_cloud(0))


def test_spconv_1_kernel_layout_is_converted(pcdet, tmp_path):
    kernel = torch.rand(4, 3, 3, 3, 2)  # out, z, y, x, in
    detector = open_detector(*write_model(tmp_path, kernel=torch.einsum("ozyxi->zyxio", kernel)), "pcdet")
    assert torch.equal(detector._network.kernel, kernel)
