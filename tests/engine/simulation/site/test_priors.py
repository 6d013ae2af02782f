"""Accuracy of the fitted priors, and checks that they contain only aggregates."""

import msgspec
import numpy as np
import pytest

from engine.simulation.site.model import ClassPrior
from engine.simulation.site.object_tracking import ObjectTracker, count_objects
from engine.simulation.site.observations import ClassObservations, LabelStatistics
from engine.simulation.site.prior_fitting import fit_class_prior
from tests.engine.simulation.site.traffic import CAR, make_label_row
from tests.support import toy


def make_boxes(xy, sizes):
    return np.array(
        [make_label_row(*position, size)[0] for position, size in zip(xy, sizes, strict=True)], float
    )


def fit_prior(box, objects=None, points=None, ids=True):
    objects = np.arange(len(box)) if objects is None else np.asarray(objects)
    points = np.full(len(box), 50) if points is None else np.asarray(points)
    observations = ClassObservations(box, objects if ids else np.full(len(box), -1), objects, points)
    prior = fit_class_prior(observations, LabelStatistics({}, 100, 48_765, {}, 0), None, toy.POINT_RANGE)
    return msgspec.json.decode(msgspec.json.encode(prior), type=ClassPrior)


def sample_boxes(count, seed=0, size=CAR, spread=(0.3, 0.1, 0.12), centre=(10, -20)):
    rng = np.random.default_rng(seed)
    return make_boxes(rng.normal(centre, 3, (count, 2)), rng.normal(size, spread, (count, 3)))


def count_tracked_objects(frames, actors=None, gap=1):
    tracker = ObjectTracker()
    actors = actors or [[-1] * len(frame) for frame in frames]
    object_ids = [
        tracker.assign_ids(box, np.array(ids), gap) for box, ids in zip(frames, actors, strict=True)
    ]
    return count_objects(np.concatenate(object_ids))


def test_unimodal_sizes_yield_one_mode():
    [mode] = fit_prior(sample_boxes(600)).sizes
    assert mode.size_m == pytest.approx(CAR, abs=0.04)
    assert mode.spread_m == pytest.approx((0.3, 0.1, 0.12), abs=0.025)


def test_bimodal_lengths_yield_two_modes():
    short, long = fit_prior(
        np.r_[sample_boxes(90, 1, (7, 2.4, 3), 0.4), sample_boxes(30, 2, (15, 2.6, 3.9), 0.4)]
    ).sizes
    assert (short.share, long.share) == (0.75, 0.25)
    assert (*short.size_m, *long.size_m) == pytest.approx((7, 2.4, 3, 15, 2.6, 3.9), abs=0.2)


def test_small_length_cluster_yields_no_separate_mode():
    assert (
        len(fit_prior(np.r_[sample_boxes(90, 1, (7, 2.4, 3)), sample_boxes(9, 2, (15, 2.6, 3.9))]).sizes) == 1
    )


def test_actor_weight_is_independent_of_frame_count():
    objects = np.r_[np.repeat(np.arange(20), 50), np.arange(20, 40)]
    box = np.r_[sample_boxes(20, 1, (4.0, 1.9, 1.6), 0.4), sample_boxes(20, 2, (5.0, 1.9, 1.6), 0.4)]
    [mode] = fit_prior(box[objects], objects).sizes
    assert mode.size_m[0] == pytest.approx(box[:, 3].mean(), abs=0.011)


def test_parked_car_without_actor_id_dominates_no_statistic():
    box = np.r_[sample_boxes(30), make_boxes([(12.3, -17.1)], [(5.6, 2.2, 2.0)])]
    objects = np.r_[np.arange(30), np.full(1000, 30)]
    prior = fit_prior(box[objects], objects, np.where(objects == 30, 900, 50), ids=False)
    assert prior.sizes[0].size_m == pytest.approx(box[:, 3:6].mean(axis=0), abs=0.011)
    assert set(prior.curve.points) == {50}
    assert prior.placement == fit_prior(box).placement


def test_identical_objects_yield_minimum_spread_and_rounded_values():
    prior = fit_prior(sample_boxes(40, size=(4.4871, 1.8733, 0.6129), spread=0), points=np.full(40, 1234))
    [mode] = prior.sizes
    assert (mode.size_m, mode.spread_m) == ((4.48, 1.88, 0.62), (0.14, 0.06, 0.04))
    assert (set(prior.curve.points), prior.curve.frame_points, prior.per_frame) == ({1200}, 49_000, 0.4)
    assert all((2 * knot).is_integer() for knot in prior.curve.range_m)


def test_placement_is_coarse_blurred_and_peaks_at_objects():
    rng = np.random.default_rng(0)
    first, second = (
        fit_prior(make_boxes(rng.uniform((8.1, -23.9), (11.9, -20.1), (20, 2)), [CAR] * 20)).placement
        for _ in "ab"
    )
    assert first == second  # no sub-cell detail remains
    weights = np.array(first.weights)
    assert (first.corner, first.cell_m) == ((-40, -40), 4)
    assert np.unravel_index(weights.argmax(), weights.shape) == (12, 4)
    assert weights.max() < 0.3 * weights.sum()
    assert np.array_equal(weights, weights.round())


def test_isolated_object_does_not_affect_placement():
    cluster = sample_boxes(12)
    assert fit_prior(np.r_[cluster, make_boxes([(-30, 30)], [CAR])]).placement == fit_prior(cluster).placement
    scattered = [(x, y) for x in range(-35, 40, 20) for y in range(-35, 40, 20)]
    assert fit_prior(make_boxes(scattered, [CAR] * 16)).placement is None


def test_sparse_range_bin_has_no_separate_knot():
    ranges = np.r_[np.full(3, 2.0), np.full(15, 12.0), np.full(15, 22.0), np.full(2, 38.0)]
    points = np.r_[np.full(3, 5000), np.full(15, 200), np.full(15, 0), np.full(2, 777)]
    curve = fit_prior(make_boxes(np.c_[ranges, 0 * ranges], [CAR] * 35), points=points).curve
    assert (curve.range_m, curve.points) == ((12, 22), (200, 1))


@pytest.mark.parametrize(
    "actors", [None, [[actor] for actor in range(60)]], ids=["no ids", "ids that change"]
)
def test_parked_car_is_tracked_as_one_object(actors):
    rng = np.random.default_rng(0)
    frames = [make_boxes([rng.normal((5, 5), 0.1)], [CAR * rng.normal(1, 0.03, 3)]) for _ in range(60)]
    assert count_tracked_objects(frames, actors) == 1


@pytest.mark.parametrize("gap", [1, 10])
def test_moving_cars_are_tracked_without_actor_ids(gap):
    rng = np.random.default_rng(0)
    trajectories = [[(-35 + 1.5 * gap * step, lane) for lane in (0, 4, 8)] for step in range(5)]
    assert (
        count_tracked_objects(
            [make_boxes(positions, CAR * rng.normal(1, 0.02, (3, 3))) for positions in trajectories], gap=gap
        )
        == 3
    )


def test_reappearing_car_is_matched_by_identical_size():
    assert count_tracked_objects([make_boxes([(x, 0)], [CAR]) for x in (-30, 0, 30)]) == 1


def test_distinct_objects_get_distinct_ids():
    assert count_tracked_objects([make_boxes([(0, 0), (0.1, 0)], [CAR, CAR])]) == 2
    assert count_tracked_objects([make_boxes([(0, 0)], [CAR]), make_boxes([(0, 0)], [(9, 2.5, 3)])]) == 2
    assert count_tracked_objects([make_boxes([(x, 0)], [CAR]) for x in (0, 2, 30)], [[1], [2], [1]]) == 2
