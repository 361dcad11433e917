"""What in a micro-batch loop is the same for every micro-batch, and moving it out."""

from collections.abc import Collection, Iterable, Sequence

from jaxpipe.ir import loop as loops
from jaxpipe.ir.costs import VIEWS, is_expensive
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.rewrite import Builder, ancestors, prune, rewrite
from jaxpipe.ir.trace import barrier

_NO_WORK = VIEWS | {"sharding_constraint", "constant", "result"}


def invariant(ops: Iterable[Op], whole: Iterable[Value]) -> set[Value]:
    """`whole`, and what is computed from it and from constants alone."""
    found = set(whole)
    for op in ops:
        if not op.effect and op.name != "result" and found.issuperset(op.inputs):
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
    """Such a gradient need not be linear, so it must see each micro-batch's whole cotangent."""
    custom = any(inner.name == "custom_vjp_call" for inner in op.walk())
    return custom and any(value in active for value in op.inputs)


def movable(ops: Iterable[Op], whole: Iterable[Value], active: Collection[Value]) -> set[Value]:
    """The invariant values that could be computed before the loop."""

    def may_move(op: Op) -> bool:
        gathers = op.name == "sharding_constraint" and not any(op.params["spec"])
        return not gathers and not has_custom_gradient(op, active)

    return invariant(filter(may_move, ops), whole)


def worth_moving(ops: Sequence[Op], whole: Sequence[Value], active: Collection[Value]) -> set[Op]:
    """The ops that should run once, before the loop.

    A cheap op that blows its operands up, such as a broadcast bias, is better done where it is
    read. So is one that would need a larger accumulator than the weights behind it, the `active`
    ones, such as the product of two low-rank factors.
    """
    can_move = movable(ops, whole, active)
    behind = {value: value.size for value in whole}  # How many entries a value is made from.
    chosen = set()
    for op in ops:
        if not op.outputs or op.outputs[0] not in can_move:
            continue
        trained = [value for value in op.outputs if value in active]
        sources = [value for value in op.inputs if value in active] if trained else op.inputs
        entries = sum(behind[value] for value in sources)
        behind.update((value, min(entries, value.size)) for value in op.outputs)
        small = sum(value.size for value in trained or op.outputs) <= entries
        expensive = is_expensive(op) and not trained
        if expensive:
            behind.update((value, value.size) for value in op.outputs)
        if op.name == "deal" or (op.name not in _NO_WORK and entries and small) or expensive:
            chosen.add(op)
    return chosen


def hoist(program: Program) -> Program:
    """Moves what differentiation computes from weights alone to before its loop."""
    return prune(loops.rewrite_loops(program, _hoist))


def _hoist(builder: Builder, loop: Op) -> Sequence[Value]:
    whole = loops.whole_inputs(loop)
    body = _free_of_barriers(loop.body, whole)
    chosen = worth_moving(_within_chunks(body), whole, ())
    outside = loops.operands(loop)
    for op in ancestors(body.ops, (), also=chosen):
        copies = builder.copy(op, [outside[value] for value in op.inputs])
        outside.update(zip(op.outputs, copies, strict=True))
    moved = [*whole, *(value for op in body.ops if op in chosen for value in op.outputs)]
    body = prune(body.with_ops([op for op in body.ops if op not in chosen]))
    return builder.add(loops.with_whole_inputs(loop, body, {v: outside[v] for v in moved}))


def _within_chunks(body: Program) -> list[Op]:
    """The ops whose results only their own chunk reads.

    A linear loss has a constant cotangent. Moved out, it would tie two ranks' weights together.
    """
    readers = body.consumers
    return [
        op
        for op in body.ops
        if all(other.tag.chunk == op.tag.chunk for v in op.outputs for other in readers[v])
    ]


def _free_of_barriers(body: Program, whole: Sequence[Value]) -> Program:
    """A barrier on activations is enough to keep a recomputation apart from the forward pass."""
    same = set(whole)

    def rule(builder: Builder, op: Op) -> Sequence[Value] | None:
        if op.name != "optimization_barrier":
            same.update(invariant([op], same.intersection(op.inputs)))
            return None
        varying = [value for value in dict.fromkeys(op.inputs) if value not in same]
        behind = dict(zip(varying, builder.add(barrier(varying, op.tag)), strict=True))
        return [behind.get(value, value) for value in op.inputs]

    return rewrite(body, rule)
