"""Confidence intervals for AP gains. Frames at 10 Hz are correlated, so time blocks are resampled."""

from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, stdtrit

from engine.metrics.detection import R40, MatchResult, interpolate_precision
from guards.boxes import Boxes
from guards.frame_ids import parse_frame_id

MIN_BLOCKS = 5
_MAX_BLOCKS = 200
_RESAMPLE_COUNT, _BATCH_COUNT = 1000, 10


class Gain(msgspec.Struct, frozen=True):
    """An AP gain and its 95% interval, which is null if too few time blocks contain the class."""

    value: float
    low: float | None = None
    high: float | None = None

    @property
    def is_significant(self) -> bool:
        return self.low is not None and self.high is not None and (self.low > 0 or self.high < 0)

    def __str__(self) -> str:
        interval = "" if self.low is None else f" ({self.low:+.4f} to {self.high:+.4f})"
        return f"{self.value:+.4f}{interval}"


def assign_time_blocks(frame_ids: Sequence[str], frames_per_block: float) -> NDArray[np.int64]:
    """Return each frame's block index, `(N,)`. Frames without a number are treated as consecutive."""
    timestamps = [parse_frame_id(frame) or ("", index) for index, frame in enumerate(frame_ids)]
    blocks, block, start = np.zeros(len(timestamps), np.int64), -1, None
    for index in sorted(range(len(timestamps)), key=timestamps.__getitem__):
        sequence, number = timestamps[index]
        if start is None or sequence != start[0] or number - start[1] >= frames_per_block:
            block, start = block + 1, timestamps[index]
        blocks[index] = block
    return blocks // -(-(block + 1) // _MAX_BLOCKS)


class Bootstrap:
    """A paired block bootstrap: all variants are evaluated on the same resamples."""

    def __init__(self, blocks: NDArray[np.int64], resamples: int = _RESAMPLE_COUNT) -> None:
        self._blocks, self.block_count = blocks, int(blocks.max()) + 1
        probabilities = np.full(self.block_count, 1 / self.block_count)
        self.block_weights = (
            np.random.default_rng(0)
            .multinomial(self.block_count, probabilities, resamples)
            .astype(np.float64)
        )

    def count_labelled_blocks(self, truth: Boxes) -> int:
        """Count the blocks that contain a label; only those inform the variance of the class's gain."""
        return len(np.unique(self._blocks[truth.frame]))

    def estimate_gain(
        self, before: MatchResult, after: MatchResult, truth: Boxes, confidence: float = 0.95
    ) -> Gain:
        value, block_count = after.ap - before.ap, self.count_labelled_blocks(truth)
        if block_count < MIN_BLOCKS:
            return Gain(value)
        upper_quantile = (1 + confidence) / 2
        gains = self.compute_resampled_aps(after, truth) - self.compute_resampled_aps(before, truth)
        low, median, high = np.nanquantile(gains, [1 - upper_quantile, 0.5, upper_quantile])
        # With few blocks the bootstrap underestimates the variance, so apply Student's t correction.
        correction = (
            np.sqrt(block_count / (block_count - 1))
            * stdtrit(block_count - 1, upper_quantile)
            / ndtri(upper_quantile)
        )
        low, high = median + (np.array([low, high]) - median) * correction
        return Gain(value, float(min(low, value)), float(max(high, value)))

    def compute_resampled_aps(self, hits: MatchResult, truth: Boxes) -> NDArray[np.float64]:
        """Return the APs, `(resamples,)`, with NaN for a resample without labels."""
        ranked_blocks = self._blocks[hits.frames]
        # Precision is needed only at true positives, so count each block's boxes between consecutive ones.
        segment = np.searchsorted(hits.ranks, np.arange(len(ranked_blocks)))
        segment_counts = np.bincount(
            segment * self.block_count + ranked_blocks, minlength=(len(hits.ranks) + 1) * self.block_count
        )
        cumulative_counts = segment_counts.reshape(-1, self.block_count)[:-1].cumsum(axis=0, dtype=np.float64)
        label_counts = self.block_weights @ np.bincount(self._blocks[truth.frame], minlength=self.block_count)
        hit_blocks, aps = ranked_blocks[hits.ranks], np.full(len(label_counts), np.nan)
        for rows in np.array_split(np.flatnonzero(label_counts), _BATCH_COUNT):
            weights = self.block_weights[rows]
            true_positives, prediction_counts = (
                weights[:, hit_blocks].cumsum(axis=1),
                np.maximum(weights @ cumulative_counts.T, 1),
            )
            for row, hit_counts, box_counts in zip(rows, true_positives, prediction_counts, strict=True):
                aps[row] = interpolate_precision(hit_counts, box_counts, label_counts[row], R40).mean()
        return aps
