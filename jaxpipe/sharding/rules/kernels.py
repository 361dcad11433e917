"""JAX's own GPU kernels: cuDNN's attention, and the product of block-scaled matrices."""

from jaxpipe.ir.program import Op, Value
from jaxpipe.ir.traits import CUDNN_ATTENTION, CUDNN_HEADS_FIRST
from jaxpipe.sharding.rule import Factors, Rule
from jaxpipe.sharding.rules.common import RuleTable


def _attention(op: Op) -> Rule | None:
    """Attention splits by rows and by heads. An operand that a call doesn't use is empty.

    With grouped queries, consecutive query heads share a key head, so both split into equally many
    parts. A single key head, or a bias that rows or heads share, is read whole, and its gradient is
    a partial sum.

    Dropout and a `score_mod` may depend on the number of a row or a head, which the kernel counts
    from 0 in each call. A part would then differ from its share of the whole, so there is no rule.
    """
    if op.params["dropout_rate"] or op.params.get("score_mod"):
        return None
    query, key, _, bias, q_lengths, kv_lengths, offsets, _, pages, *_ = op.inputs
    rows, heads = query.shape[0], query.shape[_heads_dim(op)]
    # Packed sequences number their statistics across rows, and pages belong to no row.
    row = None if offsets.size or pages.size else "row"
    head: str | None = "head"
    if bias.size:
        row = row if bias.shape[0] in (1, rows) else None
        head = head if bias.shape[1] in (1, heads) else None

    q = _qkv(op, row, head)
    kv = _qkv(op, row, head if key.shape[_heads_dim(op)] > 1 else None)
    b = _whole(bias)
    if bias.size:
        b = (row if bias.shape[0] > 1 else None, head if bias.shape[1] > 1 else None, None, None)
    lengths = [(row, *_whole(x)[1:]) if x.size else _whole(x) for x in (q_lengths, kv_lengths)]
    operands = q, kv, kv, b, *lengths, *map(_whole, op.inputs[6:10])
    statistics = row, head, None
    if "bwd" in op.name:
        return Rule((*operands, statistics, q, q), (q, kv, kv, b)[: len(op.outputs)])
    return Rule(operands, (q, statistics)[: len(op.outputs)])


def _fp8_attention(op: Op) -> Rule:
    """The kernels for 8-bit floats also take scales, and return their results' largest entries."""
    qkv, statistics = _qkv(op, "row", "head"), ("row", "head", None)
    scale = (None,) * 4
    if "bwd" in op.name:
        arrays, results = (*[qkv] * 5, statistics), (qkv, qkv, qkv, scale, scale, scale, scale)
        return Rule((*arrays, *map(_whole, op.inputs[6:])), results, combine="max")
    operands = qkv, qkv, qkv, *map(_whole, op.inputs[3:])
    return Rule(operands, (qkv, scale, scale, statistics)[: len(op.outputs)], combine="max")


def _heads_dim(op: Op) -> int:
    return 1 if op.params["layout"] == CUDNN_HEADS_FIRST else 2


def _qkv(op: Op, row: str | None, head: str | None) -> Factors:
    return (row, head, None, None) if _heads_dim(op) == 1 else (row, None, head, None)


def _whole(value: Value) -> Factors:
    return (None,) * value.ndim


def _scaled_matmul(op: Op) -> Rule:
    """The scales have an entry for each block of terms, so the terms split only between blocks."""
    lhs, rhs = ("batch", "row", "term"), ("batch", "column", "term")
    return Rule((lhs, rhs, lhs, rhs), (("batch", "row", "column"),))


RULES: RuleTable = {
    **{name: _fp8_attention if "fp8" in name else _attention for name in CUDNN_ATTENTION.split()},
    **dict.fromkeys(("scaled_matmul", "scaled_matmul_wrapper"), _scaled_matmul),
}
