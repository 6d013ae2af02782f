import numpy as np
import pytest

from engine import api
from tests.support import toy
from tests.support.workspace import MINIMAL_RECIPE, WorkspaceFixture, make_scores

ALIGNED_RECIPE = MINIMAL_RECIPE + 'stages = [{ op = "affine", reference = "real" }]\n'
SPLIT_IDS = dict(zip(toy.TEST_IDS, ("000100", "000101", "000102", "000103"), strict=True))


def add_split(workspace_fixture):
    """Import the split `val`: the test labels and boxes under allowed ids, so its AP equals the server's."""
    for directory in ("pcd", "lbl"):
        (workspace_fixture.directory / "val" / directory).mkdir(parents=True)
    for frame, labels in toy.make_ground_truth().items():
        np.save(
            workspace_fixture.directory / f"val/pcd/{SPLIT_IDS[frame]}.npy", toy.make_cloud([30, int(frame)])
        )
        lines = (
            " ".join(map(str, [*label["box"], label["class"], index])) for index, label in enumerate(labels)
        )
        (workspace_fixture.directory / f"val/lbl/{SPLIT_IDS[frame]}.txt").write_text("\n".join(lines))
    api.import_real(workspace_fixture.ws, workspace_fixture.directory / "val", "val")
    boxes = {SPLIT_IDS[frame]: frame_boxes for frame, frame_boxes in toy.make_predictions(decimals=1).items()}
    api.import_detections(
        workspace_fixture.ws,
        toy.write_json(workspace_fixture.make_path(".json"), boxes),
        "model",
        split="val",
    )


@pytest.fixture(scope="package")
def _recorded_template(template_workspace, tmp_path_factory):
    template = template_workspace.copy_to(tmp_path_factory.mktemp("started"))
    add_split(template)
    template.build_recipe(ALIGNED_RECIPE, name="v1")
    template.record_scores("v1", make_scores())
    return template.directory


@pytest.fixture
def recorded_workspace(_recorded_template, tmp_path):
    """A workspace with the split `val`, and `v1` recorded with AP 0.2 (Person), 0.6 (Car) and 0.1 (Van)."""
    return WorkspaceFixture(_recorded_template).copy_to(tmp_path)
