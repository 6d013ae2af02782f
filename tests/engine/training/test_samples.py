import numpy as np
import pytest

from engine import api
from engine.geometry.device import CPU
from engine.geometry.iou import find_overlaps
from engine.structures.labels import Labels
from engine.training.anchor_fitting import find_size_modes, fit_anchors
from engine.training.augmentation import apply_global_augmentation
from engine.training.config import ConfigOverrides, ConfigTemplate
from engine.training.data import DataOptions, open_run_data
from engine.training.distributed import join_process_group
from engine.training.samples import SampleBuilder
from engine.training.schema import FlipStep, RotationStep, ScalingStep, TranslationStep
from tests.engine.training import toys


def to_box_frame(cloud, box):
    """Return each point in the box's coordinate frame, normalised by the box's size."""
    xy = (cloud[:, 0] - box[0] + 1j * (cloud[:, 1] - box[1])) * np.exp(-1j * box[6])
    return np.column_stack([xy.real, xy.imag, cloud[:, 2] - box[2]]) / box[3:6]


def count_points_in_boxes(cloud, boxes):
    return [int((np.abs(to_box_frame(cloud, box)) <= 0.5).all(axis=1).sum()) for box in boxes]


@pytest.fixture
def sample_builder_factory(workspace_fixture):
    def make_sample_builder(steps=slice(None), points=50_000, dataset="town"):
        settings = toys.make_small_settings()
        augmentor = settings["DATA_CONFIG"]["DATA_AUGMENTOR"]
        augmentor["AUG_CONFIG_LIST"] = augmentor["AUG_CONFIG_LIST"][steps]
        template = ConfigTemplate(
            toys.write_config(workspace_fixture.make_path(".yaml"), settings), workspace_fixture.ws.track
        )
        options = DataOptions([dataset], max_points=points)
        with (
            join_process_group(CPU) as context,
            open_run_data(workspace_fixture.ws, options, template, context) as data,
        ):
            config = template.complete_config(
                Labels.concatenate_labels(data.examples.labels), ConfigOverrides()
            )
            return SampleBuilder(data.examples, config, 0)

    return make_sample_builder


@pytest.mark.parametrize(
    "step", [FlipStep(("x", "y")), RotationStep((-3, 3)), ScalingStep((0.5, 2)), TranslationStep((3, 3, 1))]
)
def test_global_augmentation_preserves_box_relative_points_and_heading(step):
    cloud, labels = toys.make_frame(0)
    results = [
        apply_global_augmentation(cloud, labels.box, step, np.random.default_rng(seed)) for seed in range(12)
    ]
    for points, boxes in results:
        before, after = to_box_frame(cloud, labels.box[0]), to_box_frame(points, boxes[0])
        np.testing.assert_allclose(after[:, [0, 2]], before[:, [0, 2]], atol=1e-4)
        np.testing.assert_allclose(np.abs(after[:, 1]), np.abs(before[:, 1]), atol=1e-4)
    assert len({points.tobytes() for points, _ in results}) >= 4
    assert (cloud == toys.make_frame(0)[0]).all()


def test_flip_along_x_negates_y():
    cloud, labels = toys.make_frame(0)
    results = [
        apply_global_augmentation(cloud, labels.box, FlipStep(("x",)), np.random.default_rng(seed))[0]
        for seed in range(9)
    ]
    assert {tuple(points[0] / cloud[0]) for points in results} == {(1, 1, 1), (1, -1, 1)}


def test_pasted_objects_keep_their_points_and_do_not_overlap(sample_builder_factory):
    builder, pasted_count = sample_builder_factory(slice(1)), 0
    for frame_index in range(12):
        cloud, labels = builder.load_augmented_frame(frame_index, (1, frame_index))
        pasted_count += len(labels) - len(toys.make_frame(frame_index)[1])
        assert count_points_in_boxes(cloud, labels.box) == [120] * len(labels)
        assert max(np.unique(labels.name, return_counts=True)[1]) <= 5
        frames = np.zeros(len(labels), np.int64)
        pairs = find_overlaps(labels.box, labels.box, frames, frames)
        assert (pairs.first == pairs.second).all()
    assert pasted_count > 24


def test_objects_are_not_pasted_into_obstacles(workspace_fixture, sample_builder_factory):
    x, y = np.meshgrid(np.arange(-16, 0, 0.1), np.arange(-16, 16, 0.1))
    wall = np.column_stack([x.ravel(), y.ravel(), np.full(x.size, -1)]).astype(np.float32)
    frames = [(wall, Labels.from_arrays()), *map(toys.make_frame, range(8))]
    api.import_synthetic(
        workspace_fixture.ws, toys.write_dataset(workspace_fixture.directory / "walled", frames), "walled"
    )
    _, labels = sample_builder_factory(slice(1), dataset="walled").load_augmented_frame(0, (1, 0))
    assert len(labels) > 0
    assert (labels.box[:, 0] > 0).all()


def test_subsampling_varies_by_epoch_and_drops_empty_labels(sample_builder_factory):
    builder = sample_builder_factory(slice(0), points=12)
    draws = [builder.load_augmented_frame(0, (epoch, 0)) for epoch in range(6)]
    for cloud, labels in draws:
        assert len(cloud) == 12
        assert len(labels) == np.count_nonzero(count_points_in_boxes(cloud, toys.make_frame(0)[1].box))
    assert min(len(labels) for _, labels in draws) < 6
    assert len({np.sort(cloud, axis=0).tobytes() for cloud, _ in draws}) == 6
    assert (builder.load_augmented_frame(0, (0, 0))[0] == draws[0][0]).all()


def sample_sizes(rng, mean, count, spread=0.06):
    return mean * (1 + spread * (0.6 * rng.normal(size=(count, 1)) + 0.8 * rng.normal(size=(count, 3))))


@pytest.mark.parametrize(
    ("modes", "mode_counts", "spread"),
    [
        ([(4.4, 1.9, 1.6)], [3000], 0.07),
        ([(0.7, 0.7, 1.7)], [3000], 0.1),
        ([(6.8, 2.4, 3), (11.5, 2.7, 3.6)], [300, 200], 0.06),
        ([(5.5, 2.2, 2.6), (10, 2.9, 3.3), (16.5, 3.5, 4.2)], [300, 150, 50], 0.05),
        ([(4.4, 1.9, 1.6)], [1], 0),
    ],
)
def test_anchor_sizes_match_label_size_modes(modes, mode_counts, spread):
    rng = np.random.default_rng(0)
    sampled_sizes = np.concatenate(
        [
            sample_sizes(rng, np.array(mode), count, spread)
            for mode, count in zip(modes, mode_counts, strict=True)
        ]
    )
    np.testing.assert_allclose(find_size_modes(rng.permutation(sampled_sizes)), modes, rtol=0.03)


def test_anchor_fit_ignores_outliers_and_uses_ground_height():
    size = np.concatenate(
        [sample_sizes(np.random.default_rng(0), np.array([4.4, 1.9, 1.6]), 40), [[40, 9, 9]] * 2]
    )
    boxes = np.column_stack([np.zeros((42, 2)), size[:, 2] / 2 - 2.15, size, np.zeros(42)])
    anchors = fit_anchors("Car", boxes, 2)
    np.testing.assert_allclose(anchors["anchor_sizes"], [[4.4, 1.9, 1.6]], rtol=0.03)
    assert anchors["anchor_bottom_heights"] == [-2.15]
