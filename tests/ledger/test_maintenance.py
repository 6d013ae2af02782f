import json
import os
import random
import shlex
import shutil

import duckdb
import pytest

from engine import api
from engine.workspace.output_directories import create_output_directory
from guards.errors import LedgerError
from ledger import migration
from tests.ledger import released
from tests.ledger.test_storage import corrupt_file
from tests.support import toy
from tests.support.workspace import MULTI_STAGE_RECIPE, make_scores


def test_failed_migration_changes_nothing_and_successful_one_keeps_backup(workspace_fixture, monkeypatch):
    before, released_migrations = workspace_fixture.ws.database.path.read_bytes(), migration.load_migrations()
    monkeypatch.setattr(
        migration,
        "load_migrations",
        lambda: [*released_migrations, ("a", "DELETE FROM sources"), ("b", "NONSENSE")],
    )
    with pytest.raises(LedgerError, match="NONSENSE"):
        api.status(workspace_fixture.ws)
    assert workspace_fixture.ws.database.path.read_bytes() == before
    monkeypatch.setattr(
        migration, "load_migrations", lambda: [*released_migrations, ("a", "CREATE TABLE later (x INT)")]
    )
    assert workspace_fixture.count_rows("later") == 0
    assert [path.read_bytes() for path in workspace_fixture.ws.root.glob("backups/*")] == [before]
    assert not [*workspace_fixture.ws.root.glob(".*")]


@pytest.fixture
def populated_workspace(workspace_fixture):
    workspace_fixture.import_submission("old")
    workspace_fixture.record_scores("old", make_scores())
    workspace_fixture.build_recipe(MULTI_STAGE_RECIPE, name="new")
    directory = toy.write_clouds(workspace_fixture.ws.root / "town", toy.make_synthetic_frames(3))
    api.import_synthetic(workspace_fixture.ws, directory, "town", in_place=True)
    return workspace_fixture


def get_object_path(workspace_fixture, submission, part):
    return (
        workspace_fixture.ws.store.root
        / workspace_fixture.ws.load_history().get_submission(submission).parts[part].object
    )


def test_check_lists_affected_submissions_and_working_remedies(populated_workspace, cli):
    source = populated_workspace.run_sql("SELECT object FROM source_files WHERE key = 'plain/Van'")[0][
        "object"
    ]
    corrupt_file(populated_workspace.ws.root / "town/0002.bin")
    with pytest.raises(api.Refusal, match="has moved or changed"):
        populated_workspace.build_recipe('base = "old"\n[frames]\nsource = "town"')
    for path in (
        populated_workspace.ws.store.root / source,
        get_object_path(populated_workspace, "old", "Car"),
        get_object_path(populated_workspace, "new", "Car"),
    ):
        corrupt_file(path)
    damage_by_content = {damage.holds[-1]: damage for damage in api.check(populated_workspace.ws).damaged}
    assert damage_by_content["source town"].remedy.startswith("It cannot be rebuilt")
    assert damage_by_content["source model"].affects == ["new"]
    assert (
        damage_by_content["Car of submission old"].affects,
        damage_by_content["Car of submission new"].affects,
    ) == (
        ["old"],
        ["new"],
    )
    assert "build the recipe of 'new' again" in damage_by_content["Car of submission new"].remedy

    cli(
        "-C",
        populated_workspace.ws.root,
        *shlex.split(damage_by_content["Car of submission old"].remedy.split("`")[1])[1:],
    )
    api.import_detections(populated_workspace.ws, populated_workspace.directory / "model.json", "model")
    populated_workspace.build_recipe(
        populated_workspace.run_sql("SELECT recipe_text FROM submissions WHERE name = 'new'")[0][
            "recipe_text"
        ]
    )
    assert [damage.holds for damage in api.check(populated_workspace.ws).damaged] == [["source town"]]


def test_component_is_repaired_when_parquet_encoding_differs(populated_workspace, monkeypatch):
    from ledger import tables

    for submission in ("old", "new"):
        get_object_path(populated_workspace, submission, "Car").unlink()
    encode = tables._encode_table
    monkeypatch.setattr(
        tables, "_encode_table", lambda table, **options: encode(table, **options | {"compression": "gzip"})
    )
    api.import_submission(populated_workspace.ws, populated_workspace.directory / "file0.zip", "old")
    api.import_submission(
        populated_workspace.ws, populated_workspace.ws.root / "submissions/new.zip", "unmarked"
    )
    assert [damage.affects for damage in api.check(populated_workspace.ws).damaged] == [["new", "unmarked"]]
    assert populated_workspace.build_recipe(MULTI_STAGE_RECIPE).parts["Car"].derived
    assert api.check(populated_workspace.ws).ok
    assert populated_workspace.run_sql("SELECT * FROM boxes WHERE derived_from = 'Person'")


def test_corrupt_ledger_fails_check_backup_and_restore(populated_workspace):
    api.add_finding(populated_workspace.ws, random.Random(0).randbytes(2_000_000).hex())
    data = bytearray(populated_workspace.ws.database.path.read_bytes())
    with populated_workspace.ws.database.connect_isolated() as connection:
        query = "SELECT max(list_max(additional_block_ids)) FROM pragma_storage_info('findings')"
        [(block,)] = connection.execute(query).fetchall()
    data[3 * 4096 + block * 262_144 + 100] ^= 1  # past the headers, in the last block of that text
    populated_workspace.ws.database.path.write_bytes(data)
    assert api.status(populated_workspace.ws).best
    copy = populated_workspace.directory / "copy"
    for operation in (api.check, lambda ws: api.backup(ws, copy), lambda ws: api.restore(ws.root, copy)):
        with pytest.raises(LedgerError, match=r"ws/ledger.duckdb.*checksum.*engine ledger restore"):
            operation(populated_workspace.ws)
    assert not copy.exists()


def test_sql_rejects_corrupt_box_files(populated_workspace):
    assert populated_workspace.run_sql("SELECT sum(length) AS metres FROM boxes")[0]["metres"] > 0
    corrupt_file(get_object_path(populated_workspace, "new", "Car"))
    with pytest.raises(LedgerError, match="changed since it was recorded"):
        populated_workspace.run_sql("SELECT sum(length) FROM boxes")


def test_check_names_superseded_source_needed_for_rebuild(populated_workspace):
    api.supersede(populated_workspace.ws, "source", "model", "retrained")
    api.import_detections(
        populated_workspace.ws,
        toy.write_json(populated_workspace.make_path(".json"), toy.make_predictions(5)),
        "model",
    )
    corrupt_file(get_object_path(populated_workspace, "new", "Car"))
    (damage,) = api.check(populated_workspace.ws).damaged
    assert "It read 'model', since superseded" in damage.remedy
    assert "its zip" not in damage.remedy
    notes = api.import_submission(
        populated_workspace.ws, populated_workspace.ws.root / "submissions/new.zip", "again"
    ).notes
    assert "The stored Car is still damaged" in notes[-1]
    api.import_detections(populated_workspace.ws, populated_workspace.directory / "model.json", "earlier")
    populated_workspace.build_recipe(MULTI_STAGE_RECIPE.replace('"model"', '"earlier"'))
    assert api.check(populated_workspace.ws).ok


def test_restore_into_new_workspace_lists_missing_records(populated_workspace, cli):
    api.backup(populated_workspace.ws, populated_workspace.directory / "backup")
    new = api.init(populated_workspace.directory / "new", populated_workspace.directory / "kit", "Team")
    output = cli("ledger", "restore", populated_workspace.directory / "backup", new.root, status=1).stdout
    assert "2 submissions, 1 upload. To recover them, restore to a new directory" in output


def test_restored_workspace_builds_identical_zip(populated_workspace, cli):
    (populated_workspace.ws.root / "recipes/old").mkdir(parents=True)
    for name in ("recipes/old/idea.toml", "town/labels.csv"):
        (populated_workspace.ws.root / name).write_text("user content")
    final = api.build(populated_workspace.ws, "final")
    backup_result = cli(
        "-C",
        populated_workspace.ws.root,
        "ledger",
        "backup",
        populated_workspace.directory / "plain",
        "--json",
    )
    assert "3 frames of datasets" in backup_result["notes"][0]
    api.backup(populated_workspace.ws, populated_workspace.directory / "full", datasets=True)
    shutil.rmtree(populated_workspace.ws.root)
    assert (
        "Their directories are missing"
        in api.restore(
            populated_workspace.directory / "plain", populated_workspace.directory / "partial"
        ).notes[0]
    )
    cli("ledger", "restore", populated_workspace.directory / "full", populated_workspace.ws.root)
    assert api.check(populated_workspace.ws).ok
    for name in ("engine.toml", "track.json", "recipes/old/idea.toml", "town/labels.csv"):
        (populated_workspace.ws.root / name).unlink()
    assert api.restore(populated_workspace.directory / "full", populated_workspace.ws.root).files == 4
    assert len(api.check(api.Workspace(populated_workspace.directory / "partial")).problems) == 1
    assert api.build(populated_workspace.ws, "final").sha256 == final.sha256
    with pytest.raises(api.InputError, match="not an empty directory"):
        api.backup(populated_workspace.ws, populated_workspace.directory / "full")


def test_restore_into_workspace_repairs_files_and_keeps_later_records(populated_workspace):
    api.backup(populated_workspace.ws, backup := populated_workspace.directory / "backup", datasets=True)
    populated_workspace.record_scores("new", make_scores(car=0.7, distances=(2.2, 0.001, 1.2, 0.5)))
    corrupt_file(get_object_path(populated_workspace, "new", "Car"))
    corrupt_file(populated_workspace.ws.root / "town/0001.bin")
    (populated_workspace.ws.root / "town/0002.bin").unlink()
    assert "lacks" in api.backup(populated_workspace.ws, populated_workspace.directory / "second").problems[0]
    restored = api.restore(backup, populated_workspace.ws.root)
    assert (restored.files, len(restored.problems), populated_workspace.count_rows("uploads")) == (2, 1, 2)
    assert "0001.bin is changed" in restored.problems[0]

    populated_workspace.ws.database.path.unlink()
    populated_workspace.ws.database.log_path.write_bytes(b"of the lost ledger")
    assert "The ledger was missing" in api.restore(backup, populated_workspace.ws.root).notes[0]
    assert (populated_workspace.count_rows("uploads"), populated_workspace.ws.database.log_path.exists()) == (
        1,
        False,
    )


def test_backup_with_corrupt_ledger_still_repairs_files(populated_workspace):
    api.backup(populated_workspace.ws, backup := populated_workspace.directory / "backup")
    (backup / "ledger.duckdb").write_bytes(b"damaged" * 4096)
    get_object_path(populated_workspace, "new", "Car").unlink()
    restored = api.restore(backup, populated_workspace.ws.root)
    assert (restored.files, api.check(populated_workspace.ws).ok) == (1, True)
    assert "could not be read" in restored.problems[0]


def test_backup_from_newer_engine_is_not_reported_as_damaged(populated_workspace):
    api.backup(populated_workspace.ws, backup := populated_workspace.directory / "backup")
    with duckdb.connect(backup / "ledger.duckdb") as connection:
        connection.execute(
            "INSERT INTO schema_migrations SELECT * REPLACE (999 AS version) FROM schema_migrations LIMIT 1"
        )
    (problem,) = api.restore(backup, populated_workspace.ws.root).problems
    assert "may hold other records" in problem
    assert "Upgrade the engine" in problem


def test_restore_does_not_modify_older_backup(tmp_path):
    old, expected = released.extract_first_schema(tmp_path)
    before = {path: path.read_bytes() for path in old.rglob("*") if path.is_file()}
    assert api.restore(old, tmp_path / "new").problems == []
    assert {path: path.read_bytes() for path in old.rglob("*") if path.is_file()} == before
    assert len(api.sql(api.Workspace(tmp_path / "new"), "FROM uploads")) == len(expected["uploads"])


def test_concurrent_commands_cannot_write_same_output_directory(populated_workspace):
    with create_output_directory(populated_workspace.directory / "out") as temporary_path:
        (temporary_path / "half").touch()
        with pytest.raises(api.InputError, match="Another command is writing"):
            api.backup(populated_workspace.ws, populated_workspace.directory / "out")
    assert (populated_workspace.directory / "out/half").exists()


def test_corrupt_fingerprints_are_repaired_by_reimport(workspace_fixture):
    for path in workspace_fixture.ws.store.root.glob("*.u64"):
        corrupt_file(path)
    contents = sorted(damage.holds[0] for damage in api.check(workspace_fixture.ws).damaged)
    assert contents == ["the fingerprints of real", "the fingerprints of test-clouds"]
    with pytest.raises(LedgerError):
        api.import_test_clouds(workspace_fixture.ws, workspace_fixture.directory / "kit")
    api.import_real(workspace_fixture.ws, workspace_fixture.directory / "real", "real")
    assert api.check(workspace_fixture.ws).ok


def test_jsonl_export_contains_every_row(populated_workspace, cli):
    api.add_finding(populated_workspace.ws, 'Two lines,\n"quoted" and é')
    counts = cli(
        "-C",
        populated_workspace.ws.root,
        "ledger",
        "export",
        populated_workspace.directory / "plain",
        "--json",
    )["rows"]
    assert counts.keys() == {row["table_name"] for row in populated_workspace.run_sql("FROM duckdb_tables()")}
    for table in counts:
        lines = (populated_workspace.directory / f"plain/{table}.jsonl").read_bytes().splitlines()
        assert [*map(json.loads, lines)] == populated_workspace.run_sql(f"FROM {table}")
    assert counts["measurements"] == 15


def test_clean_deletes_only_cache_and_old_unreferenced_files(populated_workspace, cli):
    store, root = populated_workspace.ws.store, populated_workspace.ws.root
    orphan, claimed = (
        store.root / store.put_object(data, ".bin") for data in (b"left by a failed build", b"stored again")
    )
    (temporary_path := root / "submissions" / f".{'a' * 32}.partial").write_bytes(b"of a killed build")
    (root / "objects/notes.txt").write_text("user content")
    (root / "cache/notes.txt").write_text("user content")
    for path in root.rglob("*"):
        os.utime(path, (0, 0))
    store.put_object(claimed.read_bytes(), ".bin")
    store.put_object(b"of a running import", ".bin")
    (store.root / f".{'b' * 32}.partial").write_bytes(b"being written")
    before, cached = {*root.rglob("*")}, {*root.glob("cache/*.npz")}

    assert api.clean(populated_workspace.ws, dry_run=True).files == len(cached) + 2 > 5
    assert {*root.rglob("*")} == before
    cli("-C", root, "ledger", "clean")
    assert before - {*root.rglob("*")} == {orphan, temporary_path, *cached}
    assert api.check(populated_workspace.ws).ok
    assert not store.discard_object(claimed.name, unless_claimed_since=1)
    assert claimed.exists()
