"""Tests of inputs to `record` that are not a complete server response."""

import pytest

from engine import api
from tests.support import toy
from tests.support.workspace import make_scores


@pytest.mark.parametrize("metric", ["detection", "realism"])
def test_local_scores_are_redirected_to_measure(workspace_fixture, cli, metric):
    workspace_fixture.import_submission("v1")
    options = {
        "detection": [
            "--predictions",
            workspace_fixture.directory / "model.json",
            "--truth",
            workspace_fixture.directory / "truth.json",
        ],
        "realism": [
            "--synthetic",
            workspace_fixture.directory / "twin",
            "--reference",
            workspace_fixture.directory / "real",
        ],
    }
    toy.write_json(workspace_fixture.directory / "truth.json", toy.make_ground_truth())
    document = cli("score", "--track", workspace_fixture.directory / "kit", *options[metric], "--json")
    result = cli(
        "-C",
        workspace_fixture.ws.root,
        "record",
        "v1",
        toy.write_json(workspace_fixture.make_path(".json"), document),
        status=1,
    )
    assert "`engine measure SUBMISSION --split NAME" in result.stderr
    assert workspace_fixture.count_rows("uploads") == 0


@pytest.mark.parametrize("arguments", [["predict", "v1"], ["build", "--recipe", "final"]])
def test_forecast_is_not_recorded_as_a_result(workspace_fixture, cli, arguments):
    workspace_fixture.import_submission("v1")
    workspace_fixture.record_scores("v1", make_scores())
    path = toy.write_json(
        workspace_fixture.make_path(".json"), cli("-C", workspace_fixture.ws.root, *arguments, "--json")
    )
    result = cli("-C", workspace_fixture.ws.root, "record", "v1", path, "--again", status=1)
    assert "holds the engine's forecast" in result.stderr


def test_class_aps_alone_give_mean_ap_and_best_upload(workspace_fixture, cli):
    for seed, car_ap in enumerate((0.3, 0.6)):
        workspace_fixture.import_submission(f"v{seed}", toy.make_predictions(seed))
        api.record(
            workspace_fixture.ws, f"v{seed}", {"Person": 0.2, "Car": car_ap, "Van": 0.1, "Unknown": None}
        )
    rows = cli("-C", workspace_fixture.ws.root, "history", "--json")
    assert [(row["mAP_3d_0.5_R40"], row["score_combined"]) for row in rows] == [(0.2, None), (0.3, None)]
    assert "Scored uploads: 2." in cli("-C", workspace_fixture.ws.root, "status").stdout
    assert api.disclosure(workspace_fixture.ws).submission == "v1"

    api.record(workspace_fixture.ws, "v0", {"realism": 0.5})  # both submissions have the same frames
    expected = [0.6 * mean_ap / 0.7 + 0.4 * 0.5 for mean_ap in (0.2, 0.3)]
    assert [row.score_combined for row in api.history(workspace_fixture.ws)] == pytest.approx(
        expected, abs=1e-6
    )


@pytest.mark.parametrize("values", [{"mAP": 0.3}, {"Car": 0.6}, {"CD": 2.5}])
def test_status_counts_any_recorded_score(workspace_fixture, cli, values):
    workspace_fixture.import_submission("v1")
    assert "No score has been recorded" in cli("-C", workspace_fixture.ws.root, "status").stdout
    api.record(workspace_fixture.ws, "v1", values)
    assert "No score has been recorded" not in cli("-C", workspace_fixture.ws.root, "status").stdout
    assert api.history(workspace_fixture.ws)[0].mean_ap == values.get("mAP")
