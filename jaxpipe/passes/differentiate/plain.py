"""Finishes a plain step's loop, whose chunks have their backward ops already, and applies `remat`.

JAX's backward ops for `tanh(x @ w)` read the forward pass's `tanh`. With `remat=True`, the backward
job gets its own copies of the matmul and the `tanh`, so that only `x` is stashed. With a policy
that saves matmuls, it gets a copy of the `tanh` alone. If those ops are a layer of a scan, the
copies go into the body of the backward scan.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

from jax import ad_checkpoint

from jaxpipe.errors import warn
from jaxpipe.frontend.options import Remat
from jaxpipe.ir.fission import connected, residuals, with_copies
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
from jaxpipe.ir.scopes import direction
from jaxpipe.ir.weights import forms_of_inputs, forms_of_weights, runs_layers
from jaxpipe.passes.differentiate.policies import (
    head_of,
    offloads,
    verdict_on,
    with_head_in_backward_job,
)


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

    chunks, head = range(len(loop.placement)), set(head_of(loop, remat))
    weights = forms_of_weights(loop.body, loop.shared_inputs)
    for chunk in chunks if remat else ():
        forward, backward = jobs[Role.FORWARD, chunk], jobs[Role.BACKWARD, chunk]
        if backward:
            ops, layers = _recomputing_layers([*forward, *backward], remat, weights, head)
            if chunk == chunks[-1]:  # A scan without a gradient, such as a frozen one, runs once.
                layers.update(op for op in ops if runs_layers(op, weights))
            first, second = ops[: len(forward)], ops[len(forward) :]
            forward[:], backward[:] = _recomputing(first, second, remat, shared, head | layers)
    ops = [op for chunk in chunks for op in jobs[Role.FORWARD, chunk]]
    ops += [op for chunk in reversed(chunks) for op in jobs[Role.BACKWARD, chunk]]
    body = prune(without_names(loop.body.with_ops(ops)))
    finished = loop.specialized(Loop).with_shared_inputs(body, shared)
    return outer.add(with_head_in_backward_job(finished, remat))


def recompute_without_loop(program: Program, remat: Remat) -> Program:
    """Applies `remat` to a step that has no micro-batches, and so no chunks: to its layers only."""
    ops, layers = _recomputing_layers(program.ops, remat, forms_of_inputs(program), head=())
    if not layers and offloads(program.ops, remat):
        warn(
            "remat offloads nothing, since this step has neither equal layers nor a micro-batch "
            "loop. Pass microbatches, or give the policy to a jax.checkpoint in the model."
        )
    return program.with_ops(ops)


def without_names(program: Program) -> Program:
    """`program` without the marks of `checkpoint_name`, which only a policy reads."""

    def rule(builder: Builder, op: Op) -> Sequence[Value] | None:
        if op.name == "name":
            return op.inputs
        bodies = [body.once(without_names, partial(without_names, body)) for body in op.bodies]
        return builder.add(op.with_bodies(*bodies)) if bodies else None

    return rewrite(program, rule) if any(op.name == "name" for op in program.walk()) else program


def _recomputing_layers(
    ops: Sequence[Op], remat: Remat, weights: Collection[Value], head: Collection[Op]
) -> tuple[list[Op], set[Op]]:
    """`ops`, in which each step of a backward scan over layers computes its own layer again.

    It also returns the forward scans, which now stack only the layers' inputs and what is saved.
    """
    ops, paired = list(ops), set[int]()
    layers = [i for i, op in enumerate(ops) if op not in head and runs_layers(op, weights)]
    for first, second in itertools.product(layers, range(len(ops))):
        early, late = pair = cast(tuple[Scan, Scan], (ops[first], ops[second]))
        if isinstance(late, Scan) and direction(late.tag.scope) == "backward":
            stacks = set(early.outputs[early.carries :])
            if late.reverse != early.reverse and not stacks.isdisjoint(late.stacked_inputs):
                make = partial(_recomputing_pair, early, late, remat)
                ops[first], ops[second] = alike_once(pair, (_recomputing_pair, remat), make)
                paired.add(first)
    return ops, {ops[i] for i in paired}


def _recomputing_pair(early: Scan, late: Scan, remat: Remat) -> tuple[Scan, Scan]:
    first, again = _to_repeat(early.body.ops, remat)
    builder, new = Builder(), dict[Value, Value]()
    for op in ancestors(again, residuals(early, late).values()):
        builder.replay(op, new, replace(op.tag, rematerialized=True))
    return with_copies(early.with_bodies(early.body.with_ops(first)), late, builder.ops, new)


def _recomputing(
    forward: Sequence[Op],
    backward: Sequence[Op],
    remat: Remat,
    shared: Collection[Value],
    once: Collection[Op],
) -> tuple[list[Op], list[Op]]:
    """A chunk's two jobs, of which the second computes again what it read from the first.

    The ops in `once` aren't repeated.
    """
    forward, again = _to_repeat(forward, remat, once)
    again = ancestors(again, free_values(backward))
    if not again:
        return forward, list(backward)
    # Behind a barrier with the cotangents, XLA can neither merge the two nor start this one early.
    made = {value for op in again for value in op.outputs}
    saved = {value for op in once for value in op.outputs}.difference(free_values(again))
    outside = {*shared, *made, *saved}
    read = [value for value in free_values([*again, *backward]) if value not in outside]
    builder, tag = Builder(), replace(backward[0].tag, scope="", rematerialized=False)
    new = dict(zip(read, builder.add(Barrier.on(read, tag)), strict=True))
    for op in again:
        builder.replay(op, new, replace(op.tag, role=Role.BACKWARD, rematerialized=True))
    return forward, [*builder.ops, *(substitute(op, new) for op in backward)]


def _to_repeat(
    ops: Sequence[Op], remat: Remat, once: Collection[Op] = ()
) -> tuple[list[Op], list[Op]]:
    """`ops`, with what a policy saves among their results, and the ops that give all the others.

    What the policy offloads is put in host memory by the first, and fetched by the second.
    """
    first: list[Op] = []
    again: list[Op] = []
    for op in ops:
        if op in once:
            first.append(op)
        elif isinstance(op, Scan) and callable(remat):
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
