"""`engine diff`: what differs between two submissions, part by part."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np

from engine.submission.results.lookup import read_complete_archive
from engine.workspace.components import Content, load_content
from engine.workspace.name_resolution import find_submission
from engine.workspace.workspace import Workspace
from guards.boxes import Boxes
from guards.errors import InputError
from guards.identity import Identity
from ledger.history import History

_LazyParts = dict[str, tuple[Identity, Callable[[], Content]]]


class PartDiff(msgspec.Struct, frozen=True):
    """The difference in one part. Each pair has the first submission's value, then the second's."""

    status: Literal["identical", "same ranking", "changed"]
    detail: str
    sizes: tuple[int, int]  # box counts, or point counts for the frames
    scores: tuple[float | None, float | None]  # measured AP, or realism


class DiffResult(msgspec.Struct, frozen=True):
    changed: list[str]  # the parts that the server could score differently
    parts: dict[str, PartDiff]


def diff(workspace: Workspace, first: str | Path, second: str | Path) -> DiffResult:
    history = workspace.load_history()
    submissions = _resolve_parts(workspace, history, first), _resolve_parts(workspace, history, second)
    parts = {}
    for part in workspace.track.parts:
        (first_identity, load_first), (second_identity, load_second) = (
            submissions[0][part],
            submissions[1][part],
        )
        first_score, second_score = (
            history.get_score(identity) for identity in (first_identity, second_identity)
        )
        sizes_and_scores = (
            (first_identity.size, second_identity.size),
            (first_score.value if first_score else None, second_score.value if second_score else None),
        )
        if first_identity.id == second_identity.id:
            parts[part] = PartDiff("identical", "", *sizes_and_scores)
        elif first_identity.measured_as == second_identity.measured_as:
            parts[part] = PartDiff("same ranking", "only the scores' values differ", *sizes_and_scores)
        else:
            parts[part] = PartDiff(
                "changed", _describe_difference(load_first(), load_second()), *sizes_and_scores
            )
    return DiffResult([part for part, part_diff in parts.items() if part_diff.status == "changed"], parts)


def _resolve_parts(workspace: Workspace, history: History, zip_or_name: str | Path) -> _LazyParts:
    """Return each part's identity and a loader for its content."""
    target = find_submission(history, zip_or_name)
    if isinstance(target, Path):
        archive = read_complete_archive(workspace, target)
        contents = archive.get_contents()
        identities = archive.compute_identities(workspace.track)
        return {
            part: (identity, partial(contents.__getitem__, part)) for part, identity in identities.items()
        }
    if len(target.parts) < len(workspace.track.parts):
        raise InputError(f"Parts of '{target.name}' are unreadable. `engine validate` lists its problems.")
    return {
        part: (
            Identity(component.id, component.measured_as, component.size),
            partial(load_content, workspace, component),
        )
        for part, component in target.parts.items()
    }


def _describe_difference(old: Content, new: Content) -> str:
    if isinstance(old, Boxes) and isinstance(new, Boxes):
        return _describe_box_difference(old, new)
    pairs = list(zip(old, new, strict=True)) if isinstance(old, list) and isinstance(new, list) else []
    return f"{sum(a.tobytes() != b.tobytes() for a, b in pairs)} of {len(pairs)} frames differ"


def _describe_box_difference(old: Boxes, new: Boxes) -> str:
    if np.array_equal(old.frame, new.frame):
        column_groups = {"position": [0, 1], "z": [2], "length": [3], "width": [4], "height": [5], "yaw": [6]}
        is_different = old.box != new.box
        if not is_different.any():
            return "the same boxes, ranked differently"
        if is_different.sum(axis=1).max() < is_different.shape[1] - 1:  # edited in place, not replaced
            edits = [
                f"{name} in {box_count:,}"
                for name, columns in column_groups.items()
                if (box_count := is_different[:, columns].any(axis=1).sum())
            ]
            return (
                "boxes differ: "
                + ", ".join(edits)
                + (
                    ""
                    if np.array_equal(old.compute_score_ranks(), new.compute_score_ranks())
                    else "; ranked differently"
                )
            )
    before, after = (Counter(map(bytes, np.column_stack([boxes.frame, boxes.box]))) for boxes in (old, new))
    removed_count, added_count = (before - after).total(), (after - before).total()
    if not removed_count and not added_count:
        return "the same boxes, in another order"
    return f"{len(old) - removed_count:,} boxes kept, {removed_count:,} removed, {added_count:,} added"
