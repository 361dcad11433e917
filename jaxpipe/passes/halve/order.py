"""Leads XLA's scheduler to the order of kernels and collectives that the time model assumes."""

from collections.abc import Sequence
from dataclasses import replace

from jaxpipe.ir.ops import Barrier
from jaxpipe.ir.program import Program, Value
from jaxpipe.ir.rewrite import ancestors, descendants, substitute
from jaxpipe.ir.traits import Trait
from jaxpipe.target.timer import Timer


def staggered(program: Program, collectives: Sequence[tuple[Value, Value]]) -> Program:
    """`program` with barriers that keep one half ahead. `collectives` are the halves' results.

    With sequence parallelism, a half needs a reduce-scatter and then a gather while the other is
    multiplied. XLA starts a gather as early as it can, before all of those matmuls, and so waits
    for the reduce-scatter. The barriers give that the first matmul, and the gather the others:

        chip    up(x1)       | down(x1)   | up(y0)       | down(y0)
        links   scatter(x0)  | gather(y0) | scatter(x1)  | gather(y1)
    """
    kinds = [program.producers[first].name for first, _ in collectives]
    if "psum_scatter" not in kinds or "all_gather" not in kinds:
        return program
    for kind, (first, second) in zip(kinds, collectives, strict=True):
        if kind == "psum_scatter" and (matmul := _first_before(program, second, first)):
            program = _tied(program, first, matmul)
        elif kind == "all_gather" and (matmul := _first_after(program, first, second)):
            program = _tied(program, program.producers[second].inputs[0], matmul)
    return program


def _first_before(program: Program, result: Value, other: Value) -> Value | None:
    """What the first matmul makes that only `result` needs, since its last collective."""
    shared, found = set(ancestors(program.ops, [other])), None
    reached = set(program.producers[result].inputs)
    for op in reversed(program.ops):
        is_own = op not in shared and not op.has(Trait.COMMUNICATES)
        if is_own and not reached.isdisjoint(op.outputs):
            reached.update(op.inputs)
            found = op.outputs[0] if op.has(Trait.PRODUCT) else found
    return found


def _first_after(program: Program, result: Value, other: Value) -> Value | None:
    """What the first matmul makes that reads `result`, and doesn't need `other`."""
    own = descendants(program.ops, [result])
    own -= descendants(program.ops, program.producers[other].inputs)
    matmuls = (op.outputs[0] for op in program.ops if op.has(Trait.PRODUCT))
    return next((value for value in matmuls if value in own), None)


def _tied(program: Program, *values: Value) -> Program:
    """`program`, in which nothing reads any of `values` before all are there."""
    barrier = Barrier.on(values, program.tag_of(values[0]))
    new, after = dict(zip(values, barrier.outputs, strict=True)), descendants(program.ops, values)
    early = [op for op in program.ops if after.isdisjoint(op.inputs)]
    late = [substitute(op, new) for op in program.ops if not after.isdisjoint(op.inputs)]
    if not set(values).issubset(value for op in early for value in op.outputs):
        return program  # One of them needs another.
    return program.with_ops([*early, barrier, *late])


def with_durations(program: Program, timer: Timer) -> Program:
    """`program`, whose matmuls tell XLA how long they take.

    It takes some of cuBLAS's for far shorter than they are. It would then spend all of a layer's
    weights' gradients beside one collective, and have none left for the next. A matmul and its
    transpose become one call, which keeps the attributes of either.
    """
    ops, durations = [], dict[Value, str]()
    for op in program.ops:
        if op.name == "dot_general":
            seconds = timer.seconds(Program(tuple(dict.fromkeys(op.inputs)), (op,), op.outputs))
            durations[op.outputs[0]] = str(round(seconds * 1e9))
        elif op.name == "transpose" and op.inputs[0] in durations:
            durations[op.outputs[0]] = durations[op.inputs[0]]
        if op.outputs and (duration := durations.get(op.outputs[0])):
            op = replace(op, context=op.context.with_default("latency_metadata", duration))
        ops.append(op)
    return program.with_ops(ops)
