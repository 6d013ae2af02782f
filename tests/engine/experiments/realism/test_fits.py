"""A fit is computed once, stored, and shared by builds and training datasets."""

import shutil

import numpy as np
import pytest

from engine import api
from engine.datasets.dataset import open_dataset
from engine.report.disclosure_text import format_disclosure
from tests.engine.alignment.sites import crop_to_box, to_point_set, with_nulls
from tests.engine.training import toys
from tests.support import labelled_site, toy

AFFINE = '[{ op = "pick" }, { op = "affine", reference = "real" }]'
MATCH = '[{ op = "match", reference = "real" }]'
PICK = '[{ op = "pick" }, { op = "cap", max_points = 900 }]'


def format_recipe(stages, source="twin", boxes="model"):
    return f'[other_classes]\nsource = "{boxes}"\n[frames]\nsource = "{source}"\nstages = {stages}\n'


def read_frames(built):
    return [np.frombuffer(data, "<f4").reshape(-1, 3) for data in toy.read_zip(built.zip)[1]]


def count_alignment_reads(workspace_fixture):
    return workspace_fixture.run_sql("SELECT count(*) AS n FROM frame_accesses WHERE purpose = 'alignment'")[
        0
    ]["n"]


def test_stored_fit_is_reused_after_cache_deletion_and_upgrade(workspace_fixture, monkeypatch):
    first = api.build(workspace_fixture.ws, "recommended")
    assert (count_alignment_reads(workspace_fixture), workspace_fixture.count_rows("alignments")) == (6, 1)
    shutil.rmtree(workspace_fixture.ws.root / "cache")
    monkeypatch.setattr("engine.submission.build.frames_plan.get_code_version", lambda: "later")
    assert api.build(workspace_fixture.ws, "recommended").sha256 == first.sha256
    assert (count_alignment_reads(workspace_fixture), workspace_fixture.count_rows("alignments")) == (6, 1)

    workspace_fixture.ws.bind("real", "later")
    assert api.build(workspace_fixture.ws, "recommended").sha256 != first.sha256
    assert workspace_fixture.count_rows("alignments") == 2


def test_corrupt_fit_is_detected_and_recomputed(workspace_fixture):
    first = workspace_fixture.build_recipe(format_recipe(AFFINE))
    (
        workspace_fixture.ws.root
        / "objects"
        / workspace_fixture.run_sql("SELECT object FROM alignments")[0]["object"]
    ).write_bytes(b"x")
    assert "the fit of frames stages on town" in api.check(workspace_fixture.ws).problems[0]
    assert workspace_fixture.build_recipe(format_recipe(AFFINE)).sha256 == first.sha256
    assert api.check(workspace_fixture.ws).ok
    assert workspace_fixture.count_rows("alignments") == 1


def test_stored_fit_rejected_when_real_frames_are_forbidden(workspace_fixture):
    recipe_path = labelled_site.write_recipe(workspace_fixture, format_recipe(AFFINE))
    api.align_dataset(workspace_fixture.ws, "town", "aligned", like=recipe_path)
    labelled_site.set_margin(workspace_fixture, 950)
    for operation in (
        lambda: api.build(workspace_fixture.ws, recipe_path),
        lambda: workspace_fixture.build_recipe(format_recipe(PICK, "aligned")),
        lambda: api.align_dataset(workspace_fixture.ws, "town", "again", like=recipe_path),
        lambda: api.analyse_realism(workspace_fixture.ws, recipe_path),
    ):
        with pytest.raises(api.GuardError, match="within the margin of 950"):
            operation()


def test_test_clouds_are_rejected_as_reference(workspace_fixture):
    with pytest.raises(api.InputError, match="is not a real source"):
        workspace_fixture.build_recipe(format_recipe(MATCH.replace('"real"', '"test-clouds"')))
    api.build(workspace_fixture.ws, "recommended")
    assert not workspace_fixture.run_sql(
        "SELECT * FROM frame_accesses WHERE purpose = 'alignment' AND origin LIKE '%test%'"
    )


def test_aligned_dataset_matches_submitted_frames_and_preserves_objects(workspace_fixture, cli):
    result = cli("-C", workspace_fixture.ws.root, "align", "town", "--name", "aligned", "--json")
    built = api.build(workspace_fixture.ws, "recommended")
    assert (result["frames"], workspace_fixture.count_rows("alignments")) == (8, 1)
    assert result["settings"]["transforms"] == built.representation.transforms
    with open_dataset(workspace_fixture.ws, "aligned", "training") as aligned:
        points, labels = aligned.load_cloud("000000"), aligned.load_labels("000000")
    assert [len(crop_to_box(points, box, 1e-4)) for box in labels.box] == [120] * 6
    assert np.abs(labels.box - toys.make_frame(0)[1].box)[:, :2].max() > 0.5
    assert len(to_point_set(points) & to_point_set(read_frames(built)[0])) > 100
    assert "Already had" in cli("-C", workspace_fixture.ws.root, "align", "town", "--name", "aligned").stdout


def test_alignment_applies_every_fit_in_submission_lineage(workspace_fixture):
    workspace_fixture.build_recipe(format_recipe(AFFINE), name="first")
    second = workspace_fixture.build_recipe(
        'base = "first"\n[frames]\nstages = [{ op = "covariance", reference = "later" }]', name="second"
    )
    api.align_dataset(workspace_fixture.ws, "town", "half", like="first")
    clouds = []
    for source in ("town", "half"):
        api.align_dataset(workspace_fixture.ws, source, f"{source}-2", like=second.zip)
        with open_dataset(workspace_fixture.ws, f"{source}-2", "training") as aligned:
            clouds.append(aligned.load_cloud("000000"))
            assert {"real:site", "real:later"} <= {key.partition("@")[0] for key in aligned.source.inputs}
    assert all(len(to_point_set(cloud) & to_point_set(read_frames(second)[0])) > 500 for cloud in clouds)


def test_invalid_alignment_requests_are_rejected(workspace_fixture):
    workspace_fixture.import_submission("foreign")
    workspace_fixture.build_recipe(format_recipe(PICK), name="plain")
    workspace_fixture.build_recipe(format_recipe(AFFINE), name="warped")
    api.align_dataset(workspace_fixture.ws, "town", "aligned", like="warped")
    for dataset, like, message in [
        ("site", "warped", "'site' is real"),
        ("twin", "warped", "3 frames of 'twin' have no labels"),
        ("town", "foreign", "no recorded lineage"),
        ("town", "plain", "are not aligned"),
        ("aligned", "warped", "already aligned like 'warped'"),
        ("aligned", "recommended", "already aligned with other fits"),
        ("town", "recomended", "not a submission or recipe.*recommended"),
        (
            "town",
            labelled_site.write_recipe(workspace_fixture, '[classes.Car]\nsource = "model"'),
            "frames: missing",
        ),
    ]:
        with pytest.raises(api.Refusal, match=message):
            api.align_dataset(workspace_fixture.ws, dataset, "new", like=like)
    with pytest.raises(api.InputError, match="'aligned' is aligned, so its points no longer"):
        api.repair_twin(workspace_fixture.ws, "aligned", "new")
    api.import_synthetic(
        workspace_fixture.ws,
        toys.write_dataset(workspace_fixture.directory / "other", [toys.make_frame(70)]),
        "other",
    )
    assert (
        "no link between" in api.align_dataset(workspace_fixture.ws, "other", "new", like="warped").notes[0]
    )


def test_build_and_disclosure_state_whether_frames_represent_training_data(workspace_fixture, cli):
    api.split_dataset(workspace_fixture.ws, "town", "part", frames=(0, 5))
    api.align_dataset(workspace_fixture.ws, "part", "aligned")
    api.import_synthetic(
        workspace_fixture.ws,
        toys.write_dataset(workspace_fixture.directory / "other", map(toys.make_frame, (70, 71, 72))),
        "other",
    )
    for name, dataset in (("raw", "part"), ("net", "aligned")):
        api.train(
            workspace_fixture.ws,
            dataset,
            name,
            config=workspace_fixture.directory / "small.yaml",
            device="cpu",
            epochs=1,
        )
    workspace_fixture.build_recipe(format_recipe(MATCH), name="matched")
    workspace_fixture.import_submission("foreign")

    for stages, source, boxes, represents, expected_text in [
        (PICK, "twin", "raw", True, "neither was aligned"),
        (MATCH, "twin", "net", True, "the scenes of 'aligned', aligned by the same fit"),
        (PICK, "aligned", "net", True, "by the same fit"),
        ('[{ op = "crop" }]', "matched", "net", True, "by the same fit"),
        (MATCH, "twin", "raw", False, "aligned in a way that 'part' was not"),
        (AFFINE, "twin", "net", False, "aligned in a way that 'aligned' was not"),
        (AFFINE, "aligned", "net", False, "aligned in a way that 'aligned' was not"),
        (PICK, "twin", "net", False, "'aligned' was aligned, and they were not"),
        (PICK, "other", "raw", False, "they come from 'other', and the detector was trained on 'part'"),
        (MATCH, "twin", "model", None, "no record of any training data"),
        ("[]", "foreign", "net", None, "a zip with no record"),
    ]:
        built = workspace_fixture.build_recipe(format_recipe(stages, source, boxes))
        assert built.representation.represents is represents, built.representation
        assert expected_text in built.representation.statement
        assert built.representation.statement in format_disclosure(
            api.disclosure(workspace_fixture.ws, built.zip)
        )

    mixed = workspace_fixture.build_recipe(
        format_recipe(MATCH, boxes="raw") + '[classes.Car]\nsource = "net"'
    ).representation
    assert (mixed.represents, mixed.to_align) == (False, ["part"])
    assert "the training data of Person" in mixed.statement
    assert "Car" not in mixed.statement

    api.export_dataset(workspace_fixture.ws, workspace_fixture.directory / "out", train="aligned")
    np.save(workspace_fixture.directory / "out/points/000005.npy", toys.make_frame(5)[0])
    api.import_synthetic(workspace_fixture.ws, workspace_fixture.directory / "out", "back")
    assert (
        "imported again since"
        in workspace_fixture.build_recipe(format_recipe(PICK, "back", "net")).representation.statement
    )

    output = cli(
        "-C",
        workspace_fixture.ws.root,
        "build",
        "--recipe",
        labelled_site.write_recipe(workspace_fixture, format_recipe(MATCH, boxes="raw")),
    ).stdout
    assert "do not represent" in output
    assert "`engine align part --like idea --name NAME`" in output
    text = format_disclosure(
        api.disclosure(
            workspace_fixture.ws, workspace_fixture.build_recipe(format_recipe(MATCH, boxes="net")).zip
        )
    )
    assert "- filled from the real occupancy of 0.5 m voxels" in text
    assert "Training frames were aligned by a fit that rests on real frames of 'site'" in text


def test_second_fill_is_rejected_for_every_source(workspace_fixture):
    api.align_dataset(workspace_fixture.ws, "town", "aligned")
    api.build(workspace_fixture.ws, "recommended", name="matched")
    fill, density = (f'{{ op = "{op}", reference = "real" }}' for op in ("fill", "density"))
    for stages, source in [
        (MATCH.replace(" }", ", again = true }"), "aligned"),
        (f"[{fill}]", "matched"),
        (f"[{MATCH[1:-1]}, {fill}]", "twin"),
        (f'[{{ op = "pick" }}, {fill}, {density}]', "twin"),
    ]:
        with pytest.raises(api.InputError, match="have been filled already"):
            workspace_fixture.build_recipe(format_recipe(stages, source))


def test_dataset_records_its_recipe_reference_when_two_fits_are_identical(workspace_fixture):
    for name in ("one", "two"):
        frames = with_nulls([toy.make_cloud(ord(name[0]), spread=(3, 3, 0.3))], 30)
        api.import_real(
            workspace_fixture.ws, toy.write_clouds(workspace_fixture.directory / name, frames), name
        )
        recipe_path = labelled_site.write_recipe(
            workspace_fixture, format_recipe(f'[{{ op = "nulls", reference = "{name}" }}]')
        )
        api.align_dataset(workspace_fixture.ws, "town", f"like-{name}", like=recipe_path)
        with open_dataset(workspace_fixture.ws, f"like-{name}", "training") as aligned:
            assert [key for key in aligned.source.inputs if key.startswith("real:")] == [f"real:{name}"]
    assert len(workspace_fixture.run_sql("SELECT DISTINCT digest FROM alignments")) == 1


def test_rebuild_stores_missing_fit_of_legacy_frames(workspace_fixture):
    first = workspace_fixture.build_recipe(format_recipe(AFFINE), name="old")
    with workspace_fixture.ws.database.write() as ledger:
        ledger.fetch_rows("DELETE FROM alignments")
        ledger.fetch_rows("UPDATE lineage SET inputs = json_merge_patch(inputs, ?)", '{"alignment:1": null}')
        ledger.fetch_rows("UPDATE lineage SET id = id || '0'")
    assert "does not contain" in api.disclosure(workspace_fixture.ws, "old").representation.transforms[0]
    assert (
        workspace_fixture.build_recipe(format_recipe(AFFINE), name="new").representation
        == first.representation
    )
    assert api.align_dataset(workspace_fixture.ws, "town", "aligned", like="old").frames == 8


def test_error_names_frame_emptied_by_stages(workspace_fixture):
    frames = [toy.make_cloud(1), toy.make_cloud(2) + np.float32(500), toy.make_cloud(3)]
    api.import_synthetic(
        workspace_fixture.ws, toy.write_clouds(workspace_fixture.directory / "odd", frames), "odd"
    )
    with pytest.raises(api.InputError, match="no point of the source's frame number 2"):
        workspace_fixture.build_recipe(format_recipe(MATCH, "odd"))
