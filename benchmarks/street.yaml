# The CPU config, for a sensor that looks ahead from a car.
_BASE_CONFIG_: cpu
CLASS_NAMES: [Car, Van]
DATA_CONFIG:
  DATA_AUGMENTOR:
    # No pasting: every street has its own ground.
    AUG_CONFIG_LIST:
    - {NAME: random_world_flip, ALONG_AXIS_LIST: [x]}
    - {NAME: random_world_rotation, WORLD_ROT_ANGLE: [-0.3, 0.3]}
    - {NAME: random_world_scaling, WORLD_SCALE_RANGE: [0.95, 1.05]}
    - {NAME: random_world_translation, NOISE_TRANSLATE_STD: [0.2, 0.2, 0.1]}
MODEL:
  POST_PROCESSING:
    SCORE_THRESH: 0.05
    NMS_CONFIG: {NMS_THRESH: 0.05}
OPTIMIZATION: {BATCH_SIZE_PER_GPU: 2, NUM_EPOCHS: 4}
