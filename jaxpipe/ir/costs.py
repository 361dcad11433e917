"""What an op costs, in floating-point operations or their equivalent in memory traffic.

Only ratios matter: they balance the cut and choose the schedule.
"""

import math

from jaxpipe.ir.program import Op

MEMORY_BYTE = 10.0
"""The operations that fit in the time of reading or writing one byte."""

LINK_BYTE = 200.0
"""The operations that fit in the time of sending one byte to another rank."""

VIEWS = frozenset({"broadcast_in_dim", "reshape", "squeeze", "expand_dims", "transpose"})
"""Ops that XLA folds into whatever reads them."""

ELEMENTWISE = frozenset(
    {"abs", "add", "add_any", "and", "ceil", "clamp", "convert_element_type", "div", "eq", "floor"}
    | {"ge", "gt", "integer_pow", "is_finite", "le", "lt", "max", "min", "mul", "ne", "neg", "not"}
    | {"one_minus_square", "or", "rem", "round", "select_n", "sign", "square", "sub", "xor"}
    | {"cos", "erf", "erfc", "exp", "exp2", "expm1", "log", "log1p", "logistic", "pow", "rsqrt"}
    | {"sin", "sqrt", "tanh", "fma", "fmuladd"}
)
"""Common ops that XLA fuses with their neighbours."""

_FREE = VIEWS | {"constant", "iota", "sharding_constraint", "optimization_barrier", "result"}
_PRODUCTS = frozenset({"dot_general", "conv_general_dilated", "ragged_dot_general"})
_SLOW = _PRODUCTS | {"sort", "top_k", "while", "shard_map", "pallas_call", "pure_callback"}
_SLOW |= {"ffi_call", "fft", "cholesky", "triangular_solve", "eigh", "lu", "qr", "svd"}


def is_expensive(op: Op) -> bool:
    """Whether running `op` a second time would be felt."""
    return any(inner.name in _SLOW for inner in op.walk())


def cost(op: Op) -> float:
    if op.bodies:
        each = [sum(map(cost, body.ops)) for body in op.bodies]
        return max(each) if op.name == "cond" else sum(each) * op.params.get("length", 1)
    if op.name in _FREE:
        return 0.0
    written = sum(value.nbytes for value in op.outputs)
    if op.name in ELEMENTWISE:
        return MEMORY_BYTE * written / 4  # About four of them share a pass over memory.
    if op.name in _PRODUCTS:
        return 2.0 * op.outputs[0].size * _contracted(op) + MEMORY_BYTE * written
    read = sum(value.nbytes for value in op.inputs) if op.name.startswith("reduce") else 0
    return MEMORY_BYTE * (written + read)


def _contracted(op: Op) -> int:
    """How many terms each entry of a product sums."""
    lhs, rhs = op.inputs[:2]
    if op.name == "conv_general_dilated":
        return rhs.size // max(rhs.shape[op.params["dimension_numbers"].rhs_spec[0]], 1)
    if op.name == "dot_general":
        (contracted, _), _ = op.params["dimension_numbers"]
        return math.prod(lhs.shape[dim] for dim in contracted)
    return lhs.shape[-1]
