"""Finishes a plain step's loop, whose chunks have their backward ops already, and applies `remat`.

JAX's backward ops for `tanh(x @ w)` read the forward pass's `tanh`. With `remat=True`, the backward
job gets its own copies of the matmul and the `tanh`, so that only `x` is stashed. With a policy
that saves matmuls, it gets a copy of the `tanh` alone.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from jax import ad_checkpoint

from jaxpipe.frontend.options import Remat
from jaxpipe.ir.fission import connected
from jaxpipe.ir.loop import Loop, PlainLoop, Result
from jaxpipe.ir.memories import change_memory
from jaxpipe.ir.ops import Barrier, Scan
from jaxpipe.ir.program import Op, Program, Role, Value
from jaxpipe.ir.rewrite import (
    Builder,
    alike_once,
    ancestors,
    free_values,
    prune,
    rewrite,
    substitute,
)
from jaxpipe.passes.differentiate.policies import ends_in_one_job, verdict_on


def finish_plain_loop(remat: Remat, outer: Builder, loop: PlainLoop) -> Sequence[Value]:
    """Adds the prologue, and the loop, in which each backward job recomputes as `remat` says."""
    shared = dict(zip(loop.shared_inputs, loop.shared_operands, strict=True))
    jobs: dict[tuple[Role, int], list[Op]] = defaultdict(list)
    for op in loop.body.ops:
        if op.tag.chunk is not None:
            jobs[op.tag.role, op.tag.chunk].append(op)
        elif op.name == "name":
            shared[op.outputs[0]] = shared[op.inputs[0]]
        else:
            outer.replay(op, shared)

    chunks = range(len(loop.placement))
    for chunk in chunks:
        forward, backward = jobs[Role.FORWARD, chunk], jobs[Role.BACKWARD, chunk]
        if backward and chunk == chunks[-1] and ends_in_one_job(loop, remat):
            # As in a traced loop, the last backward job then runs the forward ops too.
            backward[:0] = [op.tagged(role=Role.BACKWARD) for op in forward]
            forward.clear()
        elif backward and remat:
            forward[:], backward[:] = _recomputing(forward, backward, remat, shared)
    ops = [op for chunk in chunks for op in jobs[Role.FORWARD, chunk]]
    ops += [op for chunk in reversed(chunks) for op in jobs[Role.BACKWARD, chunk]]
    body = prune(_without_names(loop.body.with_ops(ops)))
    return outer.add(loop.specialized(Loop).with_shared_inputs(body, shared))


def _without_names(program: Program) -> Program:
    """`program` without the marks of `checkpoint_name`, which only a policy reads."""

    def rule(builder: Builder, op: Op) -> Sequence[Value] | None:
        if op.name == "name":
            return op.inputs
        bodies = [body.once(_without_names, partial(_without_names, body)) for body in op.bodies]
        return builder.add(op.with_bodies(*bodies)) if bodies else None

    return rewrite(program, rule) if any(op.name == "name" for op in program.walk()) else program


def _recomputing(
    forward: Sequence[Op], backward: Sequence[Op], remat: Remat, shared: Collection[Value]
) -> tuple[list[Op], list[Op]]:
    """A chunk's two jobs, of which the second computes again what it read from the first."""
    forward, again = _to_repeat(forward, remat)
    again = ancestors(again, free_values(backward))
    if not again:
        return forward, list(backward)
    # Behind a barrier with the cotangents, XLA can neither merge the two nor start this one early.
    made = {value for op in again for value in op.outputs}
    read = [v for v in free_values([*again, *backward]) if v not in shared and v not in made]
    builder, tag = Builder(), replace(backward[0].tag, scope="", rematerialized=False)
    new = dict(zip(read, builder.add(Barrier.on(read, tag)), strict=True))
    for op in again:
        builder.replay(op, new, replace(op.tag, role=Role.BACKWARD, rematerialized=True))
    return forward, [*builder.ops, *(substitute(op, new) for op in backward)]


def _to_repeat(ops: Sequence[Op], remat: Remat) -> tuple[list[Op], list[Op]]:
    """`ops`, with what a policy saves among their results, and the ops that give all the others.

    What the policy offloads is put in host memory by the first, and fetched by the second.
    """
    first: list[Op] = []
    again: list[Op] = []
    for op in ops:
        if isinstance(op, Scan) and callable(remat):
            saving, repeating = alike_once([op], (_split, remat), partial(_split, op, remat))
            first.append(saving)
            again.append(repeating)
        elif isinstance(verdict := verdict_on(op, remat), ad_checkpoint.Offloadable):
            offloads = [change_memory(value, True, op.tag) for value in op.outputs]
            first += [op, *offloads]
            for each in offloads:
                fetch = change_memory(each.outputs[0], False, op.tag)
                again.append(fetch.rewired(fetch.inputs, each.inputs, op.tag))
        else:
            first.append(op)
            if not (verdict or isinstance(op, Result)):
                again.append(op)
    return first, again


def _split(scan: Scan, remat: Remat) -> tuple[Scan, Scan]:
    """A scan that also stacks what `remat` saves, and one that gives the same results from that."""
    body = scan.body
    first, again = _to_repeat(body.ops, remat)
    saving, repeating = connected(
        scan.with_bodies(body.with_ops(first)),
        scan.with_bodies(body.with_ops(ancestors(again, body.outputs))),
    )
    builder, inputs = Builder(), repeating.body.inputs
    outputs = builder.inline(repeating.body, inputs, partial(replace, rematerialized=True))
    return saving, repeating.with_bodies(builder.program(inputs, outputs))
