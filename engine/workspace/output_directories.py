"""Output directories that are either complete or absent."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from engine.workspace.outputs import check_output_location
from guards.errors import InputError
from ledger.store import sync_directory

_STAGING_PREFIX = ".export-"


@contextmanager
def create_output_directory(out: Path, *, last: str = "") -> Iterator[Path]:
    """Yield a hidden staging directory. On success, move its entries into `out`, ending with `last`."""
    check_output_location(out)
    if (existed := out.exists()) and not out.is_dir():
        raise _make_exists_error(out)
    out.mkdir(parents=True, exist_ok=True)
    with _lock_directory(out):
        for stale_directory in out.glob(f"{_STAGING_PREFIX}*.partial"):  # left by a killed command
            shutil.rmtree(stale_directory)
        if any(out.iterdir()):
            raise _make_exists_error(out)
        try:
            with TemporaryDirectory(".partial", _STAGING_PREFIX, out) as staging_directory:
                yield Path(staging_directory)
                if any(os.path.lexists(out / entry.name) for entry in Path(staging_directory).iterdir()):
                    raise _make_exists_error(out)
                for entry in sorted(Path(staging_directory).iterdir(), key=lambda entry: entry.name == last):
                    shutil.move(entry, out)
            sync_directory(out)
        finally:
            if not existed and not any(out.iterdir()):
                out.rmdir()


def _make_exists_error(out: Path) -> InputError:
    return InputError(f"{out} already exists, and is not an empty directory. Give a new one.")


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another command is writing to {directory}. Give another directory.") from None
        yield
    finally:
        os.close(descriptor)
