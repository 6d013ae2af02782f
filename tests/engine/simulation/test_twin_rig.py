import re

import msgspec
import numpy as np
import pytest

from engine import api
from engine.datasets.dataset import open_dataset
from engine.simulation.twin.rings import find_ring_centres
from tests.engine.simulation.rigs import (
    GROUND_Z,
    LUMPI,
    SINGLE_SENSOR_RIG,
    TRACK,
    make_sensor,
    write_rig_file,
)
from tests.oracles import rays as oracle
from tests.support import toy

# Four of LUMPI's sensors, translated, with a higher ground plane.
TRANSLATED_RIG = msgspec.structs.replace(
    LUMPI,
    ground_z=0.0,
    sensors=tuple(
        msgspec.structs.replace(sensor, origin=tuple(np.add(sensor.origin, (4, -3, 2.1)).tolist()))
        for sensor in LUMPI.sensors[:4]
    ),
)
OFFSET_RIG = msgspec.structs.replace(
    SINGLE_SENSOR_RIG, sensors=(make_sensor((3.0, -8.0, 0.3), beams=40, steps=1500),)
)


@pytest.fixture
def ws(reference_data, tmp_path):
    return api.init(tmp_path / "ws", reference_data / "data/lumpi/kit", "Team")


def import_twin(ws, points):
    api.import_synthetic(ws, toy.write_clouds(ws.root / "raw", [points] * 3), "raw", columns=3)


def write_site_file(ws, rig):
    site = ws.root / "site.toml"
    site.write_text(
        "[rig]\n" + write_rig_file(ws.root, rig).read_text().replace("[[sensors]]", "[[rig.sensors]]")
    )
    return site


def test_ring_centres_locate_sensors_in_real_frames(reference_data):
    clouds = [
        np.fromfile(path, "<f4").reshape(-1, 3)
        for path in sorted((reference_data / "data/lumpi/real").iterdir())[22:]
    ]
    centres = find_ring_centres(clouds, TRACK.point_range, 8)
    distances = np.linalg.norm(centres[:, None, :2] - [sensor.origin[:2] for sensor in LUMPI.sensors], axis=2)
    assert sorted(distances.argmin(axis=1)) == [0, 1, 2, 3, 4]
    assert distances.min(axis=1).max() < 1.3


def parse_origins(note):
    return np.array(re.findall(r"\((\S+), (\S+), (\S+?)\)", note), float)


@pytest.mark.parametrize("shift", [(4, -3, 0), (0, 0, 0)])
def test_track_rig_is_aligned_to_twin_sensors_and_ground(ws, shift):
    import_twin(
        ws, oracle.simulate_reference_frame(TRANSLATED_RIG)[0] + np.float32(shift) - np.float32((4, -3, 0))
    )
    result = api.insert_objects(ws, "raw", "busy", assume_empty=True)
    assert "show 4 of its 5 sensors" in result.notes[0]
    expected = np.add([sensor.origin for sensor in LUMPI.sensors], (*shift[:2], 2.1))
    assert parse_origins(result.notes[0]) == pytest.approx(expected, abs=0.3)


def test_rays_start_at_twin_sensor_instead_of_site_sensor(ws):
    import_twin(ws, oracle.simulate_reference_frame(OFFSET_RIG)[0])
    api.insert_objects(
        ws,
        "raw",
        "busy",
        assume_empty=True,
        counts={"Person": 0, "Van": 4},
        site=write_site_file(ws, SINGLE_SENSOR_RIG),
    )
    with open_dataset(ws, "busy", "inspection") as dataset:
        frames = [(dataset.load_cloud(frame), dataset.load_labels(frame)) for frame in dataset.frames]
    vans = [(points, box) for points, labels in frames for box in labels.box[labels.name == "Van"]]
    assert len(vans) > 5
    for points, box in vans:  # only its near side has points
        centroid = points[oracle.is_inside_box(points, box, 0.1) & (points[:, 2] > GROUND_Z + 0.1)].mean(
            axis=0
        )
        assert (centroid[:2] - box[:2]) @ ((3, -8) - box[:2]) > 0


def test_published_twin_rig_is_estimated_from_ground_rings(ws, reference_data):
    api.import_synthetic(ws, reference_data / "data/lumpi/synthetic", "twin")
    api.split_dataset(ws, "twin", "few", frames=(1, 8))
    note = api.insert_objects(ws, "few", "busy", assume_empty=True).notes[0]
    actual = np.array(sorted(parse_origins(note)[:, :2].tolist()))
    manual_estimates = [(-22.5, 3.5), (-16.5, -17.5), (-11.5, 23.5), (5.5, -9.5), (17.5, 21)]
    assert actual == pytest.approx(np.array(manual_estimates), abs=1.2)
    api.split_dataset(ws, "twin", "one", frames=(1, 1))
    with pytest.raises(api.InputError, match=r"rings show 2 of its 5 sensors. More frames"):
        api.insert_objects(ws, "one", "sparse", assume_empty=True)


def test_estimated_rig_is_not_recorded_and_null_returns_are_ignored(ws):
    points, _ = oracle.simulate_reference_frame(OFFSET_RIG)
    import_twin(ws, np.concatenate([np.zeros_like(points), points]))
    api.insert_objects(ws, "raw", "guessed", assume_empty=True, site=write_site_file(ws, SINGLE_SENSOR_RIG))
    site = write_site_file(ws, OFFSET_RIG)
    assert (
        "lie on the beams of the site's rig, so"
        in api.insert_objects(ws, "guessed", "more", site=site).notes[0]
    )


def test_twin_without_ground_rings_rejected(ws):
    rng = np.random.default_rng(0)
    import_twin(
        ws,
        np.column_stack([rng.uniform(-40, 40, (50_000, 2)), rng.normal(GROUND_Z, 0.01, 50_000)]).astype(
            "<f4"
        ),
    )
    with pytest.raises(api.InputError, match=r"show 0 of its 5 sensors.*Give --rig"):
        api.insert_objects(ws, "raw", "busy", assume_empty=True)
