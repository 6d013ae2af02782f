"""`engine score` on submission zips, on binary files, and on kits that omit score bounds."""

import gzip
import io
import json
import pickle

import numpy as np
import pytest

from engine import api
from engine.detector.config import load_config
from guards.kit import read_kit
from tests.support import toy


@pytest.fixture
def truth_path(tmp_path):
    return toy.write_json(tmp_path / "truth.json", toy.make_ground_truth())


@pytest.mark.parametrize(("file_name", "prefix"), [("entry.zip", ""), ("download", "entry/")])
def test_zip_predictions_are_scored(tmp_path, track, truth_path, file_name, prefix):
    members = {prefix + name: data for name, data in toy.make_zip_members().items()}
    result = api.score(track, predictions=toy.write_zip(tmp_path / file_name, members), truth=truth_path)
    expected = toy.compute_detection_scores(
        toy.make_predictions(), toy.make_ground_truth(), toy.CLASSES, sort=None
    )
    assert result.scores["mAP_3d_0.5_R40"] == pytest.approx(expected["mAP_3d_0.5_R40"])


def test_zip_without_predictions_is_rejected(tmp_path, track, truth_path):
    with pytest.raises(api.InputError, match=r"holds no predictions\.json"):
        api.score(track, predictions=toy.write_zip(tmp_path / "a.zip", {"a": b""}), truth=truth_path)


def test_zip_frames_are_scored_and_pass_the_gate(workspace_fixture, track):
    options = {"reference": workspace_fixture.directory / "real", "workspace": workspace_fixture.ws}
    path = toy.write_zip(workspace_fixture.make_path(".zip"), toy.make_zip_members())
    expected = api.score(track, synthetic=workspace_fixture.directory / "twin", **options)
    assert api.score(track, synthetic=path, **options) == expected
    toy.write_zip(path, toy.make_zip_members(frames=[toy.make_kit_cloud("001000")] * 3))
    with pytest.raises(api.Refusal, match="is not synthetic"):
        api.score(track, synthetic=path, **options)


def encode_npy():
    np.save(buffer := io.BytesIO(), toy.make_cloud(0, 5))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("data", "description"),
    [
        (b"PK\x03\x04" + bytes(26) + b"a.txt", "a zip archive"),
        (b"PK\x03\x04" + bytes(26) + b"model/data.pkl", "a PyTorch checkpoint"),
        (gzip.compress(b"{}"), "a gzip archive"),
        (encode_npy(), "a NumPy array file"),
        (pickle.dumps({}), "a Python pickle"),
        (toy.make_cloud(0).tobytes(), "binary data"),
        ("{}".encode("utf-16"), "UTF-16 text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_binary_input_error_names_file_type(workspace_fixture, track, truth_path, data, description):
    (path := workspace_fixture.directory / "input.json").write_bytes(data)
    for read_file in (
        lambda: api.score(track, predictions=truth_path, truth=path),
        lambda: api.import_detections(workspace_fixture.ws, path, "binary"),
        lambda: api.build(workspace_fixture.ws, path),
    ):
        with pytest.raises(api.InputError, match=rf"input\.json is {description}") as raised:
            read_file()
        assert ("Save it as UTF-8" in str(raised.value)) == ("text" in description)
    with pytest.raises(api.InputError, match=f"it is {description}"):
        load_config(path)


def write_custom_kit(directory, **overrides):
    config = json.loads((toy.write_kit(directory, clouds=False) / "config.json").read_text())
    config.pop("normalization", None)
    toy.write_json(directory / "config.json", config | overrides)
    return directory


def write_predictions(path, box_count):
    """Write exact predictions for `box_count` of each class's 16 labels, with no false positives."""
    document = {frame_id: [] for frame_id in toy.TEST_IDS}
    for name in toy.SCORED_CLASSES:
        labels = [
            (key, label)
            for key, rows in toy.filter_by_class(toy.make_ground_truth(), name).items()
            for label in rows
        ]
        for frame_id, label in labels[:box_count]:
            document[frame_id].append(label | {"score": 0.9})
    return toy.write_json(path, document)


@pytest.mark.parametrize("overrides", [{}, {"normalization": {"CD": [0, 10]}}])
def test_custom_kit_does_not_inherit_the_ap_cap(tmp_path, truth_path, overrides):
    kit = write_custom_kit(tmp_path / "kit", **overrides)
    results = [
        api.score(kit, predictions=write_predictions(tmp_path / "a.json", box_count), truth=truth_path)
        for box_count in (12, 14, 16)
    ]
    assert [result.scores["score_detection"] for result in results] == pytest.approx([0.75, 0.875, 1])
    assert "FPD [0.0, 50.0], AP [0.0, 1.0]" in results[0].notes[0]


def test_init_names_the_assumed_bounds(tmp_path, cli):
    result = cli("init", tmp_path / "ws", "--kit", write_custom_kit(tmp_path / "kit"), "--team", "Team")
    assert "CD [2.0, 30.0]" in result.stderr
    assert api.Workspace(tmp_path / "ws").track.normalisation.AP == (0, 1)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [({"track_name": "LUMPI"}, (0, 0.7)), ({"normalisation": {"AP": [0, 0.5]}}, (0, 0.5))],
)
def test_known_track_and_explicit_bounds_keep_their_cap(tmp_path, overrides, expected):
    assert expected == read_kit(write_custom_kit(tmp_path, **overrides)).normalisation.AP


def test_misspelled_bound_is_rejected(tmp_path):
    with pytest.raises(api.InputError, match="unknown key mAP"):
        read_kit(write_custom_kit(tmp_path, normalization={"mAP": [0, 0.5]}))


def test_capped_detection_score_is_noted(tmp_path, truth_path, track):
    result = api.score(track, predictions=write_predictions(tmp_path / "a.json", 14), truth=truth_path)
    assert result.scores["score_detection"] == 1
    assert "capped at 1" in result.notes[0]
