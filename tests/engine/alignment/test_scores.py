"""Realism scores of `match` against real frames. Scores are paired by seed to reduce sampling variance."""

from statistics import fmean

import numpy as np
import pytest

from engine.experiments.realism.seeded_scores import score_by_seed, sort_along_curve
from tests.engine.alignment.sites import TRACK, make_real_clouds, make_twin_clouds, run_stages, with_nulls


def compute_realism_scores(frame_sets, held_out, seed_count):
    ordered_reference = sort_along_curve(held_out, TRACK)
    return [
        fmean(
            scores["score_realism"] for scores in score_by_seed(frames, ordered_reference, TRACK, seed_count)
        )
        for frames in frame_sets
    ]


@pytest.fixture(scope="module")
def lumpi(reference_data):
    return [
        [
            np.fromfile(path, "<f4").reshape(-1, 3)
            for path in sorted((reference_data / "data/lumpi" / side).iterdir())
        ]
        for side in ("synthetic", "real")
    ]


def test_match_scores_within_0_003_of_real_frames_on_lumpi(lumpi):
    synthetic, frames = lumpi
    matched_score, real_score = compute_realism_scores(
        [run_stages(synthetic, frames[:20], "match"), frames[:20]], frames[20:], 3
    )
    assert real_score > 0.935
    assert matched_score > real_score - 0.003


def test_match_closes_90_percent_of_gap_with_null_returns(lumpi):
    synthetic, frames = with_nulls(lumpi[0], 25), with_nulls(lumpi[1], 31)
    raw_score, matched_score, real_score = compute_realism_scores(
        [synthetic, run_stages(synthetic, frames[:20], "match"), frames[:20]], frames[20:], 2
    )
    assert matched_score - raw_score > 0.9 * (real_score - raw_score) > 0.01


def test_match_closes_90_percent_of_gap_on_practice_track():
    raw_score, matched_score, real_score = compute_realism_scores(
        [
            make_twin_clouds(30),
            run_stages(make_twin_clouds(30), make_real_clouds(30), "match"),
            make_real_clouds(30),
        ],
        make_real_clouds(30, 100),
        2,
    )
    assert matched_score - raw_score > 0.9 * (real_score - raw_score) > 0.005


def test_curve_order_visits_adjacent_cells_and_keeps_all_points_in_range():
    x, y = (np.indices((256, 256)).reshape(2, -1) + 0.5) * 80 / 256 - 40
    points = np.column_stack([x, y, np.zeros(len(x))]).astype("f4")
    ordered = sort_along_curve(
        [np.random.default_rng(0).permutation(points), points[:9] + np.float32(90)], TRACK
    )
    assert len(ordered) == len(points)
    assert np.abs(np.diff(ordered, axis=0)).sum(axis=1) == pytest.approx(80 / 256)
