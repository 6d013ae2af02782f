import pickle

import numpy as np
import pytest

from engine import api
from tests.support import toy


def make_records(predictions, extra_columns=0):
    """Return records as OpenPCDet writes them: float32, with only float arrays in an empty frame."""
    return [
        {
            "name": np.array([entry["class"] for entry in entries]),
            "score": np.float32([entry["score"] for entry in entries]),
            "boxes_lidar": np.float32([entry["box"] + [9] * extra_columns for entry in entries]).reshape(
                -1, 7 + extra_columns
            ),
            "frame_id": np.str_(frame),
        }
        for frame, entries in predictions.items()
    ]


def make_float32_predictions(seed=0):
    predictions = toy.make_predictions(seed) | {toy.TEST_IDS[1]: []}
    for entries in predictions.values():
        for entry in entries:
            entry.update(box=np.float32(entry["box"]).tolist(), score=float(np.float32(entry["score"])))
    return predictions


def write_pickle(workspace_fixture, contents):
    (path := workspace_fixture.make_path(".pkl")).write_bytes(pickle.dumps(contents))
    return path


def get_source_digests(workspace_fixture):
    return {
        row["name"]: row["digest"] for row in workspace_fixture.run_sql("SELECT name, digest FROM sources")
    }


LAYOUTS = {
    "custom": lambda predictions: make_records(predictions),
    "kitti": lambda predictions: [
        record | {"bbox": np.zeros((len(record["name"]), 4))} for record in make_records(predictions)
    ],
    "nuscenes": lambda predictions: [
        record | {"metadata": {"token": "a1"}} for record in make_records(predictions, 2)
    ],
    "once": lambda predictions: [
        {k.replace("lidar", "3d"): v for k, v in record.items()} for record in make_records(predictions)
    ],
    "padded": lambda predictions: [*make_records(predictions)[::-1], make_records(predictions)[0]],
    "numbered": lambda predictions: [
        record | {"frame_id": np.int64(record["frame_id"])} for record in make_records(predictions)
    ],
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_pickle_with_view_imports_to_same_digest_as_json(workspace_fixture, cli, layout):
    unflipped, flipped = make_float32_predictions(), make_float32_predictions(1)
    for name, write in (
        ("json", lambda predictions: toy.write_json(workspace_fixture.make_path(".json"), predictions)),
        ("pkl", lambda predictions: write_pickle(workspace_fixture, layout(predictions))),
    ):
        options = ("--view", f"fx={write(flipped)}", "--rename", "Van=Car", "--drop", "Unknown", "--json")
        result = cli(
            "-C",
            workspace_fixture.ws.root,
            "import",
            "detections",
            write(unflipped),
            "--name",
            name,
            *options,
        )
        assert result["notes"] == ["With the views fx."]
    assert get_source_digests(workspace_fixture)["pkl"] == get_source_digests(workspace_fixture)["json"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"frame_id": "000007"}, "lacks the test frame 001000"),
        ({"frame_id": "001200"}, "frame 001200 twice, with different boxes.*ImageSets"),
        ({"frame_id": None}, "entry 0 has a frame_id that is neither"),
        ({"name": np.array(["Tram"])}, "--rename OLD=NEW"),
        ({"name": np.zeros(1)}, "names that are not strings"),
        ({"score": np.float32([np.nan])}, "1 box in 001000 has a NaN"),
        ({"score": np.ones(2)}, r"scores of \(2,\)"),
        ({"score": ["high"]}, "not arrays of numbers"),
        ({"boxes_lidar": np.ones((1, 5))}, r"boxes of shape \(1, 5\)"),
    ],
)
def test_invalid_frame_record_is_rejected(workspace_fixture, change, message):
    first, *others = make_records(
        make_float32_predictions() | {"001000": [{"box": [1] * 7, "score": 0.5, "class": "Car"}]}
    )
    with pytest.raises(api.InputError, match=rf"(?s)\.pkl.*{message}"):
        api.import_detections(
            workspace_fixture.ws, write_pickle(workspace_fixture, [first | change, *others]), "bad"
        )


@pytest.mark.parametrize(
    ("contents", "message"),
    [({"Car": []}, "no list of frames"), ([3], "not a mapping"), ([{"annos": {}}], "lacks frame_id, name")],
)
def test_pickle_without_frame_records_is_rejected(workspace_fixture, contents, message):
    with pytest.raises(api.InputError, match=rf"{message}.*tools/test\.py"):
        api.import_detections(workspace_fixture.ws, write_pickle(workspace_fixture, contents), "bad")


def test_identical_boxes_under_two_frame_ids_add_note(workspace_fixture):
    predictions = make_float32_predictions()
    path = write_pickle(workspace_fixture, make_records(predictions | {"001300": predictions["001000"]}))
    (note,) = api.import_detections(workspace_fixture.ws, path, "twice").notes
    assert "same boxes to 001000 and 001300" in note
