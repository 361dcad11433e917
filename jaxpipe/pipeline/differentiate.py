"""The differentiate pass: gives each chunk its backward ops.

Each chunk is differentiated by itself, on global shapes, the last one first. So every op has its
chunk by construction, and nothing is ever differentiated through a collective or a guard.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any

import jax
from jax import lax

from jaxpipe.errors import JaxpipeError, located
from jaxpipe.ir import loop as loops
from jaxpipe.ir.analysis import is_zero, program_signature
from jaxpipe.ir.evaluate import evaluate
from jaxpipe.ir.program import Checkpoint, Op, Program, Role, Tag, Value
from jaxpipe.ir.rewrite import Builder, free_values, prune, substitute
from jaxpipe.ir.trace import CUSTOM_DERIVATIVES, MARK, trace
from jaxpipe.pipeline.invariants import differentiable
from jaxpipe.pipeline.primitives import mark_p
from jaxpipe.pipeline.reductions import total_of
from jaxpipe.pipeline.widen import widen

Remat = bool | Callable[..., bool]


def differentiate(program: Program, remat: Remat, platform: str) -> Program:
    return prune(loops.rewrite_loops(program, partial(_differentiate_loop, remat, platform)))


@dataclass
class _Body:
    """A loop's new body, as it grows from the last chunk to the first."""

    forward: list[Op] = field(default_factory=list)
    backward: list[Op] = field(default_factory=list)
    cotangents: dict[Value, list[Value]] = field(default_factory=lambda: defaultdict(list))
    gradients: list[tuple[Value, Op]] = field(default_factory=list)
    renamed: dict[Value, Value] = field(default_factory=dict)
    traced: dict[Hashable, Program] = field(default_factory=dict)

    def ops(self) -> tuple[Op, ...]:
        """A chunk was traced before those that it reads from, so it knows their old results."""
        names: dict[Value, Value] = {}
        for old, new in reversed(self.renamed.items()):
            names[old] = names.get(new, new)
        return tuple(substitute(op, names) for op in (*self.forward, *self.backward))


def _differentiate_loop(remat: Remat, platform: str, outer: Builder, loop: Op) -> list[Value]:
    whole, placement = loops.whole_inputs(loop), loop.params["placement"]
    trained = whole[: loop.params["trained"]]
    chunks: dict[int | None, list[Op]] = defaultdict(list)
    for op in loop.body.ops:
        chunks[op.tag.chunk].append(op)
    active = differentiable(loop.body.ops, trained)

    # What the loop reads of the weights is computed before it, and differentiated after it.
    once = {*whole, *(value for op in chunks[None] for value in op.outputs)}
    read = free_values(op for op in loop.body.ops if op.tag.chunk is not None)
    prologue = Program(tuple(whole), tuple(chunks[None]), tuple(v for v in read if v in once))
    operands = loop.inputs[2 : 2 + len(whole)]
    before = trace(partial(evaluate, prologue), whole, final=True, platform=platform)
    prepared = outer.inline(before, operands, partial(replace, role=Role.FORWARD))

    body, seed = _Body(), loop.inputs[0].fresh()
    for chunk in reversed(range(len(placement))):
        # The last chunk's backward job follows its forward job at once. Under remat it does both.
        fuse = bool(remat) and chunk == len(placement) - 1
        inside = set(chunks[chunk])
        outputs = [
            value
            for op in chunks[chunk]
            for value in op.outputs
            if op.name == "result" or not inside.issuperset(loop.body.consumers[value])
        ]
        program = Program(tuple(free_values(chunks[chunk])), tuple(chunks[chunk]), tuple(outputs))
        tag = Tag(Role.BACKWARD, chunk, source=loop.tag.source)
        if trained and (loss := loop.body.outputs[0]) in active and loss in outputs:
            builder = Builder()
            body.cotangents[loss] = builder.call(lambda x, t=loss.dtype: [x.astype(t)], [seed], tag)
            body.backward += builder.ops
        _add_chunk(body, program, tag, active, once, False if fuse else remat, fuse, platform)

    gradients = body.gradients
    results = [*loop.body.outputs, *(op.outputs[0] for _, op in gradients)]
    kinds = loop.params["kinds"]
    kinds = (*kinds[: len(loop.body.outputs)], *[kinds[-1]] * len(gradients)) if kinds else ()
    totals = [total_of(k, v, loops.length(loop)) for k, v in zip(kinds, results, strict=True)]
    params = {**loop.params, "kinds": kinds, "gradients": len(gradients)}
    new = loops.with_whole_inputs(
        replace(loop, outputs=tuple(totals), params=params),
        prune(Program((), body.ops(), tuple(results))),
        {seed: loop.inputs[0], **dict(zip(prologue.outputs, prepared, strict=True))},
    )
    outer.add(new)
    count = len(loop.body.outputs)
    sums = defaultdict(list)
    for (value, _), total in zip(gradients, totals[count:], strict=True):
        sums[value].append(total)
    grads = _pull_back(outer, prologue, operands, len(trained), sums, loop, platform)
    return [*totals[:count], *grads]


def _add_chunk(
    body: _Body,
    program: Program,
    tag: Tag,
    active: Collection[Value],
    once: Collection[Value],
    remat: Remat,
    fuse: bool,
    platform: str,
) -> None:
    """Adds a chunk's ops to `body`."""
    driven = [value for value in program.outputs if body.cotangents.get(value)]
    varied = [value for value in program.inputs if value in active] if driven else []
    backward = Builder()
    cotangents = [_sum(backward, body.cotangents[value], tag) for value in driven] if varied else []
    driven = driven if varied else []
    key = _identity(program, varied, driven, remat)
    if (both := body.traced.get(key)) is None:
        both = body.traced[key] = _trace_both_ways(program, varied, driven, remat, platform)

    forward = Builder()
    first = Role.BACKWARD if fuse and varied else Role.FORWARD
    first_job = backward if first is Role.BACKWARD else forward
    env = dict(zip(both.inputs, (*program.inputs, *cotangents), strict=True))
    count, past_mark = len(program.outputs), False
    results = set(both.outputs[:count])  # A literal one is defined at the very end.
    for op in _without_repeated_effects(both, False).ops:
        if op.name == MARK:
            past_mark |= bool(op.params)
            continue
        late = past_mark and results.isdisjoint(op.outputs)
        builder, role = (backward, Role.BACKWARD) if late else (first_job, first)
        placed = replace(op.tag, role=role, chunk=tag.chunk)
        copies = builder.copy(op, [env[value] for value in op.inputs], placed)
        env.update(zip(op.outputs, copies, strict=True))

    for old, new in zip(program.outputs, both.outputs[:count], strict=True):
        like = program.producers[old]
        if like.name == "result":
            placed = replace(like.tag, role=first)
            first_job.add(like.rewired([env[new]], [old], placed))
        else:
            body.renamed[old] = env[new]
    gradients = []
    for value, cotangent in zip(varied, both.outputs[count:], strict=True):
        if is_zero(both, cotangent):
            continue
        if value in once:
            gradients.append((value, loops.result(env[cotangent], tag)))
            backward.add(gradients[-1][1])
        else:
            body.cotangents[value].append(env[cotangent])
    body.forward[:0] = forward.ops
    body.backward += backward.ops
    body.gradients[:0] = gradients


def _without_repeated_effects(program: Program, recomputed: bool) -> Program:
    """A print or a callback has fired in the forward pass, and doesn't again under remat."""
    ops = []
    for op in program.ops:
        again = recomputed or "rematted_computation" in op.tag.scope
        if op.effect and op.name in ("scan", "while", "cond"):
            bodies = tuple(_without_repeated_effects(body, again) for body in op.bodies)
            effect = any(inner.effect for body in bodies for inner in body.ops)
            ops.append(replace(op, bodies=bodies, effect=effect))
        elif op.outputs or not (op.effect and again):
            ops.append(op)
    return program.with_ops(ops)


def _identity(
    program: Program, varied: Sequence[Value], driven: Sequence[Value], remat: Remat
) -> Hashable:
    """Equal for chunks of the same code from the same lines, which are differentiated only once."""
    calls: dict[Checkpoint, int] = {}
    origins = tuple(
        (
            op.tag.scope,
            op.tag.source and op.tag.source.traceback,
            *(
                (calls.setdefault(c, len(calls)), c.policy, c.prevent_cse)
                for c in op.tag.checkpoints
            ),
        )
        for op in program.walk()
    )
    positions = tuple(map(program.inputs.index, varied)), tuple(map(program.outputs.index, driven))
    return program_signature(program), origins, positions, id(remat)


def _trace_both_ways(
    program: Program, varied: Sequence[Value], driven: Sequence[Value], remat: Remat, platform: str
) -> Program:
    """From inputs and the cotangents of `driven`, to outputs and the cotangents of `varied`.

    A mark with a parameter stands between the forward ops and the backward ops.
    """

    def both(*args: Any) -> list[Any]:
        given = dict(zip(program.inputs, args, strict=False))

        def forward(*moved: Any) -> tuple[list[Any], list[Any]]:
            inputs = given | dict(zip(varied, moved, strict=True))
            outputs = dict(zip(program.outputs, evaluate(program, *inputs.values()), strict=True))
            return [outputs[value] for value in driven], [outputs[v] for v in program.outputs]

        if not varied:
            return forward()[1]
        policy = None if isinstance(remat, bool) else remat
        fn = jax.checkpoint(forward, policy=policy) if remat else forward
        _, pull_back, outputs = jax.vjp(fn, *(given[value] for value in varied), has_aux=True)
        mark_p.bind(backward=True)
        return [*outputs, *pull_back(list(args[len(given) :]))]

    try:
        traced = trace(both, [*program.inputs, *driven], final=True, platform=platform)
    except jax.errors.UnexpectedTracerError:
        raise _closure_refusal(program) from None
    except NotImplementedError as error:
        effects = [op for op in program.walk() if op.effect and not op.bodies]
        if not (remat and effects):
            raise
        message = f"remat would run {effects[0].name} twice. Turn one of them off. ({error})"
        raise JaxpipeError(located(message, effects[0].tag.where)) from None
    if any(isinstance(op.params.get("value"), jax.core.Tracer) for op in traced.walk()):
        raise _closure_refusal(program)
    return traced


def _closure_refusal(program: Program) -> JaxpipeError:
    """JAX traces a derivative's rule late, when what it closed over is gone."""
    where = next((op.tag.where for op in program.walk() if op.name in CUSTOM_DERIVATIVES), "")
    message = (
        "The rule of a custom_jvp or custom_vjp closes over a traced value. Pass that value to the "
        "function as an argument, and in a custom_vjp save it as a residual."
    )
    return JaxpipeError(located(message, where))


def _sum(builder: Builder, terms: Sequence[Value], tag: Tag) -> Value:
    if len(terms) == 1:
        return terms[0]
    return builder.call(lambda *xs: [reduce(lax.add, xs)], terms, tag)[0]


def _pull_back(
    outer: Builder,
    prologue: Program,
    operands: Sequence[Value],
    trained: int,
    sums: dict[Value, list[Value]],
    loop: Op,
    platform: str,
) -> list[Value]:
    """The weights' gradients, from the summed gradients of what the loop read."""
    if not trained:
        return []
    tag = replace(loop.tag, role=Role.BACKWARD)
    totals = [_sum(outer, terms, tag) for terms in sums.values()]
    driven = replace(prologue, outputs=tuple(sums))
    both = _trace_both_ways(prune(driven), prologue.inputs[:trained], list(sums), False, platform)
    backward = prune(replace(both, outputs=both.outputs[len(sums) :]))
    wanted = [value.dtype for value in loop.outputs[-trained:]]
    return widen(outer, backward, [*operands, *totals], wanted, Role.BACKWARD)
