"""Semantic validation of a config whose values have the right types.

Each check assumes that the earlier ones passed, so only the first error is meaningful.
"""

from collections.abc import Iterator

from engine.detector.schema import BackboneConfig, DataConfig, DetectorConfig, HeadConfig, VoxeliseStep
from guards.errors import format_truncated_list, suggest_closest_match

_MAX_CELLS = 8192 * 8192  # a 16 GiB feature map at 64 channels


def find_config_errors(config: DetectorConfig) -> Iterator[str]:
    """Yield error messages, each with the setting, the cause and the fix."""
    yield from _check_unsupported_flags(config)
    yield from _check_columns(config.data_config)
    yield from _check_grid(config.data_config)
    yield from _check_layers(config)
    yield from _check_head(config.model.dense_head, config.model.post_processing.nms_config.multi_classes_nms)
    yield from _check_class_order(config)
    yield from _check_feature_map_sizes(config)


def _check_unsupported_flags(config: DetectorConfig) -> Iterator[str]:
    data, head = config.data_config, config.model.dense_head
    flags = {
        "filter_sweeps": data.point_feature_encoding.filter_sweeps,
        "DOUBLE_FLIP": any(
            isinstance(step, VoxeliseStep) and step.double_flip for step in data.data_processor
        ),
        "CLASS_AGNOSTIC": head.class_agnostic,
        "encode_angle_by_sincos": head.target_assigner_config.box_coder_config.encode_angle_by_sincos,
        "OUTPUT_RAW_SCORE": config.model.post_processing.output_raw_score,
    }
    for name, is_enabled in flags.items():
        if is_enabled:
            yield f"{name} is not supported. Set it to False, or run this model in OpenPCDet."


def _check_columns(data: DataConfig) -> Iterator[str]:
    encoding = data.point_feature_encoding
    used, source = encoding.used_feature_list, encoding.src_feature_list
    if source[:3] != ("x", "y", "z"):
        yield f"src_feature_list starts with {format_truncated_list(source[:3])}. It must start with x, y, z."
    if any(used.count(axis) != 1 for axis in "xyz"):
        yield f"used_feature_list is {format_truncated_list(used)}. It must name each of x, y and z once."
    for name in used:
        if name not in source:
            yield (
                f"used_feature_list names '{name}', which src_feature_list lacks. "
                f"{suggest_closest_match(name, source)}"
            )


def _check_grid(data: DataConfig) -> Iterator[str]:
    is_voxelise = [isinstance(step, VoxeliseStep) for step in data.data_processor]
    if sum(is_voxelise) != 1:
        yield (
            f"DATA_PROCESSOR has {sum(is_voxelise)} transform_points_to_voxels steps. Give it one; "
            "its list replaces the base config's whole list."
        )
    x, y, z = data.grid
    if min(x, y) < 1 or z != 1 or x * y > _MAX_CELLS:
        yield (
            f"POINT_CLOUD_RANGE and VOXEL_SIZE give a grid of {x} x {y} x {z} cells. Pillars need 1 cell "
            f"along z and 1 to {_MAX_CELLS:,} in all. List the range's minima first, and make a voxel "
            "as tall as the range."
        )


def _check_layers(config: DetectorConfig) -> Iterator[str]:
    filters, backbone = config.model.vfe.num_filters, config.model.backbone_2d
    if filters[-1] != config.model.map_to_bev.num_bev_features:
        yield f"NUM_BEV_FEATURES differs from the last of VFE.NUM_FILTERS. Set it to {filters[-1]}."
    if any(width % 2 for width in filters[:-1]):
        yield "VFE.NUM_FILTERS has an odd width before its last. Those layers are halved, so make it even."
    lists = {
        "LAYER_NUMS": backbone.layer_nums,
        "LAYER_STRIDES": backbone.layer_strides,
        "NUM_FILTERS": backbone.num_filters,
        "UPSAMPLE_STRIDES": backbone.upsample_strides,
        "NUM_UPSAMPLE_FILTERS": backbone.num_upsample_filters,
    }
    if len({len(values) for values in lists.values()}) > 1:
        lengths = ", ".join(f"{name} {len(values)}" for name, values in lists.items())
        yield f"BACKBONE_2D's lists differ in length ({lengths}). Give each one value per block."
    if any(stride > 1 and stride % 1 for stride in backbone.upsample_strides):
        yield "UPSAMPLE_STRIDES has a fraction above 1. Use integers or their reciprocals."


def _check_head(head: HeadConfig, per_class_nms: bool) -> Iterator[str]:
    if head.use_multihead != head.is_multi:
        yield f"USE_MULTIHEAD pairs {head.name}'s outputs with the wrong anchors. Set it to {head.is_multi}."
    if per_class_nms != head.is_separate:
        yield (
            "MULTI_CLASSES_NMS must be True for AnchorHeadMulti with SEPARATE_MULTIHEAD, and False "
            f"otherwise; OpenPCDet fails on the other pairings. Set it to {head.is_separate}."
        )
    for name, value, is_required in [
        ("NUM_DIR_BINS", head.num_dir_bins, head.has_direction),
        ("DIR_OFFSET", head.dir_offset, head.uses_direction),
        ("DIR_LIMIT_OFFSET", head.dir_limit_offset, head.uses_direction),
    ]:
        if is_required and value is None:
            yield f"USE_DIRECTION_CLASSIFIER needs {name}. Add it to MODEL.DENSE_HEAD."
    if not head.is_multi:
        anchor_sets = head.anchor_generator_config
        if any(len(anchor_set.anchor_bottom_heights) > 1 for anchor_set in anchor_sets):
            yield "AnchorHeadSingle misplaces several anchor_bottom_heights. Give each class one."
        if len({len(anchor_set.anchor_rotations) for anchor_set in anchor_sets}) > 1:
            yield "AnchorHeadSingle cannot mix counts of anchor_rotations. Give every class the same count."


def _check_class_order(config: DetectorConfig) -> Iterator[str]:
    head, names = config.model.dense_head, list(config.class_names)
    if duplicates := sorted({name for name in names if names.count(name) > 1}):
        yield f"CLASS_NAMES repeats {format_truncated_list(duplicates)}. Name each class once."
    orders = {
        "ANCHOR_GENERATOR_CONFIG": [anchor_set.class_name for anchor_set in head.anchor_generator_config]
    }
    if head.is_multi:
        orders["RPN_HEAD_CFGS"] = [name for classes in head.rpn_head_cfgs for name in classes.head_cls_name]
    for setting, order in orders.items():
        if order != names:
            yield (
                f"{setting} lists [{format_truncated_list(order, 20)}], but CLASS_NAMES lists "
                f"[{format_truncated_list(names, 20)}]. They are paired by position, so give both the order "
                "that the model was trained with."
            )


def _check_feature_map_sizes(config: DetectorConfig) -> Iterator[str]:
    x, y, _ = config.data_config.grid
    backbone = config.model.backbone_2d
    map_sizes = list(
        zip(_compute_upsampled_sizes(x, backbone), _compute_upsampled_sizes(y, backbone), strict=True)
    )
    if len(set(map_sizes)) > 1:
        yield (
            f"On a grid of {x} x {y}, BACKBONE_2D's blocks give maps of sizes {map_sizes}, which cannot be "
            "concatenated. Check UPSAMPLE_STRIDES, and that the product of LAYER_STRIDES divides the grid."
        )
    for anchor_set in config.model.dense_head.anchor_generator_config:
        size = (x // anchor_set.feature_map_stride, y // anchor_set.feature_map_stride)
        if size != map_sizes[0]:
            yield (
                f"{anchor_set.class_name}'s feature_map_stride gives a map of size {size}, but BACKBONE_2D "
                f"gives {map_sizes[0]}. Set it to the backbone's overall stride."
            )
        if min(size) < 2:
            yield f"The anchor map's size is {size}, under 2 cells a side. Use a smaller VOXEL_SIZE."


def _compute_upsampled_sizes(cell_count: int, backbone: BackboneConfig) -> Iterator[int]:
    for stride, upsample in zip(backbone.layer_strides, backbone.upsample_strides, strict=True):
        cell_count = (cell_count - 1) // stride + 1
        yield cell_count * int(upsample) if upsample >= 1 else cell_count // round(1 / upsample)
