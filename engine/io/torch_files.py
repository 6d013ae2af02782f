"""Files that `torch.save` wrote, loaded onto the CPU without running any code that they name.

torch's weights-only loader reads only the zip format. OpenPCDet always writes the legacy format: five
pickles (magic number, version, system information, contents, storage keys), then each storage as an int64
element count and its bytes.
"""

import pickle
import re
import warnings
import zipfile
from io import BufferedReader
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from engine.io.pickles import (
    Constructors,
    ForbiddenGlobalError,
    Placeholder,
    RestrictedUnpickler,
    open_binary_file,
)
from guards.errors import InputError
from guards.limits import MAX_FILE_BYTES, require_within_limit

_ZIP_SIGNATURE = b"PK\x03\x04"
_LEGACY_MAGIC_NUMBER, _LEGACY_VERSION = 0x1950A86A20F9469CFC6C, 1001
_STORAGE_DTYPES = {
    "Float": torch.float32, "Double": torch.float64, "Half": torch.float16, "BFloat16": torch.bfloat16,
    "Long": torch.int64, "Int": torch.int32, "Short": torch.int16, "Char": torch.int8, "Byte": torch.uint8,
    "Bool": torch.bool, "ComplexFloat": torch.complex64, "ComplexDouble": torch.complex128,
}  # fmt: skip

# OpenPCDet's schedule leaves NumPy scalars in the optimiser's state. NumPy 2 moved their constructor.
_SCALAR_CONSTRUCTOR = np.float64(0).__reduce__()[0]
_NUMPY_SCALAR_GLOBALS: list[Any] = [
    (_SCALAR_CONSTRUCTOR, "numpy.core.multiarray.scalar"),
    (_SCALAR_CONSTRUCTOR, "numpy._core.multiarray.scalar"),
    np.dtype,
    *{type(np.dtype(code)) for code in np.typecodes["AllInteger"] + np.typecodes["Float"] + "?U"},
]


def read_torch_file(path: Path) -> object:
    with open_binary_file(path, MAX_FILE_BYTES) as file:
        is_zip = file.read(len(_ZIP_SIGNATURE)) == _ZIP_SIGNATURE
        file.seek(0)
        try:
            return _load_zip_format(file, path) if is_zip else _load_legacy_format(file, path)
        except InputError:
            raise
        except ForbiddenGlobalError as error:
            raise InputError(
                f"{path} refers to {error}, and loading that could run code. If you trust the file, "
                "load it yourself and save only {'model_state': ...}."
            ) from error
        except Exception as error:  # corruption raises almost any type, depending on its offset
            raise InputError(
                f"{path} is truncated, damaged or not a PyTorch checkpoint of plain tensors. "
                "Copy the .pth file that OpenPCDet saved again."
            ) from error


def _load_zip_format(file: BufferedReader, path: Path) -> object:
    with zipfile.ZipFile(file) as archive:
        require_within_limit(
            path, sum(info.file_size for info in archive.infolist()), MAX_FILE_BYTES, "bytes unpacked"
        )
    file.seek(0)
    with torch.serialization.safe_globals(_NUMPY_SCALAR_GLOBALS), warnings.catch_warnings(action="ignore"):
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            if match := re.search(r"GLOBAL ([\w.]+)", str(error)):
                raise ForbiddenGlobalError(match[1]) from error
            raise


def _load_legacy_format(file: BufferedReader, path: Path) -> object:
    def load_plain_data() -> Any:
        return RestrictedUnpickler(file).load()

    if load_plain_data() != _LEGACY_MAGIC_NUMBER or load_plain_data() != _LEGACY_VERSION:
        raise ValueError("unknown magic number or version")
    load_plain_data()  # the storages are little-endian whatever the system information says
    unpickler = _LegacyUnpickler(file, path.stat().st_size)
    contents = unpickler.load()
    if sorted(keys := load_plain_data()) != sorted(unpickler.storages):
        raise ValueError("the storage keys differ from those that the contents refer to")
    for storage in map(unpickler.storages.__getitem__, keys):
        buffer = storage.view(torch.uint8).numpy()
        element_count = int.from_bytes(file.read(8), "little")
        if element_count != len(storage) or file.readinto(buffer) != len(buffer):
            raise ValueError("a storage is truncated")
    return contents


class _TensorPlaceholder(Placeholder):
    def __init__(self, value: torch.Tensor) -> None:
        self.value = value


def _rebuild_tensor(
    storage: Placeholder, offset: int, shape: Any, strides: Any, _requires_grad: bool, _hooks: object
) -> Placeholder:
    tensor = torch.as_strided(storage.value, shape, strides, offset)  # checks the storage's bounds
    if tensor.nbytes > MAX_FILE_BYTES:  # a stride of 0 needs no storage
        raise ValueError(f"a tensor has {tensor.nbytes:,} bytes")
    return _TensorPlaceholder(tensor)


class _LegacyUnpickler(RestrictedUnpickler):
    """An unpickler whose tensors are views of `storages`, which the caller then fills."""

    constructors: ClassVar[Constructors] = {
        **RestrictedUnpickler.constructors,
        **{
            f"{module}.{name}Storage": lambda name=name: name
            for module in ("torch", "torch.cuda")
            for name in _STORAGE_DTYPES
        },
        **dict.fromkeys(map(str, _STORAGE_DTYPES.values()), str),  # a dtype among the metadata is never used
        "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
        "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
        "torch.Size": tuple,
        "torch.device": lambda *_: "cpu",
        "collections.Counter": dict,  # MultiStepLR's milestones
    }

    def __init__(self, file: BufferedReader, file_size: int) -> None:
        super().__init__(file)
        self.storages: dict[str, torch.Tensor] = {}
        self._remaining_bytes = file_size

    def persistent_load(self, identifier: Any) -> Placeholder:
        kind, get_type_name, key, _location, element_count, view = identifier
        if kind != "storage" or view is not None:
            raise ValueError(f"unsupported persistent id {kind}")
        if key not in self.storages:
            dtype = _STORAGE_DTYPES[get_type_name()]
            self._remaining_bytes -= element_count * dtype.itemsize
            if self._remaining_bytes < 0:
                raise ValueError("the storages are larger than the file")
            self.storages[key] = torch.empty(element_count, dtype=dtype)
        return _TensorPlaceholder(self.storages[key])
