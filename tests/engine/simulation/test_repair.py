import numpy as np
import pytest

from engine import api
from engine.datasets.dataset import open_dataset
from engine.datasets.label_text import format_labels
from engine.structures.labels import Labels
from tests.engine.simulation.rigs import GROUND_Z, TWO_SENSOR_RIG, make_ground_box, write_rig_file
from tests.oracles import rays as oracle

TWIN_SCALE = 0.78
ACTORS = {
    "car": make_ground_box(0, 8, 4.5 * TWIN_SCALE, 1.97 * TWIN_SCALE, 1.62 * TWIN_SCALE, 0.5),
    "Bike": make_ground_box(1, -1, 1.8 * TWIN_SCALE, 0.3, 1.1 * TWIN_SCALE, 2.0),
    "Motorcycle": make_ground_box(-4, -4, 2.1 * TWIN_SCALE, 0.6, 1.7, 1.0),  # includes a rider
    "Truck": make_ground_box(150, 0, 6, 2, 2.5),  # outside every sensor's range
    "Van": make_ground_box(16, 14, 4, 1.6, 1.8),  # inside the shed
}
SHED = make_ground_box(16, 14, 6, 4, 3)


@pytest.fixture
def ws(tmp_path, workspace_fixture):
    config = workspace_fixture.directory / "kit" / "config.json"
    config.write_text(config.read_text().replace('"Unknown"', '"Bicycle", "Motorcycle", "Truck"'))
    return api.init(tmp_path / "wide", workspace_fixture.directory / "kit", "Team")


def import_twin(ws, boxes, names, scenery=(SHED,), solid=None, shift=0, scale=1):
    directory = ws.root.parent / "raw"
    for subdirectory in ("pcd", "lbl"):
        (directory / subdirectory).mkdir(parents=True)
    points, _ = oracle.simulate_reference_frame(
        TWO_SENSOR_RIG, [*(boxes if solid is None else solid), *scenery]
    )
    points = (points * scale + shift).astype(np.float32)
    np.save(directory / "pcd" / "000000.npy", points)
    (directory / "lbl" / "000000.txt").write_text(
        format_labels(Labels.from_arrays(boxes, names, range(len(names))), actors=True)
    )
    api.import_synthetic(ws, directory, "raw")
    return points


def run_repair(ws, name="fixed", source="raw", **options):
    result = api.repair_twin(ws, source, name, rig=write_rig_file(ws.root), **options)
    with open_dataset(ws, name, "inspection") as dataset:
        return result, dataset.load_cloud("000000"), dataset.load_labels("000000")


def test_actors_and_points_are_scaled_about_bottom_centre(ws):
    before = import_twin(ws, list(ACTORS.values()), list(ACTORS))
    _, after, labels = run_repair(ws, riders=False)
    car = ACTORS["car"]
    assert labels.box[0] == pytest.approx(make_ground_box(0, 8, 4.5, 1.97, 1.62, 0.5), abs=1e-4)
    in_car = oracle.is_inside_box(before, car, 0.01) & (before[:, 2] > GROUND_Z + 0.05)
    bottom_centre = np.array([0, 8, GROUND_Z])
    assert in_car.sum() > 200
    assert after[in_car] == pytest.approx(
        bottom_centre + (before[in_car] - bottom_centre) / TWIN_SCALE, abs=1e-4
    )
    is_actor = np.any([oracle.is_inside_box(before, box, 0.01) for box in ACTORS.values()], axis=0)
    assert after[~is_actor].tobytes() == before[~is_actor].tobytes()


def test_names_are_mapped_and_empty_labels_dropped(ws):
    import_twin(ws, list(ACTORS.values()), list(ACTORS))
    result, _, labels = run_repair(ws)
    assert list(zip(labels.name, labels.actor, strict=True)) == [
        ("Car", 0),
        ("Bicycle", 1),
        ("Motorcycle", 2),
    ]
    assert result.counts == {
        "labels_kept": 3,
        "labels_without_points": 2,
        "riders_seated": 1,
        "actors_short_of_room": 0,
    }


def test_rider_is_added_and_repair_is_idempotent(ws):
    import_twin(ws, list(ACTORS.values()), list(ACTORS))
    _, points, labels = run_repair(ws)
    bike = labels.box[1]
    assert bike[2] - bike[5] / 2 == pytest.approx(GROUND_Z)
    assert bike[3] == pytest.approx(1.8, abs=1e-4)
    assert 1.55 < bike[5] < 2
    assert (points[oracle.is_inside_box(points, bike), 2] > GROUND_Z + 1.3).sum() > 10
    result, second_points, second_labels = run_repair(ws, "twice", "fixed")
    assert result.counts["riders_seated"] == 0
    assert second_labels.box == pytest.approx(labels.box, abs=1e-4)
    assert second_points == pytest.approx(points, abs=1e-4)


def test_scaling_is_limited_to_avoid_overlap(ws):
    adjacent_cars = [make_ground_box(x, 0, 3.5, 1.5, 1.3) for x in (-2, 2)]
    post = make_ground_box(0, 9.9, 0.1, 0.1, 1.0)
    import_twin(ws, [*adjacent_cars, make_ground_box(0, 9, 3.5, 1.5, 1.3)], ["Car"] * 3, [post])
    result, points, labels = run_repair(ws, scale=1.3)
    assert not oracle.has_overlap(labels.box)
    assert result.counts["actors_short_of_room"] == 2
    assert (labels.box[:2, 3] > 3.85).all()
    assert labels.box[2, 3] == pytest.approx(4.55)
    assert not (oracle.is_inside_box(points, post, 0.01) & (points[:, 2] > GROUND_Z + 0.06)).any()


def test_user_scale_overrides_site_scale(ws):
    import_twin(ws, list(ACTORS.values()), list(ACTORS))
    site = ws.root / "site.toml"
    site.write_text("[[classes.Car.sizes]]\nsize_m = [4.0, 2.0, 1.5]\nspread_m = [0.2, 0.1, 0.1]\n")
    _, _, labels = run_repair(ws, site=site, scale={"motorcycle": 1.1}, riders=False)
    assert labels.box[0, 3:6] == pytest.approx([4.0, 2.0, 1.5], abs=1e-4)
    assert labels.box[2, 3:6] == pytest.approx(ACTORS["Motorcycle"][3:6] * 1.1)
    _, _, labels = run_repair(ws, "other", scale={"*": 1.2, "Bicycle": 1}, riders=False)
    assert labels.box[:, 3] == pytest.approx(
        [ACTORS[name][3] * factor for name, factor in zip(ACTORS, (1.2, 1, 1.2), strict=False)]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "no class for Tram.*--rename"),
        ({"drop": ["Tram"]}, "no car, van, bus, person to estimate its scale from. Give --scale"),
        ({"drop": ["Tram"], "scale": 78}, "--scale cannot be 78"),
        ({"drop": ["Tram"], "scale": float("nan")}, "--scale cannot be nan"),
        ({"drop": ["Tram"], "scale": {"Truk": 1.2}}, "Did you mean 'Truck'"),
    ],
)
def test_unknown_class_or_invalid_scale_rejected(ws, options, message):
    import_twin(ws, [ACTORS["car"], ACTORS["Bike"]], ["Tram", "Truck"])
    with pytest.raises(api.InputError, match=message):
        run_repair(ws, **options)


@pytest.mark.parametrize(("solid_height", "x", "expected_riders"), [(1.0, 1, 1), (1.0, 30, 0), (1.75, 1, 0)])
def test_rider_added_to_tall_box_only_when_confirmed_empty(ws, solid_height, x, expected_riders):
    import_twin(
        ws,
        [make_ground_box(x, -1, 1.8, 0.7, 1.75, 1.0)],
        ["Bicycle"],
        solid=[make_ground_box(x, -1, 1.7, 0.4, solid_height, 1.0)],
    )
    assert run_repair(ws, scale=1)[0].counts["riders_seated"] == expected_riders


def test_actors_are_repaired_without_observed_ground(ws):
    shift = np.array([500, 0, -7, 0, 0, 0, 0])
    import_twin(ws, [ACTORS["car"] + shift], ["Car"], solid=[ACTORS["car"]], shift=shift[:3])
    assert run_repair(ws)[2].box[0] == pytest.approx(
        make_ground_box(0, 8, 4.5, 1.97, 1.62, 0.5) + shift, abs=1e-4
    )


@pytest.mark.parametrize("scale", [1, 0])  # a displaced cloud, and a cloud of null returns
def test_repair_rejected_when_no_label_contains_points(ws, scale):
    import_twin(ws, [ACTORS["Bike"] + (0, 0, 20, 0, 0, 0, 0)], ["Bicycle"], solid=[], scale=scale)
    with pytest.raises(
        api.InputError, match="No label of 'raw' contains a point" if scale else "only null returns"
    ):
        run_repair(ws, scale=1, riders=scale == 0)


def test_no_rider_added_to_sparse_two_wheeler_in_undersized_twin(ws):
    label = make_ground_box(30, -1, 1.4, 0.55, 1.39, 1.0)
    import_twin(ws, [label], ["Bicycle"], solid=[make_ground_box(30, -1, 1.3, 0.4, 0.9, 1.0)])
    assert run_repair(ws, scale=1.28)[0].counts["riders_seated"] == 0
