"""Faults injected on the practice track, which the analyses must detect."""

import csv

import numpy as np
import pytest

from engine import api
from engine.datasets.dataset import open_dataset
from tests.support import labelled_site, toy

pytestmark = pytest.mark.xdist_group("injected")
BIAS = {"Car": (1 / 0.945, 1 / 0.905, 1.04), "Truck": (1 / 1.3, 1 / 1.15, 1.0)}
CAR_DZ = 0.09


def inject_faults(box, name, rng):
    box[3:6] *= BIAS.get(name, 1)
    box[2] += CAR_DZ * (name == "Car")
    if name == "Person":
        box[:2] += rng.normal(0, 0.16, 2)
        box[3:5] *= 0.95


@pytest.fixture(scope="module")
def faulty_practice(tmp_path_factory):
    root = tmp_path_factory.mktemp("injected") / "practice"
    api.create_practice(root, twin_frames=50, real_frames=20, seed=3)
    ws = api.Workspace(root)
    with open_dataset(ws, "val", "inspection") as dataset:
        labels = {frame: dataset.load_labels(frame) for frame in dataset.frames}
    truth = {
        frame: [
            {"box": box, "class": str(name)}
            for box, name in zip(frame_labels.box.tolist(), frame_labels.name, strict=True)
        ]
        for frame, frame_labels in labels.items()
    }
    predictions = labelled_site.make_predictions(truth, inject_faults, noise=0.04)
    for entries in predictions.values():  # low-score boxes of another size, which calibration must ignore
        low_score_boxes = [
            {**entry, "box": [*np.multiply(entry["box"], (1, 1, 1, 0.6, 0.7, 1, 1))]} for entry in entries
        ]
        entries += [{**entry, "score": 0.29 * entry["score"]} for entry in low_score_boxes]
    api.import_detections(ws, toy.write_json(root / "predictions.json", predictions), "model", split="val")
    return ws, truth, predictions


def test_calibration_recovers_size_bias_within_two_percent(faulty_practice):
    classes = api.calibrate(faulty_practice[0], "model", "val").classes
    for name, factors in BIAS.items():
        bias = classes[name].bias
        assert (bias.length, bias.width, bias.height) == pytest.approx(np.divide(1, factors), rel=0.02)
        assert bias.pairs == sum(
            label["class"] == name for frame_labels in faulty_practice[1].values() for label in frame_labels
        )
        assert classes[name].stage["length"] == pytest.approx(1 / factors[0], rel=0.02)
    assert classes["Car"].bias.dz == pytest.approx(-CAR_DZ, abs=0.01)
    assert classes["Van"].bias.length == pytest.approx(1, rel=0.02)


def test_recipe_audit_flags_only_stage_that_removes_vans(faulty_practice, tmp_path):
    (recipe := tmp_path / "recipe.toml").write_text(
        '[other_classes]\nsource = "model"\nstages = [{ op = "nms", iou = 0.3 }, { op = "rescale" }]\n'
        '[classes.Van]\nsource = "model"\n'
        'stages = [{ op = "nms", iou = 0.3 }, { op = "threshold", min_score = 0.75 }, { op = "rescale" }]\n'
    )
    classes = api.audit_recipe(faulty_practice[0], recipe, "val", classes=["Car", "Van", "Bus"]).classes
    flagged = [(name, audit.stage["op"]) for name in classes for audit in classes[name].stages if audit.hurts]
    assert flagged == [("Van", "threshold")]
    nms_stage, threshold_stage, _ = classes["Van"].stages
    retained = {
        frame: [entry for entry in entries if entry["score"] >= 0.75]
        for frame, entries in faulty_practice[2].items()
    }
    assert threshold_stage.cumulative == pytest.approx(
        labelled_site.compute_ap(retained, faulty_practice[1], "Van")
    )
    assert threshold_stage.left_out.low > 0.3
    assert threshold_stage.found < nms_stage.found / 2


def test_diagnosis_reports_centre_error_as_main_person_loss(faulty_practice):
    ws, truth, predictions = faulty_practice
    person = api.diagnose(ws, "model", "val").classes["Person"]
    assert person.ap == pytest.approx(labelled_site.compute_ap(predictions, truth, "Person"))
    assert person.main_loss == "centre"
    assert person.corrected["centre"] > 3 * max(
        person.corrected[attribute] for attribute in ("size", "z", "yaw")
    )
    assert person.loose_recall > 0.9 > 0.65 > person.recall


def test_split_audit_detects_corrupt_van_sizes(faulty_practice, tmp_path):
    ws = faulty_practice[0]
    (tmp_path / "lidar").mkdir()
    for frame in faulty_practice[1]:
        (tmp_path / f"lidar/{frame}.ply").symlink_to(ws.root / f"recording/lidar/{frame}.ply")
    header, *rows = csv.reader((ws.root / "recording/Label.csv").read_text().splitlines())
    rows = [row for row in rows if f"{round(float(row[0]) * 10):06d}" in faulty_practice[1]]
    for row in (row for row in rows if row[7] == "6"):
        row[12:15] = "0.7", "0.7", "1.92"
    (tmp_path / "Label.csv").write_text("\n".join(map(",".join, [header, *rows])))
    api.import_real(ws, tmp_path, "harness")

    assert not any(class_labels.faults for class_labels in api.audit_split(ws, "val").classes.values())
    audit = api.audit_split(ws, "harness")
    assert [name for name, class_labels in audit.classes.items() if class_labels.faults] == ["Van"]
    assert "typically 0.70 x 0.70 x 1.92 m, as a Person has" in audit.classes["Van"].faults[0]
    assert audit.classes["Van"].implausible == audit.classes["Van"].labels > 0
    assert not audit.sound
