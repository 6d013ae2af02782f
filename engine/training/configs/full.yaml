# The network of the ECCV 2026 entry for LUMPI: about 5 million parameters, trained for 40 epochs.
# Other settings are inherited from cpu.yaml.
_BASE_CONFIG_: cpu
DATA_CONFIG:
  DATA_AUGMENTOR:
    AUG_CONFIG_LIST:
    - {NAME: gt_sampling, SAMPLE_GROUPS: 10, LIMIT_WHOLE_SCENE: true, PREPARE: {filter_by_min_points: 5}}
    - {NAME: random_world_flip, ALONG_AXIS_LIST: [x, y]}
    - {NAME: random_world_rotation, WORLD_ROT_ANGLE: [-0.7854, 0.7854]}
    - {NAME: random_world_scaling, WORLD_SCALE_RANGE: [0.95, 1.05]}
    - {NAME: random_world_translation, NOISE_TRANSLATE_STD: [0.5, 0.5, 0.1]}
  DATA_PROCESSOR:
  - {NAME: mask_points_and_boxes_outside_range, REMOVE_OUTSIDE_BOXES: true}
  - {NAME: shuffle_points, SHUFFLE_ENABLED: {train: true, test: true}}
  - {NAME: transform_points_to_voxels, VOXEL_SIZE: [0.15625, 0.15625], MAX_POINTS_PER_VOXEL: 32}
MODEL:
  VFE: {NUM_FILTERS: [64]}
  MAP_TO_BEV: {NUM_BEV_FEATURES: 64}
  BACKBONE_2D:
    LAYER_NUMS: [3, 5, 5]
    LAYER_STRIDES: [2, 2, 2]
    NUM_FILTERS: [64, 128, 256]
    UPSAMPLE_STRIDES: [1, 2, 4]
    NUM_UPSAMPLE_FILTERS: [128, 128, 128]
  DENSE_HEAD: {SHARED_CONV_NUM_FILTER: 64}
OPTIMIZATION: {BATCH_SIZE_PER_GPU: 4, NUM_EPOCHS: 40, LR: 0.003, PCT_START: 0.4}
