import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch

from engine import api
from engine.detector.checkpoint import read_checkpoint
from engine.structures.labels import Labels
from engine.training.samples import SampleBuilder
from tests.engine.training import toys
from tests.support import toy

RECIPE = '[other_classes]\nsource = "net"\n[frames]\nsource = "twin"\n'


def read_weight_bytes(train_result):
    return b"".join(
        tensor.numpy().tobytes() for tensor in read_checkpoint(Path(train_result.checkpoint))[1].values()
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"precision": "mixed"},
        pytest.param({"device": "cuda"}, marks=pytest.mark.cuda),
        pytest.param({"device": "cuda", "precision": "float32"}, marks=pytest.mark.cuda),
    ],
)
def test_trained_detector_finds_cars_in_unseen_frames(workspace_fixture, train, options):
    unseen = toys.write_dataset(workspace_fixture.directory / "unseen", map(toys.make_frame, range(100, 108)))
    api.import_synthetic(workspace_fixture.ws, unseen, "unseen")
    first, *_, last = train(
        val="unseen", epochs=6, batch_size=2, datasets=import_extra_dataset(workspace_fixture), **options
    ).epochs
    assert last.losses["total"] < 0.7 * first.losses["total"]
    assert last.validation["AP_3d_0.5_R40_Car"] > 0.6


def import_extra_dataset(workspace_fixture):
    directory = toys.write_dataset(workspace_fixture.directory / "more", map(toys.make_frame, range(16, 70)))
    api.import_synthetic(workspace_fixture.ws, directory, "more")
    return ["town", "more"]


def test_ledger_records_data_sampler_config_and_seed_of_checkpoints(workspace_fixture, cli):
    options = (
        "--config",
        workspace_fixture.directory / "small.yaml",
        "--sampler",
        "e-irfs",
        "--alpha",
        3,
        "--seed",
        5,
    )
    result = cli("-C", workspace_fixture.ws.root, "train", "town", "--name", "a/b", *options, "--json")
    directory = Path(result["checkpoint"]).parent
    assert directory.parent == workspace_fixture.ws.root / "runs"
    assert Path(result["curves"]).read_bytes().startswith(b"\x89PNG")
    api.import_detector(workspace_fixture.ws, directory / "epoch_1.pth", result["config"], "early")

    rows = workspace_fixture.run_sql("SELECT details FROM sources WHERE kind = 'detector' ORDER BY id")
    last_epoch, first_epoch = (row["details"] for row in rows)
    assert (last_epoch["training"]["epoch"], first_epoch["training"]["epoch"]) == (2, 1)
    plan = last_epoch["training"]["plan"]
    assert plan == first_epoch["training"]["plan"] == result["plan"]
    assert plan["datasets"] == [["town", api.show_dataset(workspace_fixture.ws, "town").digest]]
    assert (plan["sampler"]["method"], plan["sampler"]["alpha"], plan["seed"]) == ("e-irfs", 3, 5)
    files = ("config.yaml", "epoch_1.pth", "epoch_2.pth")
    digests = [hashlib.sha256((directory / name).read_bytes()).hexdigest() for name in files]
    assert digests == [plan["config"], *(epoch["checkpoint"] for epoch in last_epoch["epochs"])]
    assert api.check(workspace_fixture.ws).ok


def test_seed_determines_weights(train):
    first, repeated, other = (
        train(name, seed=seed, epochs=1) for name, seed in (("a", 1), ("b", 1), ("c", 2))
    )
    assert read_weight_bytes(first) == read_weight_bytes(repeated) != read_weight_bytes(other)


def test_sampler_selects_training_frames_and_excludes_held_out_frames(train, monkeypatch):
    frame_indices, build_sample = [], SampleBuilder.__call__
    monkeypatch.setattr(
        SampleBuilder,
        "__call__",
        lambda self, n, draw: frame_indices.append(n) or build_sample(self, n, draw),
    )
    train("plain", sampling="uniform", epochs=1)
    assert sorted(frame_indices) == list(range(15))
    frame_indices.clear()
    train("skewed", sampling=api.Sampling(alpha=100), epochs=1)
    assert (len(frame_indices), set(frame_indices)) == (15, {0, 4, 8, 12})  # the frames with a Van


def test_finished_run_is_not_retrained_and_used_name_is_rejected_before_training(workspace_fixture, train):
    first = train()
    Path(first.checkpoint).unlink()
    repeated = train()
    assert (repeated.epochs, "already been trained" in " ".join(repeated.notes)) == (first.epochs, True)
    assert hashlib.sha256(Path(repeated.checkpoint).read_bytes()).hexdigest() == first.epochs[-1].checkpoint
    for name, options in (("net", {"seed": 1}), ("model", {})):
        with pytest.raises(api.Refusal, match=f"already called '{name}'"):
            train(name, **options)
    assert [path.name for path in (workspace_fixture.ws.root / "runs").iterdir()] == ["net"]


def test_real_dataset_is_rejected_for_training_and_logged_for_validation(workspace_fixture, train):
    directory = toys.write_dataset(
        workspace_fixture.directory / "street", map(toys.make_frame, range(200, 203))
    )
    for old_name, new_name in (("pcd", "points"), ("lbl", "labels")):
        (directory / old_name).rename(directory / new_name)
    api.import_real(workspace_fixture.ws, directory, "street")
    for datasets in ("street", ["town", "street"]):
        with pytest.raises(api.GuardError, match="'street' is real"):
            train(datasets=datasets)
    assert not (workspace_fixture.ws.root / "runs").exists()
    train(val="street", epochs=1)
    accesses = workspace_fixture.run_sql(
        "SELECT DISTINCT purpose, frame FROM frame_accesses WHERE purpose IN ('training', 'validation')"
    )
    assert sorted((row["purpose"], row["frame"]) for row in accesses) == [
        ("validation", f"00000{n}") for n in range(3)
    ]


def import_frame_as_real(workspace_fixture, frame_index):
    api.import_real(
        workspace_fixture.ws,
        toy.write_clouds(workspace_fixture.directory / "exposed", [toys.make_frame(frame_index)[0]]),
        "exposed",
    )


def test_dataset_with_one_real_frame_is_rejected_before_training(workspace_fixture, train):
    import_frame_as_real(workspace_fixture, 7)
    with pytest.raises(api.GuardError, match="Frame 000007 of source 'town' is not synthetic"):
        train(sampling=api.Sampling("uniform"))
    assert not (workspace_fixture.ws.root / "runs").exists()


def test_detections_rejected_when_training_data_is_later_found_real(workspace_fixture, train):
    train_result = train(epochs=1)
    workspace_fixture.build_recipe(RECIPE, name="v1")
    workspace_fixture.build_recipe(
        '[classes.Car]\nsource = "v1"\nstages = [{ op = "resize", dz = 0.1 }]\n'
        + RECIPE.replace("net", "model"),
        name="v2",
    )
    import_frame_as_real(workspace_fixture, 7)
    donor = '[classes.Car]\nsource = "model"\nstages = [{ op = "append", donor = "net/Van" }]\n'
    for recipe in (RECIPE, 'base = "v1"', 'base = "v2"', donor + RECIPE.replace("net", "model")):
        with pytest.raises(api.GuardError, match="training data that holds real points"):
            workspace_fixture.build_recipe(recipe)
    clouds, out = (
        toy.write_clouds(workspace_fixture.directory / "clouds", [toy.make_cloud(5)]),
        workspace_fixture.directory / "out",
    )
    for operation in (
        lambda: api.export_detector(workspace_fixture.ws, "net", out),
        lambda: api.detect(
            clouds, train_result.config, train_result.checkpoint, out, workspace=workspace_fixture.ws
        ),
    ):
        with pytest.raises(api.GuardError, match="training data that holds real points"):
            operation()
    assert workspace_fixture.build_recipe().parts["Car"].size > 0


def test_detections_rejected_when_training_data_derives_from_forbidden_frames(workspace_fixture, train):
    api.import_real(
        workspace_fixture.ws,
        toy.write_clouds(workspace_fixture.directory / "near", {"000950": toy.make_cloud(950)}),
        "near",
    )
    made_from = {"real:near": api.show_dataset(workspace_fixture.ws, "near").digest}
    directory = toys.write_dataset(workspace_fixture.directory / "shaped", map(toys.make_frame, range(4)))
    provenance = {"name": "shaped", "kind": "synthetic", "simulated": True, "disclosure": ["Sizes."]}
    (directory / "provenance.json").write_text(json.dumps({"frames": provenance | {"made_from": made_from}}))
    api.import_synthetic(workspace_fixture.ws, directory, "shaped")
    train(datasets="shaped", epochs=1)
    workspace_fixture.build_recipe(RECIPE, name="v1")
    config = workspace_fixture.ws.root / "engine.toml"
    config.write_text(config.read_text().replace("margin = 20", "margin = 60"))
    for operation in (
        lambda: workspace_fixture.build_recipe(RECIPE),
        lambda: workspace_fixture.build_recipe('base = "v1"'),
        lambda: train("b", "shaped"),
    ):
        with pytest.raises(api.GuardError, match="000950 is 50 from the forbidden frame"):
            operation()


def test_checkpoint_rejects_changed_anchors_and_accepts_changed_threshold(workspace_fixture, train):
    train_result = train(epochs=1)
    text, edited = Path(train_result.config).read_text(), workspace_fixture.make_path(".yaml")
    edited.write_text(text.replace("SCORE_THRESH: 0.1", "SCORE_THRESH: 0.02"))
    assert api.import_detector(workspace_fixture.ws, train_result.checkpoint, edited, "low-threshold").new
    edited.write_text(text.replace("anchor_bottom_heights: [-2.0]", "anchor_bottom_heights: [-1.0]"))
    with pytest.raises(api.InputError, match="trained with other classes, range, voxel size or anchors"):
        api.import_detector(workspace_fixture.ws, train_result.checkpoint, edited, "wrong")


@pytest.mark.parametrize(("rate", "batch_size", "cause"), [(1e9, 2, "its loss is"), (1e6, 99, "it gives")])
def test_diverged_run_raises_and_records_no_detector(workspace_fixture, train, rate, batch_size, cause):
    settings = toys.make_small_settings()
    settings["OPTIMIZATION"]["LR"] = rate
    with pytest.raises(api.InputError, match=f"diverged at step .*{cause}"):
        train(
            config=toys.write_config(workspace_fixture.make_path(".yaml"), settings),
            batch_size=batch_size,
            epochs=1,
        )
    assert workspace_fixture.run_sql("SELECT name FROM sources WHERE kind = 'detector'") == []


def test_out_of_range_or_empty_labels_raise_or_add_note(workspace_fixture, train):
    settings = toys.make_small_settings()
    settings["DATA_CONFIG"]["POINT_CLOUD_RANGE"] = [20, 20, -5, 36, 36, 5]
    with pytest.raises(api.InputError, match=r"No training frame.*within the range \[20"):
        train(config=toys.write_config(workspace_fixture.make_path(".yaml"), settings))
    for name, first_raised_index in (("all", 0), ("most", 1)):
        frames = list(map(toys.make_frame, range(50, 54)))
        for _, labels in frames:
            labels.box[first_raised_index:, 2] += 4
        api.import_synthetic(
            workspace_fixture.ws, toys.write_dataset(workspace_fixture.directory / name, frames), name
        )
    with pytest.raises(api.InputError, match="no label holds a point"):
        train(datasets="all")
    assert not (workspace_fixture.ws.root / "runs").exists()
    assert "Only about 19% of the labels of 'most' hold a point" in " ".join(train(datasets="most").notes)


def test_superseded_run_is_recorded_again_when_last_checkpoint_is_missing(workspace_fixture, train):
    first = train()
    api.supersede(workspace_fixture.ws, "source", "net", "a mistake")
    Path(first.checkpoint).unlink()
    assert train().epochs == first.epochs


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"datasets": "twin"}, "'twin' has no labels"),
        ({"datasets": "towne"}, "Did you mean 'town'"),
        ({"datasets": ["town", "town"]}, "each once"),
        ({"val": "town"}, "another for --val"),
        ({"val": "real"}, "'real' has no labels"),
        ({"drop": ["Car", "Van", "Person"]}, "No training frame of town has a label"),
        ({"epochs": 0}, "--epochs cannot be 0"),
        ({"seed": -1}, "--seed cannot be -1"),
        ({"precision": "half"}, "not a precision"),
    ],
)
def test_invalid_arguments_are_rejected_before_training(workspace_fixture, train, options, cause):
    with pytest.raises(api.InputError, match=cause):
        train(**options)
    assert not (workspace_fixture.ws.root / "runs").exists()


def test_frames_without_labels_or_points_in_range_are_kept_for_training(workspace_fixture, train):
    out_of_range = np.float32([[90, 90, 0], [91, 90, 0]])
    frames = [
        (out_of_range, Labels.from_arrays()),
        (toys.make_frame(1)[0], Labels.from_arrays()),
        *map(toys.make_frame, range(2, 5)),
    ]
    api.import_synthetic(
        workspace_fixture.ws, toys.write_dataset(workspace_fixture.directory / "odd", frames), "odd"
    )
    train_result = train(datasets="odd", batch_size=1, epochs=1)
    assert (train_result.classes.frames, np.isfinite(train_result.epochs[0].losses["total"])) == (4, True)


def test_datasets_with_different_column_counts_combine_unless_used_column_is_missing(
    workspace_fixture, train
):
    wide = [
        (np.pad(cloud, ((0, 0), (0, 1))), labels) for cloud, labels in map(toys.make_frame, range(20, 24))
    ]
    api.import_synthetic(
        workspace_fixture.ws, toys.write_dataset(workspace_fixture.directory / "wide", wide), "wide"
    )
    assert train(datasets=["town", "wide"], epochs=1).classes.frames == 18
    settings = toys.make_small_settings()
    settings["DATA_CONFIG"]["POINT_FEATURE_ENCODING"] |= {
        f"{key}_feature_list": ["x", "y", "z", "intensity"] for key in ("src", "used")
    }
    with pytest.raises(api.InputError, match="clouds of 'town' lack intensity"):
        train(
            "intensity",
            ["town", "wide"],
            config=toys.write_config(workspace_fixture.make_path(".yaml"), settings),
        )


def test_validation_scores_missing_class_as_zero_and_its_frames_are_excluded_from_training(
    workspace_fixture, train
):
    api.split_dataset(workspace_fixture.ws, "town", "vans", every=4)
    settings = toys.make_small_settings() | {"CLASS_NAMES": ["Car", "Person"]}
    train_result = train(
        val="vans", config=toys.write_config(workspace_fixture.make_path(".yaml"), settings), epochs=8
    )
    mean, *classes = train_result.epochs[-1].validation.values()
    assert train_result.epochs[-1].validation["AP_3d_0.5_R40_Van"] == 0
    assert 0 < mean == pytest.approx(sum(classes) / 3)
    assert train_result.classes.frames == 12


def test_cached_geometry_does_not_bypass_gate(workspace_fixture):
    api.weigh_datasets(workspace_fixture.ws, "town")
    import_frame_as_real(workspace_fixture, 7)
    with pytest.raises(api.GuardError, match="not synthetic"):
        api.weigh_datasets(workspace_fixture.ws, "town")


@pytest.mark.parametrize("case", ["no real frame", "other frame missing", "rejected frame missing"])
def test_missing_training_files_add_note_and_do_not_hide_real_frames(workspace_fixture, train, case):
    directory = toys.write_dataset(workspace_fixture.directory / "large", map(toys.make_frame, range(30, 36)))
    api.import_synthetic(workspace_fixture.ws, directory, "large", in_place=True)
    train(datasets="large", epochs=1)
    import_frame_as_real(workspace_fixture, 99 if case == "no real frame" else 33)
    if case == "rejected frame missing":
        with pytest.raises(api.GuardError):
            workspace_fixture.build_recipe(RECIPE)
        api.import_real(
            workspace_fixture.ws,
            toy.write_clouds(workspace_fixture.directory / "later", [toy.make_cloud(77)]),
            "later",
        )
    (directory / "pcd" / ("000003.npy" if case == "rejected frame missing" else "000000.npy")).unlink()
    if case == "no real frame":
        assert "could not be checked" in " ".join(workspace_fixture.build_recipe(RECIPE).notes)
    else:
        with pytest.raises(api.GuardError, match="Frame 000003 of source 'large' is not synthetic"):
            workspace_fixture.build_recipe(RECIPE)


def test_clean_detector_is_not_rejected_through_shared_empty_component(workspace_fixture, train):
    api.import_synthetic(
        workspace_fixture.ws,
        toys.write_dataset(workspace_fixture.directory / "b", map(toys.make_frame, range(40, 44))),
        "b",
    )
    train(epochs=1)
    assert workspace_fixture.build_recipe(RECIPE, name="v1").parts["Unknown"].size == 0
    import_frame_as_real(workspace_fixture, 7)
    train("clean", "b", epochs=1)
    workspace_fixture.build_recipe(RECIPE.replace("net", "clean"), name="v2")
    assert workspace_fixture.build_recipe('base = "v2"').changed == []


def test_superseded_rejection_stays_lifted_when_stored_frames_are_missing(workspace_fixture, train):
    directory = toys.write_dataset(workspace_fixture.directory / "kept", map(toys.make_frame, range(60, 64)))
    api.import_synthetic(workspace_fixture.ws, directory, "kept", in_place=False)
    train(datasets="kept", epochs=1)
    import_frame_as_real(workspace_fixture, 61)
    with pytest.raises(api.GuardError):
        workspace_fixture.build_recipe(RECIPE)
    for kind in ("source", "fingerprints"):
        api.supersede(workspace_fixture.ws, kind, "exposed", "it was synthetic")
    api.import_real(
        workspace_fixture.ws,
        toy.write_clouds(workspace_fixture.directory / "later", [toy.make_cloud(77)]),
        "later",
    )
    (
        workspace_fixture.ws.store.root
        / (hashlib.sha256((directory / "pcd/000001.npy").read_bytes()).hexdigest() + ".npy")
    ).unlink()
    assert "could not be checked" in " ".join(workspace_fixture.build_recipe(RECIPE).notes)


def test_gpu_out_of_memory_error_suggests_batch_size(train, monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("engine.training.trainer.Trainer.train_step", raise_out_of_memory)
    with pytest.raises(api.InputError, match=r"out of memory at batch size 2.*--batch-size"):
        train()
