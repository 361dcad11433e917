"""Helpers that the modules of rules share."""

from collections.abc import Callable, Container, Sequence
from functools import cache
from typing import Any

import jax.numpy as jnp

from jaxpipe.ir.program import Op, Value
from jaxpipe.sharding.rule import Factors, Rule, Shard

Groups = tuple[tuple[int, ...], ...]
LocalFunction = Callable[..., Sequence[Any]]
RuleTable = dict[str, Callable[[Op], Rule | None]]
"""For each primitive's name, a function from an op to its rule."""


def labels(value: Value, whole: Container[int] = ()) -> Factors:
    """Each dimension's own number, or None for those in `whole`."""
    return tuple([None if d in whole else d for d in range(value.ndim)])


def aligned(
    op: Op, factors: Factors, linear: Groups = (), local: LocalFunction | None = None
) -> Rule:
    """The rule of an op whose arrays all have these labels, unless they are scalars."""
    operands = tuple([factors if value.shape else () for value in op.inputs])
    return Rule(operands, (factors,) * len(op.outputs), linear=linear, local=local)


def batched(op: Op, count: int, linear: Groups = ()) -> Rule:
    """The rule of an op whose arrays share `count` leading dimensions, and need the rest whole."""
    operands = tuple([labels(value, range(count, value.ndim)) for value in op.inputs])
    results = tuple([labels(value, range(count, value.ndim)) for value in op.outputs])
    return Rule(operands, results, linear=linear)


def linear_in(op: Op, *groups: Sequence[int]) -> Groups:
    """Those of `groups` in which the op, linear over the reals, is linear for its dtypes too."""
    result = op.outputs[0].dtype
    return tuple(
        [tuple(g) for g in groups if all(_keeps_sums(op.inputs[i].dtype, result) for i in g)]
    )


@cache
def _keeps_sums(operand: Any, result: Any) -> bool:
    """Whether casting each term of a sum from `operand` to `result` keeps the sum right.

    Floats must not be narrowed, since terms may cancel. Integers wrap, so their type can't change.
    """
    if jnp.issubdtype(operand, jnp.inexact) and jnp.issubdtype(result, jnp.inexact):
        before, after = jnp.finfo(operand), jnp.finfo(result)
        return after.nmant >= before.nmant and after.maxexp >= before.maxexp
    return operand == result and jnp.issubdtype(operand, jnp.integer)


def with_local_shape(shard: Shard, *operands: Any) -> Sequence[Any]:
    """The `local` of a primitive with a parameter that is its result's shape."""
    name = next(key for key in ("shape", "new_sizes", "slice_sizes") if key in shard.op.params)
    return shard.bind(*operands, **{name: shard.shapes[0]})
