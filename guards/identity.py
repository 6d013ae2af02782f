"""Content hashes of components, and the byte-identity guard."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from guards.boxes import Boxes
from guards.digests import compute_digest
from guards.errors import GuardError


class Identity(NamedTuple):
    id: str  # the SHA-256 of the canonical bytes
    measured_as: str  # the SHA-256 of only the data that the server's score depends on
    size: int  # the number of boxes, or of points


def serialize_class(class_name: str, frame_ids: Sequence[str], boxes: Boxes) -> bytes:
    """Return the canonical bytes: a JSON header, then eight little-endian float64 for each box."""
    counts = np.bincount(boxes.frame, minlength=len(frame_ids)).tolist()
    header = msgspec.json.encode([class_name, list(frame_ids), counts])
    return header + np.column_stack([boxes.box, boxes.score]).astype("<f8").tobytes()


def compute_class_identity(class_name: str, frame_ids: Sequence[str], boxes: Boxes) -> Identity:
    # Equal scores share a rank, since a tie can change AP too. Adding zero normalises -0.0 to 0.0.
    ranked_boxes = boxes.replace_columns(
        score=boxes.compute_score_ranks().astype(np.float64), box=boxes.box + 0.0
    )
    exact_digest, ranked_digest = (
        compute_digest(serialize_class(class_name, frame_ids, variant)) for variant in (boxes, ranked_boxes)
    )
    return Identity(exact_digest, ranked_digest, len(boxes))


def serialize_frame(points: NDArray[np.float32]) -> memoryview:
    """Return a frame in the server's format: little-endian float32, (N, 3)."""
    return np.ascontiguousarray(points[:, :3], "<f4").reshape(-1).view(np.uint8).data


def compute_frames_identity(frames: Sequence[NDArray[np.float32]]) -> Identity:
    content_digest = compute_digest(
        " ".join(compute_digest(serialize_frame(points)) for points in frames).encode()
    )
    return Identity(content_digest, content_digest, sum(map(len, frames)))


def require_identical(written: Mapping[str, str], expected: Mapping[str, str], expected_from: str) -> None:
    """Raise `GuardError` unless each expected part was written with the expected component id."""
    if differing := [part for part in expected if written.get(part) != expected[part]]:
        raise GuardError(
            f"In the written zip, the bytes of {', '.join(differing)} differ from {expected_from}. "
            "The build was stopped and no zip was kept. Run `engine ledger check`, then build again."
        )
