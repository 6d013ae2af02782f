import json
import os
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import settings

from engine.cli import main
from engine.geometry.device import is_cuda_available
from tests.support import labelled_site
from tests.support.workspace import WorkspaceFixture

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def isolate_state_directory(tmp_path_factory):
    """Keep the markers of output files out of the user's home directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def reference_data():
    """The reference data directory, `ENGINE_TEST_DATA`. Skips the test if the variable is unset."""
    if "ENGINE_TEST_DATA" not in os.environ:
        pytest.skip("ENGINE_TEST_DATA is not set")
    directory = Path(os.environ["ENGINE_TEST_DATA"]).resolve()
    assert directory.is_dir(), f"ENGINE_TEST_DATA is not a directory: {directory}"
    return directory


@pytest.fixture(scope="session")
def template_workspace(tmp_path_factory):
    return WorkspaceFixture.create(tmp_path_factory.mktemp("template"))


@pytest.fixture
def workspace_fixture(template_workspace, tmp_path):
    """A copy of the template workspace. Using a copy also tests that workspaces are relocatable."""
    return template_workspace.copy_to(tmp_path)


@pytest.fixture(scope="session")
def template_site_workspace(template_workspace, tmp_path_factory):
    return labelled_site.populate_workspace(template_workspace.copy_to(tmp_path_factory.mktemp("site")))


@pytest.fixture
def site(template_site_workspace, tmp_path):
    """A toy workspace with the labelled splits `fit` and `check`, and the detections source `small`."""
    return template_site_workspace.copy_to(tmp_path)


@pytest.fixture(scope="session")
def track(template_workspace):
    return template_workspace.ws.track


@pytest.fixture
def cli():
    """A function that runs `engine` in this process and asserts that it exits with `status`."""

    def run_cli(*arguments, status=0):
        result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in arguments else result

    return run_cli


def pytest_collection_modifyitems(config, items):
    if not is_cuda_available():
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("cuda")])
        items[:] = [item for item in items if item.get_closest_marker("cuda") is None]
