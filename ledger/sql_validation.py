"""Rejection of SQL that could write. `read_only` protects the ledger's file, but not the object store."""

import json
import re
from typing import Any

import duckdb

from guards.errors import InputError

# These are allowlists: a SELECT can have a COPY in its WITH clause, `query()` runs unvalidated text, and a
# later DuckDB may add other statements with side effects.
_TABLE_FUNCTIONS = re.compile(
    r"range|generate_series|repeat|unnest|json_each|json_tree|lineage_of|glob|sniff_csv"
    r"|read_(parquet|blob|text|csv|csv_auto|json|json_auto)|(parquet|duckdb|pragma)_\w+"
)
_QUERY_NODES = {"SELECT_NODE", "SET_OPERATION_NODE", "RECURSIVE_CTE_NODE", "CTE_NODE"}
_SCALARS_WITH_SIDE_EFFECTS = {"nextval", "setval", "write_log", "json_serialize_plan"}
_READ_ONLY_MESSAGE = "Only reading is allowed here."


def require_read_only(connection: duckdb.DuckDBPyConnection, query: str) -> None:
    statements = connection.extract_statements(query)
    if len(statements) != 1 or statements[0].type != duckdb.StatementType.SELECT:
        raise InputError(f"{_READ_ONLY_MESSAGE} Give one SELECT statement.")
    ((tree,),) = connection.execute("SELECT json_serialize_sql(?::VARCHAR)", [query]).fetchall()
    try:
        json.loads(tree, object_hook=_check_node)
    except RecursionError as error:
        raise InputError("The query is nested too deeply to be checked. Simplify it.") from error


def _check_node(node: dict[str, Any]) -> dict[str, Any]:
    kind = node["type"] if isinstance(node.get("type"), str) else ""
    if node.get("error") is True or (kind.endswith("_NODE") and kind not in _QUERY_NODES):
        raise InputError(f"{_READ_ONLY_MESSAGE} Give one SELECT statement, with no other kind inside it.")
    is_table = kind == "TABLE_FUNCTION"
    name = (node["function"] if is_table else node).get("function_name", "").lower()
    if name in _SCALARS_WITH_SIDE_EFFECTS or (is_table and not _TABLE_FUNCTIONS.fullmatch(name)):
        raise InputError(f"{_READ_ONLY_MESSAGE} {name}() is not known to only read, so leave it out.")
    return node
