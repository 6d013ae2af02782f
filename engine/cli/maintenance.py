"""The `engine ledger` commands for backup, restore, export and clean-up."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from engine.cli.framework import PATH, CommandOutput, command, open_workspace
from engine.cli.records import ledger
from guards.errors import format_count

if TYPE_CHECKING:
    from engine.workspace.backups import LedgerExportResult, WorkspaceCopyResult
    from engine.workspace.cleanup import CleanResult


@command(ledger)
@click.argument("out", metavar="DIR", type=PATH)
@click.option("--datasets", is_flag=True, help="Also copy the workspace's datasets that are read in place.")
def backup(out: Path, datasets: bool) -> CommandOutput:
    """Back up the workspace to a new directory.

    Copies the ledger, its stored files, the config and the recipes.

    \b
    engine ledger backup /media/usb/lumpi-monday
    """
    from engine.workspace.backups import backup

    result = backup(open_workspace(), out, datasets=datasets)
    return CommandOutput(result, _print_copy_result, ok=not result.problems)


@command(ledger)
@click.argument("source", metavar="BACKUP", type=PATH)
@click.argument("directory", metavar="DIR", type=PATH)
def restore(source: Path, directory: Path) -> CommandOutput:
    """Create or repair a workspace from a backup.

    If DIR is already a workspace, its damaged files are repaired.

    \b
    engine ledger restore /media/usb/lumpi-monday lumpi
    """
    from engine.workspace.backups import restore

    result = restore(source, directory)
    return CommandOutput(result, _print_copy_result, ok=not result.problems)


@command(ledger)
@click.argument("out", metavar="DIR", type=PATH)
def export(out: Path) -> CommandOutput:
    """Export every table as JSON Lines.

    The files can be read without DuckDB.

    \b
    engine ledger export ../ledger-2027-01
    """
    from engine.workspace.backups import export_ledger

    return CommandOutput(export_ledger(open_workspace(), out), _print_export_result)


@command(ledger)
@click.option("--dry-run", is_flag=True, help="Report what would be removed, and remove nothing.")
def clean(dry_run: bool) -> CommandOutput:
    """Remove the cache and files left by failed commands.

    Files that the ledger references are kept.
    """
    from engine.workspace.cleanup import clean

    return CommandOutput(clean(open_workspace(), dry_run=dry_run), _print_clean_result)


def _print_copy_result(result: "WorkspaceCopyResult") -> None:
    click.echo(
        "\n".join([f"Copied {format_count(result.files, 'file')} to '{result.folder}'.", *result.problems])
    )


def _print_export_result(result: "LedgerExportResult") -> None:
    click.echo(f"Wrote {sum(result.rows.values()):,} rows of {len(result.rows)} tables to {result.folder}.")


def _print_clean_result(result: "CleanResult") -> None:
    verb = "Would remove" if result.dry_run else "Removed"
    click.echo(f"{verb} {format_count(result.files, 'file')}, of {result.bytes / 1e6:,.1f} MB.")
