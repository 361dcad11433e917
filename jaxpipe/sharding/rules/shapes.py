"""Ops that rearrange, cut, join or make arrays, at positions that are the same for all elements."""

from collections.abc import Sequence
from typing import Any

from jax import lax

from jaxpipe.ir.program import Op, Value
from jaxpipe.sharding.rule import Factors, Rule, Shard
from jaxpipe.sharding.rules.common import (
    LocalFunction,
    RuleTable,
    aligned,
    labels,
    linear_in,
    with_local_shape,
)


def _rearranging(
    op: Op, operand: Factors, result: Factors, local: LocalFunction | None = None
) -> Rule:
    """The rule of an op that only moves the elements of like operands to like results."""
    operands, results = (operand,) * len(op.inputs), (result,) * len(op.outputs)
    return Rule(operands, results, linear=linear_in(op, range(len(op.inputs))), local=local)


def _reshape(op: Op) -> Rule:
    """Two dimensions are one factor if equally many elements come before each."""
    [x], [y] = op.inputs, op.outputs
    before = _leading_sizes(x.shape, op.params["dimensions"] or range(x.ndim))
    after = _leading_sizes(y.shape, range(y.ndim))
    names = {size: d for d, size in after.items() if x.size and size in before.values()}
    operand = tuple([names.get(before.get(d, 0)) for d in range(x.ndim)])
    result = tuple([names.get(after.get(d, 0)) for d in range(y.ndim)])
    return _rearranging(op, operand, result, with_local_shape)


def _leading_sizes(shape: tuple[int, ...], order: Sequence[int]) -> dict[int, int]:
    """For each dimension longer than 1, the product of those before it in `order`."""
    sizes, size = {}, 1
    for d in order:
        if shape[d] > 1:
            sizes[d], size = size, size * shape[d]
    return sizes


def _squeeze(op: Op) -> Rule:
    operand = labels(op.inputs[0], op.params["dimensions"])
    return _rearranging(op, operand, tuple(d for d in operand if d is not None))


def _transpose(op: Op) -> Rule:
    return _rearranging(op, labels(op.inputs[0]), tuple(map(int, op.params["permutation"])))


def _broadcast_in_dim(op: Op) -> Rule:
    [x], [y] = op.inputs, op.outputs
    places = zip(op.params["broadcast_dimensions"], x.shape, strict=True)
    operand = tuple([int(d) if length == y.shape[d] else None for d, length in places])
    return _rearranging(op, operand, labels(y), with_local_shape)


def _rev(op: Op) -> Rule:
    factors = labels(op.inputs[0], op.params["dimensions"])
    return _rearranging(op, factors, factors)


def _concatenate(op: Op) -> Rule:
    factors = labels(op.outputs[0], [op.params["dimension"]])
    return _rearranging(op, factors, factors)


def _split(op: Op) -> Rule:
    factors = labels(op.inputs[0], [op.params["axis"]])
    return _rearranging(op, factors, factors)


def _stack(op: Op) -> Rule:
    stacked = labels(op.outputs[0], [op.params["axis"]])
    return _rearranging(op, tuple(d for d in stacked if d is not None), stacked)


def _unstack(op: Op) -> Rule | None:
    stacked = labels(op.inputs[0], [op.params["axis"]])
    rest = tuple(d for d in stacked if d is not None)
    return _rearranging(op, stacked, rest) if op.outputs else None


def _unchanged(x: Value, y: Value) -> Factors:
    """Labels for the dimensions that are equally long in both."""
    return tuple([d if n == y.shape[d] else None for d, n in enumerate(x.shape)])


def _tile(op: Op) -> Rule:
    factors = _unchanged(op.inputs[0], op.outputs[0])
    return _rearranging(op, factors, factors)


def _slice(op: Op) -> Rule:
    """A dimension can be split if all of it is taken, or every n-th element, as in `x[1::2]`."""
    [x], [y] = op.inputs, op.outputs
    strides = op.params["strides"] or (1,) * x.ndim
    factors = labels(x, [d for d in range(x.ndim) if y.shape[d] * strides[d] != x.shape[d]])
    return _rearranging(op, factors, factors, local_slice)


def local_slice(shard: Shard, x: Any) -> Sequence[Any]:
    return shard.bind(x, limit_indices=tuple(map(min, shard.op.params["limit_indices"], x.shape)))


def _pad(op: Op) -> Rule:
    """A dimension can be split if each element gets the same padding: none, or a stride's."""
    config = enumerate(op.params["padding_config"])
    whole = [d for d, (low, high, inner) in config if min(low, high) < 0 or low + high != inner]
    return aligned(op, labels(op.inputs[0], whole), linear_in(op, (0, 1)))


def _dynamic_slice(op: Op) -> Rule:
    # Where the slice is the whole dimension its start is clamped to 0, on any device.
    factors = _unchanged(op.inputs[0], op.outputs[0])
    return aligned(op, factors, linear_in(op, (0,)), with_local_shape)


def _dynamic_update_slice(op: Op) -> Rule:
    return aligned(op, _unchanged(op.inputs[0], op.inputs[1]), linear_in(op, (0, 1)))


def _empty(op: Op) -> Rule:
    return aligned(op, labels(op.outputs[0]), local=with_local_shape)


def _iota(op: Op) -> Rule:
    return aligned(op, labels(op.outputs[0]), local=_local_iota)


def _local_iota(shard: Shard) -> Sequence[Any]:
    # Counted in integers, since a narrow float would be rounded twice.
    [shape], dim = shard.shapes, shard.op.params["dimension"]
    positions = lax.broadcasted_iota(int, shape, dim) + shard.index(dim) * shape[dim]
    return [positions.astype(shard.op.outputs[0].dtype)]


RULES: RuleTable = {
    "broadcast_in_dim": _broadcast_in_dim,
    "concatenate": _concatenate,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "empty": _empty,
    "iota": _iota,
    "pad": _pad,
    "reshape": _reshape,
    "rev": _rev,
    "slice": _slice,
    "split": _split,
    "squeeze": _squeeze,
    "stack": _stack,
    "tile": _tile,
    "transpose": _transpose,
    "unstack": _unstack,
}
