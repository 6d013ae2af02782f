"""The notes and input digests that a build or an analysis accumulates."""

import threading
from collections.abc import Mapping

from ledger.sources import merge_inputs


class BuildLog:
    """Thread-safe. Notes are unique, in order of first occurrence."""

    def __init__(self) -> None:
        # `LineageCheck` appends to this list without the lock, so `notes` removes duplicates again.
        self.note_buffer: list[str] = []
        self._input_digests: dict[str, str] = {}
        self._lock = threading.Lock()

    @property
    def notes(self) -> list[str]:
        with self._lock:
            return list(dict.fromkeys(self.note_buffer.copy()))

    @property
    def input_digests(self) -> dict[str, str]:
        """Every input that an analysis has read, by lineage key."""
        with self._lock:
            return dict(self._input_digests)

    def add_note(self, text: str) -> None:
        with self._lock:
            if text not in self.note_buffer:
                self.note_buffer.append(text)

    def add_input_digests(self, digests: Mapping[str, str]) -> None:
        with self._lock:
            self._input_digests = merge_inputs(self._input_digests, digests)
