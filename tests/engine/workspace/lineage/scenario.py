"""Helpers that derive data from a twin, and later make the gate refuse that twin or its reference."""

import contextlib
import json
import zipfile

import numpy as np

from engine import api
from tests.engine.training import toys
from tests.support import toy
from tests.support.workspace import MINIMAL_RECIPE

AFFINE = '{ op = "affine", reference = "%s" }'
PICK = '{ op = "pick" }'


def import_twin(workspace_fixture, name, first_seed):
    directory = toys.write_dataset(
        workspace_fixture.directory / name, map(toys.make_frame, range(first_seed, first_seed + 4))
    )
    api.import_synthetic(workspace_fixture.ws, directory, name)


def format_recipe(boxes="model", frames="twin", stages=()):
    return (
        MINIMAL_RECIPE.replace("model", boxes).replace('"twin"', f'"{frames}"')
        + f"stages = [{', '.join(stages)}]\n"
    )


def align_dataset(workspace_fixture, dataset, name, reference="real"):
    recipe = workspace_fixture.make_path(".toml")
    recipe.write_text(format_recipe(frames=dataset, stages=[PICK, AFFINE % reference]))
    api.align_dataset(workspace_fixture.ws, dataset, name, like=recipe)


def train_detector(workspace_fixture, dataset, name):
    config = toys.write_config(workspace_fixture.make_path(".yaml"))
    return api.train(
        workspace_fixture.ws, dataset, name, config=config, device="cpu", epochs=1, sampling="uniform"
    )


def detect_boxes(workspace_fixture, trained):
    """Return the parsed output of `detect` on the test clouds."""
    clouds, output_path = (
        workspace_fixture.directory / "kit/detection_test_frames",
        workspace_fixture.make_path(".json"),
    )
    api.detect(
        clouds, trained.config, trained.checkpoint, output_path, device="cpu", workspace=workspace_fixture.ws
    )
    return json.loads(output_path.read_text())


def import_boxes(workspace_fixture, document, name):
    return api.import_detections(
        workspace_fixture.ws, toy.write_json(workspace_fixture.make_path(".json"), document), name
    )


def extract_zip(workspace_fixture, zip_path):
    with zipfile.ZipFile(zip_path) as archive:
        archive.extractall(directory := workspace_fixture.make_path(""))
    return directory


def fingerprint_as_forbidden(workspace_fixture, points):
    """Fingerprint `points` as a forbidden frame. The audit that follows raises if a real source holds it."""
    directory = toy.write_clouds(workspace_fixture.make_path(""), {"001600": np.float32(points)})
    with contextlib.suppress(api.GuardError):
        api.fingerprint_forbidden(workspace_fixture.ws, directory)


def find_errors(commands):
    """Return each command's GuardError message by name, or None if it succeeded."""
    errors = dict.fromkeys(commands)
    for name, command in commands.items():
        try:
            command()
        except api.GuardError as error:
            errors[name] = str(error)
    return errors


def assert_all_refused(commands, cause):
    assert {name: error for name, error in find_errors(commands).items() if cause not in (error or "")} == {}
