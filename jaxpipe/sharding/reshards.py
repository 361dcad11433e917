"""Changing a value's layout: the cheapest sequence of moves, and how each one runs."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxpipe.ir.layout import Axes, Layout, Sizes, ways

Dims = tuple[Axes, ...]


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


class _State(NamedTuple):
    """A layout on the way. Its partial axes are `unreduced` ones, or the target's."""

    dims: Dims
    unreduced: Axes
    unmasked: Axes


_Step = tuple[str, Axes, _State]


class _Search:
    """A* over layouts. Sizes count 1/devices² of the array, so that ties are exact."""

    def __init__(self, shape: tuple[int, ...], source: Layout, target: Layout, sizes: Sizes):
        self.shape, self.source, self.target = shape, source, target
        self.ways = cache(partial(ways, sizes=sizes))
        self.devices = ways(sizes, sizes)
        alike = source.combine == target.combine
        kept = [axis for axis in source.partial if alike and axis in target.partial]
        unreduced, unmasked = _without(source.partial, kept), _without(target.partial, kept)
        self.start = _State(source.dims, unreduced, unmasked)
        self.to_shard = target.sharded
        self.to_replicate = _without(tuple(sizes), target.sharded + target.partial)
        self.least = self.devices * ways(kept, sizes)  # A part that every other axis splits.

    def cheapest(self) -> tuple[Move, ...]:
        goal, order = _State(self.target.dims, (), ()), itertools.count()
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
                total = (cost[0] + sent, cost[1] + (sent > 0), max(cost[2], self.size(after)))
                if after not in best or total < best[after]:
                    best[after], rest = total, self.lower_bound(after)
                    rank = (total[0] + rest, total[1] + (rest > 0), total[2], len(path))
                    heapq.heappush(queue, (rank, next(order), total, after, (*path, step)))

    def steps(self, state: _State) -> Iterator[_Step]:
        """The moves that can come next. An idle axis is sliced early, to shrink the others."""
        dims, unreduced, unmasked = state
        sharded = sum(dims, ())
        idle = _without(self.to_shard + unmasked, sharded + unreduced)
        sliced, waiting = self.settle(dims, idle)
        if waiting != idle:  # It is free, and makes all that follows smaller.
            yield "slice", _without(idle, waiting), state._replace(dims=sliced)
            return
        for axes in _subsets(unreduced):
            reduced = state._replace(unreduced=_without(unreduced, axes))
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
                rest = tuple(_without(held, axes) for held in dims)
                if all(held[: len(left)] == left for held, left in zip(dims, rest, strict=True)):
                    yield "mask", axes, _State(rest, unreduced, _without(unmasked, axes))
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
                yield _without(sum(dims, ()), sum(rest, ())), rest

    def settle(self, dims: Dims, axes: Axes, closed: Sequence[int] = ()) -> tuple[Dims, Axes]:
        """`dims` with those of `axes` that can go where the target has them, and the others."""
        settled = list(dims)
        for d, (held, wanted) in enumerate(zip(dims, self.target.dims, strict=True)):
            if d not in closed and held == wanted[: len(held)]:
                settled[d] += tuple(itertools.takewhile(axes.__contains__, wanted[len(held) :]))
        return tuple(settled), _without(axes, sum(settled, ()))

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

    def lower_bound(self, state: _State) -> int:
        """What is still to be sent, if each collective could run on the smallest part."""
        misplaced = [
            axis
            for held, wanted in zip(state.dims, self.target.dims, strict=True)
            for axis in held[_agreement(held, wanted) :]
        ]
        replicated = _without(self.to_replicate, (*misplaced, *state.unreduced))
        gather = self.ways(self.to_replicate) - self.ways(replicated)
        reduce = self.ways(state.unreduced) - 1
        moving = self.ways(tuple([axis for axis in misplaced if axis in self.to_shard]))
        return self.least * (gather + reduce) + _sent("all_to_all", self.least, moving)

    def size(self, state: _State) -> int:
        return self.devices**2 // self.ways(sum(state.dims, ()))

    def moves(self, path: Sequence[_Step]) -> Iterator[Move]:
        layout, before = self.source, self.start
        for kind, axes, state in path:
            pending = state.unreduced + _without(self.target.partial, state.unmasked)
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


def _without(axes: Axes, removed: Sequence[str]) -> Axes:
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


def apply(move: Move, x: Any) -> Any:
    """Runs `move` on one device's part, inside `shard_map`."""
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        data = apply(move, jax.random.key_data(x))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    leaving, joining = _moved(move.source, move.axes), _moved(move.layout, move.axes)
    match move.kind:
        case "slice":
            for dim, axes in joining.items():
                length = x.shape[dim] // lax.axis_size(axes)
                x = lax.dynamic_slice_in_dim(x, lax.axis_index(axes) * length, length, dim)
            return x
        case "mask":
            return _mask(x, move.axes, leaving, move.layout.combine)
        case "all_gather" if len(leaving) == 1:
            [(dim, axes)] = leaving.items()
            return lax.all_gather(x, axes, axis=dim, tiled=True)
        case "all_gather":
            return _join(lax.all_gather(x, move.axes), move.axes, leaving)
        case "all_to_all":
            blocks = lax.all_to_all(_cut(x, move.axes, joining), move.axes, 0, 0, tiled=True)
            return _join(blocks, move.axes, leaving)
        case "psum" | "psum_scatter" if x.dtype == jnp.bool_:
            return apply(move, x.astype(jnp.int32)) > 0
        case "psum":
            return lax.psum(x, move.axes)
        case "psum_scatter" if len(joining) == 1:
            [(dim, axes)] = joining.items()
            return lax.psum_scatter(x, axes, scatter_dimension=dim, tiled=True)
        case "psum_scatter":
            return lax.psum_scatter(_cut(x, move.axes, joining), move.axes)
    return _extreme(x, move.axes, move.source.combine)


def apply_together(moves: Sequence[Move], xs: Sequence[Any]) -> list[Any]:
    """Runs all-reduces, gathers or reduce-scatters over the same axes as one collective."""
    kind, axes = moves[0].kind, moves[0].axes
    if kind == "psum_scatter":
        xs = [_cut(x, axes, _moved(move.layout, axes)) for move, x in zip(moves, xs, strict=True)]
    # A row for each device's block, or one row. The TPU compiler can crash on a bare vector.
    rows = len(xs[0]) if kind == "psum_scatter" else 1
    shapes = [jnp.shape(x)[kind == "psum_scatter" :] for x in xs]
    sizes = list(map(math.prod, shapes))
    flat = jnp.concatenate([jnp.reshape(x, (rows, n)) for x, n in zip(xs, sizes, strict=True)], 1)
    moved = lax.psum(flat, axes) if kind == "psum" else getattr(lax, kind)(flat, axes, tiled=True)
    each = zip(moves, lax.split(moved, sizes, 1), shapes, strict=True)
    if kind != "all_gather":
        return [x.reshape(shape) for _, x, shape in each]
    return [_join(x.reshape(len(x), *shape), axes, _moved(m.source, axes)) for m, x, shape in each]


def _moved(layout: Layout, axes: Axes) -> dict[int, Axes]:
    """Which of `axes` shard each dimension, for those that have any."""
    found = (tuple(axis for axis in held if axis in axes) for held in layout.dims)
    return {dim: held for dim, held in enumerate(found) if held}


def _mask(x: Any, axes: Axes, leaving: dict[int, Axes], combine: str) -> Any:
    """Leaves each element on one device, and the identity of `combine` on the others."""
    identity = _identity(x.dtype, combine)
    if copies := _without(axes, sum(leaving.values(), ())):
        x = lax.select(lax.axis_index(copies) == 0, x, lax.full_like(x, identity))
    for dim, held in leaving.items():
        shape = (*x.shape[:dim], x.shape[dim] * lax.axis_size(held), *x.shape[dim + 1 :])
        whole = lax.full_like(x, identity, shape=shape)
        x = lax.dynamic_update_slice_in_dim(whole, x, lax.axis_index(held) * x.shape[dim], dim)
    return x


def _identity(dtype: Any, combine: str) -> Any:
    if combine == "sum" or dtype == jnp.bool_:
        return dtype.type(combine == "min")
    if jnp.issubdtype(dtype, jnp.integer):
        return dtype.type(jnp.iinfo(dtype).min if combine == "max" else jnp.iinfo(dtype).max)
    # Some 8-bit floats have no infinity.
    largest = math.inf if math.isinf(dtype.type(math.inf)) else float(jnp.finfo(dtype).max)
    return dtype.type(-largest if combine == "max" else largest)


def _extreme(x: Any, axes: Axes, combine: str) -> Any:
    """`pmax` or `pmin`. They lose NaNs, so floats travel as integers that sort the same way."""
    collective = lax.pmax if combine == "max" else lax.pmin
    if x.dtype == jnp.bool_:
        return collective(x.astype(jnp.uint8), axes) > 0
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return collective(x, axes)
    if x.dtype.itemsize == 1:
        return _extreme(x.astype(jnp.float32), axes, combine).astype(x.dtype)
    ints = jnp.iinfo(f"int{8 * x.dtype.itemsize}")

    def flip(bits: Any) -> Any:
        return jnp.where(bits < 0, bits ^ ints.max, bits)

    nan = ints.max if combine == "max" else ints.min  # Flipped back, either is a NaN.
    ordered = jnp.where(jnp.isnan(x), nan, flip(lax.bitcast_convert_type(x, ints.dtype)))
    return lax.bitcast_convert_type(flip(collective(ordered, axes)), x.dtype)


def _interleaving(ndim: int, axes: Axes, moved: dict[int, Axes]) -> list[int]:
    """The order that puts each of an array's leading `axes` before the dimension that it splits."""
    return [i for d in range(ndim) for i in (*map(axes.index, moved.get(d, ())), len(axes) + d)]


def _cut(x: Any, axes: Axes, joining: dict[int, Axes]) -> Any:
    """`x` as a stack of blocks, one for each device of `axes`."""
    block = [n // lax.axis_size(joining.get(d, ())) for d, n in enumerate(x.shape)]
    shape, order = [*map(lax.axis_size, axes), *block], _interleaving(x.ndim, axes, joining)
    x = jnp.moveaxis(x.reshape([shape[i] for i in order]), range(len(order)), order)
    return x.reshape(lax.axis_size(axes), *block)


def _join(blocks: Any, axes: Axes, leaving: dict[int, Axes]) -> Any:
    """The inverse of `_cut`."""
    block = blocks.shape[1:]
    x = blocks.reshape(*map(lax.axis_size, axes), *block)
    x = x.transpose(_interleaving(len(block), axes, leaving))
    return x.reshape([n * lax.axis_size(leaving.get(d, ())) for d, n in enumerate(block)])
