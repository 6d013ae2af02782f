import json
from pathlib import Path

import pytest

from engine import api


def test_demo_forecast_matches_server_and_rerun_uploads_nothing(cli, tmp_path):
    arguments = (
        "demo",
        tmp_path / "demo",
        "--twin-frames",
        60,
        "--epochs",
        1,
        "--seed",
        7,
        "--device",
        "cpu",
    )
    result = cli(*arguments, "--json")
    score_files = sorted(Path(result["workspace"]).glob("results/*/scores.json"))
    scores = [json.loads(path.read_text()) for path in score_files]
    assert len(scores) == 5
    assert result["server"] == {key: scores[-1][key] for key in result["server"]}
    forecast = {key: value for key, value in result["forecast"].items() if value is not None}
    assert {"score_combined", "score_realism", "AP_3d_0.5_R40_Car", "AP_3d_0.5_R40_Person"} <= set(forecast)
    assert forecast == pytest.approx({key: scores[-1][key] for key in forecast}, abs=2e-6)
    for key in (key for key in forecast if key.startswith("AP_")):
        assert scores[-1][key] == max(upload_scores[key] for upload_scores in scores[:-1])
    assert scores[-1]["score_combined"] > scores[0]["score_combined"]
    assert len({upload_scores["score_realism"] for upload_scores in scores}) == 1

    stdout = cli(*arguments).stdout
    assert f"{scores[-1]['score_combined']:.6f}" in stdout
    assert "simulated" in stdout
    assert sorted(Path(result["workspace"]).glob("results/*/scores.json")) == score_files


def test_demo_completes_when_no_probe_improves_on_baseline(tmp_path, monkeypatch):
    monkeypatch.setattr("engine.practice.demo._PROBES", ("baseline",))
    monkeypatch.setattr(
        "engine.practice.demo.train", lambda workspace, *_, **__: import_empty_detections(workspace, tmp_path)
    )
    result = api.run_demo(tmp_path / "demo", twin_frames=50)
    assert result.server == result.baseline
    assert [upload.submission.name for upload in api.Workspace(tmp_path / "demo").load_history().uploads] == [
        "baseline",
        "final-1",
    ]


def import_empty_detections(workspace, directory):
    (path := directory / "nothing.json").write_text(
        json.dumps({frame: [] for frame in workspace.track.test_ids})
    )
    api.import_detections(workspace, path, "detector")
