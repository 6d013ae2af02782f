"""Stage results, keyed by the content of all their inputs. The directory can be deleted at any time."""

import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

import msgspec
import numpy as np
from numpy.typing import NDArray

from engine.io.npy import decode_npy
from engine.utils.code_version import get_code_version
from engine.workspace.workspace import CACHE_DIRECTORY, Workspace
from guards.boxes import Boxes
from guards.digests import compute_digest
from ledger.store import reserve_temporary_path

Arrays = Mapping[str, NDArray[Any]]


def hash_boxes(boxes: Boxes) -> str:
    return compute_digest(b"".join(column.tobytes() for column in vars(boxes).values()))


class Cache:
    def __init__(self, directory: Path) -> None:
        self.hit_count = self.miss_count = 0
        self._directory = directory

    def get_or_compute_arrays(
        self, key: Any, compute: Callable[[], Arrays], is_usable: Callable[[Arrays], bool] = bool
    ) -> Arrays:
        """Return the entry for `key`, or compute and store it if it is missing or `is_usable` rejects it."""
        path = self._directory / f"{compute_digest(msgspec.json.encode([get_code_version(), key]))}.npz"
        if (cached := _read_entry(path)) is not None and is_usable(cached):
            self.hit_count += 1
            return cached
        result = compute()
        with reserve_temporary_path(self._directory) as temporary_path:
            with temporary_path.open("wb") as file:
                np.savez(file, **cast(dict[str, Any], result))
            temporary_path.replace(path)
        self.miss_count += 1
        return result


def open_workspace_cache(workspace: Workspace) -> Cache:
    return Cache(workspace.root / CACHE_DIRECTORY)


def _read_entry(path: Path) -> Arrays | None:
    """Return None for an entry that is missing or fails its checksums, so that it is recomputed."""
    try:
        with zipfile.ZipFile(path) as entry:
            members = {info.filename.removesuffix(".npy"): entry.read(info) for info in entry.infolist()}
        return {name: decode_npy(data) for name, data in members.items()}
    except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile):
        return None
