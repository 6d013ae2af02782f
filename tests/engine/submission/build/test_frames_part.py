"""Frames stages on a submission with an empty frame, which the server accepts."""

import pytest

from engine import api
from tests.support import toy

REFERENCE_STAGES = (
    "select",
    "register",
    "affine",
    "covariance",
    "quantiles",
    "density",
    "fill",
    "nulls",
    "match",
)


@pytest.fixture
def empty_frame_workspace(workspace_fixture):
    frames = toy.make_synthetic_frames()
    frames[0] = frames[0][:0]
    workspace_fixture.import_submission("v1", frames=frames)
    return workspace_fixture


@pytest.mark.parametrize(
    "stage",
    [
        *(f'{{ op = "{name}" }}' for name in ("pick", "crop", "thin", "cap")),
        *(f'{{ op = "{name}", reference = "real" }}' for name in REFERENCE_STAGES),
    ],
)
def test_stage_accepts_frame_that_is_empty_in_source(empty_frame_workspace, stage):
    result = empty_frame_workspace.build_recipe(f'base = "v1"\nframes.stages = [{stage}]')
    assert [bool(data) for data in toy.read_zip(result.zip)[1]] == [False, True, True]


def test_realism_accepts_frame_that_is_empty_in_source(empty_frame_workspace):
    assert api.analyse_realism(empty_frame_workspace.ws, "v1", reference="real").frames.realism > 0
