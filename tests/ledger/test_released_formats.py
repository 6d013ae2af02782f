"""Compatibility tests: a released engine's workspace opens intact, and its recipes give the same ids."""

import re
import zipfile

import msgspec
import numpy as np
import pytest

from engine import api
from engine.alignment.fit import AlignmentFit
from engine.workspace.components import load_content
from tests.ledger import released

FIXTURE_NAMES = sorted(path.stem for path in released.FIXTURES.glob("*.zip"))
SCHEMA_VERSIONS = [1, 3, 4]
BOX_STAGES = {
    *("append", "background", "blend", "demote_points", "demote_size", "fuse", "keep_both", "nms"),
    *("recentre", "rerank", "rescale", "resize", "threshold"),
}
TRANSFORM_TAGS = {
    *("AxisScaling", "Cap", "Crop", "Density", "Fill", "Linear", "Nulls", "Quantiles", "Rigid", "Thin"),
}
SOURCE_KINDS = {"detections", "detector", "local detections", "real", "site", "synthetic", "test"}


def open_fixture(name, directory):
    root, expected = released.extract_fixture(name, directory)
    return api.Workspace(root), expected


def get_stored_component_ids(expected, name):
    tables = expected["tables"]
    (submission_id,) = (row["id"] for row in tables["submissions"] if row["name"] == name)
    rows = (row for row in tables["submission_parts"] if row["submission_id"] == submission_id)
    return {row["part"]: row["component"] for row in rows}


def rebuild_recipe(workspace, name):
    return api.build(workspace, workspace.root / f"{name}.toml", name=f"{name} rebuilt", device="cpu")


@pytest.mark.parametrize("name", FIXTURE_NAMES)
def test_workspace_has_the_same_rows_zips_and_forecast(tmp_path, name):
    workspace, expected = open_fixture(name, tmp_path)
    assert api.check(workspace).problems == []
    for table, expected_rows in expected["tables"].items():
        actual_rows = api.sql(workspace, f"FROM {table}")
        assert len(actual_rows) == len(expected_rows) or table == "schema_migrations", table
        for expected_row in expected_rows:
            assert any(expected_row.items() <= row.items() for row in actual_rows), table
    for row in expected["tables"]["submissions"]:
        assert api.export(workspace, row["name"]).sha256 == row["zip_sha256"]
    for row in expected["tables"].get("alignments", []):
        data = workspace.store.read_object(row["object"])
        fit = AlignmentFit.decode(data)
        assert (fit.digest, fit.encode()) == (row["digest"], data)
    final = api.build(workspace, "final", exact=True)
    assert (final.sha256, final.forecast.scores) == (expected["final"], expected["forecast"])
    (recipe := workspace.root / "again.toml").write_text(
        next(row["recipe_text"] for row in expected["tables"]["submissions"] if row["name"] == "v2")
    )
    assert api.build(workspace, recipe).forecast.exact
    if "analyses" in expected["tables"]:
        assert api.show_analysis(workspace, 1)["kind"] == "diagnose"
        assert len(api.list_queue(workspace)) == 1
    assert api.report(workspace, workspace.root / "report.html").disclosure.derived["Car"].donors


@pytest.mark.parametrize("version", SCHEMA_VERSIONS)
def test_recipes_give_the_stored_component_ids(tmp_path, version):
    workspace, expected = open_fixture(f"schema-{version}", tmp_path)
    assert len(expected["tables"]["schema_migrations"]) == version
    for name in expected["recipes"]:
        actual_ids = {
            part: result.component for part, result in rebuild_recipe(workspace, name).parts.items()
        }
        assert actual_ids == get_stored_component_ids(expected, name), name
    if stored_fits := expected["tables"].get("alignments"):  # replayed, and not fitted again
        assert len(api.sql(workspace, "FROM alignments")) == len(stored_fits)


@pytest.mark.parametrize("version", [3, 4])
def test_trained_detector_gives_the_stored_boxes(tmp_path, version):
    """Convolutions round differently between processors, so this compares values and not ids."""
    workspace, _ = open_fixture(f"schema-{version}", tmp_path)
    names = ("detected", rebuild_recipe(workspace, "detected").name)
    submissions = workspace.load_history().submissions
    expected, actual = (load_content(workspace, submissions[name].parts["Car"]) for name in names)
    assert len(expected) > 0
    np.testing.assert_allclose(actual.box, expected.box, atol=1e-3)
    np.testing.assert_allclose(actual.score, expected.score, atol=1e-4)


def test_stored_fit_reproduces_the_aligned_dataset(tmp_path):
    workspace, _ = open_fixture("schema-4", tmp_path)
    api.align_dataset(workspace, "town", "realigned", like="frames-town")
    directory = workspace.root / "datasets"
    expected_paths = sorted(directory.glob("aligned/*/0*"))
    assert len(expected_paths) == 8
    for path in expected_paths:
        assert (directory / "realigned" / path.parent.name / path.name).read_bytes() == path.read_bytes()
    assert api.show_site(workspace, "crossing").site.classes["Car"].per_frame == 4


def test_schema_4_fixture_covers_every_transform_source_kind_and_box_stage(tmp_path):
    workspace, expected = open_fixture("schema-4", tmp_path)
    tables = expected["tables"]
    fits = (
        msgspec.msgpack.decode(workspace.store.read_object(row["object"])) for row in tables["alignments"]
    )
    assert {transform["type"] for _, transforms in fits for transform in transforms} == TRANSFORM_TAGS
    assert {row["kind"] for row in tables["sources"]} == SOURCE_KINDS
    assert {stage["op"] for row in tables["lineage"] for stage in row["stages"]} >= BOX_STAGES
    car_ids = {get_stored_component_ids(expected, f"box-{op}")["Car"] for op in BOX_STAGES}
    assert len(car_ids - {get_stored_component_ids(expected, "v1")["Car"]}) == len(BOX_STAGES)


@pytest.mark.parametrize("name", FIXTURE_NAMES)
def test_fixture_is_small_and_names_no_local_directory(name):
    path = released.FIXTURES / f"{name}.zip"
    assert path.stat().st_size < 1_000_000
    with zipfile.ZipFile(path) as archive:
        for member in archive.namelist():
            assert not re.search(rb"(?<!\w)/(tmp|home|Users|root|work)/", archive.read(member)), member
