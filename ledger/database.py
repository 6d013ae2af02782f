"""Connections to the ledger's DuckDB file, each for one transaction.

A DuckDB writer excludes all other processes, including readers, so the file is closed between transactions.
"""

import os
import random
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any

import duckdb

from guards.errors import LedgerError
from ledger.migration import is_current, migrate_file, run_migrations
from ledger.rollback_journal import protect_checkpoint, recover_checkpoint
from ledger.store import write_durably
from ledger.transaction import Transaction

type Connection = duckdb.DuckDBPyConnection
ConnectionContext = AbstractContextManager[Connection]
LOCK_TIMEOUT_S = 30.0
_THREAD_LOCK = threading.RLock()  # the file lock excludes only other processes
_ATTACHED_CONNECTIONS: dict[Path, Connection] = {}  # guarded by _THREAD_LOCK; reused by nested reads
# DuckDB parses `?` as the start of URL parameters when it names the log, and a backslash as a separator.
_UNSUPPORTED_CHARACTER = re.compile(r"[?\\\ud800-\udfff]")
_CONFIG: dict[str, Any] = {
    "storage_compatibility_version": "v1.2.0",  # earlier DuckDB versions cannot read a later default
    "autoinstall_known_extensions": False,
    "python_enable_replacements": False,
}


@cache
def _get_host_connection(process_id: int) -> Connection:
    """Return the process's in-memory DuckDB. Starting one is six times slower than attaching a file."""
    return duckdb.connect(config=_CONFIG | {"threads": 1})


def _detach_database(host: Connection, name: str) -> None:
    try:
        host.execute(f"DETACH DATABASE IF EXISTS {name}")
    except duckdb.Error:
        # For example on a full disk. Commits are safe in the write-ahead log; the file must be released.
        _get_host_connection.cache_clear()
        host.close()


def require_supported_path(path: Path) -> None:
    """Raise if DuckDB would misread `path`. It resolves symbolic links first, so an alias does not help."""
    resolved_path = path.resolve()
    for name in resolved_path.parts:
        if match := _UNSUPPORTED_CHARACTER.search(name):
            character = f"'{match[0]}'" if match[0].isascii() else "a byte that is not UTF-8"
            raise LedgerError(
                f"The ledger cannot be kept at {str(resolved_path)!r}: DuckDB does not support {character} "
                f"in a path. Rename the directory {name!r}, or choose another path."
            )


class Database:
    def __init__(self, path: Path, on_migrated: Callable[[Transaction], object] = lambda _: None) -> None:
        """`on_migrated` updates derived rows, before a migrated ledger replaces the old one."""
        self.on_migrated = on_migrated
        require_supported_path(path)
        self.path = path.absolute()  # DuckDB interprets a leading `~` or `scheme:`
        self.log_path = self.path.with_name(f"{path.name}.wal")

    def create_file(self) -> None:
        with self._lock_and_translate_errors(write=True), self._connect_file(self.path) as connection:
            run_migrations(connection, 0)

    def copy_to(self, path: Path) -> None:
        """Copy the file, of any schema version, to `path`. Raise if it is damaged."""
        with self._attach_file(write=False) as connection:
            Transaction(connection).read_every_row()
            # The log has a killed writer's commits. The file is read last: closing it releases the lock.
            log = self.log_path.read_bytes() if self.log_path.exists() else b""
            data = self.path.read_bytes()
        if log:
            write_durably(Database(path).log_path, log)
        write_durably(path, data)

    @contextmanager
    def read(self) -> Iterator[Transaction]:
        with self._open_current(partial(self._attach_file, write=False)) as connection:
            yield Transaction(connection)

    @contextmanager
    def write(self) -> Iterator[Transaction]:
        """Open a transaction that commits when the block ends, and rolls back if it raises."""
        with self._open_current(partial(self._attach_file, write=True)) as connection:
            connection.begin()
            yield Transaction(connection)
            connection.commit()

    def connect_isolated(self) -> ConnectionContext:
        """Open a read-only connection in a separate DuckDB instance, whose settings the caller may change."""
        return self._open_current(self._open_read_only)

    @contextmanager
    def _open_current(self, open_connection: Callable[[], ConnectionContext]) -> Iterator[Connection]:
        """Yield a connection, after migrating the ledger if needed. A current ledger runs no DDL."""
        if not self.path.is_file():
            raise LedgerError(
                f"{self.path} is missing. Restore it from a backup: `engine ledger restore BACKUP DIR`."
            )
        with open_connection() as connection:
            if is_current(connection, self.path):
                yield connection
                return
        with self._lock_and_translate_errors(write=True):
            migrate_file(self.path, self._connect_file, self.on_migrated)
        with self._open_current(open_connection) as connection:
            yield connection

    def _connect_file(self, path: Path, *, write: bool = True) -> Connection:
        return self._connect_with_retry(partial(duckdb.connect, path, read_only=not write, config=_CONFIG))

    @contextmanager
    def _open_read_only(self) -> Iterator[Connection]:
        with (
            self._lock_and_translate_errors(write=False),
            self._connect_file(self.path, write=False) as connection,
        ):
            yield connection

    @contextmanager
    def _attach_file(self, *, write: bool) -> Iterator[Connection]:
        with self._lock_and_translate_errors(write):
            if outer := _ATTACHED_CONNECTIONS.get(self.path):
                assert not write, "a write cannot start within another transaction"
                yield outer
                return
            path, name = str(self.path).replace("'", "''"), f"ledger_{len(_ATTACHED_CONNECTIONS)}"
            attach = f"ATTACH '{path}' AS {name} (TYPE duckdb, READ_ONLY {not write}); USE {name}"
            with (host := _get_host_connection(os.getpid())).cursor() as connection:
                try:
                    _ATTACHED_CONNECTIONS[self.path] = self._connect_with_retry(
                        partial(connection.execute, attach)
                    )
                    yield connection
                finally:
                    is_attached = _ATTACHED_CONNECTIONS.pop(self.path, None) is not None
                    connection.close()  # rolls back an unfinished transaction
                    is_writer = write and is_attached
                    with protect_checkpoint(self.path, self.log_path) if is_writer else nullcontext():
                        _detach_database(host, name)

    @contextmanager
    def _lock_and_translate_errors(self, write: bool) -> Iterator[None]:
        try:
            with _THREAD_LOCK:
                yield
        except duckdb.Error as error:
            raise LedgerError(
                f"{self.path} could not be {'written' if write else 'read'}: "
                f"{' '.join(str(error).split())}. Check the disk's space and permissions. If the file is "
                "damaged, move it aside and run `engine ledger restore BACKUP DIR`."
            ) from error

    def _connect_with_retry(self, connect: Callable[[], Connection]) -> Connection:
        deadline = time.monotonic() + LOCK_TIMEOUT_S
        while True:
            if self.path not in _ATTACHED_CONNECTIONS:
                recover_checkpoint(self.path, self.log_path)
            try:
                return connect()
            except duckdb.Error as error:
                is_locked = isinstance(error, duckdb.ConnectionException) or any(
                    fragment in str(error)
                    for fragment in ("set lock", "already open", "another process", "handle conflict")
                )
                if not is_locked:
                    raise
                if time.monotonic() > deadline:
                    # DuckDB's own message names the process that holds the file.
                    raise LedgerError(
                        f"{self.path} was still in use after {LOCK_TIMEOUT_S:.0f} s. Close the program that "
                        f"holds it, then try again. {error}"
                    ) from error
                time.sleep(random.uniform(0.01, 0.08))
