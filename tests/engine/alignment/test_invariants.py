"""Invariants of the alignment stages: no real points are leaked, and synthetic objects are preserved."""

import numpy as np
import pytest
from scipy.spatial import KDTree

from engine.alignment.fit import AlignmentFit, load_final_clouds
from engine.alignment.labelled_transforms import transform_labelled_frame
from engine.structures.frames import Frames
from engine.structures.labels import Labels
from tests.engine.alignment.sites import (
    crop_to_box,
    fit_stages,
    make_real_clouds,
    make_twin_clouds,
    make_twin_scenes,
    run_stages,
    to_point_set,
    with_nulls,
)

ALL_STAGES = [
    "register",
    "affine",
    "covariance",
    "quantiles",
    "density",
    "fill",
    "nulls",
    "crop",
    "thin",
    "cap",
]


@pytest.fixture(scope="module")
def matched_frames():
    return fit_stages(make_twin_clouds(), make_real_clouds(), "match")


def test_match_does_not_copy_or_approximate_real_points(matched_frames):
    synthetic, reference = np.concatenate([*matched_frames]), np.concatenate(make_real_clouds())
    assert not to_point_set(synthetic) & to_point_set(reference)
    # The output is no closer to the reference frames than to held-out frames of the site.
    close_fractions = [
        (KDTree(cloud).query(synthetic[::8])[0] < 0.01).mean()
        for cloud in (reference, np.concatenate(make_real_clouds(8, 100)))
    ]
    assert close_fractions[0] < 1.1 * close_fractions[1]


def test_fit_is_invariant_to_real_point_positions_within_voxels():
    """Ground points are not jittered, because the ground plane does depend on their exact positions."""
    rng = np.random.default_rng(0)

    def perturb_within_voxels(points):
        jittered = (np.floor(points * 2) + rng.uniform(0.01, 0.99, points.shape)) / 2
        return np.where(points[:, 2:] > -1, jittered, points).astype("f4")

    def flatten_ground(points):
        return np.where(points[:, 2:] > -1.5, points, points * (1, 1, 0) + (0, 0, -2.1)).astype("f4")

    site = [*map(flatten_ground, make_real_clouds(4))]
    stages = ["select", "quantiles", "nulls", "density"]
    first, second = (
        AlignmentFit.from_frames(fit_stages(make_twin_clouds(4), clouds, *stages))
        for clouds in (site, [*map(perturb_within_voxels, site)])
    )
    assert first == second


@pytest.mark.parametrize(
    "op", ["affine", "register", "covariance", "quantiles", "density", "fill", "cap", "match"]
)
def test_stage_output_has_no_duplicates_except_null_returns(op):
    synthetic = [np.concatenate([cloud, cloud[:500]]) for cloud in with_nulls(make_twin_clouds(2), 20)]
    for frame in run_stages(synthetic, with_nulls(make_real_clouds(2), 31), op):
        returns = frame[frame.any(axis=1)]
        assert len(to_point_set(returns)) == len(returns)
        assert len(frame) - len(returns) > 0.15 * len(frame)


def test_match_preserves_source_frame_points_and_objects(matched_frames):
    registered = Frames.from_clouds(make_twin_clouds()).with_transform(matched_frames.transforms[0])
    for scene, before, after, other in zip(
        make_twin_scenes(), registered, matched_frames, [*registered][::-1], strict=True
    ):
        assert len(to_point_set(after) & to_point_set(before)) > 0.7 * len(after)
        assert len(to_point_set(after) & to_point_set(other)) < 0.01 * len(after)
        for box in transform_labelled_frame(matched_frames.transforms[:1], scene.points, scene.labels)[1].box:
            if np.abs(box[:2]).max() < 35:
                count_before, count_after = (len(crop_to_box(cloud, box, 0.05)) for cloud in (before, after))
                assert count_after >= min(count_before / 4, 25)


def test_density_keeps_object_where_reference_is_empty():
    rng = np.random.default_rng(0)
    ground = np.column_stack([rng.uniform(-39, 39, (40_000, 2)), np.full(40_000, -2.1)]).astype("f4")
    person = (rng.uniform(-0.5, 0.5, (30, 3)) * (0.6, 0.6, 1.2) + (36, 36, -1)).astype("f4")
    first, *_ = run_stages(
        [np.concatenate([ground, person]), ground, ground], [ground * np.float32((0.5, 0.5, 1))], "density"
    )
    assert len(to_point_set(first) & to_point_set(person)) >= 25


def test_fill_adds_reference_wall_but_not_parked_bus():
    rng = np.random.default_rng(0)

    def sample_cuboid(centre, size, count):
        return (rng.uniform(-0.5, 0.5, (count, 3)) * size + centre).astype("f4")

    def sample_ground():
        return sample_cuboid((0, 0, -2.1), (60, 60, 0), 20_000)

    bus, wall = ((10, 10, -0.1), (6, 2.5, 4)), ((-20, 0, 0.9), (0.4, 20, 6))
    site = [
        np.concatenate([sample_ground(), sample_cuboid(*bus, 2000), sample_cuboid(*wall, 3000)])
        for _ in range(5)
    ]
    [filled] = run_stages([sample_ground()], site, "fill")
    elevated = filled[filled[:, 2] > -2]
    assert np.abs(elevated[:, 0] + 20).max() <= 0.5
    assert len(elevated) == pytest.approx(2700, rel=0.15)
    assert (np.abs(filled[:, :2] - 10) < 4).all(axis=1).sum() > 1500


def shuffle_points(clouds, seed):
    return [np.random.default_rng(seed).permutation(cloud) for cloud in clouds]


def test_stage_output_is_independent_of_point_order():
    synthetic, reference = with_nulls(make_twin_clouds(3), 10), with_nulls(make_real_clouds(3), 31)
    for stages in (["match"], ["select", "covariance", "quantiles", "density", "fill", "cap"]):
        first = run_stages(synthetic, reference, *stages)
        second = run_stages(shuffle_points(synthetic, 1), shuffle_points(reference, 2), *stages)
        assert [cloud.tobytes() for cloud in first] == [cloud.tobytes() for cloud in second]


def test_decoded_fit_reproduces_frames():
    frames = fit_stages(
        make_twin_clouds(4), with_nulls(make_real_clouds(2), 31), "select", *ALL_STAGES, frame_count=2
    )
    replayed = AlignmentFit.decode(AlignmentFit.from_frames(frames).encode()).apply_to(
        Frames.from_clouds(make_twin_clouds(4))
    )
    assert [cloud.tobytes() for cloud in load_final_clouds(replayed)] == [
        cloud.tobytes() for cloud in load_final_clouds(frames)
    ]


@pytest.mark.parametrize("stages", [["match"], ["affine"], ALL_STAGES])
def test_labelled_transform_preserves_object_points_size_and_ground_contact(stages):
    scale = np.array([0.9, 0.95, 0.8])
    site = (
        [(cloud * scale).astype("f4") for cloud in make_real_clouds(4)]
        if stages != ["match"]
        else make_real_clouds(4)
    )
    frames = fit_stages(make_twin_clouds(4), site, *stages)
    scene, submitted = make_twin_scenes(4)[0], next(iter(frames))
    points, labels = transform_labelled_frame(
        AlignmentFit.from_frames(frames).distribution_transforms, scene.points, scene.labels
    )

    assert np.array_equal(labels.box[:, 3:6], scene.labels.box[:, 3:6])
    assert np.array_equal(labels.actor, scene.labels.actor)
    assert np.abs(labels.box - scene.labels.box)[:, :2].max() > 0.3
    ground_z = np.median(submitted[np.hypot(*(submitted[:, :2] - (7, -13)).T) < 9, 2])
    for before, after in zip(scene.labels.box, labels.box, strict=True):
        points_before, points_after = (
            crop_to_box(scene.points, before, 0.03),
            crop_to_box(points, after, 0.031),
        )
        assert KDTree(points_after).query(points_before)[0].max(initial=0) < 1e-4
        assert len(points_after) <= 1.1 * len(points_before) + 5
        assert after[2] - after[5] / 2 == pytest.approx(ground_z, abs=0.35)
    assert len(to_point_set(points)) == len(points)


def test_scaling_leaves_no_object_points_above_box():
    box = np.array([5, 5, -1.1, 4, 2, 2, 0.3])
    car = np.random.default_rng(0).uniform(-0.3, 0.3, (200, 3)) * (3, 2, 3.3) + box[:3]
    ground = np.column_stack([np.random.default_rng(1).uniform(-30, 30, (3000, 2)), np.full(3000, -2.3)])
    synthetic = np.concatenate([car, ground, np.zeros((7, 3))]).astype("f4")
    transforms = fit_stages(
        [synthetic], [synthetic * np.float32((1, 1, 2))], ("affine", {"alpha": 1})
    ).transforms
    points, labels = transform_labelled_frame(
        transforms, synthetic, Labels.from_arrays([box, [0, 0, 0, 1, 1, 1, 0]], ["Car", "Van"])
    )
    assert len(crop_to_box(points, labels.box[0])) == 200
    assert (points[:, 2] > -4.5).sum() == 207
    assert (~points.any(axis=1)).sum() == 7
