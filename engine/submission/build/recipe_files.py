"""Output of generated recipes. No existing file is replaced, since the user may have edited it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from engine.workspace.outputs import check_output_file, check_output_location, write_output


def require_new_recipe_path(path: str | Path | None) -> None:
    if path is not None:
        check_output_file(Path(path), None)


def write_recipe(path: str | Path, text: str) -> None:
    write_output(Path(path), text.encode(), None)


@contextmanager
def write_recipe_with_rollback(path: str | Path | None, text: str) -> Iterator[None]:
    """Write the recipe unless `path` is None, and undo the write if the block raises an exception."""
    if path is None:
        yield
        return
    target = Path(os.path.realpath(path))
    previous_size = target.stat().st_size if target.is_file() else None
    if not previous_size or target.read_bytes() != text.encode():
        write_recipe(path, text)  # raises for an existing file that is not empty
    try:
        yield
    except Exception:
        with suppress(OSError):
            if previous_size is None:
                target.unlink()
            else:
                os.truncate(target, previous_size)
        raise


def _find_numbered_path(directory: Path, stem: str, text: str) -> Path:
    """Return the first of `STEM-1.toml`, `STEM-2.toml` and so on that is unused or contains `text`."""
    number = 1
    while os.path.lexists(path := directory / f"{stem}-{number}.toml"):
        if _has_text(path, text):
            break
        number += 1
    return path


def write_numbered_recipe(directory: Path, stem: str, text: str) -> Path:
    with write_numbered_recipe_with_rollback(directory, stem, text) as path:
        return path


@contextmanager
def write_numbered_recipe_with_rollback(directory: Path, stem: str, text: str) -> Iterator[Path]:
    """Yield the path of a `STEM-N.toml` that contains `text`. Delete a new file if the block raises."""
    path, is_new = _reserve_numbered_path(directory, stem, text)
    try:
        if is_new:
            write_recipe(path, text)
        yield path
    except Exception:
        if is_new:
            with suppress(OSError):
                path.unlink()
        raise


def _reserve_numbered_path(directory: Path, stem: str, text: str) -> tuple[Path, bool]:
    """Return the path, and whether it was created. Creation is exclusive, so no two commands share one."""
    while not _has_text(path := _find_numbered_path(directory, stem, text), text):
        check_output_location(path)
        directory.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):  # another command created it since the search
            path.touch(exist_ok=False)
            return path, True
    return path, False


def _has_text(path: Path, text: str) -> bool:
    return path.is_file() and path.read_bytes() == text.encode()
