"""Restricted unpickling of built-in containers and NumPy arrays, which executes no code from the file."""

import math
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from guards.errors import InputError
from guards.limits import MAX_ARCHIVE_BYTES, require_file_size

_ALLOWED_DTYPE_KINDS = "biufcSUO"  # booleans, numbers, strings, and objects (which are restricted too)


type Constructors = Mapping[str, Callable[..., object]]  # by a global's qualified name


class ForbiddenGlobalError(Exception):
    """The pickle refers to a global that is not plain data. The message is its name."""


class Placeholder:
    """A wrapper that the pickle receives instead of an object, so that it cannot call its methods."""

    value: Any


def read_pickle(path: Path) -> object:
    """Load a pickle written with NumPy 1 or 2, at protocol 2 or later."""
    with open_binary_file(path, MAX_ARCHIVE_BYTES) as file:
        try:
            return RestrictedUnpickler(file).load()
        except ForbiddenGlobalError as error:
            raise InputError(
                f"{path} refers to {error}, which is not plain data, and loading that could run code. If you "
                "trust the file, load it yourself and save only lists, dicts, numbers, text and NumPy arrays."
            ) from error
        except Exception as error:  # corruption raises almost any type, depending on its offset
            raise InputError(f"{path} is truncated, damaged or not a pickle. Copy the file again.") from error


@contextmanager
def open_binary_file(path: Path, max_bytes: int) -> Iterator[BufferedReader]:
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    with file:
        require_file_size(path, max_bytes)
        yield file


class _OrderedDict(dict[Any, Any]):
    def __setstate__(self, state: object) -> None:
        """Ignore attributes, such as the `_metadata` of a torch state dict."""


class _DtypePlaceholder(Placeholder):
    """A placeholder for a dtype, because NumPy does not validate a pickled dtype's sizes and flags."""

    def __init__(self, code: str, *_: object) -> None:
        self.value = np.dtype(code)
        if self.value.kind not in _ALLOWED_DTYPE_KINDS:
            raise ForbiddenGlobalError(f"the NumPy type {self.value}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.value = self.value.newbyteorder(state[1])


class _ArrayPlaceholder(Placeholder):
    """A placeholder for an array, whose contents the pickle sets after creating it."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, is_fortran, data = state
        self.value = _build_array(data, dtype, shape, "F" if is_fortran else "C")


def _build_array(
    data: Any, dtype: _DtypePlaceholder, shape: tuple[int, ...], order: Any = "C"
) -> NDArray[Any]:
    if dtype.value.hasobject:  # never from bytes, which NumPy would interpret as pointers
        return np.fromiter(_resolve_placeholders(list(data), {}), object).reshape(shape)
    if math.prod(shape) * dtype.value.itemsize != len(data):
        raise ValueError("an array's data does not fill its shape")
    if not len(data):
        return np.zeros(shape, dtype.value)
    return np.frombuffer(bytearray(data), dtype.value).reshape(shape, order=order)


def _from_buffer(
    data: Any, dtype: _DtypePlaceholder, shape: tuple[int, ...], order: str, axes: Any = None
) -> Any:
    return (
        _build_array(data, dtype, shape, order)
        if axes is None
        else _build_array(data, dtype, shape).transpose(axes)
    )


_NUMPY_CONSTRUCTORS: dict[str, Callable[..., object]] = {
    "multiarray._reconstruct": lambda *_: _ArrayPlaceholder(),
    "multiarray.scalar": lambda dtype, data: _build_array(data, dtype, ())[()],
    "numeric._frombuffer": _from_buffer,
}
_BUILTIN_CONSTRUCTORS: dict[str, Callable[..., object]] = {
    "set": set,
    "frozenset": frozenset,
    "complex": complex,
    "bytes": lambda: b"",
    "bytearray": lambda data=b"": bytearray(memoryview(data)),
}
_CONSTRUCTORS: dict[str, Callable[..., object]] = {
    **{
        f"numpy.{core}.{name}": constructor
        for core in ("core", "_core")
        for name, constructor in _NUMPY_CONSTRUCTORS.items()
    },
    **{
        f"{module}.{name}": constructor
        for module in ("builtins", "__builtin__")
        for name, constructor in _BUILTIN_CONSTRUCTORS.items()
    },
    "numpy.dtype": _DtypePlaceholder,
    # The form that dataset exports write.
    "numpy.ndarray": lambda shape, code, data: _build_array(data, _DtypePlaceholder(code), shape),
    "collections.OrderedDict": _OrderedDict,
    "_codecs.encode": lambda text, _: text.encode("latin-1"),  # bytes, at protocol 2
}


class RestrictedUnpickler(pickle.Unpickler):
    """An unpickler of built-in containers and NumPy arrays. A subclass may extend `constructors`."""

    constructors: ClassVar[Constructors] = _CONSTRUCTORS

    def load(self) -> Any:
        return _resolve_placeholders(super().load(), {})

    def find_class(self, module: str, name: str) -> Callable[..., object]:
        if (constructor := self.constructors.get(f"{module}.{name}")) is None:
            raise ForbiddenGlobalError(f"{module}.{name}")
        # A pickle can set attributes on any object that it receives, so return a new wrapper each time.
        return lambda *arguments: constructor(*arguments)


def _resolve_placeholders(value: Any, memo: dict[int, Any]) -> Any:
    """Replace placeholders recursively. `memo` preserves shared references and keeps the time linear."""
    kind = type(value)
    if isinstance(value, Placeholder):
        return value.value
    if kind not in (dict, _OrderedDict, list, tuple):
        return value
    if id(value) not in memo:
        memo[id(value)] = (
            {key: _resolve_placeholders(item, memo) for key, item in value.items()}
            if isinstance(value, dict)
            else kind(_resolve_placeholders(item, memo) for item in value)
        )
    return memo[id(value)]
