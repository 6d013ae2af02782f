import numpy as np

from engine import api
from tests.engine.detector.tiny import write_tiny_detector
from tests.support import toy
from tests.support.workspace import MULTI_STAGE_RECIPE


def test_stages_are_cached_by_content(workspace_fixture):
    first = workspace_fixture.build_recipe(MULTI_STAGE_RECIPE)
    assert (first.stages_computed, first.stages_reused) == (7, 0)
    assert workspace_fixture.build_recipe(MULTI_STAGE_RECIPE.replace("1.5", "1.0")).stages_computed == 1
    api.import_detections(workspace_fixture.ws, workspace_fixture.directory / "model.json", "renamed")
    assert (
        workspace_fixture.build_recipe(MULTI_STAGE_RECIPE.replace('"model"', '"renamed"')).stages_computed
        == 0
    )

    other = toy.make_predictions(decimals=1)
    other["001000"] = [prediction for prediction in other["001000"] if prediction["class"] != "Van"]
    api.import_detections(
        workspace_fixture.ws, toy.write_json(workspace_fixture.make_path(".json"), other), "fewer-vans"
    )
    changed = workspace_fixture.build_recipe(MULTI_STAGE_RECIPE.replace('"model"', '"fewer-vans"')).parts
    assert [name for name in changed if changed[name].component != first.parts[name].component] == [
        "Car",
        "Van",
    ]

    for entry in (workspace_fixture.ws.root / "cache").iterdir():
        data = entry.read_bytes()
        entry.write_bytes(data[:200] + bytes([data[200] ^ 1]) + data[201:])
    rebuilt = workspace_fixture.build_recipe(MULTI_STAGE_RECIPE)
    assert (rebuilt.stages_computed, rebuilt.sha256) == (7, first.sha256)


def test_cache_misses_when_test_clouds_change(workspace_fixture):
    first = workspace_fixture.build_recipe(MULTI_STAGE_RECIPE)
    api.supersede(workspace_fixture.ws, "source", "test-clouds", "the wrong kit")
    shifted_clouds = {frame_id: toy.make_kit_cloud(frame_id) + np.float32(0.05) for frame_id in toy.TEST_IDS}
    api.import_test_clouds(
        workspace_fixture.ws, toy.write_clouds(workspace_fixture.directory / "moved", shifted_clouds)
    )
    assert (
        workspace_fixture.build_recipe(MULTI_STAGE_RECIPE).parts["Person"].component
        != first.parts["Person"].component
    )


def test_cache_misses_when_code_version_changes(workspace_fixture, monkeypatch):
    workspace_fixture.build_recipe(MULTI_STAGE_RECIPE)
    monkeypatch.setattr("engine.workspace.cache.get_code_version", lambda: "edited")
    assert workspace_fixture.build_recipe(MULTI_STAGE_RECIPE).stages_reused == 0


def test_cache_misses_when_twin_or_reference_changes(workspace_fixture):
    api.import_synthetic(
        workspace_fixture.ws,
        toy.write_clouds(workspace_fixture.directory / "a", toy.make_synthetic_frames(3)),
        "other-twin",
    )
    api.import_real(
        workspace_fixture.ws,
        toy.write_clouds(workspace_fixture.directory / "b", [toy.make_cloud(55) + 1]),
        "other-real",
    )
    builds = [
        workspace_fixture.build_recipe(MULTI_STAGE_RECIPE, name="v1"),
        workspace_fixture.build_recipe(MULTI_STAGE_RECIPE.replace('"twin"', '"other-twin"')),
    ]
    realign = 'base = "{}"\nframes.stages = [{{ op = "affine", reference = "{}", again = true }}]'
    builds += [
        workspace_fixture.build_recipe(realign.format("v1", "other-real"), name="v2"),
        workspace_fixture.build_recipe(realign.format("v2", "real")),
    ]
    workspace_fixture.ws.bind("real", "other-real")
    builds += [
        workspace_fixture.build_recipe(realign.format("v2", "real")),
        workspace_fixture.build_recipe(MULTI_STAGE_RECIPE),
    ]
    assert len({result.parts["frames"].component for result in builds}) == len(builds)


def test_detector_cache_misses_when_checkpoint_or_clouds_change(workspace_fixture):
    car_components = set()
    for name, classes in (("first", ["Car", "Van"]), ("second", ["Van", "Car"])):
        config, checkpoint = write_tiny_detector(workspace_fixture.directory / name, classes)
        api.import_detector(workspace_fixture.ws, checkpoint, config, name)
        workspace_fixture.ws.bind("detector", name)
        car_components.add(api.build(workspace_fixture.ws, "paper").parts["Car"].component)
    api.supersede(workspace_fixture.ws, "source", "test-clouds", "the wrong kit")
    api.import_test_clouds(
        workspace_fixture.ws,
        toy.write_clouds(
            workspace_fixture.directory / "new", {frame_id: toy.make_cloud(3) for frame_id in toy.TEST_IDS}
        ),
    )
    assert api.build(workspace_fixture.ws, "paper").parts["Car"].component not in car_components
    assert len(car_components) == 2
