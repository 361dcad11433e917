"""Takes `jax.vjp` of a program, as a program.

Here `varied` are the inputs to differentiate by, and `driven` the outputs that get a cotangent.
"""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax

from jaxpipe.errors import JaxpipeError
from jaxpipe.frontend.options import Remat
from jaxpipe.ir.analysis import program_signature
from jaxpipe.ir.evaluate import evaluate
from jaxpipe.ir.jaxprs import trace
from jaxpipe.ir.ops import Cond, Constant, CustomDerivative, Iteration
from jaxpipe.ir.primitives import mark_p
from jaxpipe.ir.program import Checkpoint, Op, Program, Value
from jaxpipe.ir.weights import runs_layers
from jaxpipe.target.platform import Platform


def checkpointed(
    chunk: Program, remat: Remat, weights: Collection[Value], head: Collection[Op]
) -> Program:
    """`chunk` as if it called `jax.checkpoint` on each layer, and on all else but the `head`."""
    policy = None if isinstance(remat, bool) else remat

    def within(call: Checkpoint, op: Op) -> Op:
        return op.tagged(checkpoints=(call, *op.tag.checkpoints))

    def layer(body: Program) -> Program:
        call = Checkpoint(policy, prevent_cse=False)  # The two passes are in two scans.
        return body.with_ops([within(call, op) for op in body.ops])

    around, ops = Checkpoint(policy, prevent_cse=True), []
    for op in chunk.ops:
        if op in head:
            ops.append(op)
        elif runs_layers(op, weights):
            ops.append(op.with_bodies(op.body.once((checkpointed, remat), partial(layer, op.body))))
        else:
            ops.append(within(around, op))
    return chunk.with_ops(ops)


def trace_vjp(
    program: Program, varied: Sequence[Value], driven: Sequence[Value], platform: Platform
) -> Program:
    """The forward and backward passes of `program`, as one program.

    It takes the inputs of `program` and the cotangents of `driven`. It returns the outputs of
    `program` and the cotangents of `varied`.

    A `Mark` that `starts_backward` stands between the forward ops and the backward ops.
    """

    def both(*args: Any) -> list[Any]:
        given = dict(zip(program.inputs, args, strict=False))

        def forward(*moved: Any) -> tuple[list[Any], list[Any]]:
            inputs = given | dict(zip(varied, moved, strict=True))
            outputs = dict(zip(program.outputs, evaluate(program, *inputs.values()), strict=True))
            return [outputs[value] for value in driven], [outputs[v] for v in program.outputs]

        if not varied:
            return forward()[1]
        _, pull_back, outputs = jax.vjp(forward, *(given[value] for value in varied), has_aux=True)
        mark_p.bind(backward=True)
        return [*outputs, *pull_back(list(args[len(given) :]))]

    try:
        traced = trace(both, [*program.inputs, *driven], final=True, platform=platform.name)
    except jax.errors.UnexpectedTracerError:
        raise _closure_refusal(program) from None
    except NotImplementedError as error:  # This is how `jax.checkpoint` refuses an effect.
        repeated = (inner for op in program.ops if op.tag.checkpoints for inner in op.walk())
        effects = [op for op in repeated if op.effect and not op.bodies]
        if not effects:
            raise
        raise JaxpipeError(
            f"remat would run {effects[0].name} twice. Turn one of them off. ({error})",
            where=effects[0].tag.where,
        ) from None
    constants = (op.value for op in traced.walk() if isinstance(op, Constant))
    if any(isinstance(value, jax.core.Tracer) for value in constants):
        raise _closure_refusal(program)
    return traced


def _closure_refusal(program: Program) -> JaxpipeError:
    """The error for a custom derivative whose rule closes over a traced value.

    JAX traces such a rule late, when the trace of that value has ended.
    """
    return JaxpipeError(
        "The rule of a custom_jvp or custom_vjp closes over a traced value. Pass that value to the "
        "function as an argument, and in a custom_vjp save it as a residual.",
        where=next((op.tag.where for op in program.walk() if isinstance(op, CustomDerivative)), ""),
    )


@dataclass(frozen=True)
class VjpCache:
    """`trace_vjp`, done only once for chunks of the same code from the same lines."""

    platform: Platform
    _known: dict[Hashable, Program] = field(default_factory=dict)

    def trace(self, program: Program, varied: Sequence[Value], driven: Sequence[Value]) -> Program:
        positions = (
            tuple(map(program.inputs.index, varied)),
            tuple(map(program.outputs.index, driven)),
        )
        key = program_signature(program), _provenance(program), positions
        if (both := self._known.get(key)) is None:
            both = self._known[key] = trace_vjp(program, varied, driven, self.platform)
        return both


def _provenance(program: Program) -> Hashable:
    """Each op's name scope, line and checkpoints, which the traced ops inherit."""
    numbers: dict[Checkpoint, int] = {}
    found = []
    for op in program.walk():
        tag, calls = op.tag, []
        for call in tag.checkpoints:
            calls.append((numbers.setdefault(call, len(numbers)), call.policy, call.prevent_cse))
        found.append((tag.scope, tag.source and tag.source.traceback, *calls))
    return tuple(found)


def without_repeated_effects(program: Program, rematerialized: bool = False) -> Program:
    """Drops the prints and callbacks that have fired in the forward pass and would fire again."""
    ops = []
    for op in program.ops:
        again = rematerialized or op.tag.rematerialized
        if op.effect and isinstance(op, Iteration | Cond):
            op = op.with_bodies(*(without_repeated_effects(body, again) for body in op.bodies))
        elif op.effect and again and not op.outputs:
            continue
        ops.append(op)
    return program.with_ops(ops)
