import numpy as np
import pytest

from engine.experiments.analysis.bootstrap import Bootstrap, assign_time_blocks
from engine.metrics.detection import MatchResult
from guards.boxes import Boxes
from tests.oracles.detection import compute_average_precision


def make_hits_and_truth(is_hit, score):
    """Build hits and labels from `(frames, objects)` arrays, with one label and one box per entry."""
    frames = np.repeat(np.arange(len(is_hit)), is_hit.shape[1])
    order = np.argsort(-score.ravel(), kind="stable")
    truth = Boxes.from_arrays(frames, np.ones((len(frames), 7)), np.ones(len(frames)))
    return MatchResult(frames[order], np.flatnonzero(is_hit.ravel()[order]), len(frames)), truth


def test_resampled_ap_matches_oracle_on_repeated_frames():
    rng = np.random.default_rng(0)
    is_hit, score, blocks = rng.random((18, 5)) < 0.6, rng.random((18, 5)), rng.permutation(18) // 3
    bootstrap = Bootstrap(blocks, resamples=30)
    for weights, actual_ap in zip(
        bootstrap.block_weights,
        bootstrap.compute_resampled_aps(*make_hits_and_truth(is_hit, score)),
        strict=True,
    ):
        frames = np.repeat(np.arange(18), weights[blocks].astype(int))
        ranked = is_hit[frames].ravel()[np.argsort(-score[frames].ravel())]
        assert actual_ap == pytest.approx(compute_average_precision(ranked, len(ranked), 40))


def test_blocks_limit_false_positive_rate_for_correlated_frames():
    """Compare two equivalent variants on 8 scenes of 20 identical frames. The true gain is zero."""
    rng, frame_ids = np.random.default_rng(1), [f"{number:06d}" for number in range(160)]
    by_time, by_frame = (Bootstrap(assign_time_blocks(frame_ids, size), resamples=200) for size in (20, 0))
    false_positive_counts = np.zeros(2)
    for _ in range(60):
        (before, truth), (after, _) = (
            make_hits_and_truth(
                *(
                    np.repeat(values, 20, axis=0)
                    for values in (rng.random((8, 10)) < 0.6, rng.random((8, 10)))
                )
            )
            for _ in range(2)
        )
        false_positive_counts += [
            bootstrap.estimate_gain(before, after, truth).is_significant for bootstrap in (by_time, by_frame)
        ]
    assert false_positive_counts[0] <= 6
    assert false_positive_counts[1] >= 25


def test_interval_is_paired_and_requires_five_blocks():
    rng = np.random.default_rng(2)
    hits, truth = make_hits_and_truth(rng.random((10, 4)) < 0.5, rng.random((10, 4)))
    gain = Bootstrap(np.arange(10)).estimate_gain(hits, hits, truth)
    assert (gain.low, gain.value, gain.high, gain.is_significant) == (0, 0, 0, False)
    assert Bootstrap(np.arange(10) // 3).estimate_gain(hits, hits, truth).low is None


def test_blocks_are_chronological_and_never_span_scenarios():
    ids = ["10_000003", "2_000001", "10_000001", "10_000021", "10_000020", "2_000500"]
    assert assign_time_blocks(ids, 20).tolist() == [0, 2, 0, 1, 0, 3]
    assert assign_time_blocks(["b", "a", "c"], 2).tolist() == [0, 0, 1]


def test_interval_counts_only_blocks_containing_class():
    (missed, truth), (detected, _) = (
        make_hits_and_truth(np.full((1, 1), is_hit), np.ones((1, 1))) for is_hit in (False, True)
    )
    gain = Bootstrap(np.arange(24)).estimate_gain(missed, detected, truth)
    assert (gain.value, gain.low, gain.is_significant) == (1, None, False)
