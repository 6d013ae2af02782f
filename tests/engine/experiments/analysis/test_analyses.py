import json

import numpy as np
import pytest

from engine import api
from tests.engine.datasets.samples import write_twin
from tests.oracles.detection import compute_iou
from tests.support import labelled_site, toy


def test_diagnosis_correction_gains_match_oracle(site):
    def add_noise(box, name, rng):
        box += rng.normal(0, 0.13, 7) * np.sqrt(box[3])

    predictions, truth = (
        labelled_site.import_model(site, "noisy", add_noise)["fit"],
        labelled_site.make_ground_truth("fit"),
    )
    car = api.diagnose(site.ws, "noisy", "fit", classes="car").classes["Car"]
    pairs = [pair for frame in truth for pair in zip(predictions[frame], truth[frame], strict=True)]
    ious = [
        compute_iou(prediction["box"], label["box"], "3d")
        for prediction, label in pairs
        if label["class"] == "Car"
    ]
    assert car.median_iou == pytest.approx(np.median(ious))
    assert (car.recall, car.loose_recall) == pytest.approx(
        [np.mean(np.array(ious) >= threshold) for threshold in (0.5, 0.25)]
    )
    assert (
        np.mean(car.precision) == pytest.approx(car.ap) == labelled_site.compute_ap(predictions, truth, "Car")
    )
    for attribute, columns in {"size": (3, 4, 5), "z": (2,), "yaw": (6,), "centre": (0, 1)}.items():
        corrected = {
            frame: [
                {**prediction, "box": [(label if i in columns else prediction)["box"][i] for i in range(7)]}
                for prediction, label in zip(predictions[frame], truth[frame], strict=True)
            ]
            for frame in truth
        }
        assert car.corrected[attribute] == pytest.approx(
            labelled_site.compute_ap(corrected, truth, "Car") - car.ap
        )


def test_confusion_counts_highest_scoring_box_per_label(site):
    predictions = labelled_site.make_predictions(labelled_site.make_ground_truth("fit"))
    for entries in predictions.values():
        vans = [prediction for prediction in entries if prediction["class"] == "Van"]
        entries.remove(vans[0])
        entries.append({**vans[1], "class": "Car", "score": 0.95})
        entries.append({**vans[2], "class": "Car", "score": 0.05})
    api.import_detections(
        site.ws, toy.write_json(site.make_path(".json"), predictions), "confused", split="fit"
    )
    classes = api.diagnose(site.ws, "confused", "fit").classes
    assert classes["Van"].confusion == {"Van": 48, "Car": 24, "missed": 24}
    assert classes["Car"].confusion == {"Car": 96}


def test_calibration_adjusts_existing_resize_and_writes_buildable_recipe(site):
    text = '[other_classes]\nsource = "small"\n[frames]\nsource = "twin"\n[classes.Van]\nsource = "small"\n'
    initial_recipe = labelled_site.write_recipe(
        site, text + 'stages = [{ op = "resize", length = 1.1, height = 1.2, about = "bottom" }]'
    )
    result = api.calibrate(site.ws, initial_recipe, "fit", out=site.directory / "out.toml")
    van = result.classes["Van"].stage
    assert (van["length"], van["width"], van.get("height", 1)) == pytest.approx(
        (1 / 0.74, 1 / 0.74, 1), rel=0.02
    )
    assert van.get("dz", 0) == pytest.approx(0, abs=0.02)
    assert (site.directory / "out.toml").read_text().count("resize") == 2  # Car gained nothing
    assert toy.score_submission(api.build(site.ws, result.recipe).zip)["AP_3d_0.5_R40_Van"] == 1
    with pytest.raises(api.InputError, match="already exists"):
        api.calibrate(site.ws, initial_recipe, "fit", out=initial_recipe)


def test_recipe_audit_flags_both_redundant_harmful_stages(site):
    threshold_stage = '{ op = "threshold", min_score = 0.7 }'
    recipe = labelled_site.write_recipe(
        site,
        f'[classes.Car]\nsource = "small"\nstages = [{threshold_stage}, {{ op = "nms" }}, {threshold_stage}]',
    )
    stages = api.audit_recipe(site.ws, recipe, "fit", classes=["Car"]).classes["Car"].stages
    assert [stage.hurts for stage in stages] == [True, False, True]
    assert [stage.left_out.value for stage in stages] == [0, 0, 0]


def test_split_audit_reports_empty_labels_frequency_mismatch_and_overlap(site):
    frames = {f"{number:06d}": labelled_site.make_labels(number) for number in (0, 25, 700, 720)}
    labelled_site.import_split(site, "odd", frames)
    labels = site.directory / "odd/Label.csv"
    labels.write_text(
        labels.read_text()
        + "".join(f"70,{n},0,0,0,0,1,1,1,35,{5 * n},-1,4.4,1.9,1.6,0\n" for n in range(-3, 0))
    )
    api.import_real(site.ws, site.directory / "odd", "emptier")
    track = json.loads((path := site.ws.root / "track.json").read_text())
    path.write_text(json.dumps(track | {"truth_counts": {"Person": 16, "Car": 16, "Van": 4, "Unknown": 0}}))
    ws = api.Workspace(site.ws.root)
    assert api.audit_split(ws, "emptier").overlaps == []

    api.calibrate(ws, "small", "fit")
    audit = api.audit_split(ws, "emptier")
    assert {
        name: class_labels.faults for name, class_labels in audit.classes.items() if class_labels.faults
    } == {
        "Car": ["3 of 19 labels contain no point, so no detector can find them"],
        "Van": ["4.00 per frame, against the hidden set's 1.00"],
    }
    (overlap,) = audit.overlaps
    assert (overlap.dataset, overlap.same_frames, overlap.near_frames) == ("fit", 1, 1)
    assert overlap.used_for == ["analysis 2 (calibrate)"]


def test_fitting_skips_class_with_implausible_label_sizes(site):
    frames = {f"{number:06d}": labelled_site.make_labels(number) for number in range(500, 900, 20)}
    for label in (
        label for frame_labels in frames.values() for label in frame_labels if label["class"] == "Van"
    ):
        label["box"][3:6] = 0.7, 0.7, 1.92
    labelled_site.import_split(site, "corrupt", frames)
    predictions = toy.write_json(
        site.make_path(".json"), labelled_site.make_predictions(frames, labelled_site.shrink_non_car_box)
    )
    api.import_detections(site.ws, predictions, "small", split="corrupt")
    result = api.calibrate(site.ws, "small", "corrupt")
    assert result.classes["Van"].stage is None
    assert result.classes["Person"].stage
    for splits in (("corrupt", "check"), ("check", "corrupt")):
        with pytest.raises(api.InputError, match=r"Van cannot be tuned.*implausible size"):
            api.tune(site.ws, "small", *splits, classes=["Van"])


def test_measure_replays_full_lineage(site):
    labelled_site.upload_baseline(site)
    site.build_recipe('base = "v1"\nclasses.Van.stages = [{ op = "resize", length = 1.2 }]', name="v2")
    site.build_recipe(
        'base = "v2"\nclasses.Van.stages = [{ op = "resize", width = 1.3, again = true }]', name="v3"
    )
    predictions = labelled_site.make_predictions(
        labelled_site.make_ground_truth("fit"), labelled_site.shrink_non_car_box, seed=1
    )
    for entry in (
        prediction
        for entries in predictions.values()
        for prediction in entries
        if prediction["class"] == "Van"
    ):
        entry["box"] = [*np.multiply(entry["box"], (1, 1, 1, 1.2, 1.3, 1, 1))]
    expected = {
        name: labelled_site.compute_ap(predictions, labelled_site.make_ground_truth("fit"), name)
        for name in toy.SCORED_CLASSES
    }
    assert api.measure(site.ws, "v3", "fit").ap == pytest.approx(expected)


def test_measure_rejects_submission_with_superseded_source(site):
    labelled_site.upload_baseline(site)
    api.supersede(site.ws, "source", "small", "wrong epoch")
    labelled_site.import_model(site, "small", splits=(None,))
    with pytest.raises(api.InputError, match="'small@fit' was imported for an earlier 'small'"):
        api.diagnose(site.ws, "small", "fit")
    api.supersede(site.ws, "source", "small@fit", "wrong epoch")
    labelled_site.import_model(site, "small", splits=("fit",))
    assert api.diagnose(site.ws, "small", "fit").classes["Van"].ap == 1
    with pytest.raises(api.InputError, match="has since been superseded"):
        api.measure(site.ws, "v1", "fit")


def test_imported_submission_requires_detections_on_split(site):
    site.import_submission("v22")
    with pytest.raises(api.InputError, match="import detections FILE --name v22 --split fit"):
        api.diagnose(site.ws, "v22", "fit")
    labelled_site.import_model(site, "v22", splits=("fit",))
    site.build_recipe('base = "v22"\nclasses.Van.stages = [{ op = "resize", length = 0.4 }]', name="v23")
    assert api.measure(site.ws, "v23", "fit").ap == {"Person": 1, "Car": 1, "Van": 0}


def test_split_detections_must_cover_all_frames_in_any_id_format(site):
    predictions = {
        str(int(frame)): entries
        for frame, entries in reversed(
            labelled_site.make_predictions(labelled_site.make_ground_truth("fit")).items()
        )
    }
    api.import_detections(site.ws, toy.write_json(site.make_path(".json"), predictions), "spelt", split="fit")
    assert api.diagnose(site.ws, "spelt", "fit").classes["Car"].ap == 1
    with pytest.raises(api.InputError, match="does not hold the frames of 'check': it lacks 002000"):
        api.import_detections(
            site.ws, toy.write_json(site.make_path(".json"), predictions), "other", split="check"
        )


def test_analysis_rejects_split_after_margin_increases(site):
    api.diagnose(site.ws, "small", "fit")
    assert site.run_sql("SELECT 1 FROM frame_accesses WHERE purpose = 'validation' AND frame = '000460'")
    labelled_site.set_margin(site, 600)
    with pytest.raises(api.GuardError, match="within the margin"):
        api.diagnose(site.ws, "small", "fit")
    with pytest.raises(api.GuardError, match="within the margin"):
        api.measure(site.ws, site.build_recipe(name="v1").name, "fit", {"Car": 0.5})


def test_analysis_rejects_split_with_renamed_forbidden_frame(site):
    api.diagnose(site.ws, "small", "fit")
    raw = toy.write_clouds(
        site.directory / "raw", {"001500": labelled_site.make_cloud(40, labelled_site.make_labels(40))}
    )
    with pytest.raises(api.GuardError):
        api.fingerprint_forbidden(site.ws, raw)
    with pytest.raises(api.GuardError, match="is a copy of the forbidden frame 001500"):
        api.diagnose(site.ws, "small", "fit")


@pytest.mark.parametrize(
    "recipe_keys",
    ['fitted_on = ["fit"]\nstages = [{ op = "nms" }]', 'stages = [{ op = "background", frames = "fit" }]'],
)
def test_class_rejected_when_fitting_frames_are_forbidden(site, recipe_keys):
    labelled_site.upload_baseline(site)
    text = 'base = "v1"\n[classes.Van]\nsource = "model"\n' + recipe_keys
    site.build_recipe(text, name="v2")
    labelled_site.set_margin(site, 600)
    for recipe_text in (text, 'base = "v2"'):
        with pytest.raises(api.GuardError, match=r"source 'fit': .* within the margin"):
            site.build_recipe(recipe_text)


def test_stored_analysis_output_matches_original(site, cli):
    labelled_site.upload_baseline(site)
    commands = [
        ("diagnose", "small", "--split", "fit"),
        ("calibrate", "small", "--split", "fit"),
        ("audit", "recipe", "v1", "--split", "fit"),
        ("audit", "split", "fit"),
        ("tune", "v1", "--split", "fit", "--confirm", "check", "--vary", "resize.length=1,1.3"),
        ("measure", "v1", "--split", "mine", "car=0.5"),
    ]
    for number, command in enumerate(commands, 1):
        output = cli("-C", site.ws.root, *command).stdout
        assert "Car" in output
        assert cli("-C", site.ws.root, "analyses", number).stdout == output
    result = cli("-C", site.ws.root, *commands[0], "--json")
    assert cli("-C", site.ws.root, "analyses", 7, "--json") == {"kind": "diagnose", **result}
    assert len(cli("-C", site.ws.root, "analyses", "--json")) == 7
    assert api.check(site.ws).ok


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("diagnose smal --split fit", "Did you mean 'small'?"),
        ("diagnose small --split fitt", "Did you mean 'fit'?"),
        ("diagnose small --split real", "'real' has no labels"),
        ("diagnose model --split fit", "engine import detections FILE --name model --split fit"),
        ("diagnose twin --split fit", "is not a detections or detector source"),
        ("diagnose small --split fit --class Unknown", "'fit' has no Unknown label"),
        ("diagnose small --split fit --class Bus", "not a class"),
        ("calibrate small --split fit --block nan", "--block cannot be nan"),
        ("measure v9 --split fit", "No submission is called 'v9'"),
        ("analyses 3", "There is no analysis 3"),
    ],
)
def test_invalid_arguments_report_error_and_store_nothing(site, cli, command, message):
    assert message in cli("-C", site.ws.root, *command.split(), status=1).stderr
    assert site.count_rows("analyses") == 0


def test_parent_dataset_detections_apply_to_its_splits(site):
    frames = labelled_site.make_ground_truth("fit")
    api.split_dataset(site.ws, "fit", "late", frames=(200, None))
    predictions = labelled_site.make_predictions(frames, labelled_site.shrink_non_car_box, seed=1)
    late_truth = {frame: entries for frame, entries in frames.items() if int(frame) >= 200}
    assert api.diagnose(site.ws, "small", "late").classes["Van"].ap == pytest.approx(
        labelled_site.compute_ap(predictions, late_truth, "Van")
    )
    imported = api.import_detections(
        site.ws, toy.write_json(site.make_path(".json"), predictions), "all", split="late"
    )
    assert "left out 10 frames" in imported.notes[0]
    assert api.diagnose(site.ws, "all", "late").classes["Van"].ap == pytest.approx(
        labelled_site.compute_ap(predictions, late_truth, "Van")
    )
    labelled_site.import_model(site, "all", splits=(None,))
    with pytest.raises(api.InputError, match="'all' has no boxes on 'fit'"):
        api.diagnose(site.ws, "all", "fit")


@pytest.mark.parametrize(
    ("stage", "initial_source", "new_source"),
    [
        ('{ op = "background", frames = "role" }', "fit", "check"),
        ('{ op = "append", donor = "role/Car" }', "good", "small"),
    ],
)
def test_replay_rejected_when_role_is_rebound(site, stage, initial_source, new_source):
    labelled_site.upload_baseline(site)
    labelled_site.import_model(site, "good")
    site.ws.bind("role", initial_source)
    site.build_recipe(
        f'base = "v1"\n[classes.Van]\nsource = "small"\nfitted_on = ["check"]\nstages = [{stage}]', name="v2"
    )
    api.measure(site.ws, "v2", "fit")
    site.ws.bind("role", new_source)
    with pytest.raises(api.InputError, match="rebound"):
        api.measure(site.ws, "v2", "fit")


def test_calibration_ignores_low_score_boxes(site):
    predictions = labelled_site.make_predictions(labelled_site.make_ground_truth("fit"))
    for entries in predictions.values():
        for entry in [prediction for prediction in entries if prediction["class"] == "Car"][1:]:
            entry["box"][3] *= 0.6
            entry["score"] = 0.299
    api.import_detections(
        site.ws, toy.write_json(site.make_path(".json"), predictions), "low-score", split="fit"
    )
    bias = api.calibrate(site.ws, "low-score", "fit").classes["Car"].bias
    assert (bias.pairs, bias.length) == (24, pytest.approx(1, abs=0.01))


def test_detections_rejected_when_split_is_replaced_under_same_name(site):
    api.supersede(site.ws, "source", "fit", "the wrong measurement")
    site.directory.joinpath("fit").rename(site.directory / "old")
    labelled_site.import_split(
        site,
        "fit",
        {
            frame: labelled_site.make_labels(int(frame) + 1)
            for frame in labelled_site.make_ground_truth("fit")
        },
    )
    with pytest.raises(api.InputError, match="on other frames than those of 'fit'"):
        api.diagnose(site.ws, "small", "fit")


def test_synthetic_split_excludes_occluded_actors_and_rejects_real_points(site):
    points = labelled_site.make_cloud(7, labelled_site.make_labels(7)[:5])
    rows = [
        f"{' '.join(map(str, label['box']))} {label['class']} 1" for label in labelled_site.make_labels(7)
    ]
    directory = write_twin(site.directory / "sim", {"000007": rows, "000008": []})
    np.save(directory / "pcd/000007.npy", points)
    api.import_synthetic(site.ws, directory, "sim")
    predictions = toy.write_json(
        site.make_path(".json"),
        labelled_site.make_predictions({"000007": labelled_site.make_labels(7)[:5], "000008": []}),
    )
    api.import_detections(site.ws, predictions, "small", split="sim")
    result = api.diagnose(site.ws, "small", "sim")
    assert {name: (diagnosis.labels, diagnosis.ap) for name, diagnosis in result.classes.items()} == {
        "Person": (4, 1),
        "Car": (1, 1),
    }
    api.import_real(
        site.ws,
        toy.write_clouds(site.directory / "found", {"000700": np.load(directory / "pcd/000008.npy")}),
        "found",
    )
    with pytest.raises(api.GuardError, match="not synthetic"):
        api.diagnose(site.ws, "small", "sim")


def test_split_audit_logs_frame_accesses(site):
    labelled_site.import_split(
        site, "other", {f"{number:06d}": labelled_site.make_labels(number) for number in (40, 700)}
    )
    api.calibrate(site.ws, "small", "fit")
    access_query = "SELECT origin, frame FROM frame_accesses WHERE purpose = 'audit' ORDER BY ALL"
    assert not site.run_sql(access_query)
    assert [overlap.same_frames for overlap in api.audit_split(site.ws, "other").overlaps] == [1]
    assert site.run_sql(access_query) == [
        {"origin": f"source '{name}'", "frame": "000040"} for name in ("fit", "other")
    ]
