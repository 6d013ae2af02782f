import numpy as np
import pytest

from engine.datasets.classes import ROAD_USER_KINDS
from engine.simulation.raycasting.mesh_cache import sample_body
from engine.simulation.raycasting.scanner import Scanner, generate_all_rays, scan_body
from engine.simulation.site.class_priors import DEFAULT_PRIORS
from engine.simulation.twin.occlusion import _to_cylindrical
from engine.structures.rig import Rig
from tests.engine.simulation.rigs import GROUND_Z, TWO_SENSOR_RIG, make_ground_box, make_sensor
from tests.oracles import rays as oracle

OVERHEAD_RIG = Rig(
    sensors=(*TWO_SENSOR_RIG.sensors, make_sensor((0.0, 0.0, 3.0), -85, 10, 20, 200, max_range_m=9)),
    ground_z=GROUND_Z,
)


def test_generated_rays_match_rig_beams():
    expected = np.concatenate([oracle.compute_beam_directions(sensor) for sensor in TWO_SENSOR_RIG.sensors])
    rays = generate_all_rays(Scanner.from_rig(TWO_SENSOR_RIG))
    assert rays.ray_index.tolist() == list(range(len(expected)))
    assert rays.directions == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("kind", "box"),
    [
        ("person", make_ground_box(-5, 4.05, 0.7, 0.7, 1.8, 1.0)),  # crosses the first sensor's azimuth 0
        ("person", make_ground_box(-13, 4, 0.7, 0.7, 1.8)),  # crosses its azimuth 180 degrees
        ("car", make_ground_box(0.3, 0.2, 4.5, 2, 1.6, 0.6)),  # under the third sensor
        (
            "bus",
            make_ground_box(9, -2.5, 12, 2.7, 3.2, 0.1),
        ),  # beside the second sensor, partly outside the third's range
        ("bicycle", make_ground_box(3, -9, 1.8, 0.7, 1.8, -2.0)),
    ],
)
def test_scan_matches_brute_force_ray_triangle_intersection(kind, box):
    body = sample_body(kind, box, np.random.default_rng(0))
    sensor_hits = [
        (oracle.intersect_body(body, np.array(sensor.origin), oracle.compute_beam_directions(sensor)), sensor)
        for sensor in OVERHEAD_RIG.sensors
    ]
    expected = np.concatenate(
        [np.where(hit <= sensor.max_range_m, hit, np.inf) for hit, sensor in sensor_hits]
    )
    rays, distances = scan_body(Scanner.from_rig(OVERHEAD_RIG), body)
    actual = np.full(len(expected), np.inf)
    actual[rays.ray_index] = distances
    assert len(distances) > 50
    assert (~np.isclose(actual, expected, atol=1e-3)).sum() <= 1  # a ray may graze an edge


def test_oversampling_adds_rays_on_the_same_beams():
    body, scanner = (
        sample_body("car", make_ground_box(0, 0, 4.5, 2, 1.6), np.random.default_rng(0)),
        Scanner.from_rig(TWO_SENSOR_RIG),
    )
    (base_rays, _), (oversampled_rays, _) = scan_body(scanner, body), scan_body(scanner, body, 3)
    assert len(oversampled_rays.ray_index) == pytest.approx(3 * len(base_rays.ray_index), rel=0.03)
    assert set(base_rays.ray_index) <= set(oversampled_rays.ray_index)


@pytest.mark.parametrize("kind", ROAD_USER_KINDS)
def test_meshes_vary_and_fit_inside_their_boxes(kind):
    rng, box = np.random.default_rng(1), make_ground_box(3, 4, *DEFAULT_PRIORS[kind].sizes[0].size_m, 0.7)
    poses = {body.shape: body for body in (sample_body(kind, box, rng) for _ in range(12))}
    assert len({shape.triangles.tobytes() for shape in poses}) >= 3
    for body in poses.values():
        vertices = oracle.get_world_triangles(body).reshape(-1, 3)
        assert oracle.is_inside_box(vertices, box, 1e-5).all()
        assert (vertices[:, 2].min(), vertices[:, 2].max()) == pytest.approx(
            (GROUND_Z, GROUND_Z + box[5]), abs=1e-5
        )


def test_approximate_azimuth_is_within_documented_error():
    azimuths = np.linspace(-0.4999, 0.4999, 20_001)
    x, y = (
        np.float32(7) * function(2 * np.pi * azimuths).astype(np.float32) for function in (np.cos, np.sin)
    )
    axes = tuple(np.eye(3, dtype=np.float32).ravel())
    actual, radii, _ = _to_cylindrical(tuple(np.zeros(3, np.float32)), axes, x, y, x)
    assert actual - 1 == pytest.approx(azimuths, abs=0.005 / 360)
    assert radii == pytest.approx(7, abs=1e-5)
