"""A kill can interrupt DuckDB halfway through rewriting a block of the ledger."""

import subprocess
import sys

import pytest

from engine import api

WRITER = """
import os, sys
from engine import api
from ledger import database

workspace, moment = api.Workspace(sys.argv[1]), sys.argv[2]
path, detach = workspace.database.path, database._detach_database
journal = path.with_name(".ledger.duckdb.rollback")

def detach_or_exit(host, name):
    if not workspace.database.log_path.exists():
        return detach(host, name)
    if moment == "after checkpoint":
        detach(host, name)
    elif moment == "during journal":
        os.truncate(journal, journal.stat().st_size // 2)
    else:
        with path.open("r+b") as file:
            file.seek(12288)  # the checksum of the first block
            file.write(b"torn")
    os._exit(9)

database._detach_database = detach_or_exit
api.add_finding(workspace, "committed", ["model"])
"""


@pytest.mark.parametrize("moment", ["during journal", "during checkpoint", "after checkpoint"])
def test_commit_survives_kill_around_checkpoint(workspace_fixture, moment):
    workspace = workspace_fixture.ws
    assert subprocess.run([sys.executable, "-c", WRITER, workspace.root, moment]).returncode == 9
    assert api.check(workspace).problems == []
    api.add_finding(workspace, "later", ["model"])
    assert sorted(finding.text for finding in api.list_findings(workspace)) == ["committed", "later"]
    assert not list(workspace.root.glob(".*.rollback"))
