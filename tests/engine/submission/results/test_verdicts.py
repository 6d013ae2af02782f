import pytest

from engine import api
from tests.support import toy
from tests.support.workspace import make_scores

MULTIPLEXED = """
base = "v1"
classes.Person.stages = [{ op = "resize", length = 1.12 }]
classes.Van.stages = [{ op = "threshold", min_score = 0.5 }]
"""


@pytest.fixture
def multiplexed_workspace(workspace_fixture):
    workspace_fixture.import_submission("v1")
    workspace_fixture.record_scores("v1", make_scores(person=0.2, car=0.643012, van=0.1))
    workspace_fixture.build_recipe(MULTIPLEXED, name="probe")
    return workspace_fixture


def get_outcomes(result):
    return {part: (verdict.role, verdict.verdict) for part, verdict in result.parts.items()}


def get_final_sources(workspace_fixture):
    return {
        part: built_part.source
        for part, built_part in api.build(workspace_fixture.ws, "final").parts.items()
        if part in ("Person", "Van")
    }


def test_changed_parts_get_independent_verdicts(multiplexed_workspace):
    result = multiplexed_workspace.record_scores("probe", make_scores(person=0.25, car=0.643012, van=0.02))
    assert get_outcomes(result) == {
        "Person": ("change", "better"),
        "Car": ("control", "held"),
        "Van": ("change", "worse"),
        "frames": ("control", "held"),
    }
    assert result.parts["Person"].gain == pytest.approx(0.05)
    assert get_final_sources(multiplexed_workspace) == {
        "Person": "probe",
        "Van": "v1",
    }  # although the combined score decreased


def test_control_holds_when_recorded_with_fewer_decimals(multiplexed_workspace):
    result = multiplexed_workspace.record_scores(
        "probe", make_scores(person=0.20002, car=0.643012, decimals=4)
    )
    assert result.attribution_valid
    assert result.parts["Person"].verdict == "same"
    assert api.predict(multiplexed_workspace.ws, "probe").scores["AP_3d_0.5_R40_Car"] == 0.643012


@pytest.mark.parametrize(
    ("moved", "part"),
    [({"car": 0.643015}, "Car"), ({"car": 0.643012, "distances": (2.5, 0.001, 1.61, 0.9)}, "frames")],
)
def test_control_mismatch_excludes_scores_from_final(multiplexed_workspace, moved, part):
    result = multiplexed_workspace.record_scores("probe", make_scores(person=0.5, **moved))
    assert result.attribution_valid is False
    assert (result.parts[part].verdict, result.parts["Person"].verdict) == ("moved", "unattributed")
    assert get_final_sources(multiplexed_workspace) == {"Person": "v1", "Van": "v1"}
    assert not api.predict(multiplexed_workspace.ws, "probe").exact
    status = api.status(multiplexed_workspace.ws)
    assert (status.best.name, status.invalid_attributions) == ("v1", ["probe"])
    assert multiplexed_workspace.run_sql("SELECT list(valid ORDER BY id) AS valid FROM current_uploads") == [
        {"valid": [True, False]}
    ]


@pytest.mark.parametrize("should_supersede", [False, True])
def test_correcting_earlier_record_restores_attribution(multiplexed_workspace, should_supersede):
    assert not multiplexed_workspace.record_scores(
        "probe", make_scores(person=0.5, car=0.7)
    ).attribution_valid
    if should_supersede:
        api.supersede(multiplexed_workspace.ws, "upload", 1, "another upload's scores")
    else:
        assert multiplexed_workspace.record_scores(
            "v1", make_scores(car=0.7), supersede="a typo"
        ).attribution_valid
    assert get_final_sources(multiplexed_workspace)["Person"] == "probe"
    assert multiplexed_workspace.run_sql("SELECT bool_and(valid) AS valid FROM current_uploads") == [
        {"valid": True}
    ]


def test_imported_submission_has_controls_without_base(multiplexed_workspace):
    boxes = toy.make_predictions()
    boxes["001000"].append({"box": [0, 0, 0, 1, 1, 1, 0], "score": 0.5, "class": "Car"})
    multiplexed_workspace.import_submission("v2", boxes)
    result = multiplexed_workspace.record_scores("v2", make_scores(car=0.7))
    assert (get_outcomes(result)["Car"], get_outcomes(result)["Van"]) == (
        ("change", "better"),
        ("control", "held"),
    )


def test_diff_describes_changed_parts(multiplexed_workspace):
    result = api.diff(multiplexed_workspace.ws, "v1", "probe")
    person_scores, van_scores = (
        toy.get_class_scores(toy.make_predictions(), name) for name in ("Person", "Van")
    )
    removed_count = sum(score < 0.5 for score in van_scores)
    assert result.changed == ["Person", "Van"]
    assert result.parts["Person"].detail == f"boxes differ: length in {len(person_scores)}"
    assert (
        result.parts["Van"].detail
        == f"{len(van_scores) - removed_count} boxes kept, {removed_count} removed, 0 added"
    )
    assert (result.parts["Car"].status, result.parts["Van"].scores) == ("identical", (0.1, None))


def test_status_reports_best_scores_and_quota(multiplexed_workspace):
    status = api.status(multiplexed_workspace.ws)
    assert (status.best.name, status.best.score_combined) == (
        "v1",
        make_scores(car=0.643012)["score_combined"],
    )
    assert (status.best_parts["Car"].score, status.best_parts["Car"].submission) == (0.643012, "v1")
    assert (status.uploads_left_today, status.uploads_left_in_all, status.awaiting_score) == (
        4,
        99,
        ["probe"],
    )


def test_predict_fails_when_server_would_reject_zip(multiplexed_workspace):
    path = toy.write_zip(
        multiplexed_workspace.make_path(".zip"), toy.make_zip_members() | {"declaration.txt": ""}
    )
    with pytest.raises(api.InputError, match="would reject"):
        api.predict(multiplexed_workspace.ws, path)


@pytest.mark.parametrize("summary", ["score_combined", "mAP_3d_0.5_R40", "score_detection"])
def test_summary_score_reveals_mismatch_of_unreported_control(multiplexed_workspace, summary):
    response = make_scores(person=0.25, car=0.643012, van=0.02, decimals=4)
    partial_scores = {"Person": 0.25, "Van": 0.02, summary: response[summary]}
    assert not api.record(
        multiplexed_workspace.ws, "probe", partial_scores | {summary: round(response[summary] - 0.01, 4)}
    ).attribution_valid
    assert get_final_sources(multiplexed_workspace)["Person"] == "v1"
    assert api.record(multiplexed_workspace.ws, "probe", partial_scores, supersede="a typo").attribution_valid


def test_realism_is_checked_against_recorded_distances(workspace_fixture):
    workspace_fixture.import_submission("v1")
    api.record(workspace_fixture.ws, "v1", {"CD": 2.5, "MMD": 0.001, "EMD": 1.6, "FPD": 0.9})
    workspace_fixture.build_recipe(MULTIPLEXED, name="probe")
    assert api.record(workspace_fixture.ws, "probe", {"realism": 0.5}).parts["frames"].verdict == "moved"


def test_difference_in_last_decimal_is_significant(multiplexed_workspace):
    assert (
        multiplexed_workspace.record_scores("probe", make_scores(person=0.200001, car=0.643012))
        .parts["Person"]
        .verdict
        == "better"
    )
    assert not multiplexed_workspace.record_scores(
        "probe", make_scores(car=0.643013), supersede="test"
    ).attribution_valid


def test_empty_class_is_forecast_to_score_zero(multiplexed_workspace):
    built = multiplexed_workspace.build_recipe('base = "v1"\nclasses.Van.empty = true', exact=True)
    assert built.forecast.scores["score_combined"] == pytest.approx(
        make_scores(car=0.643012, van=0)["score_combined"], abs=1e-6
    )
    assert (
        multiplexed_workspace.record_scores(built.name, make_scores(car=0.643012, van=0.3))
        .parts["Van"]
        .verdict
        == "moved"
    )


def test_forecast_ignores_summary_that_contradicts_parts(workspace_fixture):
    workspace_fixture.import_submission("v1")
    api.record(workspace_fixture.ws, "v1", {"combined": 0.9})
    workspace_fixture.import_submission("v1 again")
    workspace_fixture.record_scores("v1 again", make_scores(), again=True)
    assert api.predict(workspace_fixture.ws, "v1").scores["score_combined"] == make_scores()["score_combined"]
    assert any("'v1' scored 0.9" in note for note in api.build(workspace_fixture.ws, "final").notes)


def test_ambiguous_rebuilt_name_is_rejected(multiplexed_workspace):
    first, second = (
        multiplexed_workspace.build_recipe(MULTIPLEXED.replace("1.12", factor)) for factor in ("2.0", "1.05")
    )
    assert (first.name, second.name) == ("recipe", "recipe-2")
    for operation in (
        lambda: multiplexed_workspace.record_scores("recipe", make_scores(car=0.643012)),
        lambda: multiplexed_workspace.build_recipe('base = "recipe"'),
    ):
        with pytest.raises(
            api.InputError, match="'recipe-2' for the latest build, or 'recipe-1' for the first"
        ):
            operation()
    assert multiplexed_workspace.record_scores("recipe-1", make_scores(car=0.643012)).submission == "recipe"
    assert api.export(multiplexed_workspace.ws, "recipe").sha256 == first.sha256
    with pytest.raises(api.InputError, match="more than once"):
        multiplexed_workspace.record_scores("recipe", make_scores(person=0.3, car=0.643012))


def test_zip_with_two_names_is_recorded_under_build_name(multiplexed_workspace):
    path = api.export(
        multiplexed_workspace.ws, "probe", out=multiplexed_workspace.directory / "upload.zip"
    ).zip
    api.import_submission(multiplexed_workspace.ws, path, "copy")
    assert multiplexed_workspace.record_scores(path, make_scores(car=0.643012)).submission == "probe"


def test_status_names_missing_aps_until_class_without_ground_truth_is_recorded(workspace_fixture):
    workspace_fixture.build_recipe(name="v1")
    api.record(workspace_fixture.ws, "v1", {"Car": 0.6, "Person": 0.2, "Van": 0.1})
    assert api.history(workspace_fixture.ws)[0].mean_ap is None
    (note,) = api.status(workspace_fixture.ws).notes
    assert "'v1' has no mAP, because no AP is recorded for Unknown." in note
    assert "Unknown=null" in note

    api.record(workspace_fixture.ws, "v1", {"Car": 0.6, "Person": 0.2, "Van": 0.1, "Unknown": None})
    assert api.history(workspace_fixture.ws)[-1].mean_ap == pytest.approx(0.3)
    assert api.status(workspace_fixture.ws).notes == []
