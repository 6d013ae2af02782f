"""Execution of user SQL, restricted to reading the ledger and its components."""

import glob
import json
import os
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import duckdb

from guards.errors import InputError
from guards.score_formula import ReportedScore, derive_realism_score
from guards.track import FRAMES, Track
from ledger.database import Database
from ledger.reported_scores import make_reported_score
from ledger.sql_validation import require_read_only
from ledger.store import Store
from ledger.transaction import as_json

_ROW_ALIAS = "(row)"
_EMPTY_BOXES_QUERY = (
    "SELECT NULL::VARCHAR AS component, NULL::VARCHAR AS frame_id, NULL::VARCHAR AS class, "
    + "".join(
        f"NULL::DOUBLE AS {name}, " for name in ("x", "y", "z", "length", "width", "height", "yaw", "score")
    )
    + "NULL::VARCHAR AS derived_from, false AS appended WHERE false"
)
_BOXES_QUERY = (
    "SELECT components.id AS component, stored.* EXCLUDE (filename) "
    "FROM read_parquet(getvariable('box_files'), filename = true, hive_partitioning = false) AS stored "
    "JOIN components ON components.object = parse_filename(stored.filename)"
)


def run_query[T](
    database: Database, store: Store, track: Track, query: str, fetch: Callable[[duckdb.DuckDBPyRelation], T]
) -> T:
    """Run `query`, and return `fetch` applied to its result. Duplicate columns are renamed."""
    with database.connect_isolated() as connection:
        if "boxes" in query.lower():  # the view verifies and opens files, which is slow and rarely needed
            _add_boxes_view(connection, store)
        _set_realism_variable(connection, track)
        connection.execute("SET temp_directory = ''")  # or a large sort would spill to disk
        # `read_only` alone would still let a statement write other files.
        store_directory = f"{store.root}{os.sep}"
        connection.execute("SET allowed_directories = ?", [[store_directory, glob.escape(store_directory)]])
        connection.execute("SET enable_external_access = false; SET lock_configuration = true")
        try:
            require_read_only(connection, query)
            result = connection.sql(query).set_alias(_ROW_ALIAS).project("*")
            # Run on another thread, since DuckDB does not always check for Ctrl-C.
            with ThreadPoolExecutor(1) as pool:
                try:
                    return pool.submit(fetch, result).result()
                finally:
                    connection.interrupt()
        except duckdb.Error as error:
            raise InputError(f"{error}\n`engine ledger sql 'SHOW TABLES'` lists the tables.") from error


def fetch_json_rows(result: duckdb.DuckDBPyRelation) -> list[dict[str, Any]]:
    """Return the rows as JSON objects. DuckDB converts every column type."""
    rows = result.set_alias(_ROW_ALIAS).project(f'to_json("{_ROW_ALIAS}")').fetchall()
    return [json.loads(row) for (row,) in rows]


def _add_boxes_view(connection: duckdb.DuckDBPyConnection, store: Store) -> None:
    objects = connection.execute("SELECT object FROM components WHERE part <> ?", [FRAMES]).fetchall()
    # Escaped, because `read_parquet` expands globs.
    patterns = [glob.escape(str(store.get_verified_path(name))) for (name,) in objects]
    connection.execute("SET VARIABLE box_files = ?", [patterns])
    connection.execute(f"CREATE TEMP VIEW boxes AS {_BOXES_QUERY if objects else _EMPTY_BOXES_QUERY}")


def _set_realism_variable(connection: duckdb.DuckDBPyConnection, track: Track) -> None:
    """Pass each upload's realism score to the view `part_scores`, so that SQL need not repeat the formula."""
    scores_by_upload: dict[int, dict[str, ReportedScore]] = defaultdict(dict)
    for upload_id, metric, value, decimals in connection.execute(
        "SELECT upload_id, metric, value, decimals FROM measurements WHERE part = ?", [FRAMES]
    ).fetchall():
        scores_by_upload[upload_id][metric] = make_reported_score(value, decimals)
    rows = [
        {"id": upload_id, **realism._asdict()}
        for upload_id, scores in scores_by_upload.items()
        if (realism := derive_realism_score(track, scores))
    ]
    connection.execute("SET VARIABLE realism = ?", [as_json(rows)])
