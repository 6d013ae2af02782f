"""Regression tests for mistakes that users of similar tools have reported."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from engine import api
from engine.geometry.points import SortedCloud
from engine.structures.labels import Labels
from tests.engine.training import toys
from tests.support import labelled_site, toy
from tests.support.workspace import MINIMAL_RECIPE, MULTI_STAGE_RECIPE


def test_macos_zip_is_diagnosed_imported_and_repaired(workspace_fixture):
    members = {f"entry/{name}": data for name, data in toy.make_zip_members().items()}
    members |= {"__MACOSX/entry/._predictions.json": b"\0\5", "entry/synthetic/.DS_Store": b"\0"}
    path = toy.write_zip(workspace_fixture.make_path(".zip"), members)
    assert [problem.code for problem in api.validate(path, workspace=workspace_fixture.ws).problems] == [
        "parent-folder"
    ]
    api.import_submission(workspace_fixture.ws, path, "mac")
    repaired = workspace_fixture.build_recipe('base = "mac"')
    assert (api.validate(repaired.zip, workspace=workspace_fixture.ws).valid, repaired.changed) == (True, [])

    shutil.unpack_archive(path, directory := workspace_fixture.directory / "unpacked")
    api.import_submission(workspace_fixture.ws, directory, "unpacked")
    assert (
        workspace_fixture.ws.load_history().get_submission("unpacked").parts
        == workspace_fixture.ws.load_history().get_submission("mac").parts
    )
    shutil.copytree(directory / "entry", directory / "another")
    with pytest.raises(api.InputError, match="holds several submissions"):
        api.import_submission(workspace_fixture.ws, directory, "both")


@pytest.mark.parametrize("format_id", [lambda frame: str(int(frame)), "{}.bin".format])
def test_ids_and_classes_are_normalised_on_import(workspace_fixture, format_id):
    expected = toy.make_predictions()
    unnormalised = {
        format_id(frame): [entry | {"class": entry["class"].upper()} for entry in boxes]
        for frame, boxes in expected.items()
    }
    api.import_detections(
        workspace_fixture.ws,
        toy.write_json(workspace_fixture.make_path(".json"), unnormalised),
        "unnormalised",
    )
    workspace_fixture.import_submission("typed", unnormalised)
    for text in (MINIMAL_RECIPE.replace("model", "unnormalised"), 'base = "typed"'):
        built = toy.read_zip(workspace_fixture.build_recipe(text).zip)[0]
        assert all(
            toy.filter_by_class(built, name) == toy.filter_by_class(expected, name) for name in toy.CLASSES
        )


def test_binary_ply_with_crlf_header_is_decoded(tmp_path):
    points = np.array([[1, 2, 3], [10, 13, 10]], "<f4")
    points[0].view("u1")[:2] = (10, 13)  # the body starts with LF and CR bytes
    lines = [
        "ply",
        "format binary_little_endian 1.0",
        "element vertex 2",
        *(f"property float {axis}" for axis in "xyz"),
    ]
    (path := tmp_path / "scan.ply").write_bytes(
        "\r\n".join([*lines, "end_header", ""]).encode() + points.tobytes()
    )
    assert api.inspect(path).mean == pytest.approx(points.mean(axis=0, dtype=float), abs=1e-6)


def test_dataset_rejected_when_all_labels_are_filtered_out(workspace_fixture):
    out_of_range_labels = Labels.from_arrays([[300, 0, -1, 4, 2, 1.5, 0]], ["Car"])
    directory = toys.write_dataset(
        workspace_fixture.directory / "far", [(toys.make_frame(n)[0], out_of_range_labels) for n in range(4)]
    )
    api.import_synthetic(workspace_fixture.ws, directory, "far")
    with pytest.raises(api.InputError, match="No training frame of far has a label"):
        api.train(
            workspace_fixture.ws,
            "far",
            "net",
            config=toys.write_config(workspace_fixture.make_path(".yaml")),
            device="cpu",
        )
    api.import_synthetic(
        workspace_fixture.ws,
        toys.write_dataset(workspace_fixture.directory / "near", [toys.make_frame(9)]),
        "near",
    )
    for name, drop in (("far", []), ("near", set(toys.make_frame(9)[1].name))):
        with pytest.raises(api.InputError, match=f"No frame of '{name}' has a label"):
            api.export_dataset(
                workspace_fixture.ws, workspace_fixture.directory / "out", train=name, drop=drop
            )
    assert not (workspace_fixture.directory / "out").exists()


def test_positive_yaw_rotates_anticlockwise():
    box = np.array([[0, 0, 0, 4, 1, 2, np.pi / 4]])
    assert [
        SortedCloud(np.array([point], "f4")).count_points(box)[0] for point in ((1, 1, 0), (1, -1, 0))
    ] == [1, 0]


def test_rebinding_one_class_leaves_other_classes_unchanged(workspace_fixture):
    before = workspace_fixture.build_recipe(MULTI_STAGE_RECIPE)
    other = {
        frame: [entry | {"score": entry["score"] / 50} for entry in boxes]
        for frame, boxes in toy.make_predictions(7).items()
    }
    api.import_detections(
        workspace_fixture.ws, toy.write_json(workspace_fixture.make_path(".json"), other), "other"
    )
    workspace_fixture.ws.bind("model", "other", "Van")
    first, second = (
        toy.read_zip(result.zip) for result in (before, workspace_fixture.build_recipe(MULTI_STAGE_RECIPE))
    )
    unchanged_classes = [
        name
        for name in toy.CLASSES
        if json.dumps(toy.filter_by_class(first[0], name)) == json.dumps(toy.filter_by_class(second[0], name))
    ]
    assert (unchanged_classes, first[1]) == (["Person", "Car", "Unknown"], second[1])


RERANK_RECIPE = (
    '[other_classes]\nsource = "{}"\nstages = [{{ op = "rerank", beta = 1 }}]\n[frames]\nsource = "twin"\n'
)


def test_build_rejected_when_clouds_do_not_match_detections(workspace_fixture):
    confident = {
        frame: [entry | {"score": 0.9} for entry in labels]
        for frame, labels in toy.make_ground_truth().items()
    }
    raised = {
        frame: [entry | {"box": [*entry["box"][:2], 4.5, *entry["box"][3:]]} for entry in confident[frame]]
        for frame in confident
    }
    for name, boxes in (("confident", confident), ("lifted", raised)):
        api.import_detections(
            workspace_fixture.ws, toy.write_json(workspace_fixture.make_path(".json"), boxes), name
        )
    workspace_fixture.import_submission("zipped", raised)
    workspace_fixture.build_recipe(RERANK_RECIPE.format("confident"))
    workspace_fixture.build_recipe(MINIMAL_RECIPE.replace("model", "lifted"))
    workspace_fixture.build_recipe("stand_in_clouds = true\n" + RERANK_RECIPE.format("lifted"))
    blended = RERANK_RECIPE.format("confident").replace("[{", '[{ op = "blend", models = ["lifted"] }, {')
    copied = RERANK_RECIPE.format("confident").replace("[{", '[{ op = "keep_both", donor = "lifted/Van" }, {')
    for text in (RERANK_RECIPE.format("lifted"), RERANK_RECIPE.format("zipped"), blended, copied):
        with pytest.raises(
            api.Refusal, match=r"100% of the boxes of '(lifted|zipped)' that score over 0\.5 contain"
        ):
            workspace_fixture.build_recipe(text)


@pytest.mark.parametrize(("first_index", "frame_count"), [(0, 10), (20, 10), (0, 30)])
def test_wrong_frames_of_same_site_rejected_despite_parked_cars(
    reference_data, tmp_path, first_index, frame_count
):
    data = reference_data / "data/lumpi"
    workspace = api.init(tmp_path / "ws", data / "kit", "Team")
    real = [np.fromfile(path, "<f4").reshape(-1, 3) for path in sorted((data / "real").iterdir())]
    clouds = {frame: real[first_index + n % frame_count] for n, frame in enumerate(workspace.track.test_ids)}
    api.import_test_clouds(workspace, toy.write_clouds(tmp_path / "test", clouds))
    api.import_synthetic(workspace, data / "synthetic", "twin")
    api.import_detections(workspace, data / "detections/run7.json", "run7")
    (recipe := tmp_path / "a.toml").write_text(RERANK_RECIPE.format("run7"))
    with pytest.raises(api.Refusal, match="not the detector's input clouds"):
        api.build(workspace, recipe)


def test_matching_clouds_accepted_despite_many_false_positives(workspace_fixture):
    def add_false_positives(labels):
        false_positives = [
            entry | {"box": [*entry["box"][:2], 4.5, *entry["box"][3:]]}
            for entry in labels[: len(labels) // 2]
        ]
        return [entry | {"score": 0.9} for entry in labels + false_positives]

    boxes = {frame: add_false_positives(labels) for frame, labels in toy.make_ground_truth().items()}
    api.import_detections(
        workspace_fixture.ws, toy.write_json(workspace_fixture.make_path(".json"), boxes), "poor"
    )
    assert workspace_fixture.build_recipe(RERANK_RECIPE.format("poor")).parts["Car"].size


def test_aligned_dataset_cannot_be_aligned_again(workspace_fixture):
    affine = '[{ op = "affine", reference = "real" }]'
    api.import_synthetic(
        workspace_fixture.ws,
        toys.write_dataset(workspace_fixture.directory / "town", map(toys.make_frame, range(4))),
        "town",
    )
    (recipe := workspace_fixture.directory / "affine.toml").write_text(
        f'[frames]\nsource = "town"\nstages = {affine}'
    )
    api.align_dataset(workspace_fixture.ws, "town", "aligned", like=recipe)
    unaligned_recipe = MINIMAL_RECIPE.replace("twin", "aligned") + 'stages = [{ op = "pick" }]'
    workspace_fixture.build_recipe(unaligned_recipe, name="plain")
    for text in (
        unaligned_recipe.replace('[{ op = "pick" }]', affine),
        f'base = "plain"\nframes.stages = {affine}',
    ):
        with pytest.raises(api.InputError, match="'affine' was already applied to frames, while building"):
            workspace_fixture.build_recipe(text)


def test_repeated_stage_rejected_unless_again_is_set(workspace_fixture):
    resize, affine = '{ op = "resize", length = 1.1 }', '{ op = "affine", reference = "real" }'
    once = workspace_fixture.build_recipe(
        f'{MINIMAL_RECIPE}stages = [{affine}]\n[classes.Car]\nsource = "model"\nstages = [{resize}]', name="a"
    )
    workspace_fixture.build_recipe(
        'base = "a"\nclasses.Car.stages = [{ op = "threshold", min_score = 0.3 }]', name="b"
    )
    api.import_submission(workspace_fixture.ws, once.zip, "imported")
    api.import_detections(
        workspace_fixture.ws,
        toy.write_json(workspace_fixture.make_path(".json"), toy.read_zip(once.zip)[0]),
        "unzipped",
    )
    blend = '{ op = "blend", models = ["a"] }'
    threshold = '[{ op = "threshold", min_score = 0.2 }]'
    workspace_fixture.build_recipe(
        f'base = "a"\nclasses.Car = {{ source = "unzipped", stages = {threshold} }}', name="c"
    )
    for text, origin in [
        (f'base = "a"\nclasses.Car.stages = [{resize}]', "while building 'a'"),
        (f'base = "b"\nclasses.Car.stages = [{resize}]', "while building 'b'"),
        (f'base = "imported"\nclasses.Car.stages = [{resize}]', "while building 'imported'"),
        (
            f'base = "a"\nclasses.Car = {{ source = "unzipped", stages = [{resize}] }}',
            "while building 'unzipped'",
        ),
        (f'base = "c"\nclasses.Car.stages = [{resize}]', "while building 'c'"),
        (
            f'base = "a"\nclasses.Van.stages = [{{ op = "keep_both", donor = "Car" }}, {resize}]',
            "while building 'a'",
        ),
        (
            f'base = "a"\nclasses.Car = {{ source = "model", stages = [{blend}, {resize}] }}',
            "while building 'a'",
        ),
        (f'base = "a"\nframes.stages = [{affine}]', "while building 'a'"),
        (f'base = "a"\nclasses.Van.stages = [{resize}, {resize}]', "earlier in this recipe"),
    ]:
        with pytest.raises(api.InputError, match=f"was already applied to .*, {origin}.*again = true"):
            workspace_fixture.build_recipe(text)

    twice = workspace_fixture.build_recipe(
        'base = "a"\nclasses.Car.stages = [{ op = "resize", length = 1.1, again = true }]'
    )
    lengths = [
        toy.filter_by_class(toy.read_zip(result.zip)[0], "Car")["001000"][0]["box"][3]
        for result in (once, twice)
    ]
    assert lengths[1] == pytest.approx(1.1 * lengths[0])
    workspace_fixture.build_recipe('base = "b"\nclasses.Car.stages = [{ op = "threshold", min_score = 0.4 }]')
    workspace_fixture.build_recipe(
        'base = "a"\nclasses.Van.stages = '
        '[{ op = "append", donor = "Car" }, { op = "append", donor = "Person" }]'
    )
    workspace_fixture.build_recipe('base = "a"\nclasses.Van.stages = [{ op = "resize" }]', name="unchanged")
    workspace_fixture.build_recipe(f'base = "unchanged"\nclasses.Van.stages = [{resize}]')
    for stage in ('{ op = "resize" }', resize):  # the first stage is a no-op
        workspace_fixture.build_recipe(
            f'base = "a"\nclasses.Person = {{ source = "model", stages = [{stage}] }}'
        )


def test_calibrated_recipe_with_repeated_stage_builds(site):
    labelled_site.upload_baseline(site)
    site.build_recipe(
        'base = "v1"\nclasses.Person.stages = '
        '[{ op = "resize", length = 0.95 }, { op = "resize", width = 0.9, again = true }]',
        name="v2",
    )
    api.calibrate(site.ws, "v2", "fit", classes="Person", out=site.directory / "fitted.toml")
    assert api.build(site.ws, site.directory / "fitted.toml").changed == ["Person"]


def test_generated_recipes_set_again_for_stage_applied_to_blended_model(site):
    labelled_site.upload_baseline(site)
    resize, blend = '{ op = "resize", length = 1.02 }', '{ op = "blend", models = ["a"] }'
    person = 'base = "v1"\nclasses.Person = {{ source = "small", stages = [{}] }}'
    site.build_recipe(person.format(resize), name="a")
    site.build_recipe(person.format(blend), name="b")
    (invalid_recipe := site.make_path(".toml")).write_text(person.format(f"{blend}, {resize}"))
    with pytest.raises(api.InputError, match="already applied to Person, while building 'a'"):
        api.queue_recipe(site.ws, invalid_recipe)
    api.calibrate(site.ws, "b", "fit", classes="Person", out=site.directory / "fitted.toml")
    for recipe in (
        site.directory / "fitted.toml",
        api.tune(site.ws, "b", "fit", "check", classes="Person").recipe,
    ):
        assert "again = true" in Path(recipe).read_text()
        assert api.build(site.ws, recipe).changed == ["Person"]
    assert api.plan(site.ws).uploads


def test_no_op_stage_is_not_counted_as_applied_to_raw_detections(workspace_fixture):
    text = MINIMAL_RECIPE + '[classes.Car]\nsource = "{}"\nstages = [{{ op = "resize", length = {} }}]'
    predictions_path = toy.write_json(workspace_fixture.make_path(".json"), toy.make_predictions())
    api.import_detections(workspace_fixture.ws, predictions_path, "first")
    no_op_build = workspace_fixture.build_recipe(text.format("first", 1.0))
    api.supersede(workspace_fixture.ws, "source", "first", "renamed")
    api.import_detections(workspace_fixture.ws, predictions_path, "raw")
    assert workspace_fixture.build_recipe(text.format("raw", 1.1)).parts["Car"].source == "raw"
    raw_build = workspace_fixture.build_recipe(MINIMAL_RECIPE + '[classes.Car]\nsource = "raw"')
    assert raw_build.parts["Car"].component == no_op_build.parts["Car"].component


def test_reimport_is_idempotent_after_recipe_is_rebuilt(workspace_fixture):
    first = workspace_fixture.build_recipe()
    workspace_fixture.build_recipe(MINIMAL_RECIPE + "[classes.Car]\nempty = true")
    assert not api.import_submission(workspace_fixture.ws, first.zip, first.name).new


def test_reimport_is_idempotent_when_base_is_omitted(workspace_fixture):
    workspace_fixture.build_recipe(name="v1")
    built = workspace_fixture.build_recipe(
        'base = "v1"\nclasses.Car.stages = [{ op = "resize", length = 1.1 }]', name="v2"
    )
    assert not api.import_submission(workspace_fixture.ws, built.zip, "v2").new
    assert workspace_fixture.count_rows("submissions") == 2


def test_analysis_rejects_repeated_stage(site):
    recipe_text = 'classes.Person = { source = "small", stages = [{ op = "resize" }, { op = "resize" }] }'
    with pytest.raises(api.InputError, match="already applied to Person"):
        api.calibrate(site.ws, labelled_site.write_recipe(site, recipe_text), "fit", classes="Person")
    affine = '{ op = "affine", reference = "real" }'
    recipe = labelled_site.write_recipe(
        site, f'frames = {{ source = "twin", stages = [{affine}, {affine}] }}'
    )
    with pytest.raises(api.InputError, match="already applied to frames"):
        api.analyse_realism(site.ws, recipe)


def test_plan_excludes_repeated_stage_detected_after_queueing(site):
    labelled_site.upload_baseline(site)
    resize = '{ op = "resize", length = 1.02 }'
    person = 'base = "v1"\nclasses.Person = {{ source = "{}", stages = [{}] }}'
    other_workspace = site.copy_to(site.directory.with_name(f"{site.directory.name}-elsewhere"))
    api.import_submission(
        site.ws, other_workspace.build_recipe(person.format("small", resize)).zip, "external"
    )
    missing_model_stages = '{ op = "blend", models = ["later"] }, ' + resize
    queued = [
        api.queue_recipe(site.ws, labelled_site.write_recipe(site, person.format(*fields))).hypotheses[0].id
        for fields in (("external", resize), ("small", resize), ("small", missing_model_stages))
    ]
    planned = api.plan(site.ws)
    assert [change.hypothesis.id for upload in planned.uploads for change in upload.changes] == [queued[1]]
    assert "already applied to Person, while building 'external'" in planned.left_out[queued[0]]
    assert "'later' has not been imported" in planned.left_out[queued[2]]


def test_record_detects_duplicate_and_misattributed_scores(workspace_fixture):
    first = workspace_fixture.upload_zip(workspace_fixture.build_recipe(name="v1").zip)
    resize = 'base = "v1"\nclasses.{}.stages = [{{ op = "resize", length = 1.6 }}]'
    cars, people = (
        workspace_fixture.build_recipe(resize.format(name), name=name.lower()) for name in ("Car", "Person")
    )
    workspace_fixture.build_recipe(
        'base = "v1"\nframes.stages = [{ op = "affine", reference = "real" }]', name="aligned"
    )
    first_zip = workspace_fixture.ws.root / "submissions/v1.zip"
    assert not workspace_fixture.upload_zip(first_zip).new

    misattributed = workspace_fixture.record_scores("person", toy.score_submission(cars.zip))
    assert not misattributed.attribution_valid
    assert "match the controls of 'car'." in misattributed.notes[0]
    api.supersede(workspace_fixture.ws, "upload", misattributed.upload, "the wrong name")
    workspace_fixture.upload_zip(cars.zip)
    for name, zip_path, cause in (
        ("person", cars.zip, "Car moved from"),
        ("aligned", first_zip, "its frames differ"),
    ):
        with pytest.raises(api.Refusal, match=f"cannot be those of '{name}': .*{cause}"):
            workspace_fixture.record_scores(name, toy.score_submission(zip_path))
    assert [upload.id for upload in workspace_fixture.ws.load_history().uploads] == [
        first.upload,
        misattributed.upload + 1,
    ]

    assert (
        "Every score equals that of 'v1'"
        in workspace_fixture.record_scores(people.name, toy.score_submission(first_zip)).notes[0]
    )
    assert workspace_fixture.record_scores("aligned", toy.score_submission(first_zip), again=True).new


def test_forecast_allows_for_empty_class_without_ground_truth(workspace_fixture):
    built = workspace_fixture.build_recipe(
        MINIMAL_RECIPE + "[classes.Unknown]\nempty = true\n[classes.Van]\nempty = true", name="v1"
    )
    assert built.forecast.range["mAP_3d_0.5_R40"] == (0, 1)
    assert built.forecast.scores["AP_3d_0.5_R40_Unknown"] is None
    workspace_fixture.upload_zip(built.zip)  # Van has ground-truth labels, and Unknown has none
    forecast = workspace_fixture.build_recipe(
        'base = "v1"\nclasses.Car.stages = [{ op = "resize", length = 1.1 }]'
    ).forecast
    assert forecast.unmeasured == ["Car"]
    assert forecast.range["mAP_3d_0.5_R40"][1] == pytest.approx(
        (forecast.scores["AP_3d_0.5_R40_Person"] + 1) / 3, abs=1e-6
    )
