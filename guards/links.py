"""The other frame ids under which a file is known, through symbolic and hard links."""

import os
from collections import defaultdict
from contextlib import suppress
from functools import cache
from pathlib import Path

from guards.frame_ids import FrameIds

_MAX_SYMLINK_DEPTH = 40  # as on Linux


class LinkResolver:
    def __init__(self, ids: FrameIds) -> None:
        self._ids = ids
        self._get_inode_index = cache(_index_inodes)

    def find_frame_ids(self, path: Path) -> list[str]:
        """Return the frame ids of the targets in a symlink chain, and of hard links in their directories."""
        paths = _follow_symlinks(path)
        with suppress(OSError):  # reading the file reports the error
            if (status := path.stat()).st_nlink > 1:
                indexes = [self._get_inode_index(member.parent) for member in paths]
                paths += [link for index in indexes for link in index.get(status.st_ino, ())]
        return list(dict.fromkeys(filter(None, map(self._find_frame_id, paths))))

    def _find_frame_id(self, path: Path) -> str | None:
        """Try the directory names as prefixes too: one can be the scenario of an id such as `10_000043`."""
        names = (path.name, *(f"{directory.name}_{path.name}" for directory in path.parents[:2]))
        return next(filter(self._ids.try_parse, names), None)


def _follow_symlinks(path: Path) -> list[Path]:
    """Return `path` and each of its targets, with their directories resolved."""
    paths: list[Path] = []
    for _ in range(_MAX_SYMLINK_DEPTH):
        paths.append(path := Path(os.path.realpath(path.parent), path.name))
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return paths


def _index_inodes(directory: Path) -> dict[int, list[Path]]:
    index = defaultdict(list)
    with os.scandir(directory) as entries:
        for entry in entries:
            index[entry.inode()].append(Path(entry.path))
    return index
