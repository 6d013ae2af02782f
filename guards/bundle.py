"""Uniform read access to the files of a directory or a zip. Nothing is extracted to disk."""

import io
import lzma
import shutil
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath, PureWindowsPath

import msgspec

from guards import limits
from guards.errors import InputError
from guards.file_types import identify_file_type

_READ_CHUNK_BYTES = 64
# The methods of the server's Python 3.13. Later versions add Zstandard, which must not change any result.
_SUPPORTED_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_UNSUPPORTED_METHOD_NAMES = {9: "Deflate64", 20: "Zstandard", 93: "Zstandard", 95: "XZ", 98: "PPMd"}


def is_system_file(name: str) -> bool:
    """Return whether a path is hidden, or is metadata of a file manager or a version control system."""
    parts = PurePosixPath(name).parts
    return any(part.startswith(".") or part in ("__MACOSX", "Thumbs.db", "desktop.ini") for part in parts)


def _iter_files(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield files recursively. Follow symlinks, which are common for large directories, but not cycles."""
    if (resolved := directory.resolve()) in ancestors:
        return
    for entry in directory.iterdir():
        if entry.is_file():
            yield entry
        elif entry.is_dir() and not is_system_file(entry.name):
            yield from _iter_files(entry, ancestors | {resolved})


def normalize_member_path(name: str) -> str:
    """Return the path at which `ZipFile.extractall` writes a member on Linux."""
    return "/".join(part for part in name.split("/") if part not in ("", ".", ".."))


def is_external_path(name: str) -> bool:
    """Return whether some extractor could write a member called `name` outside its target directory."""
    path = PureWindowsPath(name)
    return bool(path.anchor) or ".." in path.parts or "\0" in name


class Bundle:
    """A directory or an open zip. Members are keyed by extracted path; of duplicates, the last is read."""

    def __init__(self, path: Path, archive: zipfile.ZipFile | None) -> None:
        self.path, self._archive = path, archive
        self.zip_entries = archive.infolist() if archive else []
        files = [(normalize_member_path(info.filename), info) for info in self.zip_entries]
        files = [(name, info) for name, info in files if not info.filename.endswith("/")]
        self._entry_by_name = dict(files)
        if archive is None:
            member_sizes = [
                (file.relative_to(path).as_posix(), file.stat().st_size) for file in _iter_files(path)
            ]
        else:
            member_sizes = [(name, info.file_size) for name, info in files]
        self.sizes = dict(sorted(dict(member_sizes).items()))
        self.duplicate_names = [
            name for name, count in Counter(name for name, _ in member_sizes).items() if count > 1
        ]

    def find_members(self, file_name: str) -> list[str]:
        """Return every member called `file_name`, shallowest first."""
        matches = [
            name for name in self.sizes if PurePosixPath(name).name == file_name and not is_system_file(name)
        ]
        return sorted(matches, key=lambda name: name.count("/"))

    def read(self, name: str, max_bytes: int = limits.MAX_FILE_BYTES) -> bytes:
        limits.require_within_limit(f"{self.path}: {name}", self.sizes[name], max_bytes, "bytes")
        if self._archive is None:
            return (self.path / name).read_bytes()
        entry = self._entry_by_name[name]
        if (method := entry.compress_type) not in _SUPPORTED_METHODS:
            method_name = _UNSUPPORTED_METHOD_NAMES.get(method, f"method {method}")
            raise InputError(
                f"{self.path}: {name} is compressed with {method_name}, which the server cannot extract. "
                "Make the zip again with Deflate."
            )
        try:
            with self._archive.open(entry) as member:
                if method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    return member.read(self.sizes[name] + 1)  # decompresses at most the declared size
                # Other methods decompress all of their input, and 4 kB of bzip2 can expand to 4 GB.
                member.MIN_READ_SIZE = _READ_CHUNK_BYTES  # type: ignore[attr-defined]
                shutil.copyfileobj(member, buffer := io.BytesIO(), _READ_CHUNK_BYTES)
                return buffer.getvalue()
        except (
            zipfile.BadZipFile,
            zlib.error,
            lzma.LZMAError,
            EOFError,
            OSError,
            RuntimeError,
            ValueError,
        ) as error:
            raise InputError(
                f"{self.path}: {name} cannot be unpacked ({error}). Make or download the zip again, "
                "with no password."
            ) from error


@contextmanager
def open_bundle(path: Path, *, allow_external_paths: bool = False) -> Iterator[Bundle]:
    """Open a directory or a zip. A member `../a` is read as `a` if `allow_external_paths`, else rejected."""
    if path.is_dir():
        yield Bundle(path, None)
        return
    try:
        limits.require_file_size(path, limits.MAX_ARCHIVE_BYTES)
        archive = zipfile.ZipFile(path)
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not a zip, or is truncated. Make or download it again.") from error
    with archive:
        _require_within_limits(path, archive.infolist(), allow_external_paths)
        yield Bundle(path, archive)


def _require_within_limits(path: Path, members: list[zipfile.ZipInfo], allow_external_paths: bool) -> None:
    limits.require_within_limit(path, len(members), limits.MAX_MEMBERS, "files")
    limits.require_within_limit(
        path, sum(member.file_size for member in members), limits.MAX_ARCHIVE_BYTES, "bytes unpacked"
    )
    for member in members:
        name = member.orig_filename
        if len(name) > limits.MAX_MEMBER_PATH_LENGTH or (is_external_path(name) and not allow_external_paths):
            cause = f"is not a path within the zip, of {limits.MAX_MEMBER_PATH_LENGTH:,} characters at most"
        elif member.file_size > max(
            limits.MAX_COMPRESSION_RATIO * member.compress_size, limits.RATIO_CHECK_MIN_BYTES
        ):
            max_ratio = limits.MAX_COMPRESSION_RATIO
            cause = f"would expand to {member.file_size:,} bytes, over {max_ratio} times its size"
        else:
            continue
        raise InputError(
            f"{path}: {name[:200]!r} {cause}. Check the files, and zip them again from their directory."
        )


def decode_text(data: bytes, location: str | Path) -> str:
    if file_type := identify_file_type(data):
        fix = "Save it as UTF-8" if file_type.endswith("text") else "Check that it is the right file"
        raise InputError(f"{location} is {file_type}, not UTF-8 text. {fix}.")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{location} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error


def encode_pretty_json(document: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(document)) + b"\n"


def contains_files(directory: Path) -> bool:
    """Return whether `directory` exists and contains anything other than system files."""
    return directory.exists() and any(not is_system_file(entry.name) for entry in directory.iterdir())
