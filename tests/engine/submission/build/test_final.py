import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine import api
from tests.support import toy
from tests.support.workspace import make_scores

PARTS = [*toy.CLASSES, "frames"]


def with_class(document, name, donor):
    """Return `document` with class `name` replaced by that of `donor`."""
    return {
        frame: [entry for entry in entries if entry["class"] != name]
        + toy.filter_by_class(donor, name)[frame]
        for frame, entries in document.items()
    }


@pytest.fixture(scope="module", params=[0, 1])
def measured_workspace(request, template_workspace, tmp_path_factory):
    """A workspace with three imported uploads, two of them with tied scores, and one built upload."""
    workspace_fixture = template_workspace.copy_to(tmp_path_factory.mktemp("measured"))
    for n in range(3):
        boxes = toy.make_predictions(10 * request.param + n + 1, decimals=1 if n else None)
        workspace_fixture.upload_zip(
            workspace_fixture.import_submission(f"v{n}", boxes, toy.make_synthetic_frames(n))
        )
    recipe = """
        base = "v1"
        classes.Person.stages = [{ op = "recentre" }, { op = "rerank", beta = 1.5 }]
        classes.Car.stages = [{ op = "append", donor = "Van" }]
        frames.stages = [{ op = "affine", reference = "real" }]
    """
    assert workspace_fixture.upload_zip(
        workspace_fixture.build_recipe(recipe, name="v3").zip
    ).attribution_valid
    return workspace_fixture


def assert_forecast_matches_server(built):
    response = toy.score_submission(built.zip)
    assert built.forecast.exact
    for key, value in built.forecast.scores.items():
        if key in ("mAP_3d_0.5_R11", "mAP_3d_0.7_R40", "mAP_bev_0.5_R40"):
            assert value in (None, response[key])
        else:
            assert value == pytest.approx(response[key], abs=1.5e-6), key
    return response


@settings(max_examples=25)
@given(st.fixed_dictionaries({part: st.integers(0, 3) for part in PARTS}))
def test_any_combination_of_measured_components_matches_forecast(measured_workspace, version_by_part):
    lines = [
        f'{part if part == "frames" else f"classes.{part}"}.source = "v{n}"'
        for part, n in version_by_part.items()
    ]
    assert_forecast_matches_server(measured_workspace.build_recipe("\n".join(lines), exact=True))


def test_final_selects_best_component_of_every_part(measured_workspace):
    responses = [toy.score_submission(api.export(measured_workspace.ws, f"v{n}").zip) for n in range(4)]
    built = api.build(measured_workspace.ws, "final", exact=True)
    final = assert_forecast_matches_server(built)
    for key in ("score_realism", *(f"AP_3d_0.5_R40_{name}" for name in toy.SCORED_CLASSES)):
        assert final[key] == max(response[key] for response in responses)
    assert final["score_combined"] > max(response["score_combined"] for response in responses)
    assert built.forecast.scores["mAP_bev_0.5_R40"] is None
    assert api.status(measured_workspace.ws).best_mix == pytest.approx(final["score_combined"], abs=1.5e-6)

    best = max(range(4), key=lambda n: responses[n]["score_combined"])
    document, best_document = (
        toy.read_zip(path)[0] for path in (built.zip, api.export(measured_workspace.ws, f"v{best}").zip)
    )
    assert toy.filter_by_class(document, "Unknown") == toy.filter_by_class(best_document, "Unknown")


def test_unmeasured_part_uses_fallback_recipe_unless_exact(workspace_fixture):
    workspace_fixture.import_submission("v1", toy.make_predictions(3))
    api.record(workspace_fixture.ws, "v1", {"Person": 0.2, "Car": 0.6, "realism": 0.9, "Unknown": None})
    with pytest.raises(api.GuardError, match="no usable Van"):
        api.build(workspace_fixture.ws, "final", exact=True)
    with pytest.raises(api.InputError, match="engine import detections FILE --name detector"):
        api.build(workspace_fixture.ws, "final")
    workspace_fixture.ws.bind("detector", "model")
    built = api.build(workspace_fixture.ws, "final")
    assert [name for name, part in built.parts.items() if part.how == "fallback"] == ["Van"]
    forecast = built.forecast
    assert (forecast.exact, forecast.unmeasured, forecast.scores["score_combined"]) == (False, ["Van"], None)
    expected_range = [0.6 * min((0.8 + van) / 3 / 0.7, 1) + 0.36 for van in (0, 1)]
    assert forecast.range["score_combined"] == pytest.approx(expected_range, abs=1e-4)


def test_exact_build_rejected_when_part_is_unmeasured(workspace_fixture):
    with pytest.raises(api.GuardError, match="not exact"):
        workspace_fixture.build_recipe(exact=True)
    assert workspace_fixture.count_rows("submissions") == 0


def test_globally_rescaled_scores_reuse_measurements(workspace_fixture):
    first = toy.make_predictions(1, decimals=1)
    workspace_fixture.upload_zip(workspace_fixture.import_submission("v1", first))
    rescaled = {
        frame: [entry | {"score": entry["score"] * 0.37} for entry in entries]
        for frame, entries in first.items()
    }
    path = toy.write_zip(workspace_fixture.make_path(".zip"), toy.make_zip_members(rescaled))
    assert api.predict(workspace_fixture.ws, path).scores == {
        key: value for key, value in toy.score_submission(path).items() if key != "valid_submission"
    }
    assert api.diff(workspace_fixture.ws, "v1", path).parts["Car"].status == "same ranking"


def test_final_is_valid_and_exact_when_measured_scores_exceed_one(workspace_fixture):
    boxes = toy.make_predictions(1, decimals=1)
    scaled = {
        frame: [entry | {"score": entry["score"] * 3} for entry in entries]
        for frame, entries in boxes.items()
    }
    workspace_fixture.upload_zip(workspace_fixture.import_submission("v1", with_class(boxes, "Van", scaled)))
    built = api.build(workspace_fixture.ws, "final", exact=True)
    assert_forecast_matches_server(built)
    assert api.validate(built.zip, workspace=workspace_fixture.ws).valid
    with pytest.raises(api.GuardError, match=r'Add \[classes.Van\] with source = "v1"'):
        workspace_fixture.build_recipe('base = "v1"')
    assert workspace_fixture.build_recipe('base = "v1"\nclasses.Van.source = "v1"', exact=True).changed == []


def test_invalid_component_is_skipped_with_note(workspace_fixture):
    workspace_fixture.import_submission("v1")
    workspace_fixture.record_scores("v1", make_scores(van=0.1))
    invalid_predictions = toy.make_predictions()
    invalid_predictions["001000"].append({"box": [0, 0, 0, 0, 1, 1, 0], "score": 0.5, "class": "Van"})
    workspace_fixture.import_submission("v2", invalid_predictions)
    workspace_fixture.record_scores("v2", make_scores(van=0.3))
    built = api.build(workspace_fixture.ws, "final", exact=True)
    assert built.parts["Van"].source == "v1"
    assert any("Van of 'v2' was skipped" in note for note in built.notes)


def test_invalid_class_without_ground_truth_does_not_block_final(workspace_fixture):
    invalid_predictions = toy.make_predictions(1)
    invalid_predictions["001000"].append({"box": [0, 0, 0, 0, 1, 1, 0], "score": 0.5, "class": "Unknown"})
    workspace_fixture.import_submission("best", invalid_predictions)
    workspace_fixture.record_scores("best", make_scores())
    assert api.build(workspace_fixture.ws, "final", exact=True).parts["Unknown"].size == 0
    workspace_fixture.import_submission("next")
    workspace_fixture.record_scores("next", make_scores(car=0.1))
    assert api.build(workspace_fixture.ws, "final", exact=True).parts["Unknown"].source == "next"


def test_appended_boxes_keep_flags_in_later_builds(workspace_fixture):
    workspace_fixture.import_submission("v1")
    workspace_fixture.upload_zip(
        workspace_fixture.build_recipe(
            'base = "v1"\nclasses.Car.stages = [{ op = "append", donor = "Van" }]', name="v2"
        ).zip
    )
    assert api.build(workspace_fixture.ws, "final").parts["Car"].derived == {
        "Van": len(toy.get_class_scores(toy.make_predictions(), "Van"))
    }
    with pytest.raises(api.InputError, match="could rank appended boxes"):
        workspace_fixture.build_recipe('base = "v2"\nclasses.Car.stages = [{ op = "rerank", beta = 1 }]')
