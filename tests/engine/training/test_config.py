import re

import msgspec
import numpy as np
import pytest
import yaml

from engine.detector.config import load_config
from engine.detector.network import PointPillars
from engine.detector.pillars import make_pillars
from engine.structures.labels import Labels
from engine.training.config import ConfigOverrides, ConfigTemplate
from engine.training.settings_file import BUILT_IN_CONFIGS
from guards.errors import InputError
from guards.track import load_preset_tracks
from tests.engine.training import toys

LABELS = Labels.concatenate_labels([toys.make_frame(number)[1] for number in range(8)])


def complete_template(config, track, labels=LABELS, **overrides):
    return ConfigTemplate(config, track).complete_config(labels, ConfigOverrides(**overrides))


@pytest.mark.parametrize("name", BUILT_IN_CONFIGS)
@pytest.mark.parametrize("bounds", [(-40, -40, -8, 40, 40, 2), (0, -33.3, -3, 70.1, 40, 1)])
def test_built_in_configs_cover_range_and_never_reach_pillar_cap(track, name, bounds):
    config = complete_template(name, msgspec.structs.replace(track, point_range=bounds)).detector
    data, (columns, rows, _) = config.data_config, config.data_config.grid
    assert config.class_names == ("Person", "Car", "Van")
    assert (np.subtract(data.point_cloud_range, bounds) * [-1, -1, -1, 1, 1, 1] >= 0).all()
    cells = np.stack(np.meshgrid(range(columns), range(rows), [0]), axis=3).reshape(-1, 3)
    cell_centres = ((cells + 0.5) * data.voxels.voxel_size + data.point_cloud_range[:3]).astype(np.float32)
    for cap in (data.voxels.max_number_of_voxels.train, data.voxels.max_number_of_voxels.test):
        assert len(make_pillars(cell_centres, data, cap).points) == columns * rows


def test_full_config_matches_eccv_2026_network(reference_data):
    published = load_config(reference_data / "expected/pointpillars/full-size.yaml")
    sizes = [(name, 4.0) for name in published.class_names] + [("Truck", 9.0), ("Truck", 16.5)]
    labels = Labels.from_arrays(
        [(0, 0, 0, length, 2, 2, 0) for _, length in sizes * 9], [name for name, _ in sizes * 9]
    )
    config = complete_template("full", load_preset_tracks()["lumpi"], labels).detector
    assert sum(parameter.numel() for parameter in PointPillars(config).parameters()) == 5_041_416
    assert config.data_config.grid == published.data_config.grid


def test_completed_config_is_self_contained_and_keeps_anchors_unless_refitted(track, tmp_path):
    original = complete_template("cpu", track, epochs=7)
    (path := tmp_path / "config.yaml").write_text(original.text)
    larger_labels = Labels(LABELS.box * 2, LABELS.name, LABELS.actor)
    assert complete_template(path, track, larger_labels) == original
    assert original.training.optimization.num_epochs == 7
    refitted = complete_template(path, track, larger_labels, refit_anchors=True).detector
    assert refitted.model.dense_head.anchor_generator_config[1].anchor_sizes[0][0] == pytest.approx(
        8.8, abs=0.3
    )


def test_disabled_steps_are_removed_and_scalar_angle_becomes_symmetric_range(track, tmp_path):
    settings = toys.make_small_settings()
    steps = [{"NAME": "random_local_rotation"}, {"NAME": "random_world_rotation", "WORLD_ROT_ANGLE": 0.5}]
    settings["DATA_CONFIG"]["DATA_AUGMENTOR"] = {
        "DISABLE_AUG_LIST": ["random_local_rotation"],
        "AUG_CONFIG_LIST": steps,
    }
    config = complete_template(toys.write_config(tmp_path / "custom.yaml", settings), track).training
    assert [step.world_rot_angle for step in config.data_config.data_augmentor.aug_config_list] == [
        (-0.5, 0.5)
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("OPTIMIZATION:", "OPTIMISATION:", "OPTIMISATION is not a setting.*'OPTIMIZATION'"),
        ("NUM_EPOCHS", "NUM_EPOCH", "NUM_EPOCH is not a setting.*'NUM_EPOCHS'"),
        ("  LR: 0.006", "  lr: 0.006", "lr is not a setting.*'LR'"),
        ("  LR: 0.006", "LR: 0.006\nMORE:", "LR is not a setting of this section"),
        ("  LR: 0.006", "  LR: 0.006\n  LR: 0.001", "line [0-9]+: LR is given twice"),
        ("DATA_AUGMENTOR", "DATA_AUGMENTATION", "Did you mean 'DATA_AUGMENTOR'"),
        (
            "    AUG_CONFIG_LIST:",
            "    DISABLE_AUG_LIST: [gt-sampling]\n    AUG_CONFIG_LIST:",
            "mean 'gt_sampling'",
        ),
        ("    AUG_CONFIG_LIST:", "    AUG_LIST:", "AUG_LIST is not a supported setting"),
        ("adam_onecycle", "sgd", "OPTIMIZER is 'sgd', which is not supported"),
        ("LR: 0.006", "LR: -1", "OPTIMIZATION.LR has a wrong value"),
        ("random_world_flip", "random_local_flip", "'random_local_flip' is not supported.*DISABLE_AUG_LIST"),
        ("MATCH_HEIGHT: false", "MATCH_HEIGHT: true", "MATCH_HEIGHT is not supported"),
        ("POS_FRACTION: -1.0", "POS_FRACTION: 0.5", "POS_FRACTION has a wrong value"),
        ("SAMPLE_GROUPS: 5", "SAMPLE_GROUPS: ['Cra:5']", "gt_sampling names 'Cra'. Did you mean 'Car'"),
        ("SAMPLE_GROUPS: 5", "SAMPLE_GROUPS: 5, USE_ROAD_PLANE: true", "USE_ROAD_PLANE is not supported"),
        (
            "AUG_CONFIG_LIST:",
            "AUG_CONFIG_LIST:\n    - {NAME: random_world_flip, ALONG_AXIS_LIST: [x]}",
            "first",
        ),
        ("MODEL:", "CLASS_NAMES: &loop [*loop]\nMODEL:", "Remove that YAML alias"),
        ("  LR: 0.006", "  USE_AMP: true", "give --precision"),
        ("MODEL:", "CLASS_NAMES: [Car, Tram]\nMODEL:", "has no class Tram"),
        ("MODEL:", "CLASS_NAMES: [Car, Unknown]\nMODEL:", "of the class Unknown, so no anchor"),
        ("NAME: PointPillar\n", "NAME: CenterPoint\n", "CenterPoint"),
        ("VOXEL_SIZE: [0.3125, 0.3125]", "VOXEL_SIZE: 0.3", "VOXEL_SIZE has a wrong value"),
        ("VOXEL_SIZE: [0.3125, 0.3125]", "VOXEL_SIZE: [0.005, 0.005]", "give a grid of"),
    ],
)
def test_invalid_config_error_names_file_and_setting(track, tmp_path, old, new, message):
    (path := tmp_path / "custom.yaml").write_text(BUILT_IN_CONFIGS["cpu"].read_text().replace(old, new, 1))
    with pytest.raises(InputError, match=f"{re.escape(str(path))}.*{message}"):
        complete_template(path, track)


def test_scientific_notation_without_decimal_point_parses_as_float(track, tmp_path):
    (path := tmp_path / "custom.yaml").write_text(
        BUILT_IN_CONFIGS["cpu"].read_text().replace("LR: 0.006", "LR: 3e-3").replace("-0.3927", "-.4e0")
    )
    config = complete_template(path, track)
    assert config.training.optimization.lr == yaml.safe_load(config.text)["OPTIMIZATION"]["LR"] == 0.003


def test_config_inherits_from_built_in_base(track, tmp_path):
    (path := tmp_path / "custom.yaml").write_text("_BASE_CONFIG_: full\nOPTIMIZATION: {LR: 0.001}\n")
    config = complete_template(path, track)
    assert (config.training.optimization.lr, config.training.optimization.num_epochs) == (0.001, 40)
    assert config.detector == complete_template("full", track).detector
    assert "_BASE_CONFIG_" not in config.text


def test_misspelt_built_in_config_name_gets_suggestion(track):
    with pytest.raises(InputError, match="Did you mean 'full'"):
        ConfigTemplate("ful", track)


def test_inference_config_defaults_to_full_config_optimiser(reference_data):
    config = complete_template(
        reference_data / "expected/pointpillars/full-size.yaml", load_preset_tracks()["lumpi"]
    )
    assert (
        config.training.optimization
        == complete_template("full", load_preset_tracks()["lumpi"]).training.optimization
    )
    assert len(config.detector.model.dense_head.anchor_generator_config[2].anchor_sizes) == 3
