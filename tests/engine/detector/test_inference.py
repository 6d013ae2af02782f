import json

import numpy as np
import pytest
import torch

from engine.detector.checkpoint import read_checkpoint
from engine.detector.inference import Detector
from engine.geometry.device import CPU, make_torch_device
from guards.errors import InputError
from tests.engine.detector.tiny import make_random_cloud, write_detector
from tests.engine.detector.variants import (
    FULL_PILLARS,
    INTENSITY,
    SHARED_HEAD,
    STEPS,
    VARIANTS,
    make_edited_settings,
)
from tests.oracles.pointpillars import ReferencePointPillars


def assert_detections_equal(detections, expected, tolerance=1e-3):
    """Assert equal boxes in equal order, except that rounding may swap nearly equal scores."""
    actual_rows, expected_rows = np.column_stack(detections[:3]), np.column_stack(expected[:3])
    assert len(actual_rows) == len(expected_rows) > 0
    match_indices = np.abs(expected_rows[:, None] - actual_rows).max(axis=2).argmin(axis=1)
    assert len(set(match_indices)) == len(actual_rows)
    np.testing.assert_allclose(actual_rows[match_indices], expected_rows, rtol=0, atol=tolerance)
    np.testing.assert_allclose(
        detections.score[match_indices], detections.score, rtol=0, atol=tolerance / 100
    )


def replace_weights(checkpoint, values):
    state = read_checkpoint(checkpoint)[1]
    for key, value in values.items():
        state[key][:] = torch.as_tensor(value)
    torch.save({"model_state": state}, checkpoint)
    return state


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", ["single-head", "multi-head"])
def test_detections_match_openpcdet(reference_data, name, device):
    directory = reference_data / "expected/pointpillars"
    device = CPU if device == "cpu" else make_torch_device(device)
    detector = Detector(directory / f"{name}.yaml", directory / f"{name}.pth", device)
    frames = json.loads((directory / f"{name}.detections.json").read_text())
    assert len(frames) == 2
    for frame, rows in frames.items():
        detections = detector.detect(
            np.fromfile(reference_data / f"data/lumpi/real/{frame}.bin", "<f4").reshape(-1, 3)
        )
        labels = [detector.class_names.index(row["class"]) for row in rows]
        assert_detections_equal(
            detections, ([row["box"] for row in rows], [row["score"] for row in rows], labels)
        )
        assert detections.dropped_by_pillar_cap > 0


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_matches_reference_model(tmp_path, variant):
    settings = make_edited_settings(VARIANTS[variant])
    config, checkpoint = write_detector(tmp_path, settings, make_random_cloud(3000, 6))
    cloud = make_random_cloud(3000, 6, seed=1) * np.float32(1.05)  # some points out of range
    reference = ReferencePointPillars(settings, read_checkpoint(checkpoint)[1])
    detections = Detector(config, checkpoint).detect(cloud)
    assert_detections_equal(detections, reference.detect(cloud))
    assert detections[3:] == (reference.dropped_by_pillar_cap, reference.dropped_by_point_cap)


@pytest.mark.cuda
def test_cuda_detections_match_cpu(detector_paths):
    on_cuda = Detector(*detector_paths, make_torch_device("cuda")).detect(make_random_cloud())
    assert_detections_equal(on_cuda, Detector(*detector_paths).detect(make_random_cloud()))


def test_tiny_detector_finds_tens_of_boxes_per_class(detector_paths):
    detections = Detector(*detector_paths).detect(make_random_cloud(seed=5))
    assert all(20 <= count < 100 for count in np.bincount(detections.label, minlength=3))
    assert (detections.box.dtype, detections.score.dtype, detections.label.dtype) == (
        np.float64,
        np.float64,
        np.int64,
    )


def test_checkpoint_label_indices_override_config(tmp_path):
    settings = make_edited_settings(SHARED_HEAD)
    config, checkpoint = write_detector(tmp_path, settings, make_random_cloud())
    before = Detector(config, checkpoint).detect(make_random_cloud())
    key = "dense_head.rpn_heads.{}.head_label_indices"
    replace_weights(checkpoint, {key.format(0): [3, 1], key.format(1): [2]})
    after = Detector(config, checkpoint).detect(make_random_cloud())
    assert_detections_equal(after, (before.box, before.score, np.array([2, 0, 1])[before.label]), 0)


def test_inference_shuffle_is_applied_deterministically(tmp_path):
    cloud, shuffle = make_random_cloud(4000), {f"{STEPS}.1.SHUFFLE_ENABLED.test": True}
    reference = Detector(*write_detector(tmp_path / "plain", make_edited_settings(FULL_PILLARS), cloud))
    shuffling = Detector(
        *write_detector(tmp_path / "shuffling", make_edited_settings(FULL_PILLARS | shuffle), cloud)
    )
    assert_detections_equal(shuffling.detect(cloud), shuffling.detect(cloud), 0)
    assert shuffling.detect(cloud).score[0] != reference.detect(cloud).score[0]


def test_score_equal_to_threshold_is_kept_and_ties_prefer_lower_anchor_index(tmp_path):
    edits = {"MODEL.POST_PROCESSING.SCORE_THRESH": 0.5, "MODEL.POST_PROCESSING.NMS_CONFIG.NMS_PRE_MAXSIZE": 2}
    config, checkpoint = write_detector(tmp_path, make_edited_settings(edits), make_random_cloud())
    head = "dense_head.rpn_heads.0"
    replace_weights(
        checkpoint, {f"{head}.conv_{a}.{b}": 0 for a in ("cls", "box") for b in ("weight", "bias")}
    )
    detections = Detector(config, checkpoint).detect(make_random_cloud())
    anchors = [[-40, -40, -1.2, 4.4, 1.9, 1.6], [-40 + 80 / 15, -40, -1.2, 4.4, 1.9, 1.6]]
    np.testing.assert_allclose(detections.box[detections.label == 0, :6], anchors)


@pytest.mark.parametrize("cloud", [np.empty((0, 3), np.float32), np.full((5, 3), 3e38, np.float32)])
def test_no_points_in_range_give_no_boxes(detector_paths, cloud):
    replace_weights(detector_paths[1], {"dense_head.rpn_heads.0.conv_cls.bias": 100})
    detections = Detector(*detector_paths).detect(cloud)
    assert (detections.box.shape, detections.score.shape, detections.label.shape) == ((0, 7), (0,), (0,))


def test_single_point_cloud_gives_detections(detector_paths):
    replace_weights(detector_paths[1], {"dense_head.rpn_heads.0.conv_cls.bias": 100})
    assert len(Detector(*detector_paths).detect(np.zeros((1, 3), np.float32)).box) > 0


def test_no_candidates_give_no_boxes(detector_paths):
    replace_weights(
        detector_paths[1], {f"dense_head.rpn_heads.{index}.conv_cls.bias": -1000 for index in range(3)}
    )
    assert Detector(*detector_paths).detect(make_random_cloud()).box.shape == (0, 7)


def test_extra_columns_are_ignored_and_read_only_cloud_is_accepted(detector_paths):
    cloud, detector = make_random_cloud(columns=5), Detector(*detector_paths)
    cloud.flags.writeable = False
    assert_detections_equal(detector.detect(cloud), detector.detect(cloud[:, :3]), 0)


@pytest.mark.parametrize(
    ("cloud", "message"),
    [
        (make_random_cloud(columns=3), "3 columns, so it lacks intensity"),
        (np.zeros(8, np.float32), "one row for each point"),
        (np.full((2, 4), np.nan, np.float32), "not finite"),
    ],
)
def test_invalid_cloud_is_rejected(tmp_path, cloud, message):
    detector = Detector(
        *write_detector(tmp_path, make_edited_settings(INTENSITY), make_random_cloud(columns=4))
    )
    with pytest.raises(InputError, match=message):
        detector.detect(cloud)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("vfe.pfn_layers.0.linear.weight", 3e38, "predictions"),
        ("dense_head.rpn_heads.1.conv_cls.weight", -3e38, "predictions"),
        ("dense_head.rpn_heads.1.conv_dir_cls.weight", 3e38, "predictions"),
        ("dense_head.rpn_heads.1.conv_box.bias", 100, "boxes"),
    ],
)
def test_non_finite_output_is_rejected(detector_paths, key, value, message):
    replace_weights(detector_paths[1], {key: value})
    with pytest.raises(InputError, match=f"tiny.pth gives {message} that are not finite"):
        Detector(*detector_paths).detect(make_random_cloud())


def test_tf32_is_disabled_only_during_forward_pass(detector_paths):
    def is_tf32_enabled():
        return torch.backends.cudnn.conv.fp32_precision == "tf32"

    detector, tf32_states = Detector(*detector_paths), set()
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: tf32_states.add(is_tf32_enabled())):
        detector.detect(make_random_cloud())
    assert tf32_states == {False}
    assert is_tf32_enabled()
