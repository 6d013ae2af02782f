import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from engine import api
from engine.cli import main
from engine.cli.framework import COMMAND_SECTIONS
from engine.cli.reference import render_pages
from tests.engine.detector.tiny import write_tiny_detector
from tests.oracles.stages import unflip_box
from tests.support import toy
from tests.support.workspace import MINIMAL_RECIPE, make_scores

DOCS = Path(__file__).parents[3] / "docs"
COMMAND_LINES = [
    "import detections ../model.json --name [red]m --view fx=../model.json",
    "import synthetic ../twin --name twin",
    "import real ../real --name real --skip-forbidden",
    "import test-clouds ../kit",
    "bind detector model",
    "build --recipe paper --name v1 --out ../v1.zip",
    "import submission ../v1.zip --name copy",
    "validate ../v1.zip",
    "predict v1",
    "record v1 ../scores.json",
    "build --recipe final --exact",
    "predict ../v1.zip",
    "diff v1 copy",
    "export v1",
    "status",
    "history",
    "guard audit",
    "guard fingerprint ../kit/detection_test_frames",
    "inspect ../real/0001.bin",
    "stages",
    "ledger sql FROM(sources)",
    "ledger check",
    "findings add note --evidence v1",
    "findings correct 1 better --reason unclear",
    "findings retract 1 --reason wrong",
    "findings list",
    "ledger supersede submission copy --reason duplicate",
]


@pytest.mark.parametrize("flag", [[], ["--json"]])
def test_every_command_prints_text_or_one_json_document(workspace_fixture, cli, monkeypatch, flag):
    toy.write_json(workspace_fixture.directory / "scores.json", make_scores())
    monkeypatch.chdir(workspace_fixture.ws.root)
    for line in COMMAND_LINES:
        output = cli(*(word.replace("FROM(sources)", "FROM sources") for word in line.split()), *flag)
        assert output if flag else output.stdout.strip(), line
    assert "[red]m" in cli("ledger", "sql", "SELECT name FROM sources").stdout


def test_json_scores_use_server_keys(workspace_fixture, cli):
    workspace_fixture.import_submission("v1")
    server_scores = make_scores(person=0.149123)
    path = toy.write_json(workspace_fixture.make_path(".json"), server_scores)
    del server_scores["valid_submission"]
    for command in (("record", "v1", path), ("predict", "v1"), ("build", "--recipe", "final")):
        document = cli("-C", workspace_fixture.ws.root, *command, "--json")
        assert {key: document[key] for key in server_scores} == server_scores
    assert document["exact"] is True


def test_exit_status_is_1_for_invalid_input_and_2_for_usage_error(workspace_fixture, cli, monkeypatch):
    monkeypatch.chdir(workspace_fixture.directory)
    invalid_zip = toy.write_zip(workspace_fixture.make_path(".zip"), {"a": "b"})
    assert "engine init" in cli("status", "--json", status=1)["error"]
    assert "--kit" in cli("validate", invalid_zip, status=1).stderr
    assert len(cli("validate", invalid_zip, "--kit", "kit", "--json", status=1)["problems"]) == 3
    assert "nowhere.bin: No such file" in cli("inspect", "nowhere.bin", status=1).stderr
    for usage in (["build"], ["score", "--track", "lumpi"], ["-C", "ws", "record", "v1"]):
        assert "Usage" in cli(*usage, status=2).stderr


def test_build_imports_neither_torch_nor_numba(workspace_fixture):
    (workspace_fixture.directory / "r.toml").write_text(
        MINIMAL_RECIPE + '[classes.Car]\nsource = "model"\nstages = [{ op = "recentre" }]'
    )
    script = (
        "import sys; from engine.cli import main; main(sys.argv[1:], standalone_mode=False); "
        "sys.exit(bool({'torch', 'numba'} & set(sys.modules)))"
    )
    arguments = [
        "-C",
        workspace_fixture.ws.root,
        "build",
        "--recipe",
        workspace_fixture.directory / "r.toml",
        "--device",
        "cpu",
        "--json",
    ]
    process = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, check=True)
    assert json.loads(process.stdout)["name"] == "r"


def test_every_command_is_in_exactly_one_help_section(cli):
    names = [name for section in COMMAND_SECTIONS.values() for name in section]
    assert sorted(names) == sorted(main.commands)
    lines = cli("--help").stdout.splitlines()
    for heading, section in COMMAND_SECTIONS.items():
        assert lines[lines.index(f"{heading}:") + 1].split()[0] == section[0]


def test_reference_pages_are_current():
    for name, text in render_pages().items():
        assert (DOCS / name).read_text("utf-8") == text, "run `make docs`"


def test_python_page_lists_every_api_name():
    text = (DOCS / "python.md").read_text("utf-8")
    assert [name for name in api.__all__ if f"`{name}" not in text] == []


@pytest.mark.parametrize("head", ["single", "multi"])
def test_detect_matches_openpcdet_and_reports_pillar_cap(reference_data, cli, tmp_path, head):
    directory = reference_data / "expected/pointpillars"
    for name in ("0001.bin", "0002.bin"):
        (tmp_path / name).symlink_to(reference_data / "data/lumpi/real" / name)
    model = ("--config", directory / f"{head}-head.yaml", "--checkpoint", directory / f"{head}-head.pth")
    assert "pillar cap" in cli("detect", tmp_path, *model, "--out", tmp_path / "out.json").stderr
    actual, expected = (
        json.loads(path.read_text())
        for path in (tmp_path / "out.json", directory / f"{head}-head.detections.json")
    )
    assert list(actual) == list(expected)
    for frame in expected:
        assert [entry["class"] for entry in actual[frame]] == [entry["class"] for entry in expected[frame]]
        values = [
            [[*entry["box"], entry["score"]] for entry in detections[frame]]
            for detections in (actual, expected)
        ]
        np.testing.assert_allclose(*values, atol=1e-3, rtol=0)


def test_flip_view_equals_unflipped_detections_on_flipped_cloud(tmp_path):
    model = write_tiny_detector(tmp_path, ["Car", "Van"])

    def run_detect(points, views):
        api.detect(
            toy.write_clouds(tmp_path / "frames", [points]), *model, tmp_path / "out.json", views=views
        )
        return json.loads((tmp_path / "out.json").read_text())["0001"]

    points = toy.make_cloud(0, spread=(20, 20, 2))
    expected = [
        unflip_box(entry["box"], "fx") for entry in run_detect(points * np.float32([-1, 1, 1]), ["id"])
    ]
    assert len(expected) > 10
    np.testing.assert_allclose([entry["box"] for entry in run_detect(points, ["fx"])], expected, atol=2e-6)
    max_scores = [
        max(entry["score"] for entry in run_detect(points, views)) for views in (["id"], ["fx"], ["id", "fx"])
    ]
    assert max_scores[2] < max(max_scores[:2])  # fused: mean score times the fraction of views


def test_detector_source_matches_imported_detections_and_is_cached(workspace_fixture):
    config, checkpoint = write_tiny_detector(workspace_fixture.directory, ["Car", "person"])
    api.detect(
        workspace_fixture.directory / "kit",
        config,
        checkpoint,
        out := workspace_fixture.make_path(".json"),
        workspace=workspace_fixture.ws,
    )
    api.import_detections(workspace_fixture.ws, out, "by-hand")
    api.import_detector(workspace_fixture.ws, checkpoint, config, "detector")
    checkpoint.unlink()
    result = api.build(workspace_fixture.ws, "paper")
    assert result.parts["Person"].size > 0
    assert "'detector' has no Van boxes." in result.notes
    workspace_fixture.ws.bind("detector", "by-hand")
    assert api.build(workspace_fixture.ws, "paper").sha256 == result.sha256
    workspace_fixture.ws.bind("detector", "detector")
    assert api.build(workspace_fixture.ws, "paper").stages_computed == 0
    assert workspace_fixture.run_sql(
        "SELECT count(*) AS n FROM frame_accesses WHERE purpose = 'inference'"
    ) == [{"n": 8}]


def test_detect_replaces_only_detections(workspace_fixture):
    model = write_tiny_detector(workspace_fixture.directory, ["Car"])
    for target in (
        workspace_fixture.ws.database.path,
        workspace_fixture.ws.root / "track.json",
        Path(workspace_fixture.build_recipe().zip),
    ):
        original_bytes = target.read_bytes()
        with pytest.raises(api.InputError, match=r"holds no detections|reserved"):
            api.detect(workspace_fixture.directory / "real", *model, target)
        assert target.read_bytes() == original_bytes


def test_non_ascii_or_malformed_arguments_give_result_or_error_message(workspace_fixture, cli):
    name = workspace_fixture.build_recipe(name="\u8eca" * 100).name
    assert cli("-C", workspace_fixture.ws.root, "predict", name, "--json")["exact"] is False
    assert (
        "not valid" in cli("-C", workspace_fixture.ws.root, "findings", "add", "caf\udce9", status=1).stderr
    )
    assert (
        "values like Car="
        in cli("-C", workspace_fixture.ws.root, "record", name, "Car: 0.6430", status=1).stderr
    )
