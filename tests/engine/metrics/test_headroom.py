import pytest

from engine.metrics.headroom import compute_realism_headroom
from tests.support import toy


def test_headroom_equals_score_gain_from_removing_distance(track):
    distances, ideal_distances = (
        {"CD": 40.0, "MMD": 0.01, "EMD": 1.646, "FPD": 0.71},
        {"CD": 2, "MMD": 0, "EMD": 0, "FPD": 0},
    )
    baseline = toy.summarise_scores({"Car": 0.1}, distances.values())
    for metric, headroom in compute_realism_headroom(track, distances).items():
        improved = toy.summarise_scores(
            {"Car": 0.1}, (distances | {metric: ideal_distances[metric]}).values()
        )
        assert headroom.combined == pytest.approx(improved["score_combined"] - baseline["score_combined"])
        assert headroom.share == pytest.approx(
            (improved["score_realism"] - baseline["score_realism"]) / (1 - baseline["score_realism"])
        )


def test_emd_has_largest_headroom_share_for_eccv_2026_entry(track):
    headroom = compute_realism_headroom(track, {"CD": 2.147, "MMD": 0.0005, "EMD": 1.646, "FPD": 0.710})
    assert headroom["EMD"].share == pytest.approx(1.646 / 5 / 4 / (1 - 0.9126), abs=0.001)


def test_shares_are_zero_when_realism_is_maximal(track):
    headroom = compute_realism_headroom(track, {"CD": 1.0, "MMD": -0.001, "EMD": 0.0, "FPD": 0.0})
    assert [result.share for result in headroom.values()] == [0, 0, 0, 0]
