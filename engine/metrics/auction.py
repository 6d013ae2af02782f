"""Bertsekas's auction algorithm for point-to-point assignment, without a distance matrix.

A sink's cost to a bidder is its distance plus its price. Each bidder takes a sink of near-minimum cost,
raises its price and evicts an earlier bidder. Prices never decrease, so a lower bound on costs stays valid: a
bidder searches again only when its shortlist's minimum cost exceeds its bound on all other sinks.

The compiled functions share one file because Numba's cache misses changes to a callee in another.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
from numba import njit
from numpy.typing import NDArray

from engine.metrics.blocks import BLOCK_SIZE, PointBlocks, build_blocks, compute_block_order
from engine.utils.arrays import Floats

Indices = NDArray[np.uint32]  # unsigned, so that Numba omits its negative-index check

_SHORTLIST_SIZE = 64
_SEARCHES_PER_REFIT = 300
_UNASSIGNED = -1
_MAX_COST = 1e300  # finite, because `fastmath` assumes no infinities


class _Shortlists(NamedTuple):
    sinks: Indices  # (N, _SHORTLIST_SIZE)
    distances: Floats  # (N, _SHORTLIST_SIZE)
    length: NDArray[np.int64]  # (N,)
    unlisted_bound: Floats  # (N,) lower bound on the cost of every unlisted sink
    margin: Floats  # (N,) cost range above the minimum that the next search covers


class _PriceBounds(NamedTuple):
    """Two lower bounds on the prices in each of B blocks: a constant, and a linear function of position."""

    minimum: Floats  # (B,)
    at_centre: Floats  # (B,)
    slope: Floats  # (3, B)


class Auction:
    """An assignment of (N, 3) bidders to (M, 3) distinct sinks, M >= 2, whose capacities total N slots."""

    def __init__(self, bidders: Floats, sinks: Floats, capacities: NDArray[np.int64]) -> None:
        bidder_count, order = len(bidders), compute_block_order(sinks)
        # Shuffle, because neighbours that bid consecutively would mostly evict each other.
        self._bidders = np.random.default_rng(0).permutation(bidders)
        self._blocks = build_blocks(sinks[order])
        self._slot_offsets = np.concatenate([[0], np.cumsum(capacities[order])])
        self.prices = np.zeros(len(sinks))
        self._shortlists = _Shortlists(
            sinks=np.zeros((bidder_count, _SHORTLIST_SIZE), np.uint32),
            distances=np.zeros((bidder_count, _SHORTLIST_SIZE)),
            length=np.zeros(bidder_count, np.int64),
            unlisted_bound=np.full(bidder_count, -_MAX_COST),
            margin=np.zeros(bidder_count),
        )

    def run_round(self, step: float) -> tuple[float, float]:
        """Reassign every bidder, starting from the current prices, with bid increments of at least `step`.

        Return the total distance and the duality gap, which is at most `2 * step` per bidder.
        """
        state = self._bidders, self._blocks, self.prices, self._slot_offsets, self._shortlists
        return _compute_distance_and_gap(*state, _assign_bidders(*state, step))


def _compile_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    options = {"cache": True, "nogil": True, "forceinline": True, "fastmath": True, "error_model": "numpy"}
    return cast(Function, njit(**options)(function))


@_compile_kernel
def _assign_bidders(
    bidders: Floats,
    blocks: PointBlocks,
    prices: Floats,
    slot_offsets: NDArray[np.int64],
    shortlists: _Shortlists,
    step: float,
) -> NDArray[np.int64]:
    """Return the bidder assigned to each slot. A sink's price is the minimum over its slots."""
    bidder_count, block_count = len(bidders), blocks.centre.shape[1]
    slot_bidders, slot_prices = np.full(bidder_count, _UNASSIGNED), np.empty(bidder_count)
    for sink in range(len(prices)):
        for slot in range(slot_offsets[sink], slot_offsets[sink + 1]):
            slot_prices[slot] = prices[sink]
    price_bounds = _PriceBounds(np.empty(block_count), np.empty(block_count), np.empty((3, block_count)))
    bounds, costs, candidates = np.empty(block_count), np.empty(len(prices)), np.empty(len(prices), np.uint32)

    queue, queue_length, search_count = np.arange(bidder_count), bidder_count, 0
    while queue_length:
        round_length, queue_length = queue_length, 0
        for queue_index in range(round_length):
            bidder = queue[queue_index]
            choice, best, second = _find_two_lowest_costs(shortlists, bidder, prices)
            if best > shortlists.unlisted_bound[bidder] + step:
                if search_count % _SEARCHES_PER_REFIT == 0:
                    _fit_price_bounds(blocks, prices, price_bounds)
                search_count += 1
                _bound_costs(bidders[bidder], blocks, price_bounds, bounds)
                _rebuild_shortlist(
                    bidders[bidder],
                    blocks.points,
                    prices,
                    bounds,
                    step,
                    shortlists,
                    bidder,
                    costs,
                    candidates,
                )
                choice, best, second = _find_two_lowest_costs(shortlists, bidder, prices)

            sink = shortlists.sinks[bidder, choice]
            alternative_cost = max(best, min(second, shortlists.unlisted_bound[bidder]))
            bid = alternative_cost + step - shortlists.distances[bidder, choice]
            first_slot = slot_offsets[sink]
            if slot_bidders[first_slot] != _UNASSIGNED:
                queue[queue_length] = slot_bidders[first_slot]
                queue_length += 1
            _replace_heap_root(slot_prices, slot_bidders, first_slot, slot_offsets[sink + 1], bid, bidder)
            prices[sink] = slot_prices[first_slot]
    return slot_bidders


@_compile_kernel
def _compute_distance_and_gap(
    bidders: Floats,
    blocks: PointBlocks,
    prices: Floats,
    slot_offsets: NDArray[np.int64],
    shortlists: _Shortlists,
    slot_bidders: NDArray[np.int64],
) -> tuple[float, float]:
    """Return the total distance and the duality gap.

    By weak duality, no assignment saves more than the sum of the bidders' excess over their minimum cost.
    """
    total = gap = 0.0
    for sink in range(len(prices)):
        for bidder in slot_bidders[slot_offsets[sink] : slot_offsets[sink + 1]]:
            distance = _compute_distance(bidders[bidder], blocks.points, sink)
            min_cost = min(
                _find_two_lowest_costs(shortlists, bidder, prices)[1], shortlists.unlisted_bound[bidder]
            )
            total += distance
            gap += distance + prices[sink] - min_cost
    return total, gap


@_compile_kernel
def _compute_distance(point: Floats, points: Floats, index: Any) -> float:
    dx, dy, dz = points[0, index] - point[0], points[1, index] - point[1], points[2, index] - point[2]
    return float(np.sqrt(dx * dx + dy * dy + dz * dz))


@_compile_kernel
def _find_two_lowest_costs(shortlists: _Shortlists, bidder: int, prices: Floats) -> tuple[int, float, float]:
    """Return the shortlist index of the lowest-cost entry, its cost, and the second lowest cost."""
    choice, best, second = 0, _MAX_COST, _MAX_COST
    for entry in range(shortlists.length[bidder]):
        cost = shortlists.distances[bidder, entry] + prices[shortlists.sinks[bidder, entry]]
        second = min(second, max(best, cost))
        choice = entry if cost < best else choice
        best = min(best, cost)
    return choice, best, second


@_compile_kernel
def _replace_heap_root(
    slot_prices: Floats, slot_bidders: NDArray[np.int64], first: int, stop: int, bid: float, bidder: int
) -> None:
    """Replace a sink's lowest-priced slot. Slots form a min-heap, since thousands of points may coincide."""
    slot, child = first, first + 1
    while child < stop:
        if child + 1 < stop and slot_prices[child + 1] < slot_prices[child]:
            child += 1
        if slot_prices[child] >= bid:
            break
        slot_prices[slot], slot_bidders[slot] = slot_prices[child], slot_bidders[child]
        slot, child = child, 2 * child - first + 1
    slot_prices[slot], slot_bidders[slot] = bid, bidder


@_compile_kernel
def _fit_price_bounds(blocks: PointBlocks, prices: Floats, price_bounds: _PriceBounds) -> None:
    points, centre, weights = blocks.points, blocks.centre, blocks.slope_weights
    for block in range(len(price_bounds.minimum)):
        start, stop = _get_block_range(block, len(prices))
        sx = sy = sz = 0.0
        for sink in range(start, stop):
            price_delta = prices[sink] - prices[start]
            sx = sx + weights[0, sink] * price_delta
            sy = sy + weights[1, sink] * price_delta
            sz = sz + weights[2, sink] * price_delta
        minimum = at_centre = _MAX_COST
        for sink in range(start, stop):
            price_delta = sx * (points[0, sink] - centre[0, block])
            price_delta += sy * (points[1, sink] - centre[1, block])
            price_delta += sz * (points[2, sink] - centre[2, block])
            minimum, at_centre = min(minimum, prices[sink]), min(at_centre, prices[sink] - price_delta)
        price_bounds.minimum[block], price_bounds.at_centre[block] = minimum, at_centre
        price_bounds.slope[0, block], price_bounds.slope[1, block], price_bounds.slope[2, block] = sx, sy, sz


@_compile_kernel
def _bound_costs(point: Floats, blocks: PointBlocks, price_bounds: _PriceBounds, bounds: Floats) -> None:
    """Write a lower bound on each block's costs to `bounds`.

    Along a transport ray, prices decrease as fast as distance increases. The bounding-box distance plus the
    minimum price is loose there; the distance's tangent plane plus the linear price bound is tight.
    """
    x, y, z = point[0], point[1], point[2]
    centre, half, slope = blocks.centre, blocks.half_size, price_bounds.slope
    for block in range(len(bounds)):
        dx, dy, dz = centre[0, block] - x, centre[1, block] - y, centre[2, block] - z
        hx, hy, hz = half[0, block], half[1, block], half[2, block]
        distance = np.sqrt(dx * dx + dy * dy + dz * dz)
        inverse = 1 / max(distance, 1e-100)
        tangent = distance + price_bounds.at_centre[block] - hx * abs(dx * inverse + slope[0, block])
        tangent -= hy * abs(dy * inverse + slope[1, block]) + hz * abs(dz * inverse + slope[2, block])
        ex, ey, ez = max(abs(dx) - hx, 0.0), max(abs(dy) - hy, 0.0), max(abs(dz) - hz, 0.0)
        bounds[block] = max(tangent, np.sqrt(ex * ex + ey * ey + ez * ez) + price_bounds.minimum[block])


@_compile_kernel
def _rebuild_shortlist(
    point: Floats,
    sinks: Floats,
    prices: Floats,
    bounds: Floats,
    step: float,
    shortlists: _Shortlists,
    bidder: int,
    costs: Floats,
    candidates: Indices,
) -> None:
    """Shortlist every sink whose cost is below a limit, which is lowered until the shortlist fits."""
    choice, best, _ = _find_two_lowest_costs(shortlists, bidder, prices)
    best_sink = shortlists.sinks[bidder, choice]
    margin = max(shortlists.margin[bidder], step)
    limit, count = best + margin, 0
    first_block = 0
    for block in range(len(bounds)):
        first_block = block if bounds[block] < bounds[first_block] else first_block
    for unwrapped_block in range(first_block, first_block + len(bounds)):
        block = unwrapped_block if unwrapped_block < len(bounds) else unwrapped_block - len(bounds)
        if bounds[block] >= limit:
            continue
        start, stop = _get_block_range(block, len(prices))
        under_limit = under_best = 0
        offset = np.uint64(count)
        for sink in range(start, stop):
            costs[offset + sink - start] = cost = _compute_distance(point, sinks, sink) + prices[sink]
            under_limit += cost < limit
            under_best += cost < best
        if under_best:
            for sink in range(start, stop):
                if costs[offset + sink - start] < best:
                    best, best_sink = costs[offset + sink - start], np.uint32(sink)
            limit = min(limit, best + margin)
        if under_limit:
            for sink in range(start, stop):
                candidates[offset + sink - start] = sink
            count = _filter_candidates(limit, costs, candidates, count, count + int(np.int64(stop - start)))
        if count > 2 * _SHORTLIST_SIZE:
            count, limit = _trim_candidates(costs, candidates, count, best, limit, step)
    count, limit = _trim_candidates(costs, candidates, count, best, limit, step)

    if count == 0:
        candidates[0], count = best_sink, 1
    for entry in range(count):
        shortlists.sinks[bidder, entry] = candidates[entry]
        shortlists.distances[bidder, entry] = _compute_distance(point, sinks, candidates[entry])
    shortlists.length[bidder], shortlists.unlisted_bound[bidder] = count, limit
    shortlists.margin[bidder] = (limit - best) * (2.0 if count < _SHORTLIST_SIZE // 2 else 1.2)


@_compile_kernel
def _trim_candidates(
    costs: Floats, candidates: Indices, count: int, best: float, limit: float, step: float
) -> tuple[int, float]:
    """Lower `limit` until the candidates below it fit in a shortlist. Return the new count and limit."""
    while True:
        below_count = 0
        for entry in range(count):
            below_count += costs[entry] < limit
        if below_count <= _SHORTLIST_SIZE:
            return _filter_candidates(limit, costs, candidates, 0, count), limit
        limit = best + (limit - best) * min(0.8, max(0.25, _SHORTLIST_SIZE / below_count))
        if limit - best < step / 2:
            # Too many ties to list. Any of them suffices, unless a sink costs a whole step less.
            limit = best - 0.99 * step


@_compile_kernel
def _filter_candidates(limit: float, costs: Floats, candidates: Indices, start: int, stop: int) -> int:
    """Compact the entries in [start, stop) whose cost is below `limit`. Return their end index."""
    end = np.uint64(start)
    for entry in range(np.uint64(start), np.uint64(stop)):
        cost = costs[entry]
        costs[end], candidates[end] = cost, candidates[entry]
        end += np.uint64(cost < limit)
    return int(np.int64(end))


@_compile_kernel
def _get_block_range(block: int, point_count: int) -> tuple[np.uint64, np.uint64]:
    return np.uint64(block * BLOCK_SIZE), np.uint64(min((block + 1) * BLOCK_SIZE, point_count))
