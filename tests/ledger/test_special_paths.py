"""Tests of workspace paths with characters that DuckDB or PyArrow could interpret."""

import os

import pytest

from engine import api
from tests.support import toy

BOX_SUMMARY = "SELECT count(*) AS box_count, round(sum(x), 3) AS x_sum, count(DISTINCT class) AS n FROM boxes"


@pytest.mark.parametrize(
    ("name", "glob_match"),
    [("a*", "a-copy"), ("a[b]", "ab"), ("x=1", "x=2"), ("it's #1 %20 s3:é日本 {a,b}", "b")],
)
def test_workspace_works_under_special_characters(site, tmp_path_factory, name, glob_match):
    site.build_recipe()
    expected_summary, expected_columns = site.run_sql(BOX_SUMMARY), site.run_sql("DESCRIBE boxes")
    parent_directory = tmp_path_factory.mktemp("paths")
    site.copy_to(parent_directory / glob_match)
    moved = site.copy_to(parent_directory / name)
    assert (moved.run_sql(BOX_SUMMARY), moved.run_sql("DESCRIBE boxes")) == (
        expected_summary,
        expected_columns,
    )
    assert api.audit_split(moved.ws, "fit").classes == api.audit_split(site.ws, "fit").classes
    assert api.validate(moved.build_recipe(name="again").zip, workspace=moved.ws).valid


@pytest.mark.parametrize("name", ["~", "md:a", "file:a"])
def test_relative_workspace_path_is_literal(tmp_path, monkeypatch, cli, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    cli("init", name, "--kit", toy.write_kit(tmp_path / "kit", clouds=False), "--team", "Team")
    cli("-C", name, "ledger", "backup", f"{name}-backup")
    cli("ledger", "restore", f"{name}-backup", f"{name}-restored")
    cli("-C", f"{name}-restored", "ledger", "check")


@pytest.mark.parametrize(
    ("name", "cause"), [("a?b", "'?'"), ("a\\b", "'\\'"), (os.fsdecode(b"\xe9"), "UTF-8")]
)
def test_unsupported_character_is_named_and_nothing_is_created(workspace_fixture, cli, name, cause):
    directory = workspace_fixture.directory / name
    commands = [
        ("init", directory / "ws", "--kit", workspace_fixture.directory / "kit", "--team", "Team"),
        ("practice", "create", directory, "--twin-frames", 50, "--real-frames", 1),
        ("-C", workspace_fixture.ws.root, "ledger", "backup", directory),
        ("ledger", "restore", workspace_fixture.ws.root, directory),
    ]
    for command in commands:
        message = cli(*command, status=1).stderr
        assert cause in message
        assert "Rename the directory" in message
        assert not directory.exists()
    workspace_fixture.ws.root.rename(directory)
    assert "Rename the directory" in cli("-C", directory, "status", status=1).stderr
    directory.rename(workspace_fixture.ws.root)
    cli("-C", workspace_fixture.ws.root, "ledger", "check")
