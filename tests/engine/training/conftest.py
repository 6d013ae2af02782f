import pytest

from engine import api
from tests.engine.training import toys


@pytest.fixture(scope="session")
def workspace_with_town(template_workspace, tmp_path_factory):
    workspace_fixture = template_workspace.copy_to(tmp_path_factory.mktemp("training"))
    directory = toys.write_dataset(workspace_fixture.ws.root / "town", map(toys.make_frame, range(16)))
    api.import_synthetic(workspace_fixture.ws, directory, "town")
    toys.write_config(workspace_fixture.directory / "small.yaml")
    return workspace_fixture


@pytest.fixture
def workspace_fixture(workspace_with_town, tmp_path):
    """The toy workspace with the labelled dataset `town`."""
    return workspace_with_town.copy_to(tmp_path)


@pytest.fixture
def train(workspace_fixture):
    def run_training(name="net", datasets="town", **options):
        options = {"config": workspace_fixture.directory / "small.yaml", "device": "cpu"} | options
        return api.train(workspace_fixture.ws, datasets, name, **options)

    return run_training
