from collections import Counter

import numpy as np
import pytest

from engine.simulation.junction.layout import JunctionLayout
from engine.simulation.raycasting.scene_layout import RecordingConditions
from engine.simulation.scenes import SceneGenerator
from engine.simulation.site.class_priors import resolve_priors
from engine.simulation.site.model import ClassPrior, Site, SizeMode
from engine.structures.rig import load_rig_presets
from guards.track import load_preset_tracks
from tests.engine.simulation.rigs import LUMPI, TRACK, TWO_SENSOR_RIG
from tests.oracles import rays as oracle


def make_generator(rig=LUMPI, track=TRACK, site=None, **options) -> SceneGenerator:
    priors = resolve_priors(track.classes, site or Site())
    return SceneGenerator(rig, priors, track.classes, track.point_range, **{"seed": 0, **options})


@pytest.fixture(scope="module")
def frames():
    generator = make_generator(points=50_000)
    return [generator.generate_frame(index) for index in range(40)]


def test_frames_are_cropped_and_subsampled_like_test_frames(frames):
    assert {(frame.points.shape, str(frame.points.dtype)) for frame in frames} == {((50_000, 3), "float32")}
    assert (np.abs(np.concatenate([frame.points for frame in frames])) <= (40, 40, 5)).all()
    assert (np.abs(np.concatenate([frame.labels.box[:, :2] for frame in frames])) <= 40).all()


def test_classes_are_long_tailed_and_truck_lengths_bimodal(frames):
    counts = Counter(name for frame in frames for name in frame.labels.name)
    assert set(counts) == set(TRACK.classes) - {"Unknown"}
    assert counts["Car"] > counts["Person"] > 2 * counts["Bicycle"]
    assert counts["Car"] > 15 * counts["Bus"]
    lengths = np.concatenate([frame.labels.box[frame.labels.name == "Truck", 3] for frame in frames])
    assert min((lengths < 8.2).mean(), (lengths > 9.4).mean()) > 0.2
    assert not ((lengths > 8.2) & (lengths < 9.4)).any()


def test_labelled_objects_have_points_rest_on_ground_and_do_not_overlap(frames):
    ground_gaps = []
    for points, labels, *_ in frames[:5]:
        assert not oracle.has_overlap(labels.box)
        for box in labels.box:
            assert oracle.is_inside_box(points, box, 0.12).any()
            nearby_z = points[np.hypot(*(points[:, :2] - box[:2]).T) < box[3] / 2 + 1, 2]
            ground_gaps += [box[2] - box[5] / 2 - nearby_z.min()] if len(nearby_z) > 300 else []
    assert len(ground_gaps) > 20
    assert np.abs(ground_gaps).max() < 0.25  # kerb height plus range noise
    assert np.median(np.abs(ground_gaps)) < 0.1


def test_points_are_first_hits_of_their_rays():
    generator = make_generator(
        TWO_SENSOR_RIG, conditions=RecordingConditions(noise_factor=0, dropout=0, min_reflectance=1)
    )
    points, labels, rays, distances = generator.generate_frame(3)
    origins = np.repeat(
        [sensor.origin for sensor in TWO_SENSOR_RIG.sensors],
        [len(oracle.compute_beam_directions(sensor)) for sensor in TWO_SENSOR_RIG.sensors],
        axis=0,
    )
    directions = np.concatenate([oracle.compute_beam_directions(sensor) for sensor in TWO_SENSOR_RIG.sensors])
    assert points == pytest.approx(origins[rays] + directions[rays] * distances[:, None], abs=1e-4)
    cars = labels.box[labels.name == "Car"]
    assert len(cars) > 5
    for box in cars:  # no ray passes through the opaque core of a car
        core = box * (1, 1, 1, 0.6, 0.6, 0.2, 1) - (0, 0, 0.2, 0, 0, 0, 0)
        for sensor in TWO_SENSOR_RIG.sensors:
            from_sensor = (origins[rays] == sensor.origin).all(axis=1)
            assert (
                oracle.intersect_box(core, np.array(sensor.origin), directions[rays[from_sensor]])
                > distances[from_sensor]
            ).all()


def test_frame_depends_only_on_seed_and_index(frames):
    generator = make_generator(points=50_000)
    other_location = generator.generate_frame(JunctionLayout.frames_per_location + 7)
    regenerated = generator.generate_frame(7)
    assert regenerated.points.tobytes() == frames[7].points.tobytes()
    assert regenerated.labels.box.tobytes() == frames[7].labels.box.tobytes()
    assert (
        make_generator(points=50_000, seed=1).generate_frame(7).points.tobytes()
        != regenerated.points.tobytes()
    )

    def get_wall_cells(scene):
        return set(map(tuple, scene.points[scene.points[:, 2] > 3, :2].round()))

    assert len(get_wall_cells(regenerated) & get_wall_cells(frames[8])) > 3 * len(
        get_wall_cells(regenerated) & get_wall_cells(other_location)
    )


def test_vehicle_mounted_rig_moves_along_road():
    generator = make_generator(load_rig_presets()["hdl64"])
    first, second = generator.generate_frame(0), generator.generate_frame(1)
    for points, labels, *_ in (first, second):
        elevations = np.degrees(np.arcsin(points[:, 2] / np.linalg.norm(points, axis=1)))
        assert len(np.unique(elevations.round(1))) in range(64, 80)  # rounding splits a few beams
        assert (elevations.min(), elevations.max()) == pytest.approx((-24.6, 1.9), abs=0.01)
        assert np.percentile(points[np.hypot(*points[:, :2].T) < 5, 2], 10) == pytest.approx(-1.73, abs=0.05)
        assert not oracle.has_overlap(labels.box, [np.array([0, 0, 0, 4.5, 1.9, 1, 0])])
    max_x = [np.percentile(frame.points[:, 0], 99) for frame in (first, second)]
    assert abs(max_x[0] - max_x[1]) > 0.5


def test_site_sets_counts_and_sizes_and_track_sets_names():
    site = Site(classes={"vehicle": ClassPrior(per_frame=8, sizes=(SizeMode((3.0, 1.5, 1.4), (0, 0, 0)),))})
    generator = make_generator(TWO_SENSOR_RIG, load_preset_tracks()["v2x-real"], site)
    labels = [generator.generate_frame(index).labels for index in range(10)]
    assert {name for frame in labels for name in frame.name} == {"vehicle", "pedestrian", "truck"}
    sizes = np.concatenate([frame.box[frame.name == "vehicle", 3:6] for frame in labels])
    assert 35 < len(sizes) < 110
    assert (sizes == (3.0, 1.5, 1.4)).all()


def test_lumpi_rig_reproduces_ground_rings_of_real_frame(reference_data, frames):
    real = np.fromfile(reference_data / "data/lumpi/real/0001.bin", "<f4").reshape(-1, 3)

    def compute_radii(points, sensor):
        return np.hypot(*(points[points[:, 2] < -1.9, :2] - sensor.origin[:2]).T)

    def find_innermost_ring(points, sensor):
        counts, edges = np.histogram(compute_radii(points, sensor), np.arange(0.5, 9, 0.25))
        return edges[np.argmax(counts > counts.max() / 2)]

    for sensor in LUMPI.sensors:
        assert find_innermost_ring(frames[0].points, sensor) == pytest.approx(
            find_innermost_ring(real, sensor), abs=1.01
        )
        nearby_counts = [(compute_radii(points, sensor) < 10).sum() for points in (frames[0].points, real)]
        assert 0.5 < nearby_counts[0] / nearby_counts[1] < 2


def test_merged_class_count_is_split_over_its_kinds():
    site = Site(classes={"truck": ClassPrior(per_frame=9)})
    priors = resolve_priors(load_preset_tracks()["v2x-real"].classes, site, counts={"Pedestrian": 5})
    for kinds, total in ((("person", "bicycle", "motorcycle"), 5), (("bus", "truck", "van"), 9)):
        assert sum(priors[kind].per_frame for kind in kinds) == pytest.approx(total)
