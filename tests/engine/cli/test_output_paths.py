"""Every command with an output path, run against existing user files and reserved paths."""

import ast
import zipfile
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import pytest

import engine
from engine import api
from engine.cli import main
from engine.training.loop import TrainingLoop
from tests.engine.detector.tiny import write_tiny_detector
from tests.engine.simulation.rigs import write_rig_file
from tests.engine.simulation.site import analytic_lidar, traffic
from tests.engine.simulation.site.test_fitting import LIDARS, import_recording
from tests.engine.training import toys
from tests.ledger.test_sql_validation import read_directory_contents
from tests.support import toy


class OutputCase(NamedTuple):
    command: str
    parameter: str  # the option, or the name of the argument
    arguments: str = ""
    suffix: str = ""  # empty for a directory
    slow_function: str | None = None  # must not run when the path is rejected

    def __str__(self):
        return f"{self.command} {self.parameter}"

    def get_arguments(self, path):
        option = [self.parameter] if self.parameter.startswith("--") else []
        return [*self.command.split(), *self.arguments.split(), *option, path]


ENCODE_ROWS = "engine.operations.query_exports.encode_rows"
REPLACING_CASES = [
    OutputCase(
        "detect",
        "--out",
        "../real --config ../tiny.yaml --checkpoint ../tiny.pth",
        ".json",
        "engine.operations.detect.open_detector",
    ),
    OutputCase("findings list", "--out", "", ".json", ENCODE_ROWS),
    OutputCase("findings search", "--out", "word", ".parquet", ENCODE_ROWS),
    OutputCase("ledger query", "--out", "best", ".csv", ENCODE_ROWS),
    OutputCase("ledger sql", "--out", "VALUES(1)", ".csv", ENCODE_ROWS),
    OutputCase(
        "realism",
        "--out",
        "paper --seeds 2",
        ".png",
        "engine.experiments.realism.analysis.resolve_frames_plan",
    ),
    OutputCase("report", "--out", "", ".html", "engine.report.run.collect_contents"),
    OutputCase(
        "sampling", "--plot", "town --sampler irfs", ".png", "engine.sampling.frame_weights.weigh_datasets"
    ),
    OutputCase("view", "--out", "town 0", ".png", "engine.visualization.plot.render_scene_png"),
    OutputCase("build", "--out", "--recipe ../recipe.toml", ".zip", "engine.submission.build.run.plan_parts"),
    OutputCase("export", "--out", "v1", ".zip"),
    OutputCase("site show", "--out", "crossing", ".toml"),
    OutputCase("site show", "--rig-out", "crossing", ".toml"),
]
FILE_CASES = [
    *REPLACING_CASES,
    OutputCase(
        "calibrate",
        "--out",
        "small --split fit",
        ".toml",
        "engine.experiments.analysis.calibration.open_evaluation_split",
    ),
    OutputCase(
        "tune",
        "--out",
        "small --split fit --confirm check",
        ".toml",
        "engine.experiments.tuning.run.open_evaluation_split",
    ),
]
DIRECTORY_CASES = [
    OutputCase("align", "--out", "town --name new --like paper"),
    OutputCase("dataset export", "out", "--train town"),
    OutputCase("dataset export-frames", "out", "--dataset town"),
    OutputCase("demo", "directory"),
    OutputCase("export-detector", "--out", "tiny"),
    OutputCase("init", "directory", "--kit ../kit --team Team"),
    OutputCase("ledger backup", "out"),
    OutputCase("ledger export", "out"),
    OutputCase("ledger restore", "directory", "."),
    OutputCase("practice create", "directory"),
    OutputCase("simulate insert", "--out", "town --name new --rig hdl64"),
    OutputCase("simulate repair", "--out", "town --name new --scale 1 --no-riders"),
    OutputCase("simulate scenes", "--out", "--name new --frames 1 --rig hdl64"),
]
# The path parameters that a command only reads.
INPUT_PARAMETERS = {
    "": "-C",
    "detect": "frames --config --checkpoint",
    "export-detector": "--data",
    "guard fingerprint": "sequence",
    "import detections": "path",
    "import detector": "checkpoint --config",
    "import real": "path",
    "import submission": "path",
    "import synthetic": "path",
    "import test-clouds": "path",
    "init": "--kit",
    "inspect": "path",
    "ledger restore": "source",
    "practice submit": "zip_path",
    "sampling": "--infos --root",
    "score": "--predictions --truth --synthetic --reference",
    "validate": "zip_path --kit",
    "view": "--truth",
}


@pytest.fixture(scope="module")
def populated_template(template_site_workspace, tmp_path_factory):
    template = template_site_workspace.copy_to(tmp_path_factory.mktemp("outputs"))
    api.import_synthetic(
        template.ws, toys.write_dataset(template.directory / "town", map(toys.make_frame, range(8))), "town"
    )
    config, checkpoint = write_tiny_detector(template.directory, ["Car"])
    api.import_detector(template.ws, checkpoint, config, "tiny")
    import_recording(template, analytic_lidar.scan_frames(LIDARS, 6), traffic.make_car_frames(6))
    api.fit_site(template.ws, "recording", "crossing")
    template.build_recipe(name="v1")
    template.ws.bind("detector", "model")
    template.ws.bind("real", "fit")
    return template


@pytest.fixture
def workspace_fixture(populated_template, tmp_path, monkeypatch):
    workspace_copy = populated_template.copy_to(tmp_path)
    monkeypatch.chdir(workspace_copy.ws.root)
    return workspace_copy


def iterate_path_parameters(command, names=()):
    for parameter in command.params:
        is_output_name = parameter.name.startswith(("out", "plot")) or parameter.name.endswith("_out")
        if isinstance(parameter.type, click.Path | click.File) or (
            is_output_name and parameter.name != "held_out"
        ):
            yield " ".join(names), parameter.opts[0]
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from iterate_path_parameters(subcommand, (*names, name))


def test_every_path_parameter_is_an_input_or_has_an_output_case():
    input_parameters = {
        (command, name) for command, names in INPUT_PARAMETERS.items() for name in names.split()
    }
    output_parameters = {(case.command, case.parameter) for case in FILE_CASES + DIRECTORY_CASES}
    assert set(iterate_path_parameters(main)) == input_parameters | output_parameters
    assert not [name for _, name in input_parameters if "out" in name]


def test_only_listed_modules_import_the_unchecked_writers():
    """Any other module must use `write_output`."""
    root = Path(engine.__file__).parent
    actual = {
        path.relative_to(root).as_posix()
        for path in root.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.alias) and node.name in ("write_durably", "publish_file")
    }
    assert actual == {
        "submission/build/export.py",  # after `check_overwrite`
        "submission/build/finalize.py",  # after `check_overwrite`
        "practice/demo.py",  # missing recipes
        "simulation/output.py",  # after `check_output_file`
        "training/run_directory.py",  # resume.bin, which holds its own digest
        "workspace/backups.py",  # a new directory, or missing files and damaged objects
        "operations/init_workspace.py",  # a new directory
        "workspace/outputs.py",
        "workspace/workspace.py",  # `bind` edits engine.toml
    }


def edit_file(path):
    """Change the content and keep the format valid."""
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr("notes.txt", "edited")
    else:
        path.write_bytes(path.read_bytes() + b"\n")


def forbid_slow_function(case, monkeypatch):
    if case.slow_function:
        monkeypatch.setattr(
            case.slow_function, lambda *_, **__: pytest.fail("The path was checked too late.")
        )


@pytest.mark.parametrize("case", REPLACING_CASES, ids=str)
def test_rerun_succeeds_until_output_is_edited(workspace_fixture, cli, monkeypatch, case):
    path = workspace_fixture.directory / f"output{case.suffix}"
    cli(*case.get_arguments(path))
    api.add_finding(workspace_fixture.ws, "word", ["model"])
    cli(*case.get_arguments(path))
    edit_file(path)
    expected = path.read_bytes()
    forbid_slow_function(case, monkeypatch)
    assert "already exists" in cli(*case.get_arguments(path), status=1).stderr
    assert path.read_bytes() == expected


@pytest.mark.parametrize("case", FILE_CASES, ids=str)
def test_users_file_of_same_format_is_kept(workspace_fixture, cli, monkeypatch, case):
    path = workspace_fixture.directory / f"labels{case.suffix}"
    expected = {
        ".csv": b"time,object id,class\n1,2,Car\n",
        ".json": (workspace_fixture.directory / "model.json").read_bytes()
        if case.command == "detect"
        else b'[{"a": 1}]',
        ".parquet": next(workspace_fixture.ws.store.root.glob("*.parquet")).read_bytes(),
        ".png": b"\x89PNG\r\n\x1a\ncamera image",
        ".html": b"<!DOCTYPE html>\n<!-- urbantwin-engine report -->\nannotated",
        ".toml": b"# notes",
        ".zip": toy.write_zip(workspace_fixture.make_path(".zip"), toy.make_zip_members()).read_bytes(),
    }[case.suffix]
    path.write_bytes(expected)
    forbid_slow_function(case, monkeypatch)
    assert "already exists" in cli(*case.get_arguments(path), status=1).stderr
    assert path.read_bytes() == expected


@pytest.mark.parametrize("case", FILE_CASES + DIRECTORY_CASES, ids=str)
def test_output_is_kept_out_of_object_stores(workspace_fixture, cli, monkeypatch, case):
    other_workspace = api.init(
        workspace_fixture.directory / "other", workspace_fixture.directory / "kit", "Other team"
    )
    (workspace_fixture.directory / "link").symlink_to(other_workspace.store.root)
    expected = read_directory_contents(other_workspace.root)
    forbid_slow_function(case, monkeypatch)
    for directory in ("objects", "../link", "../kit/../other/objects"):
        path = Path(directory, f"output{case.suffix}")
        assert "reserved" in cli(*case.get_arguments(path), status=1).stderr
        assert not path.exists()
    assert read_directory_contents(other_workspace.root) == expected


@pytest.mark.parametrize("case", DIRECTORY_CASES, ids=str)
def test_users_directory_is_kept(workspace_fixture, cli, case):
    (directory := workspace_fixture.directory / "labels").mkdir()
    for name in ("truth.json", "track.json", "simulated.json", "provenance.json", "detector.yaml"):
        (directory / name).write_text("{}")
    expected = read_directory_contents(directory)
    assert "already" in cli(*case.get_arguments(directory), status=1).stderr
    assert read_directory_contents(directory) == expected


def test_default_plot_paths_are_checked(workspace_fixture, cli):
    (workspace_fixture.ws.root / "pictures").mkdir()
    for arguments, name in (
        (["view", "town", 0], "town-000000.png"),
        (["realism", "paper"], "pictures/realism-1.png"),
    ):
        Path(name).write_bytes(expected := b"\x89PNG\r\n\x1a\ncamera image")
        assert "already exists" in cli(*arguments, status=1).stderr
        assert Path(name).read_bytes() == expected


def test_zip_does_not_replace_symlink(workspace_fixture):
    (link := workspace_fixture.directory / "latest.zip").symlink_to("missing.zip")
    with pytest.raises(api.InputError, match="symlink"):
        api.export(workspace_fixture.ws, "v1", out=link)
    assert link.is_symlink()


@pytest.mark.parametrize("name", ["lbl/000000.txt", "pcd/000000.npy", "provenance.json"])
def test_simulation_rerun_keeps_edited_file(workspace_fixture, name):
    options = {"rig": write_rig_file(workspace_fixture.directory), "points": 500}
    path = Path(api.simulate_scenes(workspace_fixture.ws, "new", 1, **options).folder, name)
    original = path.read_bytes()
    if path.suffix == ".npy":
        np.save(path, np.load(path)[:-1])
    else:
        path.write_bytes(original[: original.rindex(b"\n", 0, -1) + 1])
    expected = path.read_bytes()
    with pytest.raises(api.InputError, match="already exists"):
        api.simulate_scenes(workspace_fixture.ws, "new", 1, **options)
    assert path.read_bytes() == expected
    path.unlink()
    api.simulate_scenes(workspace_fixture.ws, "new", 1, **options)
    assert path.read_bytes() == original


def test_resumed_training_keeps_users_files(workspace_fixture, monkeypatch, caplog):
    options = {
        "config": toys.write_config(workspace_fixture.make_path(".yaml")),
        "device": "cpu",
        "epochs": 1,
    }
    with monkeypatch.context() as patch:
        patch.setattr(TrainingLoop, "_train_epoch", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            api.train(workspace_fixture.ws, "town", "net", **options)
        for name in ("config.yaml", "epoch_1.pth"):
            (path := Path("runs/net", name)).write_text("edited")
            with pytest.raises(api.InputError, match=f"{name} already exists"):
                api.train(workspace_fixture.ws, "town", "net", **options)
            assert path.read_text() == "edited"
            path.unlink()
    (curves := Path("runs/net/curves.png")).write_text("edited")
    api.train(workspace_fixture.ws, "town", "net", **options)
    assert curves.read_text() == "edited"
    assert "curves were not updated" in caplog.text
