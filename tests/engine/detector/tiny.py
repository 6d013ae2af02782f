"""A very small seeded detector, for tests that have no reference data."""

import numpy as np
import torch
import yaml

from engine.detector.config import load_config
from engine.detector.network import PointPillars
from engine.detector.pillars import make_pillars


def make_tiny_settings(class_names):
    """Return a multi-head config over ±40 m in x and y and ±5 m in z, on a 32 x 32 grid."""
    anchors = [
        {
            "class_name": name,
            "anchor_sizes": [[4.4 - 0.7 * (index % 6), 1.9 - 0.2 * (index % 6), 1.6]],
            "anchor_rotations": [0, 1.57],
            "anchor_bottom_heights": [-2.0],
            "align_center": False,
            "feature_map_stride": 2,
        }
        for index, name in enumerate(class_names)
    ]
    return {
        "CLASS_NAMES": list(class_names),
        "DATA_CONFIG": {
            "POINT_CLOUD_RANGE": [-40, -40, -5, 40, 40, 5],
            "POINT_FEATURE_ENCODING": {
                "encoding_type": "absolute_coordinates_encoding",
                "used_feature_list": ["x", "y", "z"],
                "src_feature_list": ["x", "y", "z"],
            },
            "DATA_PROCESSOR": [
                {"NAME": "mask_points_and_boxes_outside_range", "REMOVE_OUTSIDE_BOXES": True},
                {"NAME": "shuffle_points", "SHUFFLE_ENABLED": {"train": True, "test": False}},
                {
                    "NAME": "transform_points_to_voxels",
                    "VOXEL_SIZE": [2.5, 2.5, 10],
                    "MAX_POINTS_PER_VOXEL": 16,
                    "MAX_NUMBER_OF_VOXELS": {"train": 1024, "test": 1024},
                },
            ],
        },
        "MODEL": {
            "NAME": "PointPillar",
            "VFE": {
                "NAME": "PillarVFE",
                "WITH_DISTANCE": False,
                "USE_ABSLOTE_XYZ": True,
                "USE_NORM": True,
                "NUM_FILTERS": [8],
            },
            "MAP_TO_BEV": {"NAME": "PointPillarScatter", "NUM_BEV_FEATURES": 8},
            "BACKBONE_2D": {
                "NAME": "BaseBEVBackbone",
                "LAYER_NUMS": [1, 0],
                "LAYER_STRIDES": [2, 2],
                "NUM_FILTERS": [8, 12],
                "UPSAMPLE_STRIDES": [1, 2],
                "NUM_UPSAMPLE_FILTERS": [8, 8],
            },
            "DENSE_HEAD": {
                "NAME": "AnchorHeadMulti",
                "CLASS_AGNOSTIC": False,
                "USE_DIRECTION_CLASSIFIER": True,
                "DIR_OFFSET": 0.78539,
                "DIR_LIMIT_OFFSET": 0.0,
                "NUM_DIR_BINS": 2,
                "USE_MULTIHEAD": True,
                "SEPARATE_MULTIHEAD": True,
                "SHARED_CONV_NUM_FILTER": 8,
                "ANCHOR_GENERATOR_CONFIG": anchors,
                "RPN_HEAD_CFGS": [{"HEAD_CLS_NAME": [name]} for name in class_names],
                "TARGET_ASSIGNER_CONFIG": {"NAME": "AxisAlignedTargetAssigner", "BOX_CODER": "ResidualCoder"},
            },
            "POST_PROCESSING": {
                "SCORE_THRESH": 0.1,
                "OUTPUT_RAW_SCORE": False,
                "NMS_CONFIG": {
                    "MULTI_CLASSES_NMS": True,
                    "NMS_TYPE": "nms_gpu",
                    "NMS_THRESH": 0.2,
                    "NMS_PRE_MAXSIZE": 4096,
                    "NMS_POST_MAXSIZE": 500,
                },
            },
        },
    }


def make_random_cloud(points=2000, columns=3, seed=0):
    cloud = np.random.default_rng(seed).uniform(-1, 1, (points, columns))
    cloud[:, :3] *= [40, 40, 5]
    return cloud.astype(np.float32)


def make_seeded_state(config_path, cloud, pass_fraction=0.1):
    """Return random weights, scaled so that `pass_fraction` of each class's anchors pass on `cloud`."""
    config = load_config(config_path)
    data, threshold = config.data_config, config.model.post_processing.score_thresh
    frames = [make_pillars(cloud[:, data.point_feature_encoding.columns], data, len(cloud))]
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        network = PointPillars(config)
        for norm in network.modules():
            if isinstance(norm, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d):
                norm.momentum = 1.0  # one pass then sets the statistics
                norm.weight.uniform_(0.7, 1.3)
                norm.bias.normal_(0, 0.3)
        network(frames)
        for head, output in zip(network.dense_head.predictors, network.eval()(frames), strict=True):
            logits = output.classes[0].flatten(1)
            # Midway between two anchors' logits, so that no score equals the threshold.
            cutoff = logits.quantile(1 - pass_fraction, dim=1, interpolation="midpoint")
            # A random gain per channel prevents ties between the top scores.
            gain = (3 + torch.rand(len(cutoff))) / (logits.amax(dim=1) - cutoff).clamp(min=0.1)
            head.conv_cls.weight *= gain[:, None, None, None]
            head.conv_cls.bias.copy_(
                (head.conv_cls.bias - cutoff) * gain + np.log(threshold / (1 - threshold))
            )
            head.conv_box.weight *= 0.4
    return network.state_dict()


def write_detector(directory, settings, cloud, pass_fraction=0.1):
    directory.mkdir(parents=True, exist_ok=True)
    config, checkpoint = directory / "tiny.yaml", directory / "tiny.pth"
    config.write_text(yaml.safe_dump(settings, sort_keys=False), encoding="utf-8")
    torch.save(
        {"epoch": 1, "it": 1, "model_state": make_seeded_state(config, cloud, pass_fraction)}, checkpoint
    )
    return config, checkpoint


def write_tiny_detector(directory, class_names):
    """Write a config and checkpoint that find about 50 boxes per class in `make_random_cloud()`."""
    return write_detector(directory, make_tiny_settings(class_names), make_random_cloud())
