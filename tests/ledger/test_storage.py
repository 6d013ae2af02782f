import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import duckdb
import pytest

from engine import api
from guards.errors import LedgerError
from ledger import database, migration


def corrupt_file(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def test_object_is_synced_before_its_row_commits(workspace_fixture, monkeypatch):
    synced, durable = set(), []
    insert, objects = database.Transaction.insert_rows, workspace_fixture.ws.store.root

    def check_and_insert(self, table, rows, **options):
        object_paths = [objects / row["object"] for row in rows if "object" in row]
        durable.extend({path.stat().st_ino, objects.stat().st_ino} <= synced for path in object_paths)
        insert(self, table, rows, **options)

    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(database.Transaction, "insert_rows", check_and_insert)
    workspace_fixture.build_recipe()
    assert durable == [True] * 5


def test_failed_transaction_is_rolled_back(workspace_fixture):
    def interrupt_transaction():
        with workspace_fixture.ws.database.write() as ledger:
            ledger.append_rows("supersessions", [{"kind": "source", "record_id": 1, "reason": "x"}])
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupt_transaction()
    assert workspace_fixture.count_rows("supersessions") == 0


def test_corrupt_object_is_detected_on_read_and_by_check(workspace_fixture, cli):
    workspace_fixture.build_recipe(name="v1")
    assert cli("-C", workspace_fixture.ws.root, "ledger", "check", "--json")["ok"]
    corrupt_file(
        workspace_fixture.ws.store.root
        / workspace_fixture.ws.load_history().get_submission("v1").parts["Car"].object
    )
    with pytest.raises(LedgerError, match="changed since it was recorded"):
        api.export(workspace_fixture.ws, "v1")
    (problem,) = cli("-C", workspace_fixture.ws.root, "ledger", "check", "--json", status=1)["problems"]
    assert "Car of submission v1" in problem
    workspace_fixture.build_recipe(name="v1")
    assert api.check(workspace_fixture.ws).ok


def test_newer_schema_is_rejected_and_older_schema_is_migrated(workspace_fixture, monkeypatch):
    released_migrations = migration.load_migrations()
    with monkeypatch.context() as patch:
        patch.setattr(
            migration,
            "load_migrations",
            lambda: [*released_migrations, ("next.sql", "CREATE TABLE later (x INT)")],
        )
        assert (workspace_fixture.count_rows("later"), workspace_fixture.count_rows("sources")) == (0, 4)
        assert workspace_fixture.count_rows("schema_migrations") == len(released_migrations) + 1
    with pytest.raises(LedgerError, match="Upgrade the engine"):
        api.status(workspace_fixture.ws)


def test_read_leaves_file_unchanged_and_storage_version_is_pinned(workspace_fixture):
    before = workspace_fixture.ws.database.path.read_bytes()
    api.status(workspace_fixture.ws)
    assert workspace_fixture.ws.database.path.read_bytes() == before
    with duckdb.connect(workspace_fixture.ws.database.path, read_only=True) as connection:
        tags = connection.sql(
            "SELECT tags FROM duckdb_databases() WHERE database_name = 'ledger'"
        ).fetchall()[0][0]
    assert tags["storage_version"].startswith("v1.2")


def test_locked_ledger_is_retried_and_timeout_names_process(workspace_fixture, monkeypatch):
    lock_script = "import duckdb, sys; c = duckdb.connect(sys.argv[1]); print(flush=True); sys.stdin.read()"
    command = [sys.executable, "-c", lock_script, workspace_fixture.ws.database.path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as lock_owner:
        lock_owner.stdout.readline()
        with monkeypatch.context() as patch:
            patch.setattr(database, "LOCK_TIMEOUT_S", 0.1)
            with pytest.raises(LedgerError, match=f"PID {lock_owner.pid}"):
                api.status(workspace_fixture.ws)
        with ThreadPoolExecutor() as pool:
            future = pool.submit(api.status, workspace_fixture.ws)
            lock_owner.stdin.close()
            assert future.result().team == "Toy team"


def test_concurrent_threads_can_write(workspace_fixture):
    with ThreadPoolExecutor(4) as pool:
        numbers = [
            finding.number
            for finding in pool.map(lambda n: api.add_finding(workspace_fixture.ws, f"note {n}"), range(8))
        ]
    assert sorted(numbers) == list(range(1, 9))


def test_moved_workspace_builds_without_original_inputs(workspace_fixture, tmp_path_factory):
    expected = workspace_fixture.build_recipe().sha256
    moved = tmp_path_factory.mktemp("elsewhere")
    shutil.move(workspace_fixture.ws.root, moved)
    shutil.rmtree(moved / "ws/cache")
    shutil.rmtree(workspace_fixture.directory)
    assert type(workspace_fixture)(moved).build_recipe().sha256 == expected


def test_sql_reads_components(workspace_fixture):
    result = workspace_fixture.build_recipe()
    rows = workspace_fixture.run_sql("SELECT component, class, count(*) AS n FROM boxes GROUP BY ALL")
    assert {row["class"]: (row["component"], row["n"]) for row in rows} == {
        name: (part.component, part.size) for name, part in result.parts.items() if name != "frames"
    }


@pytest.mark.parametrize(
    "query",
    [
        "DELETE FROM sources",
        "SELECT 1; DROP TABLE sources",
        "COPY sources TO '{objects}/out.csv'",
        "EXPLAIN ANALYZE COPY sources TO '{objects}/out.csv'",
        "SELECT * FROM read_text('{root}/engine.toml')",
        "SET enable_external_access = true",
        "SELEKT",
    ],
)
def test_sql_can_only_read_the_ledger(workspace_fixture, query):
    with pytest.raises(api.InputError):
        workspace_fixture.run_sql(
            query.format(root=workspace_fixture.ws.root, objects=workspace_fixture.ws.store.root)
        )
    assert workspace_fixture.count_rows("sources") == 4
    assert not list(workspace_fixture.ws.root.rglob("*.csv"))


def test_findings_are_corrected_and_retracted_but_never_erased(workspace_fixture):
    text = "'); DROP TABLE findings; -- [bold]"
    assert api.add_finding(workspace_fixture.ws, text, ["model"]).number == 1
    api.correct_finding(workspace_fixture.ws, 1, "second wording", "unclear")
    api.retract_finding(workspace_fixture.ws, 1, "wrong")
    (finding,) = api.list_findings(workspace_fixture.ws)
    assert (finding.text, finding.evidence, finding.retracted) == ("second wording", ["model"], True)
    assert workspace_fixture.run_sql("SELECT text FROM findings WHERE revision = 1") == [{"text": text}]
    with pytest.raises(api.InputError, match="Did you mean 'model'"):
        api.add_finding(workspace_fixture.ws, "note", ["modle"])
