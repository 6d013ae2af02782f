import csv
import io
import json
from datetime import date
from decimal import Decimal

import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from engine import api
from engine.cli import main
from engine.operations.query_exports import export_findings, export_query, export_sql
from ledger import store
from tests.ledger.test_sql_validation import read_directory_contents
from tests.support import toy

TYPED_QUERY = "SELECT -1 n, -0.1::DOUBLE n, 1.50 d, DATE '2026-01-02' AS day, [1] l, true b, NULL::TEXT t"


@pytest.fixture
def workspace_cli(workspace_fixture, cli, monkeypatch):
    monkeypatch.chdir(workspace_fixture.ws.root)
    return cli


def read_csv(data):
    return list(csv.reader(io.StringIO(data.decode(), newline="")))


def test_all_formats_hold_the_same_row(workspace_fixture, workspace_cli):
    for suffix in ("csv", "json", "PARQUET"):
        assert (
            workspace_cli("ledger", "sql", TYPED_QUERY, "--out", f"new/rows.{suffix}", "--json")["rows"] == 1
        )
    directory = workspace_fixture.ws.root / "new"
    assert read_csv((directory / "rows.csv").read_bytes()) == [
        ["n", "n_1", "d", "day", "l", "b", "t"],
        ["-1", "-0.1", "1.5", "2026-01-02", "[1]", "true", ""],
    ]
    assert json.loads((directory / "rows.json").read_text()) == workspace_cli(
        "ledger", "sql", TYPED_QUERY, "--json"
    )
    table = pq.read_table(directory / "rows.PARQUET")
    assert list(table.to_pylist()[0].values()) == [
        -1,
        -0.1,
        Decimal("1.50"),
        date(2026, 1, 2),
        [1],
        True,
        None,
    ]
    assert (table.schema.field("n").type, table.schema.field("t").type) == ("int32", "string")


def test_empty_result_keeps_its_columns(workspace_fixture, workspace_cli):
    export_query(workspace_fixture.ws, "best", out="best.parquet")
    assert pq.read_schema("best.parquet").names == ["part", "score", "component", "submission"]
    assert (
        workspace_cli("ledger", "query", "best", "--format", "csv").stdout.strip()
        == "part,score,component,submission"
    )
    header = workspace_cli("findings", "search", "nothing", "--format", "csv").stdout.strip()
    assert header == "number,revision,text,evidence,retracted,reason,drafted"


def test_csv_escapes_spreadsheet_formulas(workspace_fixture, workspace_cli):
    formula_texts = ["=1+1", "+1", "-0.5", "@A1", "\tx", "\rx"]
    for text in (*formula_texts, 'a, "b"\né=1'):
        api.add_finding(workspace_fixture.ws, text, ["model"])
    rows = read_csv(workspace_cli("findings", "list", "--format", "csv").stdout_bytes)
    assert [row[2] for row in rows[1:]] == [*(f"'{text}" for text in formula_texts), 'a, "b"\né=1']
    assert workspace_cli("ledger", "sql", 'SELECT -2 AS "=x"', "--format", "csv").stdout.split() == [
        "'=x",
        "-2",
    ]
    assert json.loads(workspace_cli("findings", "list", "--format", "json").stdout) == workspace_cli(
        "findings", "list", "--json"
    )
    export_findings(workspace_fixture.ws, "some.parquet", "=1")
    assert pq.read_table("some.parquet")["text"].to_pylist() == ["=1+1", 'a, "b"\né=1']


def test_export_replaces_only_an_earlier_export(workspace_fixture, workspace_cli):
    root, zip_path = workspace_fixture.ws.root, workspace_fixture.import_submission("v1")
    stored = next(workspace_fixture.ws.store.root.glob("*.parquet"))
    (root / "link.parquet").symlink_to(stored)
    (root / "directory.csv").mkdir()
    (root / "notes.txt").write_text("mine")
    for suffix in ("csv", "json", "parquet"):
        (root / f"zip.{suffix}").write_bytes(zip_path.read_bytes())
    toy.write_json(root / "scores.json", {"score_combined": 0.5})
    rejected_paths = {
        "csv": [
            "ledger.duckdb",
            "ledger.duckdb.wal",
            "engine.toml",
            "sub/engine.toml",
            "notes.txt",
            zip_path,
        ],
        "json": ["track.json", "scores.json", "zip.json", "../kit/detection_test_frame_ids.json", "new.csv"],
        "parquet": [stored, "link.parquet", "zip.parquet", "cache/new.parquet"],
        None: ["zip.csv", "directory.csv", "objects/new.csv", "new.txt"],
    }
    contents_before = read_directory_contents(workspace_fixture.directory)
    for format_name, paths in rejected_paths.items():
        for path in paths:
            with pytest.raises(api.InputError):
                export_sql(workspace_fixture.ws, "SELECT 1", path, format=format_name)
    assert read_directory_contents(workspace_fixture.directory) == contents_before
    for suffix in ("csv", "json", "parquet"):
        counts = [
            export_sql(workspace_fixture.ws, f"FROM range({n})", f"rows.{suffix}").rows for n in (0, 1, 2)
        ]
        assert counts == [0, 1, 2]


def test_failed_export_keeps_the_earlier_file(workspace_fixture, workspace_cli, monkeypatch):
    export_sql(workspace_fixture.ws, "SELECT 1", "rows.parquet")
    contents_before = read_directory_contents(workspace_fixture.directory)
    for query, cause in (("SELECT error('late')", "late"), ("SELECT INTERVAL 1 DAY", "Cast it")):
        assert cause in workspace_cli("ledger", "sql", query, "--out", "rows.parquet", status=1).stderr

    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(store, "publish_file", raise_disk_full)
    assert "No space" in workspace_cli("ledger", "sql", "SELECT 2", "--out", "rows.parquet", status=1).stderr
    assert read_directory_contents(workspace_fixture.directory) == contents_before


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--format", "parquet"], "Add --out"),
        (["--format", "table", "--out", "rows.csv"], "for the terminal"),
        (["--format", "csv", "--json"], "Give one"),
    ],
)
def test_conflicting_options_are_a_usage_error(workspace_fixture, options, cause):
    result = CliRunner().invoke(main, ["-C", str(workspace_fixture.ws.root), "findings", "list", *options])
    assert (result.exit_code, cause in result.stderr) == (2, True)
