import json

import numpy as np
import pytest
import torch
import yaml

from engine.detector.checkpoint import load_weights
from engine.detector.config import convert_settings, load_config, read_settings
from engine.detector.network import PointPillars
from engine.detector.pillars import make_pillars, prepare_points
from engine.training.losses import LOSS_NAMES, DetectionLoss, TrainingSample
from engine.training.schema import OptimisationConfig, TrainingHeadConfig
from engine.training.targets import TargetAssigner
from engine.training.trainer import compute_one_cycle_schedule
from tests.engine.detector.tiny import make_random_cloud, write_detector
from tests.engine.detector.variants import ANCHORS, HEAD, VARIANTS, VOXELS, make_edited_settings
from tests.oracles.training import ReferenceTrainer

WEIGHTS = {"cls_weight": 1.5, "loc_weight": 2.0, "dir_weight": 0.3, "code_weights": [1, 1, 2, 1, 0.5, 1, 3]}
TRAINING_EDITS = {
    f"{HEAD}.LOSS_CONFIG": {"LOSS_WEIGHTS": WEIGHTS},
    **{f"{ANCHORS}.{index}.matched_threshold": 0.3 + 0.1 * index for index in range(3)},
    **{f"{ANCHORS}.{index}.unmatched_threshold": 0.02 + 0.05 * index for index in range(3)},
}
LOSS_VARIANTS = [name for name in VARIANTS if "suppression" not in name and "caps" not in name]


def load_training_modules(config_path, checkpoint):
    config = load_config(config_path)
    head = convert_settings(
        read_settings(config_path)["MODEL"]["DENSE_HEAD"], TrainingHeadConfig, config_path
    )
    network = PointPillars(config)
    load_weights(network, checkpoint, len(config.class_names))
    loss_module = DetectionLoss(network, config, head.loss_config.loss_weights)
    return config, loss_module, TargetAssigner(config, head.thresholds)


def make_random_boxes(count, seed, max_offset=42):
    rng = np.random.default_rng(seed)
    low, high = [-max_offset, -max_offset, -2, 0.5, 0.5, 1, -7], [max_offset, max_offset, 0, 12, 4, 3, 7]
    return rng.uniform(low, high, (count, 7)), rng.integers(3, size=count)


@pytest.mark.parametrize("head", ["single", "multi"])
def test_losses_and_anchor_counts_match_openpcdet(reference_data, head):
    stem = reference_data / f"expected/pointpillars/{head}-head"
    expected = json.loads(stem.with_suffix(".loss.json").read_text())
    config, loss_module, assign_targets = load_training_modules(
        stem.with_suffix(".yaml"), stem.with_suffix(".pth")
    )
    cloud = np.fromfile(reference_data / f"data/lumpi/real/{expected['frame']}.bin", "<f4").reshape(-1, 3)
    pillars = make_pillars(cloud, config.data_config, config.data_config.voxels.max_number_of_voxels.train)
    labels = np.array([config.class_names.index(entry["class"]) for entry in expected["boxes"]])
    targets = assign_targets(np.array([entry["box"] for entry in expected["boxes"]]), labels)

    counts = [len(pillars.point_counts), len(targets.positive), len(targets.ignored)]
    assert counts == [expected[key] for key in ("pillars", "positive_anchors", "ignored_anchors")]
    losses = loss_module([TrainingSample(pillars, targets)]).tolist()
    actual = {"total": sum(losses), **dict(zip(LOSS_NAMES, losses, strict=True))}
    assert actual == pytest.approx(expected["loss"], rel=1e-4)


@pytest.mark.parametrize("variant", LOSS_VARIANTS)
def test_batch_losses_gradients_and_norm_statistics_match_dense_reference(tmp_path, variant):
    settings = make_edited_settings(VARIANTS[variant] | TRAINING_EDITS)
    column_count = len(settings["DATA_CONFIG"]["POINT_FEATURE_ENCODING"]["src_feature_list"])
    frames = [
        (make_random_cloud(900, column_count, seed), *make_random_boxes(count, seed))
        for seed, count in enumerate((30, 0, 9))
    ]
    config, loss_module, assign_targets = load_training_modules(
        *write_detector(tmp_path, settings, frames[0][0])
    )
    reference = ReferenceTrainer(settings, loss_module.network.state_dict())
    data = config.data_config

    batch = [
        TrainingSample(make_pillars(prepare_points(cloud, data), data, 9999), assign_targets(*ground_truth))
        for cloud, *ground_truth in frames
    ]
    losses, expected = loss_module(batch), reference.compute_losses(frames)
    torch.testing.assert_close(losses, expected, rtol=2e-4, atol=0)
    assert sum(len(sample.targets.ignored) for sample in batch) > 0

    (losses.sum() + expected.sum()).backward()
    for key, weight in loss_module.network.named_parameters():
        if (expected_gradient := reference.weights[key].grad) is None:
            assert not weight.requires_grad  # DDP would otherwise wait for its gradient
        else:
            assert (weight.grad - expected_gradient).norm() <= 0.02 * expected_gradient.norm() + 1e-5, key
    for key, value in loss_module.network.state_dict().items():
        if "running" in key:
            torch.testing.assert_close(value, reference.state[key], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_sparse_assignment_matches_dense_reference_including_ties(tmp_path, seed):
    centred = {f"{ANCHORS}.{index}.align_center": True for index in range(3)}  # avoids rounding differences
    fine_grid = {f"{VOXELS}.VOXEL_SIZE": [0.3125, 0.3125, 10], f"{ANCHORS}.0.unmatched_threshold": 0.25}
    settings = make_edited_settings(VARIANTS["single head"] | TRAINING_EDITS | centred | fine_grid)
    (path := tmp_path / "config.yaml").write_text(yaml.safe_dump(settings))
    thresholds = convert_settings(settings["MODEL"]["DENSE_HEAD"], TrainingHeadConfig, path).thresholds
    boxes, labels = make_random_boxes(60, seed, max_offset=44 if seed % 2 else 8)

    targets = TargetAssigner(load_config(path), thresholds)(boxes, labels)
    state, matched_boxes = ReferenceTrainer(settings, {}).assign_targets(
        torch.tensor(boxes).float(), torch.tensor(labels)
    )
    assert targets.positive.tolist() == np.flatnonzero(state == 1).tolist()
    assert targets.ignored.tolist() == np.flatnonzero(state == -1).tolist()
    yaw = matched_boxes[targets.positive, 6].numpy()
    assert (targets.directions == (np.sin(yaw - 0.78539) < 0)).all()


def test_empty_batch_gives_finite_loss_and_gradients(tmp_path):
    config, loss_module, assign_targets = load_training_modules(
        *write_detector(tmp_path, make_edited_settings(TRAINING_EDITS), make_random_cloud())
    )
    empty_sample = TrainingSample(
        make_pillars(make_random_cloud(0), config.data_config, 9), assign_targets(*make_random_boxes(0, 0))
    )
    losses = loss_module([empty_sample])
    losses.sum().backward()
    assert losses[0] > 0
    assert losses[1:].tolist() == [0, 0]
    assert all(parameter.grad.isfinite().all() for parameter in loss_module.parameters())


def test_one_cycle_schedule_follows_half_cosines():
    settings = OptimisationConfig("adam_onecycle", 1, 1, 0.003, 0.01, (0.95, 0.85), 0.4, 10, 10)
    expected = {
        0: (0.0003, 0.95),
        20: (0.00165, 0.9),
        40: (0.003, 0.85),
        70: (0.001500015, 0.9),
        100: (3e-8, 0.95),
    }
    for step, pair in expected.items():
        assert compute_one_cycle_schedule(step, 100, settings) == pytest.approx(pair)
    assert compute_one_cycle_schedule(0, 1, settings) == pytest.approx((0.003, 0.85))
