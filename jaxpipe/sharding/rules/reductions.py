"""Ops that combine elements along dimensions: reductions, running totals, sorting and pooling."""

from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp

from jaxpipe.ir.program import Op
from jaxpipe.sharding.rule import Rule
from jaxpipe.sharding.rules.common import Groups, RuleTable, aligned, labels, linear_in


def _reduction(op: Op, axes: Sequence[int], combine: str | None, linear: Groups = ()) -> Rule:
    """The reduced dimensions can be split only if a collective can `combine` the results."""
    operand = labels(op.inputs[0], () if combine else axes)
    result = tuple([d for d in range(len(operand)) if d not in axes])
    operands = tuple([operand if value.shape else () for value in op.inputs])
    return Rule(operands, (result,) * len(op.outputs), combine or "sum", linear)


def _sum(op: Op) -> Rule:
    return _reduction(op, op.params["axes"], "sum", linear_in(op, (0,)))


def _extreme(op: Op, combine: str) -> Rule:
    ordered = not jnp.issubdtype(op.inputs[0].dtype, jnp.complexfloating)
    return _reduction(op, op.params["axes"], combine if ordered else None)


def _logical(op: Op, combine: str) -> Rule:
    """`any` and `all`. On integers they work bit by bit, which no collective does."""
    return _reduction(op, op.params["axes"], combine if op.inputs[0].dtype == jnp.bool_ else None)


def _uncombinable(op: Op, param: str = "axes") -> Rule:
    return _reduction(op, op.params[param], None)


def _along(op: Op, param: str = "axis", groups: Groups = ()) -> Rule:
    """An op that needs all of one dimension, and keeps it."""
    x = op.inputs[0]
    return aligned(op, labels(x, [op.params[param] % x.ndim]), linear_in(op, *groups))


def _windowed(op: Op, groups: Groups = ()) -> Rule:
    """A dimension can be split if the window neither spans, skips nor pads any of it."""
    params, x = op.params, op.inputs[0]
    steps = [params[name] for name in ("window_dimensions", "window_strides")]
    steps.append(params.get("base_dilation", (1,) * x.ndim))
    whole = [d for d in range(x.ndim) if any(params["padding"][d]) or any(s[d] > 1 for s in steps)]
    return aligned(op, labels(x, whole), linear_in(op, *groups))


RULES: RuleTable = {
    "reduce_sum": _sum,
    "reduce_max": partial(_extreme, combine="max"),
    "reduce_min": partial(_extreme, combine="min"),
    "reduce_or": partial(_logical, combine="max"),
    "reduce_and": partial(_logical, combine="min"),
    **dict.fromkeys(("argmax", "argmin", "reduce_prod", "reduce_xor"), _uncombinable),
    "reduce": partial(_uncombinable, param="dimensions"),
    "cumsum": partial(_along, groups=((0,),)),
    **dict.fromkeys(("cumlogsumexp", "cummax", "cummin", "cumprod", "top_k"), _along),
    "approx_top_k": partial(_along, param="reduction_dimension"),
    "sort": partial(_along, param="dimension"),
    **dict.fromkeys(("reduce_window", "reduce_window_max", "reduce_window_min"), _windowed),
    **dict.fromkeys(
        ("reduce_window_sum", "select_and_gather_add", "select_and_scatter_add"),
        partial(_windowed, groups=((0,),)),
    ),
}
