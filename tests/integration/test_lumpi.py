"""End-to-end tests on the ECCV 2026 LUMPI entry."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from engine import api
from tests.oracles import stages as oracle
from tests.support import toy
from tests.support.workspace import (
    create_stand_in_workspace,
    import_entry_detections,
    write_stand_in_paper_recipe,
)

GUIDE = Path(__file__).parents[2] / "docs/lumpi-entry.md"
VIEWS = ("id", "fx", "fy", "fxy")
EXPECTED_BOX_COUNTS = {
    "Person": 6449,
    "Car": 2259,
    "Van": 633,
    "Truck": 766,
    "Bicycle": 1517,
    "Motorcycle": 1883,
    "Bus": 191,
    "Unknown": 499,
}


def load_json(path):
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def lumpi_data(reference_data):
    return reference_data / "data/lumpi"


@pytest.fixture(scope="module")
def guide_run(lumpi_data, tmp_path_factory):
    """The workspace that the commands of `docs/lumpi-entry.md` create, and their standard output."""
    directory = tmp_path_factory.mktemp("guide")
    script = "".join(re.findall(r"```sh\n(.*?)```", GUIDE.read_text("utf-8"), re.DOTALL))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"DATA": str(lumpi_data), "PATH": path}
    process = subprocess.run(
        ["bash", "-euc", script], cwd=directory, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return api.Workspace(directory / "lumpi"), process.stdout


def test_guide_reproduces_published_box_counts(guide_run, lumpi_data):
    document, _ = toy.read_zip(guide_run[0].root / "submissions/rebuilt.zip")
    assert {
        name: len(toy.get_class_scores(document, name)) for name in EXPECTED_BOX_COUNTS
    } == EXPECTED_BOX_COUNTS
    # Re-centring and re-ranking do not change these columns, so they must equal the published entry's.
    published = load_json(lumpi_data / "entry/predictions.json")
    for name, columns in {
        "Person": slice(2, 6),
        "Car": slice(7),
        "Truck": slice(7),
        "Motorcycle": slice(7),
    }.items():
        for frame in published:
            actual, expected = (
                np.array([entry["box"][columns] for entry in toy.filter_by_class({0: side[frame]}, name)[0]])
                for side in (document, published)
            )
            assert np.abs(actual[:, None] - expected).max(axis=2).min(axis=1).max() < 2e-3, (name, frame)


def test_guide_forecasts_published_scores_exactly(guide_run, lumpi_data):
    workspace, stdout = guide_run
    path = workspace.root / "submissions/final-1.zip"
    forecast, reported = api.predict(workspace, path), load_json(lumpi_data / "entry/scores.json")
    del reported["valid_submission"]
    assert forecast.exact
    assert {key: forecast.scores[key] for key in reported} == reported
    assert re.search(r"Forecast: exact.*\n.*\nscore_combined +0\.4793", stdout)
    assert api.validate(path, kit=lumpi_data / "kit").valid
    document, published = toy.read_zip(path)[0], load_json(lumpi_data / "entry/predictions.json")
    assert all(
        toy.filter_by_class(document, name) == toy.filter_by_class(published, name)
        for name in EXPECTED_BOX_COUNTS
    )


def test_documented_queries_return_expected_rows(guide_run):
    (block,) = re.findall(r"```sql\n(.*?)```", (GUIDE.parent / "ledger.md").read_text("utf-8"), re.DOTALL)
    history, derived, accesses = (api.sql(guide_run[0], query) for query in block.split("\n\n"))
    assert [row["value"] for row in history] == [0.1491]
    assert sorted(tuple(row.values()) for row in derived) == [
        ("Car", "Van", 164),
        ("Motorcycle", "Bicycle", 1517),
        ("Truck", "Bus", 191),
    ]
    assert ("source 'real'", "alignment", True, 30) in [tuple(row.values()) for row in accesses]


def test_guide_aligned_frames_have_expected_realism(guide_run, lumpi_data, reference_data, tmp_path):
    frames = toy.read_zip(guide_run[0].root / "submissions/final-1.zip")[1]
    directory = toy.write_clouds(tmp_path, [np.frombuffer(frame, "<f4") for frame in frames])
    expected = load_json(reference_data / "expected/realism/values.json")["affine_0.9"]
    actual = api.score("lumpi", synthetic=directory, reference=lumpi_data / "real").scores
    assert actual == pytest.approx(expected, abs=1e-6)


@pytest.fixture
def workspace_and_clouds(lumpi_data, tmp_path):
    return create_stand_in_workspace(lumpi_data, tmp_path)


def test_paper_recipe_builds_valid_zip_from_checkpoint(workspace_and_clouds, reference_data, lumpi_data):
    workspace, _ = workspace_and_clouds
    model = reference_data / "expected/pointpillars"
    api.import_detector(workspace, model / "multi-head.pth", model / "multi-head.yaml", "detector")
    result = api.build(workspace, "paper")
    assert api.validate(result.zip, kit=lumpi_data / "kit").valid
    assert any("pillar cap" in note for note in result.notes)
    document, first_frame = toy.read_zip(result.zip)[0], workspace.track.test_ids[0]
    expected = load_json(model / "multi-head.detections.json")["0001"]
    assert len(toy.get_class_scores(document, "Person")) > 0
    for name, length_scale in (("Car", 1), ("Truck", 1.154)):
        boxes = np.array([entry["box"] for entry in expected if entry["class"] == name]) * [
            1,
            1,
            1,
            length_scale,
            1,
            1,
            1,
        ]
        np.testing.assert_allclose(
            [entry["box"] for entry in toy.filter_by_class(document, name)[first_frame]], boxes, atol=1e-3
        )


def test_paper_recipe_matches_reference_implementation(workspace_and_clouds, lumpi_data):
    workspace, clouds = workspace_and_clouds
    directory = lumpi_data / "detections"
    import_entry_detections(workspace, lumpi_data)
    with pytest.raises(api.Refusal, match="contain no point above the ground"):
        api.build(workspace, "paper")
    document, _ = toy.read_zip(api.build(workspace, write_stand_in_paper_recipe(workspace)).zip)
    run7, dens1 = load_json(directory / "run7.json"), load_json(directory / "dens1.json")
    views = {view: load_json(directory / f"tta_{view}.json") for view in VIEWS}
    for frame in workspace.track.test_ids[::10]:
        expected = oracle.apply_paper_recipe(
            run7[frame], {v: views[v][frame] for v in VIEWS}, dens1[frame], clouds[frame]
        )
        for name, entries in expected.items():
            actual = sorted(toy.filter_by_class(document, name)[frame], key=lambda entry: -entry["score"])
            if not entries:
                assert not actual
                continue
            boxes, scores = (np.array(column) for column in zip(*entries, strict=True))
            distance = np.abs(np.array([entry["box"] for entry in actual])[:, None] - boxes).max(axis=2)
            assert len(actual) == len(entries)
            assert distance.min(axis=1).max() < 1e-5, (frame, name)
            assert (np.diff(scores[distance.argmin(axis=1)]) < 1e-9).all(), (frame, name)


def test_paper_recipe_leaves_v2x_real_boxes_unchanged(reference_data, lumpi_data, tmp_path):
    workspace = api.init(tmp_path / "ws", reference_data / "data/v2x-real/kit", "Team")
    boxes = {
        frame: [{"box": [i, 0, 0, 4, 2, 2, 0.1], "score": 0.01 + i / 100, "class": "vehicle"}]
        for i, frame in enumerate(workspace.track.test_ids)
    }
    api.import_detections(workspace, toy.write_json(tmp_path / "boxes.json", boxes), "detector")
    api.import_synthetic(
        workspace, toy.write_clouds(tmp_path / "twin", toy.make_synthetic_frames(frame_count=50)), "twin"
    )
    api.import_real(workspace, toy.write_clouds(tmp_path / "real", {"10_000300": toy.make_cloud(0)}), "real")
    result = api.build(workspace, "paper")
    assert toy.read_zip(result.zip)[0] == boxes
    with pytest.raises(api.InputError, match="another track"):
        api.record(workspace, result.name, lumpi_data / "entry/scores.json")
