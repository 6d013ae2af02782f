import itertools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine import api
from tests.oracles import detection as oracle
from tests.support import toy


def score_documents(directory, predictions, truth, track="lumpi"):
    files = toy.write_json(directory / "p.json", predictions), toy.write_json(directory / "t.json", truth)
    return api.score(track, predictions=files[0], truth=files[1])


def test_edge_cases_match_server(reference_data, tmp_path):
    cases = json.loads((reference_data / "expected/detection/cases.json").read_text())
    assert len(cases) == 13
    for case in cases:
        actual = score_documents(tmp_path, case["predictions"], case["truth"]).scores
        assert {key: actual[key] for key in case["expected"]} == pytest.approx(case["expected"], abs=1e-9), (
            case["name"]
        )


def test_eccv_entry_scores_match_expected_values(reference_data, cli):
    expected = json.loads((reference_data / "expected/detection/entry.json").read_text())
    actual = cli(
        "score", "--track", "lumpi", "--json",
        "--predictions", reference_data / "data/lumpi/entry/predictions.json",
        "--truth", reference_data / "expected/detection/stand-in-truth.json",
    )  # fmt: skip
    values = expected["ties_broken_by_file_order"]
    assert {key: actual[key] for key in values} == pytest.approx(values, abs=1e-9)
    for name, bounds in expected["tie_range_AP_3d_0.5_R40"].items():
        assert actual["tie_range_AP_3d_0.5_R40"][name] == pytest.approx(bounds, abs=1e-9)


def test_realism_and_combined_scores_match_expected_values(reference_data, cli, tmp_path):
    expected = json.loads((reference_data / "expected/realism/values.json").read_text())["as_given"]
    actual = cli(
        "score", "--track", "lumpi", "--json",
        "--predictions", reference_data / "data/lumpi/entry/predictions.json",
        "--truth", reference_data / "expected/detection/stand-in-truth.json",
        "--synthetic", reference_data / "data/lumpi/synthetic",
        "--reference", reference_data / "data/lumpi/real",
    )  # fmt: skip
    assert {key: actual[key] for key in expected} == pytest.approx(expected, abs=1e-6)
    combined = 0.6 * 0.3541586576685346 / 0.7 + 0.4 * expected["score_realism"]
    assert actual["score_combined"] == pytest.approx(combined, abs=1e-6)


@settings(max_examples=15)
@given(seed=st.integers(0, 10**6), decimals=st.sampled_from([1, 9]))
def test_random_predictions_match_oracle(tmp_path_factory, track, seed, decimals):
    predictions = toy.make_predictions(seed, decimals)
    for entries, extra_entries in zip(
        predictions.values(), toy.make_predictions(seed + 1, decimals).values(), strict=True
    ):
        entries += extra_entries  # so that predictions compete for each ground-truth box
    predictions = dict(reversed(predictions.items()))
    actual = score_documents(
        tmp_path_factory.mktemp("score"), predictions, toy.make_ground_truth(), track
    ).scores
    expected = oracle.compute_detection_scores(predictions, toy.make_ground_truth(), toy.CLASSES)
    assert {key: actual[key] for key in expected} == pytest.approx(expected, abs=1e-12)


def test_tie_range_spans_all_permutations_of_tied_scores(tmp_path):
    box = [[10 * i, 0, 0, 4, 2, 2, 0] for i in range(7)]
    scores, hits = [0.9, 0.5, 0.5, 0.5, 0.2, 0.2, 0.2], np.array([0, 1, 0, 1, 1, 0, 0], bool)
    truth = {
        "a": [{"box": truth_box, "class": "Car"} for truth_box, hit in zip(box, hits, strict=True) if hit]
    }
    predictions = {"a": [{"box": b, "score": s, "class": "Car"} for b, s in zip(box, scores, strict=True)]}
    orders = itertools.product(itertools.permutations([1, 2, 3]), itertools.permutations([4, 5, 6]))
    aps = [oracle.compute_average_precision(hits[[0, *first, *second]], 3, 40) for first, second in orders]
    assert score_documents(tmp_path, predictions, truth).tie_range["Car"] == pytest.approx(
        (min(aps), max(aps))
    )


CAR = {"box": [0, 0, 0, 4, 2, 2, 0], "score": 0.5, "class": "Car"}


@pytest.mark.parametrize(
    ("predictions", "truth", "message"),
    [
        ({"1": [CAR]}, {"01": [CAR]}, "name different frames"),
        ({"a": [CAR | {"score": float("nan")}]}, {"a": [CAR]}, "NaN"),
        ({"a": [CAR | {"box": [0, 0, 0]}]}, {"a": [CAR]}, "length 7"),
        ({"a": [CAR]}, {"a": [CAR | {"class": "vehicle"}]}, "contains no box"),
    ],
)
def test_invalid_files_are_rejected(tmp_path, predictions, truth, message):
    with pytest.raises(api.InputError, match=message):
        score_documents(tmp_path, predictions, truth)
