"""Identification of a real frame by its exact points, even after renaming, shuffling or subsampling."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from guards.errors import GuardError, InputError

# Different real frames share up to 7% of their points, and two subsamples of one frame about 23%.
MIN_SAME_FRAME_OVERLAP = 0.13
# Simulation reproduces no real point exactly; the allowance is for coordinates rounded to a grid.
MIN_COPIED_POINTS = 32

_FRAME_INDEX_BITS = np.uint64(16)
_FRAME_INDEX_MASK = np.uint64(0xFFFF)
_MAX_ENTRIES = 8_000_000
_MIN_SHARED_HASHES = 4
_MAX_TRACE_HASHES = 200_000
_BLOOM_BATCH_SIZE = 100_000


def compute_fingerprint(points: NDArray[np.float32]) -> NDArray[np.uint64]:
    """Return the sorted, distinct 48-bit point hashes, without the null returns that all frames share."""
    hashes = hash_points(points)
    return _sort_unique(hashes[hashes != 0] >> _FRAME_INDEX_BITS)


def hash_points(points: NDArray[np.float32]) -> NDArray[np.uint64]:
    """Return the (N,) 64-bit hash of each point's x, y and z. A null return hashes to zero."""
    x, y, z = ((points[:, axis].astype(np.float32) + np.float32(0)).view(np.uint32) for axis in range(3))
    return mix_bits(mix_bits(x.astype(np.uint64) << np.uint64(32) | y) ^ z)


def _sort_unique(hashes: NDArray[np.uint64]) -> NDArray[np.uint64]:
    ordered = np.sort(hashes)
    return np.delete(ordered, np.flatnonzero(ordered[1:] == ordered[:-1]))


def mix_bits(value: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Apply the finaliser of SplitMix64."""
    value = (value ^ value >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ value >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return value ^ value >> np.uint64(31)


class Trace:
    """A bottom-k sample of the point hashes of many clouds, which remains after their files are deleted."""

    def __init__(self) -> None:
        self.hashes = np.empty(0, np.uint64)

    def add_hashes(self, hashes: NDArray[np.uint64]) -> None:
        if len(self.hashes) == _MAX_TRACE_HASHES:
            hashes = hashes[hashes < self.hashes[-1]]
        self.hashes = _sort_unique(np.concatenate([self.hashes, hashes]))[:_MAX_TRACE_HASHES]


class FrameMatch(NamedTuple):
    frame: str
    overlap: float  # shared points, as a fraction of the smaller cloud


@dataclass(frozen=True, eq=False)
class FingerprintSet:
    """The fingerprints of several frames. A large set keeps only the hashes divisible by `stride`."""

    frames: tuple[str, ...]
    sizes: tuple[int, ...]  # the number of entries of each frame
    stride: int
    entries: NDArray[np.uint64]  # sorted; a hash in the high 48 bits, its frame's index in the low 16

    @classmethod
    def from_clouds(cls, clouds: Iterable[tuple[str, NDArray[np.float32]]]) -> "FingerprintSet":
        """Build a set from (frame id, points) pairs. Raise `GuardError` if it fails its self-test."""
        frames: list[str] = []
        fingerprints: list[NDArray[np.uint64]] = []
        stride, entry_count, largest = 1, 0, ("", np.empty((0, 3), np.float32))
        for frame, points in clouds:
            if len(frames) > _FRAME_INDEX_MASK:
                raise InputError(
                    f"A source holds at most {_FRAME_INDEX_MASK + 1:,} real frames. Split the directory."
                )
            frames.append(frame)
            fingerprints.append(_sample_hashes(compute_fingerprint(points), stride))
            largest = (frame, points) if len(points) > len(largest[1]) else largest
            if (entry_count := entry_count + len(fingerprints[-1])) > _MAX_ENTRIES:
                stride *= 2
                fingerprints = [_sample_hashes(hashes, stride) for hashes in fingerprints]
                entry_count = sum(map(len, fingerprints))
        indexed_hashes = [
            hashes << _FRAME_INDEX_BITS | np.uint64(frame_index)
            for frame_index, hashes in enumerate(fingerprints)
        ]
        entries = np.sort(np.concatenate([np.empty(0, np.uint64), *indexed_hashes]))
        fingerprint_set = cls(tuple(frames), tuple(map(len, fingerprints)), stride, entries)
        if frames:
            fingerprint_set.run_self_test(*largest)
        return fingerprint_set

    def find_matching_frames(self, hashes: NDArray[np.uint64]) -> list[FrameMatch]:
        """Return the frames of which the cloud is a copy, permutation or subsample, best match first."""
        hashes = _sample_hashes(hashes, self.stride)
        shared_counts = self._count_shared_hashes(hashes)[1]
        smaller_sizes = np.maximum(np.minimum(len(hashes), self.sizes), 1)
        overlap = shared_counts / smaller_sizes
        matching_indices = np.flatnonzero(
            (overlap >= MIN_SAME_FRAME_OVERLAP)
            & (shared_counts >= np.minimum(_MIN_SHARED_HASHES, smaller_sizes))
        )
        return sorted(
            (FrameMatch(self.frames[i], float(overlap[i])) for i in matching_indices),
            key=lambda match: -match.overlap,
        )

    def estimate_copied_points(self, hashes: NDArray[np.uint64]) -> tuple[int, str] | None:
        """Estimate the number of real points in a cloud, and return it with the frame that has the most.

        Return None if the number is too small to be evidence of copying.
        """
        copied_count, shared_counts = self._count_shared_hashes(_sample_hashes(hashes, self.stride))
        if copied_count == 0 or copied_count * self.stride < min(MIN_COPIED_POINTS, len(hashes) / 2):
            return None
        if self.stride > 1 and copied_count < _MIN_SHARED_HASHES:
            return None
        return copied_count * self.stride, self.frames[int(shared_counts.argmax())]

    def run_self_test(self, frame: str, points: NDArray[np.float32]) -> None:
        """Raise unless a subsample of `frame` matches, and a translated copy of it matches no frame."""
        subsample = np.random.default_rng(0).permutation(points[:, :3])[: (len(points) + 1) // 2]
        if not len(hashes := _sample_hashes(compute_fingerprint(subsample), self.stride)):
            return  # the frame has only null returns
        matching_frames = [match.frame for match in self.find_matching_frames(hashes)]
        is_detected = frame in matching_frames and self.estimate_copied_points(hashes)
        translated_hashes = compute_fingerprint(subsample + np.float32(123.456))
        if not is_detected or self.find_matching_frames(translated_hashes):
            raise GuardError(
                f"The fingerprints failed their self-test on {frame}, so they would protect nothing. "
                "Run `engine ledger check`."
            )

    @cached_property
    def _bloom_filter(self) -> NDArray[np.uint64]:
        """A Bloom filter. Most points are in no frame, and it skips the binary search for 98% of them."""
        bloom_filter = np.zeros(max(1 << len(self.entries).bit_length() >> 2, 2), np.uint64)
        for start in range(0, len(self.entries), _BLOOM_BATCH_SIZE):
            word_index, bits = _compute_bloom_bits(
                self.entries[start : start + _BLOOM_BATCH_SIZE] >> _FRAME_INDEX_BITS, len(bloom_filter)
            )
            run_starts = np.flatnonzero(np.diff(word_index, prepend=-1))
            bloom_filter[word_index[run_starts]] |= np.bitwise_or.reduceat(bits, run_starts)
        return bloom_filter

    def _count_shared_hashes(self, hashes: NDArray[np.uint64]) -> tuple[int, NDArray[np.int64]]:
        """Return the number of `hashes` that are in the set, and the number in each frame."""
        if not len(self.entries):
            return 0, np.zeros(len(self.frames), np.int64)
        word_index, bits = _compute_bloom_bits(hashes, len(self._bloom_filter))
        hashes = hashes[self._bloom_filter.take(word_index) & bits == bits]
        start = np.searchsorted(self.entries, hashes << _FRAME_INDEX_BITS)
        is_present = self.entries.take(start, mode="clip") >> _FRAME_INDEX_BITS == hashes
        start = start[is_present]
        entry_counts = (
            np.searchsorted(
                self.entries, hashes[is_present] << _FRAME_INDEX_BITS | _FRAME_INDEX_MASK, "right"
            )
            - start
        )
        rows = np.arange(entry_counts.sum()) + np.repeat(
            start - (np.cumsum(entry_counts) - entry_counts), entry_counts
        )
        frame_indices = (self.entries[rows] & _FRAME_INDEX_MASK).astype(np.int64)
        return len(start), np.bincount(frame_indices, minlength=len(self.frames))


def _compute_bloom_bits(
    hashes: NDArray[np.uint64], word_count: int
) -> tuple[NDArray[np.int64], NDArray[np.uint64]]:
    """Return each hash's word index, from its leading bits, and a two-bit mask independent of any stride."""
    first, second = (np.uint64(1) << (hashes >> np.uint64(shift) & np.uint64(63)) for shift in (13, 19))
    return (hashes >> np.uint64(49 - word_count.bit_length())).view(np.int64), first | second


def _sample_hashes(hashes: NDArray[np.uint64], stride: int) -> NDArray[np.uint64]:
    return hashes if stride == 1 else hashes[hashes & np.uint64(stride - 1) == 0]
