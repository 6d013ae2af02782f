import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.geometry.canonical import argsort_scores, break_score_ties, normalise_scores
from engine.geometry.device import CPU
from engine.stages.box_geometry import recentre, resize
from engine.stages.clouds import CloudQueries
from engine.stages.cross_class import append, keep_both
from engine.stages.fusion import fuse
from engine.stages.scores import rerank, rescale, threshold
from guards.boxes import Boxes

# Few distinct values, some a single bit apart, so that ties and near-ties are common.
near_tied_scores = st.lists(
    st.sampled_from([0.0, 1e-300, 1e-13, 0.1, math.nextafter(0.1, 1), 0.5, 1.0, 1.7]) | st.floats(0, 1),
    max_size=30,
)


def make_cars(scores, x=None, yaw=0.0):
    box = np.tile([0, 0, 0, 4, 2, 2, 0.0], (len(scores), 1))
    box[:, 0], box[:, 6] = 10 * np.arange(len(scores)) if x is None else x, yaw
    return Boxes.from_arrays(np.zeros(len(scores), int), box, np.array(scores, float))


def make_cloud_queries(points):
    return CloudQueries(lambda frame: np.array(points, float))


def test_threshold_is_inclusive():
    assert threshold(make_cars([0.09, 0.1, 0.2]), min_score=0.1).score.tolist() == [0.1, 0.2]


def test_resize_scales_about_the_centre_and_shifts_z():
    resized = resize(make_cars([0.5], yaw=0.123456789), length=1.154, width=0.5, height=2, dz=-0.093)
    assert resized.box.tolist() == [[0, 0, -0.093, 4.616, 1, 4, 0.123456789]]


def test_recentre_moves_xy_only_with_min_points():
    points = [[1, 0.5, 0.5], [2.01, 0.2, 0.5], [0, 0.2, 0.5], [2.03, 0, 0], [11, 0, 0], [11, 0, 0]]
    moved = recentre(make_cars([0.5, 0.5]), make_cloud_queries(points), pad=0.02, min_points=3)
    assert moved.box[:, :3].tolist() == [[1.003333, 0.3, 0], [10, 0, 0]]


def test_rerank_matches_formula_and_minimum_multiplier():
    points = [[0, 0, 0]] * 40 + [[10, 0, 0]] * 100
    expected = [0.5, 0.5 * (-0.5 + 1.5 * math.log(101) / math.log(41)), 0.5e-6]
    assert rerank(make_cars([0.5] * 3), make_cloud_queries(points), beta=1.5).score == pytest.approx(
        expected, abs=1e-12
    )


def test_fuse_weights_by_score_and_counts_distinct_views():
    views = [
        make_cars([0.6, 0.2, 0.4], x=[0, 0.4, 20], yaw=3.1),
        make_cars([0.2], x=[-0.2], yaw=-3.1),
        make_cars([]),
        make_cars([]),
    ]
    fused = fuse(Boxes.from_views(views), CPU)
    yaw = math.atan2(0.6 * math.sin(3.1), math.cos(3.1))
    np.testing.assert_allclose(fused.box[:, [0, 6]], [[0.04, yaw], [20, 3.1]], atol=1e-6)
    assert fused.score == pytest.approx([1 / 3 * 2 / 4, 0.4 / 4])


def test_heading_option_controls_overlap_of_perpendicular_boxes():
    lengthwise, crosswise = make_cars([0.9]), make_cars([0.8], yaw=math.pi / 2)
    assert [len(fuse(Boxes.from_views([lengthwise, crosswise]), CPU, heading=h)) for h in (True, False)] == [
        2,
        1,
    ]
    assert [len(keep_both(lengthwise, CPU, donor=crosswise, iou=0.4, heading=h)) for h in (True, False)] == [
        2,
        1,
    ]


def test_keep_both_copies_only_non_overlapping_boxes_above_min_score():
    kept = keep_both(make_cars([0.9]), CPU, donor=make_cars([0.8, 0.1, 0.09]))
    assert (kept.box[:, 0].tolist(), kept.score.tolist()) == ([0, 10], [0.9, 0.1])


@given(near_tied_scores, near_tied_scores)
def test_appended_boxes_rank_strictly_last_in_donor_order(scores, donor_scores):
    joined = append(make_cars(scores), donor=make_cars(donor_scores))
    expected = [*argsort_scores(np.array(scores)), *(len(scores) + argsort_scores(np.array(donor_scores)))]
    assert (np.diff(joined.score[expected]) < 0).all()
    assert (joined.score >= 0).all()


@given(near_tied_scores)
def test_rescale_preserves_order_and_breaks_ties(scores):
    rescaled = rescale(make_cars(scores)).score
    assert (np.diff(rescaled[argsort_scores(np.array(scores))]) < 0).all()
    assert ((rescaled > 0) & (rescaled <= 1)).all()


@given(near_tied_scores)
def test_tie_breaking_changes_scores_within_1e_10(scores):
    clipped = np.minimum(scores, 1.0)
    result = break_score_ties(clipped)
    assert (np.diff(result[argsort_scores(clipped)]) < 0).all()
    assert result == pytest.approx(clipped, abs=1e-10)
    assert ((result >= 0) & (result <= 1)).all()


@given(near_tied_scores)
def test_score_normalisation_preserves_order_and_ties(scores):
    old, new = np.array(scores), normalise_scores(make_cars(scores)).score
    assert np.array_equal(np.sign(old[:, None] - old), np.sign(new[:, None] - new))
    assert ((new >= 0) & (new <= 1)).all()
