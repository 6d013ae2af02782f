import numpy as np
import pytest

from engine import api
from tests.engine.training import toys
from tests.support import toy


def make_real_frame(number):
    return toys.make_frame(500 + number)[0] * np.float32((1.05, 1, 1)) + np.float32((1.5, -1, 0.2))


@pytest.fixture(scope="session")
def template_realism_workspace(template_workspace, tmp_path_factory):
    template = template_workspace.copy_to(tmp_path_factory.mktemp("realism"))
    api.import_synthetic(
        template.ws, toys.write_dataset(template.ws.root / "town", map(toys.make_frame, range(8))), "town"
    )
    for name, first_number in (("site", 0), ("later", 2000)):
        frames = {f"{first_number + 20 * n:06d}": make_real_frame(first_number + n) for n in range(6)}
        api.import_real(template.ws, toy.write_clouds(template.directory / name, frames), name)
    for role, source in (("twin", "town"), ("real", "site"), ("detector", "model")):
        template.ws.bind(role, source)
    toys.write_config(template.directory / "small.yaml")
    return template


@pytest.fixture
def workspace_fixture(template_realism_workspace, tmp_path):
    """The toy workspace, with the labelled `town` as its twin and `site` as its real frames."""
    return template_realism_workspace.copy_to(tmp_path)
