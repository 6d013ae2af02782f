import numpy as np
import pytest
from scipy.spatial import KDTree

from engine.simulation.raycasting.mesh_cache import sample_body
from engine.simulation.scenes import SceneGenerator
from engine.simulation.site.class_priors import resolve_priors
from engine.simulation.site.model import ClassPrior, Curve, Placement, Site
from engine.simulation.twin import insertion
from engine.simulation.twin.ground import GroundModel
from engine.simulation.twin.insertion import DEFAULT_INSERTED_KINDS, ObjectInserter
from engine.simulation.twin.overlay import Overlay, OverlayResult
from engine.structures.labels import Labels
from tests.engine.simulation.rigs import (
    GROUND_Z,
    LUMPI,
    SINGLE_SENSOR_RIG,
    TRACK,
    TWO_SENSOR_RIG,
    make_ground_box,
)
from tests.oracles import rays as oracle

RANGE = (-25, -25, -5, 25, 25, 5)
CAR, KIOSK = make_ground_box(0, 8, 4.5, 2, 1.6, 0.4), make_ground_box(-4, -7, 3, 3, 2.6)


def make_inserter(rig, point_range=RANGE, counts=None, **prior) -> ObjectInserter:
    site = Site(classes={name: ClassPrior(**prior) for name in ("Person", "Bicycle", "Motorcycle")})
    return ObjectInserter(
        rig, resolve_priors(TRACK.classes, site, DEFAULT_INSERTED_KINDS, counts), TRACK.classes, point_range
    )


def add_people(rig, points, boxes, curve=None, seed=0) -> OverlayResult:
    rng = np.random.default_rng(seed)
    bodies = [sample_body("person", box, rng) for box in boxes]
    return Overlay(rig, RANGE).add_bodies(
        points, GroundModel(points, RANGE).point_heights, bodies, [curve] * len(bodies), rng
    )


@pytest.fixture(scope="module")
def twin_frames():
    vehicles = resolve_priors(TRACK.classes, Site(), ("car", "van", "truck", "bus"))
    generator = SceneGenerator(LUMPI, vehicles, TRACK.classes, TRACK.point_range, seed=5)
    return [generator.generate_frame(number) for number in range(4)]


@pytest.mark.parametrize(
    ("counts", "measured_from"),
    [
        ((300, 160, 70, 35, 20), "origin"),
        ((1500, 900, 500, 300, 200), "origin"),  # more points than the rig produces
        ((120, 50, 22, 12, 8), "nearest sensor"),
    ],
)
def test_median_point_counts_match_curve_per_range_bin(twin_frames, counts, measured_from):
    centres = np.array([5, 15, 25, 35, 45]) / (1 if measured_from == "origin" else 2)
    curve = Curve(tuple(centres), counts, measured_from)
    inserter = make_inserter(
        LUMPI, TRACK.point_range, {"Person": 45, "Bicycle": 10, "Motorcycle": 5}, curve=curve
    )
    origins = [(0, 0)] if measured_from == "origin" else [sensor.origin[:2] for sensor in LUMPI.sensors]
    ranges, point_counts = [], []
    for seed in range(12):
        points, labels = inserter.insert_objects(*twin_frames[seed % 4][:2], np.random.default_rng(seed))
        nearby = KDTree(points[:, :2], balanced_tree=False).query_ball_point(labels.box[:, :2], 2)
        point_counts += [
            oracle.is_inside_box(points[rows], box).sum()
            for rows, box in zip(nearby, labels.box, strict=True)
        ]
        ranges += KDTree(origins).query(labels.box[:, :2])[0].tolist()
    for centre, expected in zip(centres, counts, strict=True):
        in_bin = np.array(point_counts)[np.abs(np.array(ranges) - centre) < centres[0]]
        assert len(in_bin) >= 15
        assert np.median(in_bin) == pytest.approx(expected, rel=0.2)


@pytest.mark.parametrize("rig", [TWO_SENSOR_RIG, LUMPI])
def test_points_occluded_by_inserted_objects_are_removed(rig, monkeypatch):
    bodies = []
    monkeypatch.setattr(
        insertion, "sample_body", lambda *arguments: bodies.append(sample_body(*arguments)) or bodies[-1]
    )
    before, sensors = oracle.simulate_reference_frame(rig, [CAR, KIOSK])
    tagged = np.column_stack([before, np.arange(len(before), dtype=np.float32)])
    after, labels = make_inserter(rig).insert_objects(
        tagged, Labels.from_arrays([CAR], ["Car"]), np.random.default_rng(2)
    )
    bodies = [body for body in bodies if (labels.box == body.box).all(axis=1).any()]
    is_old = (after[:, :3] == before[after[:, 3].astype(int)]).all(axis=1)
    is_retained = np.isin(np.arange(len(before)), after[is_old, 3])

    def compute_hit_fraction(sensor, points):
        origin = np.array(rig.sensors[sensor].origin)
        return np.min([oracle.intersect_body(body, origin, points - origin) for body in bodies], axis=0)

    is_occluded = np.concatenate(
        [compute_hit_fraction(index, before[sensors == index]) < 1 for index in range(len(rig.sensors))]
    )
    assert len(bodies) > 5
    assert is_occluded.sum() > 100
    assert not (is_occluded & is_retained).any()
    # Other sensors' points are retained, except for the few that lie on two sensors' beams.
    assert (~is_occluded & ~is_retained).sum() < 0.03 * is_occluded.sum()
    # Each new point is the first hit of some sensor's ray, up to range noise.
    new = after[~is_old, :3].astype(float)
    gaps = [
        np.abs(compute_hit_fraction(index, new) - 1) * np.linalg.norm(new - sensor.origin, axis=1)
        for index, sensor in enumerate(rig.sensors)
    ]
    assert (np.min(gaps, axis=0) < 0.1).mean() > 0.998  # a ray may graze an edge


def test_occlusion_applies_when_rig_beams_do_not_match_frame():
    rng = np.random.default_rng(0)
    ground = np.column_stack([rng.uniform(-20, 20, (150_000, 2)), np.full(150_000, GROUND_Z)]).astype(
        np.float32
    )
    body = sample_body("person", make_ground_box(6, 0, 0.8, 0.8, 1.8), rng)
    _, kept, _ = Overlay(SINGLE_SENSOR_RIG, RANGE).add_bodies(
        ground, np.zeros(len(ground), np.float32), [body], [None], rng
    )
    is_occluded = oracle.intersect_body(body, np.zeros(3), ground.astype(float)) < 1
    assert is_occluded.sum() > 500
    assert (kept != ~is_occluded).sum() <= 2


@pytest.mark.parametrize(("kept_fraction", "min_height_m"), [(1.0, 1.05), (0.25, 0.6)])
def test_existing_points_occlude_inserted_objects(kept_fraction, min_height_m):
    wall, low_wall = make_ground_box(8, 0, 0.3, 8, 3), make_ground_box(-9, 0, 0.3, 8, 1.2)
    points, _ = oracle.simulate_reference_frame(SINGLE_SENSOR_RIG, [wall, low_wall])
    points = points[np.random.default_rng(0).random(len(points)) < kept_fraction]
    people = [
        make_ground_box(x, y, 0.75, 0.75, 1.8, np.arctan2(y, x)) for x, y in ((11, 0), (-10, 0), (0, 10))
    ]
    results = [add_people(SINGLE_SENSOR_RIG, points, people, seed=seed) for seed in range(40)]
    occluded, partial, unoccluded = sum(result.return_counts for result in results)
    assert occluded == 0
    assert 0.15 * unoccluded < partial < 0.6 * unoccluded
    for after, kept, returns in results:
        assert (
            after[kept.sum() :][: returns[1], 2] > GROUND_Z + min_height_m
        ).all()  # a subsampled wall has an uneven top edge
        assert kept[points[:, 0] > 1].all()


def test_inserted_object_is_occluded_by_nearer_inserted_object():
    points, _ = oracle.simulate_reference_frame(SINGLE_SENSOR_RIG)
    rng = np.random.default_rng(0)
    bodies = [
        sample_body("person", make_ground_box(12, 0, 0.8, 0.8, 1.8), rng),
        sample_body("van", make_ground_box(8, 0, 5, 2, 2.4), rng),
    ]
    overlay, point_heights = Overlay(SINGLE_SENSOR_RIG, RANGE), GroundModel(points, RANGE).point_heights
    assert overlay.add_bodies(points, point_heights, bodies[:1], [None], rng).return_counts[0] > 20
    assert overlay.add_bodies(points, point_heights, bodies, [None] * 2, rng).return_counts[0] == 0


def test_point_count_scales_with_frame_density():
    points, _ = oracle.simulate_reference_frame(SINGLE_SENSOR_RIG)
    people = [make_ground_box(7 * np.cos(angle), 7 * np.sin(angle), 0.75, 0.75, 1.8) for angle in range(6)]
    full, subsampled = (
        add_people(SINGLE_SENSOR_RIG, cloud, people).return_counts.sum() for cloud in (points, points[::4])
    )
    assert subsampled / full == pytest.approx(0.25, abs=0.05)
    curve = Curve((0,), (100,), frame_points=int((np.abs(points[:, :2]) <= 25).all(axis=1).sum()))
    full, subsampled = (
        add_people(SINGLE_SENSOR_RIG, cloud, people, curve).return_counts.mean()
        for cloud in (points, points[::4])
    )
    assert (full, subsampled) == pytest.approx((100, 25), rel=0.2)


def test_range_noise_increases_as_curve_count_decreases():
    points, _ = oracle.simulate_reference_frame(SINGLE_SENSOR_RIG)
    curve = Curve((6, 18), (1600, 100))
    noise_stds = []
    for x in (6, 18):
        rng = np.random.default_rng(0)
        body = sample_body("van", make_ground_box(x, 0, 2, 2, 2), rng)
        after, kept, _ = Overlay(SINGLE_SENSOR_RIG, RANGE).add_bodies(
            points, GroundModel(points, RANGE).point_heights, [body], [curve], rng
        )
        new = after[kept.sum() :].astype(float)
        noise_stds.append(
            np.std((1 - oracle.intersect_body(body, np.zeros(3), new)) * np.linalg.norm(new, axis=1))
        )
    assert noise_stds == pytest.approx([0.015, 0.03], rel=0.2)


@pytest.mark.parametrize("slope", [(0, 0), (0.05, -0.03)])
def test_inserted_objects_rest_on_local_ground_without_overlap(slope):
    occluded_actor = make_ground_box(12, 10, 12, 3, 3, 0.2)  # labelled, but without a point
    z_axis = np.array([0, 0, 1, 0, 0, 0, 0])
    car, kiosk = (box + z_axis * (box[:2] @ slope) for box in (CAR, KIOSK))
    points, _ = oracle.simulate_reference_frame(TWO_SENSOR_RIG, [car, kiosk], slope)
    inserter, placed = make_inserter(TWO_SENSOR_RIG, counts={"Person": 80, "Bicycle": 20, "Van": 3}), []
    for seed in range(4):
        _, labels = inserter.insert_objects(
            points, Labels.from_arrays([car, occluded_actor], ["Car", "Bus"]), np.random.default_rng(seed)
        )
        assert not oracle.has_overlap(labels.box)
        assert not oracle.has_overlap(labels.box, [car, kiosk, occluded_actor])
        assert not oracle.has_overlap(
            labels.box, [make_ground_box(*sensor.origin[:2], 1, 1, 1) for sensor in TWO_SENSOR_RIG.sensors]
        )
        placed.append(labels)
    labels = Labels.concatenate_labels(placed)
    assert len(labels) > 300
    assert set(labels.name) == {"Person", "Bicycle", "Motorcycle", "Van"}
    ground_gaps = labels.box[:, 2] - labels.box[:, 5] / 2 - GROUND_Z - labels.box[:, :2] @ slope
    assert np.abs(ground_gaps).max() < 0.06
    assert np.std(labels.box[labels.name == "Person", 5]) == pytest.approx(0.1, abs=0.02)


def test_positions_follow_site_placement_density():
    points, _ = oracle.simulate_reference_frame(SINGLE_SENSOR_RIG)
    placement = Placement((4.0, -10.0), 5.0, ((0.0, 0.0, 3.0), (1.0, 0.0, 0.0)))
    inserter = make_inserter(
        SINGLE_SENSOR_RIG, counts={"Person": 4, "Bicycle": 0, "Motorcycle": 0}, placement=placement
    )
    xy = np.concatenate(
        [
            inserter.insert_objects(points, Labels.from_arrays(), np.random.default_rng(seed))[1].box
            for seed in range(30)
        ]
    )[:, :2]
    in_dense_cell, in_sparse_cell = (
        ((xy >= corner) & (xy <= np.add(corner, 5))).all(axis=1) for corner in ((4, 0), (9, -10))
    )
    assert (in_dense_cell | in_sparse_cell).all()
    assert in_dense_cell.mean() == pytest.approx(0.75, abs=0.12)


def test_null_returns_are_preserved_and_do_not_occlude():
    points, _ = oracle.simulate_reference_frame(TWO_SENSOR_RIG)
    with_nulls = np.concatenate([np.zeros((5000, 3), np.float32), points])
    baseline, null_result = (
        make_inserter(TWO_SENSOR_RIG).insert_objects(cloud, Labels.from_arrays(), np.random.default_rng(0))[0]
        for cloud in (points, with_nulls)
    )
    assert not null_result[:5000].any()
    assert null_result[5000:].tobytes() == baseline.tobytes()
    only_nulls, labels = make_inserter(TWO_SENSOR_RIG).insert_objects(
        with_nulls[:10], Labels.from_arrays(), np.random.default_rng(0)
    )
    assert (len(only_nulls), len(labels)) == (10, 0)


@pytest.mark.parametrize("outlier_count", [1, 3000])
def test_ground_height_is_robust_to_low_outliers(outlier_count):
    points, _ = oracle.simulate_reference_frame(TWO_SENSOR_RIG, [CAR], slope=(0.05, 0))
    outliers = (
        np.random.default_rng(0)
        .uniform((3.1, 3.1, -16), (6.9, 6.9, -9), (outlier_count, 3))
        .astype(np.float32)
    )
    boxes = np.array([make_ground_box(x, y, 0.7, 0.7, 1.8) for x in (-14, -4, 14) for y in (-8, -2)])
    ground_heights = GroundModel(np.concatenate([points, outliers]), RANGE).estimate_support_heights(boxes)
    assert ground_heights == pytest.approx(GROUND_Z + 0.05 * boxes[:, 0], abs=0.03)


def test_body_gets_no_returns_in_empty_cloud():
    empty_cloud, rng = np.empty((0, 3), np.float32), np.random.default_rng(0)
    rider = sample_body("bicycle", make_ground_box(5, 0, 1.8, 0.7, 1.8), rng, rider_only=True)
    assert Overlay(SINGLE_SENSOR_RIG, RANGE).add_bodies(
        empty_cloud, GroundModel(empty_cloud, RANGE).point_heights, [rider], [None], rng
    ).return_counts.tolist() == [0]
