import json
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest

from engine import api
from engine.datasets.dataset import open_dataset
from engine.practice import server
from engine.simulation.site.loading import load_site
from engine.structures.labels import Labels
from engine.structures.rig import load_rig_presets
from tests.oracles.detection import compute_detection_scores
from tests.oracles.rays import is_inside_box
from tests.support import toy

SMALL_TRACK_OPTIONS = {"twin_frames": 50, "real_frames": 10, "uploads_per_day": 3}
RECIPE = '[other_classes]\nsource = "model"\n[frames]\nsource = "twin"\n'
# Generating the track takes several seconds, so one worker runs all of these tests.
pytestmark = pytest.mark.xdist_group("practice")


def read_hidden_set(root):
    with np.load(root / "server/hidden.npz") as file:
        return json.loads(file["truth"].tobytes()), file["reference"]


@pytest.fixture(scope="module")
def template_track(tmp_path_factory):
    """A practice track, with a zip built from a noisy copy of the hidden truth."""
    root = tmp_path_factory.mktemp("template") / "practice"
    api.create_practice(root, **SMALL_TRACK_OPTIONS)
    workspace, rng = api.Workspace(root), np.random.default_rng(0)
    detections = {
        frame: [
            {**label, "box": (label["box"] + rng.normal(0, 0.06, 7)).tolist(), "score": rng.random()}
            for label in labels
            if rng.random() < 0.6
        ]
        for frame, labels in read_hidden_set(root)[0].items()
    }
    api.import_detections(workspace, toy.write_json(root / "model.json", detections), "model")
    (root / "v1.toml").write_text(RECIPE)
    api.build(workspace, root / "v1.toml", device="cpu")
    return root


@pytest.fixture
def workspace(template_track, tmp_path):
    def link_or_copy(source, target):
        return (
            Path(target).hardlink_to(source)
            if Path(source).stat().st_size > 4e5 and not source.endswith("duckdb")
            else shutil.copy(source, target)
        )

    return api.Workspace(shutil.copytree(template_track, tmp_path / "practice", copy_function=link_or_copy))


def read_labels_and_first_cloud(workspace, name):
    with open_dataset(workspace, name, "inspection") as dataset:
        return Labels.concatenate_labels(
            [dataset.load_labels(frame) for frame in dataset.frames]
        ), dataset.load_cloud(dataset.frames[0])


def test_track_has_kit_forbidden_frames_and_labelled_splits(workspace, tmp_path):
    track = api.init(tmp_path / "own", workspace.root / "kit", "Team").track
    assert track == workspace.track
    assert (track.simulated, len(track.test_ids), len(track.forbidden_ids), track.truth_counts) == (
        True,
        50,
        100,
        {},
    )
    datasets = {
        dataset.name: (dataset.kind, dataset.frames, dataset.labelled_frames, dataset.simulated)
        for dataset in api.list_datasets(workspace)
    }
    assert datasets == {
        "twin": ("synthetic", 50, 50, True),
        "recording": ("real", 20, 20, True),
        "real": ("real", 10, 10, True),
        "val": ("real", 10, 10, True),
    }
    with pytest.raises(api.GuardError, match="forbidden test frame"):
        api.import_real(workspace, workspace.root / "recording", "unfiltered")


def test_real_domain_differs_from_twin_in_sizes_class_mix_and_rig(workspace):
    (twin, twin_points), (real, real_points) = (
        read_labels_and_first_cloud(workspace, "twin"),
        read_labels_and_first_cloud(workspace, "recording"),
    )
    for name in ("Person", "Car"):
        assert 1.015 < real.box[real.name == name, 3].mean() / twin.box[twin.name == name, 3].mean() < 1.2
    assert (real.name == "Truck").sum() / (real.name == "Van").sum() > 2 * (twin.name == "Truck").sum() / (
        twin.name == "Van"
    ).sum()
    assert np.mean([is_inside_box(real_points, box, 0.15).any() for box in real.box[:20]]) == 1

    api.fit_site(workspace, "real", "site")
    fitted, nominal = load_site(workspace, "site").site.rig, load_rig_presets()["lumpi"]
    errors = np.subtract(
        [sensor.origin for sensor in fitted.sensors], [sensor.origin for sensor in nominal.sensors]
    )
    assert (np.linalg.norm(errors, axis=1) > 0.1).all()
    assert np.linalg.norm(errors, axis=1).max() < 1.5
    assert len(twin_points) == len(real_points) == 50_000


def test_server_scores_match_oracle_and_subsequent_forecast(workspace):
    zip_path = workspace.root / "submissions/v1.zip"
    response = api.submit_practice(workspace.root, zip_path)
    scores = json.loads(Path(response.file).read_text())
    truth = read_hidden_set(workspace.root)[0]
    expected = compute_detection_scores(toy.read_zip(zip_path)[0], truth, workspace.track.classes, sort=None)
    aps = {name: expected[f"AP_3d_0.5_R40_{name}"] for name in workspace.track.classes}
    realism = api.score(
        "lumpi",
        synthetic=workspace.root / "datasets/twin",
        reference=toy.write_clouds(workspace.root / "peek", np.split(read_hidden_set(workspace.root)[1], 50)),
    ).scores
    expected = toy.summarise_scores(aps, [realism[key] for key in ("CD", "MMD", "EMD", "FPD")]) | {
        key: expected[key] for key in ("mAP_3d_0.5_R11", "mAP_3d_0.7_R40", "mAP_bev_0.5_R40")
    }
    assert scores == response.scores == toy.round_scores(expected) | {"simulated": True}
    assert scores["AP_3d_0.5_R40_Unknown"] is None
    assert 0.3 < scores["mAP_3d_0.5_R40"] < 0.7

    assert api.record(workspace, "v1", response.file).notes == []
    forecast = api.build(workspace, "final", exact=True, device="cpu").forecast
    assert forecast.scores["score_combined"] == pytest.approx(scores["score_combined"], abs=2e-6)


def test_server_enforces_quota_and_counts_rejected_uploads(workspace, monkeypatch, cli):
    invalid_zip = toy.write_zip(workspace.root / "bad.zip", {"predictions.json": b"{}"})
    result = cli("-C", workspace.root, "practice", "submit", invalid_zip, "--json", status=1)
    scores = json.loads(Path(result["file"]).read_text())
    assert (scores["valid_submission"], scores["score_combined"], scores["EMD"]) == (0, 0, float("inf"))
    assert "lacks the test frame" in scores["error_message"]
    assert not api.record(workspace, "v1", result["file"]).accepted

    track_path = workspace.root / "track.json"
    track_path.write_text(track_path.read_text().replace('"uploads_per_day": 3', '"uploads_per_day": 50'))
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(api.submit_practice, workspace.root, invalid_zip) for _ in range(4)]
    assert (
        sorted(str(future.exception())[:26] for future in futures)
        == ["None"] * 2 + ["Today's 3 uploads are used"] * 2
    )

    today = server.get_utc_now()
    for day in range(1, 34):
        monkeypatch.setattr(server, "get_utc_now", lambda day=day: today + timedelta(days=day))
        for _ in range(3 if day < 33 else 1):
            uploads_left = api.submit_practice(workspace.root, invalid_zip).uploads_left_today
    assert uploads_left == 0
    with pytest.raises(api.Refusal, match="All 100 uploads are used"):
        api.submit_practice(workspace.root, invalid_zip)
    assert len(list(workspace.root.glob("results/*/scores.json"))) == 100


def test_boxes_with_missing_class_or_nan_are_scored_not_rejected(workspace):
    with zipfile.ZipFile(workspace.root / "submissions/v1.zip") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    truth = read_hidden_set(workspace.root)[0]
    boxes = {
        frame: [{"box": label["box"], "score": 0.5} for label in labels if label["class"] == "Car"]
        for frame, labels in truth.items()
    }
    car_count = sum(map(len, boxes.values()))
    boxes[workspace.track.test_ids[0]].append({"box": [float("nan")] * 7, "score": 0.9})
    members["predictions.json"] = json.dumps(boxes).encode()
    scores = api.submit_practice(
        workspace.root, toy.write_zip(workspace.root / "malformed.zip", members)
    ).scores
    assert scores["AP_3d_0.5_R40_Car"] == round(car_count / (car_count + 1), 6)
    assert scores["AP_3d_0.5_R40_Person"] == 0


def test_only_server_reads_hidden_set(workspace):
    for path in (workspace.root / "server", *(workspace.root / "server").iterdir()):
        for attempt in (
            lambda path=path: api.import_synthetic(workspace, path, "hidden-copy"),
            lambda path=path: api.view(
                workspace.root / "datasets/twin/pcd/000000.npy",
                workspace.track.test_ids[0],
                truth=path,
                synthetic=True,
                out=workspace.root / "hidden.png",
            ),
            lambda path=path: api.score(
                workspace.track, predictions=workspace.root / "model.json", truth=path
            ),
        ):
            with pytest.raises((api.InputError, IsADirectoryError)):
                attempt()
    times = np.loadtxt(workspace.root / "recording/Label.csv", delimiter=",", skiprows=1, usecols=0)
    assert times.max() == 1.9
    published = {
        path.stem
        for directory in ("recording/lidar", "kit/detection_test_frames")
        for path in (workspace.root / directory).iterdir()
    }
    assert published & set(workspace.track.forbidden_ids) == set(workspace.track.test_ids)
    shutil.rmtree(workspace.root / "server")  # only the server needs this directory
    assert api.check(workspace).ok
    assert api.build(workspace, workspace.root / "v1.toml", device="cpu").name == "v1"


def test_practice_output_is_labelled_simulated(workspace, cli, workspace_fixture):
    assert "simulated" in cli("-C", workspace.root, "history").stderr
    assert cli("-C", workspace.root, "status", "--json")["simulated"] is True
    assert "simulated" not in cli("-C", workspace_fixture.ws.root, "status", "--json")
    with zipfile.ZipFile(workspace.root / "submissions/v1.zip") as archive:
        assert b"simulated" in archive.read("declaration.txt")
    api.import_real(workspace_fixture.ws, workspace.root / "recording", "borrowed")
    assert api.show_dataset(workspace_fixture.ws, "borrowed").simulated
    name = workspace_fixture.build_recipe().name
    with pytest.raises(api.InputError, match="practice server's simulated scores"):
        workspace_fixture.record_scores(
            name, toy.summarise_scores({"Person": 0.1, "Car": 0.2, "Van": 0.3}) | {"simulated": True}
        )


def test_create_practice_resumes_and_rejects_conflicting_arguments(workspace, tmp_path):
    deleted_path = workspace.root / "datasets/twin/pcd/000003.npy"
    original = deleted_path.read_bytes()
    deleted_path.unlink()
    assert api.create_practice(workspace.root, **SMALL_TRACK_OPTIONS).datasets == {
        "twin": 50,
        "recording": 20,
        "real": 10,
        "val": 10,
    }
    assert deleted_path.read_bytes() == original
    with pytest.raises(api.InputError, match="practice track with other settings"):
        api.create_practice(workspace.root, **SMALL_TRACK_OPTIONS, seed=1)
    with pytest.raises(api.InputError, match="already contains other files"):
        api.create_practice(tmp_path, **SMALL_TRACK_OPTIONS)
    with pytest.raises(api.InputError, match="--twin-frames cannot be 49"):
        api.create_practice(tmp_path / "new", twin_frames=49)
    with pytest.raises(api.InputError, match="not a practice track"):
        api.submit_practice(tmp_path, workspace.root / "submissions/v1.zip")
