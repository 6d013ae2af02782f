import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.geometry import grid
from engine.geometry.device import choose_device, is_cuda_available
from engine.geometry.iou import find_overlaps
from engine.geometry.suppression import apply_nms, find_cluster_leaders
from guards.errors import InputError
from tests.oracles.detection import compute_iou


def make_random_boxes(seed, box_count, spread=3):
    rng = np.random.default_rng(seed)
    boxes = np.column_stack(
        [
            rng.normal(0, spread, (box_count, 3)),
            rng.uniform(0.5, 6, (box_count, 3)),
            rng.uniform(-7, 7, box_count),
        ]
    )
    return boxes, rng.integers(0, 2, box_count)


def compute_pair_iou(a, b):
    pairs = find_overlaps(np.array([a], float), np.array([b], float), np.zeros(1, int), np.zeros(1, int))
    return pairs.bev.sum(), pairs.volume.sum()


def test_overlaps_within_group_match_shapely(device):
    (a, group_a), (b, group_b) = make_random_boxes(0, 60), make_random_boxes(1, 50)
    pairs = find_overlaps(a, b, group_a, group_b, device=device)
    for kind, values in (("bev", pairs.bev), ("3d", pairs.volume)):
        actual = np.zeros((len(a), len(b)))
        actual[pairs.first, pairs.second] = values
        expected = np.array([[compute_iou(x, y, kind) for y in b] for x in a]) * (group_a[:, None] == group_b)
        assert expected.max() > 0.2
        np.testing.assert_allclose(actual, expected, atol=1e-12)


coordinates = st.integers(-4, 4).map(lambda n: n / 2)
sides = st.integers(1, 8).map(lambda n: n / 2)
yaws = st.sampled_from([0, 1e-9, 0.3, math.pi / 4, math.pi / 2, math.pi, -math.pi / 2])


@given(
    st.tuples(coordinates, coordinates, coordinates, sides, sides, sides, yaws),
    st.tuples(coordinates, coordinates, coordinates, sides, sides, sides, yaws),
)
def test_iou_matches_shapely_with_shared_edges_and_corners(a, b):
    assert compute_pair_iou(a, b) == pytest.approx(
        (compute_iou(a, b, "bev"), compute_iou(a, b, "3d")), abs=1e-8
    )


def test_iou_of_square_rotated_45_degrees_matches_octagon_area():
    assert compute_pair_iou([0, 0, 0, 1, 1, 1, 0], [0, 0, 0, 1, 1, 1, math.pi / 4])[0] == pytest.approx(
        1 / math.sqrt(2)
    )


@pytest.mark.parametrize("size", [(0, 2, 2), (4, 0, 2), (-4, -2, 2)])
def test_degenerate_footprint_has_zero_iou(size):
    assert compute_pair_iou([0, 0, 0, *size, 0], [0, 0, 0, 4, 2, 2, 0]) == (0, 0)


def test_boxes_outside_grid_are_paired():
    assert compute_pair_iou([9e5, -7e5, 0, 4, 2, 2, 0], [9e5 + 2, -7e5, 0, 4, 2, 2, 0])[0] == pytest.approx(
        1 / 3
    )


def test_overlaps_are_bit_identical_across_devices_and_batch_sizes(device, monkeypatch):
    boxes, group = make_random_boxes(2, 300)
    expected = find_overlaps(boxes, boxes, group, group)
    monkeypatch.setattr(grid, "_PAIRS_PER_BATCH", {"cpu": 5000, "cuda": 5000})
    for actual, expected_column in zip(
        find_overlaps(boxes, boxes, group, group, device=device), expected, strict=True
    ):
        assert actual.tobytes() == expected_column.tobytes()


def test_clusters_match_naive_greedy_loop(device):
    boxes, group = make_random_boxes(3, 400, spread=4)
    scores = np.random.default_rng(0).integers(0, 20, len(boxes)) / 20
    expected, leaders = np.arange(len(boxes)), []
    for i in sorted(range(len(boxes)), key=lambda i: -scores[i]):
        overlapping = (
            j for j in leaders if group[i] == group[j] and compute_iou(boxes[j], boxes[i], "bev") > 0.2
        )
        if (leader := next(overlapping, None)) is None:
            leaders.append(i)
        else:
            expected[i] = leader
    assert find_cluster_leaders(boxes, scores, group, 0.2, device).tolist() == expected.tolist()
    assert apply_nms(boxes, scores, group, 0.2, device).tolist() == sorted(leaders, key=lambda i: group[i])


def test_nms_threshold_is_exclusive(device):
    boxes = np.array([[0, 0, 0, 4, 2, 2, 0], [0, 0, 0, 2, 2, 2, 0]], float)
    arguments = boxes, np.ones(2), np.zeros(2, int)
    assert apply_nms(*arguments, 0.5, device).tolist() == [0, 1]
    assert apply_nms(*arguments, 0.49, device).tolist() == [0]


def test_choose_device_raises_when_cuda_is_unavailable(monkeypatch):
    assert choose_device("auto").name == ("cuda" if is_cuda_available() else "cpu")
    monkeypatch.setattr("engine.geometry.device.is_cuda_available", lambda: False)
    with pytest.raises(InputError, match="No CUDA device"):
        choose_device("cuda")
