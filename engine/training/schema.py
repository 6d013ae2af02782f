"""The training-only settings of an OpenPCDet config, as frozen structs with OpenPCDet's key names."""

from typing import Annotated, Literal

from msgspec import Meta, field

from engine.detector.schema import Count, Finite, Fraction, NonEmpty, OpenSection, Positive, Section

Weight = Annotated[float, Meta(ge=0, le=1e9)]
Beta = Annotated[float, Meta(ge=0, lt=1)]
ClassCount = Annotated[str, Meta(pattern=r"^.+: *[0-9]{1,4}$")]  # as in "Car:15"


class OptimisationConfig(OpenSection, frozen=True):
    optimizer: Literal["adam_onecycle"]
    batch_size_per_gpu: Count
    num_epochs: Count
    lr: Positive
    weight_decay: Weight
    moms: tuple[Beta, Beta]
    pct_start: Fraction
    div_factor: Positive
    grad_norm_clip: Positive
    betas: tuple[Beta, Beta] = (0.9, 0.99)


class PasteFilters(Section, frozen=True, rename="lower"):
    filter_by_min_points: tuple[ClassCount, ...] = ()
    filter_by_difficulty: tuple[int, ...] = ()  # only KITTI labels have a difficulty


class PasteStep(Section, frozen=True, tag_field="NAME", tag="gt_sampling"):
    sample_groups: tuple[ClassCount, ...]
    prepare: PasteFilters = PasteFilters()
    limit_whole_scene: bool = False
    remove_extra_width: tuple[Weight, Weight, Weight] = (0, 0, 0)
    use_road_plane: bool = False
    # Ignored: these describe OpenPCDet's object database, but objects come from the training frames.
    db_info_path: tuple[str, ...] = ()
    num_point_features: int | None = None
    database_with_fakelidar: bool = False


class FlipStep(Section, frozen=True, tag_field="NAME", tag="random_world_flip"):
    along_axis_list: Annotated[tuple[Literal["x", "y"], ...], NonEmpty]


class RotationStep(Section, frozen=True, tag_field="NAME", tag="random_world_rotation"):
    world_rot_angle: tuple[Finite, Finite]


class ScalingStep(Section, frozen=True, tag_field="NAME", tag="random_world_scaling"):
    world_scale_range: tuple[Positive, Positive]


class TranslationStep(Section, frozen=True, tag_field="NAME", tag="random_world_translation"):
    noise_translate_std: tuple[Weight, Weight, Weight]


Augmentation = PasteStep | FlipStep | RotationStep | ScalingStep | TranslationStep


class AugmentorConfig(Section, frozen=True):
    aug_config_list: tuple[Augmentation, ...] = ()


class TrainingDataConfig(OpenSection, frozen=True):
    data_augmentor: AugmentorConfig = AugmentorConfig()


class LossWeights(Section, frozen=True, rename="lower"):
    cls_weight: Weight
    loc_weight: Weight
    code_weights: tuple[Weight, Weight, Weight, Weight, Weight, Weight, Weight]
    dir_weight: Weight = 0.2


class LossConfig(Section, frozen=True):
    loss_weights: LossWeights
    reg_loss_type: Literal["WeightedSmoothL1Loss"] = "WeightedSmoothL1Loss"


class TrainingAssignerConfig(OpenSection, frozen=True):
    name: Literal["AxisAlignedTargetAssigner"]
    pos_fraction: Annotated[float, Meta(lt=0)] = -1.0
    match_height: bool = False


class MatchThresholds(OpenSection, frozen=True, rename="lower"):
    matched_threshold: Annotated[float, Meta(gt=0, le=1)]
    unmatched_threshold: Annotated[float, Meta(gt=0, le=1)]


class TrainingHeadConfig(OpenSection, frozen=True):
    loss_config: LossConfig
    assigner: TrainingAssignerConfig = field(name="TARGET_ASSIGNER_CONFIG")
    thresholds: tuple[MatchThresholds, ...] = field(name="ANCHOR_GENERATOR_CONFIG")


class TrainingModelConfig(OpenSection, frozen=True):
    dense_head: TrainingHeadConfig


class TrainingConfig(OpenSection, frozen=True):
    data_config: TrainingDataConfig
    model: TrainingModelConfig
    optimization: OptimisationConfig


def parse_class_counts(entries: tuple[str, ...]) -> dict[str, int]:
    """Parse entries such as "Car:15" into a count for each class name."""
    return {name.strip(): int(count) for name, _, count in (entry.rpartition(":") for entry in entries)}
