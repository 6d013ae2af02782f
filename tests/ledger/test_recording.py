import json
from datetime import date

import pytest

from engine import api
from tests.support import toy
from tests.support.workspace import make_scores

PERSON, CAR = "AP_3d_0.5_R40_Person", "AP_3d_0.5_R40_Car"
REJECTION = {
    "valid_submission": 0, "score_combined": 0, "score_detection": 0, "score_realism": 0,
    "CD": float("inf"), "error_message": "missing declaration",
}  # fmt: skip


@pytest.fixture
def workspace_fixture(workspace_fixture):
    workspace_fixture.import_submission("v1")
    return workspace_fixture


def get_measurements(workspace_fixture):
    rows = workspace_fixture.run_sql(
        "SELECT metric, value, decimals, part, component FROM current_measurements"
    )
    return {row.pop("metric"): row for row in rows}


def test_scores_are_attributed_to_components_with_precision(workspace_fixture):
    workspace_fixture.record_scores("v1", make_scores(person=0.149123))
    parts = {
        row["part"]: row["component"]
        for row in workspace_fixture.run_sql("SELECT part, component FROM submission_parts")
    }
    measurements = get_measurements(workspace_fixture)
    assert measurements[PERSON] == {
        "value": 0.149123,
        "decimals": 6,
        "part": "Person",
        "component": parts["Person"],
    }
    assert (measurements[CAR]["value"], measurements[CAR]["decimals"]) == (
        0.6,
        6,
    )  # the file dropped its trailing zeros
    assert (measurements["MMD"]["decimals"], measurements["EMD"]["component"]) == (8, parts["frames"])
    assert (
        measurements["score_combined"]["component"] is measurements["AP_3d_0.5_R40_Unknown"]["value"] is None
    )


def test_scores_are_read_from_scoring_output_zip(workspace_fixture):
    output = toy.write_zip(
        workspace_fixture.make_path(".zip"),
        {"output/scores.json": json.dumps(make_scores()), "log.txt": "ok"},
    )
    assert api.record(workspace_fixture.ws, "v1", output).scores[CAR] == 0.6


def test_manual_scores_keep_entered_precision(workspace_fixture, cli):
    cli(
        "-C",
        workspace_fixture.ws.root,
        "record",
        "v1",
        "car=0.643",
        "Person=0.149123",
        "realism=0.9126",
        "Unknown=null",
    )
    assert {
        key: row["decimals"] for key, row in get_measurements(workspace_fixture).items() if row["value"]
    } == {
        CAR: 4,
        PERSON: 6,
        "score_realism": 4,
    }


@pytest.mark.parametrize(
    "key", ["score_combined", "score_detection", "score_realism", "mAP_3d_0.5_R40", CAR, "EMD"]
)
@pytest.mark.parametrize(("decimals", "offset"), [(6, 2e-4), (4, 0.003)])
def test_score_contradicting_formula_is_rejected(workspace_fixture, key, decimals, offset):
    response = make_scores(person=0.149123, decimals=decimals)
    with pytest.raises(api.InputError, match="but on toy"):
        workspace_fixture.record_scores("v1", response | {key: round(response[key] + offset, decimals)})
    assert workspace_fixture.count_rows("uploads") == 0
    assert workspace_fixture.record_scores("v1", response).attribution_valid


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        (["AP_3d_0.5_R40_vehicle=0.5"], "another track"),
        (["Persn=0.5"], "Did you mean 'Person'"),
        (["Car=64.3"], "write 64.3% as"),
        (["Car=0,643"], "not a number"),
        (["Car=nan"], "not a number"),
        (["Car=0.6", "car=0.7"], "given twice"),
        (["Car", "0.6"], "not KEY=VALUE"),
        (["combined=0.9", "realism=0.1"], "score_combined is 0.9"),
    ],
)
def test_invalid_assignments_are_rejected(workspace_fixture, assignments, message):
    with pytest.raises(api.InputError, match=message):
        api.record(workspace_fixture.ws, "v1", assignments)


def test_scores_of_another_hidden_set_are_rejected(workspace_fixture):
    workspace_fixture.record_scores("v1", make_scores())
    workspace_fixture.import_submission("v2", toy.make_predictions(1))
    with pytest.raises(api.InputError, match="another hidden set"):
        workspace_fixture.record_scores("v2", make_scores(van=None))


@pytest.mark.parametrize("response", [REJECTION, {"score_combined": 0, CAR: 0}, {"score_realism": 0, CAR: 0}])
def test_rejected_upload_uses_quota_and_adds_no_measurement(workspace_fixture, response):
    assert not workspace_fixture.record_scores("v1", response).accepted
    assert workspace_fixture.count_rows("measurements") == 0
    status = api.status(workspace_fixture.ws)
    assert (status.best, status.uploads_left_today, status.awaiting_score) == (None, 4, [])


def test_unreadable_zip_can_be_recorded_only_as_rejected(workspace_fixture):
    invalid_zip = toy.write_zip(workspace_fixture.directory / "broken.zip", {"declaration.txt": "x"})
    with pytest.raises(api.InputError, match="not a complete submission"):
        workspace_fixture.record_scores(invalid_zip, make_scores())
    assert workspace_fixture.record_scores(invalid_zip, REJECTION).error_message == "missing declaration"
    with pytest.raises(api.Refusal, match="cannot have scored"):
        workspace_fixture.record_scores("broken", make_scores())


def test_unknown_zip_is_imported_only_if_recording_succeeds(workspace_fixture):
    path = toy.write_zip(
        workspace_fixture.directory / "v2.zip", toy.make_zip_members(toy.make_predictions(1))
    )
    with pytest.raises(api.InputError):
        workspace_fixture.record_scores(path, make_scores() | {CAR: 0.9})
    for options in ({"supersede": "nothing to"}, {"uploaded_on": "2999-01-01"}, {"uploaded_on": "1 July"}):
        with pytest.raises(api.InputError):
            workspace_fixture.record_scores(path, make_scores(), **options)
    assert workspace_fixture.count_rows("submissions") == 1
    assert workspace_fixture.record_scores(path, make_scores()).submission == "v2"


def test_repeated_record_counts_once_and_keeps_more_precise_scores(workspace_fixture):
    workspace_fixture.record_scores(
        "v1", make_scores(person=0.149123, decimals=4), uploaded_on=date(2026, 7, 1)
    )
    assert workspace_fixture.record_scores("v1", make_scores(person=0.149123)).new
    assert not workspace_fixture.record_scores("v1", make_scores(person=0.149123, decimals=4)).new
    assert get_measurements(workspace_fixture)[PERSON]["value"] == 0.149123
    assert workspace_fixture.run_sql("SELECT uploaded_on FROM current_uploads") == [
        {"uploaded_on": "2026-07-01"}
    ]
    workspace_fixture.record_scores("v1", make_scores(person=0.149123), again=True)
    assert (
        api.status(workspace_fixture.ws).uploads_left_today,
        api.status(workspace_fixture.ws).uploads_left_in_all,
    ) == (4, 98)


def test_superseded_upload_needs_reason_and_is_retained(workspace_fixture):
    workspace_fixture.record_scores("v1", make_scores(car=0.9))
    with pytest.raises(api.Refusal, match="--supersede"):
        workspace_fixture.record_scores("v1", make_scores(car=0.6))
    with pytest.raises(api.InputError, match="reason is empty"):
        workspace_fixture.record_scores("v1", make_scores(car=0.6), supersede=" ")
    with pytest.raises(api.InputError, match="but on toy"):
        workspace_fixture.record_scores(
            "v1", make_scores() | {CAR: 0.1}, supersede="a rejected correction must change nothing"
        )
    workspace_fixture.record_scores("v1", make_scores(car=0.6), supersede="wrong file")
    assert api.status(workspace_fixture.ws).best_parts["Car"].score == 0.6
    assert workspace_fixture.run_sql(
        f"SELECT list(value ORDER BY upload_id) AS v FROM measurements WHERE metric = '{CAR}'"
    ) == [{"v": [0.9, 0.6]}]
    assert workspace_fixture.run_sql("SELECT reason FROM supersessions") == [{"reason": "wrong file"}]


def test_later_manual_scores_merge_without_losing_precision(workspace_fixture):
    api.record(workspace_fixture.ws, "v1", ["Car=0.643012", "Unknown=null"])
    result = api.record(workspace_fixture.ws, "v1", ["Car=0.6430", "Person=0.2"])
    assert result.scores == {CAR: 0.643012, PERSON: 0.2, "AP_3d_0.5_R40_Unknown": None}
    assert (
        get_measurements(workspace_fixture)[CAR]["decimals"],
        workspace_fixture.count_rows("current_uploads"),
    ) == (6, 1)


@pytest.mark.parametrize(
    ("assignment", "fix"), [("Unknown=0", "Write Unknown=null"), ("Van=null", "Give its AP")]
)
def test_manual_scores_cannot_change_classes_with_truth(workspace_fixture, assignment, fix):
    track_path = workspace_fixture.ws.root / "track.json"
    toy.write_json(
        track_path, json.loads(track_path.read_text()) | {"truth_counts": {"Van": 16, "Unknown": 0}}
    )
    workspace = api.Workspace(workspace_fixture.ws.root)
    with pytest.raises(api.InputError, match=fix):
        api.record(workspace, "v1", ["Car=0.6", assignment])
    assert api.record(
        workspace, "v1", make_scores(van=None)
    ).attribution_valid  # a complete response is verifiable
