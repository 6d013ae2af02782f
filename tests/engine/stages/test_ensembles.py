import math

import numpy as np
import pytest

from engine import api
from engine.geometry.device import CPU
from engine.geometry.occupancy import Occupancy
from engine.geometry.views import apply_view, invert_view
from engine.stages.box_geometry import resize
from engine.stages.clouds import CloudQueries
from engine.stages.demotion import background, demote_points, demote_size
from engine.stages.fusion import blend, nms
from guards.boxes import Boxes
from tests.oracles.detection import compute_iou
from tests.oracles.stages import is_inside_box
from tests.support import toy
from tests.support.workspace import MINIMAL_RECIPE


def make_boxes(*rows):
    """Build `Boxes` from rows of seven box values followed by a score."""
    rows = np.array(rows, float).reshape(-1, 8)
    return Boxes.from_arrays(np.zeros(len(rows), np.int64), rows[:, :7], rows[:, 7])


def make_car_row(x=0.0, yaw=0.0, score=0.5, length=4.0):
    return (x, 0, -1, length, 2, 1.5, yaw, score)


@pytest.mark.parametrize("yaw", [0.0, 0.4, math.pi / 2, -3.1])
def test_blend_merges_opposite_headings_and_uses_majority_direction(yaw):
    views = [
        make_boxes(make_car_row(yaw=yaw + yaw_offset, score=score))
        for yaw_offset, score in ((0.1, 0.4), (-0.1, 0.4), (math.pi, 0.7))
    ]
    merged = blend(Boxes.from_views(views), CPU, views=("id", "fx", "fy"))
    assert (math.cos(merged.box[0, 6] - yaw), len(merged)) == (pytest.approx(1), 1)
    assert merged.score == pytest.approx([0.5])


def blend_naively(members, weights, iou_threshold):
    pool = [(entry, score * weights[i], score, i) for i, rows in enumerate(members) for *entry, score in rows]
    pool.sort(key=lambda item: -item[1])
    while pool:
        cluster = [
            item
            for item in pool
            if item is pool[0] or compute_iou(pool[0][0], item[0], "bev") > iou_threshold
        ]
        pool = [item for item in pool if not any(item is entry for entry in cluster)]
        box = np.average([item[0][:6] for item in cluster], 0, [item[1] for item in cluster])
        max_scores = [
            max((item[2] for item in cluster if item[3] == i), default=0) for i in range(len(weights))
        ]
        yield [*box, np.average(max_scores, weights=weights)]


def test_blend_weights_models_and_counts_distinct_views():
    rng = np.random.default_rng(0)
    members = [
        [
            make_car_row(rng.uniform(0, 12), rng.normal(0, 0.1), rng.random(), rng.uniform(3, 5))
            for _ in range(6)
        ]
        for _ in range(4)
    ]
    merged = blend(
        Boxes.from_views([make_boxes(*rows) for rows in members]),
        CPU,
        models=("b",),
        weights=(3, 1),
        views=("id", "fx"),
        iou=0.4,
    )
    expected = sorted(blend_naively(members, [3, 3, 1, 1], 0.4), key=lambda row: -row[6])
    np.testing.assert_allclose(np.column_stack([merged.box[:, :6], merged.score]), expected, atol=1e-6)
    assert len(blend(Boxes.create_empty(), CPU)) == 0


def test_nms_keeps_top_boxes_in_file_order_per_view():
    detections = make_boxes(
        make_car_row(1, score=0.6),
        make_car_row(9, score=0.2),
        make_car_row(0, score=0.9),
        make_car_row(9.5, score=0.2),
        make_car_row(4.5, score=0.5),
    )
    assert nms(detections, CPU, iou=0.05).box[:, 0].tolist() == [9, 0, 4.5]
    assert len(nms(Boxes.from_views([detections, detections]), CPU, iou=0.05)) == 6


def test_resize_about_bottom_preserves_bottom_face():
    taller = resize(make_boxes(make_car_row()), height=1.4, about="bottom").box[0]
    assert (taller[2] - taller[5] / 2, taller[5]) == pytest.approx((-1.75, 2.1))


def test_demotion_lowers_only_boxes_outside_limits():
    detections = make_boxes(
        make_car_row(0, length=2.9),
        make_car_row(10, score=0.6, length=3),
        make_car_row(20, score=0.7, length=6.1),
    )
    assert demote_size(detections, min_length=3, max_length=6, factor=0.5).score == pytest.approx(
        [0.25, 0.6, 0.35]
    )
    clouds = CloudQueries(lambda _: np.array([(10, 0, -1)] * 2 + [(20, 0, -1)] * 5, float))
    assert demote_points(detections, clouds, min_points=2, max_points=4).score == pytest.approx(
        [0.05, 0.6, 0.07]
    )
    demoted_scores = demote_size(detections, min_length=7, factor=0).score
    assert 0 < demoted_scores[0] < demoted_scores[1] < demoted_scores[2]
    with pytest.raises(api.InputError, match="Swap them"):
        demote_size(detections, min_width=3, max_width=1)


def test_background_demotes_by_mean_occupancy_and_ignores_ground():
    pole, pedestrian, ground = (0.2, 0.2, -0.7), (10.2, 0.2, -0.7), (10.2, 0.2, -1.7)
    frames = [np.array([pole, ground] + [pedestrian] * (index == 0), "f4") for index in range(10)]
    detections = make_boxes(
        make_car_row(0, score=0.9), make_car_row(10, score=0.5), make_car_row(20, score=0.4)
    )
    demoted = background(
        detections, CloudQueries(frames.__getitem__), frames=Occupancy.from_clouds(frames), strength=0.8
    )
    assert demoted.score == pytest.approx([0.9 * 0.2, 0.5 * (1 - 0.08), 0.4])


@pytest.mark.parametrize("view", ["yaw30", "yaw-112.5", "z0.4", "fx_yaw+20_z-0.3", "fxy_z1"])
def test_inverted_view_box_contains_same_points(view):
    points, box = toy.make_cloud(0, 5000, (3, 3, 0.6)), np.array([[1, -2, -1, 5, 2, 1, 0.5]])
    is_inside = is_inside_box(apply_view(points, view), box[0])
    assert is_inside.sum() > 5
    assert (is_inside == is_inside_box(points, invert_view(box, view)[0])).all()


def test_yaw_view_rotates_anticlockwise():
    np.testing.assert_allclose(
        apply_view(np.array([[1, 0, 0, 7]], "f4"), "yaw90_z2"), [[0, 1, 2, 7]], atol=1e-7
    )


def test_recipe_blends_models_and_views(workspace_fixture):
    def make_view_predictions(rotation, z_shift):
        cos, sin = math.cos(rotation), math.sin(rotation)
        return {
            frame: [
                {
                    "box": [x * cos - y * sin, x * sin + y * cos, z + z_shift, *size, yaw + rotation],
                    "score": 0.8,
                    "class": "Car",
                }
                for x, y, z, *size, yaw in (label["box"] for label in labels if label["class"] == "Car")
            ]
            for frame, labels in toy.make_ground_truth().items()
        }

    for name, yaw_offset in (("a", 0), ("b", math.pi)):
        files = {
            view: make_view_predictions(*view_parameters)
            for view, view_parameters in {"id": (0, 0), "yaw+90_z0.5": (math.pi / 2, 0.5)}.items()
        }
        for entry in (
            item for document in files.values() for entries in document.values() for item in entries
        ):
            entry["box"][6] += yaw_offset
        paths = {
            view: toy.write_json(workspace_fixture.make_path(".json"), document)
            for view, document in files.items()
        }
        api.import_detections(workspace_fixture.ws, paths.pop("id"), name, views=paths)
    text = MINIMAL_RECIPE.replace('source = "model"', "empty = true")
    text += '[classes.Car]\nsource = "a"\nstages = [{ op = "blend", %s }]'
    result = workspace_fixture.build_recipe(text % 'models = ["b"], views = ["id", "yaw90_z0.50"], iou = 0.9')
    assert (result.parts["Car"].size, toy.score_submission(result.zip)["mAP_3d_0.7_R40"]) == (
        16,
        pytest.approx(1 / 3, abs=1e-6),
    )
    assert toy.get_class_scores(toy.read_zip(result.zip)[0], "Car") == pytest.approx([0.8] * 16)
    (lineage,) = workspace_fixture.run_sql("SELECT inputs FROM lineage WHERE source = 'a'")
    assert [*lineage["inputs"]] == ["detections:a", "detections:b"]
    for keys, message in (
        ('views = ["yaw"]', "'yaw' is not a view"),
        ('views = ["yaw0", "id"]', "listed twice"),
        ('views = ["yaw5"]', "has no 'yaw5' view"),
        ('models = ["a"]', "blended twice"),
        ('models = ["b"], weights = [1]', "1 weights for 2 sources"),
    ):
        with pytest.raises(api.InputError, match=message):
            workspace_fixture.build_recipe(text % keys)


def test_background_rejects_too_few_frames_and_test_clouds(workspace_fixture):
    text = MINIMAL_RECIPE + '[classes.Car]\nsource = "model"\nstages = [{ op = "background", frames = "%s" }]'
    with pytest.raises(api.InputError, match="has 3 frames, too few"):
        workspace_fixture.build_recipe(text % "real")
    with pytest.raises(api.InputError, match="is not a real source"):
        workspace_fixture.build_recipe(text % "test-clouds")


def test_cached_size_sweep_matches_uncached_queries():
    rng, frames = np.random.default_rng(1), [toy.make_cloud(seed, 3000, (4, 4, 0.8)) for seed in range(3)]
    box = np.column_stack([rng.normal((1, -2, -1), (3, 3, 0.3), (30, 3)), rng.uniform(0.5, 3, (30, 4))])
    detections, occupancy = (
        Boxes.from_arrays(np.arange(30) % 2, box, np.ones(30)),
        Occupancy.from_clouds(frames),
    )
    cached_queries = CloudQueries(frames.__getitem__)
    for index in range(25):
        resized = resize(
            detections,
            **dict(zip(("length", "width", "height"), rng.uniform(0.5, 1 + index / 20, 3), strict=True)),
            dz=rng.normal(0, 0.3),
        )
        resized = resized.replace_columns(
            box=resized.box + np.eye(7)[0] * (index == 15)
        )  # shift x once, to invalidate the cache
        expected = [
            is_inside_box(frames[frame], box_row).sum()
            for frame, box_row in zip(resized.frame, resized.box, strict=True)
        ]
        assert cached_queries.count_points(resized).tolist() == expected
        assert (
            cached_queries.compute_mean_occupancy(resized, occupancy)
            == CloudQueries(frames.__getitem__).compute_mean_occupancy(resized, occupancy)
        ).all()
