"""The `--format` and `--out` options of commands that return rows."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from engine.cli.framework import PATH, CommandOutput

if TYPE_CHECKING:
    from engine.workspace.workspace import Workspace


def add_output_options(function: Callable[..., CommandOutput]) -> Callable[..., CommandOutput]:
    format_option = click.option(
        "--format",
        "format_name",
        type=click.Choice(["table", "csv", "json", "parquet"], case_sensitive=False),
        help="Default: inferred from the suffix of --out, otherwise table.",
    )
    return format_option(click.option("--out", type=PATH, help="Write the rows to this file.")(function))


def export_rows_if_requested(
    workspace: "Workspace", get_sql: Callable[[], str], format_name: str | None, out: Path | None
) -> CommandOutput | None:
    """Export the query's rows as `format_name` and `out` specify. Return None for the default output."""
    from engine.operations.query_exports import encode_rows, export_sql

    as_json = click.get_current_context().params["as_json"]
    if out is not None:
        if format_name == "table":
            raise click.UsageError(
                "--format table is only for the terminal. With --out, choose csv, json or parquet."
            )
        result = export_sql(workspace, get_sql(), out, format=format_name)
        return CommandOutput(
            result, lambda _: click.echo(f"Wrote {out} ({result.format}). Rows: {result.rows:,}")
        )
    if format_name == "parquet":
        raise click.UsageError("--format parquet requires a file. Add --out FILE.")
    if as_json and format_name not in (None, "json"):
        raise click.UsageError(f"--json and --format {format_name} conflict. Give one of them.")
    if as_json or format_name is None or format_name == "table":
        return None
    return CommandOutput(
        encode_rows(workspace, get_sql(), format_name).data, lambda data: click.echo(data, nl=False)
    )
