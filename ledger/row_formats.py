"""Encoders of a query result as CSV, JSON or Parquet."""

import csv
import io
from collections.abc import Callable
from typing import Any, NamedTuple

import duckdb
import msgspec

from guards.errors import InputError
from ledger.queries import fetch_json_rows
from ledger.transaction import as_json

_SPREADSHEET_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


class EncodedRows(NamedTuple):
    data: bytes
    row_count: int


def _to_csv(result: duckdb.DuckDBPyRelation) -> EncodedRows:
    rows, text = fetch_json_rows(result), io.StringIO()
    csv.writer(text).writerows(
        map(_format_cell, row) for row in (result.columns, *(record.values() for record in rows))
    )
    return EncodedRows(text.getvalue().encode(), len(rows))


def _format_cell(value: Any) -> Any:
    if isinstance(value, str):
        return f"'{value}" if value.startswith(_SPREADSHEET_FORMULA_PREFIXES) else value
    return as_json(value) if isinstance(value, bool | list | dict) else value


def _to_json(result: duckdb.DuckDBPyRelation) -> EncodedRows:
    rows = fetch_json_rows(result)
    return EncodedRows(msgspec.json.format(msgspec.json.encode(rows)) + b"\n", len(rows))


def _to_parquet(result: duckdb.DuckDBPyRelation) -> EncodedRows:
    import pyarrow as pa
    import pyarrow.parquet as pq

    table, sink = result.to_arrow_table(), io.BytesIO()
    try:
        pq.write_table(table, sink)
    except pa.ArrowException as error:
        raise InputError(f"Parquet cannot hold a column: {error}. Cast it, as in x::VARCHAR.") from error
    return EncodedRows(sink.getvalue(), table.num_rows)


ROW_ENCODERS: dict[str, Callable[[duckdb.DuckDBPyRelation], EncodedRows]] = {
    "csv": _to_csv,
    "json": _to_json,
    "parquet": _to_parquet,
}
