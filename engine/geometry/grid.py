"""A sorted 2D grid index for batched window queries."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from engine.geometry.device import Array, Device

# Items outside the grid are clamped to its border cells, which is slower but still correct.
_ROWS, _COLUMNS = 512, 4096
_COLUMNS_PER_ROW_HEIGHT = 8
_PAIRS_PER_BATCH = {"cpu": 1 << 16, "cuda": 1 << 23}  # a CPU batch stays in cache
_MARGIN_M = 1e-6


class SpatialGrid:
    """Items sorted by group, row and column, so that a query window is one contiguous slice per row."""

    def __init__(
        self, xy: NDArray[np.floating], group: NDArray[np.int64] | int, row_height_m: float, device: Device
    ) -> None:
        """Index the (N, 2) positions `xy`, in metres. A query matches only items of its `group`."""
        self._device, self._row_height_m = device, row_height_m
        keys = self._compute_row(xy[:, 1])
        keys += group * _ROWS
        keys *= _COLUMNS
        keys += self._compute_column(xy[:, 0])
        # The item index in the low bits makes keys unique, so every device sorts identically.
        self._stride = 1 << len(xy).bit_length()
        keys *= self._stride
        keys += np.arange(len(xy))
        self._keys = device.xp.sort(device.to_device(keys), stable=False)

    @property
    def order(self) -> Array:
        """The (N,) item indices in sorted order. Not cached, because a build holds one grid per cloud."""
        return self._keys & (self._stride - 1)

    def _compute_row(self, y: NDArray[np.floating]) -> NDArray[np.int64]:
        return _compute_cell_index(y, self._row_height_m, _ROWS)

    def _compute_column(self, x: NDArray[np.floating]) -> NDArray[np.int64]:
        return _compute_cell_index(x, self._row_height_m / _COLUMNS_PER_ROW_HEIGHT, _COLUMNS)

    def iter_candidates(
        self, centre: NDArray[np.float64], half_extent: NDArray[np.float64], group: NDArray[np.int64]
    ) -> Iterator[tuple[Array, Array]]:
        """Yield batches of (query index, index into `order`) that cover every query window.

        The windows are `centre` ± `half_extent`, both (Q, 2) in metres, and `group` is (Q,). Items outside a
        window may be included.
        """
        device, xp = self._device, self._device.xp
        low, high = centre - half_extent - _MARGIN_M, centre + half_extent + _MARGIN_M
        first_row = self._compute_row(low[:, 1])
        row_counts = np.maximum(self._compute_row(high[:, 1]) - first_row + 1, 0)
        query = np.repeat(np.arange(len(centre)), row_counts)
        row = np.arange(len(query)) + (first_row - (np.cumsum(row_counts) - row_counts))[query]
        row_key = (group[query] * _ROWS + row) * _COLUMNS

        def search_column(column: NDArray[np.int64]) -> NDArray[np.int64]:
            return device.to_host(
                xp.searchsorted(self._keys, device.to_device((row_key + column[query]) * self._stride))
            )

        start = search_column(self._compute_column(low[:, 0]))
        pair_counts = np.maximum(search_column(self._compute_column(high[:, 0]) + 1) - start, 0)
        pair_offsets = np.cumsum(pair_counts) - pair_counts
        batch_starts = np.flatnonzero(np.diff(pair_offsets // _PAIRS_PER_BATCH[device.name], prepend=-1))
        for first, last in pairwise([*batch_starts.tolist(), len(query)]):
            batch = slice(first, last)
            repeats = device.to_device(pair_counts[batch])
            offset = xp.repeat(
                device.to_device(start[batch] - pair_offsets[batch] + pair_offsets[first]), repeats
            )
            yield xp.repeat(device.to_device(query[batch]), repeats), offset + device.arange(offset.shape[0])


def _compute_cell_index(value: NDArray[np.floating], cell_size: float, cell_count: int) -> NDArray[np.int64]:
    cell = np.multiply(value, 1 / cell_size, dtype=np.float64)
    cell += cell_count // 2
    return np.asarray(cell.clip(0, cell_count - 1, out=cell), np.int64)
