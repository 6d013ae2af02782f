import numpy as np
import pytest

from engine.metrics.mmd import compute_median_gamma, compute_squared_mmd
from tests.engine.metrics.clouds import SHAPES, sample_pair
from tests.oracles import realism as oracle


@pytest.mark.parametrize("gamma", [1e-6, 5e-4, 0.02, 1.0, 1e4])
@pytest.mark.parametrize("shape", SHAPES)
def test_mmd_matches_dense_sum_for_all_kernel_widths(shape, gamma):
    first, second = sample_pair(shape, 500)
    second = second[:430]
    assert compute_squared_mmd(first, second, gamma) == pytest.approx(
        oracle.compute_mmd(first, second, gamma), abs=2e-10
    )


def test_unbiased_estimate_can_be_negative():
    points = np.array([[0.0, 0, 0], [1, 0, 0]])
    assert compute_squared_mmd(points, points, 1.0) == pytest.approx(np.exp(-1) - 1)


def test_gamma_ignores_coincident_pairs():
    points = np.array([[0.0, 0, 0]] * 5 + [[3, 4, 0]])
    assert compute_median_gamma(points) == 1 / 50


def test_gamma_is_finite_when_every_point_coincides():
    assert compute_median_gamma(np.ones((5, 3))) == 0.5
