"""A run's config: an OpenPCDet YAML file, with missing settings derived from the track and the labels."""

import math
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple, get_args

import yaml

from engine.detector.config import convert_settings, parse_config
from engine.detector.schema import (
    BackboneConfig,
    DetectorConfig,
    Finite,
    Names,
    OpenSection,
    Positive,
    Section,
)
from engine.structures.labels import Labels
from engine.training.anchor_fitting import fit_anchors
from engine.training.schema import Augmentation, PasteStep, TrainingConfig, parse_class_counts
from engine.training.settings_file import BUILT_IN_CONFIGS, Settings, read_training_settings
from guards.errors import InputError, format_truncated_list, suggest_closest_match
from guards.track import Track

_AUGMENTATIONS = [str(step.__struct_config__.tag) for step in get_args(Augmentation)]
_VOXELISE_STEP_NAME = "transform_points_to_voxels"


class RunConfig(NamedTuple):
    """A completed config, as YAML text and as parsed settings."""

    text: str
    detector: DetectorConfig
    training: TrainingConfig


class ConfigOverrides(NamedTuple):
    """Command-line options that take precedence over the config file."""

    epochs: int | None = None
    batch_size: int | None = None
    refit_anchors: bool = False


class _PartialStep(OpenSection, frozen=True):
    name: str
    voxel_size: tuple[Positive, ...] = ()


class _PartialAugmentorConfig(Section, frozen=True):
    aug_config_list: tuple[_PartialStep, ...] = ()
    disable_aug_list: tuple[str, ...] = ()


class _PartialDataConfig(OpenSection, frozen=True):
    data_processor: tuple[_PartialStep, ...]
    point_cloud_range: tuple[Finite, Finite, Finite, Finite, Finite, Finite] | None = None
    data_augmentor: _PartialAugmentorConfig = _PartialAugmentorConfig()


class _PartialModelConfig(OpenSection, frozen=True):
    backbone_2d: BackboneConfig
    dense_head: OpenSection


class _PartialConfig(OpenSection, frozen=True):
    """The subset of a config that is needed to complete it."""

    data_config: _PartialDataConfig
    model: _PartialModelConfig
    optimization: OpenSection
    class_names: Names | None = None


class ConfigTemplate:
    """A training config that may omit the classes, range, anchors and pillar cap."""

    def __init__(self, config: str | Path, track: Track) -> None:
        self.path = BUILT_IN_CONFIGS.get(config, Path(config)) if isinstance(config, str) else config
        self._track = track
        if not self.path.exists():
            raise InputError(
                f"'{config}' is neither a shipped config nor a file. "
                f"{suggest_closest_match(str(config), BUILT_IN_CONFIGS)}"
            )
        self._settings = read_training_settings(self.path)
        self._partial_config = convert_settings(self._settings, _PartialConfig, self.path)
        self.label_range = self._partial_config.data_config.point_cloud_range
        self.class_names = self._partial_config.class_names or track.classes
        if unknown_classes := [name for name in self.class_names if name not in track.classes]:
            raise InputError(
                f"{self.path}: {track.name} has no class {format_truncated_list(unknown_classes)}. Use "
                f"{format_truncated_list(track.classes, 20)} throughout, or omit CLASS_NAMES and the "
                "anchors to have them filled in."
            )

    def complete_config(self, labels: Labels, overrides: ConfigOverrides) -> RunConfig:
        """Apply `overrides`, fill in the missing settings from `labels`, and validate the result."""
        settings = deepcopy(self._settings)
        labelled_classes = set(labels.name.tolist())
        class_names = list(
            self._partial_config.class_names
            or (name for name in self.class_names if name in labelled_classes)
        )
        settings = {"CLASS_NAMES": class_names} | settings | {"CLASS_NAMES": class_names}
        optimisation = {"NUM_EPOCHS": overrides.epochs, "BATCH_SIZE_PER_GPU": overrides.batch_size}
        settings["OPTIMIZATION"] |= {key: value for key, value in optimisation.items() if value is not None}
        self._complete_grid(settings["DATA_CONFIG"])
        self._complete_augmentor(settings["DATA_CONFIG"], class_names)
        self._complete_head(settings["MODEL"]["DENSE_HEAD"], class_names, labels, overrides.refit_anchors)
        detector, training = (
            parse_config(settings, self.path),
            convert_settings(settings, TrainingConfig, self.path),
        )
        self._validate_config(training, class_names)
        return RunConfig(
            yaml.safe_dump(settings, sort_keys=False, default_flow_style=None), detector, training
        )

    def _complete_grid(self, data: Settings) -> None:
        """Fill in the track's range, padded to the backbone's stride, and a cap of one pillar per cell."""
        total_stride = math.prod(self._partial_config.model.backbone_2d.layer_strides)
        for step, parsed_step in zip(
            data["DATA_PROCESSOR"], self._partial_config.data_config.data_processor, strict=True
        ):
            if parsed_step.name != _VOXELISE_STEP_NAME or len(voxel_size := parsed_step.voxel_size) < 2:
                continue
            bounds = list(self._partial_config.data_config.point_cloud_range or self._track.point_range)
            cell_counts = [
                round((bounds[axis + 3] - bounds[axis]) / voxel_size[axis], 3) for axis in range(2)
            ]
            if self._partial_config.data_config.point_cloud_range is None:
                for axis in range(2):
                    cell_counts[axis] = math.ceil(cell_counts[axis] / total_stride) * total_stride
                    centre = (bounds[axis] + bounds[axis + 3]) / 2
                    half_extent = cell_counts[axis] * voxel_size[axis] / 2
                    bounds[axis] = round(centre - half_extent, 6)
                    bounds[axis + 3] = round(centre + half_extent, 6)
                data["POINT_CLOUD_RANGE"] = bounds
            if len(voxel_size) == 2:
                step["VOXEL_SIZE"] = [*voxel_size, bounds[5] - bounds[2]]
            step.setdefault(
                "MAX_NUMBER_OF_VOXELS", dict.fromkeys(("train", "test"), math.ceil(math.prod(cell_counts)))
            )

    def _complete_augmentor(self, data: Settings, class_names: Sequence[str]) -> None:
        """Remove disabled steps, and expand a scalar angle to a range and a scalar count to every class."""
        augmentor = self._partial_config.data_config.data_augmentor
        step_names = [step.name for step in augmentor.aug_config_list]
        for name in augmentor.disable_aug_list:
            if name not in (*step_names, *_AUGMENTATIONS, "placeholder"):  # OpenPCDet's empty entry
                raise InputError(
                    f"{self.path}: DISABLE_AUG_LIST names '{name}'. {suggest_closest_match(name, step_names)}"
                )
        for name in step_names:
            if name not in (*_AUGMENTATIONS, *augmentor.disable_aug_list):
                raise InputError(
                    f"{self.path}: the augmentation '{name}' is not supported. Remove it, or add it to "
                    f"DISABLE_AUG_LIST. {suggest_closest_match(name, _AUGMENTATIONS)}"
                )
        if not step_names:
            data.pop("DATA_AUGMENTOR", None)
            return
        data["DATA_AUGMENTOR"].pop("DISABLE_AUG_LIST", None)
        steps = data["DATA_AUGMENTOR"]["AUG_CONFIG_LIST"]
        steps[:] = [step for step in steps if step["NAME"] not in augmentor.disable_aug_list]
        for step in steps:
            if isinstance(limit := step.get("WORLD_ROT_ANGLE"), int | float):
                step["WORLD_ROT_ANGLE"] = [-limit, limit]
            for section, key in ((step, "SAMPLE_GROUPS"), (step.get("PREPARE"), "filter_by_min_points")):
                if isinstance(section, dict) and isinstance(section.get(key), int):
                    section[key] = [f"{name}:{section[key]}" for name in class_names]

    def _complete_head(self, head: Settings, class_names: Sequence[str], labels: Labels, refit: bool) -> None:
        if head.get("NAME") == "AnchorHeadMulti":
            head.setdefault("RPN_HEAD_CFGS", [{"HEAD_CLS_NAME": [name]} for name in class_names])
        if "ANCHOR_GENERATOR_CONFIG" in head and not refit:
            return
        if missing_classes := [name for name in class_names if name not in labels.name]:
            raise InputError(
                f"{self.path}: no training label in range is of the class "
                f"{format_truncated_list(missing_classes)}, so no anchor can be fitted. Remove it from "
                "CLASS_NAMES, or add a dataset that has it."
            )
        backbone = self._partial_config.model.backbone_2d
        stride = max(round(backbone.layer_strides[0] / next(iter(backbone.upsample_strides), 1)), 1)
        head["ANCHOR_GENERATOR_CONFIG"] = [
            fit_anchors(name, labels.box[labels.name == name], stride) for name in class_names
        ]

    def _validate_config(self, config: TrainingConfig, class_names: Sequence[str]) -> None:
        head, steps = config.model.dense_head, config.data_config.data_augmentor.aug_config_list
        if head.assigner.match_height:
            raise InputError(f"{self.path}: MATCH_HEIGHT is not supported. Set it to False.")
        if any(pair.unmatched_threshold > pair.matched_threshold for pair in head.thresholds):
            raise InputError(
                f"{self.path}: an unmatched_threshold is above its matched_threshold. Swap them."
            )
        for index, step in enumerate(steps):
            if not isinstance(step, PasteStep):
                continue
            if index:
                raise InputError(f"{self.path}: gt_sampling must be the first augmentation. Move it there.")
            if step.use_road_plane:
                raise InputError(f"{self.path}: USE_ROAD_PLANE is not supported. Set it to False.")
            for name in parse_class_counts(step.sample_groups + step.prepare.filter_by_min_points):
                if name not in self._track.classes:
                    raise InputError(
                        f"{self.path}: gt_sampling names '{name}'. {suggest_closest_match(name, class_names)}"
                    )
