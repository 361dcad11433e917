"""Ops that shift entries along a split dimension, for which devices exchange only halos.

The pad pass makes them of slices, pads, concatenations and windows. A `Splice` moves entries, and a
`Blockwise` op then runs its windows on blocks that need nothing from each other.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxpipe.ir.layout import Axes, Sizes, ways
from jaxpipe.ir.ops import Collective
from jaxpipe.ir.program import Op, Value
from jaxpipe.ir.rewrite import Builder
from jaxpipe.sharding.permutes import add_permute, own_entry


class Run(NamedTuple):
    """`length` entries from `start` on in the array number `array`, which go to `place`."""

    array: int
    start: int
    place: int
    length: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Splice(Op):
    """Lays runs of entries from some arrays side by side along `dim`.

    The first operand is a scalar, which fills what no run covers. The arrays follow.

    Attributes:
      runs: In the order of their places, which don't overlap.
      short: For each array and then the result, whether it is only a halo, such as `x[:, -1:]`.
        Those aren't split along `dim`. A short result is all one run.
    """

    name: str = "splice"
    dim: int
    runs: tuple[Run, ...]
    short: tuple[bool, ...]

    def run(self, *args: Any) -> Sequence[Any]:
        (fill, *arrays), [result] = args, self.outputs
        pieces, end = [], 0
        for run in (*self.runs, Run(0, 0, result.shape[self.dim], 0)):
            gap = with_length(result, self.dim, run.place - end)
            pieces.append(lax.full(gap.shape, fill, gap.dtype))
            stop, end = run.start + run.length, run.place + run.length
            pieces.append(lax.slice_in_dim(arrays[run.array], run.start, stop, axis=self.dim))
        return [lax.concatenate([x for x in pieces if x.shape[self.dim]], self.dim)]


class Blocks(NamedTuple):
    """One dimension of a `Blockwise` op, which has `number` blocks of equal length.

    Attributes:
      operands: The dimension in each operand, or None in one that every block reads whole.
      result: The dimension in the result, or None if the blocks' results add up.
      length: A block's length in the first operand.
      kept: The start and the end of what is kept of each block's result, if that isn't all.
    """

    number: int
    operands: tuple[int | None, ...]
    result: int | None
    length: int
    kept: tuple[int, int] | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Blockwise(Op):
    """A convolution or a pooling that runs on each block of its operands by itself.

    A device has one block as a rule. The primitive's parameters are those for one block.
    """

    blocks: tuple[Blocks, ...]

    def bind(self, *args: Any, **changes: Any) -> Sequence[Any]:
        def on_blocks(arrays: Sequence[Any], remaining: Sequence[Blocks]) -> Any:
            if not remaining:
                return Op.bind(self, *arrays, **changes)[0]
            blocks, *rest = remaining
            held = arrays[0].shape[blocks.operands[0]] // blocks.length
            each = zip(arrays, blocks.operands, strict=True)
            pieces = [[x] * held if dim is None else jnp.split(x, held, dim) for x, dim in each]
            results = [on_blocks(block, rest) for block in zip(*pieces, strict=True)]
            if blocks.result is None:
                return reduce(lax.add, results)
            if blocks.kept:
                results = [lax.slice_in_dim(x, *blocks.kept, axis=blocks.result) for x in results]
            return lax.concatenate(results, blocks.result)

        return [on_blocks(args, self.blocks)]


def with_length(value: Value, dim: int, length: int) -> Value:
    """A new value like `value`, with another length along `dim`."""
    return replace(value, shape=(*value.shape[:dim], length, *value.shape[dim + 1 :]))


def add_exchange(builder: Builder, op: Splice, axes: Axes, sizes: Sizes, guarded: bool) -> None:
    """Adds the ops that do `op`, which has one device's types, where `axes` split its dimension.

    Entries that go equally many devices along travel in one permute. A short result is left as a
    partial sum. `guarded` is as in `add_permute`.
    """
    (fill, *arrays), count = op.inputs, ways(axes, sizes)
    messages, places = [], []
    for (array, shift, _), runs in _grouped(op, count).items():
        message, starts = arrays[array], dict.fromkeys(runs, 0)
        if shift:
            width, part = max(run.length for run in runs.values()), message.shape[op.dim]
            starts = {target: min(run.start, part - width) for target, run in runs.items()}
            pairs = [((target - shift) % count, target) for target in runs]
            table = _for_all({source: starts[target] for source, target in pairs}, count)
            halo = with_length(message, op.dim, width)
            builder.add(_Halo((message,), (halo,), op.tag, axes=axes, dim=op.dim, starts=table))
            message = add_permute(builder, halo, axes, pairs, sizes, op.tag, guarded=guarded)
        messages.append(message)
        offsets = {target: run.place - run.start + starts[target] for target, run in runs.items()}
        covered = [runs.get(target, Run(array, 0, 0, 0)) for target in range(count)]
        ends = tuple(run.place + run.length for run in covered)
        places.append(_Source(_for_all(offsets, count), tuple(run.place for run in covered), ends))
    fields: Any = {"axes": axes, "dim": op.dim, "places": tuple(places), "is_term": op.short[-1]}
    builder.add(_Assemble((fill, *messages), op.outputs, op.tag, **fields))


def _grouped(op: Splice, count: int) -> dict[tuple[int, int, int], dict[int, Run]]:
    """The runs within the devices' parts, in groups that have at most one for each target.

    A group's key is the array, how many devices along the target is, and a serial number.
    """
    groups: dict[tuple[int, int, int], dict[int, Run]] = defaultdict(dict)
    for source, target, run in _between_devices(op):
        key = run.array, (target - source) % count, 0
        while target in groups[key]:
            key = *key[:2], key[2] + 1
        groups[key][target] = run
    return groups


def _between_devices(op: Splice) -> Iterator[tuple[int, int, Run]]:
    """The runs of `op`, cut wherever a part ends, each with its source and its target."""
    result_part = op.outputs[0].shape[op.dim]
    for array, start, place, length in op.runs:
        part, end = op.inputs[1 + array].shape[op.dim], start + length
        while start < end:
            (source, first), (target, position) = divmod(start, part), divmod(place, result_part)
            taken = min(end - start, part - first, result_part - position)
            if op.short[array]:  # Every device has all of it.
                source = target
            elif op.short[-1]:
                target = source
            yield source, target, Run(array, first, position, taken)
            start, place = start + taken, place + taken


def _for_all(table: dict[int, int], count: int) -> tuple[int, ...]:
    """An entry for each device. Those that need none repeat another, so that all may be equal."""
    other = next(iter(table.values()))
    return tuple(table.get(device, other) for device in range(count))


@dataclass(frozen=True, eq=False, kw_only=True)
class _Halo(Collective):
    """A slice along `dim`, which on device `i` begins at `starts[i]`."""

    name: str = "local_slice"
    dim: int
    starts: tuple[int, ...]

    def run(self, *args: Any) -> Sequence[Any]:
        start, width = own_entry(self.starts, self.axes), self.outputs[0].shape[self.dim]
        return [lax.dynamic_slice_in_dim(args[0], start, width, self.dim)]


class _Source(NamedTuple):
    """For each device, where an array begins in the result, and the range that it supplies."""

    offsets: tuple[int, ...]
    starts: tuple[int, ...]
    ends: tuple[int, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class _Assemble(Collective):
    """One device's part of a `Splice`, from the fill and an array for each of `places`.

    Attributes:
      is_term: Whether the result is a term of a partial sum, to which the fill must add nothing.
    """

    name: str = "splice"
    dim: int
    places: tuple[_Source, ...]
    is_term: bool

    def run(self, *args: Any) -> Sequence[Any]:
        (fill, *arrays), [result], dim = args, self.outputs, self.dim
        length, zero = result.shape[dim], jnp.zeros((), result.dtype)
        if self.is_term:  # Adding +0.0 would turn -0.0 into +0.0.
            fill = -zero if result.is_inexact else zero
        positions = lax.broadcasted_iota("int32", result.shape, dim)
        y = lax.full(result.shape, fill, result.dtype)
        for x, place in zip(arrays, self.places, strict=True):
            offset, start, end = (own_entry(table, self.axes) for table in place)
            low, high = max(place.offsets), length - x.shape[dim] - min(place.offsets)
            x = lax.pad(x, zero, [(low, high, 0) if d == dim else (0, 0, 0) for d in range(x.ndim)])
            x = lax.dynamic_slice_in_dim(x, low - offset, length, dim)
            y = lax.select((start <= positions) & (positions < end), x, y)
        return [y]
