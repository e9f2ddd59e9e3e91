"""The kernels of `assignment`. Each returns after a bounded amount of work, and can be resumed.

A row of `costs` is a bidder, which stands for all copies of one point. The columns are the targets,
padded with infinity to a multiple of `WIDE`. `owners` holds each target's bidder, or -1. The
first `n_waiting` entries of `waiting` are the bidders, once for each copy that has no target.
"""

import numpy as np
from numpy.typing import NDArray

from pointcloud_manifold.ops.runtime.jit import inline, kernel
from pointcloud_manifold.ops.runtime.simd import (
    WIDE,
    address,
    count_less,
    full,
    highest,
    load,
    lowest,
    store,
    where_less,
    zeros,
)

#: How many entries of `costs` one call may read. Python notices Ctrl-C only between calls.
BUDGET = 2**25


@inline
def _shortlist(costs: NDArray, prices: NDArray, listed: NDArray) -> tuple[int, float]:
    """List a bidder's cheapest targets. Return their number, and a lower bound on all others."""
    row, extra = address(costs), address(prices)
    minima = load(row, 0) + load(extra, 0)
    for start in range(WIDE, len(costs), WIDE):
        x = load(row, start) + load(extra, start)
        minima = where_less(x, minima, x, minima)
    least, bound = lowest(minima), highest(minima)
    while True:
        count = 0
        for start in range(0, len(costs), WIDE):
            if count_less(full(minima, bound), load(row, start) + load(extra, start)) < WIDE:
                for target in range(start, start + WIDE):
                    if costs[target] + prices[target] <= bound:
                        listed[min(count, len(listed) - 1)] = target
                        count += 1
                if count > len(listed):
                    break
        if count <= len(listed) or bound == least:
            return min(count, len(listed)), bound
        middle = (least + bound) / 2
        bound = middle if middle < bound else least


@kernel
def bid(
    costs: NDArray,
    prices: NDArray,
    owners: NDArray,
    waiting: NDArray,
    n_waiting: int,
    shortlists: tuple[NDArray, NDArray, NDArray, NDArray],
    step: float,
    most: float,
) -> int:
    """Let waiting bidders take their best targets, and return the new `n_waiting`.

    A target's price rises by `step`, plus its lead over the second best, up to `most`. Prices only
    rise, so a bidder's shortlist stays valid until its best entry exceeds the bound on all others.
    """
    targets, listed_costs, counts, bounds = shortlists
    work = 0
    while n_waiting and work < BUDGET:
        bidder = waiting[n_waiting - 1]
        target, best, second = -1, np.inf, np.inf
        for slot in range(counts[bidder]):
            total = listed_costs[bidder, slot] + prices[targets[bidder, slot]]
            second = min(second, max(best, total))
            if total < best:
                target, best = targets[bidder, slot], total
        work += 4 * targets.shape[1]
        if target < 0 or best > bounds[bidder]:
            counts[bidder], bounds[bidder] = _shortlist(costs[bidder], prices, targets[bidder])
            for slot in range(counts[bidder]):
                listed_costs[bidder, slot] = costs[bidder, targets[bidder, slot]]
            work += 2 * len(prices)
            continue
        lead = min(min(second, bounds[bidder]) - best, most)
        prices[target] += lead + max(step, 1e-15 * best)  # A smaller step would be rounded away.
        waiting[n_waiting - 1], owners[target] = owners[target], bidder
        n_waiting -= waiting[n_waiting - 1] < 0
    return n_waiting


@inline
def _relax(
    costs: NDArray,
    prices: NDArray,
    taken: NDArray,
    offset: float,
    bidder: int,
    lengths: NDArray,
    via: NDArray,
) -> int:
    """Shorten the paths to all targets by way of `bidder`, and return the nearest target.

    Among equally near ones, one that is not `taken` (0 or infinity) comes first.
    """
    least = least_free = full(load(address(costs), 0), np.inf)
    for start in range(0, len(costs), WIDE):
        new = load(address(costs), start) + load(address(prices), start) + offset
        old, before = load(address(lengths), start), load(address(via), start)
        if count_less(new, old):
            store(address(via), start, where_less(new, old, full(before, bidder), before))
            old = where_less(new, old, new, old)
            store(address(lengths), start, old)
        free = old + load(address(taken), start)
        least = where_less(old, least, old, least)
        least_free = where_less(free, least_free, free, least_free)
    shortest, start = lowest(least), 0
    ends = lowest(least_free) == shortest
    while True:
        if count_less(full(least, shortest), load(address(lengths), start)) < WIDE:
            for target in range(start, start + WIDE):
                if lengths[target] == shortest and not (ends and taken[target]):
                    return target
        start += WIDE


@kernel
def augment(
    costs: NDArray,
    prices: NDArray,
    owners: NDArray,
    waiting: NDArray,
    n_waiting: int,
    copies: NDArray,
) -> int:
    """Give waiting bidders a target by shortest augmenting paths, and return the new `n_waiting`.

    Every owner must hold a best target at these prices, and still does afterwards.
    """
    width = len(prices)
    lengths, open_prices = zeros((width,), np.float64), zeros((width,), np.float64)
    taken, closed_at = zeros((width,), np.float64), zeros((width,), np.float64)
    via, entries = zeros((width,), np.int32), zeros((len(costs),), np.int64)
    closed = zeros((width,), np.int64)
    for target in range(width):
        open_prices[target] = prices[target]
        taken[target] = np.inf if target >= len(owners) or owners[target] >= 0 else 0.0
    work = 0
    while n_waiting and work < BUDGET:
        n_waiting -= 1
        bidder, target, n_closed, length = waiting[n_waiting], -1, 0, 0.0
        lengths[:] = np.inf
        while bidder >= 0:
            entries[bidder], offset = target, 0.0
            if target >= 0:
                offset = length - (costs[bidder, target] + prices[target])
            # All targets of one bidder are equally good to it, and so equally near.
            first, stop = (0, len(owners)) if copies[bidder] > 1 else (max(target, 0), target + 1)
            for own in range(first, stop):
                if owners[own] == bidder:
                    closed[n_closed] = own
                    closed_at[n_closed] = costs[bidder, own] + prices[own] + offset
                    lengths[own] = open_prices[own] = np.inf
                    n_closed += 1
            target = _relax(costs[bidder], open_prices, taken, offset, bidder, lengths, via)
            bidder, length = owners[target], lengths[target]
            work += 2 * width
        for index in range(n_closed):
            prices[closed[index]] += length - closed_at[index]
            open_prices[closed[index]] = prices[closed[index]]
        taken[target] = np.inf
        while target >= 0:
            owners[target] = via[target]
            target = entries[via[target]]
    return n_waiting
