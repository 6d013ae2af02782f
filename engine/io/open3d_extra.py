"""Lazy import of Open3D, an extra because it is large, needs system libraries and has no 3.15 build."""

from importlib import import_module
from types import ModuleType

from guards.errors import InputError

_INSTALL_HINT = 'Run `pip install ".[open3d]"` in the clone, on Python 3.12 to 3.14.'
_SYSTEM_LIBRARIES_HINT = "On Debian or Ubuntu, run `apt install libusb-1.0-0 libgl1 libegl1`."


def load_open3d(feature: str) -> ModuleType:
    """Import Open3D. `feature`, such as "The 3D window", is the subject of the error message."""
    try:
        return import_module("open3d")
    except ModuleNotFoundError as error:
        raise InputError(
            f"{feature} needs the Open3D extra, which is not installed ({error}). {_INSTALL_HINT}"
        ) from error
    except (ImportError, OSError) as error:
        raise InputError(
            f"{feature} needs Open3D, which lacks a system library ({error}). {_SYSTEM_LIBRARIES_HINT}"
        ) from error
