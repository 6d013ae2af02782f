import math

import numpy as np
import pytest

from engine.sampling.class_counts import ClassCounts
from engine.sampling.factors import ClassGeometry, compute_geometry_components, compute_log_repeat_factors
from engine.sampling.frame_weights import compute_frame_weights
from engine.structures.sampling import METHODS, Sampling
from guards.errors import InputError
from tests.engine.sampling.scenes import make_labels
from tests.oracles import sampling as oracle

# The paper's Table 1: points per object, G, and the repeat factor at beta = 0 and at beta = 1.
TABLE_1 = np.array([
    (98.1, 0.601, 1.29, 1.49), (11.7, 0.807, 1.37, 1.78), (62.6, 0.252, 1.56, 1.74),
    (209.8, 0.431, 1.51, 1.80), (9.2, 0.588, 1.61, 2.14), (240.3, 0.337, 2.06, 2.63),
    (312.4, 0.342, 2.15, 2.79), (103.9, 0.518, 2.34, 3.64), (41.4, 0.718, 2.51, 4.86),
    (16.9, 0.823, 2.58, 5.61),
])  # fmt: skip
LONG_TAIL = [["Car"] * 3] * 80 + [["Car", "Person"]] * 15 + [["Bus"], ["Bus", "Car", "Person"], [], [], []]
GEOMETRY = ClassGeometry(np.array([900.0, 200, 20]), np.array([4.0, 6, 3]), np.array([2.0, 3, 2.5]))


def compute_weights(frames, geometry=None, **settings):
    return compute_frame_weights(
        ClassCounts.from_labels([make_labels(names) for names in frames]), geometry, Sampling(**settings)
    )


def test_repeat_factors_reproduce_paper_table_1():
    _, score, without_geometry, with_geometry = TABLE_1.T
    actual = np.exp(compute_log_repeat_factors(Sampling(), np.log(without_geometry) / 2, score))
    assert actual == pytest.approx(with_geometry, abs=0.02)


def test_point_scarcity_is_highest_for_cone_and_lowest_for_bus_in_paper():
    scarcity = compute_geometry_components(ClassGeometry(TABLE_1[:, 0], np.ones(10), np.ones(10)))[0]
    assert scarcity[[4, 6]].tolist() == [1, 0]
    assert scarcity[0] == pytest.approx(1 - math.log(99.1 / 10.2) / math.log(313.4 / 10.2))


def test_beta_0_equals_e_irfs_exactly():
    e_irfs = compute_weights(LONG_TAIL, method="e-irfs").probabilities
    assert np.array_equal(compute_weights(LONG_TAIL, GEOMETRY, beta=0).probabilities, e_irfs)
    assert not np.allclose(compute_weights(LONG_TAIL, GEOMETRY).probabilities, e_irfs)


@pytest.mark.parametrize("method", METHODS[:4])
@pytest.mark.parametrize("threshold", [0, 0.01, 0.3])
def test_probabilities_match_the_oracle(method, threshold):
    actual = compute_weights(LONG_TAIL, method=method, threshold=threshold).probabilities
    assert actual == pytest.approx(
        oracle.compute_frame_probabilities(LONG_TAIL, method, threshold), rel=1e-12
    )


def test_geometry_weights_select_components():
    scores = [
        row.geometry_score for row in compute_weights(LONG_TAIL, GEOMETRY, weights=(0, 1, 0)).table.rows
    ]
    assert scores == [1, 0.5, 0]  # Car, Person, Bus


def test_exposure_counts_every_instance_of_a_repeated_frame():
    # Bus is in a quarter of the frames, so at t = 1 its frame has weight 2, and the others 1.
    table = compute_weights(
        [["Bus", "Car", "Car"], ["Car"], ["Car"], ["Car"]], method="rfs", threshold=1
    ).table
    assert [(row.name, row.instances, row.frames, row.repeat_factor) for row in table.rows] == [
        ("Car", 5, 4, 1),
        ("Bus", 1, 1, 2),
    ]
    assert [row.exposure for row in table.rows] == pytest.approx([4 * (7 / 5) / 5, 4 * (2 / 5)])
    assert table.effective_frames == pytest.approx(25 / 7)


def test_flattening_note_requires_co_occurring_classes():
    (note,) = compute_weights([["Car"] * 30 + ["Bus"]] * 20, method="e-irfs").table.notes
    assert "flattened" in note
    assert "exposure only 1.00 times" in note
    assert compute_weights(LONG_TAIL, method="e-irfs").table.notes == []
    assert "this is uniform sampling" in compute_weights(LONG_TAIL, method="rfs").table.notes[0]


@pytest.mark.filterwarnings("error")
def test_overflowing_factors_give_finite_probabilities():
    result = compute_weights(LONG_TAIL, method="e-irfs", alpha=1000, threshold=1)
    assert result.probabilities[95:97].tolist() == [0.5, 0.5]
    assert result.table.rows[-1].repeat_factor == math.inf
    assert "Most draws fall on about 2 of the 100 frames" in result.table.notes[0]


@pytest.mark.parametrize(
    ("entropy", "scaled"),
    [
        ([2.0], [0]),
        ([2, 2 + 1e-14, 2], [0, 0, 0]),
        ([math.nan, math.nan], [0, 0]),
        ([math.nan, 3], [0, 0]),
        ([1, math.nan, 3, 3, 3], [0, 0.75, 1, 1, 1]),
    ],
)
def test_geometry_scaling_handles_equal_and_missing_values(entropy, scaled):
    constant = np.full(len(entropy), 7.0)
    components = compute_geometry_components(ClassGeometry(constant, constant, np.array(entropy)))
    assert components.tolist() == [[0] * len(constant), scaled, [0] * len(constant)]


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "eirfs"}, {"alpha": math.nan}, {"alpha": -1}, {"beta": math.inf}, {"threshold": 1.5},
        {"weights": (0.5, 0.5)}, {"weights": (0.5, 0.3, 0.3)}, {"weights": (1.5, -0.5, 0)},
        {"weights": (1, 0, math.nan)},
    ],
)  # fmt: skip
def test_invalid_sampling_settings_are_rejected(settings):
    with pytest.raises(InputError, match=r"Give|Did you mean"):
        Sampling(**settings)
