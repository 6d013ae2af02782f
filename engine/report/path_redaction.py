"""Removal of local directory names from output that will be shared."""

import re
from pathlib import PureWindowsPath

# Matches from a root, `~` or drive letter to the last separator. A directory name may contain one space.
_DIRECTORY_PREFIX = re.compile(
    r"""(?<![^\s'"`(\[=,;:>])(?:file://|~|[A-Za-z]:|\\)?[/\\](?:(?:[\w-]+ )?[^\s/\\'"<>]+[/\\])+"""
)
_LAYOUT_NAMES = ("lidar", "pcd", "velodyne", "points", "Label.csv")


def strip_directories(text: str) -> str:
    """Replace the directories of every absolute path in `text` with an ellipsis."""
    return _DIRECTORY_PREFIX.sub("…/", text)


def format_short_path(path: str) -> str:
    """Return the last component of `path`, with its parent if it is a standard dataset layout name."""
    parsed = PureWindowsPath(path)  # splits on both separators
    return f"…/{parsed.parent.name}/{parsed.name}" if parsed.name in _LAYOUT_NAMES else f"…/{parsed.name}"
