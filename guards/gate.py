"""The gate: access control and logging for every read of a real frame."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple

from guards.errors import GuardError
from guards.frame_ids import FrameIds
from guards.links import LinkResolver
from guards.track import Track

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from guards.clouds import Cloud
    from guards.fingerprints import FingerprintSet


Purpose = Literal[
    "import", "alignment", "scoring", "inspection", "statistics", "synthesis", "export",
    "training", "validation", "inference", "post-processing", "fingerprinting", "audit",
]  # fmt: skip
_TEST_CLOUD_PURPOSES = ("inference", "post-processing")


class ForbiddenFrameError(GuardError):
    """The frame is forbidden, within the margin of a forbidden frame, or a copy of one."""


class FrameAccess(NamedTuple):
    frame: str
    origin: str
    purpose: Purpose
    allowed: bool
    reason: str | None = None


@dataclass(frozen=True)
class KnownFrames:
    """Lazy loaders of the fingerprints of forbidden and allowed real frames."""

    version: str = ""  # changes whenever the gate's decision on a synthetic frame could change
    forbidden_version: str = ""  # the same, for a real frame
    forbidden: Callable[[], Sequence[FingerprintSet]] = tuple
    allowed: Callable[[], Sequence[FingerprintSet]] = tuple


class Gate:
    """Access control for real frames. `log` lists every access, denied ones too; the caller stores it."""

    def __init__(self, track: Track, margin: int, known_frames: KnownFrames) -> None:
        self.ids = FrameIds(track)
        self.links = LinkResolver(self.ids)
        self.log: list[FrameAccess] = []
        self.version, self.forbidden_version = known_frames.version, known_frames.forbidden_version
        self._margin, self._known_frames = margin, known_frames

    @cached_property
    def _forbidden_sets(self) -> Sequence[FingerprintSet]:
        return self._known_frames.forbidden()

    @cached_property
    def _real_sets(self) -> Sequence[FingerprintSet]:
        return [*self._forbidden_sets, *self._known_frames.allowed()]

    def read_frame(
        self, name: str, origin: str, purpose: Purpose, load: Callable[[], Cloud], aliases: Sequence[str] = ()
    ) -> Cloud:
        """Check, load and log the real frame `name`. If its id or an alias is rejected, it is not loaded."""
        try:
            is_exempt = self._check_ids(name, aliases, purpose)
            points = load()
            reason = None if is_exempt else self._check_content(name, points, purpose)
        except GuardError as error:
            self.log.append(FrameAccess(name, origin, purpose, False, str(error)))
            raise type(error)(f"{origin}: {error}") from None
        self.log.append(FrameAccess(name, origin, purpose, True, reason))
        return points

    def check_label_access(
        self, name: str, origin: str, purpose: Purpose, aliases: Sequence[str] = ()
    ) -> None:
        """Check and log a read of a frame's labels. Labels have no points, so only the ids are checked."""
        import numpy as np

        self.read_frame(name, origin, purpose, lambda: np.empty((0, 3), np.float32), aliases)

    def is_id_rejected(self, name: str, purpose: Purpose, aliases: Sequence[str] = ()) -> bool:
        """Return whether `read_frame` would reject the frame before loading it. Nothing is logged."""
        try:
            self._check_ids(name, aliases, purpose)
        except GuardError:
            return True
        return False

    def require_synthetic(self, name: str, points: Cloud) -> None:
        """Raise `GuardError` if the cloud contains points of any known real frame."""
        from guards.fingerprints import compute_fingerprint

        if self._real_sets:
            self.require_synthetic_hashes(name, compute_fingerprint(points))

    def require_synthetic_hashes(self, name: str, hashes: NDArray[np.uint64]) -> None:
        for fingerprint_set in self._real_sets:
            if copied := fingerprint_set.estimate_copied_points(hashes):
                raise GuardError(
                    f"{name} is not synthetic: {copied[0]:,} of its points are exact copies of real ones, "
                    f"most of them from frame {copied[1]}. Use only simulated points."
                )

    def _check_ids(self, name: str, aliases: Sequence[str], purpose: Purpose) -> bool:
        is_exempt = self._check_id(name, purpose)
        for alias in aliases:
            try:
                self._check_id(alias, purpose)
            except ForbiddenFrameError as error:
                raise ForbiddenFrameError(f"{name} is a link to {alias}. {error}") from None
        return is_exempt

    def _check_id(self, name: str, purpose: Purpose) -> bool:
        """Return whether `purpose` exempts the frame from the checks. Raise if it is forbidden otherwise."""
        frame = self.ids.parse_id(name)
        is_test = frame in self.ids.test
        if purpose == "fingerprinting" or (is_test and purpose in _TEST_CLOUD_PURPOSES):
            return True
        distance, nearest = self.ids.find_nearest_forbidden(frame) or (self._margin + 1, "")
        if is_test:
            cause = f"is the forbidden test frame {nearest}, open for inference and post-processing only"
        elif distance == 0:
            cause = f"is the forbidden frame {nearest}"
        elif distance <= self._margin:
            cause = f"is {distance} from the forbidden frame {nearest}, within the margin of {self._margin}"
        else:
            return False
        raise ForbiddenFrameError(f"{name} {cause}. Leave it out of {purpose}.")

    def _check_content(self, name: str, points: Cloud, purpose: Purpose) -> str | None:
        """Raise if `points` copy a forbidden frame. For a permitted copy, return the reason to log."""
        from guards.fingerprints import compute_fingerprint

        if not len(points) or not self._forbidden_sets:
            return None
        hashes = compute_fingerprint(points)
        matches = [
            match
            for fingerprint_set in self._forbidden_sets
            for match in fingerprint_set.find_matching_frames(hashes)
        ]
        if not matches:
            return None
        frame, overlap = max(matches, key=lambda match: match.overlap)
        cause = f"is a copy of the forbidden frame {frame}: they share {overlap:.0%} of their exact points"
        if purpose in _TEST_CLOUD_PURPOSES and self.ids.find_test_id(frame):
            return cause
        raise ForbiddenFrameError(f"{name} {cause}. Leave it out of {purpose}.")
