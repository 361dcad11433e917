"""Matrix products and convolutions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxpipe.ir.program import Op
from jaxpipe.sharding import ragged
from jaxpipe.sharding.rule import Factor, Factors, Rule, Shard
from jaxpipe.sharding.rules.common import RuleTable, linear_in


def _dot_general(op: Op) -> Rule:
    """The left operand's labels count from 0, and those of the right one alone go on from there."""
    (left_summed, right_summed), (left_batch, right_batch) = op.params["dimension_numbers"]
    left = tuple(range(op.inputs[0].ndim))
    shared = dict(zip((*right_summed, *right_batch), (*left_summed, *left_batch), strict=True))
    right = tuple([int(shared.get(d, len(left) + d)) for d in range(op.inputs[1].ndim)])
    free = [d for d in left + right if (d in left) != (d in right)]
    result = *map(int, left_batch), *free
    return Rule((left, right), (result,), linear=linear_in(op, (0,), (1,)))


def _ragged_dot_general(op: Op) -> Rule:
    """The rows and the groups stay whole here, since `partitioner/experts.py` splits them.

    Where the ragged dimension is a batch dimension, there are no groups, and it splits as usual.
    """
    labels, linear = ragged.Labels.of(op), linear_in(op, (0,), (1,))
    if ragged.GROUPS not in (*labels.right, *labels.result):
        return Rule(labels.operands, (labels.result,), linear=linear, local=ragged.local_product)
    *operands, result = (
        tuple(None if factor in (ragged.ROWS, ragged.GROUPS) else factor for factor in factors)
        for factors in (*labels.operands, labels.result)
    )
    return Rule(tuple(operands), (result,), linear=linear)


@dataclass(frozen=True)
class _Grouped(Rule):
    """A rule with a factor "group", which is split only between whole groups."""

    groups: int = 1

    def lengths(self, op: Op) -> dict[Factor, int]:
        lengths = super().lengths(op)
        return lengths | {"group": math.gcd(lengths["group"], self.groups)}


def _conv(op: Op) -> Rule:
    """Groups of features, or of the batch in a weight gradient, take the place of features."""
    by_feature, by_batch = op.params["feature_group_count"], op.params["batch_group_count"]
    arrays: list[list[Factor | None]]  # The image, the kernel and the result.
    if by_feature > 1:
        arrays = [["batch", "group"], ["group", None], ["batch", "group"]]
    elif by_batch > 1:
        arrays = [["group", "in"], ["group", "in"], [None, "group"]]
    else:
        arrays = [["batch", "in"], ["out", "in"], ["batch", "out"]]
    for d in range(op.inputs[0].ndim - 2):
        for factors, label in zip(arrays, _spatial_labels(op, d), strict=True):
            factors.append(label)
    image, kernel, result = (
        tuple(factors[order.index(d)] for d in range(len(order)))
        for factors, order in zip(arrays, op.params["dimension_numbers"], strict=True)
    )
    linear, groups = linear_in(op, (0,), (1,)), by_feature * by_batch
    if groups > 1:
        return _Grouped((image, kernel), (result,), "sum", linear, _local_grouped_conv, groups)
    return Rule((image, kernel), (result,), linear=linear)


def _spatial_labels(op: Op, d: int) -> Factors:
    """The labels of spatial dimension `d` in the image, the kernel and the result.

    It can be split only where no window overlaps another: in a 1×1 kernel and its gradient.
    """
    params, numbers = op.params, op.params["dimension_numbers"]
    steps = (params[name][d] for name in ("window_strides", "lhs_dilation", "rhs_dilation"))
    if not any(params["padding"][d]) and max(steps) == 1:
        window = op.inputs[1].shape[numbers.rhs_spec[2 + d]]
        if window == 1:
            return d, None, d
        if window == op.inputs[0].shape[numbers.lhs_spec[2 + d]]:
            return d, d, None
    return None, None, None


def _local_grouped_conv(shard: Shard, image: Any, kernel: Any) -> Sequence[Any]:
    params = shard.op.params
    name = "feature_group_count" if params["feature_group_count"] > 1 else "batch_group_count"
    return shard.bind(image, kernel, **{name: params[name] // shard.count("group")})


RULES: RuleTable = {
    "conv_general_dilated": _conv,
    "dot_general": _dot_general,
    "ragged_dot_general": _ragged_dot_general,
}
