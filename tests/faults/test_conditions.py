"""A full disk, a read-only directory and SIGINT each produce one error message and lose no data."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from engine import api
from tests.faults.processes import assert_refused, start_command, wait_until
from tests.support import toy
from tests.support.workspace import MINIMAL_RECIPE, make_scores


@pytest.fixture
def write_commands(workspace_fixture):
    workspace_fixture.import_submission("v1")
    (recipe := workspace_fixture.directory / "next.toml").write_text(MINIMAL_RECIPE)
    frames = toy.write_clouds(workspace_fixture.directory / "more", toy.make_synthetic_frames(5))
    return [
        ("-C", workspace_fixture.ws.root, *arguments)
        for arguments in (
            ("import", "synthetic", frames, "--name", "more"),
            ("build", "--recipe", recipe),
            ("record", "v1", toy.write_json(workspace_fixture.make_path(".json"), make_scores())),
        )
    ]


def list_files(root):
    return {path for path in root.rglob("*") if path.is_file() and path.suffix != ".wal"}


def test_full_disk_fails_writes_without_partial_state(workspace_fixture, write_commands, cli):
    """A file size limit makes writes fail partway, as a full disk does."""
    files_before = list_files(workspace_fixture.ws.root)
    for arguments in write_commands:
        message = assert_refused(start_command(*arguments, max_file_bytes=500))
        assert str(workspace_fixture.ws.root) in message
        assert "space" in message
    assert not [
        path for path in list_files(workspace_fixture.ws.root) - files_before if "partial" in path.name
    ]
    assert (
        workspace_fixture.count_rows("sources"),
        workspace_fixture.count_rows("submissions"),
        workspace_fixture.count_rows("uploads"),
    ) == (4, 1, 0)
    for arguments in write_commands:
        cli(*arguments)
    assert api.check(workspace_fixture.ws).ok


def test_file_size_limit_leaves_no_truncated_bytecode(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path))
    for size_limit in (500, None):
        assert "Usage: engine" in start_command("--help", max_file_bytes=size_limit).communicate()[0]


def test_record_persists_in_wal_when_ledger_file_cannot_grow(workspace_fixture, write_commands):
    process = start_command(*write_commands[2], max_file_bytes=100_000)
    assert (process.communicate()[1], process.returncode) == ("", 0)
    assert workspace_fixture.ws.database.log_path.stat().st_size
    api.backup(workspace_fixture.ws, workspace_fixture.directory / "backup")
    for workspace in (workspace_fixture.ws, api.Workspace(workspace_fixture.directory / "backup")):
        assert api.status(workspace).best.name == "v1"


@pytest.mark.parametrize("arguments", [["status"], ["findings", "add", "kept", "--json"], ["--help"]])
def test_stdout_on_full_disk_reports_one_error(workspace_fixture, arguments):
    with Path("/dev/full").open("w") as full_device:
        message = assert_refused(
            start_command("-C", workspace_fixture.ws.root, *arguments, output=full_device)
        )
    assert message.startswith("Error: The output could not be written: No space left")
    assert len(message.splitlines()) == 1
    assert workspace_fixture.count_rows("findings") == ("add" in arguments)


def test_read_only_workspace_allows_reads_and_rejects_writes(workspace_fixture, write_commands):
    subprocess.run(["chmod", "-R", "a-w", workspace_fixture.ws.root], check=True)
    try:
        for arguments in write_commands:
            message = assert_refused(start_command(*arguments))
            assert str(workspace_fixture.ws.root) in message
            assert "permissions" in message
        assert (
            "Awaiting a score: v1"
            in start_command("-C", workspace_fixture.ws.root, "status").communicate()[0]
        )
    finally:
        subprocess.run(["chmod", "-R", "u+w", workspace_fixture.ws.root], check=True)


def _read_link_name(descriptor):
    try:
        return descriptor.readlink().name
    except FileNotFoundError:  # closed since it was listed
        return ""


def test_sigint_during_query_reports_interruption(workspace_fixture):
    tables = ", ".join(f"source_files {name}" for name in "abcdefghijk")
    slow_query = f"SELECT sum(a.size * k.size) FROM {tables}"
    process = start_command("-C", workspace_fixture.ws.root, "ledger", "sql", slow_query)
    descriptors = Path(f"/proc/{process.pid}/fd")
    wait_until(
        process,
        lambda: any("ledger.duckdb" in _read_link_name(descriptor) for descriptor in descriptors.iterdir()),
    )
    time.sleep(0.3)
    process.send_signal(signal.SIGINT)
    assert (
        assert_refused(process) == "Interrupted. Nothing is half-written, and the command can be run again.\n"
    )


def test_sigint_during_import_leaves_no_partial_state(workspace_fixture):
    frames = toy.write_clouds(
        workspace_fixture.directory / "many", [toy.make_cloud(100 + n, 50) for n in range(1000)]
    )
    initial_file_count = len(list_files(workspace_fixture.ws.store.root))
    process = start_command("-C", workspace_fixture.ws.root, "import", "synthetic", frames, "--name", "many")
    wait_until(process, lambda: len(list_files(workspace_fixture.ws.store.root)) >= initial_file_count + 5)
    process.send_signal(signal.SIGINT)
    assert assert_refused(process).startswith("Interrupted.")
    assert not [*workspace_fixture.ws.root.rglob("*.partial")]
    assert workspace_fixture.count_rows("sources") == 4


def test_lock_timeout_error_names_the_reader_process(workspace_fixture, monkeypatch):
    reader_script = (
        "import duckdb, sys; c = duckdb.connect(sys.argv[1], True); print(flush=True); sys.stdin.read()"
    )
    argv = [sys.executable, "-c", reader_script, workspace_fixture.ws.database.path]
    monkeypatch.setattr("ledger.database.LOCK_TIMEOUT_S", 0.1)
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as reader:
        reader.stdout.readline()
        assert api.list_findings(workspace_fixture.ws) == []
        with pytest.raises(api.Refusal, match=rf"still in use.*python.*PID {reader.pid}"):
            api.add_finding(workspace_fixture.ws, "note")
    assert api.add_finding(workspace_fixture.ws, "note").number == 1
