"""Numbering and rollback of generated recipe files."""

import pytest

from engine.submission.build import recipe_files
from engine.submission.build.recipe_files import write_numbered_recipe, write_recipe_with_rollback
from guards.errors import InputError, LedgerError

TEXT = 'base = "v1"\n'


@pytest.mark.parametrize("previous_text", [None, "", TEXT])
def test_recipe_path_restored_when_block_raises(tmp_path, previous_text):
    path = tmp_path / "tuned.toml"
    if previous_text is not None:
        path.write_text(previous_text)
    with pytest.raises(LedgerError), write_recipe_with_rollback(path, TEXT):
        raise LedgerError("The ledger is locked.")
    assert (path.read_text() if path.exists() else None) == previous_text


def test_recipe_write_rejected_when_file_has_other_content(tmp_path):
    path = tmp_path / "tuned.toml"
    path.write_text("# edited\n")
    with pytest.raises(InputError, match="already exists"), write_recipe_with_rollback(path, TEXT):
        pytest.fail("The block must not run.")
    assert path.read_text() == "# edited\n"


def test_concurrent_writers_get_different_numbers(tmp_path, monkeypatch):
    write_recipe, paths = recipe_files.write_recipe, {}

    def write_after_other_command(path, text):
        monkeypatch.setattr(recipe_files, "write_recipe", write_recipe)
        paths["# other\n"] = write_numbered_recipe(tmp_path, "tuned", "# other\n")
        write_recipe(path, text)

    monkeypatch.setattr(recipe_files, "write_recipe", write_after_other_command)
    paths[TEXT] = write_numbered_recipe(tmp_path, "tuned", TEXT)
    assert {path.name for path in paths.values()} == {"tuned-1.toml", "tuned-2.toml"}
    assert all(path.read_text() == text for text, path in paths.items())


@pytest.mark.parametrize("is_reused", [False, True])
def test_numbered_recipe_deleted_on_error_unless_reused(tmp_path, is_reused):
    previous_paths = [write_numbered_recipe(tmp_path, "tuned", TEXT)] if is_reused else []
    with (
        pytest.raises(LedgerError),
        recipe_files.write_numbered_recipe_with_rollback(tmp_path, "tuned", TEXT),
    ):
        raise LedgerError("The ledger is locked.")
    assert list(tmp_path.iterdir()) == previous_paths
