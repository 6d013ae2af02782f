import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from engine.alignment.resampling import FillTransform
from guards.errors import InputError
from tests.engine.alignment.sites import (
    fit_stages,
    make_real_clouds,
    make_twin_clouds,
    pool_scored_returns,
    run_stages,
    to_point_set,
    with_nulls,
)
from tests.support import toy


@pytest.mark.parametrize(
    ("degrees", "shift"),
    [((0, 0, 0), (0, 0, 0)), ((1.5, 0, 0), (2.3, -4.1, 0.4)), ((137, 2, -1), (300, -120, 35))],
)
def test_register_inverts_known_rigid_transform(degrees, shift):
    site, held_out = make_real_clouds(8), make_real_clouds(4, 100)
    rotation = Rotation.from_euler("zyx", degrees, degrees=True).as_matrix()
    registered = run_stages(
        [(cloud @ rotation.T + shift).astype("f4") for cloud in held_out], site, "register"
    )
    errors = np.concatenate(registered) - np.concatenate(held_out)
    assert np.linalg.norm(errors, axis=1).max() < 0.25
    assert np.abs(errors[:, 2]).max() < 0.05


def test_register_keeps_yaw_of_rotationally_symmetric_frames():
    def make_rings(seed):
        rng = np.random.default_rng(seed)
        xy = rng.choice(np.arange(4, 35, 3), 20_000) * np.exp(2j * np.pi * rng.random(20_000))
        return [np.column_stack([xy.real, xy.imag, np.full(20_000, -2.1)]).astype("f4")]

    [rigid] = fit_stages(make_rings(1), make_rings(2), "register").transforms
    assert rigid.matrix[0][0] > np.cos(np.radians(5))


def test_covariance_matches_reference_moments_in_range():
    skewed = [
        (cloud @ [[1.2, 0.2, 0], [0, 0.8, 0.01], [0, 0, 0.7]] + (2, -1, 0)).astype("f4")
        for cloud in make_twin_clouds()
    ]
    synthetic, reference = (
        pool_scored_returns(run_stages(skewed, make_real_clouds(), "covariance")),
        pool_scored_returns(make_real_clouds()),
    )
    assert synthetic.mean(axis=0) == pytest.approx(reference.mean(axis=0), abs=0.03)
    assert np.cov(synthetic.T) == pytest.approx(np.cov(reference.T), rel=0.02, abs=0.4)
    assert np.abs(np.cov(pool_scored_returns(skewed).T) - np.cov(reference.T)).max() > 30


@pytest.mark.parametrize("op", ["covariance", "quantiles"])
def test_alpha_interpolates_between_identity_and_full_transform(op):
    unchanged, half, full = (
        np.concatenate(run_stages(make_twin_clouds(2), make_real_clouds(2), (op, {"alpha": alpha})))
        for alpha in (0, 0.5, 1)
    )
    assert np.array_equal(unchanged, np.concatenate(make_twin_clouds(2)))
    assert np.abs(half - (unchanged + full) / 2).max() < 0.002
    assert np.abs(full - unchanged).max() > 0.1


def test_quantiles_match_reference_cdf_and_are_monotonic():
    synthetic = [toy.make_cloud(1, 50_000, (9, 12, 0.6))]
    reference = [np.random.default_rng(2).uniform((-35, -20, -3), (20, 35, 2), (50_000, 3)).astype("f4")]
    [warped] = run_stages(synthetic, reference, "quantiles")
    for axis, boundaries in enumerate([np.arange(-30, 20, 5), np.arange(-15, 35, 5), np.arange(-2, 2, 0.5)]):
        cdfs = [(cloud[:, axis, None] < boundaries).mean(axis=0) for cloud in (warped, reference[0])]
        assert cdfs[0] == pytest.approx(cdfs[1], abs=0.004)
        assert (np.diff(warped[np.argsort(synthetic[0][:, axis]), axis]) >= 0).all()


def test_select_chooses_frames_closest_to_reference():
    pool = [
        toy.make_cloud(n, 3000) + np.float32((0, 0, 0) if n % 5 == 2 else (6, n % 3, 0)) for n in range(20)
    ]
    pool[0] = np.zeros((5, 3), "f4")
    assert fit_stages(pool, [toy.make_cloud(99, 20_000)], "select", frame_count=4).source_indices == [
        2,
        7,
        12,
        17,
    ]


def test_select_combines_frames_with_opposite_offsets():
    pool = [toy.make_cloud(n, 3000) + np.float32((x, 0, 0)) for n, x in enumerate((3, 3, 3, -4, -4))]
    chosen = fit_stages(pool, [toy.make_cloud(99, 20_000)], "select", frame_count=2).source_indices
    assert chosen[0] < 3 <= chosen[1]


def make_ground(seed, point_count, left_fraction):
    """Return a flat ground with `left_fraction` of its points at x < 0."""
    rng = np.random.default_rng(seed)
    x = np.where(rng.random(point_count) < left_fraction, -1, 1) * rng.uniform(0, 20, point_count)
    return np.column_stack([x, rng.uniform(-20, 20, point_count), np.full(point_count, -2.2)]).astype("f4")


def test_density_only_removes_points_and_matches_reference_distribution():
    synthetic = [make_ground(n, 40_000, 0.5) for n in range(3)]
    subsampled = run_stages(synthetic, [make_ground(9, 200_000, 0.8)], "density")
    assert all(
        to_point_set(after) <= to_point_set(before)
        for after, before in zip(subsampled, synthetic, strict=True)
    )
    assert (pool_scored_returns(subsampled)[:, 0] < 0).mean() == pytest.approx(0.8, abs=0.01)
    assert len(pool_scored_returns(subsampled)) == pytest.approx(0.4 * 120_000, rel=0.02)


def test_fill_only_adds_points_in_sparse_regions():
    synthetic = [make_ground(n, 30_000, 1.0) for n in range(3)]
    filled = run_stages(synthetic, [make_ground(9, 200_000, 0.75)], "fill")
    assert all(
        np.array_equal(after[:30_000], before) for after, before in zip(filled, synthetic, strict=True)
    )
    assert (pool_scored_returns(filled)[:, 0] < 0).mean() == pytest.approx(0.75, abs=0.02)
    assert pool_scored_returns(filled)[:, 2] == pytest.approx(-2.2, abs=0.05)


@pytest.mark.parametrize("stage", ["fill", ("fill", {"points": 10**6}), "match"])
def test_fill_is_limited_to_half_of_frame(stage):
    synthetic = [make_ground(1, 5000, 1.0) * np.float32((0.1, 0.1, 1))]
    frames = fit_stages(synthetic, [make_ground(9, 50_000, 0.0)], stage)
    [fill] = [transform for transform in frames.transforms if isinstance(transform, FillTransform)]
    assert fill.fill_ratio == 1
    assert len(next(iter(frames))) <= 10_000


@pytest.mark.parametrize(
    "stages", [["nulls"], ["nulls", "density", "fill", ("cap", {"max_points": 9000})], ["match"]]
)
@pytest.mark.parametrize(("synthetic_percent", "reference_percent"), [(0, 31), (50, 31), (25, 0)])
def test_null_fraction_matches_reference(stages, synthetic_percent, reference_percent):
    for frame in run_stages(
        with_nulls(make_twin_clouds(2), synthetic_percent),
        with_nulls(make_real_clouds(2), reference_percent),
        *stages,
    ):
        assert 100 * (~frame.any(axis=1)).mean() == pytest.approx(reference_percent, abs=0.3)


def test_cap_returns_unbiased_sample_of_distinct_points_in_range():
    large = toy.make_cloud(0, 258_000, spread=(25, 25, 1))
    [capped] = run_stages([np.concatenate([large, large[:9000]])], make_real_clouds(1), "cap")
    assert capped.nbytes == 1_500_000
    assert len(to_point_set(capped)) == len(capped)
    assert to_point_set(capped) <= to_point_set(pool_scored_returns([large]).astype("f4"))
    assert capped.mean(axis=0, dtype=float) == pytest.approx(
        pool_scored_returns([large]).mean(axis=0), abs=0.15
    )


OUT_OF_RANGE_CLOUDS, NULL_CLOUDS = [toy.make_cloud(0) + np.float32(500)], [np.zeros((50, 3), "f4")]


@pytest.mark.parametrize(
    ("synthetic", "reference", "op", "message"),
    [
        (OUT_OF_RANGE_CLOUDS, None, "density", 'put { op = "register" } first'),
        (NULL_CLOUDS, None, "match", "only null returns"),
        (None, OUT_OF_RANGE_CLOUDS, "match", "the reference has no point in the track's range"),
        (None, NULL_CLOUDS, "fill", "the reference has no point in the track's range"),
        (
            None,
            [np.concatenate([*NULL_CLOUDS, toy.make_cloud(0, 2)])],
            "match",
            "96% of the reference's points are null",
        ),
        ([toy.make_cloud(0, spread=(9, 9, 0))], None, "covariance", "the frames lie in one plane"),
        ([toy.make_cloud(0) * np.float32(1000)], None, "match", "Give them in metres"),
    ],
)
def test_degenerate_frames_are_rejected(synthetic, reference, op, message):
    with pytest.raises(InputError, match=message.replace("{", r"\{")):
        run_stages(synthetic or [toy.make_cloud(1)], reference or [toy.make_cloud(2)], op)


@pytest.mark.parametrize(
    "op", ["select", "register", "quantiles", "density", "fill", "nulls", "cap", "match"]
)
def test_empty_and_single_point_frames_give_finite_output(op):
    synthetic = [np.empty((0, 3), "f4"), toy.make_cloud(1, 1), toy.make_cloud(2, 40)]
    empty, *others = run_stages(synthetic, [np.empty((0, 3), "f4"), np.float32([[3, 4, -2]])], op)
    assert not len(empty)
    assert np.isfinite(np.concatenate(others)).all()
