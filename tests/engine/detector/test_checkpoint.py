import os

import numpy as np
import pytest
import torch

from engine.detector.checkpoint import read_checkpoint
from engine.detector.inference import Detector
from guards.errors import InputError

BOX_BIAS_KEY = "dense_head.rpn_heads.0.conv_box.bias"
LABEL_INDICES_KEY = "dense_head.rpn_heads.0.head_label_indices"


def save_checkpoint(state, path, zipped=False):
    optimiser = {"param_groups": [{"lr": np.float64(0.003), "betas": (np.float64(0.9), 0.99)}]}
    contents = {"epoch": 3, "model_state": state, "optimizer_state": optimiser, "version": "pcdet+0.6.0"}
    with path.open("wb") as file:
        torch.save(contents, file, _use_new_zipfile_serialization=zipped)


def assert_checkpoint_state(path, state):
    torch.testing.assert_close(read_checkpoint(path)[1], state, rtol=0, atol=0)


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("name", ["model.pth", "3fa9c1", "model.safetensors"])
def test_legacy_and_zip_checkpoints_load_under_any_file_name(detector_paths, tmp_path, name, zipped):
    state = read_checkpoint(detector_paths[1])[1]
    save_checkpoint(state, tmp_path / name, zipped)
    assert_checkpoint_state(tmp_path / name, state)


@pytest.mark.parametrize(
    ("original", "replacement"),
    [
        (b"numpy._core.multiarray", b"numpy.core.multiarray"),
        (b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:1"),
    ],
    ids=["NumPy 1", "CUDA"],
)
def test_checkpoints_from_numpy_1_and_cuda_load(detector_paths, original, replacement):
    path, state = detector_paths[1], read_checkpoint(detector_paths[1])[1]
    save_checkpoint(state, path)
    assert original in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(original, replacement))
    assert_checkpoint_state(path, state)


@pytest.mark.parametrize("zipped", [False, True])
def test_pickled_code_is_not_executed(detector_paths, tmp_path, zipped):
    class MkdirOnUnpickle:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    save_checkpoint({"weight": MkdirOnUnpickle()}, detector_paths[1], zipped)
    with pytest.raises(InputError, match=r"tiny.pth refers to \w+.mkdir.*could run code"):
        Detector(*detector_paths)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("fraction", [0, 0.001, 0.1, 0.5, 0.999])
def test_truncated_checkpoint_is_rejected(detector_paths, zipped, fraction):
    path = detector_paths[1]
    save_checkpoint(read_checkpoint(path)[1], path, zipped)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=r"tiny.pth is truncated"):
        Detector(*detector_paths)


def test_missing_or_non_checkpoint_file_is_rejected(detector_paths, tmp_path):
    config, checkpoint = detector_paths
    with pytest.raises(InputError, match=r"Cannot read .*absent.pth: No such file"):
        Detector(config, tmp_path / "absent.pth")
    with pytest.raises(InputError, match=r"tiny.yaml is .* not a PyTorch checkpoint"):
        Detector(config, config)
    for contents in (read_checkpoint(checkpoint)[1], [1]):
        torch.save(contents, checkpoint)
        with pytest.raises(InputError, match="has no 'model_state'"):
            Detector(config, checkpoint)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        (BOX_BIAS_KEY, None, f"it lacks {BOX_BIAS_KEY}"),
        ("roi_head.weight", torch.zeros(1), "unexpected keys roi_head.weight"),
        (BOX_BIAS_KEY, torch.zeros(18), rf"{BOX_BIAS_KEY} is float \[18\] instead of float \[14\]"),
        (BOX_BIAS_KEY, torch.zeros(14, dtype=torch.int8), f"{BOX_BIAS_KEY} is integer"),
        (BOX_BIAS_KEY, [0.0] * 14, f"not plain tensors: {BOX_BIAS_KEY}"),
        (BOX_BIAS_KEY, torch.zeros(14, dtype=torch.complex64), f"not plain tensors: {BOX_BIAS_KEY}"),
        (BOX_BIAS_KEY, torch.full([14], torch.nan), f"{BOX_BIAS_KEY} is not finite"),
        (BOX_BIAS_KEY, torch.full([14], 1e300, dtype=torch.float64), f"{BOX_BIAS_KEY} is not finite"),
        ("vfe.pfn_layers.0.norm.running_var", -torch.ones(8), "running_var is negative"),
        (LABEL_INDICES_KEY, torch.tensor([0]), "outside the labels 1 to 3"),
        (LABEL_INDICES_KEY, torch.tensor([4]), "outside the labels 1 to 3"),
    ],
)
def test_invalid_weights_error_names_key(detector_paths, key, value, message):
    state = read_checkpoint(detector_paths[1])[1] | {key: value}
    save_checkpoint({key: value for key, value in state.items() if value is not None}, detector_paths[1])
    with pytest.raises(InputError, match=f"tiny.pth .*{message}"):
        Detector(*detector_paths)
