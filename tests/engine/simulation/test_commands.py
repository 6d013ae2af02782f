import shutil
from pathlib import Path

import numpy as np
import pytest

from engine import api
from engine.datasets.dataset import open_dataset
from engine.simulation.scenes import SceneGenerator
from tests.engine.simulation.rigs import SINGLE_SENSOR_RIG, write_rig_file
from tests.support import toy


class Interrupted(BaseException):
    """A stand-in for KeyboardInterrupt that fails the test, instead of ending the run, if it propagates."""


@pytest.fixture
def simulate(workspace_fixture):
    def simulate_scenes(name="town", frames=6, **options):
        return api.simulate_scenes(
            workspace_fixture.ws,
            name,
            frames,
            **{"rig": write_rig_file(workspace_fixture.directory), **options},
        )

    return simulate_scenes


def read_files(result):
    directory = Path(result.folder)
    return {str(path.relative_to(directory)): path.read_bytes() for path in sorted(directory.glob("*/*"))}


def test_frames_are_independent_of_job_count_and_frame_count(simulate):
    serial, parallel, shorter = simulate("a", jobs=1), simulate("b", jobs=4), simulate("c", 3)
    assert len(read_files(serial)) == 12
    assert read_files(serial) == read_files(parallel)
    assert read_files(shorter).items() <= read_files(serial).items()
    assert read_files(simulate("d", seed=1)) != read_files(serial)


def test_interrupted_run_resumes_and_regenerates_truncated_files(workspace_fixture, simulate, monkeypatch):
    complete, generated_indices, generate_frame = simulate("whole"), [], SceneGenerator.generate_frame

    def generate_until_interrupt(self, index):
        if index == 4:
            raise Interrupted
        return generate_frame(self, index)

    monkeypatch.setattr(SceneGenerator, "generate_frame", generate_until_interrupt)
    with pytest.raises(Interrupted):
        simulate(jobs=1)
    assert "town" not in [dataset.name for dataset in api.list_datasets(workspace_fixture.ws)]
    directory = workspace_fixture.ws.root / "datasets" / "town"
    (directory / "pcd" / "000001.npy").write_bytes(b"cut")
    (directory / "lbl" / "000002.txt").write_text("")
    with (directory / "journal.jsonl").open("a") as journal:
        journal.write('\n{"frame": "0000')
    with pytest.raises(api.InputError, match=r"made with other settings.*Repeat those to resume"):
        simulate(seed=1)

    monkeypatch.setattr(
        SceneGenerator,
        "generate_frame",
        lambda self, index: generated_indices.append(index) or generate_frame(self, index),
    )
    resumed = simulate()
    assert (sorted(generated_indices), resumed.resumed, resumed.classes) == (
        [1, 2, 4, 5],
        2,
        complete.classes,
    )
    assert read_files(resumed) == read_files(complete)
    (directory / "pcd" / "000003.npy").unlink()
    assert not api.check(workspace_fixture.ws).ok
    assert (simulate().new, api.check(workspace_fixture.ws).ok) == (False, True)


def test_generated_dataset_is_usable_in_recipe_after_workspace_move(
    workspace_fixture, simulate, tmp_path_factory
):
    simulate(points=3000)
    moved = api.Workspace(shutil.move(workspace_fixture.ws.root, tmp_path_factory.mktemp("moved")))
    workspace_fixture.ws = moved
    assert api.check(moved).ok
    result = workspace_fixture.build_recipe(
        '[other_classes]\nsource = "model"\n[frames]\nsource = "town"\nstages = [{ op = "pick" }]'
    )
    assert toy.read_zip(result.zip)[1][0] == np.load(moved.root / "datasets/town/pcd/000000.npy").tobytes()
    imported = api.import_synthetic(moved, moved.root / "datasets/town", "again")
    assert imported.counts["labels"] == sum(api.show_dataset(moved, "town").classes.values())


def test_existing_files_and_source_names_are_not_overwritten(workspace_fixture, simulate):
    with pytest.raises(api.InputError, match="already holds other files"):
        simulate(out=workspace_fixture.directory / "twin")
    with pytest.raises(api.Refusal, match="already called 'twin'"):
        simulate("twin")
    assert not (workspace_fixture.ws.root / "datasets").exists()
    first = simulate(frames=2)
    for other in (
        {"seed": 1},
        {"frames": 3},
        {"frames": 2, "out": workspace_fixture.directory / "elsewhere"},
    ):
        with pytest.raises(api.Refusal, match="already called 'town'"):
            simulate(**{"frames": 2, **other})
    assert len(read_files(first)) == 4
    assert not (workspace_fixture.directory / "elsewhere").exists()
    assert simulate("../x/y", 1).folder.startswith(str(workspace_fixture.ws.root / "datasets" / "_x_y"))


def test_insertion_preserves_twin_labels_and_uses_recorded_rig(workspace_fixture, simulate, cli):
    simulate(counts={"Person": 0})
    result = cli(
        "-C",
        workspace_fixture.ws.root,
        "simulate",
        "insert",
        "town",
        "--name",
        "busy",
        "--count",
        "person=6",
        "--json",
    )
    assert (result["notes"], result["frames"]) == ([], 6)
    assert result["classes"]["Person"] == result["counts"]["inserted"] > 20
    with (
        open_dataset(workspace_fixture.ws, "town", "inspection") as old,
        open_dataset(workspace_fixture.ws, "busy", "inspection") as new,
    ):
        before, after = old.load_labels("000002"), new.load_labels("000002")
    assert after.box[: len(before)].tobytes() == before.box.tobytes()
    assert list(api.show_dataset(workspace_fixture.ws, "busy").made_from) == [
        "synthetic:town",
        "file:rig.toml",
    ]
    mismatched = api.insert_objects(
        workspace_fixture.ws,
        "town",
        "misfit",
        rig=write_rig_file(workspace_fixture.directory, SINGLE_SENSOR_RIG),
    )
    assert "lie on the beams of the rig" in mismatched.notes[-1]


@pytest.mark.parametrize("operation", [api.insert_objects, api.repair_twin])
def test_real_or_unlabelled_frames_rejected_as_twin(workspace_fixture, operation):
    with pytest.raises(api.GuardError, match="'real' is real"):
        operation(workspace_fixture.ws, "real", "train", rig="lumpi")
    with pytest.raises(api.InputError, match="3 frames of 'twin' have no labels"):
        operation(workspace_fixture.ws, "twin", "train", rig="lumpi")


def test_insertion_fails_without_rig_or_free_ground(workspace_fixture):
    with pytest.raises(api.InputError, match="sensors that scanned 'twin' are not known"):
        api.insert_objects(workspace_fixture.ws, "twin", "train", assume_empty=True)
    api.import_synthetic(
        workspace_fixture.ws,
        toy.write_clouds(workspace_fixture.directory / "far", [toy.make_cloud(1) + 500] * 3),
        "far",
    )
    with pytest.raises(api.InputError, match="Only 0 of about 30 objects could be placed"):
        api.insert_objects(workspace_fixture.ws, "far", "train", assume_empty=True, rig="lumpi")
    assert api.insert_objects(
        workspace_fixture.ws, "far", "train", assume_empty=True, rig="lumpi", counts={"Person": 0}
    ).new


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"counts": {"Persn": 3}}, "Did you mean 'person'"),
        ({"counts": {"Person": -1}}, "from 0 to 500, got -1"),
        ({"counts": {"Person": float("nan")}}, "from 0 to 500, got nan"),
        ({"counts": {"Bus": 1}}, "'Bus' cannot be simulated on this track"),
        ({"frames": 10**7}, "--frames cannot be"),
        ({"points": 0}, "--points cannot be 0"),
        ({"jobs": 0}, "jobs must be 1 or more, got 0"),
        ({"rig": "velodyne"}, "neither a known rig"),
    ],
)
def test_invalid_options_rejected_with_corrective_message(simulate, options, message):
    with pytest.raises(api.InputError, match=message):
        simulate(**options)


def test_output_directory_not_reused_with_other_track_or_settings(workspace_fixture, simulate):
    first = simulate(frames=1, out=workspace_fixture.directory / "out")
    before, config = read_files(first), workspace_fixture.directory / "kit/config.json"
    config.write_text(config.read_text().replace("40", "30"))
    other = api.init(workspace_fixture.directory / "other", workspace_fixture.directory / "kit", "Team")
    with pytest.raises(api.InputError, match="made with other settings"):
        api.simulate_scenes(
            other, "town", 1, rig=write_rig_file(workspace_fixture.directory), out=first.folder
        )
    (workspace_fixture.directory / "out/journal.jsonl").unlink()
    with pytest.raises(api.InputError, match="made with other settings"):
        simulate("second", 1, seed=1, out=first.folder)
    assert read_files(first) == before


def test_recorded_rig_survives_repair_import_and_split(workspace_fixture, simulate):
    simulate(frames=2)
    repaired = api.repair_twin(workspace_fixture.ws, "town", "fixed", riders=False)
    api.import_synthetic(workspace_fixture.ws, repaired.folder, "again")
    api.split_dataset(workspace_fixture.ws, "again", "part")
    assert api.insert_objects(workspace_fixture.ws, "part", "busy").notes == []


def test_provenance_applies_only_to_generated_clouds(workspace_fixture, simulate):
    directory = Path(simulate(frames=2, out=workspace_fixture.directory / "both/Seq-1").folder)
    api.import_synthetic(
        workspace_fixture.ws, toy.write_clouds(directory / "mine", toy.make_synthetic_frames()), "mine"
    )
    toy.write_clouds(workspace_fixture.directory / "both/Seq-2/pcd", toy.make_synthetic_frames())
    api.import_synthetic(workspace_fixture.ws, workspace_fixture.directory / "both", "both", labels=False)
    for name in ("mine", "both"):
        assert not api.show_dataset(workspace_fixture.ws, name).simulated
        with pytest.raises(api.InputError, match="are not known"):
            api.insert_objects(workspace_fixture.ws, name, "busy", assume_empty=True)

    api.import_synthetic(workspace_fixture.ws, directory, "clouds", labels=False)
    assert (
        "imported without labels" in api.import_synthetic(workspace_fixture.ws, directory, "clouds").notes[0]
    )
    provenance_path = directory / "provenance.json"
    provenance_path.write_text(provenance_path.read_text().replace('"sensors"', '"sensor"'))
    with pytest.raises(api.InputError, match=r"provenance.json.*Restore the file"):
        api.import_synthetic(workspace_fixture.ws, directory, "damaged")
