"""Summaries of the gate's log of real-frame reads, grouped by origin and purpose."""

import re
from collections.abc import Iterable
from pathlib import PureWindowsPath
from typing import Literal

import msgspec

from engine.report.path_redaction import format_short_path
from guards.frame_ids import parse_frame_id
from ledger.transaction import Transaction

ReadKind = Literal["points", "labels"]
_SOURCE_ORIGIN = re.compile(r"(source|the labels of) ('.*')", re.DOTALL)
_CLOUD_FILE = re.compile(r"\.(bin|npy|ply|pcd)$", re.IGNORECASE)
_LABEL_FILE = re.compile(r"\.(json|txt|pkl|pickle)$", re.IGNORECASE)


class FrameSpan(msgspec.Struct, frozen=True):
    count: int  # of distinct frames
    first: str
    last: str

    @classmethod
    def from_names(cls, names: Iterable[str]) -> "FrameSpan":
        """Summarise frame names. Names with the same id, such as `6498` and `006498.ply`, count once."""
        ids = {
            parse_frame_id(name) or (name, 0): _CLOUD_FILE.sub("", PureWindowsPath(name).name)
            for name in sorted(names)
        }
        return cls(len(ids), ids[min(ids)], ids[max(ids)])

    def __str__(self) -> str:
        if self.count == 1:
            return f"1 frame, id {self.first}"
        return f"{self.count:,} frames, ids {self.first} to {self.last}"


class AccessSummary(msgspec.Struct, frozen=True):
    origin: str  # a quoted source name, or a path without its directories
    purpose: str
    read: ReadKind
    frames: FrameSpan


def list_accesses(ledger: Transaction, *, allowed: bool) -> list[AccessSummary]:
    """Return the allowed or the refused reads, in order of first access."""
    rows = ledger.fetch_rows(
        "SELECT origin, purpose, list(DISTINCT frame) FROM frame_accesses WHERE allowed = ? "
        "GROUP BY ALL ORDER BY min(created_at), origin, purpose",
        allowed,
    )
    summaries = []
    for origin, purpose, frames in rows:
        source_match = _SOURCE_ORIGIN.fullmatch(origin)
        is_points = source_match[1] == "source" if source_match else _is_cloud_read(origin, purpose, frames)
        name = source_match[2] if source_match else format_short_path(origin)
        summaries.append(
            AccessSummary(name, purpose, "points" if is_points else "labels", FrameSpan.from_names(frames))
        )
    return summaries


def _is_cloud_read(path: str, purpose: str, frames: list[str]) -> bool:
    """Return whether a logged read was of point clouds, which are logged by directory and file name.

    Any other read is disclosed as a label read, which is the more serious use.
    """
    has_cloud_names = all(map(_CLOUD_FILE.search, frames)) and not _LABEL_FILE.search(path)
    return has_cloud_names or purpose == "fingerprinting"
