"""Running some ops in the form that XLA's CPU compiler needs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp

from jaxpipe.ir import compat, evaluate
from jaxpipe.ir.program import Op, Program


def adapt_to_cpus(program: Program) -> Program:
    def adapt(op: Op) -> Op:
        if op.bodies:
            return replace(op, bodies=tuple(map(adapt_to_cpus, op.bodies)))
        if op.name == "optimization_barrier" and compat.CPU_DROPS_BARRIERS:
            return replace(op, run=_barrier)
        return replace(op, run=_product) if _contracts_rows(op) else op

    return program.with_ops([adapt(op) for op in program.ops])


def _barrier(op: Op, *args: Any) -> Sequence[Any]:
    """Makes each result depend on an entry of every operand, in a way that XLA can't undo."""
    plain = [bool(value.size) and not value.is_key for value in op.inputs]
    entries = [jnp.ravel(x)[0] != 0 for x, usable in zip(args, plain, strict=True) if usable]
    always = sum(entry.astype("int32") for entry in entries) != -1
    return [
        jnp.where(always, x, jnp.zeros_like(x)) if usable else x
        for x, usable in zip(args, plain, strict=True)
    ]


def _contracts_rows(op: Op) -> bool:
    if op.name != "dot_general" or op.run is not evaluate.bind:
        return False
    contracted, batch = op.params["dimension_numbers"]
    return not any(batch) and all(
        value.size and value.ndim > 1 and tuple(dims) == tuple(range(value.ndim - 1))
        for value, dims in zip(op.inputs, contracted, strict=True)
    )


def _product(op: Op, lhs: Any, rhs: Any) -> Sequence[Any]:
    """A weight gradient's product, which contracts the leading dimensions of both operands.

    Left as JAX writes it, XLA transposes the cotangent, and computes it a second time for that.
    """
    if compat.CPU_READS_TRANSPOSED:
        lhs, rhs = (x.reshape(-1, x.shape[-1]) for x in (lhs, rhs))
    elif lhs.size < rhs.size:  # The first operand will be transposed.
        return evaluate.bind(op, lhs, rhs)
    rows = tuple(range(lhs.ndim - 1))
    params = {**op.params, "dimension_numbers": ((rows, rows), ((), ()))}
    if isinstance(params["precision"], tuple):
        params["precision"] = params["precision"][::-1]
    return [x.T for x in evaluate.bind(replace(op, params=params), rhs, lhs)]
