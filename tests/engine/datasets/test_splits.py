import json

import numpy as np
import pytest

from engine import api
from engine.datasets.catalogue import show_dataset
from engine.datasets.imports.source_storage import save_source
from engine.datasets.splits import split_dataset
from ledger.source_details import SyntheticDetails
from ledger.sources import SourceFile
from tests.engine.datasets.samples import load_all_clouds, load_all_labels, make_numbered_frames, write_twin
from tests.support import toy
from tests.support.workspace import WorkspaceFixture


@pytest.fixture(scope="module")
def template_root(template_workspace, tmp_path_factory):
    template = template_workspace.copy_to(tmp_path_factory.mktemp("splits"))
    for seed in (1, 2):
        write_twin(template.directory / f"all/S{seed}", make_numbered_frames(8), seed)
    (template.directory / "all/S2/ImageSets").mkdir()
    (template.directory / "all/S2/ImageSets/val.txt").write_bytes(b"\xef\xbb\xbf000005\r\n000002 \r\n\r\n")
    api.import_synthetic(template.ws, template.directory / "all", "all")
    return template.ws.root


@pytest.fixture
def workspace_fixture(template_root, tmp_path):
    return WorkspaceFixture(template_root.parent).copy_to(tmp_path)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--frames", "6:7"], ["S1_000006", "S1_000007", "S2_000006", "S2_000007"]),
        (
            ["--seconds", "0.3:0.7", "--scenario", "S2", "--every", "2"],
            ["S2_000003", "S2_000005", "S2_000007"],
        ),
        (["--seconds", ":0.05", "--scenario", "S1", "--scenario", "S2"], ["S1_000000", "S2_000000"]),
        (["--set", "val"], ["S2_000002", "S2_000005"]),
    ],
)
def test_split_options_select_expected_frames(workspace_fixture, cli, options, expected):
    cli("-C", workspace_fixture.ws.root, "dataset", "split", "all", "--name", "part", *options)
    assert list(load_all_labels(workspace_fixture.ws, "part")) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frames": (8, None)}, "No frame of 'all'.*S1_000000 to S2_000007"),
        ({"seconds": (2, 1)}, "2:1 is empty"),
        ({"scenarios": ["S3"]}, "no scenario 'S3'"),
        ({"image_set": "vall"}, "Did you mean 'val'"),
        ({"points": 0}, "--points cannot be 0"),
    ],
)
def test_invalid_or_empty_selection_is_rejected(workspace_fixture, options, message):
    with pytest.raises(api.InputError, match=message):
        split_dataset(workspace_fixture.ws, "all", "part", **options)


def test_split_is_cropped_and_subsampled_and_copies_no_cloud(workspace_fixture):
    clouds = set(workspace_fixture.ws.store.root.glob("*.npy"))
    split = split_dataset(workspace_fixture.ws, "all", "a", frames=(0, 0), points=1900)
    split_dataset(workspace_fixture.ws, "all", "b", frames=(0, 0), points=1900, seed=1)
    assert set(workspace_fixture.ws.store.root.glob("*.npy")) == clouds
    assert split.classes == {"Car": 2, "Pedestrian": 2}
    full_cloud = toy.make_cloud([20, 1, 0])
    cropped_points = set(map(tuple, full_cloud[(np.abs(full_cloud) <= (40, 40, 5)).all(axis=1)]))
    points_a, points_b = (
        set(map(tuple, load_all_clouds(workspace_fixture.ws, name)["S1_000000"])) for name in "ab"
    )
    assert len(points_a) == len(points_b) == 1900 < len(cropped_points) < len(full_cloud)
    assert points_a != points_b
    assert points_a | points_b <= cropped_points
    assert not split_dataset(workspace_fixture.ws, "all", "a", frames=(0, 0), points=1900).new


def test_frames_shared_with_another_split_are_reported(workspace_fixture):
    assert split_dataset(workspace_fixture.ws, "all", "a", frames=(0, 3)).notes == []
    assert split_dataset(workspace_fixture.ws, "all", "b", frames=(4, 7)).notes == []
    assert split_dataset(workspace_fixture.ws, "a", "within", frames=(0, 0)).notes == []
    assert split_dataset(workspace_fixture.ws, "all", "c", frames=(4, 4)).notes == [
        "It shares frames with the split 'b': S1_000004, S2_000004."
    ]


def test_splits_can_be_bound_to_recipe_roles(workspace_fixture):
    split_dataset(workspace_fixture.ws, "all", "few", scenarios=["S1"], frames=(0, 2), points=700)
    assert split_dataset(workspace_fixture.ws, "real", "reference", frames=(1, 2)).kind == "real"
    workspace_fixture.ws.bind("twin", "few")
    workspace_fixture.ws.bind("real", "reference")
    recipe = '[other_classes]\nsource = "model"\n[frames]\nsource = "twin"\n'
    built = workspace_fixture.build_recipe(recipe + 'stages = [{ op = "affine", reference = "real" }]')
    assert [len(data) for data in toy.read_zip(built.zip)[1]] == [700 * 12] * 3
    assert list(show_dataset(workspace_fixture.ws, "reference").made_from) == ["part of real:real"]


def test_split_inherits_disclosure_and_cli_shows_it(workspace_fixture, cli):
    files = [
        SourceFile("000000", workspace_fixture.ws.store.put_object(toy.make_cloud(6).tobytes(), ".bin"), 2000)
    ]
    details = SyntheticDetails(
        columns=3, simulated=True, disclosure=["Sizes follow [b]real[/b] ones."], made_by={"seed": 4}
    )
    save_source(workspace_fixture.ws, "made", "synthetic", workspace_fixture.directory, files, details)
    split_dataset(workspace_fixture.ws, "made", "part")
    command = ("-C", workspace_fixture.ws.root, "dataset")
    assert "Made by: seed = 4" in cli(*command, "show", "made").stdout
    output = cli(*command, "show", "part").stdout
    for line in ("synthetic (simulated)", "Made from: synthetic:made", "Sizes follow [b]real[/b] ones."):
        assert line in output
    summaries = {summary["name"]: summary for summary in cli(*command, "list", "--json")}
    assert list(summaries) == ["twin", "real", "all", "made", "part"]
    assert (summaries["all"]["scenarios"], summaries["all"]["sets"]) == ({"S1": 8, "S2": 8}, {"val": 2})
    assert "synthetic:made" in cli(*command, "list").stdout
    assert "A:B" in cli(*command, "split", "all", "--name", "x", "--frames", "1-2", status=2).stderr


def test_real_frames_of_a_practice_track_are_shown_as_simulated(workspace_fixture):
    assert not show_dataset(workspace_fixture.ws, "real").simulated
    path = workspace_fixture.ws.root / "track.json"
    toy.write_json(path, json.loads(path.read_text()) | {"simulated": True})
    assert show_dataset(api.Workspace(workspace_fixture.ws.root), "real").simulated
