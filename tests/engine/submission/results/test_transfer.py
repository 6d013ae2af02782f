"""Transfer rates and noise, using the ECCV 2026 entry's measurements on the toy track."""

import json

import pytest

from engine import api
from tests.support import toy
from tests.support.workspace import MINIMAL_RECIPE, make_scores

SERVER_APS = {"person": 0.1298, "car": 0.6, "van": 0.0073}
LOCAL_APS = {"Person": 0.3, "Car": 0.7, "Van": 0.031}
RESIZE, RERANK = '{{ op = "resize", length = {} }}', '{{ op = "rerank", beta = {} }}'


@pytest.fixture
def baseline_workspace(workspace_fixture):
    workspace_fixture.build_recipe(name="v1")
    workspace_fixture.record_scores("v1", make_scores(**SERVER_APS))
    api.measure(workspace_fixture.ws, "v1", "slice", LOCAL_APS)
    return workspace_fixture


def build_change(workspace_fixture, name, stage, relative_gain, rate=None):
    """Build a change with the relative local gain `relative_gain`. With `rate`, record its server gain."""
    built = workspace_fixture.build_recipe(
        f'base = "v1"\nclasses.{name}.stages = [{stage}]', name=workspace_fixture.make_path("").name
    )
    api.measure(workspace_fixture.ws, built.name, "slice", {name: LOCAL_APS[name] * (1 + relative_gain)})
    if rate is not None:
        workspace_fixture.record_scores(
            built.name,
            make_scores(**SERVER_APS | {name.lower(): SERVER_APS[name.lower()] * (1 + rate * relative_gain)}),
        )
    return built.name


def set_truth_counts(workspace_fixture, **counts):
    path = workspace_fixture.ws.root / "track.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"truth_counts": counts | {"Unknown": 0}}))
    workspace_fixture.ws = api.Workspace(workspace_fixture.ws.root)


def test_four_rates_give_range_that_bounds_forecast(baseline_workspace):
    unmeasured_name = build_change(baseline_workspace, "Person", RESIZE.format(1.5), 0.5)
    measured = [("Person", 0.2, 0.39), ("Car", 0.1, 0.39), ("Person", 0.3, 0.81), ("Van", 1.0, 0.59)]
    for number, (name, relative_gain, rate) in enumerate(measured):
        assert [rates.range for rates in api.transfer(baseline_workspace.ws).rates if rates.range] == []
        before = api.predict(baseline_workspace.ws, unmeasured_name)
        assert (before.unknown, before.range["AP_3d_0.5_R40_Person"]) == (["Person"], (0, 1))
        build_change(baseline_workspace, name, RESIZE.format(1.1 + number / 10), relative_gain, rate)

    result = api.transfer(baseline_workspace.ws)
    assert [transfer.rate for transfer in result.changes] == pytest.approx([0.39, 0.39, 0.81, 0.59], abs=1e-3)
    assert [str(rates) for rates in result.rates if rates.range] == ["39% to 81%, from 4 geometry changes"]
    forecast = api.predict(baseline_workspace.ws, unmeasured_name)
    low, high = 0.1298 * (1 + 0.39 * 0.5), 0.1298 * (1 + 0.81 * 0.5)
    assert forecast.range["AP_3d_0.5_R40_Person"] == pytest.approx((low, high), abs=1e-5)
    combined = [make_scores(**SERVER_APS | {"person": ap})["score_combined"] for ap in (low, high)]
    assert forecast.range["score_combined"] == pytest.approx(combined, abs=1e-5)
    assert (forecast.exact, forecast.unknown, forecast.scores["score_combined"]) == (False, [], None)

    # Rates of geometry changes do not apply to a score change.
    assert api.predict(
        baseline_workspace.ws, build_change(baseline_workspace, "Car", RERANK.format(1), 0.1)
    ).unknown == ["Car"]


def test_change_kind_is_classified_for_builds_and_imports(workspace_fixture):
    def build_car_pipeline(name, *stages):
        workspace_fixture.build_recipe(
            MINIMAL_RECIPE + f'[classes.Car]\nsource = "model"\nstages = [{", ".join(stages)}]', name=name
        )
        return name

    def import_modified_cars(name, length_factor=1.0, reverse=False):
        boxes = toy.make_predictions()
        for entry in (
            prediction for entries in boxes.values() for prediction in entries if prediction["class"] == "Car"
        ):
            entry["box"][3] *= length_factor
            entry["score"] = 1 - entry["score"] if reverse else entry["score"] / length_factor
        workspace_fixture.import_submission(name, boxes)
        return name

    names = [
        build_car_pipeline("a", RERANK.format(1)),
        build_car_pipeline("b", RESIZE.format(2), RERANK.format(1)),
        build_car_pipeline("c", RESIZE.format(2), RERANK.format(0.3), '{ op = "rescale" }'),
        import_modified_cars("d"),
        import_modified_cars("e", length_factor=1.1),
        import_modified_cars("f", length_factor=1.1, reverse=True),
    ]
    for number, name in enumerate(names, 1):
        api.record(workspace_fixture.ws, name, {"Car": number / 10})
        api.measure(workspace_fixture.ws, name, "slice", {"Car": number / 8})
    assert [transfer.kind for transfer in api.transfer(workspace_fixture.ws).changes] == [
        "geometry",
        "score",
        "mixed",
        "geometry",
        "score",
    ]


def test_class_with_flipped_gain_is_flagged_and_can_be_frozen(baseline_workspace):
    for number in range(4):
        build_change(baseline_workspace, "Car", RESIZE.format(1.1 + number / 10), 0.1, 0.5 + number / 10)
    build_change(baseline_workspace, "Car", RESIZE.format(1.9), 0.001, -1)  # both gains are within the floor
    build_change(
        baseline_workspace, "Person", RERANK.format(0.5), 0.0052 / 0.3, -0.0274 / 0.1298 / (0.0052 / 0.3)
    )
    result = api.transfer(baseline_workspace.ws)
    assert (result.flagged, result.classes["Person"].flips) == (["Person"], 1)
    assert (result.changes[-1].local_gain, result.changes[-1].server_gain) == pytest.approx((0.0052, -0.0274))
    assert api.predict(
        baseline_workspace.ws, build_change(baseline_workspace, "Person", RESIZE.format(1.2), 0.2)
    ).unknown == ["Person"]
    assert (
        api.predict(
            baseline_workspace.ws, build_change(baseline_workspace, "Van", RESIZE.format(1.2), 0.2)
        ).unknown
        == []
    )

    api.freeze(baseline_workspace.ws, "Person", "it flips")
    with pytest.raises(api.GuardError, match=r"Person is frozen \(it flips\)"):
        build_change(baseline_workspace, "Person", RESIZE.format(1.3), 0.2)
    assert api.build(baseline_workspace.ws, "final").forecast.exact
    api.unfreeze(baseline_workspace.ws, "Person")
    assert build_change(baseline_workspace, "Person", RESIZE.format(1.3), 0.2)


def test_multiplexed_upload_keeps_improved_class_and_drops_others(baseline_workspace, cli):
    set_truth_counts(baseline_workspace, Person=512, Car=1258, Van=79)
    stages = "".join(f"classes.{name}.stages = [{RESIZE.format(1.2)}]\n" for name in LOCAL_APS)
    multiplexed = baseline_workspace.build_recipe(f'base = "v1"\n{stages}', name="bundle")
    response = make_scores(person=0.11, car=0.56, van=0.0317)
    assert response["score_combined"] < make_scores(**SERVER_APS)["score_combined"]
    parts = baseline_workspace.record_scores("bundle", response).parts
    assert {
        name: (parts[name].verdict, parts[name].kept, parts[name].within_noise) for name in LOCAL_APS
    } == {
        "Person": ("worse", False, False),
        "Car": ("worse", False, False),
        "Van": ("better", True, False),
    }
    assert (
        "Kept for `final`: Van\nDropped: Person, Car"
        in cli("-C", baseline_workspace.ws.root, "record", "bundle", "Van=0.0317").stdout
    )
    final = api.build(baseline_workspace.ws, "final", exact=True)
    assert {name: final.parts[name].source for name in LOCAL_APS} == {
        "Person": "v1",
        "Car": "v1",
        "Van": "bundle",
    }
    assert final.parts["Van"].component == multiplexed.parts["Van"].component
    assert "raised AP from 0.0073 to 0.0317" in api.search_findings(baseline_workspace.ws, ["van"])[0].text


@pytest.mark.parametrize(
    ("object_count", "gain", "is_within_noise"),
    [(27, 0.0083, True), (27, 0.2, False), (1258, 0.0083, False), (1258, 0.0001, True)],
)
def test_gain_is_within_noise_when_below_sampling_error_or_floor(
    baseline_workspace, object_count, gain, is_within_noise
):
    set_truth_counts(baseline_workspace, Person=512, Car=1258, Van=object_count)
    baseline_workspace.build_recipe(f'base = "v1"\nclasses.Van.stages = [{RESIZE.format(1.2)}]', name="v2")
    assert (
        baseline_workspace.record_scores("v2", make_scores(**SERVER_APS | {"van": 0.0073 + gain}))
        .parts["Van"]
        .within_noise
        is is_within_noise
    )


def test_noise_floor_is_default_until_rebuild_is_measured(workspace_fixture, monkeypatch):
    text = MINIMAL_RECIPE + f'[classes.Car]\nsource = "model"\nstages = [{RESIZE.format(1.2345)}]'
    workspace_fixture.record_scores(workspace_fixture.build_recipe(text).name, make_scores(car=0.6))
    result = api.transfer(workspace_fixture.ws)
    assert (result.noise_floor, result.rebuilds) == (0.015, 0)
    monkeypatch.setattr("engine.geometry.canonical._GEOMETRY_DECIMALS", 2)
    monkeypatch.setattr("engine.workspace.cache.get_code_version", lambda: "another release")
    workspace_fixture.record_scores(workspace_fixture.build_recipe(text).name, make_scores(car=0.576))
    result = api.transfer(workspace_fixture.ws)
    assert (result.noise_floor, result.rebuilds) == (pytest.approx(0.04), 1)
    assert result.classes["Car"].noise == pytest.approx(0.024)


@pytest.mark.parametrize(
    "local_scores", [{"Car": "64.3"}, {"Car": "nan"}, {"Car": "0,6"}, {"Cat": 0.5}, {"Car": 0.5, "car": 0.6}]
)
def test_invalid_local_score_is_rejected(baseline_workspace, local_scores):
    with pytest.raises(api.InputError):
        api.measure(baseline_workspace.ws, "v1", "slice", local_scores)
    assert baseline_workspace.count_rows("analyses") == 1
