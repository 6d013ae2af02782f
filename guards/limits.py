"""Size limits on input files, each well above normal use. docs/limits.md lists them."""

from pathlib import Path

from guards.errors import InputError

MAX_TEXT_BYTES = 4_000_000  # a recipe, a config, scores, a list of ids or one frame's labels
MAX_FILE_BYTES = 1_000_000_000  # predictions, a cloud or a checkpoint
MAX_ARCHIVE_BYTES = 4_000_000_000  # both compressed and uncompressed
MAX_MEMBERS = 100_000
MAX_MEMBER_PATH_LENGTH = 1000
MAX_COMPRESSION_RATIO, RATIO_CHECK_MIN_BYTES = 200, 32_000_000
MAX_REAL_FRAMES = 65_536  # in one source: a fingerprint entry has 16 bits for the frame index
MAX_BOXES = 5_000_000
MAX_YAML_VALUES = 100_000  # with every alias expanded


def require_within_limit(location: str | Path, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise InputError(
            f"{location} holds {count:,} {unit}, past the limit of {limit:,}. "
            "Check that it is the right file."
        )


def require_file_size(path: Path, max_bytes: int) -> None:
    require_within_limit(path, path.stat().st_size, max_bytes, "bytes")


def read_limited_bytes(path: Path, max_bytes: int) -> bytes:
    require_file_size(path, max_bytes)
    return path.read_bytes()
