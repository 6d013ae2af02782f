"""Recovery from a kill during DuckDB's checkpoint, which rewrites live metadata blocks in place.

A writer saves the file just before its checkpoint. That copy plus the write-ahead log holds every commit.
The journal is a CRC-32, the log's length, the log and the file.
"""

import fcntl
import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_HEADER = struct.Struct("<IQ")


def _get_journal_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.rollback")


@contextmanager
def protect_checkpoint(path: Path, log_path: Path) -> Iterator[None]:
    """Keep a journal of `path` while the block checkpoints it. The caller holds DuckDB's write lock."""
    with ExitStack() as stack:
        # Without a log nothing is checkpointed. A full disk must not fail a transaction that has committed.
        with suppress(OSError):
            log = log_path.read_bytes()
            # Closing any descriptor of the file releases the process's lock, so this one stays open.
            data = stack.enter_context(path.open("rb")).read()
            stack.callback(_get_journal_path(path).unlink, missing_ok=True)
            with _get_journal_path(path).open("wb") as journal:
                journal.writelines([_HEADER.pack(zlib.crc32(data, zlib.crc32(log)), len(log)), log, data])
        yield


def recover_checkpoint(path: Path, log_path: Path) -> None:
    """Undo a killed writer's checkpoint. This process must not have `path` open."""
    if not (journal_path := _get_journal_path(path)).exists():
        return
    # If the lock is held or the file is read-only, opening the ledger waits or reports the cause.
    with suppress(OSError), path.open("r+b") as file:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        journal = journal_path.read_bytes().ljust(_HEADER.size)
        checksum, log_size = _HEADER.unpack_from(journal)
        body = journal[_HEADER.size :]
        # A partial journal precedes the checkpoint, and one without its log follows a complete checkpoint.
        is_complete = log_size > 0 and zlib.crc32(body) == checksum
        if is_complete and log_path.exists() and log_path.read_bytes().startswith(body[:log_size]):
            file.write(body[log_size:])
            file.flush()
            os.fsync(file.fileno())
        journal_path.unlink()
