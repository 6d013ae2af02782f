import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from engine.metrics.auction import Auction
from engine.metrics.transport import TOLERANCE, compute_emd
from tests.engine.metrics.clouds import SHAPES, sample_pair, sample_uniform_points
from tests.oracles import realism as oracle


def compute_optimal_total(first, second):
    distances = cdist(first, second)
    return distances[linear_sum_assignment(distances)].sum()


def compute_assignment_emd(first, second):
    return np.sqrt(compute_optimal_total(first, second) / len(first))


@pytest.mark.parametrize("shape", SHAPES)
def test_emd_matches_pot(shape):
    first, second = sample_pair(shape, 900)
    assert compute_emd(first, second) == pytest.approx(oracle.compute_emd(first, second), abs=TOLERANCE)


@settings(max_examples=300)
@given(st.sampled_from(list(SHAPES)), st.integers(40, 200), st.integers(0, 2**32), st.integers(-6, 3))
def test_emd_matches_linear_assignment_at_any_size_and_scale(shape, point_count, seed, exponent):
    first, second = (side * 10.0**exponent for side in sample_pair(shape, point_count, seed))
    assert compute_emd(second, first) == pytest.approx(compute_assignment_emd(first, second), abs=TOLERANCE)


@given(st.lists(st.tuples(*[st.integers(-2, 2)] * 6), min_size=1, max_size=12))
def test_emd_matches_linear_assignment_for_small_tied_samples(rows):
    first, second = np.hsplit(np.array(rows, float), 2)
    assert compute_emd(first, second) == pytest.approx(compute_assignment_emd(first, second), abs=TOLERANCE)


@pytest.mark.parametrize("noise", [1e-8, 1e-11, 1e-14])
def test_emd_is_accurate_near_zero(noise):
    rng = np.random.default_rng(1)
    first = np.repeat(sample_uniform_points(rng, 20), 15, axis=0)
    first, second = (first + rng.normal(0, noise, first.shape) for _ in range(2))
    assert compute_emd(first, second) == pytest.approx(compute_assignment_emd(first, second), abs=1e-6)


def test_emd_of_translation_is_square_root_of_its_length():
    points = sample_uniform_points(np.random.default_rng(2), 10_000)
    assert compute_emd(points, np.add(points, [3, 4, 0])) == pytest.approx(5**0.5, abs=TOLERANCE)


@pytest.mark.parametrize(
    "shape", ["uniform", "nulls moved apart", "far apart", "nearly coincident", "lattice"]
)
def test_every_auction_round_brackets_optimum(shape):
    first, second = sample_pair(shape, 600)
    optimum = compute_optimal_total(first, second)
    auction = Auction(first, *np.unique(second, axis=0, return_counts=True))
    for step in 4.0 ** np.arange(1, -12, -1):
        total, gap = auction.run_round(step)
        assert total - gap - 1e-9 <= optimum <= total + 1e-9
        assert gap <= 2 * step * len(first)
