"""Matches the values that a traced backward pass recomputes with their forward originals.

Under `jax.checkpoint`, the backward pass has its own `h = tanh(x @ w)`, which reads `x` through a
barrier. What leaves the barrier is the original `x`. So the second `x @ w` is the same op on the
same operands as the first, and then so is the `tanh`. Knowing that, the cut can put each recomputed
op in its original's chunk, and can fall inside a checkpoint.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace

from jaxpipe.ir.analysis import signature
from jaxpipe.ir.control import stacked_results
from jaxpipe.ir.invariants import invariant, movable, without_barriers_on_weights
from jaxpipe.ir.ops import Barrier, Scan
from jaxpipe.ir.program import Op, Program, Role, Tag, Value
from jaxpipe.ir.rewrite import Builder, prune, rewrite


def find_originals(body: Program, shared: Sequence[Value]) -> dict[Value, Value]:
    """For each backward value that is known to equal a forward value or an input, that one."""
    originals: dict[Value, Value] = {}
    early = set(body.inputs)
    same = invariant(body.ops, shared)
    forward: dict[Hashable, list[Op]] = defaultdict(list)
    for op in body.ops:
        is_forward = op.tag.role is not Role.BACKWARD
        if is_forward:
            early.update(op.outputs)
        if isinstance(op, Barrier) and not is_forward:
            for old, new in zip(op.inputs, op.outputs, strict=True):
                if (original := originals.get(old, old)) in early:
                    originals[new] = original
        elif op.outputs and (is_forward or op.tag.rematerialized or op.outputs[0] in same):
            op = _only_carries(op) if isinstance(op, Scan) and op.carries else op
            equal = forward[op.name, tuple(originals.get(value, value) for value in op.inputs)]
            # Forward ops can be equal too, as constants are. The first one stands for all.
            first = next((x for x in equal if signature(x) == signature(op)), None)
            if first is not None:
                originals.update(zip(op.outputs, first.outputs, strict=True))
            elif is_forward:
                equal.append(op)
    return originals


def _only_carries(scan: Scan) -> Op:
    """A forward scan and its repetition differ in the residuals that they stack."""
    return prune(Program((), (scan,), scan.outputs[: scan.carries])).ops[0]


def with_shared_weights(
    body: Program, shared: Sequence[Value], active: Collection[Value]
) -> Program:
    """`body`, whose backward ops read the forward pass's casts and slices of the weights.

    Those are then made once, before the loop. Stacked residuals lose their barriers too, so that a
    backward scan shows which forward one it mirrors.
    """
    body = without_barriers_on_weights(body, shared)
    originals, can_move = find_originals(body, shared), movable(body.ops, shared, active)
    stacks = {value for scan in body.find(Scan) for value in stacked_results(scan)}
    forward = {v for op in body.ops if op.tag.role is not Role.BACKWARD for v in op.outputs}
    constants = invariant(body.ops, ())
    early = forward.union(shared, constants)

    def rule(builder: Builder, op: Op) -> Sequence[Value] | None:
        if op.tag.role is not Role.BACKWARD:
            return None
        if isinstance(op, Barrier):
            # One for each value, since each goes to the chunks that read it.
            return [
                value if value in stacks else builder.add(Barrier.on([value], op.tag))[0]
                for value in op.inputs
            ]
        if op.is_expensive or constants.issuperset(op.inputs):
            return None
        found = [originals.get(value) for value in op.outputs]
        if not early.issuperset(op.inputs) or not can_move.issuperset(found):
            return None
        return [originals[value] for value in op.outputs]

    return prune(rewrite(body, rule), marks=True)


def with_plain_routes(body: Program, originals: Mapping[Value, Value]) -> Program:
    """`body`, in which forward jobs send only to later chunks, and backward ones to earlier ones.

    A cut inside a checkpoint makes it two, of which the second starts from the first's hand-off and
    not from its repetition. A residual that an earlier chunk needs goes with the cotangents.
    """
    builder, relayed = Builder(), dict[Value, Value]()

    def source(value: Value, reader: Tag) -> Value:
        op = body.producers.get(value)
        if op is None or op.tag.chunk is None or reader.chunk is None:
            return value
        if op.tag.role is Role.BACKWARD:
            return source(originals[value], reader) if op.tag.chunk < reader.chunk else value
        if op.tag.chunk <= reader.chunk:
            return value
        if value not in relayed:
            [relayed[value]] = builder.add(Barrier.on([value], replace(op.tag, role=Role.BACKWARD)))
        return relayed[value]

    for op in body.ops:
        builder.add(op.rewired([source(value, op.tag) for value in op.inputs], op.outputs, op.tag))
    return body.with_ops(builder.ops)


def with_barriers_joined(body: Program) -> Program:
    """`body`, with each chunk's barriers from one checkpoint made one again."""
    ops: list[Op] = []
    for op in body.ops:
        if ops and _can_join(ops[-1], op):
            first = ops.pop()
            op = op.rewired(first.inputs + op.inputs, first.outputs + op.outputs, op.tag)
        ops.append(op)
    return body.with_ops(ops)


def _can_join(first: Op, second: Op) -> bool:
    if not (isinstance(first, Barrier) and isinstance(second, Barrier)):
        return False
    is_alike = first.tag.source is second.tag.source and first.tag == second.tag
    return is_alike and set(first.outputs).isdisjoint(second.inputs)
