"""Partitions the reshapes that their sharding rule would gather for."""

from dataclasses import replace

from jaxpipe.ir.layout import Dims, Layout, Sizes, ways
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.program import Op
from jaxpipe.ir.sub_axes import are_whole, whole_axes
from jaxpipe.partitioner.scope import Scope
from jaxpipe.sharding.ops import Local
from jaxpipe.sharding.reshapes import is_plain_reshape, reshaped
from jaxpipe.sharding.rows import ExchangeRows
from jaxpipe.sharding.rules import rule_for
from jaxpipe.sharding.rules.common import with_local_shape


def partition_reshape(scope: Scope, op: Op) -> bool:
    """Adds the local form of `op`, if it is such a reshape, and says whether."""
    return is_plain_reshape(op) and (_exchange_rows(scope, op) or _divide_axes(scope, op))


def divided_operand(op: Op, result: Dims, sizes: Sizes) -> Dims | None:
    """The operand's axes, if a reshape gives one dimension's axes to several, or several's to one.

    [64] split as ("data", "model") becomes [2, 32] split as P("data", "model") with no collective.
    """
    if not is_plain_reshape(op) or sum(map(len, result)) < 2 or (rule := rule_for(op)) is None:
        return None
    [x], [y] = op.inputs, op.outputs
    dims = reshaped(result, y.shape, x.shape, sizes)
    by_rule = dict(zip(rule.results[0], result, strict=True))
    is_paired = dims == tuple(() if label is None else by_rule[label] for label in rule.operands[0])
    return None if is_paired or reshaped(dims, x.shape, y.shape, sizes) != result else dims


def _divide_axes(scope: Scope, op: Op) -> bool:
    [x], goal = op.inputs, scope.inferred(op.outputs[0], op.tag)
    if (dims := divided_operand(op, goal.dims, scope.context.sizes)) is None:
        return False
    held = scope.seen(x, op.tag)
    kept = set(held.partial if held.combine == "sum" else ()) - {*goal.sharded}
    goal = goal.with_partial(kept - {scope.context.pipe_axis})
    _add(scope, Local.of(op, {}, with_local_shape), replace(goal, dims=dims), goal)
    return True


def _exchange_rows(scope: Scope, op: Op) -> bool:
    """For the reshape of a batch into a loop's operand, or of a loop's stacked result into one."""
    [x], [y], sizes = op.inputs, op.outputs, scope.context.sizes
    cuts = any(isinstance(reader, Loop) for reader in scope.program.consumers[y])
    joins = isinstance(scope.program.producers.get(x), Loop)
    if cuts == joins or scope.excluded_axis(op.tag):
        return False
    flat, stacked = (x, y) if cuts else (y, x)
    if stacked.ndim < 2 or flat.shape != (stacked.shape[0] * stacked.shape[1], *stacked.shape[2:]):
        return False
    rows, *rest = scope.context.inferred.layout(stacked).dims[1:]
    held = scope.seen(x, op.tag)
    if held.dims[0 if cuts else 1] != rows or not are_whole(rows):
        return False
    if stacked.shape[0] % ways(rows, sizes) == 0:
        return False
    axes = whole_axes(axis for axis in sizes if axis in rows)
    layouts = Layout((rows, *rest)), Layout(((), rows, *rest))
    exchange = ExchangeRows(op.inputs, op.outputs, op.tag, axes=axes, order=whole_axes(rows))
    _add(scope, exchange, *(layouts if cuts else layouts[::-1]))
    return True


def _add(scope: Scope, op: Op, operand: Layout, result: Layout) -> None:
    [x], [y] = op.inputs, op.outputs
    scope.own[y] = scope.local(y, result)
    scope.builder.add(op.rewired([scope.get(x, operand, op.tag)], [scope.own[y]], op.tag))
