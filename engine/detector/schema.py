"""OpenPCDet's PointPillars settings, as frozen structs with OpenPCDet's key names."""

from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct, field

# The bounds also reject YAML's .inf and .nan.
Finite = Annotated[float, Meta(ge=-1e9, le=1e9)]
Positive = Annotated[float, Meta(ge=1e-9, le=1e9)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Count = Annotated[int, Meta(ge=1, le=2**31)]
NonEmpty = Meta(min_length=1)
Counts = Annotated[tuple[Count, ...], NonEmpty]
Names = Annotated[tuple[str, ...], NonEmpty]


class OpenSection(Struct, frozen=True, rename="upper"):
    """A mapping whose unknown keys are ignored, because they concern training or datasets."""


class Section(OpenSection, frozen=True, forbid_unknown_fields=True):
    """A mapping that affects the detections, so unknown keys are rejected.

    A field of type None is an OpenPCDet feature that is not implemented.
    """


class PointFeatureEncoding(Section, frozen=True, rename="lower"):
    encoding_type: Literal["absolute_coordinates_encoding"]
    used_feature_list: Names
    src_feature_list: Names
    filter_sweeps: bool = False
    max_sweeps: int | None = None

    @property
    def columns(self) -> list[int]:
        """The cloud's columns that the network reads, in the order it reads them."""
        used = [self.src_feature_list.index(name) for name in self.used_feature_list]
        return [0, 1, 2, *(column for column in used if column > 2)]


class CropStep(Section, frozen=True, tag_field="NAME", tag="mask_points_and_boxes_outside_range"):
    remove_outside_boxes: bool = True
    use_center_to_filter: bool = True
    min_num_corners: int = field(default=1, name="min_num_corners")


class ShuffleModes(Section, frozen=True, rename="lower"):
    test: bool
    train: bool = True


class ShuffleStep(Section, frozen=True, tag_field="NAME", tag="shuffle_points"):
    shuffle_enabled: ShuffleModes


class PillarCaps(Section, frozen=True, rename="lower"):
    test: Count
    train: Count | None = None


class VoxeliseStep(Section, frozen=True, tag_field="NAME", tag="transform_points_to_voxels"):
    voxel_size: tuple[Positive, Positive, Positive]
    max_points_per_voxel: Count
    max_number_of_voxels: PillarCaps
    double_flip: bool = False


class DataConfig(OpenSection, frozen=True):
    point_cloud_range: tuple[Finite, Finite, Finite, Finite, Finite, Finite]
    point_feature_encoding: PointFeatureEncoding
    data_processor: tuple[CropStep | ShuffleStep | VoxeliseStep, ...]

    @property
    def voxels(self) -> VoxeliseStep:
        return next(step for step in self.data_processor if isinstance(step, VoxeliseStep))

    @property
    def grid(self) -> tuple[int, int, int]:
        """The number of cells along x, y and z."""
        low, high = np.array(self.point_cloud_range, np.float32).reshape(2, 3)
        x, y, z = (round(cells) for cells in (high - low) / np.array(self.voxels.voxel_size))
        return x, y, z


class VfeConfig(Section, frozen=True):
    name: Literal["PillarVFE"]
    with_distance: bool
    use_absolute_xyz: bool = field(name="USE_ABSLOTE_XYZ")
    use_norm: bool
    num_filters: Counts


class ScatterConfig(Section, frozen=True):
    name: Literal["PointPillarScatter"]
    num_bev_features: Count


class BackboneConfig(Section, frozen=True):
    name: Literal["BaseBEVBackbone"]
    layer_nums: tuple[Annotated[int, Meta(ge=0)], ...]
    layer_strides: Counts
    num_filters: Counts
    upsample_strides: tuple[Positive, ...]
    num_upsample_filters: Counts
    use_conv_for_no_stride: bool = False


class AnchorSet(Section, frozen=True, rename="lower"):
    class_name: str
    anchor_sizes: Annotated[tuple[tuple[Positive, Positive, Positive], ...], NonEmpty]
    anchor_rotations: Annotated[tuple[Finite, ...], NonEmpty]
    anchor_bottom_heights: Annotated[tuple[Finite, ...], NonEmpty]
    feature_map_stride: Count
    align_center: bool = False
    matched_threshold: float | None = None
    unmatched_threshold: float | None = None

    @property
    def anchors_per_cell(self) -> int:
        return len(self.anchor_sizes) * len(self.anchor_rotations) * len(self.anchor_bottom_heights)


class CoderConfig(Section, frozen=True, rename="lower"):
    code_size: Literal[7] = 7
    encode_angle_by_sincos: bool = False


class AssignerConfig(OpenSection, frozen=True):
    box_coder: Literal["ResidualCoder"]
    box_coder_config: CoderConfig = CoderConfig()


class HeadClasses(Section, frozen=True):
    head_cls_name: Names
    layer_nums: None = None


class HeadConfig(Section, frozen=True):
    name: Literal["AnchorHeadSingle", "AnchorHeadMulti"]
    anchor_generator_config: tuple[AnchorSet, ...]
    target_assigner_config: AssignerConfig
    class_agnostic: bool = False
    use_direction_classifier: bool | None = None
    dir_offset: Finite | None = None
    dir_limit_offset: Finite | None = None
    num_dir_bins: Count | None = None
    use_multihead: bool = False
    separate_multihead: bool = False
    shared_conv_num_filter: Count | None = None
    rpn_head_cfgs: tuple[HeadClasses, ...] = ()
    separate_reg_config: None = None
    loss_config: OpenSection | None = None

    @property
    def is_multi(self) -> bool:
        return self.name == "AnchorHeadMulti"

    @property
    def is_separate(self) -> bool:
        """Whether each head scores only its own classes."""
        return self.is_multi and self.separate_multihead

    @property
    def has_direction(self) -> bool:
        """Whether direction weights exist. OpenPCDet creates them even if the setting is False."""
        return self.use_direction_classifier is not None

    @property
    def uses_direction(self) -> bool:
        """Whether the direction weights are used. OpenPCDet's single head uses them whenever they exist."""
        return bool(self.use_direction_classifier) if self.is_multi else self.has_direction


class NmsConfig(Section, frozen=True):
    multi_classes_nms: bool
    nms_type: Literal["nms_gpu"]
    nms_thresh: Fraction
    nms_pre_maxsize: Count
    nms_post_maxsize: Count


class PostProcessing(Section, frozen=True):
    score_thresh: Fraction
    nms_config: NmsConfig
    output_raw_score: bool = False
    recall_thresh_list: tuple[float, ...] = ()
    eval_metric: str | None = None


class ModelConfig(Section, frozen=True):
    name: Literal["PointPillar"]
    vfe: VfeConfig
    map_to_bev: ScatterConfig
    backbone_2d: BackboneConfig
    dense_head: HeadConfig
    post_processing: PostProcessing
    backbone_3d: None = None
    pfe: None = None
    point_head: None = None
    roi_head: None = None


class DetectorConfig(OpenSection, frozen=True):
    """The model's settings, which a checkpoint does not store."""

    class_names: Names
    data_config: DataConfig
    model: ModelConfig
