import numpy as np
import pytest

from engine.stages.frames import crop, pick, thin
from engine.structures.frames import Frames
from guards.errors import InputError
from tests.engine.alignment.sites import run_stages
from tests.support import toy


def test_pick_samples_evenly_and_loads_only_selected_frames(track):
    loaded = []
    pool = Frames.from_loaders([lambda n=n: loaded.append(n) or toy.make_cloud(n) for n in range(101)])
    assert len(list(pick(pool, track))) == 3
    assert loaded == [0, 50, 100]
    with pytest.raises(InputError, match="2 frames to pick 3"):
        pick(pool.select_frames([0, 1]), track)


def test_crop_bounds_are_inclusive(track):
    points = np.array([[40, -40, 5], [40.01, 0, 0], [0, 0, -5.01]], np.float32)
    assert next(iter(crop(Frames.from_clouds([points]), track))).tolist() == [[40, -40, 5]]


def test_thin_crops_first_and_keeps_unbiased_subset_in_order(track):
    large, small = toy.make_cloud(0, 258_000, spread=(25, 25, 1)), toy.make_cloud(1, spread=(50, 50, 1))
    large = large[np.argsort(large[:, 0])]
    subsampled, unchanged = thin(Frames.from_clouds([large, small]), track)
    assert subsampled.nbytes == 1_500_000
    assert (np.abs(subsampled) <= (40, 40, 5)).all()
    assert (np.diff(subsampled[:, 0]) >= 0).all()
    assert set(map(bytes, subsampled)) <= set(map(bytes, large))
    assert subsampled[:, 0].mean() == pytest.approx(
        large[(np.abs(large) <= (40, 40, 5)).all(axis=1), 0].mean(), abs=0.2
    )
    assert np.array_equal(unchanged, small)
    assert np.array_equal(subsampled, next(iter(thin(Frames.from_clouds([large]), track))))


@pytest.mark.parametrize("alpha", [0, 0.9, 1])
def test_affine_interpolates_pooled_moments(alpha):
    synthetic, real = toy.make_synthetic_frames(), [toy.make_cloud(1, 500) + 3, toy.make_cloud(2, 900)]
    aligned = np.concatenate(run_stages(synthetic, real, ("affine", {"alpha": alpha})))
    for moment in (np.mean, np.std):
        synthetic_moment, real_moment = (
            moment(np.concatenate(side).astype(float), axis=0) for side in (synthetic, real)
        )
        assert moment(aligned.astype(float), axis=0) == pytest.approx(
            synthetic_moment + alpha * (real_moment - synthetic_moment), abs=1e-6
        )


def test_affine_rejects_zero_variance_frames():
    with pytest.raises(InputError, match="no spread along z"):
        run_stages([toy.make_cloud(0, spread=(10, 10, 0))], [toy.make_cloud(1)], "affine")
