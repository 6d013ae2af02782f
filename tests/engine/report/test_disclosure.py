import os
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

import engine
from engine import api
from engine.report.accesses import AccessSummary, FrameSpan
from engine.report.disclosure import AnalysedSplit, UploadSelection, disclosure
from engine.report.disclosure_text import format_disclosure
from engine.report.path_redaction import strip_directories
from ledger.analyses import SplitUse, add_analysis
from ledger.guard_log import FAILURE_PREFIX, GuardCheck, add_checks
from ledger.sources import add_source, get_current_sources, get_input_digests, get_source_files
from tests.support import toy
from tests.support.workspace import MINIMAL_RECIPE, make_scores

APPEND_RECIPE = 'base = "v1"\nclasses.Van.stages = [{ op = "append", donor = "Car" }]'
RESIZE_RECIPE = 'base = "v1"\nclasses.Car.stages = [{ op = "resize", width = 1.1 }]'


def count_predictions(name):
    return len(toy.get_class_scores(toy.make_predictions(), name))


def get_default_submission(workspace_fixture):
    return disclosure(workspace_fixture.ws).submission


def get_real_data_uses(result):
    return {dependency.source: dependency.uses for dependency in result.rests_on.real}


def test_default_submission_is_final_while_best_else_best_upload(recorded_workspace):
    recorded_workspace.import_submission("v2", toy.make_predictions(1))
    assert get_default_submission(recorded_workspace) == "v1"
    final = api.build(recorded_workspace.ws, "final", device="cpu")
    assert get_default_submission(recorded_workspace) == final.name
    recorded_workspace.record_scores("v2", make_scores(car=0.7))
    assert get_default_submission(recorded_workspace) == "v2"


def test_default_submission_is_latest_when_none_is_scored(workspace_fixture):
    workspace_fixture.import_submission("old")
    workspace_fixture.import_submission("new", toy.make_predictions(1))
    assert get_default_submission(workspace_fixture) == "new"


def test_unknown_or_unreadable_submission_is_rejected(workspace_fixture):
    with pytest.raises(api.InputError, match="import submission"):
        disclosure(
            workspace_fixture.ws, toy.write_zip(workspace_fixture.make_path(".zip"), toy.make_zip_members())
        )
    unreadable_zip = toy.write_zip(workspace_fixture.directory / "broken.zip", {"nothing.txt": b""})
    api.record(workspace_fixture.ws, unreadable_zip, rejected="no frames")
    with pytest.raises(api.InputError, match="unreadable"):
        disclosure(workspace_fixture.ws, "broken")
    assert disclosure(workspace_fixture.ws).submission is None


def test_real_data_is_traced_through_inherited_and_reprocessed_parts(recorded_workspace):
    fitted = 'stages = [{ op = "rerank", beta = 1 }]\nfitted_on = ["val"]'
    recorded_workspace.build_recipe(f'base = "v1"\n[classes.Person]\n{fitted}', name="v2")
    recorded_workspace.build_recipe(
        'base = "v2"\nclasses.Person.stages = [{ op = "resize", length = 1.1 }]', name="v3"
    )

    result = disclosure(recorded_workspace.ws, "v3")
    assert get_real_data_uses(result) == {
        "val": {"stage parameters were fitted on it": ["Person"]},
        "test-clouds": {"inference or post-processing": ["Person"]},
        "real": {"reference of the stage affine": ["frames"]},
    }
    assert AccessSummary("'real'", "alignment", "points", FrameSpan(3, "0001", "0003")) in result.accesses
    assert AccessSummary("…/val/pcd", "import", "points", FrameSpan(4, "000100", "000103")) in result.accesses


def test_real_inputs_of_synthetic_data_are_disclosed(workspace_fixture):
    with workspace_fixture.ws.database.write() as ledger:
        sources = get_current_sources(ledger)
        inputs = get_input_digests(sources["real"]) | {"real:far": "f" * 64}
        details = replace(sources["twin"].details, inputs=inputs, disclosure=["Sizes were measured."])
        add_source(ledger, "shaped", "synthetic", "here", get_source_files(ledger, sources["twin"]), details)
    workspace_fixture.build_recipe(MINIMAL_RECIPE.replace("twin", "shaped"))
    result = disclosure(workspace_fixture.ws)
    assert get_real_data_uses(result) == {
        name: {"shaped the synthetic data 'shaped'": ["frames"]} for name in ("far", "real")
    }
    assert "- Sizes were measured." in format_disclosure(result)
    assert "'far' (from another workspace" in format_disclosure(result)


def test_detector_training_and_validation_data_are_disclosed(recorded_workspace):
    """Attach a training record to a detections source, so that no network has to run."""
    with recorded_workspace.ws.database.write() as ledger:
        sources = get_current_sources(ledger)
        training = {"plan": {"validation": ["val", sources["val"].digest]}, "disclosure": ["Calibrated."]}
        inputs = {"training:twin": sources["twin"].digest}
        details = replace(sources["model"].details, inputs=inputs, training=training)
        files = get_source_files(ledger, sources["model"])
        add_source(ledger, "net", "detections", "here", files, details)
    recorded_workspace.build_recipe(
        'base = "v1"\n[classes.Car]\nsource = "net"\nstages = [{ op = "resize", width = 2 }]', name="v2"
    )
    result = disclosure(recorded_workspace.ws, "v2")
    assert get_real_data_uses(result)["val"] == {"validated 'net' during its training": ["Car"]}
    assert "'twin' (3 frames, ids 0001 to 0003): trained the detector (Car)." in format_disclosure(result)
    assert "'twin', no real points: passed." in format_disclosure(result)
    assert result.rests_on.statements == ["Calibrated."]


def test_imported_sources_are_disclosed_as_untraced(recorded_workspace):
    recorded_workspace.import_submission("imported", toy.make_predictions(5))
    built = recorded_workspace.build_recipe('base = "v1"\nclasses.Car.source = "imported"', name="mixed")
    api.import_submission(recorded_workspace.ws, built.zip, "again")
    text = format_disclosure(disclosure(recorded_workspace.ws, "mixed"))
    assert (
        "detections 'model' carry no record of what their model was trained on (Person, Van, Unknown)" in text
    )
    assert "zip 'imported' carries no record of its training or its making (Car)" in text
    assert "The zip, valid archive: no check is recorded" in format_disclosure(
        disclosure(recorded_workspace.ws, "imported")
    )


def test_splits_used_by_analyses_are_listed(recorded_workspace):
    with recorded_workspace.ws.database.write() as ledger:
        add_analysis(
            ledger, 1, "look", "v1", {}, [SplitUse("val", get_current_sources(ledger)["val"].digest)], {}, "0"
        )
        add_analysis(ledger, 2, "typed", "v1", {}, [SplitUse("mine", None, True)], {}, "0")
    result = disclosure(recorded_workspace.ws)
    assert result.splits == [AnalysedSplit("val", "real", 1, 0), AnalysedSplit("mine", None, 1, 1)]
    assert "frames not checked by the gate" in format_disclosure(result)


def test_guard_results_include_margin_coverage_refusals_and_checks(recorded_workspace):
    cloud_directory = toy.write_clouds(
        recorded_workspace.directory / "near", {"000950": toy.make_cloud(1), "000990": toy.make_cloud(2)}
    )
    api.import_real(recorded_workspace.ws, cloud_directory, "near", skip_forbidden=True)
    with recorded_workspace.ws.database.write() as ledger:
        add_checks(
            ledger, [GuardCheck("no real points", "x", None, f"{FAILURE_PREFIX}/data/me/1.bin is real")]
        )
    guards = disclosure(recorded_workspace.ws).guards
    assert (guards.margin, guards.nearest_allowed) == (20, 1000 - 950)
    assert (guards.coverage.covered, guards.coverage.forbidden) == (len(toy.TEST_IDS), len(toy.FORBIDDEN_IDS))
    assert guards.self_tests == 4  # the test clouds, real, val and near
    assert guards.refused == [AccessSummary("…/near", "import", "points", FrameSpan(1, "000990", "000990"))]
    assert guards.failures == ["no real points: …/1.bin is real"]
    assert {check.guard: (check.passed, check.stale) for check in guards.checks} == {
        "valid archive": (True, False),
        "byte identity": (True, False),
        "no real points": (True, False),  # rechecked, because `near` was imported after the build
        "source passes the gate": (True, False),
    }


def test_inherited_derived_boxes_report_measured_contribution(recorded_workspace):
    recorded_workspace.build_recipe(APPEND_RECIPE, name="v2")
    assert "unmeasured. To measure it" in format_disclosure(disclosure(recorded_workspace.ws, "v2"))
    recorded_workspace.record_scores("v2", make_scores(van=0.16))
    recorded_workspace.build_recipe(RESIZE_RECIPE.replace("v1", "v2"), name="v3")

    ((name, derived),) = disclosure(recorded_workspace.ws, "v3").derived.items()
    assert (name, derived.donors) == ("Van", {"Car": count_predictions("Car")})
    gain, base_scores, appended_scores = derived.contribution, make_scores(), make_scores(van=0.16)
    assert (gain.against, gain.ap) == ("v1", pytest.approx(0.06))
    assert gain.mean_ap == pytest.approx(
        appended_scores["mAP_3d_0.5_R40"] - base_scores["mAP_3d_0.5_R40"], abs=1e-6
    )
    assert gain.combined == pytest.approx(
        appended_scores["score_combined"] - base_scores["score_combined"], abs=1e-6
    )


def test_contribution_baseline_is_matched_by_ranking_without_lineage(recorded_workspace):
    recorded_workspace.build_recipe(APPEND_RECIPE + '\nclasses.Van.source = "model"', name="v2")
    recorded_workspace.record_scores("v2", make_scores(van=0.13))
    assert disclosure(recorded_workspace.ws, "v2").derived["Van"].contribution.ap == pytest.approx(0.03)


@pytest.mark.parametrize(
    ("extra_stage", "expected"), [("", 0.05), (', { op = "resize", length = 1.2 }', None)]
)
def test_parent_with_tied_scores_is_baseline_only_if_stages_only_copy(
    workspace_fixture, extra_stage, expected
):
    workspace_fixture.import_submission("v1", toy.make_predictions(decimals=1))
    workspace_fixture.record_scores("v1", make_scores())
    workspace_fixture.build_recipe(APPEND_RECIPE.replace("}]", "}" + extra_stage + "]"), name="v2")
    workspace_fixture.record_scores("v2", make_scores(van=0.15))
    contribution = disclosure(workspace_fixture.ws, "v2").derived["Van"].contribution
    assert (contribution and round(contribution.ap, 6)) == expected


def test_uploads_are_counted_by_outcome_and_variant(recorded_workspace):
    recorded_workspace.build_recipe(RESIZE_RECIPE, name="v2")
    recorded_workspace.record_scores("v2", make_scores(car=0.7, van=0.3))
    recorded_workspace.import_submission("v3", frames=toy.make_synthetic_frames(1))
    api.record(recorded_workspace.ws, "v3", rejected="too late")
    recorded_workspace.import_submission("never", toy.make_predictions(4))
    api.supersede(
        recorded_workspace.ws,
        "upload",
        api.record(recorded_workspace.ws, "never", ["Car=0.1"]).upload,
        "recorded by mistake",
    )
    assert disclosure(recorded_workspace.ws).selection == UploadSelection(
        3, 2, 1, 1, 1, {"Person": 1, "Car": 2, "Van": 1}, 2
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("see /home/ann/x.json and/or y", "see …/x.json and/or y"),
        ("'/home/Ann Lee/runs/7.toml'", "'…/7.toml'"),
        (r"in C:\Users\ann\a.zip, ~/b/c", "in …/a.zip, …/c"),
        ("https://a.org/b/c, 1/2/3, model/Car, </b>", "https://a.org/b/c, 1/2/3, model/Car, </b>"),
    ],
)
def test_only_absolute_paths_are_redacted(text, expected):
    assert strip_directories(text) == expected


def test_command_prints_text_without_torch_or_local_paths(recorded_workspace):
    script = (
        "import sys; from engine.cli import main; main(['disclosure'], standalone_mode=False); "
        "sys.exit(bool({'torch', 'matplotlib'} & set(sys.modules)))"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(engine.__file__).parents[1]), "PYTHONUTF8": "1"}
    process = subprocess.run(
        [sys.executable, "-c", script],
        cwd=recorded_workspace.ws.root,
        env=environment,
        capture_output=True,
        check=True,
    )
    assert b"1 upload informed the selection: 1 scored and 0 rejected." in process.stdout
    assert recorded_workspace.directory.parent.name.encode() not in process.stdout
