"""Crash consistency under SIGKILL at 200 random times, and concurrent writers."""

import hashlib
import random
import shutil
import time
import zipfile
from collections import Counter

import duckdb
import pytest

from engine import api
from ledger import migration
from tests.faults.processes import read_acknowledgements, start_worker
from tests.ledger import released
from tests.support import toy
from tests.support.workspace import MULTI_STAGE_RECIPE, make_scores

KILL_COUNT = 50  # per test


def kill_at_random_times(source, directory, calls):
    """Kill a worker running `calls` on a copy of `source`. Yield the workspace and the completed calls."""
    rng, root, kill_count = random.Random(0), directory / "killed", 0

    def run_until_killed(timeout_s):
        shutil.rmtree(root, ignore_errors=True)
        process, pipe = start_worker(shutil.copytree(source, root), calls)
        start = time.perf_counter()
        process.join(timeout_s)
        process.kill()
        process.join()
        assert process.exitcode in (0, -9)
        return time.perf_counter() - start, process.exitcode, read_acknowledgements(pipe)

    duration_s, _, completed = run_until_killed(None)
    assert len(completed) == len(calls)
    while kill_count < KILL_COUNT:
        elapsed_s, status, completed = run_until_killed(rng.uniform(0, duration_s))
        if status == -9:
            kill_count += 1
        else:
            duration_s = elapsed_s  # the first run may have had to compile, so its duration is too long
        workspace = api.Workspace(root)
        assert api.check(workspace).problems == []
        for path in (file for file in workspace.store.root.iterdir() if not file.name.startswith(".")):
            assert path.stem == hashlib.sha256(path.read_bytes()).hexdigest()
        for path in root.glob("submissions/[!.]*"):
            assert zipfile.ZipFile(path).testzip() is None
            assert workspace.load_history().find_submissions_by_zip(
                hashlib.sha256(path.read_bytes()).hexdigest()
            )
        yield workspace, completed


def query_rows(workspace, query):
    with workspace.database.read() as ledger:
        return ledger.fetch_rows(query)


def test_import_is_atomic_under_sigkill(workspace_fixture):
    calls = [
        (
            "import_real",
            toy.write_clouds(
                workspace_fixture.directory / "more", [toy.make_cloud([5, n]) for n in range(4)]
            ),
            "a",
        ),
        (
            "import_submission",
            toy.write_zip(workspace_fixture.make_path(".zip"), toy.make_zip_members()),
            "b",
        ),
        (
            "import_detections",
            toy.write_json(workspace_fixture.make_path(".json"), toy.make_predictions(3)),
            "c",
        ),
    ]
    query = """
        SELECT name, count(*) FROM sources JOIN source_files ON id = source_id WHERE len(name) = 1 GROUP BY 1
        UNION ALL
        SELECT name, count(*) FROM submissions JOIN submission_parts ON id = submission_id GROUP BY 1
        ORDER BY 1"""
    expected = [("a", 4), ("b", 5), ("c", 4)]
    for workspace, completed in kill_at_random_times(
        workspace_fixture.ws.root, workspace_fixture.directory, calls
    ):
        assert query_rows(workspace, query) in (expected[: len(completed)], expected[: len(completed) + 1])


def test_build_is_atomic_under_sigkill(workspace_fixture):
    (recipe := workspace_fixture.directory / "all.toml").write_text(MULTI_STAGE_RECIPE)
    calls = [("build", recipe), ("build", "final")]
    workspace_fixture.import_submission("old")
    workspace_fixture.record_scores("old", make_scores())
    for workspace, completed in kill_at_random_times(
        workspace_fixture.ws.root, workspace_fixture.directory, calls
    ):
        submissions = [*workspace.load_history().submissions.values()][1:]
        assert len(submissions) - len(completed) in (0, 1)
        assert all(len(submission.parts) == 5 for submission in submissions)
        assert all(
            (workspace.root / f"submissions/{submission.name}.zip").exists()
            for submission in submissions[: len(completed)]
        )


def test_record_is_atomic_under_sigkill(workspace_fixture):
    calls = []
    for number in range(3):
        workspace_fixture.import_submission(f"v{number}", toy.make_predictions(number))
        calls.append(
            (
                "record",
                f"v{number}",
                toy.write_json(workspace_fixture.make_path(".json"), make_scores(car=0.5 + number / 10)),
            )
        )
    for workspace, completed in kill_at_random_times(
        workspace_fixture.ws.root, workspace_fixture.directory, calls
    ):
        uploads = workspace.load_history().valid_uploads
        assert len(uploads) - len(completed) in (0, 1)
        assert [upload.scores["AP_3d_0.5_R40_Car"].value for upload in uploads] == [0.5, 0.6, 0.7][
            : len(uploads)
        ]
        assert all(len(upload.scores) == 14 for upload in uploads)


def test_migration_preserves_rows_under_sigkill(tmp_path):
    old_root, expected = released.extract_first_schema(tmp_path)
    stored_checks = Counter(expected.pop("guard_checks"))
    for workspace, _ in kill_at_random_times(old_root, tmp_path, [("status",)]):
        assert len(query_rows(workspace, "FROM schema_migrations")) == len(migration.load_migrations())
        assert {table: query_rows(workspace, f"FROM {table} ORDER BY ALL") for table in expected} == expected
        # `status` appends the verdicts that it caches to this table.
        assert stored_checks <= Counter(query_rows(workspace, "FROM guard_checks"))


@pytest.mark.parametrize("must_migrate", [False, True])
def test_eight_concurrent_writers_and_one_reader_succeed(workspace_fixture, must_migrate):
    root = (
        released.extract_first_schema(workspace_fixture.directory / "old")[0]
        if must_migrate
        else workspace_fixture.ws.root
    )
    worker_calls = [
        [("status",), ("sql", "FROM current_findings"), ("clean",)] * 3
        + [("backup", workspace_fixture.directory / "backup")]
    ]
    for n in range(8):
        zip_path = toy.write_zip(
            workspace_fixture.make_path(".zip"),
            toy.make_zip_members(toy.make_predictions(50 + n), toy.make_synthetic_frames(9)),
        )
        scores_path = toy.write_json(workspace_fixture.make_path(".json"), make_scores(car=0.3 + n / 100))
        worker_calls.append(
            [
                ("import_submission", zip_path, f"w{n}"),
                ("record", f"w{n}", scores_path),
                ("add_finding", f"by {n}"),
            ]
        )
    workers = [start_worker(root, calls) for calls in worker_calls]
    assert [len(read_acknowledgements(pipe)) for _, pipe in workers] == [*map(len, worker_calls)]

    workspace = api.Workspace(root)
    car_aps = {
        upload.submission.name: upload.scores["AP_3d_0.5_R40_Car"].value
        for upload in workspace.load_history().valid_uploads
    }
    assert [car_aps[f"w{n}"] for n in range(8)] == pytest.approx([0.3 + n / 100 for n in range(8)])
    assert sum(finding.text.startswith("by ") for finding in api.list_findings(workspace)) == 8
    assert api.check(workspace).ok
    damaged = api.check(api.Workspace(workspace_fixture.directory / "backup")).damaged
    assert all(damage.holds == ["source twin"] for damage in damaged)  # imported by reference
    for backup_path in root.glob("backups/*.duckdb"):
        with duckdb.connect(backup_path, read_only=True) as connection:
            assert connection.sql("SELECT max(version) FROM schema_migrations").fetchall() == [(1,)]
    assert len([*root.glob("backups/*.duckdb")]) == must_migrate
