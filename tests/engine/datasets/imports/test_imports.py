import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from engine import api
from engine.datasets.imports import frames
from tests.support import toy
from tests.support.workspace import MINIMAL_RECIPE, make_scores


def get_digest(workspace_fixture, name):
    return workspace_fixture.run_sql(f"SELECT digest FROM current_sources WHERE name = '{name}'")[0]["digest"]


def test_init_accepts_zipped_kit_and_rejects_existing_workspace(tmp_path):
    kit = shutil.make_archive(tmp_path / "kit", "zip", toy.write_kit(tmp_path / "packed/kit").parent)
    ws = api.init(tmp_path / "ws", kit, 'Team "Ü"')
    (ws.root / "deep/er").mkdir(parents=True)
    assert api.Workspace.find(ws.root / "deep/er").config.team == 'Team "Ü"'
    assert api.audit(ws).coverage.covered == 4
    with pytest.raises(api.InputError, match=r"already contains engine\.toml"):
        api.init(ws.root, kit, "Other")


def test_failed_init_leaves_directory_empty(tmp_path):
    kit = toy.write_kit(tmp_path / "kit")
    (kit / "detection_test_frames/001300.bin").write_bytes(b"cut")
    with pytest.raises(api.InputError, match=r"001300\.bin"):
        api.init(tmp_path / "ws", kit, "Team")
    assert not list((tmp_path / "ws").iterdir())


def test_non_canonical_detections_have_the_canonical_digest(workspace_fixture):
    non_canonical = {
        (f"{frame}.bin" if frame < "001200" else str(int(frame))): [
            entry | {"class": entry["class"].upper()} for entry in entries
        ]
        for frame, entries in reversed(toy.make_predictions(decimals=1).items())
    }
    path = workspace_fixture.make_path(".json")
    path.write_text(json.dumps(non_canonical, indent=2), "utf-8-sig", newline="\r\n")
    api.import_detections(workspace_fixture.ws, path, "non-canonical")
    assert get_digest(workspace_fixture, "non-canonical") == get_digest(workspace_fixture, "model")


def test_unknown_classes_are_rejected_unless_renamed_or_dropped(workspace_fixture):
    document = json.loads(json.dumps(toy.make_predictions(decimals=1)).replace("Person", "Pedestrian"))
    document["001000"].append({"box": [0, 0, 0, 1, 1, 1, 0], "score": 0.5, "class": "Tram"})
    path = toy.write_json(workspace_fixture.make_path(".json"), document)
    with pytest.raises(api.InputError, match=r"(?s)'Pedestrian'.*'Tram'.*--rename"):
        api.import_detections(workspace_fixture.ws, path, "other")
    api.import_detections(workspace_fixture.ws, path, "other", rename={"pedestrian": "person"}, drop="Tram")
    assert get_digest(workspace_fixture, "other") == get_digest(workspace_fixture, "model")


def test_detections_missing_a_test_frame_are_rejected(workspace_fixture):
    document = toy.make_predictions()
    del document["001100"]
    with pytest.raises(api.InputError, match="lacks the test frame 001100"):
        api.import_detections(
            workspace_fixture.ws, toy.write_json(workspace_fixture.make_path(".json"), document), "short"
        )


def test_source_name_rejects_new_content_until_superseded(workspace_fixture):
    other = toy.write_json(workspace_fixture.make_path(".json"), toy.make_predictions(5))
    assert not api.import_detections(
        workspace_fixture.ws, workspace_fixture.directory / "model.json", "model"
    ).new
    with pytest.raises(api.Refusal, match="already called 'model'"):
        api.import_detections(workspace_fixture.ws, other, "model")
    api.supersede(workspace_fixture.ws, "source", "model", "the wrong epoch")
    assert api.import_detections(workspace_fixture.ws, other, "model").new
    assert workspace_fixture.run_sql("SELECT count(*) AS n FROM sources WHERE name = 'model'") == [{"n": 2}]


def test_large_directory_is_read_in_place_and_modification_is_detected(workspace_fixture, monkeypatch):
    monkeypatch.setattr(frames, "COPY_LIMIT_BYTES", 10)
    stored = set(workspace_fixture.ws.store.root.iterdir())
    directory = toy.write_clouds(workspace_fixture.directory / "large", toy.make_synthetic_frames(4))
    api.import_synthetic(workspace_fixture.ws, directory, "large")
    assert set(workspace_fixture.ws.store.root.iterdir()) == stored
    recipe = MINIMAL_RECIPE.replace("twin", "large")
    assert toy.read_zip(workspace_fixture.build_recipe(recipe).zip)[1] == tuple(
        points.tobytes() for points in toy.make_synthetic_frames(4)
    )
    toy.make_cloud(0).tofile(directory / "0002.bin")
    assert not api.check(workspace_fixture.ws).ok
    with pytest.raises(api.InputError, match=r"0002\.bin has moved or changed"):
        workspace_fixture.build_recipe(recipe + 'stages = [{ op = "crop" }]')


def test_submission_from_zip_directory_or_separate_files_has_same_components(workspace_fixture):
    shutil.unpack_archive(
        workspace_fixture.import_submission("zipped"), directory := workspace_fixture.directory / "unpacked"
    )
    api.import_submission(workspace_fixture.ws, directory, "directory")
    for name, frames_argument in {"a": directory / "synthetic", "b": "twin", "c": "zipped"}.items():
        api.import_submission(
            workspace_fixture.ws, directory / "predictions.json", name, frames=frames_argument
        )
    assert (workspace_fixture.count_rows("submissions"), workspace_fixture.count_rows("components")) == (5, 5)
    with pytest.raises(api.InputError, match="--frames"):
        api.import_submission(workspace_fixture.ws, directory / "predictions.json", "d")


def test_nested_zip_is_imported_and_its_rebuild_is_valid(workspace_fixture):
    nested = {f"entry/{name}": data for name, data in toy.make_zip_members().items()} | {
        "__MACOSX/entry/._x": "x"
    }
    path = toy.write_zip(workspace_fixture.make_path(".zip"), nested)
    assert not api.validate(path, workspace=workspace_fixture.ws).valid
    assert "zip's root" in api.import_submission(workspace_fixture.ws, path, "v1").notes[0]
    assert api.validate(
        workspace_fixture.build_recipe('base = "v1"').zip, workspace=workspace_fixture.ws
    ).valid


def test_submission_is_parsed_as_the_server_parses_it(workspace_fixture):
    workspace_fixture.import_submission("clean")
    workspace_fixture.record_scores("clean", make_scores())
    document = toy.make_predictions()
    for entry in toy.filter_by_class(document, "Car")["001000"]:
        del entry["class"]
    document["001100"].append({"box": [0, 0, 0, 1, 1, 1, 0], "score": 0.5, "class": "Tram"})
    four_column_frames = [
        np.column_stack([points, np.ones(len(points), "<f4")]) for points in toy.make_synthetic_frames()
    ]
    workspace_fixture.import_submission("malformed", document, four_column_frames)
    assert api.diff(workspace_fixture.ws, "clean", "malformed").changed == []


def test_final_build_succeeds_after_in_place_directory_is_deleted(workspace_fixture, monkeypatch):
    monkeypatch.setattr(frames, "COPY_LIMIT_BYTES", 10)
    api.import_synthetic(
        workspace_fixture.ws,
        directory := toy.write_clouds(workspace_fixture.directory / "large", toy.make_synthetic_frames(4)),
        "large",
    )
    built = workspace_fixture.build_recipe(
        MINIMAL_RECIPE.replace("twin", "large") + 'stages = [{ op = "affine", reference = "real" }]'
    )
    workspace_fixture.record_scores(built.name, make_scores())
    shutil.rmtree(directory)
    api.import_real(
        workspace_fixture.ws,
        toy.write_clouds(workspace_fixture.directory / "more", [toy.make_cloud(77)]),
        "more",
    )
    assert api.build(workspace_fixture.ws, "final", exact=True).sha256 == built.sha256


def test_separate_frame_files_are_imported_unchanged_when_invalid(workspace_fixture):
    four_column_frames = [
        np.column_stack([points, np.ones(len(points), "<f4")])[:1500]
        for points in toy.make_synthetic_frames()
    ]
    workspace_fixture.import_submission("zipped", toy.make_predictions(decimals=1), four_column_frames)
    directory = toy.write_clouds(workspace_fixture.directory / "wide", four_column_frames)
    assert (
        "N x 4"
        in api.import_submission(
            workspace_fixture.ws, workspace_fixture.directory / "model.json", "separate", frames=directory
        ).notes[0]
    )
    assert api.diff(workspace_fixture.ws, "zipped", "separate").changed == []


def test_symlinked_cloud_directory_in_kit_is_read(workspace_fixture, tmp_path):
    kit = toy.write_kit(tmp_path / "linked", clouds=False)
    (kit / "detection_test_frames").symlink_to(workspace_fixture.directory / "kit/detection_test_frames")
    (kit / "loop").symlink_to(kit)
    assert api.audit(api.init(tmp_path / "new", kit, "Team")).coverage.covered == 4


def test_concurrent_bindings_are_all_saved(workspace_fixture):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: workspace_fixture.ws.bind("detector", "model", name), toy.CLASSES))
    assert set(workspace_fixture.ws.config.roles) == set(toy.CLASSES)
