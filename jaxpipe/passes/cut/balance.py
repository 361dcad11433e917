"""Assigning a line of segments to chunks, so that the slowest chunk is as fast as it can be.

Segments that cost 1, 4, 4, 4 and 6 go to three chunks as [1, 4], [4, 4] and [6], whose slowest
takes 8. This is the linear partition problem, solved by dynamic programming over the chunks. Many
cuts can have the same slowest chunk, so a second run takes the one with the least sum of squares.
"""

from collections.abc import Callable, Sequence

import numpy as np

_Add = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From the total of some chunks and the cost of another, to the total of them all."""


def balance(costs: Sequence[float], allowed: np.ndarray) -> list[int] | None:
    """The chunk of each segment, or None if there is no way to give every chunk one.

    Each step of a scan can be a segment, and a scan over time has thousands. So this never makes a
    table of all pairs of segments.

    Args:
      costs: The cost of each segment.
      allowed: `allowed[segment, chunk]` says whether the segment may be in the chunk.
    """
    count, chunks = allowed.shape
    before = np.concatenate([[0.0], np.cumsum(costs)])  # The cost of the segments before each.
    # [chunk, end] is the earliest start of a chunk that has the segments up to `end - 1`.
    after_forbidden = np.where(allowed, 0, np.arange(1, count + 1)[:, None])
    earliest = np.maximum.accumulate(np.pad(after_forbidden, ((1, 0), (0, 0)))).T

    def search(earliest: np.ndarray, add: _Add, latest: bool) -> tuple[float, list[int]]:
        """Dynamic programming: the least total of the chunks' costs, and the cut with it."""
        best = np.array([0.0] + [np.inf] * count)  # For the chunks so far, by where they end.
        starts = []
        for limits in earliest:
            best, start = _one_chunk_more(best, before, limits, add, latest)
            starts.append(start)
        owners, end = [0] * count, count
        for chunk in reversed(range(chunks)):
            first = starts[chunk][end]
            owners[first:end], end = [chunk] * (end - first), first
        return best[-1], owners

    slowest, _ = search(earliest, np.maximum, latest=True)
    if slowest == np.inf:
        return None
    # Of the cuts with that slowest chunk, take the most even.
    fast_enough = np.maximum(earliest, np.searchsorted(before, before - slowest * (1 + 1e-9)))
    return search(fast_enough, lambda total, cost: total + cost**2, latest=False)[1]


def _one_chunk_more(
    best: np.ndarray, before: np.ndarray, earliest: np.ndarray, add: _Add, latest: bool
) -> tuple[np.ndarray, np.ndarray]:
    """For each place where the next chunk could end, the least total and that chunk's start.

    A later end never has an earlier best start, if ties go to the `latest` start for a maximum, and
    either way for a sum of squares. So each round takes the ends halfway between those that are
    done, and tries only the starts between their neighbours'. That is one pass over the segments.
    """
    count = len(best) - 1
    totals, starts = np.full(count + 1, np.inf), np.zeros(count + 2, int)
    starts[-1] = count
    for step in (1 << bit for bit in reversed(range(count.bit_length()))):
        ends = np.arange(step, count + 1, 2 * step)
        low = np.maximum(starts[ends - step], earliest[ends])
        high = np.minimum(starts[np.minimum(ends + step, count + 1)], ends - 1)
        # The candidates of all ends, in one array. An end without any gets one that is ruled out.
        lengths = np.maximum(high - low + 1, 1)
        offsets, own = np.cumsum(lengths) - lengths, np.repeat(np.arange(len(ends)), lengths)
        tried = low[own] + np.arange(len(own)) - offsets[own]
        found = add(best[tried], before[ends[own]] - before[tried])
        found[tried > high[own]] = np.inf
        least = totals[ends] = np.minimum.reduceat(found, offsets)
        ties = np.where(found == least[own], tried, 0 if latest else count)
        chosen = (np.maximum if latest else np.minimum).reduceat(ties, offsets)
        starts[ends] = np.where(least < np.inf, chosen, low)
    return totals, starts
