import json

import numpy as np
import pytest

from engine.metrics import realism
from engine.metrics.realism import compute_realism_distances
from guards.errors import InputError
from tests.engine.metrics.clouds import sample_pair, sample_uniform_points
from tests.oracles import realism as oracle

RANGE = (-40, -40, -5, 40, 40, 5)
SMALL_SAMPLE = 1200


def align_moments(synthetic, real, alpha):
    source, target = (np.concatenate(side, dtype=np.float64) for side in (synthetic, real))
    scale = 1 + alpha * (target.std(axis=0) / source.std(axis=0) - 1)
    mean, shift = source.mean(axis=0), alpha * (target.mean(axis=0) - source.mean(axis=0))
    return [((frame - mean) * scale + mean + shift).astype(np.float32) for frame in synthetic]


def with_nulls(frames, percent):
    return [np.where((np.arange(len(frame)) % 100 < percent)[:, None], 0, frame) for frame in frames]


CASES = {
    "as_given": lambda synthetic, real: (synthetic, real),
    "affine_0.9": lambda synthetic, real: (align_moments(synthetic, real, 0.9), real),
    "few_points": lambda synthetic, real: ([frame[:100] for frame in synthetic], real),
    "null_returns": lambda synthetic, real: (with_nulls(synthetic, 25), with_nulls(real, 31)),
}


@pytest.fixture
def small_sample(monkeypatch):
    monkeypatch.setattr(realism, "SAMPLE_SIZE", SMALL_SAMPLE)


def split_into_frames(points):
    return np.array_split(points.astype(np.float32), 3)


@pytest.mark.parametrize("case", CASES)
def test_distances_match_server(reference_data, case):
    sides = [sorted((reference_data / "data/lumpi" / side).glob("*.bin")) for side in ("synthetic", "real")]
    synthetic, real = ([np.fromfile(path, "<f4").reshape(-1, 3) for path in paths] for paths in sides)
    expected = json.loads((reference_data / "expected/realism/values.json").read_text())[case]
    del expected["score_realism"]
    assert compute_realism_distances(*CASES[case](synthetic, real), RANGE) == pytest.approx(
        expected, abs=1e-8
    )


@pytest.mark.parametrize(
    ("shape", "point_count", "seed"),
    [
        ("uniform", 5000, 1234),
        ("uniform", SMALL_SAMPLE, 1),
        ("uniform", 300, 2),
        ("nulls on both sides", 5000, 3),
        ("shifted", 5000, 4),
        ("far apart", 5000, 5),
        ("dense core", 5000, 6),
    ],
)
def test_distances_match_dense_oracle(small_sample, shape, point_count, seed):
    synthetic, real = map(split_into_frames, sample_pair(shape, point_count))
    expected = oracle.compute_realism_distances(synthetic, real, RANGE, seed, SMALL_SAMPLE)
    assert compute_realism_distances(synthetic, real, RANGE, seed) == pytest.approx(expected, abs=2e-7)


def test_extra_columns_and_out_of_range_points_are_ignored(small_sample):
    synthetic, real = map(split_into_frames, sample_pair("uniform", 2000))
    outliers = np.float32([[40.01, 0, 0], [0, 0, -5.01], [np.nan, 0, 0], [0, np.inf, 0]])
    padded = (
        np.pad(np.vstack([outliers, frame]), [(0, 0), (0, 2)], constant_values=99) for frame in synthetic
    )
    result = compute_realism_distances(padded, iter([outliers[:0], *real]), RANGE)
    assert result == compute_realism_distances(synthetic, real, RANGE)
    assert all(type(value) is float for value in result.values())


def test_single_points_at_range_bounds_match_closed_form():
    result = compute_realism_distances([np.float32([[40, 40, 5]])], [np.float32([[37, 36, 5]])], RANGE)
    expected = {"CD": 50, "MMD": 2 - 2 * np.exp(-0.5), "EMD": 5**0.5, "FPD": 25, "MMD_gamma": 1 / 50}
    assert result == pytest.approx(expected, abs=1e-9)


def test_distances_are_zero_for_only_null_returns():
    nulls = [np.zeros((20_000, 3), np.float32)]
    expected = {"CD": 0, "MMD": 0, "EMD": 0, "FPD": 0, "MMD_gamma": 0.5}
    assert compute_realism_distances(nulls, nulls, RANGE) == pytest.approx(expected, abs=1e-12)


def test_fpd_of_collinear_clouds_is_the_one_dimensional_formula(small_sample):
    # Multiples of 1/16 keep the points exactly collinear and the float32 sums exact.
    offsets = np.round(np.random.default_rng(3).uniform(-4, 4, SMALL_SAMPLE) * 16) / 16
    line = offsets[:, None] * [2, 2, 1]
    expected = (3 * offsets.mean() / 2) ** 2 + (3 * offsets.std(ddof=1) / 2) ** 2
    result = compute_realism_distances(split_into_frames(line), split_into_frames(line / 2), RANGE)
    assert result["FPD"] == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("side", ["synthetic", "real"])
@pytest.mark.parametrize(
    ("frames", "message"),
    [([], "no {} frames"), ([np.full((9, 3), 50, np.float32)], "No {} point lies in .* metres")],
)
def test_frames_with_no_point_in_range_are_rejected(side, frames, message):
    valid_frames = split_into_frames(sample_uniform_points(np.random.default_rng(0), 30))
    with pytest.raises(InputError, match=message.format(side)):
        compute_realism_distances(
            **{"synthetic": valid_frames, "real": valid_frames, side: frames}, point_range=RANGE
        )
