"""Inference of the layout of a headerless .bin cloud from its content.

At the correct width (floats per point), the columns have different distributions: z varies far less than x or
y, and intensity differs from all three. At a coprime width, every column is the same mixture. A multiple of
the correct width separates the columns equally well, and is detected by its repeated x and y columns.
"""

import math

import numpy as np
from numpy.typing import NDArray

WIDTHS = range(3, 17)
_BLOCK_LENGTH = 60  # consecutive floats in one sampled block
_MAX_SAMPLE_BLOCKS = 200
_WIDTH_SAMPLE_BLOCKS = 80
_MAX_SAMPLE_ROWS = 1000
_MIN_EVIDENCE_NATS = 12.0
_MAX_CHANCE_NATS = 150.0  # spurious evidence for a multiple of the width, on a small crop of a real cloud
_MAX_CDF_DISTANCE = 0.25  # between two samples of one coordinate
_MIN_BEAM_CORRELATION = 0.5


def contains_float64(data: bytes) -> bool:
    if len(data) % 8 or not data:
        return False
    doubles = np.frombuffer(data, "<f8")
    doubles = np.ascontiguousarray(doubles[:: len(doubles) // 4096 + 1])
    doubles = doubles[(doubles != 0) & ~np.isnan(doubles)]
    if not len(doubles) or _compute_implausible_fraction(doubles) > 0.01:
        return False
    # Read as float32, the low 32 bits of a float64 are noise, or zero for round numbers.
    low_halves = doubles.view("<f4")[::2]
    return _compute_implausible_fraction(low_halves) > 0.2 or (
        not low_halves.any() and len(np.unique(doubles)) > 8
    )


def contains_coordinates(values: NDArray[np.floating]) -> bool:
    """Return False if `values` are text, a header, integers or big-endian data, misread as floats."""
    sample = values[: _BLOCK_LENGTH * _MAX_SAMPLE_BLOCKS]
    finite = sample[np.isfinite(sample)]
    # The threshold tolerates one implausible column, such as a timestamp.
    return not len(finite) or _compute_implausible_fraction(finite) < 0.4


def infer_width(values: NDArray[np.floating]) -> int | None:
    """Return the number of floats per point (one of `WIDTHS`), or None if `values` are inconclusive."""
    indices = np.arange(min(len(values), _BLOCK_LENGTH * _WIDTH_SAMPLE_BLOCKS), dtype=np.uint32)
    if len(values) > len(indices):
        starts = np.linspace(0, len(values) - _BLOCK_LENGTH, _WIDTH_SAMPLE_BLOCKS).astype(np.uint32)
        indices = (starts[:, None] + indices[:_BLOCK_LENGTH]).ravel()
    evidence = _compute_evidence(_compress_range(values[indices]), indices)
    best_width = max(WIDTHS, key=evidence.__getitem__)

    def is_sufficient(divisor: int) -> bool:
        chance_gain = _MIN_EVIDENCE_NATS + min(max(evidence[divisor], 0), _MAX_CHANCE_NATS)
        return evidence[best_width] - evidence[divisor] < chance_gain or _has_repeated_positions(
            values, best_width, divisor
        )

    width = next(divisor for divisor in WIDTHS if best_width % divisor == 0 and is_sufficient(divisor))
    coprime_evidence = max(evidence[other] for other in WIDTHS if math.gcd(other, width) == 1)
    return width if evidence[width] > 2 * max(coprime_evidence, 0) + _MIN_EVIDENCE_NATS else None


def _compress_range(values: NDArray[np.floating]) -> NDArray[np.float64]:
    """Apply a signed logarithm, so that a timestamp column does not dominate every variance."""
    with np.errstate(invalid="ignore"):
        return np.arcsinh(np.where(np.isfinite(values), values, 0), dtype=np.float64)


def _compute_evidence(sample: NDArray[np.float64], indices: NDArray[np.uint32]) -> dict[int, float]:
    """Return, by width, the penalised log-likelihood ratio of per-column Gaussians to a single Gaussian.

    `indices` are the indices of `sample` in the file.
    """
    evidence = dict.fromkeys(WIDTHS, 0.0)
    if not len(sample) or not (total_variance := sample.var()) > 0:
        return evidence
    centred = sample - sample.mean()
    squares = centred**2
    for width in WIDTHS:
        column = (indices % width).astype(np.intp)
        # With many columns and few rows, the model overfits any data.
        if (counts := np.bincount(column, minlength=width)).min() >= (3 if width <= 5 else 2 * width):
            variance = np.bincount(column, squares) / counts - (np.bincount(column, centred) / counts) ** 2
            log_ratios = np.log(total_variance / np.maximum(variance, total_variance * 1e-4))
            evidence[width] = float(counts @ log_ratios / 2 - (width - 1))
    return evidence


def _has_repeated_positions(values: NDArray[np.floating], width: int, offset: int) -> bool:
    """Return whether, in rows of `width` floats, the columns at `offset` are another point's position."""
    table = values[: len(values) // width * width].reshape(-1, width)
    table = table[np.linspace(0, len(table) - 1, min(len(table), _MAX_SAMPLE_ROWS)).astype(int)]
    first, second = _compress_range(table[:, :3]), _compress_range(table[:, offset : offset + 3])
    if not (has_returns := first.any(axis=1) & second.any(axis=1)).any():
        return False
    pairs = [(first[has_returns, axis], second[has_returns, axis]) for axis in (0, 1)]
    return all(_compute_cdf_distance(*pair) < _MAX_CDF_DISTANCE for pair in pairs) or all(
        _is_adjacent_beam_pair(*pair) for pair in pairs
    )


def _compute_cdf_distance(first: NDArray[np.float64], second: NDArray[np.float64]) -> float:
    """Return the Kolmogorov-Smirnov statistic of two samples of equal size."""
    pooled = np.concatenate([first, second])
    first_ranks, second_ranks = (np.sort(sample).searchsorted(pooled, "right") for sample in (first, second))
    return float(np.abs(first_ranks - second_ranks).max() / len(first))


def _is_adjacent_beam_pair(first: NDArray[np.float64], second: NDArray[np.float64]) -> bool:
    """Return whether two columns are correlated like consecutive beams, which share an azimuth.

    A colour or a unit normal can be correlated with a coordinate too, but has a different value range.
    """
    covariance = np.mean((first - first.mean()) * (second - second.mean()))
    return bool(
        covariance > _MIN_BEAM_CORRELATION * first.std() * second.std()
        and first.min() < np.median(second) < first.max()
        and np.sinh(np.abs(second).max()) > 1.001
    )


def _compute_implausible_fraction(values: NDArray[np.floating]) -> float:
    with np.errstate(invalid="ignore"):
        magnitude = np.abs(values)
        return float(1 - ((magnitude == 0) | ((magnitude > 1e-12) & (magnitude < 1e7))).mean())
