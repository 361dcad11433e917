"""Finds the values that are the same for every micro-batch, and could move out of the loop.

One is `w.astype(jnp.bfloat16)`: it can be made once, and its gradient cast back once.

In these functions, `shared` are the loop's shared inputs, and `active` the values through which a
gradient flows.
"""

from collections.abc import Callable, Collection, Iterable, Sequence

from jaxpipe.ir.dtypes import combines_by_max
from jaxpipe.ir.loop import Result
from jaxpipe.ir.memories import is_fetch
from jaxpipe.ir.ops import Barrier, Constant, Constraint, CustomDerivative, JustInTime, SplitStack
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.rewrite import Builder, rewrite
from jaxpipe.ir.traits import Trait


def invariant(ops: Iterable[Op], shared: Iterable[Value]) -> set[Value]:
    """`shared`, and what is computed from it and from constants alone."""
    found = set(shared)
    for op in ops:
        if not op.effect and not isinstance(op, Result) and found.issuperset(op.inputs):
            found.update(op.outputs)
    return found


def differentiable(ops: Iterable[Op], trained: Iterable[Value]) -> set[Value]:
    """The values through which a gradient could reach `trained`."""
    found = set(trained)
    for op in ops:
        if op.name != "stop_gradient" and not found.isdisjoint(op.inputs):
            found.update(value for value in op.outputs if value.is_inexact)
    return found


def has_custom_gradient(op: Op, active: Collection[Value]) -> bool:
    """Whether a gradient flows through a `custom_vjp` in `op`.

    Its rule need not be linear, so the rule must see each micro-batch's own cotangent.
    """
    custom = any(isinstance(inner, CustomDerivative) and inner.is_vjp for inner in op.walk())
    return custom and any(value in active for value in op.inputs)


def _rounds_gradient(op: Op, active: Collection[Value]) -> bool:
    """Whether the backward pass of `op` could only run in a type that can't hold a float32 sum.

    After the loop, it would be given the sum over all micro-batches, which can overflow there.
    """
    if not any(value in active for value in op.inputs):
        return False
    if any(combines_by_max(value.dtype) for value in op.outputs):
        return True
    if op.has(Trait.ANY_FLOAT):
        return False
    values = (value for inner in op.walk() for value in (*inner.inputs, *inner.outputs))
    is_narrow = any(value.is_inexact and value.itemsize < 4 for value in values)
    return is_narrow or any(inner.name == "reduce_precision" for inner in op.walk())


def movable(ops: Iterable[Op], shared: Iterable[Value], active: Collection[Value]) -> set[Value]:
    """The invariant values that could be computed before the loop."""

    def may_move(op: Op) -> bool:
        # A weight that the user gathers in the loop, as in FSDP, must not be held for all of it.
        gathers = isinstance(op, Constraint) and not any(op.spec)
        if gathers or is_fetch(op):  # Nor must one that the user fetches from host memory.
            return False
        return not (has_custom_gradient(op, active) or _rounds_gradient(op, active))

    return invariant(filter(may_move, ops), shared)


def worth_moving(ops: Sequence[Op], shared: Sequence[Value], active: Collection[Value]) -> set[Op]:
    """The ops that should run once, before the loop.

    A cheap op whose result is larger than its operands, such as a broadcast bias, is better done
    where it is read. So is an op whose gradient would need a larger accumulator than the trained
    weights that it is made from, such as the product of two low-rank factors.
    """
    can_move = movable(ops, shared, active)
    made_from = {value: value.size for value in shared}  # The weight entries behind each value.
    chosen = set()
    for op in ops:
        if not op.outputs or op.outputs[0] not in can_move:
            continue
        trained = [value for value in op.outputs if value in active]
        sources = [value for value in op.inputs if value in active] if trained else op.inputs
        entries = sum(made_from[value] for value in sources)
        made_from.update((value, min(entries, value.size)) for value in op.outputs)
        small = sum(value.size for value in trained or op.outputs) <= entries
        expensive = op.is_expensive and not trained
        if expensive:
            made_from.update((value, value.size) for value in op.outputs)
        no_work = op.has(Trait.VIEW) or isinstance(op, Constraint | Constant | Result)
        if isinstance(op, SplitStack) or (not no_work and entries and small) or expensive:
            chosen.add(op)
    return chosen


def without_barriers_on_weights(
    body: Program,
    shared: Iterable[Value],
    follow: Callable[[Sequence[Op], Iterable[Value]], set[Value]] = invariant,
) -> Program:
    """`body`, with only the values that differ between micro-batches behind its barriers.

    A checkpoint's barrier would make its weights seem to change with the micro-batch. The barrier
    on the activations is enough to keep a recomputation apart from the forward pass. `follow` says
    what else is made of the weights alone.
    """
    same = set(shared)

    def rule(builder: Builder, op: Op) -> Sequence[Value] | None:
        if not isinstance(op, Barrier):
            same.update(follow([op], same.intersection(op.inputs)))
            return None
        if isinstance(op, JustInTime):  # It holds its other operand only for the weight's sake.
            return op.inputs if op.inputs[0] in same else None
        varying = [value for value in dict.fromkeys(op.inputs) if value not in same]
        behind = dict(zip(varying, builder.add(Barrier.on(varying, op.tag)), strict=True))
        return [behind.get(value, value) for value in op.inputs]

    return rewrite(body, rule)
