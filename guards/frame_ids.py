"""Parsing and normalisation of frame ids."""

import re
from pathlib import PureWindowsPath
from typing import NamedTuple

from guards.errors import GuardError
from guards.track import Track

_SUFFIX = re.compile(r"(\.(bin|npy|ply|pcd|txt))+$")
_DIGITS = re.compile(r"[0-9]{1,30}")
_SEQUENCE_AND_NUMBER = re.compile(r"(.*?)([0-9]{1,30})")


class FrameId(NamedTuple):
    """`10_000043` is number 43 of sequence `10_`; `006498` is number 6498 of the unnamed sequence."""

    sequence: str
    number: int

    @property
    def pattern(self) -> str:
        return _DIGITS.sub("#", self.sequence)


def parse_frame_id(text: str) -> FrameId | None:
    """Parse an id, ignoring directory, suffix, case and leading zeros. Return None if it has no number."""
    name = PureWindowsPath(text).name if "/" in text or "\\" in text else text
    match = _SEQUENCE_AND_NUMBER.fullmatch(_SUFFIX.sub("", name.strip().lower()))
    if match is None:
        return None
    return FrameId(_DIGITS.sub(lambda digits: str(int(digits[0])), match[1]), int(match[2]))


class FrameIds:
    """A track's test and forbidden frames. A test frame is always forbidden, listed or not."""

    def __init__(self, track: Track) -> None:
        self._track = track
        self.test = {frame: text for text in track.test_ids if (frame := parse_frame_id(text))}
        self.forbidden = {frame: text for text in track.forbidden_ids if (frame := parse_frame_id(text))}
        self.forbidden |= self.test
        self._patterns = {frame.pattern for frame in self.forbidden}

    def try_parse(self, text: str) -> FrameId | None:
        """Return the parsed id, or None if `text` does not have the pattern of this track's ids."""
        frame = parse_frame_id(text)
        return frame if frame is not None and frame.pattern in self._patterns else None

    def parse_id(self, text: str) -> FrameId:
        if (frame := self.try_parse(text)) is None:
            raise GuardError(
                f"'{text}' cannot be read as a {self._track.name} frame id, so it cannot be shown to be "
                f"allowed. Name each real frame by its id in the recording, like {self._track.test_ids[0]}."
            )
        return frame

    def find_test_id(self, text: str) -> str | None:
        """Return the kit's spelling of the test frame that `text` names, or None."""
        frame = self.try_parse(text)
        return self.test.get(frame) if frame else None

    def find_nearest_forbidden(self, frame: FrameId) -> tuple[int, str] | None:
        """Return the distance to the nearest forbidden frame of the same sequence, and that frame's id."""
        same_sequence = (other for other in self.forbidden if other.sequence == frame.sequence)
        return min(
            ((abs(other.number - frame.number), self.forbidden[other]) for other in same_sequence),
            default=None,
        )
