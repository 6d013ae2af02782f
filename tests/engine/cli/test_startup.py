"""Ledger commands stay fast by not importing NumPy once the lineage verdicts are cached."""

import subprocess
import sys

import pytest

from tests.support import toy

SCRIPT = """
import sys
from engine.cli import main

main(sys.argv[1:], standalone_mode=False)
sys.exit("numpy" in sys.modules)
"""


@pytest.mark.parametrize("command", ["status", "predict v1", "ledger query best", "ledger sql VALUES(1)"])
def test_ledger_command_does_not_import_numpy(workspace_fixture, cli, command):
    build = workspace_fixture.build_recipe(name="v1")
    workspace_fixture.record_scores("v1", toy.score_submission(build.zip))
    arguments = ["-C", workspace_fixture.ws.root, *command.split()]
    cli(*arguments)
    assert subprocess.run([sys.executable, "-c", SCRIPT, *arguments], capture_output=True).returncode == 0
