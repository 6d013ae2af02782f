import pickle

import numpy as np
import pytest

from engine.sampling.openpcdet import weigh_infos
from engine.sampling.sampler import RepeatFactorSampler
from engine.structures.sampling import Sampling
from guards.errors import GuardError, InputError
from tests.engine.sampling import scenes
from tests.oracles import sampling as oracle


def write_bin(path, cloud, columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.pad(cloud, [(0, 0), (0, columns - 3)], constant_values=0.5).tofile(path)


def write_kitti_entry(root, frame, cloud, labels):
    write_bin(root / f"training/velodyne/{frame}.bin", cloud, 4)
    annos = {"name": np.array([*labels.name, "DontCare", "DontCare"]), "gt_boxes_lidar": labels.box}
    return {
        "point_cloud": {"num_features": 4, "lidar_idx": frame},
        "calib": {"P2": np.eye(4)},
        "annos": annos,
    }


def write_nuscenes_entry(root, frame, cloud, labels):
    write_bin(root / (path := f"samples/LIDAR_TOP/{frame}.pcd.bin"), cloud, 5)
    boxes = np.pad([np.ones(7), *labels.box], [(0, 0), (0, 2)], constant_values=np.nan)
    return {
        "lidar_path": path,
        "sweeps": [],
        "gt_boxes": boxes,
        "gt_names": np.array(["ignore", *labels.name]),
    }


def write_custom_entry(root, frame, cloud, labels):
    (root / "points").mkdir(parents=True, exist_ok=True)
    np.save(root / f"points/{frame}.npy", cloud)
    annos = {"name": np.array(labels.name.tolist()), "gt_boxes_lidar": np.array(labels.box.tolist())}
    return {"point_cloud": {"num_features": 3, "lidar_idx": frame}, "annos": annos}


def write_pickle(path, value):
    path.write_bytes(pickle.dumps(value))
    return path


def write_infos(root, layout=write_custom_entry):
    """Write frames with descending ids, so that a reader that sorts them fails."""
    entries = [layout(root, f"{9 - index:06d}", *frame) for index, frame in enumerate(scenes.make_frames())]
    return write_pickle(root / "infos.pkl", entries)


@pytest.mark.parametrize("layout", [write_kitti_entry, write_nuscenes_entry, write_custom_entry])
def test_layout_matches_oracle_in_file_order(tmp_path, expected, layout):
    assert weigh_infos(write_infos(tmp_path, layout)).probabilities == pytest.approx(expected, rel=1e-9)


def test_sampler_from_infos_uses_only_listed_classes(tmp_path):
    frames = [[name for name in names if name != "Person"] for names in scenes.FRAME_CLASS_NAMES]
    shard = {"seed": 3, "num_replicas": 2, "rank": 1, "num_samples": 500}
    sampler = RepeatFactorSampler.from_infos(
        write_infos(tmp_path), Sampling("e-irfs"), classes=["Car", "Van"], **shard
    )
    assert list(sampler) == list(
        RepeatFactorSampler(oracle.compute_frame_probabilities(frames, "e-irfs"), **shard)
    )


def test_missing_class_gets_suggestion(tmp_path):
    infos = write_infos(tmp_path)
    assert "no 'van'. Did you mean 'Van'?" in weigh_infos(infos, classes=["Car", "van"]).table.notes[-1]
    with pytest.raises(InputError, match="Did you mean 'Car'"):
        weigh_infos(infos, classes="car")


def test_cache_is_invalidated_by_cloud_and_class_changes(tmp_path, geometry_calls):
    infos = write_infos(tmp_path)
    first = weigh_infos(infos).table
    assert (weigh_infos(infos).table, len(geometry_calls)) == (first, 1)
    assert len(weigh_infos(infos, classes=["Van", "Car"]).table.rows) == 2
    np.save(tmp_path / "points/000009.npy", scenes.make_frames()[0][0][::2])
    assert weigh_infos(infos).table.rows[0].mean_points < first.rows[0].mean_points
    assert len(list((tmp_path / "user-cache/urbantwin-engine").iterdir())) == 3


def test_command_runs_without_workspace_and_reads_clouds_from_root(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_infos(tmp_path / "kitti", write_kitti_entry).rename("moved.pkl")
    stderr = cli("sampling", "--infos", "moved.pkl", status=1).stderr
    assert "moved.pkl lists the cloud training/velodyne/000009.bin" in stderr
    assert cli("sampling", "--infos", "moved.pkl", "--sampler", "irfs", "--json")["frames"] == 7
    table = cli("sampling", "--infos", "moved.pkl", "--root", "kitti", "--class", "Van", "--json")
    assert [(row["name"], row["geometry_score"]) for row in table["rows"]] == [("Van", 0)]


def test_gate_rejects_forbidden_id_when_no_cloud_is_read(workspace_fixture, cli):
    entry = write_custom_entry(
        workspace_fixture.directory, workspace_fixture.ws.track.test_ids[0], *scenes.make_frames()[0]
    )
    arguments = (
        "-C",
        workspace_fixture.ws.root,
        "sampling",
        "--infos",
        write_pickle(workspace_fixture.make_path(".pkl"), [entry]),
    )
    stderr = cli(*arguments, "--sampler", "rfs", status=1).stderr
    assert "forbidden test frame" in stderr
    assert "--synthetic" in stderr
    assert cli(*arguments, "--synthetic", "--json")["frames"] == 1


@pytest.mark.parametrize("synthetic", [False, True])
def test_gate_rejects_renamed_test_cloud(workspace_fixture, synthetic):
    cloud = np.fromfile(sorted((workspace_fixture.directory / "kit").rglob("*.bin"))[0], "<f4").reshape(-1, 3)
    infos = write_pickle(
        workspace_fixture.make_path(".pkl"),
        [write_custom_entry(workspace_fixture.directory, "005000", cloud, scenes.make_labels(["Car"]))],
    )
    assert weigh_infos(infos).table.frames == 1
    with pytest.raises(GuardError, match="cop"):
        weigh_infos(infos, workspace=workspace_fixture.ws, synthetic=synthetic)


def make_infos(names, boxes):
    return [{"lidar_path": "a.bin", "gt_names": names, "gt_boxes": boxes}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"Car": []}, "no list of frames"),
        ([], "no list of frames"),
        ([3], "entry 0 .* not a mapping"),
        ([{"frame_id": "1"}], "has no 'point_cloud'"),
        ([{"point_cloud": {"lidar_idx": "1"}}], "has no 'annos'"),
        ([{"point_cloud": None}], "not usable"),
        (make_infos(["car", "bus"], np.ones((1, 9))), "2 names"),
        (make_infos(["car"], np.ones((1, 6))), "row of 7"),
        (make_infos(None, None), "row of 7"),
        (make_infos(["car"], np.zeros((1, 7))), "size"),
        (make_infos(["car"], np.full((1, 7), np.nan)), "not finite"),
        ([Sampling()], "not plain data"),
    ],
)
def test_invalid_infos_error_names_file_and_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=f"bad.pkl.*{message}"):
        weigh_infos(write_pickle(tmp_path / "bad.pkl", content))
