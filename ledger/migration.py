"""Schema migration. It runs on a copy of the ledger, and keeps the original as a backup."""

import os
from collections.abc import Callable
from functools import cache
from importlib.resources import files
from pathlib import Path

from duckdb import DuckDBPyConnection as Connection

from guards.digests import compute_digest
from guards.errors import LedgerError
from ledger.store import reserve_temporary_path, sync_directory, write_durably
from ledger.transaction import Transaction

BACKUP_DIRECTORY = "backups"


@cache
def load_migrations() -> list[tuple[str, str]]:
    """Return each migration's name and SQL. Migration number N, from 1, produces schema version N."""
    scripts = sorted(files("ledger").joinpath("migrations").iterdir(), key=lambda script: script.name)
    return [(script.name, script.read_text("utf-8")) for script in scripts]


def read_schema_version(connection: Connection, path: Path) -> int:
    version = int(connection.execute("SELECT max(version) FROM schema_migrations").fetchall()[0][0])
    if version > (latest_version := len(load_migrations())):
        raise LedgerError(
            f"{path} has schema version {version}, and this engine supports up to {latest_version}. "
            "Upgrade the engine."
        )
    return version


def is_current(connection: Connection, path: Path) -> bool:
    return read_schema_version(connection, path) == len(load_migrations())


def run_migrations(connection: Connection, from_version: int) -> None:
    connection.begin()
    for version, (name, script) in enumerate(load_migrations()[from_version:], from_version + 1):
        connection.execute(script)
        Transaction(connection).append_rows("schema_migrations", [{"version": version, "name": name}])
    connection.commit()


def migrate_file(
    path: Path, connect: Callable[[Path], Connection], on_migrated: Callable[[Transaction], object]
) -> None:
    """Migrate the ledger, unless another process already has. `connect` waits for the exclusive lock."""
    # Closing any descriptor of a file releases this process's lock, so `original` outlives the connection.
    with (
        path.open("rb") as original,
        reserve_temporary_path(path.parent) as temporary_path,
        connect(path) as old_connection,
    ):
        if not os.path.samestat(os.fstat(original.fileno()), path.stat()) or is_current(old_connection, path):
            return
        old_connection.execute("CHECKPOINT")
        data, version = original.read(), read_schema_version(old_connection, path)
        backup_name = f"{path.stem}-schema-{version}-{compute_digest(data)[:8]}{path.suffix}"
        write_durably(path.parent / BACKUP_DIRECTORY / backup_name, data)
        temporary_path.write_bytes(data)
        with connect(temporary_path) as new_connection:
            run_migrations(new_connection, version)
            on_migrated(Transaction(new_connection))
            new_connection.execute("CHECKPOINT")
            temporary_path.replace(path)
            sync_directory(path.parent)
            # Closing deletes the write-ahead log at this path, so do it while the new file is locked.
            old_connection.close()
