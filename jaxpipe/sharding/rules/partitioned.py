"""The rule of a `custom_partitioning` function, from the `sharding_rule` that it has for Shardy."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
from jax.experimental.custom_partitioning import BATCHING, custom_partitioning
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jaxpipe.errors import JaxpipeError
from jaxpipe.ir.dtypes import stored_dtype
from jaxpipe.ir.partitioned import Partitioned
from jaxpipe.ir.program import Op, Value
from jaxpipe.sharding.rule import Factor, Rule
from jaxpipe.sharding.rules.common import RuleTable

_Compound = tuple[Factor, ...]
"""The factors of one dimension, the most significant first."""


def _partitioned(op: Op) -> Rule | None:
    """Which dimensions split together. It is the callback that combines partial results."""
    if not isinstance(op, Partitioned) or not op.has_rule:
        return None
    return op.body.once((_translated, op.params["sharding_rule"]), partial(_translated, op))


def _translated(op: Partitioned) -> Rule:
    given, values = _stated(op), (*op.inputs, *op.outputs)
    mappings = *given.operand_mappings, *given.result_mappings
    arrays = [list(_dimensions(*pair)) for pair in zip(mappings, values, strict=False)]
    counts = len(given.operand_mappings), len(given.result_mappings)
    if counts != (len(op.inputs), len(op.outputs)) or any(
        len(dims) != value.ndim for dims, value in zip(arrays, values, strict=True)
    ):
        raise JaxpipeError(
            f"The sharding_rule {given} doesn't fit its custom_partitioning function, whose "
            f"operands and results have the shapes {[value.shape for value in values]}. "
            "Give each of them one factor for each dimension.",
            where=op.tag.where,
        )

    # A part is a run of entries, so of a dimension's factors only the first can be split.
    whole = set(given.need_replication_factors)
    for dims in arrays:
        firsts = [factors[0] for factors in dims]
        whole.update(factor for factor in firsts if firsts.count(factor) > 1)
        whole.update(factor for factors in dims for factor in factors[1:])

    def rule() -> Rule:
        labels = [tuple(None if x[0] in whole else x[0] for x in dims) for dims in arrays]
        return Rule(tuple(labels[: len(op.inputs)]), tuple(labels[len(op.inputs) :]))

    # If no dimension is as short as such a factor, a split could reach into the ones behind it.
    lengths = rule().lengths(op)
    whole.update(x for x, size in given.factor_sizes.items() if lengths.get(x, size) != size)
    return rule()


def _dimensions(mapping: Sequence[Any], value: Value) -> Iterator[_Compound]:
    for entry in mapping:
        if not isinstance(entry, str):
            yield tuple(entry)
        elif entry.startswith(BATCHING):
            group = entry[1:] or "0"
            yield from (((group, i),) for i in range(value.ndim - len(mapping) + 1))
        else:
            yield (entry,)


def _stated(op: Partitioned) -> Any:
    """The op's `SdyShardingRule`. The user may have given a function of MLIR's types for it."""
    rule = op.params["sharding_rule"]
    if not callable(rule):
        return rule
    with mlir.make_ir_context(), ir.Location.unknown():
        types = ([_mlir_type(value) for value in side] for side in (op.inputs, op.outputs))
        rule = rule(*op.params["static_args"], jax.sharding.get_abstract_mesh(), *types)
    rule, options = rule if isinstance(rule, list | tuple) else (rule, {})
    parser = custom_partitioning(lambda: None)
    parser.def_partition(None, sharding_rule=rule, **options)
    return parser.sharding_rule


def _mlir_type(value: Value) -> Any:
    dtype = jax.numpy.dtype("uint32") if value.is_key else stored_dtype(value.dtype)
    return ir.RankedTensorType.get(value.shape, mlir.dtype_to_ir_type(dtype))


RULES: RuleTable = {"custom_partitioning": _partitioned}
