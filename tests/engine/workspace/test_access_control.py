"""The gate's behaviour in each command that reads a frame."""

import numpy as np
import pytest

from engine import api
from tests.support import toy
from tests.support.workspace import MINIMAL_RECIPE, WorkspaceFixture, make_scores

ALIGNED = MINIMAL_RECIPE + 'stages = [{ op = "affine", reference = "real" }]'
PERTURBED_TEST_CLOUD = np.random.default_rng(0).permutation(toy.make_kit_cloud("001100"))[:700]


def count_accesses(workspace_fixture, condition="true"):
    rows = workspace_fixture.run_sql(
        f"SELECT purpose, allowed, count(*) AS n FROM frame_accesses WHERE {condition} GROUP BY ALL"
    )
    return {(row["purpose"], row["allowed"]): row["n"] for row in rows}


def test_forbidden_frames_are_refused_or_skipped_and_counted(workspace_fixture):
    clouds = {
        "000010": toy.make_cloud(1),
        "000011": PERTURBED_TEST_CLOUD,
        "001500": toy.make_cloud(2),
        "001519": toy.make_cloud(3),
    }
    directory = toy.write_clouds(workspace_fixture.directory / "mixed", clouds)
    with pytest.raises(api.GuardError, match=r"is the forbidden frame 001500.*--skip-forbidden"):
        api.import_real(workspace_fixture.ws, directory, "mixed")
    assert count_accesses(workspace_fixture, "origin LIKE '%mixed'") == {
        ("import", False): 1
    }  # before any frame was read
    with pytest.raises(api.GuardError, match=r"copy of the forbidden frame 001100.*--skip-forbidden"):
        api.import_real(
            workspace_fixture.ws,
            toy.write_clouds(workspace_fixture.directory / "copy", {"000011": PERTURBED_TEST_CLOUD}),
            "mixed",
        )
    assert workspace_fixture.count_rows("sources") == 4
    assert api.import_real(workspace_fixture.ws, directory, "mixed", skip_forbidden=True).counts == {
        "frames": 1,
        "points": 2000,
        "left_out": 3,
    }
    assert count_accesses(workspace_fixture, "origin LIKE '%mixed'") == {
        ("import", True): 1,
        ("import", False): 4,
    }
    stored = {path.read_bytes() for path in workspace_fixture.ws.store.root.iterdir()}
    assert [name for name, points in clouds.items() if points.tobytes() in stored] == ["000010"]


@pytest.mark.parametrize(("name", "message"), [("copy", "cannot be read as"), ("001500", "All 1 frames")])
def test_skip_forbidden_raises_for_unparsable_id_or_empty_result(workspace_fixture, name, message):
    directory = toy.write_clouds(workspace_fixture.directory / "odd", {name: toy.make_cloud(1)})
    with pytest.raises(api.GuardError, match=message):
        api.import_real(workspace_fixture.ws, directory, "odd", skip_forbidden=True)


def test_build_logs_read_purposes(workspace_fixture):
    workspace_fixture.build_recipe(
        ALIGNED + '\n[classes.Car]\nsource = "model"\nstages = [{ op = "rerank", beta = 1 }]'
    )
    logged = count_accesses(workspace_fixture)
    assert (logged["alignment", True], logged["post-processing", True]) == (3, 4)


@pytest.mark.parametrize(
    "real", [PERTURBED_TEST_CLOUD, toy.make_cloud([8, 1])], ids=["a test cloud", "an allowed frame"]
)
def test_real_points_are_rejected_as_synthetic(workspace_fixture, real):
    frames = [*toy.make_synthetic_frames(frame_count=2), np.concatenate([toy.make_cloud(4), real[:100]])]
    with pytest.raises(api.GuardError, match=r"0003\.bin is not synthetic"):
        api.import_synthetic(
            workspace_fixture.ws, toy.write_clouds(workspace_fixture.directory / "fake", frames), "fake"
        )
    path = toy.write_zip(workspace_fixture.make_path(".zip"), toy.make_zip_members(frames=frames))
    with pytest.raises(api.GuardError, match="is not synthetic"):
        api.import_submission(workspace_fixture.ws, path, "fake")
    assert [problem.code for problem in api.validate(path, workspace=workspace_fixture.ws).problems] == [
        "real-points"
    ]
    assert api.validate(path, kit=workspace_fixture.directory / "kit").valid == (
        real is not PERTURBED_TEST_CLOUD
    )


def test_builds_are_refused_once_their_frames_are_imported_as_real(workspace_fixture):
    realign = 'frames.stages = [{ op = "affine", reference = "real", again = true }]'
    workspace_fixture.import_submission("imported")
    workspace_fixture.build_recipe(ALIGNED, name="aligned")
    workspace_fixture.build_recipe(f'base = "imported"\n{realign}', name="child")
    workspace_fixture.build_recipe(f'base = "child"\n{realign}', name="grandchild")
    api.import_real(workspace_fixture.ws, workspace_fixture.directory / "twin", "it-was-real")
    base_recipes = [f'base = "{name}"' for name in ("imported", "aligned", "child", "grandchild")]
    for recipe in (ALIGNED, *base_recipes, f"{base_recipes[0]}\n{realign}"):
        with pytest.raises(api.GuardError, match="is not synthetic"):
            workspace_fixture.build_recipe(recipe)


def test_superseded_source_stays_real_until_its_fingerprints_are_superseded(workspace_fixture):
    api.supersede(workspace_fixture.ws, "source", "real", "the wrong name")
    with pytest.raises(api.GuardError, match="is not synthetic"):
        api.import_synthetic(workspace_fixture.ws, workspace_fixture.directory / "real", "simulated")
    api.supersede(workspace_fixture.ws, "fingerprints", "real", "they were simulated all along")
    assert api.import_synthetic(workspace_fixture.ws, workspace_fixture.directory / "real", "simulated").new


def test_final_skips_contaminated_frames_and_keeps_their_classes(workspace_fixture):
    workspace_fixture.record_scores(
        workspace_fixture.build_recipe(ALIGNED, name="tainted").name, make_scores()
    )
    api.record(
        workspace_fixture.ws,
        workspace_fixture.build_recipe('base = "tainted"\nframes.source = "twin"', name="clean").name,
        {"realism": 0.8},
    )
    workspace_fixture.build_recipe(
        'base = "tainted"\nframes.stages = [{ op = "crop" }, { op = "thin", max_points = 99 }]', name="child"
    )
    with pytest.raises(api.GuardError):
        api.fingerprint_forbidden(
            workspace_fixture.ws,
            toy.write_clouds(workspace_fixture.directory / "raw", {"001600": toy.make_cloud([8, 2])}),
        )
    built = api.build(workspace_fixture.ws, "final", exact=True)
    assert (built.parts["frames"].source, built.parts["Car"].source) == ("clean", "tainted")
    assert any("frames of 'tainted' was skipped" in note for note in built.notes)
    with pytest.raises(api.GuardError, match="frames of 'child' were fitted on source 'real'"):
        workspace_fixture.build_recipe('base = "child"')


def test_audit_self_test_fails_when_hash_function_changes(workspace_fixture, monkeypatch):
    assert api.audit(workspace_fixture.ws).self_tested == 2
    monkeypatch.setattr("guards.fingerprints.mix_bits", lambda value: value)
    with pytest.raises(api.GuardError, match="self-test"):
        api.audit(workspace_fixture.ws)


def test_raw_sequence_covers_every_forbidden_frame_and_stores_no_points(tmp_path):
    workspace_fixture = WorkspaceFixture.create(tmp_path, clouds=False)
    assert api.audit(workspace_fixture.ws).coverage.covered == 0
    raw = {frame: toy.make_cloud(int(frame), 9000) for frame in [*toy.FORBIDDEN_IDS, "000500"]}
    result = api.fingerprint_forbidden(
        workspace_fixture.ws, toy.write_clouds(tmp_path / "raw/lidar", raw).parent
    )
    assert (result.coverage.covered, result.sources) == (6, ["real"])
    assert count_accesses(workspace_fixture, "origin LIKE '%raw'") == {("fingerprinting", True): 6}
    assert not any(
        raw["001600"][0].tobytes() in path.read_bytes() for path in workspace_fixture.ws.store.root.iterdir()
    )
    logged = workspace_fixture.run_sql(
        "SELECT result FROM guard_checks WHERE guard = 'fingerprint coverage' ORDER BY created_at"
    )
    assert ["0 of the 6" in logged[0]["result"], "6 of the 6" in logged[-1]["result"]] == [True, True]
    with pytest.raises(api.GuardError, match="copy of the forbidden frame 001600"):
        api.import_real(
            workspace_fixture.ws, toy.write_clouds(tmp_path / "renamed", [raw["001600"][::4]]), "renamed"
        )


@pytest.mark.parametrize("discovery", ["fingerprints", "margin"])
def test_later_refusal_of_reference_blocks_measured_frames(workspace_fixture, discovery):
    workspace_fixture.record_scores(workspace_fixture.build_recipe(ALIGNED).name, make_scores())
    api.build(workspace_fixture.ws, "final")
    if discovery == "fingerprints":
        raw = toy.write_clouds(workspace_fixture.directory / "raw", {"001600": toy.make_cloud([8, 2])})
        with pytest.raises(api.GuardError, match="source 'real': 0003 is a copy"):
            api.fingerprint_forbidden(workspace_fixture.ws, raw)
    else:
        config = workspace_fixture.ws.root / "engine.toml"
        config.write_text(config.read_text().replace("margin = 20", "margin = 998"))
    with pytest.raises(api.GuardError, match="source 'real'"):
        workspace_fixture.build_recipe(ALIGNED)
    with pytest.raises(api.GuardError, match="source 'real'"):
        api.build(workspace_fixture.ws, "final")


def test_standalone_commands_use_the_gate_only_inside_a_workspace(workspace_fixture, cli, monkeypatch):
    test_cloud = workspace_fixture.directory / "kit/detection_test_frames/001000.bin"
    truth = toy.write_json(workspace_fixture.make_path(".json"), toy.make_ground_truth())
    score = ("score", "--track", workspace_fixture.directory / "kit")
    detection = (*score, "--predictions", workspace_fixture.directory / "model.json", "--truth", truth)
    realism = (
        *score,
        "--synthetic",
        workspace_fixture.directory / "twin",
        "--reference",
        toy.write_clouds(workspace_fixture.directory / "ref", [PERTURBED_TEST_CLOUD]),
    )
    monkeypatch.chdir(workspace_fixture.directory)
    assert cli("inspect", test_cloud, "--json")["points"] == len(toy.make_kit_cloud("001000"))
    assert cli(*detection, "--json")["mAP_3d_0.5_R40"] > 0
    monkeypatch.chdir(workspace_fixture.ws.root)
    swapped = (*score, "--synthetic", test_cloud.parent, "--reference", workspace_fixture.directory / "twin")
    assert "is not synthetic" in cli(*swapped, status=1).stderr
    for command in (("inspect", test_cloud), detection, realism):
        assert "forbidden" in cli(*command, status=1).stderr
    assert "is not synthetic" in cli("inspect", test_cloud, "--synthetic", status=1).stderr
