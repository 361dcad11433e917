"""Splits a `custom_partitioning` function as `jax.jit` would split it.

Its rule has spread layouts through it. Its callback now gets those, and gives the function for one
device, which makes it a `shard_map`.
"""

from collections.abc import Sequence

from jax.sharding import AbstractMesh

from jaxpipe.errors import warn
from jaxpipe.ir.layout import Axes, Layout, ways
from jaxpipe.ir.ops import ShardMap
from jaxpipe.ir.partitioned import Partitioned
from jaxpipe.ir.sub_axes import coarsened_layout
from jaxpipe.partitioner.scope import Scope
from jaxpipe.sharding.callbacks import CallbackFailed, ask
from jaxpipe.sharding.rule import Factor, operand_layout
from jaxpipe.sharding.rules import rule_for


def as_shard_map(scope: Scope, op: Partitioned, excluded: str | None) -> ShardMap | None:
    """`op` on the mesh without the axis `excluded`, or None if its body must be split op by op."""
    if op.effect:  # It must happen once, and not on each device.
        return None
    sizes = {axis: size for axis, size in scope.context.links.sizes.items() if axis != excluded}
    offered, values = _offered(scope, op, excluded), (*op.inputs, *op.outputs)
    layouts, body = offered, op.body
    if any(layout.sharded for layout in offered):
        try:
            layouts, body, _ = ask(op, values, offered, sizes)
        except CallbackFailed as error:
            warn(
                "This custom_partitioning function is split by the rules of the ops in it, since "
                f"its partition callback failed for the specs {[x.spec for x in offered]} on an "
                f"AbstractMesh of {sizes}. {error}",
                op.tag.where,
            )
            return None
    specs = tuple(layout.spec for layout in layouts)
    params = {
        "mesh": AbstractMesh(tuple(sizes.values()), tuple(sizes)),
        "newly_manual_axes": frozenset(sizes),
        "in_specs": specs[: len(op.inputs)],
        "out_specs": specs[len(op.inputs) :],
    }
    return op.specialized(ShardMap, name="shard_map", params=params).with_bodies(body)


def _offered(scope: Scope, op: Partitioned, excluded: str | None) -> Sequence[Layout]:
    """Layouts that agree with the rule. Where arrays differ, the largest one stays as it is."""
    rule = rule_for(op)
    assert rule is not None
    layouts = [scope.settled(value, op.tag) for value in op.inputs]
    layouts += [scope.inferred(value, op.tag) for value in op.outputs]
    arrays = zip((*op.inputs, *op.outputs), rule.operands + rule.results, layouts, strict=True)
    weights, lengths = scope.context.inferred.weights, rule.lengths(op)
    split: dict[Factor, Axes] = {}
    # Weights yield to activations, or FSDP would gather the batch.
    for _, factors, layout in sorted(arrays, key=lambda x: (x[0] in weights, -x[0].nbytes)):
        for factor, axes in zip(factors, layout.without(excluded).dims, strict=True):
            if factor is None or split.get(factor):
                continue
            free = tuple(axis for axis in axes if not any(axis in x for x in split.values()))
            while lengths[factor] % ways(free, scope.context.sizes):
                free = free[:-1]
            split[factor] = free
    # The callback knows only whole axes.
    return [coarsened_layout(operand_layout(x, split)) for x in rule.operands + rule.results]
