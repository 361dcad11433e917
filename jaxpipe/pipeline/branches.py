"""Dissolving a `cond` over many arrays, so that each array's ops can run on its own rank.

`optax.MultiSteps` and `apply_if_finite` put the whole optimizer into one `cond`. Here both
branches run, and each result is selected. That costs a pass over the state, which is small next
to gathering it on one rank.
"""

from collections.abc import Sequence
from dataclasses import replace

import jax.numpy as jnp
from jax import lax

from jaxpipe.ir import evaluate
from jaxpipe.ir.analysis import Groups
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.rewrite import Builder, rewrite


def dissolve_conds(program: Program) -> Program:
    return rewrite(program, _dissolve)


def is_safe_on_any_operands(op: Op) -> bool:
    """Whether `op` is sure to finish, unnoticed, on operands that it wasn't meant for."""
    risky = ("while", "pure_callback", "ffi_call", "pallas_call", "random_gamma", "random_poisson")
    return not any(inner.effect or inner.name in risky for inner in op.walk())


def _dissolve(builder: Builder, cond: Op) -> Sequence[Value] | None:
    if cond.name != "cond" or _independent_results(cond) < 2:
        return None
    index, *args = cond.inputs
    branches = []
    for number, body in enumerate(map(dissolve_conds, cond.bodies)):
        [taken] = builder.call(lambda i, n=number: [(i == n).astype("int32")], [index], cond.tag)
        env = dict(zip(body.inputs, args, strict=True))
        for op in body.ops:
            inputs = [env[value] for value in op.inputs]
            if is_safe_on_any_operands(op):
                results = builder.copy(op, inputs)
            else:
                results = builder.copy(_only_if(op), [taken, *inputs])
            env.update(zip(op.outputs, results, strict=True))
        branches.append([env[value] for value in body.outputs])
    return [
        builder.call(lambda *xs: [lax.select_n(*xs)], [index, *options], cond.tag)[0]
        if len(set(options)) > 1
        else options[0]
        for options in zip(*branches, strict=True)
    ]


def _independent_results(cond: Op) -> int:
    """How many sets of arrays the branches work on, if only scalars may pass between sets."""
    groups = Groups()
    for body in cond.bodies:
        for pair in zip(
            (*body.inputs, *body.outputs), (*cond.inputs[1:], *cond.outputs), strict=True
        ):
            groups.join(pair)
        for op in body.ops:
            groups.join(value for value in (*op.inputs, *op.outputs) if value.ndim)
    return len({groups.find(value) for value in (*cond.inputs, *cond.outputs) if value.ndim})


def _only_if(op: Op) -> Op:
    """A `cond` that runs `op` if its first operand is 1, and else gives zeros."""
    bodies = []
    for runs in False, True:
        builder, inputs = Builder(), [value.fresh() for value in op.inputs]
        if runs:
            results: Sequence[Value] = builder.copy(op, inputs)
        else:
            results = builder.call(lambda: [jnp.zeros(*v.type) for v in op.outputs], [], op.tag)
        bodies.append(builder.program(inputs, results))
    return replace(op, name="cond", run=evaluate.cond, params={}, bodies=tuple(bodies))
