"""Plans a reshard: the cheapest sequence of moves from one layout to another.

Take a sum that is partial over "data" and replicated over "model", and is wanted as P("model").
A `psum` and then a slice would do, but slicing first makes the `psum` smaller. With more axes the
orders are many, so an A* search over layouts finds the one that sends least.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

from jaxpipe.ir.layout import Axes, Dims, Layout, Sizes, ways


@dataclass(frozen=True)
class Move:
    """One step of a reshard: a single collective, or local work.

    An axis joins or leaves a dimension only at its least significant end.

    Attributes:
      kind: "slice", "mask", "all_gather", "all_to_all", "psum", "pmax", "pmin" or "psum_scatter".
      axes: The axes, sorted, whose part in the layout changes.
      source: The layout before the move.
      layout: The layout after it.
      sent: How many elements one device sends, if the devices form a ring.
    """

    kind: str
    axes: Axes
    source: Layout
    layout: Layout
    sent: float


def plan(shape: tuple[int, ...], source: Layout, target: Layout, sizes: Sizes) -> tuple[Move, ...]:
    """The moves that send least; of those, the fewest collectives, then the least memory.

    They must be safe under a guard that differs between ranks. So none is a `ppermute`, and none
    uses an axis that neither layout names, or one that is already where `target` wants it.
    """
    if source == target:
        return ()
    return _plan(tuple(shape), source, target, tuple(sizes.items()))


@lru_cache(maxsize=1 << 16)
def _plan(
    shape: tuple[int, ...], source: Layout, target: Layout, mesh: tuple[tuple[str, int], ...]
) -> tuple[Move, ...]:
    # Costs are proportional to the array's size, so shapes that divide alike share a search.
    named = {*source.sharded, *source.partial, *target.sharded, *target.partial}
    sizes = {axis: size for axis, size in mesh if axis in named}
    devices = ways(sizes, sizes)
    small = tuple(math.gcd(length, devices) for length in shape)
    scale = math.prod(shape) // math.prod(small)
    moves = _search(small, source, target, tuple(sizes.items()))
    return tuple(replace(move, sent=move.sent * scale) for move in moves)


@lru_cache(maxsize=1 << 14)
def _search(
    shape: tuple[int, ...], source: Layout, target: Layout, mesh: tuple[tuple[str, int], ...]
) -> tuple[Move, ...]:
    return _Search(shape, source, target, dict(mesh)).cheapest()


class _Waypoint(NamedTuple):
    """A layout on the way from the source to the target.

    Attributes:
      dims: The axes that split each dimension now.
      unreduced: The source's partial axes that are still to be reduced.
      unmasked: The target's partial axes that a mask has yet to make partial.
    """

    dims: Dims
    unreduced: Axes
    unmasked: Axes


_Hop = tuple[str, Axes, _Waypoint]


class _Search:
    """An A* search over layouts, whose steps are moves.

    Sizes are counted in units of 1/devices² of the array. They are then integers, so equal costs
    compare equal.
    """

    def __init__(self, shape: tuple[int, ...], source: Layout, target: Layout, sizes: Sizes):
        self.shape, self.source, self.target = shape, source, target
        self.ways = cache(partial(ways, sizes=sizes))
        self.devices = ways(sizes, sizes)
        alike = source.combine == target.combine
        kept = [axis for axis in source.partial if alike and axis in target.partial]
        unreduced, unmasked = without(source.partial, kept), without(target.partial, kept)
        self.start = _Waypoint(source.dims, unreduced, unmasked)
        self.to_shard = target.sharded
        self.to_replicate = without(tuple(sizes), target.sharded + target.partial)
        self.least = self.devices * ways(kept, sizes)  # A part that every other axis splits.

    def cheapest(self) -> tuple[Move, ...]:
        """The best path. A cost is (elements sent, collectives, largest part held)."""
        goal, order = _Waypoint(self.target.dims, (), ()), itertools.count()
        queue: list[Any] = [((), 0, (0, 0, 0), self.start, ())]
        best = {self.start: (0, 0, 0)}
        while True:
            _, _, cost, state, path = heapq.heappop(queue)
            if state == goal:
                return tuple(self.moves(path))
            if cost > best[state]:
                continue
            size = self.size(state)
            for step in self.steps(state):
                kind, axes, after = step
                sent = _sent(kind, size, self.ways(axes))
                new_cost = (cost[0] + sent, cost[1] + (sent > 0), max(cost[2], self.size(after)))
                if after not in best or new_cost < best[after]:
                    best[after], rest = new_cost, self.lower_bound(after)
                    priority = (
                        new_cost[0] + rest,
                        new_cost[1] + (rest > 0),
                        new_cost[2],
                        len(path),
                    )
                    heapq.heappush(queue, (priority, next(order), new_cost, after, (*path, step)))

    def steps(self, state: _Waypoint) -> Iterator[_Hop]:
        """The moves that can come next.

        An axis is *idle* if the value is replicated over it, but the target is not. Slicing along
        it is free, and shrinks what the other moves send.
        """
        dims, unreduced, unmasked = state
        sharded = sum(dims, ())
        idle = without(self.to_shard + unmasked, sharded + unreduced)
        sliced, waiting = self.settle(dims, idle)
        if waiting != idle:  # No other move can be better than this slice.
            yield "slice", without(idle, waiting), state._replace(dims=sliced)
            return
        for axes in _subsets(unreduced):
            reduced = state._replace(unreduced=without(unreduced, axes))
            yield "p" + self.source.combine, axes, reduced
            if self.source.combine == "sum":
                for after in self.place(dims, axes):
                    yield "psum_scatter", axes, reduced._replace(dims=after)
        for axes, rest in self.removals(dims):
            yield "all_gather", axes, state._replace(dims=rest)
            closed = [d for d in range(len(dims)) if rest[d] != dims[d]]
            for after in self.place(rest, axes, closed):
                yield "all_to_all", axes, state._replace(dims=after)
        if not unreduced or self.source.combine == self.target.combine:
            for axes in _subsets(unmasked):
                rest = tuple(without(held, axes) for held in dims)
                if all(held[: len(left)] == left for held, left in zip(dims, rest, strict=True)):
                    yield "mask", axes, _Waypoint(rest, unreduced, without(unmasked, axes))
        for axis in idle:
            for after in self.park(dims, (axis,), range(len(dims))):
                yield "slice", (axis,), state._replace(dims=after)

    def removals(self, dims: Dims) -> Iterator[tuple[Axes, Dims]]:
        """Every way to take misplaced axes off the ends of dimensions, and what is left."""
        choices = [
            [held[:n] for n in range(_agreement(held, wanted), len(held) + 1)]
            for held, wanted in zip(dims, self.target.dims, strict=True)
        ]
        for rest in itertools.product(*choices):
            if rest != dims:
                yield without(sum(dims, ()), sum(rest, ())), rest

    def settle(self, dims: Dims, axes: Axes, closed: Sequence[int] = ()) -> tuple[Dims, Axes]:
        """Puts those of `axes` that can go straight to their place in the target into `dims`.

        Returns the new dimensions, and the axes that have to wait. The `closed` dimensions take
        none.
        """
        settled = list(dims)
        for d, (held, wanted) in enumerate(zip(dims, self.target.dims, strict=True)):
            if d not in closed and held == wanted[: len(held)]:
                settled[d] += tuple(itertools.takewhile(axes.__contains__, wanted[len(held) :]))
        return tuple(settled), without(axes, sum(settled, ()))

    def place(self, dims: Dims, axes: Axes, closed: Sequence[int] = ()) -> list[Dims]:
        """The ways to shard over `axes` that are worth trying."""
        settled, waiting = self.settle(dims, axes, closed)
        if not waiting:
            return [settled]
        usable = [d for d in range(len(dims)) if d not in closed]
        if len(waiting) > 1:  # Too many to try: on a dimension that is done they block nothing.
            for d in usable:
                done = settled[d] == self.target.dims[d]
                if done and (found := self.park(settled, waiting, [d])):
                    return found
        return self.park(settled, waiting, usable) or self.park(dims, axes, usable)

    def park(self, dims: Dims, axes: Axes, usable: Sequence[int]) -> list[Dims]:
        """Every way to add `axes` to the `usable` dimensions so that they still divide."""
        found = []
        for places in itertools.combinations_with_replacement(usable, len(axes)):
            for order in itertools.permutations(axes):
                after = list(dims)
                for d, axis in zip(places, order, strict=True):
                    after[d] += (axis,)
                if all(self.shape[d] % self.ways(after[d]) == 0 for d in places):
                    found.append(tuple(after))
        return found

    def lower_bound(self, state: _Waypoint) -> int:
        """What is still to be sent, if each collective could run on the smallest part."""
        misplaced = [
            axis
            for held, wanted in zip(state.dims, self.target.dims, strict=True)
            for axis in held[_agreement(held, wanted) :]
        ]
        replicated = without(self.to_replicate, (*misplaced, *state.unreduced))
        gather = self.ways(self.to_replicate) - self.ways(replicated)
        reduce = self.ways(state.unreduced) - 1
        moving = self.ways(tuple([axis for axis in misplaced if axis in self.to_shard]))
        return self.least * (gather + reduce) + _sent("all_to_all", self.least, moving)

    def size(self, state: _Waypoint) -> int:
        """The size of one device's part in `state`."""
        return self.devices**2 // self.ways(sum(state.dims, ()))

    def moves(self, path: Sequence[_Hop]) -> Iterator[Move]:
        layout, before = self.source, self.start
        for kind, axes, state in path:
            pending = state.unreduced + without(self.target.partial, state.unmasked)
            combine = (self.source if state.unreduced else self.target).combine
            after = Layout(state.dims).with_partial(pending, combine)
            sent = _sent(kind, self.size(before), self.ways(axes))
            elements = sent * math.prod(self.shape) / self.devices**2
            yield Move(kind, tuple(sorted(axes)), layout, after, elements)
            layout, before = after, state


def _sent(kind: str, size: int, devices: int) -> int:
    """What each of `devices` sends, if it starts with a part of `size`."""
    if kind in ("slice", "mask"):
        return 0
    if kind == "all_gather":
        return size * (devices - 1)
    rounds = 1 if kind in ("all_to_all", "psum_scatter") else 2
    return rounds * size * (devices - 1) // devices


def without(axes: Axes, removed: Sequence[str]) -> Axes:
    return tuple([axis for axis in axes if axis not in removed])


def _subsets(axes: Axes) -> Iterator[Axes]:
    for count in range(len(axes), 0, -1):
        yield from itertools.combinations(axes, count)


def _agreement(held: Axes, wanted: Axes) -> int:
    """The length of the common prefix."""
    count = min(len(held), len(wanted))
    while held[:count] != wanted[:count]:
        count -= 1
    return count
