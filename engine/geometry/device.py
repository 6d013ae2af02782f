"""Device selection for array arithmetic.

Only comparisons, integer operations and float64 + - * / run on the device. IEEE 754 specifies their results,
so they are bit-identical on every device. Sines, cosines and reductions are not, and run on the host.
"""

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from guards.errors import InputError

type Array = Any  # a NumPy array or a torch tensor


@dataclass(frozen=True)
class Device:
    """A device name and the array API namespace that operates on it."""

    name: str
    xp: Any

    def to_device(self, array: NDArray[Any]) -> Array:
        return array if self.xp is np else self.xp.asarray(array.copy(), device=self.name)

    def to_host(self, array: Array) -> NDArray[Any]:
        return np.asarray(array if self.xp is np else array.cpu())

    def arange(self, stop: int) -> Array:
        return self.xp.arange(stop, dtype=self.xp.int64, device=self.name)


CPU = Device("cpu", np)


def make_torch_device(name: str) -> Device:
    import array_api_compat.torch

    return Device(name, array_api_compat.torch)


def is_cuda_available() -> bool:
    # Importing torch takes seconds, so check for the driver first.
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    import torch

    return torch.cuda.is_available()


def choose_device(choice: str) -> Device:
    """Return the device for `choice`, which is `cpu`, `cuda` or `auto`."""
    if choice not in ("cpu", "cuda", "auto"):
        raise InputError(f"'{choice}' is not a device. Use cpu, cuda or auto.")
    if choice != "cpu" and is_cuda_available():
        return make_torch_device("cuda")
    if choice == "cuda":
        raise InputError("No CUDA device is available to PyTorch here. Use --device cpu or auto.")
    return CPU
