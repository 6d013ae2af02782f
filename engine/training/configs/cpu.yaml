# A small PointPillars that trains on a CPU in minutes.
# The classes, range, anchors and pillar cap are filled in from the track and the labels.
DATA_CONFIG:
  POINT_FEATURE_ENCODING:
    encoding_type: absolute_coordinates_encoding
    used_feature_list: [x, y, z]
    src_feature_list: [x, y, z]
  DATA_AUGMENTOR:
    AUG_CONFIG_LIST:
    - {NAME: gt_sampling, SAMPLE_GROUPS: 5, LIMIT_WHOLE_SCENE: true, PREPARE: {filter_by_min_points: 5}}
    - {NAME: random_world_flip, ALONG_AXIS_LIST: [x, y]}
    - {NAME: random_world_rotation, WORLD_ROT_ANGLE: [-0.3927, 0.3927]}
    - {NAME: random_world_scaling, WORLD_SCALE_RANGE: [0.95, 1.1]}
    - {NAME: random_world_translation, NOISE_TRANSLATE_STD: [0.5, 0.5, 0.1]}
  DATA_PROCESSOR:
  - {NAME: mask_points_and_boxes_outside_range, REMOVE_OUTSIDE_BOXES: true}
  - {NAME: shuffle_points, SHUFFLE_ENABLED: {train: true, test: true}}
  - {NAME: transform_points_to_voxels, VOXEL_SIZE: [0.3125, 0.3125], MAX_POINTS_PER_VOXEL: 32}
MODEL:
  NAME: PointPillar
  VFE: {NAME: PillarVFE, WITH_DISTANCE: false, USE_ABSLOTE_XYZ: true, USE_NORM: true, NUM_FILTERS: [32]}
  MAP_TO_BEV: {NAME: PointPillarScatter, NUM_BEV_FEATURES: 32}
  BACKBONE_2D:
    NAME: BaseBEVBackbone
    LAYER_NUMS: [2, 3]
    LAYER_STRIDES: [2, 2]
    NUM_FILTERS: [32, 64]
    UPSAMPLE_STRIDES: [1, 2]
    NUM_UPSAMPLE_FILTERS: [32, 32]
  DENSE_HEAD:
    NAME: AnchorHeadMulti
    CLASS_AGNOSTIC: false
    USE_MULTIHEAD: true
    SEPARATE_MULTIHEAD: true
    USE_DIRECTION_CLASSIFIER: true
    DIR_OFFSET: 0.78539
    DIR_LIMIT_OFFSET: 0.0
    NUM_DIR_BINS: 2
    TARGET_ASSIGNER_CONFIG:
      NAME: AxisAlignedTargetAssigner
      POS_FRACTION: -1.0
      SAMPLE_SIZE: 512
      NORM_BY_NUM_EXAMPLES: false
      MATCH_HEIGHT: false
      BOX_CODER: ResidualCoder
    LOSS_CONFIG:
      LOSS_WEIGHTS: {cls_weight: 1.0, loc_weight: 2.0, dir_weight: 0.2, code_weights: [1, 1, 1, 1, 1, 1, 1]}
  POST_PROCESSING:
    RECALL_THRESH_LIST: [0.3, 0.5, 0.7]
    SCORE_THRESH: 0.1
    OUTPUT_RAW_SCORE: false
    EVAL_METRIC: kitti
    NMS_CONFIG: {MULTI_CLASSES_NMS: true, NMS_TYPE: nms_gpu, NMS_THRESH: 0.2, NMS_PRE_MAXSIZE: 4096, NMS_POST_MAXSIZE: 500}
OPTIMIZATION:
  OPTIMIZER: adam_onecycle
  BATCH_SIZE_PER_GPU: 1
  NUM_EPOCHS: 10
  LR: 0.006
  WEIGHT_DECAY: 0.01
  MOMS: [0.95, 0.85]
  PCT_START: 0.3
  DIV_FACTOR: 10
  GRAD_NORM_CLIP: 10
