"""Export of query results to a file. The engine writes the file, and replaces only an earlier export."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from engine.operations.ledger_records import get_query_sql, search_findings
from engine.workspace.outputs import OutputKind, check_output_file, write_output
from engine.workspace.workspace import Workspace
from guards.errors import InputError, suggest_closest_match
from ledger.queries import run_query
from ledger.row_formats import ROW_ENCODERS, EncodedRows

_FINDINGS_SQL = (
    "SELECT number, revision, text, evidence::VARCHAR[] AS evidence, retracted, reason, drafted "
    "FROM current_findings WHERE {} ORDER BY number"
)


class RowExportResult(msgspec.Struct, frozen=True):
    file: str
    format: str
    rows: int


def export_sql(
    workspace: Workspace, query: str, out: str | Path, *, format: str | None = None
) -> RowExportResult:
    """Write the rows of `query` to `out`. `format` is csv, json or parquet. Default: the suffix of `out`."""
    path = Path(out)
    format_name = _resolve_format(path, format)
    check_output_file(path, OutputKind.ROWS)
    encoded = encode_rows(workspace, query, format_name)
    write_output(path, encoded.data, OutputKind.ROWS)
    return RowExportResult(str(out), format_name, encoded.row_count)


def export_query(
    workspace: Workspace,
    name: str,
    argument: str | None = None,
    *,
    out: str | Path,
    format: str | None = None,
) -> RowExportResult:
    query = get_query_sql(workspace, name, argument)
    return export_sql(workspace, query, out, format=format)


def export_findings(
    workspace: Workspace,
    out: str | Path,
    words: str | Sequence[str] | None = None,
    *,
    format: str | None = None,
) -> RowExportResult:
    """Write all findings to `out`, or only those that contain all of `words`."""
    return export_sql(workspace, get_findings_sql(workspace, words), out, format=format)


def get_findings_sql(workspace: Workspace, words: str | Sequence[str] | None = None) -> str:
    if words is None:
        return _FINDINGS_SQL.format("true")
    return _FINDINGS_SQL.format(
        f"number IN {[finding.number for finding in search_findings(workspace, words)]}"
    )


def encode_rows(workspace: Workspace, query: str, format: str) -> EncodedRows:
    return run_query(workspace.database, workspace.store, workspace.track, query, ROW_ENCODERS[format])


def _resolve_format(out: Path, requested: str | None) -> str:
    suffix = out.suffix.lower().removeprefix(".")
    if requested is None and suffix not in ROW_ENCODERS:
        raise InputError(
            f"Cannot infer the format of {out}. End it in .csv, .json or .parquet, or give --format."
        )
    if requested is not None and requested not in ROW_ENCODERS:
        raise InputError(
            f"'{requested}' is not a supported file format. {suggest_closest_match(requested, ROW_ENCODERS)}"
        )
    if requested and requested != suffix and suffix in (*ROW_ENCODERS, "zip"):
        raise InputError(
            f"The suffix of {out} does not match the format {requested}. End it in .{requested}."
        )
    return requested or suffix
