"""`engine ledger clean`: deletion of cache entries and unreferenced files."""

import re
import time
from collections.abc import Iterable
from contextlib import suppress
from os import stat_result
from pathlib import Path

import msgspec

from engine.workspace.workspace import CACHE_DIRECTORY, Workspace
from ledger.integrity import get_referenced_files

_ENGINE_FILE_NAME = re.compile(r"[0-9a-f]{64}\.\w+|\.[0-9a-f]{32}\.partial(\.wal)?")
_GRACE_PERIOD_S = 24 * 3600  # a running command stores its objects before the rows that reference them


class CleanResult(msgspec.Struct, frozen=True):
    files: int
    bytes: int
    dry_run: bool


def clean(workspace: Workspace, *, dry_run: bool = False) -> CleanResult:
    """Delete the cache, and files over a day old that failed commands left. Referenced objects are kept."""
    root, store, cutoff_time = workspace.root, workspace.store, time.time() - _GRACE_PERIOD_S
    stored = _get_engine_file_stats(store.root.glob("*"))
    with workspace.database.read() as ledger:
        referenced = {file.object for file in get_referenced_files(ledger)}
    cached = _get_engine_file_stats((root / CACHE_DIRECTORY).glob("*"))
    temporary_files = _get_engine_file_stats(
        path for pattern in (".*.partial*", "*/.*.partial*") for path in root.glob(pattern)
    )
    deletable = {
        path: stat
        for path, stat in (stored | temporary_files).items()
        if path.name not in referenced and stat.st_mtime < cutoff_time
    }
    deletable |= {path: stat for path, stat in cached.items() if path not in temporary_files}
    if not dry_run:
        for path in [*deletable]:
            if path.parent != store.root or path in temporary_files:
                path.unlink(missing_ok=True)
            elif not store.discard_object(path.name, unless_claimed_since=cutoff_time):
                del deletable[path]
    return CleanResult(len(deletable), sum(stat.st_size for stat in deletable.values()), dry_run)


def _get_engine_file_stats(paths: Iterable[Path]) -> dict[Path, stat_result]:
    stats = {}
    for path in (path for path in paths if _ENGINE_FILE_NAME.fullmatch(path.name)):
        with suppress(FileNotFoundError):  # a temporary file that its command has just renamed
            stats[path] = path.stat()
    return stats
