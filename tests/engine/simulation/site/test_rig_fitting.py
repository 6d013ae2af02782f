import numpy as np
import pytest

from engine.io.lumpi_ply import decode_lumpi_ply, encode_lumpi_ply
from engine.simulation.site.ranged_sample import sample_returns
from engine.simulation.site.rig_fitting import fit_rig
from engine.simulation.site.trilateration import RigFitError
from guards.errors import InputError
from tests.engine.simulation.site import analytic_lidar
from tests.engine.simulation.site.analytic_lidar import Lidar
from tests.support import toy


def fit_frames(frames):
    clouds, notes = [decode_lumpi_ply(analytic_lidar.encode_ply(frame), "frame.ply") for frame in frames], []
    return *fit_rig(sample_returns(clouds, len(clouds)), toy.POINT_RANGE, notes), notes


def compute_origin_error_m(sensor, lidar):
    return np.linalg.norm(np.subtract(sensor.origin, lidar.origin))


def test_encoder_matches_lumpi_format_and_decoder_inverts_it():
    [vertices] = analytic_lidar.scan_frames([Lidar(id=9)], 1)
    vertices["time"] = 1234
    xyz = np.column_stack([vertices[axis] for axis in "xyz"])
    columns = [vertices["id"], vertices["ray"], vertices["azimuth"] / 100, vertices["distance"] / 200]
    assert encode_lumpi_ply(xyz, *columns, time_us=1234) == analytic_lidar.encode_ply(vertices)
    decoded = decode_lumpi_ply(analytic_lidar.encode_ply(vertices), "frame.PLY")
    assert decoded.dtype == np.float32
    assert np.array_equal(decoded[:, :3], xyz)
    np.testing.assert_allclose(decoded[:, 3:], np.column_stack(columns), atol=1e-4)


def test_encoder_wraps_azimuth_saturates_distance_and_rejects_large_beam_index():
    data = encode_lumpi_ply(np.ones((2, 3)), [0, 0], [0, 1], [-10, 360], [1, 400])
    assert np.frombuffer(data[-46:], analytic_lidar.VERTEX)[["azimuth", "distance"]].tolist() == [
        (35000, 200),
        (0, 65535),
    ]
    with pytest.raises(InputError, match="0 to 255"):
        encode_lumpi_ply(np.ones((1, 3)), [0], [256], [0], [1])


@pytest.mark.parametrize("kept_fraction", [1.0, 0.2])
def test_five_faulty_sensors_are_located_within_two_centimetres(kept_fraction):
    lidars, rng = (
        analytic_lidar.make_five_sensors(offsets=0.03, axial_offsets=0.02, jitter_deg=0.02),
        np.random.default_rng(0),
    )
    [frame] = analytic_lidar.scan_frames(lidars, 1)
    rig, fits, _ = fit_frames([analytic_lidar.add_faults(frame[rng.random(len(frame)) < kept_fraction], rng)])
    assert [sensor.name for sensor in rig.sensors] == [f"sensor {lidar.id}" for lidar in lidars]
    assert rig.ground_z == pytest.approx(analytic_lidar.GROUND_Z, abs=0.02)
    for sensor, fit, lidar in zip(rig.sensors, fits, lidars, strict=True):
        assert compute_origin_error_m(sensor, lidar) < 0.02
        assert np.degrees(np.linalg.norm(sensor.up - lidar.rotation.apply((0, 0, 1)))) < 0.05
        assert np.abs(np.subtract.outer(sensor.elevations_deg, lidar.elevations)).min(axis=1).max() < 0.4
        assert sensor.azimuth_steps == pytest.approx(lidar.steps, rel=0.002)
        # beam jitter adds apparent ground roughness
        assert 0.8 * lidar.noise < sensor.noise_m < 3 * lidar.noise
        assert 0.7 < fit.inlier_share < 0.95
        assert fit.range_residual_m == pytest.approx(0.005 / np.sqrt(12), rel=0.3)  # quantisation error


def test_fault_free_sensor_parameters_are_recovered():
    lidar = Lidar(
        elevations=(-20, -1, -9.5, 4, -3.3), tilt_deg=(0, 25, 0), noise=0.04, max_range_m=58, steps=1000
    )
    rig, _, notes = fit_frames(analytic_lidar.scan_frames([lidar]))
    [sensor] = rig.sensors
    assert compute_origin_error_m(sensor, lidar) < 0.002
    assert sensor.elevations_deg == pytest.approx(sorted(lidar.elevations), abs=0.01)
    assert (sensor.azimuth_steps, sensor.max_range_m, notes) == (1000, 60, [])
    assert sensor.noise_m == pytest.approx(0.04, rel=0.15)


@pytest.mark.parametrize("blocks", [[], analytic_lidar.BLOCKS[4:]], ids=["flat", "mostly flat"])
@pytest.mark.parametrize("height", [0.8, 2.3, 7.0])
def test_flat_ground_does_not_yield_mirrored_origin(blocks, height):
    lidar = Lidar(
        origin=(5, -6, analytic_lidar.GROUND_Z + height), elevations=tuple(range(-30, 2)), offsets=0.01
    )
    rig, _, _ = fit_frames(analytic_lidar.scan_frames([lidar], 1, blocks))
    assert compute_origin_error_m(rig.sensors[0], lidar) < 0.02


def test_beam_jitter_over_flat_ground_rejected():
    lidar = Lidar(elevations=tuple(range(-45, 0)), steps=400, tilt_deg=(1, -0.5, 0), jitter_deg=0.02)
    with pytest.raises(RigFitError, match="only flat ground"):
        fit_frames(analytic_lidar.scan_frames([lidar], 1, blocks=[]))


def test_unestimated_parameters_are_reported_in_notes():
    [frame] = analytic_lidar.scan_frames([Lidar(elevations=tuple(range(-30, -6)), steps=3000)], 1)
    sparse_returns = frame[:30].copy()
    sparse_returns["id"] = 5
    rig, _, notes = fit_frames(
        [np.concatenate([frame[np.random.default_rng(0).random(len(frame)) < 0.006], sparse_returns])]
    )
    [sensor] = rig.sensors
    assert (sensor.azimuth_steps, sensor.max_range_m) == (1800, 120)
    for expected in ("`max_range_m` keeps its default", "`azimuth_steps` or `noise_m`", "Left out sensor 5"):
        assert expected in " ".join(notes)


def test_moving_sensor_rejected():
    frames = [analytic_lidar.scan_frames([Lidar(origin=(x, -14, 0))], 1)[0] for x in (0, 3, 6, 9)]
    with pytest.raises(RigFitError, match="sensor 0 has no fixed origin"):
        fit_frames(frames)


@pytest.mark.parametrize(
    ("field", "change", "cause"),
    [
        ("distance", lambda old, rng: old * 2, "no fixed origin"),
        ("distance", lambda old, rng: old + rng.integers(-30, 30, len(old)), "fits poorly"),
        ("ray", lambda old, rng: rng.permutation(old), "off their beams' cones"),
    ],
)
def test_inconsistent_distance_or_ray_field_rejected(field, change, cause):
    [frame] = analytic_lidar.scan_frames([Lidar()], 1)
    frame[field] = change(frame[field], np.random.default_rng(0))
    with pytest.raises(RigFitError, match=cause):
        fit_frames([frame])


def test_underconstrained_height_rejected():
    with pytest.raises(RigFitError, match="standard error"):
        fit_frames(analytic_lidar.scan_frames([Lidar(noise=0.002, offsets=0.03)], 1, blocks=[]))


def test_sensor_observing_single_wall_rejected():
    [frame] = analytic_lidar.scan_frames([Lidar(noise=0.005)], 2, np.array([[(15, -60, -3), (16, 60, 30)]]))[
        :1
    ]
    with pytest.raises(RigFitError, match="either side"):
        fit_frames([frame[frame["x"] > 14.98]])
