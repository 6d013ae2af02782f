import pickle
import struct
import zipfile

import numpy as np
import pytest
import torch

from engine.io import torch_files
from engine.io.torch_files import read_torch_file
from guards.errors import InputError


def save_legacy(path, contents):
    torch.save(contents, path, _use_new_zipfile_serialization=False)
    return path


def test_legacy_tensors_keep_dtype_strides_and_offset(tmp_path):
    base = torch.arange(24.0).reshape(2, 3, 4)
    dtypes = (torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int8, torch.bool)
    tensors = {
        "permuted": base.permute(2, 0, 1),
        "slice of the same storage": base[1, 1:, ::2],
        "scalar": torch.tensor(7),
        "empty": torch.zeros(0, 3),
        "parameter": torch.nn.Parameter(torch.ones(2)),
        **{str(dtype): base.to(dtype) for dtype in dtypes},
    }
    actual = read_torch_file(save_legacy(tmp_path / "a.pth", tensors))
    torch.testing.assert_close(actual, tensors, rtol=0, atol=0)


def test_legacy_module_and_optimiser_state_round_trips(tmp_path):
    network = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    optimiser = torch.optim.Adam(network.parameters())
    network(torch.arange(6.0).reshape(2, 3)).square().sum().backward()
    optimiser.step()
    contents = {"model_state": network.state_dict(), "optimizer_state": optimiser.state_dict()["state"]}
    actual = read_torch_file(save_legacy(tmp_path / "a.pth", contents))
    torch.testing.assert_close(actual, contents, rtol=0, atol=0)


def test_legacy_storage_larger_than_the_file_is_not_allocated(tmp_path, monkeypatch):
    path = save_legacy(tmp_path / "a.pth", torch.zeros(777))
    declared, oversized = pickle.BININT2 + struct.pack("<H", 777), pickle.BININT + struct.pack("<i", 2**30)
    path.write_bytes(path.read_bytes().replace(declared + pickle.NONE, oversized + pickle.NONE))
    allocations = []
    monkeypatch.setattr(torch, "empty", lambda count, **_: allocations.append(count))
    with pytest.raises(InputError, match=r"a\.pth is truncated"):
        read_torch_file(path)
    assert allocations == []


def test_legacy_tensor_expanded_beyond_size_limit_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"a\.pth is truncated, damaged"):
        read_torch_file(save_legacy(tmp_path / "a.pth", torch.zeros(1).expand(2**40)))


def test_file_above_size_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(torch_files, "MAX_FILE_BYTES", 10_000)
    with pytest.raises(InputError, match="bytes, past the limit of 10,000"):
        read_torch_file(save_legacy(tmp_path / "a.pth", torch.zeros(5000)))
    with zipfile.ZipFile(tmp_path / "b.pth", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("b/data/0", bytes(20_000))
    with pytest.raises(InputError, match="20,000 bytes unpacked, past the limit"):
        read_torch_file(tmp_path / "b.pth")


@pytest.mark.parametrize("is_zip", [False, True])
def test_dtypes_and_numpy_scalars_in_metadata_load_in_both_formats(tmp_path, is_zip):
    scalars = [np.int32(3), np.float16(0.5), np.bool_(True), np.str_("Car")]
    contents = {"dtype": torch.float32, "scalars": scalars}
    torch.save(contents, tmp_path / "a.pth", _use_new_zipfile_serialization=is_zip)
    assert read_torch_file(tmp_path / "a.pth")["scalars"] == scalars
