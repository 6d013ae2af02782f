"""Model variants, defined as edits to the tiny config."""

from tests.engine.detector.tiny import make_tiny_settings

ABSENT = object()
RANGE = "DATA_CONFIG.POINT_CLOUD_RANGE"
ENCODING = "DATA_CONFIG.POINT_FEATURE_ENCODING"
STEPS = "DATA_CONFIG.DATA_PROCESSOR"
VOXELS = f"{STEPS}.2"
VFE, BACKBONE, HEAD = "MODEL.VFE", "MODEL.BACKBONE_2D", "MODEL.DENSE_HEAD"
ANCHORS = f"{HEAD}.ANCHOR_GENERATOR_CONFIG"
POST = "MODEL.POST_PROCESSING"
NMS = f"{POST}.NMS_CONFIG"


def make_edited_settings(edits):
    """Return the tiny three-class settings, with each dotted path in `edits` set to its value."""
    settings = make_tiny_settings(["Car", "Truck", "Person"])
    for path, value in edits.items():
        *parents, last = (int(key) if key.isdigit() else key for key in path.split("."))
        section = settings
        for key in parents:
            section = section[key]
        if value is ABSENT:
            del section[last]
        else:
            section[last] = value
    return settings


JOINT = {f"{HEAD}.SEPARATE_MULTIHEAD": False, f"{NMS}.MULTI_CLASSES_NMS": False}
SINGLE = {
    f"{HEAD}.NAME": "AnchorHeadSingle",
    f"{NMS}.MULTI_CLASSES_NMS": False,
    **{
        f"{HEAD}.{key}": ABSENT
        for key in ("USE_MULTIHEAD", "SEPARATE_MULTIHEAD", "SHARED_CONV_NUM_FILTER", "RPN_HEAD_CFGS")
    },
}
SHARED_HEAD = {f"{HEAD}.RPN_HEAD_CFGS": [{"HEAD_CLS_NAME": ["Car", "Truck"]}, {"HEAD_CLS_NAME": ["Person"]}]}
TWO_SIZES = {f"{ANCHORS}.1.anchor_sizes": [[8.5, 2.9, 3.3], [12, 2.9, 3.6]]}
INTENSITY = {f"{ENCODING}.{name}_feature_list": ["x", "y", "z", "intensity"] for name in ("used", "src")}
NO_DIRECTION = ("USE_DIRECTION_CLASSIFIER", "DIR_OFFSET", "DIR_LIMIT_OFFSET", "NUM_DIR_BINS")
FULL_PILLARS = {f"{VOXELS}.MAX_POINTS_PER_VOXEL": 3}

VARIANTS = {
    "multi head": {},
    "single head": SINGLE | TWO_SIZES,
    "oblong range": {RANGE: [-20, -40, -3, 40, 40, 1], f"{VOXELS}.VOXEL_SIZE": [2.5, 2, 4]},
    "grid wider than the range": {RANGE: [-40, -40, -5, 39, 39, 5]},
    "grid wider than the range, no crop": {RANGE: [-40, -40, -5, 39, 39, 5], f"{STEPS}.0": ABSENT},
    "both caps": FULL_PILLARS | {f"{VOXELS}.MAX_NUMBER_OF_VOXELS": {"train": 10, "test": 700}},
    "relative xyz": {f"{VFE}.USE_ABSLOTE_XYZ": False},
    "relative xyz and intensity": INTENSITY | {f"{VFE}.USE_ABSLOTE_XYZ": False},
    "distance": {f"{VFE}.WITH_DISTANCE": True},
    "no norm": FULL_PILLARS | {f"{VFE}.USE_NORM": False},
    "three point layers": FULL_PILLARS | {f"{VFE}.NUM_FILTERS": [12, 6, 8]},
    "intensity": INTENSITY,
    "reordered columns": {
        f"{ENCODING}.src_feature_list": ["x", "y", "z", "intensity", "ring", "time"],
        f"{ENCODING}.used_feature_list": ["time", "z", "x", "y", "intensity"],
    },
    "one class centred": {f"{ANCHORS}.1.align_center": True},
    "stride below one": {
        f"{BACKBONE}.UPSAMPLE_STRIDES": [0.5, 1],
        **{f"{ANCHORS}.{index}.feature_map_stride": 4 for index in range(3)},
    },
    "conv for no stride": {f"{BACKBONE}.USE_CONV_FOR_NO_STRIDE": True},
    "no shared conv": {f"{HEAD}.SHARED_CONV_NUM_FILTER": ABSENT},
    "joint heads": JOINT | SHARED_HEAD | TWO_SIZES,
    "two classes in a head": SHARED_HEAD | TWO_SIZES,
    "heights and rotations": TWO_SIZES
    | {f"{ANCHORS}.1.anchor_bottom_heights": [-2, 0.5], f"{ANCHORS}.1.anchor_rotations": [0, 0.8, 1.57]},
    "multi head, direction off": {f"{HEAD}.USE_DIRECTION_CLASSIFIER": False},
    "single head, direction off": SINGLE | {f"{HEAD}.USE_DIRECTION_CLASSIFIER": False},
    "multi head, no direction": {f"{HEAD}.{key}": ABSENT for key in NO_DIRECTION},
    "single head, no direction": SINGLE | {f"{HEAD}.{key}": ABSENT for key in NO_DIRECTION},
    "four bins": {f"{HEAD}.NUM_DIR_BINS": 4, f"{HEAD}.DIR_LIMIT_OFFSET": 0.5, f"{HEAD}.DIR_OFFSET": 0.3},
    "few before suppression": {f"{NMS}.NMS_PRE_MAXSIZE": 20, f"{NMS}.NMS_THRESH": 0.01},
    "few after suppression": {f"{NMS}.NMS_POST_MAXSIZE": 7},
}
