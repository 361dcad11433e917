"""Prices one op or one reshard in seconds, for those who choose layouts."""

import math
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from jaxpipe.ir.layout import Axes, Layout, Sizes, ways
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.sub_axes import whole_axes
from jaxpipe.sharding.reshards import plan, without
from jaxpipe.sharding.solver import Solution
from jaxpipe.target.links import SENT, Links
from jaxpipe.target.timer import Timer

_FUSED = 0.3
"""A cheap op shares its kernel with others, and takes about this share of its time alone."""

_HOLDING = 0.1
"""Holding a value costs this share of writing it, so that of equal layouts the smaller wins."""

_Layouts = tuple[Layout, ...]


class Seconds:
    """The time model, asked about one op or one reshard at a time."""

    def __init__(self, timer: Timer, sizes: Sizes) -> None:
        self._timer, self._sizes = timer, sizes
        self._ops: dict[Hashable, float] = {}

    @property
    def exposed(self) -> float:
        """The share of a collective's time that it costs, even beside kernels."""
        return 1 - self._timer.hardware.overlap

    def running(self, op: Op, factors: Hashable, solutions: Sequence[Solution]) -> np.ndarray:
        """One run of `op`, whose rule has `factors`, under each of `solutions`."""
        key = op.name, factors, *(value.type for value in (*op.inputs, *op.outputs))
        if key not in self._ops:
            alone = Program(tuple(dict.fromkeys(op.inputs)), (op,), op.outputs)
            seconds = max(self._timer.seconds(alone) - self._timer.hardware.kernel_latency, 0.0)
            self._ops[key] = seconds if op.is_expensive else _FUSED * seconds
        parts = [ways(sum(each.split.values(), ()), self._sizes) for each in solutions]
        return self._ops[key] / np.array(parts)

    def holding(self, value: Value, layouts: _Layouts) -> np.ndarray:
        parts = [ways(layout.sharded, self._sizes) for layout in layouts]
        return _HOLDING * self._timer.memory_seconds(value.nbytes) / np.array(parts)

    def resharding(self, value: Value, sources: _Layouts, targets: _Layouts) -> np.ndarray:
        """A table of the collectives' time from each of `sources` to each of `targets`."""
        mesh, links = tuple(self._sizes.items()), self._timer.links
        return _reshard_seconds(links, mesh, value.shape, value.itemsize, sources, targets)

    def transposing(self, value: Value, source: Layout, target: Layout) -> float:
        """The copy that a gather or a reduce-scatter needs, unless it joins consecutive bytes."""
        larger, smaller = sorted((source, target), key=lambda x: ways(x.sharded, self._sizes))
        moved = [d for d in range(value.ndim) if source.dims[d] != target.dims[d]]
        if not moved or (larger is source and not source.partial):
            return 0.0
        if math.prod(smaller.local_shape(value.shape, self._sizes)[: moved[-1]]) == 1:
            return 0.0
        return self._timer.memory_seconds(2 * value.nbytes / ways(larger.sharded, self._sizes))


@lru_cache(maxsize=1 << 13)
def _reshard_seconds(
    links: Links,
    mesh: tuple[tuple[str, int], ...],
    shape: tuple[int, ...],
    itemsize: int,
    sources: _Layouts,
    targets: _Layouts,
) -> np.ndarray:
    table = np.zeros((len(sources), len(targets)))
    for i, source in enumerate(sources):
        part = source.local_shape(shape, dict(mesh))
        for j, target in enumerate(targets):
            table[i, j] = _change_seconds(links, mesh, itemsize, _change(part, source, target))
    return table


class _Change(NamedTuple):
    """What a reshard's time depends on. Many share one, so its moves are searched for once.

    Attributes:
      dims: For each dimension whose axes change: those before, those after, and a part's length.
      rest: The product of a part's other lengths.
      before: The axes over which the array is partial at first, and how it combines.
      after: Likewise at the end.
    """

    dims: tuple[tuple[Axes, Axes, int], ...]
    rest: int
    before: tuple[Axes, str]
    after: tuple[Axes, str]


def _change(part: tuple[int, ...], source: Layout, target: Layout) -> _Change:
    dims, rest = [], 1
    for before, after, length in zip(source.dims, target.dims, part, strict=True):
        if before == after:
            rest *= length
        else:
            dims.append((before, after, length))
    ends = (source.partial, source.combine), (target.partial, target.combine)
    return _Change(tuple(sorted(dims)), rest, *ends)


@lru_cache(maxsize=1 << 15)
def _change_seconds(
    links: Links, mesh: tuple[tuple[str, int], ...], itemsize: int, change: _Change
) -> float:
    sizes = dict(mesh)
    befores, afters, part = zip(*change.dims, ((), (), change.rest), strict=True)
    shape = tuple(length * ways(axes, sizes) for length, axes in zip(part, befores, strict=True))
    source, (partial, combine) = Layout(befores, *change.before), change.after
    # Zeros around a part would make it a partial sum for free, but `localize` may gather it.
    target = Layout(afters).with_partial(without(partial, source.sharded), combine)

    seconds = 0.0
    for move in plan(shape, source, target, sizes):
        if move.sent:
            devices = ways(move.axes, sizes)
            nbytes = itemsize * move.sent / SENT[move.kind](devices)
            seconds += links.seconds(move.kind, whole_axes(move.axes), nbytes, devices)
    return seconds
