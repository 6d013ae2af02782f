"""Tests of `record FILE` when several builds were written to the file's path."""

import re
import shutil
from pathlib import Path

import pytest

from engine import api
from tests.support import toy
from tests.support.workspace import MINIMAL_RECIPE, WorkspaceFixture, make_scores

AMBIGUITY_MESSAGE = "Which one did you upload"


def build_variant(workspace_fixture, length, **options):
    stages = f'classes.Car = {{ source = "model", stages = [{{ op = "resize", length = {length} }}] }}\n'
    return workspace_fixture.build_recipe(stages + MINIMAL_RECIPE, **options)


def get_suggested_names(workspace_fixture, path, **options):
    upload_count = workspace_fixture.count_rows("uploads")
    with pytest.raises(api.InputError, match=AMBIGUITY_MESSAGE) as error:
        workspace_fixture.record_scores(path, make_scores(), **options)
    assert workspace_fixture.count_rows("uploads") == upload_count
    return re.findall(r"engine record (\S+) SCORES", str(error.value))


@pytest.fixture
def path(workspace_fixture):
    return workspace_fixture.ws.root / "upload.zip"


def test_suggested_names_attribute_scores_to_correct_build(workspace_fixture, path):
    first = build_variant(workspace_fixture, 1.0, out=path)
    first_scores = toy.score_submission(path)
    build_variant(workspace_fixture, 2.0, out=path)
    assert get_suggested_names(workspace_fixture, path) == ["upload-1", "upload-2"]
    assert workspace_fixture.record_scores("upload-1", first_scores).submission == "upload"
    assert workspace_fixture.upload_zip(path).submission == "upload-2"
    assert (
        api.build(workspace_fixture.ws, "final", exact=True).parts["Car"].component
        == first.parts["Car"].component
    )


@pytest.mark.parametrize("transfer", [shutil.copy, shutil.move, lambda old, new: new.symlink_to(old)])
def test_copied_renamed_or_linked_zip_is_still_ambiguous(workspace_fixture, path, transfer):
    build_variant(workspace_fixture, 1.0, out=path, name="a")
    build_variant(workspace_fixture, 2.0, out=path, name="b")
    transfer(path, new_path := workspace_fixture.directory / "sent.zip")
    assert get_suggested_names(workspace_fixture, new_path) == ["a", "b"]


def test_copy_made_before_the_replacement_is_unambiguous(workspace_fixture, path):
    build_variant(workspace_fixture, 1.0, out=path, name="a")
    copy_path = Path(shutil.copy(path, workspace_fixture.directory / "sent.zip"))
    build_variant(workspace_fixture, 2.0, out=path, name="b")
    assert workspace_fixture.upload_zip(copy_path).submission == "a"


@pytest.mark.parametrize("relative_path", ["ws/upload.zip", "upload.zip"])
def test_path_is_ambiguous_after_workspace_moves_between_builds(
    workspace_fixture, tmp_path_factory, relative_path
):
    build_variant(workspace_fixture, 1.0, out=workspace_fixture.directory / relative_path, name="a")
    moved = WorkspaceFixture(Path(shutil.move(workspace_fixture.directory, tmp_path_factory.mktemp("moved"))))
    build_variant(moved, 2.0, out=moved.directory / relative_path, name="b")
    assert get_suggested_names(moved, moved.directory / relative_path) == ["a", "b"]


def test_path_is_ambiguous_when_zip_is_deleted_between_builds(workspace_fixture, path, monkeypatch):
    for name, length in (("a", 1.0), ("b", 2.0), ("c", 3.0)):
        path.unlink(missing_ok=True)
        build_variant(workspace_fixture, length, out=path, name=name)
    monkeypatch.chdir(path.parent)
    assert get_suggested_names(workspace_fixture, "./upload.zip") == ["a", "b", "c"]


def test_path_is_ambiguous_when_another_program_replaces_zip(workspace_fixture, path):
    build_variant(workspace_fixture, 1.0, out=path, name="a")
    shutil.copy(build_variant(workspace_fixture, 2.0, name="b").zip, path)
    assert get_suggested_names(workspace_fixture, path) == ["a", "b"]
    toy.write_zip(path, toy.make_zip_members(toy.make_predictions(1)))
    assert get_suggested_names(workspace_fixture, path) == ["a", "NAME"]
    assert workspace_fixture.count_rows("submissions") == 2


@pytest.mark.parametrize("options", [{}, {"again": True}, {"supersede": "mistyped"}])
def test_path_is_ambiguous_while_only_the_later_build_has_scores(workspace_fixture, path, options):
    build_variant(workspace_fixture, 1.0, out=path, name="a")
    build_variant(workspace_fixture, 2.0, out=path, name="b")
    workspace_fixture.record_scores("b", make_scores(car=0.1))
    assert get_suggested_names(workspace_fixture, path, **options) == ["a", "b"]


def test_builds_without_recorded_paths_are_matched_by_name(workspace_fixture, path):
    build_variant(workspace_fixture, 1.0, out=path)
    build_variant(workspace_fixture, 2.0, out=path)
    with workspace_fixture.ws.database.write() as ledger:
        ledger.fetch_rows("DELETE FROM zip_paths")
    assert get_suggested_names(workspace_fixture, path) == ["upload-1", "upload-2"]


def test_identical_rebuild_and_separate_paths_are_unambiguous(workspace_fixture, path):
    build_variant(workspace_fixture, 1.0, out=workspace_fixture.directory / "upload.zip")
    build_variant(workspace_fixture, 2.0, out=path)
    build_variant(workspace_fixture, 2.0, out=path, name="same bytes")
    assert workspace_fixture.upload_zip(path).attribution_valid


def test_superseded_build_is_not_suggested(workspace_fixture, path):
    build_variant(workspace_fixture, 1.0, out=path, name="a")
    build_variant(workspace_fixture, 2.0, out=path, name="b")
    api.supersede(workspace_fixture.ws, "submission", "a", "never uploaded")
    assert workspace_fixture.upload_zip(path).submission == "b"


def test_path_is_ambiguous_after_two_exports(workspace_fixture, path):
    for name, length in (("a", 1.0), ("b", 2.0)):
        build_variant(workspace_fixture, length, name=name)
        api.export(workspace_fixture.ws, name, out=path)
    assert get_suggested_names(workspace_fixture, path) == ["a", "b"]
    assert (
        workspace_fixture.upload_zip(
            api.export(workspace_fixture.ws, "b", out=workspace_fixture.directory / "b.zip").zip
        ).submission
        == "b"
    )


def test_path_is_ambiguous_after_two_imports(workspace_fixture, path):
    for seed, name in enumerate("ab"):
        api.import_submission(
            workspace_fixture.ws, toy.write_zip(path, toy.make_zip_members(toy.make_predictions(seed))), name
        )
    assert get_suggested_names(workspace_fixture, path) == ["a", "b"]
