"""The guard against post-processing detections with clouds other than the detector's input."""

import json

import numpy as np
import pytest

from engine import api
from tests.support import toy
from tests.support.workspace import WorkspaceFixture

RERANK = (
    '[other_classes]\nsource = "model"\nstages = [{ op = "rerank", beta = 1 }]\n[frames]\nsource = "twin"'
)
MISMATCH = "not the detector's input clouds"


def make_box(slot):
    return [-35 + 7 * (slot % 10), -35 + 4 * (slot // 10), -1, 4.4, 1.9, 1.6, 0]


def create_site(directory, parked_count, moving_count, false_positive_count, cloud_shift=0):
    """Counts are per frame. Frame i gets the cloud of frame i + `cloud_shift`."""
    rng = np.random.default_rng(0)
    document, clouds = {}, []
    for index, frame_id in enumerate(toy.TEST_IDS):
        # Each moving-vehicle slot is occupied in two frames of the four.
        moving_slots = [50 + slot for slot in range(2 * moving_count) if (slot + index) % 4 < 2]
        slots = [*range(parked_count), *moving_slots]
        clouds.append(np.concatenate([rng.normal(make_box(slot)[:3], 0.2, (60, 3)) for slot in slots]))
        slots += rng.choice(np.arange(100, 180), false_positive_count, replace=False).tolist()
        document[frame_id] = [{"box": make_box(slot), "score": 0.9, "class": "Car"} for slot in slots]
    workspace = api.init(directory / "ws", toy.write_kit(directory / "kit", clouds=False), "Team")
    shifted = {key: clouds[(index + cloud_shift) % 4].astype("<f4") for index, key in enumerate(toy.TEST_IDS)}
    api.import_test_clouds(workspace, toy.write_clouds(directory / "test", shifted))
    api.import_detections(workspace, toy.write_json(directory / "model.json", document), "model")
    api.import_synthetic(workspace, toy.write_clouds(directory / "twin", toy.make_synthetic_frames()), "twin")
    return WorkspaceFixture(directory)


@pytest.mark.parametrize("counts", [(20, 0, 10), (30, 0, 20), (18, 2, 10), (16, 4, 16)])
def test_matching_clouds_accepted_despite_false_positives(tmp_path, counts):
    assert create_site(tmp_path, *counts).build_recipe(RERANK).parts["Car"].size == 4 * sum(counts)


@pytest.mark.parametrize("counts", [(10, 20, 0), (14, 12, 4)])
def test_mismatched_clouds_rejected_at_equal_empty_fraction(tmp_path, counts):
    with pytest.raises(api.Refusal, match=rf"33% of the boxes.*{MISMATCH}"):
        create_site(tmp_path, *counts, cloud_shift=1).build_recipe(RERANK)


def count_upper_points(points, box):
    x, y, z, length, width, height, yaw = box
    offset = ((points[:, 0] - x) + 1j * (points[:, 1] - y)) * np.exp(-1j * yaw)
    is_upper = (points[:, 2] > z - 0.1 * height) & (points[:, 2] < z + 0.5 * height)
    return np.sum(is_upper & (abs(offset.real) < length / 2) & (abs(offset.imag) < width / 2))


def create_lumpi_site(data, directory, clouds, document):
    workspace = api.init(directory / "ws", data / "kit", "Team")
    by_id = {frame_id: clouds[index % len(clouds)] for index, frame_id in enumerate(document)}
    api.import_test_clouds(workspace, toy.write_clouds(directory / "test", by_id))
    api.import_synthetic(workspace, data / "synthetic", "twin")
    api.import_detections(workspace, toy.write_json(directory / "model.json", document), "model")
    return WorkspaceFixture(directory)


@pytest.fixture
def lumpi(reference_data):
    data = reference_data / "data/lumpi"
    clouds = [np.fromfile(path, "<f4").reshape(-1, 3) for path in sorted((data / "real").iterdir())]
    return data, clouds, json.loads((data / "detections/run7.json").read_text())


def test_real_parked_vehicles_with_false_positives_accepted(lumpi, tmp_path):
    data, clouds, document = lumpi
    clouds, rng = clouds[::3], np.random.default_rng(0)
    confident = [entry for entries in [*document.values()][:3] for entry in entries if entry["score"] > 0.5]
    parked = [
        entry for entry in confident if all(count_upper_points(cloud, entry["box"]) for cloud in clouds)
    ]
    assert len(parked) >= 20
    for index, frame_id in enumerate(document):
        document[frame_id] = parked[:20]
        while len(document[frame_id]) < 30:
            box = [*rng.uniform(-40, 40, 2), -1.2, 4.4, 1.9, 1.6, rng.uniform(-3, 3)]
            if not count_upper_points(clouds[index % len(clouds)], box):
                document[frame_id].append({"box": box, "score": 0.8, "class": "Car"})
    built = create_lumpi_site(data, tmp_path, clouds, document).build_recipe(RERANK)
    assert sum(part.size for name, part in built.parts.items() if name != "frames") == 1500


@pytest.mark.parametrize("selection", [slice(0, 1), slice(5, 8)])
def test_real_clouds_of_similar_frames_rejected(lumpi, tmp_path, selection):
    data, clouds, document = lumpi
    with pytest.raises(api.Refusal, match=MISMATCH):
        create_lumpi_site(data, tmp_path, clouds[selection], document).build_recipe(RERANK)
