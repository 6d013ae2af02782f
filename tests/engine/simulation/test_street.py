from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from engine import api
from engine.simulation.meshes.primitives import build_cuboid
from engine.simulation.raycasting.bodies import Body
from engine.simulation.raycasting.scanner import Scanner, generate_all_rays
from engine.simulation.raycasting.scene_layout import RecordingConditions
from engine.simulation.scenes import SceneGenerator
from engine.simulation.site.class_priors import resolve_priors
from engine.simulation.site.model import ClassPrior, Site, SizeMode
from engine.simulation.street.car_meshes import sample_glazed_body
from engine.simulation.street.priors import STREET_PRIORS
from engine.simulation.street.returns import cast_road_users
from engine.simulation.street.sensor_variation import mask_rays_in_range
from engine.structures.rig import load_rig_presets
from tests.engine.simulation.rigs import SINGLE_SENSOR_RIG, TRACK, make_ground_box, write_rig_file
from tests.oracles import rays as oracle

FORWARD_RANGE = (0, -40, -3, 70.4, 40, 2)
HDL64, SMALL_VEHICLE_RIG = load_rig_presets()["hdl64"], replace(SINGLE_SENSOR_RIG, on_vehicle=True)


def make_generator(rig=HDL64, point_range=FORWARD_RANGE, site=None, counts=None, **options) -> SceneGenerator:
    priors = resolve_priors(TRACK.classes, site or Site(), counts=counts, defaults=STREET_PRIORS)
    options = {"seed": 0, "points": 200_000, **options}
    return SceneGenerator(rig, priors, TRACK.classes, point_range, layout="street", **options)


def get_car_boxes(frame):
    return frame.labels.box[frame.labels.name == "Car"]


@pytest.fixture(scope="module")
def frames():
    generator = make_generator(conditions=RecordingConditions(noise_factor=0))
    return [generator.generate_frame(4 * index) for index in range(12)]


def test_cars_have_european_sizes_cover_range_and_do_not_overlap(frames):
    boxes = np.concatenate([get_car_boxes(frame) for frame in frames])
    assert 12 < len(boxes) / len(frames) < 25
    assert boxes[:, 3:6].mean(axis=0) == pytest.approx((4.0, 1.68, 1.52), rel=0.03)
    assert np.histogram(boxes[:, 0], range(0, 71, 10))[0].min() > 5
    assert np.ptp(boxes[boxes[:, 0] > 45, 2]) > 1  # the road is not flat
    for points, labels, *_ in frames:
        assert ((points >= FORWARD_RANGE[:3]) & (points <= FORWARD_RANGE[3:])).all()
        assert not oracle.has_overlap(labels.box)
        assert not oracle.has_overlap(labels.box, [np.array([0, 0, 0, 4.5, 1.9, 1, 0])])


def test_labels_fit_points_tightly_and_rest_on_ground(frames):
    margins, ground_gaps = [], []
    for frame in frames:
        for box in get_car_boxes(frame):
            nearby_points = frame.points[np.abs(frame.points[:, 0] - box[0]) < 4]
            local = (
                nearby_points[oracle.is_inside_box(nearby_points, box, 0.15)] - box[:3]
            ) @ oracle.make_rotation_matrix(box[6])
            assert len(local)
            heights = local[:, 2] + box[5] / 2
            if (heights > 0.3).sum() > 400 and box[0] > 4:
                margins.append(box[3:6] / 2 - np.abs(local[heights > 0.3]).max(axis=0))
                ground_gaps += [np.median(heights[heights < 0.12])] if (heights < 0.12).sum() > 30 else []
    assert min(len(margins), len(ground_gaps)) > 10
    assert np.abs(np.median(margins, axis=0)).max() < 0.05
    assert np.median(np.abs(ground_gaps)) < 0.05


def test_windows_transmit_or_absorb_rays_and_doors_are_opaque():
    scanner, box = Scanner.from_rig(HDL64), make_ground_box(8, 0, 4.0, 1.7, 1.5, np.pi / 2)
    rays, rng = generate_all_rays(scanner), np.random.default_rng(0)
    _, y, z = (rays.directions * (7.25 / np.maximum(rays.directions[:, :1], 1e-6))).T  # on its near side
    window, door = ((np.abs(y) < 0.5) & (np.abs(z + 2 - height) < 0.08) for height in (1.2, 0.6))
    fractions = []
    for _ in range(12):
        depth = np.full(len(y), 30, np.float32)
        _, is_dropped = cast_road_users(scanner, rays, [sample_glazed_body("car", box, rng)], depth, rng)
        assert depth[door].max() < 7.5
        outcomes = (~is_dropped & (depth < 7.55), ~is_dropped & (depth > 7.55), is_dropped)
        fractions.append([*(mask[window].mean() for mask in outcomes), is_dropped[door].mean()])
    returned, transmitted, absorbed, door_dropout = np.mean(fractions, axis=0)
    assert returned < 0.35
    assert min(transmitted, absorbed) > 0.25
    assert 0 < door_dropout < 0.25


def test_intersection_reports_incidence_cosine_for_scaled_body():
    ramp = Body.from_triangles(np.array([[(4, -9, -1), (4, 9, -1), (10, 0, 2)]], float))  # slope 1/2
    slab = Body(
        Body.from_triangles(build_cuboid((0, 0, 0), (1, 1, 1))).shape,
        np.array([9, 0, 0, 1, 20, 3, np.pi / 3]),
    )
    origin, direction = np.zeros((1, 3), np.float32), np.array([[1, 0, 0]], np.float32)
    intersections = ramp.compute_intersections(origin, direction)
    assert (*intersections.distances, *intersections.cosines) == pytest.approx((6, 1 / np.sqrt(5)), abs=1e-4)
    assert slab.compute_intersections(origin, direction).cosines == pytest.approx([0.5], abs=1e-4)


def test_only_rays_that_exit_range_immediately_are_culled():
    rays = generate_all_rays(Scanner.from_rig(SINGLE_SENSOR_RIG))
    in_range = mask_rays_in_range(rays, FORWARD_RANGE)
    assert in_range[rays.directions[:, 0] >= 0].all()
    assert not in_range[rays.directions[:, 0] < -0.25].any()
    assert mask_rays_in_range(rays, TRACK.point_range).all()


def test_site_and_counts_override_defaults_on_full_azimuth_range():
    site = Site(classes={"Car": ClassPrior(sizes=(SizeMode((3.0, 1.5, 1.4), (0, 0, 0)),))})
    generator = make_generator(SMALL_VEHICLE_RIG, TRACK.point_range, site, {"Person": 0}, points=5000)
    generated = [generator.generate_frame(index) for index in range(4)]
    boxes = np.concatenate([get_car_boxes(frame) for frame in generated])
    assert (boxes[:, 3:6] == (3.0, 1.5, 1.4)).all()
    assert boxes[:, 0].min() < -15 < 15 < boxes[:, 0].max()
    assert {len(frame.points) for frame in generated} == {5000}
    assert not any("Person" in frame.labels.name for frame in generated)


def test_zero_counts_give_unlabelled_street():
    frame = make_generator(
        SMALL_VEHICLE_RIG, counts=dict.fromkeys(STREET_PRIORS, 0), points=None
    ).generate_frame(0)
    assert not len(frame.labels)
    assert frame.points[:, 0].min() < -10  # not cropped


def test_frames_are_independent_of_job_count(workspace_fixture):
    def generate_files(name, **options):
        rig = write_rig_file(workspace_fixture.directory, SMALL_VEHICLE_RIG)
        directory = Path(
            api.simulate_scenes(workspace_fixture.ws, name, 10, rig=rig, layout="street", **options).folder
        )
        return [path.read_bytes() for path in sorted(directory.glob("*/*"))]

    serial = generate_files("a", jobs=1)
    assert len(set(serial)) == 20
    assert generate_files("b", jobs=4) == serial


def test_fixed_rig_and_unknown_layout_rejected(workspace_fixture):
    with pytest.raises(api.InputError, match=r"needs a rig on a vehicle\. Give --rig hdl64"):
        api.simulate_scenes(workspace_fixture.ws, "a", 1, rig="lumpi", layout="street")
    with pytest.raises(api.InputError, match="Did you mean 'street'"):
        api.simulate_scenes(workspace_fixture.ws, "a", 1, rig="hdl64", layout="streets")
    assert not (workspace_fixture.ws.root / "datasets" / "a").exists()
