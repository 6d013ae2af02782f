"""Simulation of the server's `ZipFile.extractall` on a zip's paths, without writing any file."""

from pathlib import PurePosixPath

from guards.bundle import Bundle, is_external_path, normalize_member_path
from guards.problems import Problem

_MAX_FILE_NAME_BYTES = 255


def list_directories(bundle: Bundle) -> set[str]:
    """Return every directory that extraction creates, whether or not the zip has an entry for it."""
    directories = {
        normalize_member_path(entry.filename) for entry in bundle.zip_entries if entry.filename.endswith("/")
    }
    for path in [*directories, *bundle.sizes]:
        while (path := path.rpartition("/")[0]) and path not in directories:
            directories.add(path)
    return directories | {""}


def find_path_problems(bundle: Bundle) -> list[Problem]:
    """Return a problem for each member that cannot be extracted, or is extracted to an unintended path."""
    directories = list_directories(bundle)
    problems = [
        Problem("misread", "duplicate-member", name, "is in the zip twice. Keep one.")
        for name in bundle.duplicate_names
    ]
    problems += [
        Problem("rejected", "path-conflict", name, "is both a file and a directory in the zip. Rename one.")
        for name in bundle.sizes
        if name in directories
    ]
    for entry in bundle.zip_entries:
        path = normalize_member_path(entry.filename)
        if any(len(part.encode()) > _MAX_FILE_NAME_BYTES for part in PurePosixPath(path).parts):
            message = (
                f"has a name of over {_MAX_FILE_NAME_BYTES} bytes, which cannot be extracted. Rename it."
            )
            problems.append(Problem("rejected", "name-length", path, message))
        elif path and is_external_path(entry.orig_filename):
            message = (
                f"is not a path within the zip; the server extracts it as {path!r}. Use a relative path."
            )
            problems.append(Problem("misread", "external-path", entry.filename, message))
    return problems
