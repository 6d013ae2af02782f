"""Defaults for the keys that OpenPCDet requires and the engine does not. None affects detections."""

from copy import deepcopy
from typing import Any

Settings = dict[str, Any]

_STEP_DEFAULTS: dict[str, Settings] = {
    "mask_points_and_boxes_outside_range": {"REMOVE_OUTSIDE_BOXES": True},
    "shuffle_points": {"SHUFFLE_ENABLED": {"train": True}},
}
_ANCHOR_HEAD_DEFAULTS: Settings = {
    "CLASS_AGNOSTIC": False,
    "TARGET_ASSIGNER_CONFIG": {
        "NAME": "AxisAlignedTargetAssigner",
        "POS_FRACTION": -1.0,
        "SAMPLE_SIZE": 512,
        "NORM_BY_NUM_EXAMPLES": False,
        "MATCH_HEIGHT": False,
    },
    "LOSS_CONFIG": {
        "LOSS_WEIGHTS": {"cls_weight": 1.0, "loc_weight": 2.0, "dir_weight": 0.2, "code_weights": [1.0] * 7}
    },
}
_ANCHOR_DEFAULTS: Settings = {"matched_threshold": 0.6, "unmatched_threshold": 0.45}
_COMMON_DEFAULTS: Settings = {
    "MODEL": {
        "POST_PROCESSING": {
            "RECALL_THRESH_LIST": [0.3, 0.5, 0.7],
            "OUTPUT_RAW_SCORE": False,
            "EVAL_METRIC": "kitti",
        }
    },
    "OPTIMIZATION": {
        "BATCH_SIZE_PER_GPU": 4,
        "NUM_EPOCHS": 80,
        "OPTIMIZER": "adam_onecycle",
        "LR": 0.003,
        "WEIGHT_DECAY": 0.01,
        "MOMS": [0.95, 0.85],
        "PCT_START": 0.4,
        "DIV_FACTOR": 10,
        "GRAD_NORM_CLIP": 10,
        # The one-cycle schedule ignores these, but OpenPCDet's scripts require them.
        "MOMENTUM": 0.9,
        "DECAY_STEP_LIST": [35, 45],
        "LR_DECAY": 0.1,
        "LR_CLIP": 1e-7,
        "LR_WARMUP": False,
        "WARMUP_EPOCH": 1,
    },
}


def fill_model_defaults(settings: Settings) -> None:
    fill_defaults(settings, _COMMON_DEFAULTS)
    for step in settings["DATA_CONFIG"]["DATA_PROCESSOR"]:
        fill_defaults(step, _STEP_DEFAULTS.get(step["NAME"], {}))
        if caps := step.get("MAX_NUMBER_OF_VOXELS"):
            fill_defaults(caps, {"train": caps["test"]})
    head = settings["MODEL"].get("DENSE_HEAD") or {}
    if "ANCHOR_GENERATOR_CONFIG" in head:
        fill_defaults(head, _ANCHOR_HEAD_DEFAULTS)
        for anchor_set in head["ANCHOR_GENERATOR_CONFIG"]:
            fill_defaults(anchor_set, _ANCHOR_DEFAULTS)


def fill_defaults(settings: Settings, defaults: Settings) -> None:
    """Add missing `defaults` to `settings`, recursively and in place."""
    for key, default in defaults.items():
        if settings.get(key) is None:
            settings[key] = deepcopy(default)
        elif isinstance(default, dict) and isinstance(settings[key], dict):
            fill_defaults(settings[key], default)
