"""Reorders a fused dimension, so that each device's share of it holds a part of every piece.

With pieces of 4 and 2 entries in 2 parts, `a a a a b b` becomes `a a b a a b`. To cut that into its
pieces again, it is reshaped to [parts, 3] and cut along the last dimension, which no axis splits.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxpipe.ir.program import Op

Range = tuple[int, int]


@dataclass(frozen=True)
class Order:
    """A dimension of `pieces`, given by their lengths, that is split into `parts`."""

    pieces: tuple[int, ...]
    parts: int

    def apply(self, dim: int, x: Any) -> list[Any]:
        return [self._join(dim, lax.split(x, self.pieces, dim))]

    def restore(self, dim: int, x: Any) -> list[Any]:
        return [lax.concatenate(self._cut(dim, x), dim)]

    def fits(self, op: Op, dim: int) -> bool:
        """Whether `op` cuts the dimension into these pieces, takes one, or does the reverse."""
        ranges, own = ranges_of(op, dim), _consecutive(self.pieces)
        return ranges == own or (op.name in ("slice", "pad") and bool(ranges) and ranges[0] in own)

    def run_end(self, op: Op, dim: int, x: Any, *others: Any) -> Sequence[Any]:
        """Runs an `op` that `fits`, if the whole dimension that it reads or makes is in order."""
        [(start, stop), *_], count = ranges_of(op, dim), len(self.pieces)
        if op.name == "split":
            return self._cut(dim, x)
        if op.name == "concatenate":
            return [self._join(dim, [x, *others])]
        if op.name == "slice":
            ends = start // self.parts, stop // self.parts
            return [_merged(lax.slice_in_dim(self._by_part(dim, x), *ends, axis=dim + 1), dim)]
        if op.name == "pad":
            config = [(0, 0, 0)] * (x.ndim + 1)
            config[dim + 1] = start // self.parts, (sum(self.pieces) - stop) // self.parts, 0
            return [_merged(lax.pad(self._by_part(dim, x), others[0], config), dim)]
        flat = min(op.inputs[0].shape, op.outputs[0].shape, key=len)
        outer = (self.parts, count) if x.shape == flat else (count, self.parts)
        blocks = x.reshape(*flat[:dim], *outer, -1, *flat[dim + 1 :])
        return [jnp.swapaxes(blocks, dim, dim + 1).reshape(op.outputs[0].shape)]

    def _by_part(self, dim: int, x: Any) -> Any:
        return x.reshape(*x.shape[:dim], self.parts, -1, *x.shape[dim + 1 :])

    def _cut(self, dim: int, x: Any) -> list[Any]:
        lengths = [length // self.parts for length in self.pieces]
        return [_merged(y, dim) for y in lax.split(self._by_part(dim, x), lengths, dim + 1)]

    def _join(self, dim: int, pieces: Sequence[Any]) -> Any:
        return _merged(lax.concatenate([self._by_part(dim, x) for x in pieces], dim + 1), dim)


def _merged(x: Any, dim: int) -> Any:
    return lax.collapse(x, dim, dim + 2)


def _consecutive(lengths: Sequence[int]) -> list[Range]:
    return list(itertools.pairwise(itertools.accumulate(map(int, lengths), initial=0)))


def ranges_of(op: Op, dim: int) -> list[Range]:
    """The pieces of `dim` that `op` takes apart or puts together, if that is all that it does.

    For a reshape, `dim` is one of the array with fewer dimensions, as in [3 × n] to [3, n].
    """
    if type(op) is not Op or not (op.inputs and op.outputs):
        return []
    x, y, params = op.inputs[0], op.outputs[0], op.params
    if op.name == "split" and params["axis"] == dim:
        return _consecutive(params["sizes"])
    if op.name == "concatenate" and params["dimension"] == dim:
        return _consecutive([value.shape[dim] for value in op.inputs])
    if op.name == "slice" and max(params["strides"] or [1]) == 1:
        others_whole = all(x.shape[d] == y.shape[d] for d in range(x.ndim) if d != dim)
        return (
            [(params["start_indices"][dim], params["limit_indices"][dim])] if others_whole else []
        )
    if op.name == "pad":
        config = params["padding_config"]
        low, _, inner = config[dim]
        is_plain = not inner and not any(any(each) for d, each in enumerate(config) if d != dim)
        return [(low, low + x.shape[dim])] if is_plain else []
    if op.name == "reshape" and params["dimensions"] is None and x.ndim != y.ndim:
        flat, stacked = sorted([x.shape, y.shape], key=len)
        if dim < len(flat) and flat[:dim] == stacked[:dim] and flat[dim] % stacked[dim] == 0:
            return _consecutive([flat[dim] // stacked[dim]] * stacked[dim])
    return []
