import numpy as np
import pytest
from PIL import Image

from engine import api
from engine.sampling.frame_weights import weigh_datasets
from engine.sampling.openpcdet import weigh_infos
from engine.structures.sampling import Sampling
from tests.engine.sampling import scenes


@pytest.fixture(scope="module")
def workspace_with_dataset(template_workspace, tmp_path_factory):
    workspace_fixture = template_workspace.copy_to(tmp_path_factory.mktemp("sampling"))
    api.import_synthetic(
        workspace_fixture.ws,
        scenes.write_dataset(workspace_fixture.directory / "sim", scenes.make_frames()),
        "sim",
    )
    return workspace_fixture


@pytest.fixture
def workspace_fixture(workspace_with_dataset, tmp_path):
    return workspace_with_dataset.copy_to(tmp_path)


def test_probabilities_match_the_oracle(workspace_fixture, expected):
    assert weigh_datasets(workspace_fixture.ws, "sim").probabilities == pytest.approx(expected, rel=1e-9)
    with pytest.raises(api.InputError, match="each once"):
        weigh_datasets(workspace_fixture.ws, ["sim", "sim"])
    api.split_dataset(workspace_fixture.ws, "sim", "copy")
    duplicated = weigh_datasets(workspace_fixture.ws, ["sim", "copy"]).probabilities
    assert duplicated == pytest.approx(np.tile(expected, 2) / 2, rel=1e-9)


def test_geometry_is_cached_by_content_and_measured_only_for_ga_eirfs(workspace_fixture, geometry_calls):
    assert weigh_datasets(workspace_fixture.ws, "sim", "e-irfs").table.rows[0].geometry_score is None
    assert len(geometry_calls) == 0
    first = weigh_datasets(workspace_fixture.ws, "sim").table
    weigh_datasets(workspace_fixture.ws, "sim", Sampling(alpha=1, beta=2, threshold=0.1, weights=(1, 0, 0)))
    assert weigh_datasets(workspace_fixture.ws, "sim").table == first
    assert len(geometry_calls) == 1
    assert (
        weigh_datasets(workspace_fixture.ws, "sim", points=200).table.rows[0].mean_points
        < first.rows[0].mean_points / 2
    )
    assert [row.name for row in weigh_datasets(workspace_fixture.ws, "sim", drop=["Van"]).table.rows] == [
        "Car",
        "Person",
    ]
    assert len(geometry_calls) == 3


def test_class_too_sparse_for_normals_adds_note(workspace_fixture):
    table = weigh_datasets(workspace_fixture.ws, "sim", points=100).table
    assert (table.rows[-1].mean_entropy, table.rows[-1].normal_diversity) == (None, 0.5)
    assert any("No instance of Person" in note for note in table.notes)


@pytest.mark.filterwarnings("error")
def test_frames_without_labels_are_equally_likely(workspace_fixture):
    result = weigh_datasets(workspace_fixture.ws, "sim", drop=list(scenes.SHAPES))
    assert (result.probabilities.tolist(), result.table.rows) == ([1 / 7] * 7, [])


def test_exported_infos_give_same_probabilities_as_dataset(workspace_fixture, expected):
    api.export_dataset(workspace_fixture.ws, workspace_fixture.directory / "custom", train="sim")
    infos = workspace_fixture.directory / "custom/custom_infos_train.pkl"
    assert weigh_infos(infos, workspace=workspace_fixture.ws, synthetic=True).probabilities == pytest.approx(
        expected
    )


def test_command_prints_and_plots_class_table(workspace_fixture, cli):
    plot = workspace_fixture.directory / "plots/classes.png"
    lines = cli("-C", workspace_fixture.ws.root, "sampling", "sim", "--plot", plot).stdout.splitlines()
    assert " ".join(lines[1].split()) == "class instances frames points D H S G q factor exposure"
    assert [line.split()[:3] for line in lines[2:]] == [
        ["Car", "8", "6"],
        ["Van", "2", "2"],
        ["Person", "1", "1"],
    ]
    with Image.open(plot) as image:
        assert (np.asarray(image.convert("RGB")) == (0x00, 0x72, 0xB2)).all(axis=2).sum() > 1000  # D's bars


def test_plot_does_not_overwrite_user_file(workspace_fixture, cli):
    (user_file := workspace_fixture.make_path(".png")).write_text("user data")
    assert (
        "was not changed"
        in cli("-C", workspace_fixture.ws.root, "sampling", "sim", "--plot", user_file, status=1).stderr
    )
    assert user_file.read_text() == "user data"


def test_command_forwards_sampling_options(workspace_fixture, cli):
    options = "--sampler e-irfs --alpha 1000 --beta 3 --threshold 1 --geometry-weights 0,1,0 --rename Van=Car"
    table = cli(
        "-C",
        workspace_fixture.ws.root,
        "sampling",
        "sim",
        *options.split(),
        "--plot",
        workspace_fixture.make_path(".png"),
        "--json",
    )
    settings = {"method": "e-irfs", "alpha": 1000, "beta": 3, "threshold": 1, "weights": [0, 1, 0]}
    assert table["sampling"] == settings
    assert [(row["name"], row["instances"]) for row in table["rows"]] == [("Car", 10), ("Person", 1)]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("", 2, "either datasets or --infos"),
        ("sim --infos x.pkl", 2, "either datasets or --infos"),
        ("sim --class Car", 2, "--class goes only with --infos"),
        ("--infos x.pkl --points 50000", 2, "--points goes only with datasets"),
        ("sim --geometry-weights a", 2, "three numbers"),
        ("sim --alpha nan", 1, "alpha cannot be nan"),
        ("sim --plot classes.pdf", 1, "ends in .png"),
        ("twin", 1, "has no labels"),
        ("--infos x.pkl", 1, "x.pkl"),
    ],
)
def test_command_rejects_invalid_arguments(workspace_with_dataset, cli, arguments, status, message):
    assert (
        message
        in cli("-C", workspace_with_dataset.ws.root, "sampling", *arguments.split(), status=status).stderr
    )
