"""Backup, restore and plain-file export of a workspace. Other commands may run concurrently."""

import shutil
import tempfile
from collections import Counter
from pathlib import Path

import msgspec

from engine.workspace.output_directories import create_output_directory
from engine.workspace.workspace import (
    CONFIG_FILE,
    LEDGER_FILE,
    OBJECTS_DIRECTORY,
    TRACK_FILE,
    Workspace,
    read_track,
)
from guards.errors import InputError, LedgerError, format_count, format_truncated_list
from ledger.database import Database
from ledger.integrity import ReferencedFile, check_integrity, get_referenced_files
from ledger.migration import load_migrations
from ledger.store import find_file_fault, read_verified, write_durably
from ledger.transaction import get_utc_now

_SETTINGS_PATTERNS = (TRACK_FILE, "*.toml", "recipes/**/*.toml")
_RECORD_KINDS = ("source", "submission", "upload", "finding")


class WorkspaceCopyResult(msgspec.Struct, frozen=True):
    folder: str
    files: int  # data files copied, or for a repair, all files restored
    problems: list[str]  # what is still missing from the directory
    notes: list[str]


class LedgerExportResult(msgspec.Struct, frozen=True):
    folder: str
    rows: dict[str, int]  # row count, by table


def backup(workspace: Workspace, out: str | Path, *, datasets: bool = False) -> WorkspaceCopyResult:
    """Copy the workspace to `out`, as a workspace. `datasets` adds the in-place datasets inside it."""
    out, root = Path(out), workspace.root
    with create_output_directory(out, last=CONFIG_FILE) as staging_root:
        workspace.database.copy_to(staging_root / LEDGER_FILE)
        referenced, directories = _list_referenced_files(
            Database(staging_root / LEDGER_FILE, workspace.database.on_migrated)
        )
        directories = [directory for directory in directories if datasets and (root / directory).exists()]
        selected = [file for file in referenced if file.path is None or _is_in_directories(file, directories)]
        failed = [file for file in selected if not _copy_verified(file, root, staging_root)]
        _copy_missing_files(root, staging_root, directories, referenced)
    notes, skipped_counts = [], Counter(map(_is_in_workspace, {*referenced} - {*selected}))
    if skipped_counts[True]:
        fix = "Their directories are missing." if datasets else "--datasets copies them."
        notes.append(
            f"Left out: {format_count(skipped_counts[True], 'frame')} of datasets in the workspace. {fix}"
        )
    if skipped_counts[False]:
        notes.append(f"Left out: {format_count(skipped_counts[False], 'frame')} outside the workspace.")
    names = format_truncated_list([str(_get_file_path(file, root)) for file in failed])
    problems = [
        f"The copy lacks what is damaged or missing: {names}. The rest is intact. Run `engine ledger check`."
    ]
    return WorkspaceCopyResult(str(out), len(selected) - len(failed), problems if failed else [], notes)


def restore(source: str | Path, directory: str | Path) -> WorkspaceCopyResult:
    """Create a workspace from a backup, or repair a workspace's files. A ledger is never replaced."""
    backup_workspace, directory, notes = Workspace(source), Path(directory), []
    if not any((directory / name).exists() for name in (CONFIG_FILE, LEDGER_FILE)):
        return backup(backup_workspace, directory, datasets=True)
    test_ids = backup_workspace.track.test_ids
    if (directory / TRACK_FILE).exists() and read_track(directory).test_ids != test_ids:
        raise InputError(
            f"{source} is a backup of another track than {directory}. Restore it to a new directory."
        )

    if not (database := Database(directory.resolve() / LEDGER_FILE)).path.exists():
        if database.log_path.exists():  # the lost ledger's WAL would corrupt the restored one
            database.log_path.rename(f"{database.log_path}.{get_utc_now():%Y%m%dT%H%M%S}")
        backup_workspace.database.copy_to(database.path)
        notes.append(
            "The ledger was missing, so it is now the backup's. Repeat later imports and records before any "
            "`engine ledger clean`, which removes the objects that only the lost ledger referenced."
        )
    referenced, directories = _list_referenced_files(database)
    damaged = [file for file in referenced if find_file_fault(_get_file_path(file, directory), file.object)]
    # The user may have edited an in-place frame on purpose, so only a missing one is restored.
    restorable = [
        file
        for file in damaged
        if file.path is None or (_is_in_workspace(file) and not _get_file_path(file, directory).exists())
    ]
    copied_count = sum(_copy_verified(file, backup_workspace.root, directory) for file in restorable)
    copied_count += _copy_missing_files(backup_workspace.root, directory, directories, referenced)
    problems = check_integrity(database, Workspace(directory).store).problems
    try:
        if missing_counts := _count_missing_records(backup_workspace.database, database):
            problems.append(
                f"The ledger of {directory} was kept, and lacks these records of the backup: "
                f"{', '.join(missing_counts)}. To recover them, restore to a new directory."
            )
    except LedgerError as error:
        problems.append(
            f"The ledger of {directory} was kept. That of {source} could not be compared with it, and may "
            f"hold other records. {error}"
        )
    return WorkspaceCopyResult(str(directory), copied_count, problems, notes)


def export_ledger(workspace: Workspace, out: str | Path) -> LedgerExportResult:
    """Write a consistent snapshot of each table as JSON Lines, and the SQL schema."""
    with create_output_directory(Path(out)) as staging_root:
        with workspace.database.read() as ledger:
            tables = {
                name: ledger.fetch_rows(f"SELECT to_json({name}) FROM {name}")
                for name in ledger.list_tables()
            }
        for name, rows in tables.items():
            write_durably(staging_root / f"{name}.jsonl", "".join(f"{row}\n" for (row,) in rows).encode())
        write_durably(
            staging_root / "schema.sql", "\n".join(script for _, script in load_migrations()).encode()
        )
        shutil.copyfile(workspace.root / TRACK_FILE, staging_root / TRACK_FILE)
    return LedgerExportResult(str(out), {name: len(rows) for name, rows in tables.items()})


def _count_missing_records(backup_database: Database, current_database: Database) -> list[str]:
    """Return counts of the records that only the backup has. A copy is opened, as opening can migrate it."""

    with tempfile.TemporaryDirectory() as temporary_directory:
        backup_database.copy_to(copy := Path(temporary_directory, LEDGER_FILE))
        missing_counts = Counter(
            kind for kind, _ in _read_record_keys(Database(copy)) - _read_record_keys(current_database)
        )
    return [format_count(missing_counts[kind], kind) for kind in _RECORD_KINDS if missing_counts[kind]]


def _read_record_keys(database: Database) -> set[tuple[str, object]]:
    with database.read() as ledger:
        return {
            (kind, row)
            for kind in _RECORD_KINDS
            for row in ledger.fetch_rows(f"SELECT created_at FROM {kind}s")
        }


def _list_referenced_files(database: Database) -> tuple[list[ReferencedFile], list[Path]]:
    """Return the files that a ledger references, and the workspace directories of its in-place files."""
    with database.read() as ledger:
        referenced = [*get_referenced_files(ledger)]
        origins = ledger.fetch_rows(
            "SELECT DISTINCT origin FROM sources JOIN source_files ON id = source_id WHERE path NOT NULL"
        )
    directories = {Path(file.path or "").parent for file in referenced if _is_in_workspace(file)}
    ancestors = {parent for directory in directories for parent in directory.parents if parent.name}
    return referenced, sorted(directories | (ancestors & {Path(origin) for (origin,) in origins}))


def _copy_missing_files(
    root: Path, new_root: Path, directories: list[Path], referenced: list[ReferencedFile]
) -> int:
    """Copy missing settings, recipes and unreferenced files (such as labels), and return their count."""
    candidates = {file for pattern in _SETTINGS_PATTERNS for file in root.glob(pattern)}
    candidates |= {
        file
        for directory in directories
        if directory.name
        for file in (root / directory).rglob("*")
        if file.is_file()
    }
    referenced_paths = {_get_file_path(file, root) for file in referenced}
    targets = {file: new_root / file.relative_to(root) for file in candidates - referenced_paths}
    missing = {file: target for file, target in targets.items() if not target.exists()}
    for file, target in missing.items():
        write_durably(target, file.read_bytes())
    return len(missing)


def _is_in_directories(file: ReferencedFile, directories: list[Path]) -> bool:
    return _is_in_workspace(file) and Path(file.path or "").parent in directories


def _is_in_workspace(file: ReferencedFile) -> bool:
    return file.path is not None and not Path(file.path).is_absolute()


def _get_file_path(file: ReferencedFile, root: Path) -> Path:
    return root / file.path if file.path else root / OBJECTS_DIRECTORY / file.object


def _copy_verified(file: ReferencedFile, root: Path, new_root: Path) -> bool:
    """Copy `file` if its content matches its hash, and return whether it did."""
    if (data := read_verified(_get_file_path(file, root), file.object)) is not None:
        write_durably(_get_file_path(file, new_root), data)
    return data is not None
