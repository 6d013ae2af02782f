"""Each command refuses what derives from refused data, and nothing else."""

import shutil
import zipfile
from functools import partial

import numpy as np
import pytest

from engine import api
from tests.engine.training import toys
from tests.engine.workspace.lineage import scenario
from tests.engine.workspace.lineage.scenario import AFFINE, PICK, assert_all_refused, format_recipe
from tests.support import labelled_site, toy
from tests.support.workspace import MINIMAL_RECIPE, WorkspaceFixture, make_scores

TWIN_CAUSE = "Frame 000002 of source 'town' is not synthetic"
NO_OP_AFFINE = '{ op = "affine", reference = "real", alpha = 0 }'
BEST_DISTANCES, WORSE_DISTANCES = (2.5, 0.001, 1.6, 0.9), (9.5, 0.1, 3.6, 9.9)


@pytest.fixture(scope="module")
def leaked_template(tmp_path_factory):
    """A twin that holds a test cloud, and what was derived from it before the test clouds were imported."""
    template = WorkspaceFixture.create(tmp_path_factory.mktemp("leaked"), clouds=False)
    toy.write_kit(template.directory / "kit")
    frames = [*map(toys.make_frame, range(4))]
    frames[2] = (np.concatenate([frames[2][0], toy.make_kit_cloud("001100")]), frames[2][1])
    api.import_synthetic(template.ws, toys.write_dataset(template.directory / "town", frames), "town")
    scenario.align_dataset(template, "town", "aligned")
    shutil.copytree(template.ws.root / "datasets/aligned/pcd", template.directory / "copied-clouds")
    api.import_synthetic(template.ws, template.directory / "copied-clouds", "copied")
    trained = scenario.train_detector(template, "aligned", "net")
    document = scenario.detect_boxes(template, trained)
    scenario.import_boxes(template, document, "boxes")
    rounded = {
        frame: [
            {"class": entry["class"], "score": 0.5, "box": [round(value, 3) for value in entry["box"]]}
            for entry in entries[::-1]
            if entry["class"] != "Van"
        ]
        for frame, entries in document.items()
    }
    scenario.import_boxes(template, rounded, "rounded")
    template.import_submission("by-hand", document)
    built = template.build_recipe(format_recipe(frames="aligned", stages=[PICK]), name="v1")
    template.record_scores("v1", make_scores())
    api.import_submission(template.ws, built.zip, "reimported")
    api.import_synthetic(template.ws, scenario.extract_zip(template, built.zip) / "synthetic", "extracted")
    api.import_test_clouds(template.ws, template.directory / "kit")
    return template


@pytest.fixture
def leaked_workspace(leaked_template, tmp_path):
    return leaked_template.copy_to(tmp_path)


def test_aligned_copy_of_refused_twin_is_refused(leaked_workspace):
    workspace = leaked_workspace.ws
    commands = {
        "train": lambda: scenario.train_detector(leaked_workspace, "aligned", "other"),
        "dataset export": lambda: api.export_dataset(
            workspace, leaked_workspace.make_path(""), train="aligned"
        ),
        "dataset split": lambda: api.split_dataset(workspace, "aligned", "half", every=2),
        "sampling": lambda: api.weigh_datasets(workspace, "aligned"),
        "site fit": lambda: api.fit_site(workspace, "aligned", "site"),
        "simulate repair": lambda: api.repair_twin(workspace, "copied", "repaired"),
        "realism": lambda: api.analyse_realism(workspace, "v1"),
        "view": lambda: api.view("aligned", out=leaked_workspace.make_path(".png"), workspace=workspace),
        "build": lambda: leaked_workspace.build_recipe(format_recipe(frames="aligned", stages=[PICK])),
        "build from copied files": lambda: leaked_workspace.build_recipe(
            format_recipe(frames="copied", stages=[PICK])
        ),
    }
    assert_all_refused(commands, TWIN_CAUSE)


def test_zip_built_before_the_refusal_is_refused(leaked_workspace):
    workspace = leaked_workspace.ws
    with zipfile.ZipFile(workspace.root / "submissions/v1.zip") as archive:
        repacked = toy.write_zip(
            leaked_workspace.make_path(".zip"),
            {name: archive.read(name) for name in archive.namelist()[::-1]},
        )
    commands = {
        "export": lambda: api.export(workspace, "v1", out=leaked_workspace.make_path(".zip")),
        "export of its import": lambda: api.export(
            workspace, "reimported", out=leaked_workspace.make_path(".zip")
        ),
        "base": lambda: leaked_workspace.build_recipe('base = "v1"'),
        "predict": lambda: api.predict(workspace, "v1"),
        "predict of a repacked zip": lambda: api.predict(workspace, repacked),
        "base on its import": lambda: leaked_workspace.build_recipe('base = "reimported"'),
        "extracted frames": lambda: leaked_workspace.build_recipe(
            format_recipe(frames="extracted", stages=[AFFINE % "real"])
        ),
        "view": lambda: api.view("v1", "1", out=leaked_workspace.make_path(".png"), workspace=workspace),
    }
    assert_all_refused(commands, TWIN_CAUSE)
    (problem,) = api.validate(workspace.root / "submissions/v1.zip", workspace=workspace).problems
    assert (problem.code, TWIN_CAUSE in str(problem)) == ("refused-lineage", True)


def test_disclosure_reports_the_refusal(leaked_workspace, cli, monkeypatch):
    guards = api.disclosure(leaked_workspace.ws, "v1").guards
    assert [check.subject for check in guards.checks if check.passed is False] == ["Its frames"]
    assert [*guards.refused_parts] == ["frames"]
    monkeypatch.chdir(leaked_workspace.ws.root)
    assert "The lineage check FAILED" in cli("disclosure").stdout


def test_imported_detect_output_is_refused_with_its_detector(leaked_workspace):
    workspace, run = leaked_workspace.ws, leaked_workspace.ws.root / "runs/net"
    clouds = leaked_workspace.directory / "kit/detection_test_frames"
    document, _ = toy.read_zip(next(leaked_workspace.directory.glob("file*.zip")))
    commands = {
        **{
            name: partial(leaked_workspace.build_recipe, format_recipe(name))
            for name in ("net", "boxes", "rounded")
        },
        "zip made by hand": lambda: leaked_workspace.build_recipe('base = "by-hand"'),
        "import": lambda: scenario.import_boxes(leaked_workspace, document, "later"),
        "view": lambda: api.view("boxes", out=leaked_workspace.make_path(".png"), workspace=workspace),
        "export-detector": lambda: api.export_detector(workspace, "net", leaked_workspace.make_path("")),
        "detect": lambda: api.detect(
            clouds,
            run / "config.yaml",
            run / "epoch_1.pth",
            leaked_workspace.directory / "new.json",
            workspace=workspace,
        ),
    }
    assert_all_refused(commands, TWIN_CAUSE)
    assert leaked_workspace.build_recipe(MINIMAL_RECIPE).parts["Car"].source == "model"


def test_detect_output_is_allowed_again_once_the_fingerprints_are_superseded(workspace_fixture):
    scenario.import_twin(workspace_fixture, "town", 0)
    scenario.import_boxes(
        workspace_fixture,
        scenario.detect_boxes(workspace_fixture, scenario.train_detector(workspace_fixture, "town", "net")),
        "boxes",
    )
    api.import_real(
        workspace_fixture.ws,
        toy.write_clouds(workspace_fixture.make_path(""), [toys.make_frame(2)[0]]),
        "mistake",
    )
    with pytest.raises(api.GuardError, match=TWIN_CAUSE):
        workspace_fixture.build_recipe(format_recipe("boxes"))
    for kind in ("source", "fingerprints"):
        api.supersede(workspace_fixture.ws, kind, "mistake", "it was synthetic")
    assert workspace_fixture.build_recipe(format_recipe("boxes")).parts["Car"].source == "boxes"


def test_dataset_aligned_by_a_fit_on_a_refused_twin_is_refused(workspace_fixture):
    scenario.import_twin(workspace_fixture, "town", 0)
    scenario.import_twin(workspace_fixture, "city", 10)
    workspace_fixture.build_recipe(format_recipe(frames="town", stages=[PICK, AFFINE % "real"]), name="v1")
    api.align_dataset(workspace_fixture.ws, "city", "aligned", like="v1")
    scenario.fingerprint_as_forbidden(workspace_fixture, toys.make_frame(2)[0])
    with pytest.raises(api.GuardError, match=TWIN_CAUSE):
        api.export_dataset(workspace_fixture.ws, workspace_fixture.make_path(""), train="aligned")
    api.export_dataset(workspace_fixture.ws, workspace_fixture.make_path(""), train="city")


def get_reported_best(workspace):
    """Return the best components according to `status` and to the query, and the score in `status`."""
    status = api.status(workspace)
    queried = {row["part"]: row["component"] for row in api.query(workspace, "best")}
    return {part: best.component for part, best in status.best_parts.items()}, queried, status.best_mix


def assert_reported_best_matches_final(workspace):
    from_status, from_query, reported_score = get_reported_best(
        workspace
    )  # before the build, which caches its checks
    final = api.build(workspace, "final", exact=True)
    assert from_status == from_query == {part: final.parts[part].component for part in from_status}
    assert reported_score == pytest.approx(final.forecast.scores["score_combined"], abs=1e-5)
    return final


def test_status_and_best_query_follow_the_margin(workspace_fixture):
    workspace_fixture.record_scores(
        workspace_fixture.build_recipe(name="plain").name, make_scores(distances=WORSE_DISTANCES)
    )
    workspace_fixture.record_scores(
        workspace_fixture.build_recipe(format_recipe(stages=[AFFINE % "real"]), name="fitted").name,
        make_scores(),
    )
    labelled_site.set_margin(workspace_fixture, 998)
    assert assert_reported_best_matches_final(workspace_fixture.ws).parts["frames"].source == "plain"
    status = api.status(workspace_fixture.ws)
    assert (status.best.name, "within the margin" in status.notes[0]) == ("plain", True)
    labelled_site.set_margin(workspace_fixture, 20)
    assert assert_reported_best_matches_final(workspace_fixture.ws).parts["frames"].source == "fitted"


def test_missing_frames_file_is_not_a_refusal(workspace_fixture):
    workspace_fixture.record_scores(workspace_fixture.build_recipe(name="v1").name, make_scores())
    (row,) = workspace_fixture.run_sql("SELECT object FROM components WHERE part = 'frames'")
    (workspace_fixture.ws.store.root / row["object"]).unlink()
    labelled_site.set_margin(workspace_fixture, 21)
    assert api.status(workspace_fixture.ws).best_parts["frames"].submission == "v1"
    assert api.predict(workspace_fixture.ws, "v1").exact


def test_exported_best_query_follows_the_margin(workspace_fixture, cli, monkeypatch):
    workspace_fixture.record_scores(
        workspace_fixture.build_recipe(name="plain").name, make_scores(distances=WORSE_DISTANCES)
    )
    workspace_fixture.record_scores(
        workspace_fixture.build_recipe(format_recipe(stages=[AFFINE % "real"]), name="fitted").name,
        make_scores(),
    )
    labelled_site.set_margin(workspace_fixture, 998)
    monkeypatch.chdir(workspace_fixture.ws.root)
    api.export_query(
        workspace_fixture.ws, "best", "frames", out=(path := workspace_fixture.make_path(".csv"))
    )
    for text in (path.read_text(), cli("ledger", "query", "best", "frames", "--format", "csv").stdout):
        assert ("plain" in text, "fitted" in text) == (True, False)


def test_submission_imported_with_the_frames_of_a_source_keeps_its_lineage(workspace_fixture):
    frames = map(toys.make_frame, range(toy.FRAME_COUNT))
    api.import_synthetic(
        workspace_fixture.ws, toys.write_dataset(workspace_fixture.directory / "town", frames), "town"
    )
    scenario.align_dataset(workspace_fixture, "town", "aligned")
    import_submission = partial(
        api.import_submission,
        workspace_fixture.ws,
        workspace_fixture.directory / "model.json",
        frames="aligned",
    )
    import_submission("v1")
    scenario.fingerprint_as_forbidden(workspace_fixture, toys.make_frame(2)[0])
    commands = {
        "base": lambda: workspace_fixture.build_recipe('base = "v1"'),
        "import": lambda: import_submission("v2"),
    }
    assert_all_refused(commands, TWIN_CAUSE)


def test_status_skips_a_part_that_no_valid_zip_can_hold(workspace_fixture):
    workspace_fixture.record_scores(workspace_fixture.build_recipe(name="v1").name, make_scores())
    document = toy.make_predictions(decimals=1)
    next(entry for entry in document["001000"] if entry["class"] == "Car")["box"][3] = -1
    workspace_fixture.import_submission("negative-length", document)
    api.record(workspace_fixture.ws, "negative-length", ["Car=0.9"])
    assert assert_reported_best_matches_final(workspace_fixture.ws).parts["Car"].source == "v1"


@pytest.mark.parametrize(
    ("source", "part"), [("second", "Car"), ("other-twin", "frames"), ("real", "frames")]
)
def test_parts_of_a_superseded_source_are_excluded_from_builds(workspace_fixture, source, part):
    workspace_fixture.record_scores(
        workspace_fixture.build_recipe(name="v1").name, make_scores(distances=WORSE_DISTANCES)
    )
    scenario.import_boxes(workspace_fixture, toy.make_predictions(5), "second")
    api.import_synthetic(
        workspace_fixture.ws,
        toy.write_clouds(workspace_fixture.make_path(""), toy.make_synthetic_frames(3)),
        "other-twin",
    )
    frames = f'frames = {{ source = "other-twin", stages = [{AFFINE % "real"}] }}'
    workspace_fixture.build_recipe(f'base = "v1"\nclasses.Car.source = "second"\n{frames}', name="v2")
    workspace_fixture.record_scores("v2", make_scores(car=0.7, distances=BEST_DISTANCES))
    api.supersede(workspace_fixture.ws, "source", source, "a mistake")

    cause = f"'{source}', which is superseded (a mistake)"
    final = assert_reported_best_matches_final(workspace_fixture.ws)
    assert {name: final.parts[name].source for name in ("Car", "frames")} == {
        "Car": "v2",
        "frames": "v2",
        part: "v1",
    }
    assert cause in " ".join(final.notes)
    stages = 'classes.Car.stages = [{ op = "resize", length = 1.1 }]\nframes.stages = [{ op = "crop" }]'
    recipes = ('base = "v2"', f'base = "v2"\n{stages}')
    assert_all_refused({recipe: partial(workspace_fixture.build_recipe, recipe) for recipe in recipes}, cause)
    assert cause in " ".join(
        api.export(workspace_fixture.ws, "v2", out=workspace_fixture.make_path(".zip")).notes
    )


@pytest.mark.parametrize("views", [(), ("fx",)])
def test_importing_a_superseded_source_again_restores_its_parts(workspace_fixture, views):
    workspace_fixture.record_scores(workspace_fixture.build_recipe(name="v1").name, make_scores())
    api.supersede(workspace_fixture.ws, "source", "model", "renamed")
    with pytest.raises(api.GuardError, match="superseded"):
        api.build(workspace_fixture.ws, "final", exact=True)
    path = workspace_fixture.directory / "model.json"
    api.import_detections(workspace_fixture.ws, path, "renamed", views=dict.fromkeys(views, path))
    assert api.build(workspace_fixture.ws, "final", exact=True).parts["Car"].source == "v1"


@pytest.mark.parametrize("is_no_op_first", [True, False])
def test_no_op_affine_does_not_taint_frames_built_without_it(workspace_fixture, is_no_op_first):
    recipes = {"no-op": format_recipe(stages=[NO_OP_AFFINE]), "plain": MINIMAL_RECIPE}
    built = {
        name: workspace_fixture.build_recipe(recipes[name], name=name)
        for name in sorted(recipes, reverse=not is_no_op_first)
    }
    assert built["no-op"].parts["frames"].component == built["plain"].parts["frames"].component
    workspace_fixture.record_scores("plain", make_scores())
    workspace_fixture.build_recipe(
        'base = "plain"\nframes.stages = [{ op = "thin", max_points = 99 }]', name="child"
    )
    labelled_site.set_margin(workspace_fixture, 998)

    for recipe in (MINIMAL_RECIPE, 'base = "plain"', 'base = "child"'):
        workspace_fixture.build_recipe(recipe)
    assert_reported_best_matches_final(workspace_fixture.ws)
    assert api.disclosure(workspace_fixture.ws, "plain").rests_on.real == []
    with pytest.raises(api.GuardError, match="within the margin"):
        workspace_fixture.build_recipe(recipes["no-op"])


def test_no_op_tuned_stage_does_not_taint_a_later_plain_build(site):
    tuned = '[classes.Van]\nsource = "small"\nfitted_on = ["fit"]\nstages = [{ op = "nms" }]'
    no_op = site.build_recipe(format_recipe("small") + tuned)
    labelled_site.set_margin(site, 600)
    assert (
        site.build_recipe(format_recipe("small"), name="plain").parts["Van"].component
        == no_op.parts["Van"].component
    )
    assert site.build_recipe('base = "plain"').changed == []


def test_same_parameters_tuned_again_on_an_allowed_split_are_allowed(site):
    recipe = (
        format_recipe("small")
        + '[classes.Van]\nsource = "small"\nstages = [{ op = "resize", length = 1.3 }]\n'
    )
    site.build_recipe(recipe + 'fitted_on = ["check"]')
    labelled_site.set_margin(site, 450)
    with pytest.raises(api.GuardError, match="was tuned on source 'check'"):
        site.build_recipe(recipe)
    site.build_recipe(recipe + 'fitted_on = ["fit"]', name="retuned")
    assert site.build_recipe('base = "retuned"').changed == []
