"""Finds how a `custom_partitioning` function runs on one micro-batch.

Its rule says where the rows are, but not how terms combine, nor whether a part depends on its
position or on the size of the whole. The callback tells: it is asked for a part on a mesh whose one
axis stands for the micro-batches.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from jaxpipe.ir.ops import Collective
from jaxpipe.ir.partitioned import Partitioned
from jaxpipe.ir.program import Program
from jaxpipe.ir.rewrite import rewrite_each, select
from jaxpipe.sharding.callbacks import CallbackFailed, ask
from jaxpipe.sharding.rule import Factor, Rule, operand_layout

_AXIS = "microbatch"
_COMBINES = {"psum": "sum", "pmax": "max", "pmin": "min"}


class OnRows(NamedTuple):
    """The function on one micro-batch, and how those of its results that have no rows combine."""

    program: Program
    combine: str


def on_rows(op: Partitioned, rule: Rule, factor: Factor, count: int) -> OnRows | None:
    """`op` on one of `count` parts of `factor`, if that is just `op` on a smaller batch."""
    values = *op.inputs, *op.outputs
    offered = [operand_layout(x, {factor: (_AXIS,)}) for x in rule.operands + rule.results]
    parts = [
        replace(value, shape=layout.local_shape(value.shape, {_AXIS: count}))
        for value, layout in zip(values, offered, strict=True)
    ]
    try:
        part, alone = ask(op, values, offered, {_AXIS: count}), ask(op, parts, offered, {_AXIS: 1})
    except CallbackFailed:
        return None
    if list(part.layouts) != offered or _differ(part.text, alone.text):
        return None
    combine = _combine(part.program, [factor not in factors for factors in rule.results])
    if combine is None:
        return None
    return OnRows(rewrite_each(part.program, Collective, lambda _, each: each.inputs), combine)


def _differ(first: str, second: str) -> bool:
    """Whether two printed jaxprs differ by more than the addresses of the functions in them."""
    return re.sub(r"0x\w+", "", first) != re.sub(r"0x\w+", "", second)


def _combine(program: Program, are_terms: Sequence[bool]) -> str | None:
    """How the results that `are_terms` combine, if reducing them is all that parts do together."""
    collectives = [op for op in program.walk() if isinstance(op, Collective)]
    names = {op.name for op in collectives}
    reduced = {value for op in collectives for value in op.outputs}
    terms = set(select(program.outputs, are_terms))
    if reduced != terms or len(names) > 1 or not names <= _COMBINES.keys():
        return None
    if any(program.consumers[value] for value in terms):
        return None
    return _COMBINES[names.pop()] if names else "sum"
