"""Writing the products of weight gradients in the form that XLA's CPU compiler runs fastest.

Such a product contracts the leading dimensions of both operands. Left as JAX writes it, XLA
transposes the cotangent, and computes it a second time for that, one entry at a time.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jaxpipe.ir import compat, evaluate
from jaxpipe.ir.program import Op, Program


def orient_products(program: Program) -> Program:
    def orient(op: Op) -> Op:
        if op.bodies:
            return replace(op, bodies=tuple(map(orient_products, op.bodies)))
        return replace(op, run=_product) if _contracts_rows(op) else op

    return program.with_ops([orient(op) for op in program.ops])


def _contracts_rows(op: Op) -> bool:
    if op.name != "dot_general" or op.run is not evaluate.bind:
        return False
    contracted, batch = op.params["dimension_numbers"]
    return not any(batch) and all(
        value.size and value.ndim > 1 and tuple(dims) == tuple(range(value.ndim - 1))
        for value, dims in zip(op.inputs, contracted, strict=True)
    )


def _product(op: Op, lhs: Any, rhs: Any) -> Sequence[Any]:
    if compat.CPU_READS_TRANSPOSED:
        lhs, rhs = (x.reshape(-1, x.shape[-1]) for x in (lhs, rhs))
    elif lhs.size < rhs.size:  # The first operand will be transposed.
        return evaluate.bind(op, lhs, rhs)
    rows = tuple(range(lhs.ndim - 1))
    params = {**op.params, "dimension_numbers": ((rows, rows), ((), ()))}
    if isinstance(params["precision"], tuple):
        params["precision"] = params["precision"][::-1]
    return [x.T for x in evaluate.bind(replace(op, params=params), rhs, lhs)]
