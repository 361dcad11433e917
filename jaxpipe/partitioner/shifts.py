"""Describes and rewrites ops that shift entries along a split dimension, to exchange only halos.

With the sequence split over four devices, `x[:, 1:]` needs one token from each device's neighbour,
and a convolution of width 3 one from either side. Those few entries are the *halo*. No sharding
rule can say that, so the op would gather the whole sequence. Here such an op is described as an
`Offset` or a `Window`, and rewritten as a `Splice`, which fetches the halos, and local ops.
"""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from jaxpipe.ir.dtypes import has_zero
from jaxpipe.ir.ops import Constant
from jaxpipe.ir.program import Op, Value
from jaxpipe.ir.reductions import identity_of
from jaxpipe.ir.rewrite import Builder
from jaxpipe.sharding.halos import Blocks, Blockwise, Run, Splice, with_length

_POOLS = {"reduce_window_sum": "sum", "reduce_window_max": "max", "reduce_window_min": "min"}
_POOL_GRADIENT = "select_and_scatter_add"
_CONV = "conv_general_dilated"


class ArrayDim(NamedTuple):
    """A dimension of an op's array. `array` counts through its operands and then its results."""

    array: int
    dim: int


@dataclass(frozen=True)
class Offset:
    """A dimension of a slice, a pad, a concatenation or a split.

    Attributes:
      spans: For each array, how much of the longest one its entries reach over. With a stride,
        that is more than its length.
      stride: How far apart the entries of the shorter array are in the longer one.
      is_regular: Whether all strides are alike, so that the op's own rule can split between them.
    """

    op: Op
    dim: int
    spans: dict[int, int]
    stride: int = 1
    is_regular: bool = False

    def long(self, parts: int) -> list[ArrayDim]:
        """The dimensions to split into `parts`, or none if more than a halo would move.

        The other arrays are no longer than a halo, such as the last token's, and stay whole.
        """
        longest, x = max(self.spans.values()), self.op.inputs[0]
        reach = math.ceil(longest / max(parts, 4))  # The longest halo that is worth exchanging.
        if self.dim == x.ndim - 1 > 0 and x.is_inexact:
            # A wide piece of the features is one projection of several, and needs a split too.
            reach = min(reach, max(3, longest // 128))
        long = [array for array, span in self.spans.items() if longest - span <= reach]
        short = sum(span for array, span in self.spans.items() if array not in long)
        lengths = [_arrays(self.op)[array].shape[self.dim] for array in long]
        needs_none = self.is_regular and min(lengths) % parts == 0
        # A short result is summed over the devices, of which all but one give zeros.
        is_summed = any(array >= len(self.op.inputs) and array not in long for array in self.spans)
        if is_summed and (self._fills or not has_zero(x.dtype)):
            return []
        if needs_none or short > reach or min(lengths) < parts or (short and self.stride > 1):
            return []
        return [ArrayDim(array, self.dim) for array in long]

    @property
    def _fills(self) -> bool:
        return self.op.name == "pad" and max(self.op.params["padding_config"][self.dim]) > 0


@dataclass(frozen=True)
class Window:
    """A dimension along which an op reads windows of an image.

    Entry `i` along `follower` goes with `extent` entries from `i * step - low` on, in the image
    with `dilation - 1` holes after each entry. The follower is the result. In the gradient of a
    convolution's kernel it is the second operand, and in that of a pooling the first.
    """

    op: Op
    number: int
    """The position of this dimension in the op's parameters."""
    image: ArrayDim
    follower: ArrayDim
    step: int
    extent: int
    low: int
    dilation: int = 1

    def long(self, parts: int) -> list[ArrayDim]:
        """The dimensions to split into `parts`, or none if more than a halo would move."""
        places = [self.image, self.follower]
        length, count = (_arrays(self.op)[array].shape[dim] for array, dim in places)
        part = math.ceil(length / parts) * self.dilation
        reach = max(self.extent - 1, abs(count * self.step - length * self.dilation))
        # All devices run one program, so each part must begin at the same point of a stride.
        if self.op.name == _POOL_GRADIENT:
            places, misaligned = [*places, ArrayDim(2, self.image.dim)], part % self.step
        else:
            misaligned = math.ceil(count / parts) * self.step % self.dilation
        return [] if reach > part or min(length, count) < parts or misaligned else places


Shift = Offset | Window


def _arrays(op: Op) -> Sequence[Value]:
    return *op.inputs, *op.outputs


def shifts_of(op: Op) -> list[Shift]:
    """The dimensions along which `op` shifts entries, by any amount."""
    if op.name in ("slice", "pad", "concatenate", "split"):
        found: Iterator[Shift] = _offsets(op)
    elif op.name in (*_POOLS, _POOL_GRADIENT, _CONV):
        found = _convolved(op) if op.name == _CONV else _pooled(op)
    else:
        return []
    return list(found) if all(x.size and not x.is_key for x in _arrays(op)) else []


def _offsets(op: Op) -> Iterator[Offset]:
    x, y = op.inputs[0], op.outputs[0]
    if op.name == "slice":
        for dim, stride in enumerate(op.params["strides"] or (1,) * x.ndim):
            if x.shape[dim] != y.shape[dim]:
                stride = stride if y.shape[dim] > 1 else 1
                spans = {0: x.shape[dim], 1: y.shape[dim] * stride}
                yield Offset(op, dim, spans, stride, spans[0] == spans[1])
    elif op.name == "pad":
        for dim, (low, high, inner) in enumerate(op.params["padding_config"]):
            if low or high or inner:
                spans = {0: x.shape[dim] * (inner + 1), 2: y.shape[dim]}
                yield Offset(
                    op, dim, spans, inner + 1, spans[0] == spans[2] and min(low, high) >= 0
                )
    else:
        dim = int(op.params["axis" if op.name == "split" else "dimension"])
        yield Offset(op, dim, {i: value.shape[dim] for i, value in enumerate(_arrays(op))})


def _pooled(op: Op) -> Iterator[Window]:
    params, ones = op.params, (1,) * op.inputs[0].ndim
    image, follower = (1, 0) if op.name == _POOL_GRADIENT else (0, 1)
    for dim, (low, high) in enumerate(params["padding"]):
        spacing = params.get("window_dilation", ones)[dim]
        extent = (params["window_dimensions"][dim] - 1) * spacing + 1
        step, dilation = params["window_strides"][dim], params.get("base_dilation", ones)[dim]
        if low or high or max(extent, step, dilation) > 1:
            places = ArrayDim(image, dim), ArrayDim(follower, dim)
            yield Window(op, dim, *places, step, extent, low, dilation)


def _convolved(op: Op) -> Iterator[Window]:
    """The kernel and the result play the same role, and the longer one follows the image."""
    params = op.params
    for number, (low, high) in enumerate(params["padding"]):
        specs = enumerate(params["dimension_numbers"])
        image, kernel, result = (ArrayDim(array, spec[2 + number]) for array, spec in specs)
        sides = [
            (op.outputs[0].shape[result.dim], params["window_strides"][number], result),
            (op.inputs[1].shape[kernel.dim], params["rhs_dilation"][number], kernel),
        ]
        (_, step, follower), (taps, spacing, _) = sorted(sides, key=lambda side: -side[0])
        extent, dilation = (taps - 1) * spacing + 1, params["lhs_dilation"][number]
        if low or high or max(extent, step, dilation) > 1:
            yield Window(op, number, image, follower, step, extent, low, dilation)


@dataclass(frozen=True)
class HaloRewriter:
    """Adds the ops that take the place of `op`, on arrays that may have a gap at each end.

    Attributes:
      inputs: The operands, with their gaps.
      outputs: Values with the types that the results have with theirs.
    """

    builder: Builder
    op: Op
    inputs: Sequence[Value]
    outputs: Sequence[Value]

    def moved(self, offsets: Sequence[tuple[Offset, int]], position: int) -> Value:
        """The result at `position`, given each offset's count of parts. The last op makes it."""
        op, like = self.op, self.outputs[position]
        long = {
            offset.dim: {place.array for place in offset.long(parts)} for offset, parts in offsets
        }
        if op.name == "slice":
            return self._slice([offset for offset, _ in offsets], long)
        if op.name == "pad":
            return self._pad(long)
        [dim] = long
        pieces = op.outputs if op.name == "split" else op.inputs
        lengths = [piece.shape[dim] for piece in pieces]
        runs = [Run(i, 0, sum(lengths[:i]), length) for i, length in enumerate(lengths)]
        if op.name == "split":
            runs = [Run(0, runs[position].place, 0, lengths[position])]
        arrays = *range(len(op.inputs)), len(op.inputs) + position
        short = [array not in long[dim] for array in arrays]
        return self._splice(self._fill("sum"), self.inputs, dim, like.shape[dim], runs, short)

    def _slice(self, offsets: Sequence[Offset], long: dict[int, set[int]]) -> Value:
        [x], [original], [like], params = self.inputs, self.op.outputs, self.outputs, self.op.params
        starts, limits = params["start_indices"], params["limit_indices"]
        for dim, stride in enumerate(params["strides"] or (1,) * x.ndim):
            if dim not in long and x.shape[dim] != like.shape[dim]:
                x = self._call(lax.slice_in_dim, x, starts[dim], limits[dim], stride, dim)
        for offset in offsets:
            dim, stride = offset.dim, offset.stride
            run = Run(0, starts[dim], 0, (original.shape[dim] - 1) * stride + 1)
            short = False, 1 not in long[dim]
            x = self._splice(self._fill("sum"), [x], dim, like.shape[dim] * stride, [run], short)
            if stride > 1:
                x = self._call(lax.slice_in_dim, x, 0, None, stride, dim)
        return x

    def _pad(self, long: dict[int, set[int]]) -> Value:
        (x, fill), [like], config = self.inputs, self.outputs, self.op.params["padding_config"]
        # Holes after every entry, even the last, are the same on all devices.
        first = [(0, each[2], each[2]) if dim in long else each for dim, each in enumerate(config)]
        if any(map(any, first)):
            pad = partial(lax.pad, padding_config=first)
            [x] = self.builder.call(lambda *args: [pad(*args)], [x, fill], self.op.tag)
        for dim in long:
            low, _, inner = config[dim]
            length, total = (value.shape[dim] for value in (self.op.inputs[0], self.op.outputs[0]))
            runs = _clipped(-low, total, 0, (length - 1) * (inner + 1) + 1)
            short = 0 not in long[dim], 2 not in long[dim]
            x = self._splice(fill, [x], dim, like.shape[dim], runs, short)
        return x

    def windows(self, windows: Sequence[tuple[Window, int]]) -> Value:
        """The result, given the count of parts for each window. The last op makes it."""
        op, inputs = self.op, list(self.inputs)
        padding, blocks = list(op.params["padding"]), []
        for window, parts in windows:
            make = self._pool_gradient_blocks if op.name == _POOL_GRADIENT else self._blocks
            padding[window.number], each = make(inputs, window, parts)
            blocks.append(each)
        params = {**op.params, "padding": tuple(padding)}
        new = op.specialized(Blockwise, params=params, blocks=tuple(blocks))
        return self.builder.add(new.rewired(inputs, [self.outputs[0].fresh()], op.tag))[0]

    def _blocks(
        self, inputs: list[Value], window: Window, parts: int
    ) -> tuple[tuple[int, int], Blocks]:
        """Gives each part of the image all that its windows read. Returns a block's padding too.

        For windows of 3 with a padding of 1, on 8 entries in 2 parts, the blocks are entries -1 to
        4 and 3 to 8. They have the padding in them, so they need none.
        """
        (array, dim), holes, low = window.follower, window.dilation, window.low
        count = (*inputs, *self.outputs)[array].shape[dim] // parts
        end = (count - 1) * window.step + window.extent - low
        first, last = -(low // holes), max((end - 1) // holes, -(low // holes))
        fill, length = self._fill(_POOLS.get(self.op.name, "sum")), last - first + 1
        step = count * window.step // holes
        # The windows of a gap must not meet a NaN that no real window reads.
        windows = _arrays(self.op)[array].shape[dim]
        read = ((windows - 1) * window.step + window.extent - low - 1) // holes + 1
        inputs[0] = self._overlapping(inputs, window.image, fill, parts, first, step, length, read)
        follows_result = array == len(inputs)
        operands = (window.image.dim, None if follows_result else dim)[: len(inputs)]
        blocks = Blocks(parts, operands, dim if follows_result else None, length)
        return (first * holes + low, end - 1 - last * holes), blocks

    def _pool_gradient_blocks(
        self, inputs: list[Value], window: Window, parts: int
    ) -> tuple[tuple[int, int], Blocks]:
        """Likewise, but a block has every window that touches its part, and keeps only that."""
        dim, step, extent, low = window.image.dim, window.step, window.extent, window.low
        part = self.outputs[0].shape[dim] // parts
        first = min(-((extent - 1 - low) // step), low // step)
        last = max((part - 1 + low) // step, -((extent - part - low) // step))
        count, start = last - first + 1, first * step - low
        never_chosen = self._fill("max" if self.op.params["select_prim"] is lax.ge_p else "min")
        zero, length = self._fill("sum"), (count - 1) * step + extent
        inputs[:] = (
            self._overlapping(inputs, window.follower, zero, parts, first, part // step, count),
            self._overlapping(inputs, window.image, never_chosen, parts, start, part, length),
        )
        return (0, 0), Blocks(parts, (dim, dim), dim, count, (-start, part - start))

    def _overlapping(
        self,
        inputs: Sequence[Value],
        place: ArrayDim,
        fill: Value,
        parts: int,
        first: int,
        step: int,
        length: int,
        stop: int = sys.maxsize,
    ) -> Value:
        """`parts` blocks of `length` entries of an operand, `step` apart from `first` on.

        From `stop` on they have the `fill`, as they do past the operand's end.
        """
        end = min(self.op.inputs[place.array].shape[place.dim], stop)
        runs = []
        for i in range(parts):
            runs += _clipped(first + i * step, length, i * length, end)
        x = inputs[place.array]
        return self._splice(fill, [x], place.dim, parts * length, runs, (False, False))

    def _splice(
        self,
        fill: Value,
        arrays: Sequence[Value],
        dim: int,
        length: int,
        runs: Sequence[Run],
        short: Sequence[bool],
    ) -> Value:
        result = with_length(arrays[0], dim, length)
        fields: Any = {"dim": dim, "runs": tuple(runs), "short": tuple(short)}
        return self.builder.add(Splice((fill, *arrays), (result,), self.op.tag, **fields))[0]

    def _fill(self, combine: str) -> Value:
        """A new scalar, which holds the identity of `combine`."""
        scalar = replace(self.inputs[0], shape=(), weak=False)
        number = np.asarray(identity_of(combine, scalar.dtype))
        return self.builder.add(Constant((), (scalar,), self.op.tag, value=number))[0]

    def _call(self, fn: Any, x: Value, *rest: Any) -> Value:
        return self.builder.call(lambda x: [fn(x, *rest)], [x], self.op.tag)[0]


def _clipped(start: int, length: int, place: int, end: int) -> list[Run]:
    """What an array with `end` entries has of the run from `start` on, if it has any."""
    first, stop = max(start, 0), min(start + length, end)
    return [Run(0, first, place + first - start, stop - first)] if first < stop else []
