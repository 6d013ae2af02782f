import numpy as np
import pytest
import torch

from engine.detector.checkpoint import read_checkpoint
from engine.detector.config import load_config
from engine.detector.network import PointPillars
from engine.detector.pillars import make_pillars
from tests.engine.detector.tiny import make_random_cloud, write_detector
from tests.engine.detector.variants import VARIANTS, VOXELS, make_edited_settings
from tests.oracles.pointpillars import ReferencePointPillars


def load_network(config_path, checkpoint):
    config = load_config(config_path)
    network = PointPillars(config)
    network.load_state_dict(read_checkpoint(checkpoint)[1])
    return network, config.data_config


def test_full_size_network_has_published_parameter_count(reference_data):
    network = PointPillars(load_config(reference_data / "expected/pointpillars/full-size.yaml"))
    assert sum(parameter.numel() for parameter in network.parameters()) == 5_041_416
    assert len(network.state_dict()) == 183


@pytest.mark.parametrize("training", [False, True])
def test_forward_matches_padded_reference(tmp_path, training):
    settings, cloud = make_edited_settings(VARIANTS["three point layers"]), make_random_cloud()
    config, checkpoint = write_detector(tmp_path, settings, cloud)
    network, data = load_network(config, checkpoint)
    reference = ReferencePointPillars(settings, read_checkpoint(checkpoint)[1])
    reference.training = training
    expected = reference.predict(
        reference.run_backbone(reference.compute_bev_features(*reference.voxelise_cloud(cloud)))
    )

    outputs = network.train(training)([make_pillars(cloud, data, 1024)])
    for maps, rows in zip(zip(*outputs, strict=True), [torch.cat(expected[0]), *expected[1:]], strict=True):
        flat = torch.cat(maps, dim=1).reshape(6, -1, 16 * 16).transpose(1, 2).flatten(0, 1)
        # Batch statistics are long float32 sums, whose rounding depends on the memory layout.
        torch.testing.assert_close(flat, rows, rtol=0, atol=1e-2 if training else 1e-3)


def test_batched_features_equal_single_frame_features(detector_paths):
    network, data = load_network(*detector_paths)
    frames = [make_pillars(make_random_cloud(size, seed=size), data, 1024) for size in (500, 0, 900)]
    individual_features = torch.cat([network.eval().extract_features([frame]) for frame in frames])
    torch.testing.assert_close(network.extract_features(frames), individual_features, rtol=0, atol=1e-4)


def test_caps_keep_first_pillars_and_first_points(tmp_path):
    config, _ = write_detector(
        tmp_path, make_edited_settings({f"{VOXELS}.MAX_POINTS_PER_VOXEL": 2}), make_random_cloud()
    )
    x = [40, 31, 1, -9, 31.5, 30.5, -9.5, 1.5]  # the upper edge is outside, and -9 is in the third pillar
    pillars = make_pillars(
        np.float32([[coordinate, 0, 0] for coordinate in x]), load_config(config).data_config, 2
    )
    assert pillars.points[:, 0].tolist() == [1, 1.5, 31, 31.5]
    assert pillars.cell.tolist() == [[16, 16], [28, 16]]
    assert (pillars.dropped_by_pillar_cap, pillars.dropped_by_point_cap) == (2, 1)


def test_cells_are_indexed_in_float32(detector_paths):
    config, _ = detector_paths
    point_near_cell_edge = np.float32([[-1e-7, 0, 0]])
    assert make_pillars(point_near_cell_edge, load_config(config).data_config, 1).cell.tolist() == [[16, 16]]
