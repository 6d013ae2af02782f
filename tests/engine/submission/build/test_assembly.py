import zipfile
from pathlib import Path

import numpy as np
import pytest

from engine import api
from engine.geometry.device import make_torch_device
from engine.submission.build import packaging
from tests.support import toy
from tests.support.workspace import MINIMAL_RECIPE, MULTI_STAGE_RECIPE, WorkspaceFixture, make_scores

RESIZE_PERSON_RECIPE = 'base = "v1"\n[classes.Person]\nstages = [{ op = "resize", length = 1.12 }]\n'


def test_build_with_base_changes_only_declared_parts(workspace_fixture):
    before, frames = toy.read_zip(workspace_fixture.import_submission("v1", toy.make_predictions(decimals=1)))
    built = workspace_fixture.build_recipe(RESIZE_PERSON_RECIPE)
    after, frames_after = toy.read_zip(built.zip)
    assert built.changed == ["Person"]
    assert frames_after == frames
    for name in ("Car", "Van", "Unknown"):
        assert toy.filter_by_class(after, name) == toy.filter_by_class(before, name)  # with their ties
    lengths = [
        [entry["box"][3] for entry in toy.filter_by_class(document, "Person")["001000"]]
        for document in (before, after)
    ]
    assert lengths[1] == pytest.approx(np.array(lengths[0]) * 1.12)


@pytest.mark.parametrize(
    ("corrupted_class", "message"),
    [("Car", "Car differ from those of the base"), ("Person", "Person differ")],
)
def test_build_fails_when_written_zip_differs_by_one_bit(
    workspace_fixture, monkeypatch, corrupted_class, message
):
    workspace_fixture.import_submission("v1")
    encode = packaging.encode_predictions

    def encode_corrupted(ids, classes):
        return encode(
            ids,
            classes
            | {
                corrupted_class: classes[corrupted_class].replace_columns(
                    score=np.nextafter(classes[corrupted_class].score, 0)
                )
            },
        )

    monkeypatch.setattr(packaging, "encode_predictions", encode_corrupted)
    with pytest.raises(api.GuardError, match=message):
        workspace_fixture.build_recipe(RESIZE_PERSON_RECIPE)
    assert workspace_fixture.count_rows("submissions") == 1
    assert not list((workspace_fixture.ws.root / "submissions").iterdir())


def test_build_fails_when_zip_is_invalid(workspace_fixture, monkeypatch):
    monkeypatch.setattr("engine.submission.build.finalize.format_declaration", lambda team, track: "")
    with pytest.raises(api.GuardError, match="would not be valid"):
        workspace_fixture.build_recipe()


def test_build_is_byte_identical_across_workspaces(workspace_fixture, tmp_path_factory):
    built = workspace_fixture.build_recipe(MULTI_STAGE_RECIPE)
    other = WorkspaceFixture.create(tmp_path_factory.mktemp("other")).build_recipe(MULTI_STAGE_RECIPE)
    assert Path(built.zip).read_bytes() == Path(other.zip).read_bytes()
    assert workspace_fixture.build_recipe(MULTI_STAGE_RECIPE).name == built.name
    with zipfile.ZipFile(built.zip) as archive:
        assert {info.date_time for info in archive.infolist()} == {(1980, 1, 1, 0, 0, 0)}
        assert archive.read("declaration.txt").decode().startswith(f"{toy.DECLARATION}\n\nTeam: Toy team")


@pytest.mark.parametrize("name", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_torch_and_numpy_give_identical_components(
    workspace_fixture, template_workspace, tmp_path_factory, monkeypatch, name
):
    expected = template_workspace.copy_to(tmp_path_factory.mktemp("numpy")).build_recipe(MULTI_STAGE_RECIPE)
    monkeypatch.setattr("engine.submission.build.run.choose_device", lambda choice: make_torch_device(name))
    built = workspace_fixture.build_recipe(MULTI_STAGE_RECIPE)
    assert (built.stages_reused, built.parts) == (0, expected.parts)


def test_export_reproduces_original_zip_bytes(workspace_fixture):
    imported = workspace_fixture.import_submission("v1")
    built = workspace_fixture.build_recipe(RESIZE_PERSON_RECIPE)
    original = Path(built.zip).read_bytes()
    Path(built.zip).unlink()
    config = workspace_fixture.ws.root / "engine.toml"
    config.write_text(config.read_text().replace("Toy team", "Renamed"))
    assert Path(api.export(workspace_fixture.ws, built.name).zip).read_bytes() == original
    assert Path(api.export(workspace_fixture.ws, "v1").zip).read_bytes() == imported.read_bytes()
    assert b"Team: Renamed" in Path(workspace_fixture.build_recipe(RESIZE_PERSON_RECIPE).zip).read_bytes()


def test_recorded_or_unknown_zip_is_not_overwritten(workspace_fixture):
    out = workspace_fixture.directory / "out.zip"
    first = workspace_fixture.build_recipe(out=out)
    second = workspace_fixture.build_recipe(MULTI_STAGE_RECIPE, out=out)
    assert (first.name, second.name) == ("out", "out-2")
    workspace_fixture.record_scores(second.name, make_scores())
    unknown_zip = workspace_fixture.directory / "notes.zip"
    unknown_zip.write_bytes(b"unrelated content")
    for path, cause in ((out, "recorded submission 'out-2'"), (unknown_zip, "already exists")):
        original_bytes = path.read_bytes()
        with pytest.raises(api.GuardError, match=cause):
            workspace_fixture.build_recipe(out=path, name="another")
        with pytest.raises(api.GuardError, match=cause):
            api.export(workspace_fixture.ws, "out-1", out=path)
        assert path.read_bytes() == original_bytes
    assert workspace_fixture.count_rows("submissions") == 2


def test_submission_name_is_not_interpreted_as_path(workspace_fixture):
    built = workspace_fixture.build_recipe(name="../x'; --")
    assert Path(built.zip).parent == workspace_fixture.ws.root / "submissions"
    with pytest.raises(api.Refusal, match="already called"):
        workspace_fixture.build_recipe(MULTI_STAGE_RECIPE, name="../x'; --")


def test_built_scores_are_distinct_and_in_range(workspace_fixture):
    assert len(set(toy.get_class_scores(toy.make_predictions(decimals=1), "Van"))) < 11
    document, _ = toy.read_zip(workspace_fixture.build_recipe(MULTI_STAGE_RECIPE).zip)
    for name in toy.CLASSES:
        class_scores = toy.get_class_scores(document, name)
        assert len(set(class_scores)) == len(class_scores) > 0
        assert 0 <= min(class_scores) < max(class_scores) <= 1
    assert toy.get_class_scores(document, "Van") == pytest.approx(
        toy.get_class_scores(toy.make_predictions(decimals=1), "Van"), abs=1e-9
    )


def test_scores_above_one_are_rescaled_preserving_rank(workspace_fixture):
    recipe = (
        f'{MINIMAL_RECIPE}[classes.Car]\nsource = "model"\nstages = [{{ op = "rerank", beta = 1, pivot = 1 }}'
    )
    automatic, explicit = (
        workspace_fixture.build_recipe(recipe + end) for end in ("]", ', { op = "rescale" }]')
    )
    assert automatic.sha256 == explicit.sha256
    assert any("Car's scores left [0, 1]" in note for note in automatic.notes)


def test_lineage_records_parameters_inputs_and_derived_boxes(workspace_fixture):
    built = workspace_fixture.build_recipe(MULTI_STAGE_RECIPE)
    (car,) = workspace_fixture.run_sql(
        f"SELECT * FROM lineage WHERE component = '{built.parts['Car'].component}'"
    )
    digests = {
        row["name"]: row["digest"] for row in workspace_fixture.run_sql("SELECT name, digest FROM sources")
    }
    assert car["stages"][0] == {
        "op": "keep_both",
        "donor": "Van",
        "min_score": 0.1,
        "iou": 0.3,
        "heading": True,
    }
    assert (car["recipe"], car["inputs"]) == ("recipe", {"detections:model": digests["model"]})
    assert car["code_version"].startswith("0.")
    assert car["derived"]["Person"] == len(toy.get_class_scores(toy.make_predictions(decimals=1), "Person"))
    ranked = workspace_fixture.run_sql(
        "SELECT derived_from FROM boxes WHERE class = 'Car' ORDER BY score DESC"
    )
    is_appended = [row["derived_from"] == "Person" for row in ranked]
    assert is_appended == sorted(is_appended)
    assert sum(is_appended) == car["derived"]["Person"]


@pytest.mark.parametrize("stage", ['{ op = "recentre" }', '{ op = "rerank", beta = 1 }'])
def test_stage_fails_when_test_cloud_is_missing(tmp_path, stage):
    workspace_fixture = WorkspaceFixture.create(tmp_path, clouds=False)
    recipe = f'{MINIMAL_RECIPE}[classes.Car]\nsource = "model"\nstages = [{stage}]'
    with pytest.raises(api.InputError, match=r"classes.Car.stages\[0\].*test cloud 001000"):
        workspace_fixture.build_recipe(recipe)
    api.import_test_clouds(
        workspace_fixture.ws,
        toy.write_clouds(
            tmp_path / "some", {frame_id: toy.make_kit_cloud(frame_id) for frame_id in toy.TEST_IDS[:3]}
        ),
    )
    with pytest.raises(api.InputError, match="test cloud 001300"):
        workspace_fixture.build_recipe(recipe)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[frames]\nsource = "twin"', "classes.Person: missing. Set `base`"),
        ('[other_classes]\nsource = "model"', "frames: missing"),
        ('base = "v2"', "base: No submission is called 'v2'"),
        (MINIMAL_RECIPE.replace("model", "detector"), "engine import detections FILE --name detector"),
        (MINIMAL_RECIPE.replace("twin", "real"), "'real' is not a synthetic source"),
        (MINIMAL_RECIPE + 'stages = [{ op = "affine", reference = "twin" }]', "'twin' is not a real source"),
        (MINIMAL_RECIPE + 'stages = [{ op = "affine", reference = "test-clouds" }]', "is not a real source"),
        (
            MULTI_STAGE_RECIPE.replace('op = "rescale"', 'op = "rerank", beta = 1'),
            "could rank appended boxes",
        ),
        (MULTI_STAGE_RECIPE.replace('["id"]', '["id", "fx"]'), "'model' has no 'fx' view"),
        (MULTI_STAGE_RECIPE.replace('["id"]', '["id", "id"]'), "listed twice"),
        (MULTI_STAGE_RECIPE.replace('"Van"', '"Vans"'), "Did you mean 'Van'"),
        (MULTI_STAGE_RECIPE.replace('"Van"', '"Car"'), "its own donor"),
    ],
)
def test_invalid_recipe_error_names_cause(workspace_fixture, text, message):
    with pytest.raises(api.InputError, match=message):
        workspace_fixture.build_recipe(text)
    assert workspace_fixture.count_rows("submissions") == 0


def test_large_twin_requires_pick_and_thin_stages(workspace_fixture):
    pool = [toy.make_cloud([5, n], 258_000 if n % 2 == 0 else 100) for n in range(5)]
    api.import_synthetic(
        workspace_fixture.ws, toy.write_clouds(workspace_fixture.directory / "pool", pool), "pool"
    )
    recipe = MINIMAL_RECIPE.replace("twin", "pool")
    with pytest.raises(api.InputError, match='op = "pick"'):
        workspace_fixture.build_recipe(recipe)
    with pytest.raises(api.InputError, match='op = "thin"'):
        workspace_fixture.build_recipe(recipe + 'stages = [{ op = "pick" }]')
    workspace_fixture.ws.bind("twin", "pool")
    workspace_fixture.ws.bind("detector", "model")
    assert [len(data) for data in toy.read_zip(api.build(workspace_fixture.ws, "paper").zip)[1]] == [
        1_500_000
    ] * 3


def test_paper_recipe_copies_classes_from_per_class_bindings(workspace_fixture):
    for seed in (1, 2):
        api.import_detections(
            workspace_fixture.ws,
            toy.write_json(workspace_fixture.make_path(".json"), toy.make_predictions(seed)),
            f"m{seed}",
        )
    workspace_fixture.ws.bind("detector", "m1")
    workspace_fixture.ws.bind("detector", "m2", "van")
    document, _ = toy.read_zip(api.build(workspace_fixture.ws, "paper").zip)
    for name in toy.CLASSES:
        assert toy.filter_by_class(document, name) == toy.filter_by_class(
            toy.make_predictions(2 if name == "Van" else 1), name
        )


def test_export_rejected_when_parts_differ(workspace_fixture, monkeypatch):
    built = workspace_fixture.build_recipe()
    encode = packaging.encode_predictions
    monkeypatch.setattr(
        packaging, "encode_predictions", lambda ids, classes: encode(ids, classes | {"Car": classes["Van"]})
    )
    with pytest.raises(api.GuardError, match="Car differ"):
        api.export(workspace_fixture.ws, built.name, out=workspace_fixture.directory / "again.zip")
