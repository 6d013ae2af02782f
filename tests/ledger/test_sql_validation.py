import duckdb
import pytest

from engine import api
from ledger.sql_validation import require_read_only

LOGGING = "enable_logging(storage = 'file', storage_path = '{objects}/logs')"
PROFILING = "enable_profiling(format = 'json', save_location = '{objects}/profile.json')"


def read_directory_contents(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.mark.parametrize(
    "query",
    [
        "COPY sources TO '{objects}/out.csv'",
        "WITH written AS (COPY sources TO '{objects}/out.csv') FROM written",
        "WITH gone AS (DELETE FROM sources RETURNING *) FROM gone",
        "ATTACH '{objects}/other.duckdb'",
        "EXPORT DATABASE '{objects}/dump'",
        "SET log_query_path = '{objects}/log'",
        "PRAGMA enable_profiling",
        "CALL checkpoint()",
        "INSTALL '{objects}/missing.duckdb_extension'",
        "SELECT 1; SELECT 2",
        "CREATE TEMP SEQUENCE counter",
        "SELECT nextval('counter')",
        "FROM checkpoint()",
        "FROM force_checkpoint()",
        f"FROM {LOGGING}",
        f"FROM {PROFILING}",
        f"SELECT (SELECT count(*) FROM system.main.{LOGGING.replace('enable', 'ENABLE')})",
        f"FROM query($$FROM {LOGGING}$$)",
        f"FROM json_execute_serialized_sql(json_serialize_sql($$FROM {LOGGING}$$))",
        f"SUMMARIZE FROM {LOGGING}",
    ],
)
def test_sql_with_side_effects_is_rejected_and_writes_nothing(workspace_fixture, monkeypatch, query):
    monkeypatch.chdir(workspace_fixture.directory)
    before = read_directory_contents(workspace_fixture.directory)
    # Older DuckDB versions reject some of these queries as syntax errors.
    with pytest.raises(api.InputError, match=r"Only reading|syntax error"):
        workspace_fixture.run_sql(query.format(objects=workspace_fixture.ws.store.root))
    assert read_directory_contents(workspace_fixture.directory) == before


def test_read_only_sql_is_allowed(workspace_fixture):
    before = read_directory_contents(workspace_fixture.directory)
    assert {"name": "best_parts"} in workspace_fixture.run_sql("SHOW TABLES")
    assert workspace_fixture.run_sql("DESCRIBE findings")[0]["column_name"] == "number"
    assert workspace_fixture.run_sql(
        "SELECT 'checkpoint()' AS type FROM range(1), unnest([1]) UNION FROM (VALUES ('X_NODE'))"
    )
    assert workspace_fixture.run_sql("WITH RECURSIVE n(i) AS (SELECT 1 UNION SELECT 1 FROM n) FROM n;") == [
        {"i": 1}
    ]
    assert workspace_fixture.count_rows(
        f"read_parquet('{workspace_fixture.ws.store.root}/*.parquet', union_by_name = true)"
    )
    assert workspace_fixture.run_sql("SELECT current_setting('temp_directory') AS spills_to") == [
        {"spills_to": ""}
    ]
    assert read_directory_contents(workspace_fixture.directory) == before


@pytest.mark.parametrize("config", [{}, {"storage_compatibility_version": "v1.2.0"}])
def test_copy_inside_select_is_rejected_whether_or_not_duckdb_serializes_it(config):
    with duckdb.connect(config=config) as connection, pytest.raises((api.InputError, duckdb.ParserException)):
        require_read_only(connection, "WITH written AS (COPY (SELECT 1) TO 'out.csv') FROM written")
