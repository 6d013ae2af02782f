import subprocess
import sys

import pytest
import yaml

from engine.detector.config import load_config, resolve_config
from guards.errors import InputError
from tests.engine.detector.variants import (
    ABSENT,
    ANCHORS,
    BACKBONE,
    ENCODING,
    HEAD,
    NMS,
    POST,
    RANGE,
    SINGLE,
    STEPS,
    VFE,
    VOXELS,
    make_edited_settings,
)

CODER = f"{HEAD}.TARGET_ASSIGNER_CONFIG.BOX_CODER"


def write_yaml(path, settings):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml.safe_dump(settings), encoding="utf-8")
    return path


def test_config_is_read_without_torch():
    code = "import sys, engine.detector.config; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("config_directory", ["pcdet/tools/cfgs/models", "pcdet/output/run", "elsewhere"])
def test_base_is_found_under_tools_and_merged_in(tmp_path, monkeypatch, config_directory):
    merged_settings, tools = make_edited_settings({}), tmp_path / "pcdet/tools"
    data = merged_settings["DATA_CONFIG"]
    base = {
        "_BASE_CONFIG_": "never/followed.yaml",
        "POINT_CLOUD_RANGE": data["POINT_CLOUD_RANGE"],
        "POINT_FEATURE_ENCODING": data["POINT_FEATURE_ENCODING"] | {"used_feature_list": ["x"]},
        "DATA_PROCESSOR": [{"NAME": "sample_points"}],
    }
    child = {
        "_BASE_CONFIG_": "cfgs/data.yaml",
        "POINT_FEATURE_ENCODING": {"used_feature_list": ["x", "y", "z"]},
        "DATA_PROCESSOR": data["DATA_PROCESSOR"],
    }
    base_path = write_yaml(tools / "cfgs/data.yaml", base)
    path = write_yaml(tmp_path / config_directory / "model.yaml", merged_settings | {"DATA_CONFIG": child})
    write_yaml(tmp_path / "decoy/cfgs/data.yaml", {})
    monkeypatch.chdir(tools if config_directory == "elsewhere" else tmp_path / "decoy")

    config, text = load_config(path), resolve_config(path)
    assert yaml.safe_load(text) == merged_settings
    base_path.unlink()
    path.write_text(text, encoding="utf-8")
    assert load_config(path) == config
    assert config.class_names == ("Car", "Truck", "Person")


def test_last_duplicate_key_wins_in_file_with_byte_order_mark(tmp_path):
    path = tmp_path / "model.yaml"
    path.write_text("CLASS_NAMES: [Bus]\n" + yaml.safe_dump(make_edited_settings({})), encoding="utf-8-sig")
    assert load_config(path).class_names == ("Car", "Truck", "Person")


def test_training_and_dataset_settings_are_ignored(tmp_path):
    extras = {"OPTIMIZATION": {"LR": 0.003}, "DATA_CONFIG.DATA_AUGMENTOR": {}, "MODEL.ROI_HEAD": None}
    baseline = load_config(write_yaml(tmp_path / "plain.yaml", make_edited_settings({})))
    assert load_config(write_yaml(tmp_path / "extras.yaml", make_edited_settings(extras))) == baseline


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "No such file"),
        (b"\x80\x02\x8a", "not UTF-8 YAML"),
        (b"a: [1", "not UTF-8 YAML"),
        (b"a: !!python/name:os.getcwd", "not UTF-8 YAML"),
        (b"", "no YAML mapping"),
        (b"a: &a {b: *a}", "contains itself"),
        (b"a: {_BASE_CONFIG_: cfgs/absent.yaml}", "cfgs/absent.yaml, is not under"),
        (b"_BASE_CONFIG_: [a.yaml]", "path of one YAML file"),
    ],
)
@pytest.mark.parametrize("read", [load_config, resolve_config])
def test_unreadable_config_is_rejected(tmp_path, read, contents, message):
    if contents is not None:
        (tmp_path / "model.yaml").write_bytes(contents)
    with pytest.raises(InputError, match=f"model.yaml.*{message}"):
        read(tmp_path / "model.yaml")


INVALID_EDITS = [
    ({"MODEL.NAME": "SECONDNet"}, "another model: MODEL.NAME is SECONDNet"),
    ({"CLASS_NAMES": ABSENT}, "the config lacks CLASS_NAMES"),
    ({f"{VFE}.USE_NORM": ABSENT}, "MODEL.VFE lacks USE_NORM"),
    ({f"{VFE}.USE_ABSOLUTE_XYZ": True}, "Did you mean USE_ABSLOTE_XYZ"),
    ({f"{VFE}.NUM_FILTERS": 8}, "MODEL.VFE.NUM_FILTERS has a wrong value. Expected `array`"),
    ({f"{POST}.SCORE_THRESH": float("nan")}, "SCORE_THRESH has a wrong value"),
    ({f"{VOXELS}.VOXEL_SIZE": [0, 1, 10]}, "VOXEL_SIZE.* has a wrong value"),
    ({f"{VFE}.NAME": "DynPillarVFE"}, "VFE.NAME is 'DynPillarVFE', which is not supported"),
    ({f"{STEPS}.1": {"NAME": "sample_points"}}, "'sample_points', which is not supported"),
    ({f"{NMS}.NMS_TYPE": "nms_normal_gpu"}, "NMS_TYPE is 'nms_normal_gpu'"),
    ({CODER: "PreviousResidualDecoder"}, "BOX_CODER is 'PreviousResidualDecoder'"),
    ({f"{CODER}_CONFIG": {"code_size": 9}}, "code_size is 9"),
    ({f"{CODER}_CONFIG": {"encode_angle_by_sincos": True}}, "encode_angle_by_sincos is not supported"),
    ({"MODEL.ROI_HEAD": {"NAME": "PVRCNNHead"}}, "ROI_HEAD is not supported"),
    ({f"{HEAD}.SEPARATE_REG_CONFIG": {"NUM_MIDDLE_CONV": 1}}, "SEPARATE_REG_CONFIG is not supported"),
    ({f"{HEAD}.RPN_HEAD_CFGS.0.LAYER_NUMS": [1]}, "LAYER_NUMS is not supported"),
    ({f"{HEAD}.RECTIFIER": 0.5}, "DENSE_HEAD.RECTIFIER is not a supported setting"),
    ({f"{HEAD}.CLASS_AGNOSTIC": True}, "CLASS_AGNOSTIC is not supported"),
    ({f"{POST}.OUTPUT_RAW_SCORE": True}, "OUTPUT_RAW_SCORE is not supported"),
    ({f"{VOXELS}.DOUBLE_FLIP": True}, "DOUBLE_FLIP is not supported"),
    ({f"{ENCODING}.filter_sweeps": True}, "filter_sweeps is not supported"),
    ({f"{ENCODING}.src_feature_list": ["y", "x", "z"]}, "must start with x, y, z"),
    ({f"{ENCODING}.used_feature_list": ["x", "y"]}, "each of x, y and z once"),
    ({f"{ENCODING}.used_feature_list": ["x", "y", "z", "ring"]}, "'ring', which src_feature_list lacks"),
    ({VOXELS: ABSENT}, "0 transform_points_to_voxels steps"),
    ({f"{VOXELS}.VOXEL_SIZE": [2.5, 2.5, 1]}, "grid of 32 x 32 x 10"),
    ({f"{VOXELS}.VOXEL_SIZE": [0.001, 0.001, 10]}, "grid of 80000 x 80000 x 1"),
    ({RANGE: [40, -40, -5, -40, 40, 5]}, "grid of -32 x 32 x 1"),
    ({"MODEL.MAP_TO_BEV.NUM_BEV_FEATURES": 64}, "NUM_BEV_FEATURES .* Set it to 8"),
    ({f"{VFE}.NUM_FILTERS": [7, 8]}, "odd width"),
    ({f"{BACKBONE}.UPSAMPLE_STRIDES": [1, 2, 2]}, "differ in length .*UPSAMPLE_STRIDES 3"),
    ({f"{BACKBONE}.UPSAMPLE_STRIDES": [1, 2.5]}, "fraction above 1"),
    ({f"{BACKBONE}.UPSAMPLE_STRIDES": [1, 4]}, "cannot be concatenated"),
    ({RANGE: [-40, -40, -5, 35, 40, 5]}, "grid of 30 x 32.* cannot be concatenated"),
    ({f"{ANCHORS}.2.feature_map_stride": 4}, "Person's feature_map_stride"),
    (
        {RANGE: [0, 0, -5, 5, 5, 5], f"{BACKBONE}.UPSAMPLE_STRIDES": [1, 1]},
        "under 2 cells",
    ),
    ({f"{HEAD}.USE_MULTIHEAD": False}, "USE_MULTIHEAD .* Set it to True"),
    (SINGLE | {f"{HEAD}.USE_MULTIHEAD": True}, "USE_MULTIHEAD .* Set it to False"),
    ({f"{NMS}.MULTI_CLASSES_NMS": False}, "MULTI_CLASSES_NMS .* Set it to True"),
    ({f"{HEAD}.SEPARATE_MULTIHEAD": False}, "MULTI_CLASSES_NMS .* Set it to False"),
    ({f"{HEAD}.NUM_DIR_BINS": ABSENT}, "needs NUM_DIR_BINS"),
    ({f"{HEAD}.DIR_OFFSET": ABSENT}, "needs DIR_OFFSET"),
    ({f"{HEAD}.DIR_LIMIT_OFFSET": ABSENT}, "needs DIR_LIMIT_OFFSET"),
    (SINGLE | {f"{ANCHORS}.0.anchor_bottom_heights": [-2, 0]}, "several anchor_bottom_heights"),
    (SINGLE | {f"{ANCHORS}.0.anchor_rotations": [0]}, "counts of anchor_rotations"),
    ({"CLASS_NAMES": ["Car", "Car", "Person"]}, "CLASS_NAMES repeats Car"),
    ({"CLASS_NAMES": ["Truck", "Car", "Person"]}, r"ANCHOR_GENERATOR_CONFIG lists \[Car, Truck, Person\]"),
    ({f"{HEAD}.RPN_HEAD_CFGS": [{"HEAD_CLS_NAME": ["Truck", "Car", "Person"]}]}, "RPN_HEAD_CFGS lists"),
]


@pytest.mark.parametrize(("edits", "message"), INVALID_EDITS, ids=[message for _, message in INVALID_EDITS])
def test_invalid_setting_error_names_setting(tmp_path, edits, message):
    with pytest.raises(InputError, match=f"model.yaml.*{message}"):
        load_config(write_yaml(tmp_path / "model.yaml", make_edited_settings(edits)))
