"""Copies of frames keep their lineage and ids, in any container, order or directory."""

import shutil
from functools import partial

import numpy as np
import pytest

from engine import api
from engine.workspace import frame_origins
from tests.engine.training import toys
from tests.engine.workspace.lineage import scenario
from tests.engine.workspace.lineage.scenario import AFFINE, PICK, assert_all_refused, format_recipe
from tests.support import labelled_site, toy
from tests.support.workspace import make_scores

CAUSE = "within the margin"


def read_frames(zip_path):
    return [np.frombuffer(data, "<f4").reshape(-1, 3) for data in toy.read_zip(zip_path)[1]]


def import_frames(workspace_fixture, clouds, name):
    return api.import_synthetic(
        workspace_fixture.ws, toy.write_clouds(workspace_fixture.make_path(""), clouds), name
    )


def get_problem_codes(workspace_fixture, frames):
    path = toy.write_zip(workspace_fixture.make_path(".zip"), toy.make_zip_members(frames=frames))
    return [problem.code for problem in api.validate(path, workspace=workspace_fixture.ws).problems]


@pytest.mark.parametrize("container", ["npy", "bin"])
def test_files_of_a_refused_generated_dataset_are_refused(workspace_fixture, container):
    town = toys.write_dataset(
        workspace_fixture.directory / "town", map(toys.make_frame, range(toy.FRAME_COUNT))
    )
    api.import_synthetic(workspace_fixture.ws, town, "town")
    scenario.align_dataset(workspace_fixture, "town", "aligned")
    directory = shutil.move(
        workspace_fixture.ws.root / "datasets/aligned/pcd", workspace_fixture.make_path("")
    )
    if container == "bin":
        directory = toy.write_clouds(
            workspace_fixture.make_path(""), [*map(np.load, sorted(directory.iterdir()))]
        )
    import_submission = partial(
        api.import_submission,
        workspace_fixture.ws,
        workspace_fixture.directory / "model.json",
        frames=directory,
    )
    import_submission("earlier")
    labelled_site.set_margin(workspace_fixture, 998)
    commands = {
        "base": lambda: workspace_fixture.build_recipe('base = "earlier"'),
        "import submission": lambda: import_submission("later"),
        "import synthetic": lambda: api.import_synthetic(workspace_fixture.ws, directory, "copy"),
    }
    assert_all_refused(commands, CAUSE)


def test_single_frames_of_a_refused_zip_are_refused(workspace_fixture):
    frames = read_frames(
        workspace_fixture.build_recipe(format_recipe(stages=[AFFINE % "real"]), name="v1").zip
    )
    mixed = [toy.make_cloud(98), frames[1], toy.make_cloud(99)]
    import_frames(workspace_fixture, [*mixed, toy.make_cloud(97)], "mixed")
    workspace_fixture.build_recipe(format_recipe(frames="mixed", stages=[PICK]), name="from-mixed")
    workspace_fixture.import_submission("reversed", frames=frames[::-1])
    labelled_site.set_margin(workspace_fixture, 998)
    commands = {
        "build": lambda: workspace_fixture.build_recipe(format_recipe(frames="mixed", stages=[PICK])),
        "earlier build": lambda: workspace_fixture.build_recipe('base = "from-mixed"'),
        "base": lambda: workspace_fixture.build_recipe('base = "reversed"'),
        "import": lambda: import_frames(workspace_fixture, mixed, "later"),
    }
    assert_all_refused(commands, CAUSE)
    assert (
        get_problem_codes(workspace_fixture, frames[::-1])
        == get_problem_codes(workspace_fixture, mixed)
        == ["refused-lineage"]
    )
    assert get_problem_codes(workspace_fixture, [toy.make_cloud(97), *mixed[::2]]) == []


@pytest.mark.parametrize("is_cropped", [False, True])
def test_frame_of_a_refused_zip_is_allowed_if_it_has_another_derivation(workspace_fixture, is_cropped):
    clouds = [toy.make_cloud([31, index], spread=(2, 2, 0.1)) for index in range(5)]
    if is_cropped:
        clouds = [np.vstack([points, np.float32([[900, 0, 0]])]) for points in clouds]
    import_frames(workspace_fixture, clouds[:3], "town")
    frames = read_frames(
        workspace_fixture.build_recipe(format_recipe(frames="town", stages=['{ op = "crop" }'])).zip
    )
    scenario.fingerprint_as_forbidden(workspace_fixture, clouds[2])
    import_frames(workspace_fixture, [clouds[0], *clouds[3:]], "clean")
    reused = [toy.make_cloud(98), frames[0], toy.make_cloud(99)]
    assert get_problem_codes(workspace_fixture, reused) == (["refused-lineage"] if is_cropped else [])
    workspace_fixture.build_recipe(format_recipe(frames="clean", stages=['{ op = "crop" }']))
    assert get_problem_codes(workspace_fixture, reused) == []


def test_status_and_rebuild_do_not_rehash_frames(workspace_fixture, monkeypatch):
    workspace_fixture.build_recipe(format_recipe(stages=[AFFINE % "real"]))
    import_frames(workspace_fixture, toy.make_synthetic_frames(3), "later")
    workspace_fixture.record_scores(
        workspace_fixture.build_recipe(format_recipe(frames="later"), name="v2").name, make_scores()
    )
    monkeypatch.delattr(frame_origins, "hash_frame")
    workspace_fixture.build_recipe(format_recipe(frames="later"))
    api.status(workspace_fixture.ws)


def test_export_of_a_linked_frame_keeps_the_id_of_its_target(workspace_fixture):
    directory = toys.write_dataset(workspace_fixture.directory / "selection", [toys.make_frame(50)])
    link = directory / "pcd/000000.npy"
    link.symlink_to(link.rename(workspace_fixture.directory / "000950.npy"))
    api.import_real(workspace_fixture.ws, directory, "linked")
    api.split_dataset(workspace_fixture.ws, "linked", "split", every=1)
    for name in ("linked", "split"):
        api.export_frames(workspace_fixture.ws, workspace_fixture.directory / name, name)
    api.import_real(workspace_fixture.ws, workspace_fixture.directory / "linked/frames", "earlier")
    labelled_site.set_margin(workspace_fixture, 60)
    commands = {
        "build": lambda: workspace_fixture.build_recipe(format_recipe(stages=[AFFINE % "earlier"])),
        "import": lambda: api.import_real(
            workspace_fixture.ws, workspace_fixture.directory / "split/frames", "later"
        ),
    }
    assert_all_refused(commands, "000950.npy is 50 from")


def test_detect_uses_the_workspace_of_its_checkpoint_or_output(workspace_fixture):
    scenario.import_twin(workspace_fixture, "town", 0)
    trained = scenario.train_detector(workspace_fixture, "town", "net")
    clouds, copy = (
        workspace_fixture.directory / "kit/detection_test_frames",
        shutil.copy(trained.checkpoint, workspace_fixture.directory),
    )
    detect = partial(api.detect, config=trained.config, device="cpu")
    detect(clouds, checkpoint=trained.checkpoint, out=workspace_fixture.directory / "boxes.json")
    api.import_detections(workspace_fixture.ws, workspace_fixture.directory / "boxes.json", "boxes")
    forbidden = toy.write_clouds(workspace_fixture.make_path(""), {"001500": toy.make_cloud(1)})
    with pytest.raises(api.GuardError, match="forbidden frame 001500"):
        detect(forbidden, checkpoint=copy, out=workspace_fixture.ws.root / "new.json")
    scenario.fingerprint_as_forbidden(workspace_fixture, toys.make_frame(2)[0])
    commands = {
        "build": lambda: workspace_fixture.build_recipe(format_recipe("boxes")),
        "checkpoint": lambda: detect(
            clouds, checkpoint=trained.checkpoint, out=workspace_fixture.directory / "new.json"
        ),
        "out": lambda: detect(clouds, checkpoint=copy, out=workspace_fixture.ws.root / "new.json"),
    }
    assert_all_refused(commands, "of source 'town' is not synthetic")
