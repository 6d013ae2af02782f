"""The content-addressed store. An object's name is the SHA-256 of its bytes, then its suffix."""

import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from guards.digests import compute_digest
from guards.errors import LedgerError
from guards.limits import MAX_FILE_BYTES


def compute_object_name(data: bytes | memoryview, suffix: str) -> str:
    return compute_digest(data) + suffix


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def reserve_temporary_path(directory: Path) -> Iterator[Path]:
    """Yield a temporary path in `directory` for `publish_file`, and delete any file left there on exit."""
    directory.mkdir(parents=True, exist_ok=True)
    temporary_path = directory / f".{uuid.uuid4().hex}.partial"
    try:
        yield temporary_path
    except OSError as error:
        # A failed write names no file, and the temporary name means nothing to the user.
        if error.filename in (None, str(temporary_path)):
            error.filename = str(directory)
        raise
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def publish_file(temporary_path: Path, path: Path) -> None:
    """Rename a file atomically within its directory, and flush both the file and the directory to disk."""
    sync_file(temporary_path)
    temporary_path.replace(path)
    sync_directory(path.parent)


def write_durably(path: Path, data: bytes | memoryview) -> None:
    with reserve_temporary_path(path.parent) as temporary_path:
        temporary_path.write_bytes(data)
        publish_file(temporary_path, path)


def sync_file(path: Path) -> None:
    _sync_path(path, os.O_RDWR)


def sync_directory(directory: Path) -> None:
    _sync_path(directory, os.O_RDONLY)


def _sync_path(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root

    def put_object(self, data: bytes | memoryview, suffix: str) -> str:
        """Store `data` durably, so a row can reference it, and return its name. Repair a damaged copy."""
        name = compute_object_name(data, suffix)
        if not self.claim_object(name):
            write_durably(self.root / name, data)
        return name

    def claim_object(self, name: str) -> bool:
        """Return whether the object is intact. Touch it, so that a clean-up keeps it until a row is added."""
        try:
            os.utime(self.root / name)
            return not self.find_fault(name)
        except (FileNotFoundError, PermissionError):
            return False

    def discard_object(self, name: str, *, unless_claimed_since: float) -> bool:
        """Delete an object unless it was claimed since `unless_claimed_since`. Return whether it was deleted.

        It is renamed first, so a concurrent claim either updates its mtime or finds it missing.
        """
        with reserve_temporary_path(self.root) as temporary_path, suppress(FileNotFoundError):
            (self.root / name).rename(temporary_path)
            if temporary_path.stat().st_mtime < unless_claimed_since:
                return True
            temporary_path.rename(self.root / name)
        return False

    def read_object(self, name: str) -> bytes:
        if (data := read_verified(self.root / name, name)) is None:
            raise self._make_damage_error(name)
        return data

    def get_verified_path(self, name: str) -> Path:
        """Return the object's path, after verifying its hash."""
        if self.find_fault(name):
            raise self._make_damage_error(name)
        return self.root / name

    def find_fault(self, name: str) -> str | None:
        return find_file_fault(self.root / name, name)

    def _make_damage_error(self, name: str) -> LedgerError:
        return LedgerError(
            f"{self.root / name} is {self.find_fault(name)}. `engine ledger check` says what it belongs to "
            "and how to rebuild it, and `engine ledger restore` takes it from a backup."
        )


def read_verified(path: Path, name: str) -> bytes | None:
    """Return the file's bytes, or None if it is missing or its hash does not match the object `name`."""
    if not path.is_file():
        return None
    # Hash an oversize file in blocks before loading it.
    if path.stat().st_size > MAX_FILE_BYTES and find_file_fault(path, name):
        return None
    data = path.read_bytes()
    return data if name.startswith(compute_digest(data)) else None


def find_file_fault(path: Path, name: str) -> str | None:
    if not path.is_file():
        return "missing"
    return None if name.startswith(hash_file(path)) else "changed since it was recorded"
