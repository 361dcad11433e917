"""The differentiate pass: gives each chunk its backward ops.

For `loss = g(f(x, w0), w1)` in two chunks, `jax.vjp` of `g` gives the gradient of `w1`, and the
cotangent of its input. That cotangent then drives `jax.vjp` of `f`. Each chunk is differentiated by
itself in this way, on global shapes, the last one first. So every op has its chunk by construction,
and nothing is ever differentiated through a collective or a guard.

It needs cut loops. Their ops without a chunk, such as casts of weights, are the *prologue*, which
goes before the loop. The pass leaves `Loop`s whose last results are the gradients of the prologue's
results. The prologue's backward ops follow the loop, and give the weights' gradients.

A plain step's loop has its backward ops already. `plain` gives it the same form.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from jax import lax

from jaxpipe.frontend.options import Remat
from jaxpipe.ir.analysis import literal
from jaxpipe.ir.dtypes import combines_by_max
from jaxpipe.ir.evaluate import evaluate
from jaxpipe.ir.invariants import differentiable
from jaxpipe.ir.jaxprs import trace
from jaxpipe.ir.loop import Loop, PlainLoop, Result, TracedLoop
from jaxpipe.ir.ops import Mark
from jaxpipe.ir.program import Op, Program, Role, Tag, Value
from jaxpipe.ir.rewrite import (
    Builder,
    combined,
    free_values,
    part_of_body,
    prune,
    rewrite_each,
    substitute,
)
from jaxpipe.ir.weights import forms_of_weights
from jaxpipe.ir.widen import widen
from jaxpipe.microbatching.sums import scaled_after_loops
from jaxpipe.partitioner.linearity import unsafe_scalings
from jaxpipe.passes.compilation import Compilation
from jaxpipe.passes.differentiate.plain import (
    finish_plain_loop,
    recompute_without_loop,
    without_names,
)
from jaxpipe.passes.differentiate.policies import head_of, with_head_in_backward_job
from jaxpipe.passes.differentiate.vjp import (
    VjpCache,
    checkpointed,
    trace_vjp,
    without_repeated_effects,
)
from jaxpipe.target.platform import Platform


def run(compilation: Compilation) -> Compilation:
    program, remat = compilation.program, compilation.options.remat
    if remat and not program.find(Loop):
        program = recompute_without_loop(program, remat)
    rule = partial(_differentiate_loop, remat, compilation.target.platform)
    program = rewrite_each(program, PlainLoop, partial(finish_plain_loop, remat))
    if program.find(TracedLoop):
        program = rewrite_each(program, TracedLoop, rule)
        while moved := scaled_after_loops(program, unsafe_scalings(program)):
            program = moved
    return compilation.with_program(prune(without_names(program) if remat else program))


@dataclass
class _Body:
    """A loop's new body, as it grows from the last chunk to the first.

    Attributes:
      active: The values through which a gradient flows.
      shared: The values that are the same for every micro-batch, whose cotangents are gradients.
      cotangents: For each value that crosses a cut, the terms of its cotangent so far.
      gradients: A shared value and the `Result` of its gradient, for each chunk that has one.
      renamed: For each value that crosses a cut, the new value that takes its place.
    """

    vjps: VjpCache
    active: Collection[Value]
    shared: Collection[Value]
    forward: list[Op] = field(default_factory=list)
    backward: list[Op] = field(default_factory=list)
    cotangents: dict[Value, list[Value]] = field(default_factory=lambda: defaultdict(list))
    gradients: list[tuple[Value, Op]] = field(default_factory=list)
    renamed: dict[Value, Value] = field(default_factory=dict)

    def ops(self) -> tuple[Op, ...]:
        """The finished body's ops, forward ones first.

        A chunk is added before the chunks that it reads from, so its operands are renamed only now.
        """
        names: dict[Value, Value] = {}
        for old, new in reversed(self.renamed.items()):
            names[old] = names.get(new, new)
        return tuple(substitute(op, names) for op in (*self.forward, *self.backward))

    def add_chunk(self, chunk: Program, tag: Tag) -> None:
        """Adds a chunk's forward and backward ops. `tag` is that of its backward job."""
        driven = [value for value in chunk.outputs if self.cotangents.get(value)]
        varied = [value for value in chunk.inputs if value in self.active] if driven else []
        driven = driven if varied else []
        backward = Builder()
        cotangents = [_cotangent(backward, value, self.cotangents[value], tag) for value in driven]
        both = self.vjps.trace(chunk, varied, driven)

        forward = Builder()
        env = dict(zip(both.inputs, (*chunk.inputs, *cotangents), strict=True))
        count, past_mark = len(chunk.outputs), False
        results = set(both.outputs[:count])  # A literal result is defined after the mark.
        for op in without_repeated_effects(both).ops:
            if isinstance(op, Mark):
                past_mark |= op.starts_backward
                continue
            late = past_mark and results.isdisjoint(op.outputs)
            builder, role = (backward, Role.BACKWARD) if late else (forward, Role.FORWARD)
            builder.replay(op, env, replace(op.tag, role=role, chunk=tag.chunk))

        for old, new in zip(chunk.outputs, both.outputs[:count], strict=True):
            producer = chunk.producers[old]
            if isinstance(producer, Result):
                forward.add(
                    producer.rewired([env[new]], [old], replace(producer.tag, role=Role.FORWARD))
                )
            else:
                self.renamed[old] = env[new]
        gradients: list[tuple[Value, Op]] = []
        for value, cotangent in zip(varied, both.outputs[count:], strict=True):
            if literal(both, cotangent) == 0:
                continue
            if value in self.shared:
                result = Result.of(env[cotangent], tag)
                backward.add(result)
                gradients.append((value, result))
            else:
                self.cotangents[value].append(env[cotangent])
        self.forward[:0] = forward.ops
        self.backward += backward.ops
        self.gradients[:0] = gradients


def _differentiate_loop(
    remat: Remat, platform: Platform, outer: Builder, loop: TracedLoop
) -> list[Value]:
    """Adds the prologue, the loop with its backward ops, and the prologue's backward ops."""
    chunks: dict[int | None, list[Op]] = defaultdict(list)
    for op in loop.body.ops:
        chunks[op.tag.chunk].append(op)

    # The prologue computes what the chunks read of the weights, such as their 16-bit copies.
    shared = {*loop.shared_inputs, *(value for op in chunks[None] for value in op.outputs)}
    read = free_values(op for op in loop.body.ops if op.tag.chunk is not None)
    outputs = tuple(value for value in read if value in shared)
    prologue = Program(tuple(loop.shared_inputs), tuple(chunks[None]), outputs)
    before = trace(partial(evaluate, prologue), prologue.inputs, final=True, platform=platform.name)
    prepared = outer.inline(before, loop.shared_operands, partial(replace, role=Role.FORWARD))

    body = _Body(VjpCache(platform), differentiable(loop.body.ops, loop.trained_inputs), shared)
    seed, last = loop.seed.fresh(), len(loop.placement) - 1
    weights, head = forms_of_weights(loop.body, loop.shared_inputs), set(head_of(loop, remat))
    for number in range(last, -1, -1):
        chunk = part_of_body(chunks[number], loop.body)
        tag = Tag(Role.BACKWARD, number, source=loop.tag.source)
        if loop.trained and (loss := loop.body.outputs[0]) in body.active and loss in chunk.outputs:
            builder = Builder()
            body.cotangents[loss] = builder.call(lambda x, t=loss.dtype: [x.astype(t)], [seed], tag)
            body.backward += builder.ops
        body.add_chunk(checkpointed(chunk, remat, weights, head) if remat else chunk, tag)

    operands = {seed: loop.seed, **dict(zip(prologue.outputs, prepared, strict=True))}
    accumulators = outer.add(
        with_head_in_backward_job(_with_gradients(loop, body, operands), remat)
    )
    count = len(loop.body.outputs)
    sums = defaultdict(list)
    for (value, _), accumulator in zip(body.gradients, accumulators[count:], strict=True):
        sums[value].append(accumulator)
    return [*accumulators[:count], *_pull_back(outer, prologue, sums, loop, platform)]


def _with_gradients(loop: TracedLoop, body: _Body, shared: Mapping[Value, Value]) -> Loop:
    """The loop that runs `body`. `shared` has the operand of each shared value that it may read."""
    outputs = (*loop.body.outputs, *(result.outputs[0] for _, result in body.gradients))
    count = len(loop.body.outputs)
    own = dict(zip(loop.trained_inputs, loop.reductions[count:], strict=True))
    # What the prologue makes of a weight has a linear gradient, which is summed as the loss is.
    of_gradients = (own.get(value, loop.reductions[0]) for value, _ in body.gradients)
    reductions = (*loop.reductions[:count], *of_gradients)
    each = zip(reductions, outputs, strict=True)
    return loop.specialized(
        Loop,
        outputs=tuple(how.accumulator(value, loop.microbatches) for how, value in each),
        reductions=reductions,
        gradients=len(body.gradients),
    ).with_shared_inputs(prune(Program((), body.ops(), outputs)), shared)


def _cotangent(builder: Builder, value: Value, terms: Sequence[Value], tag: Tag) -> Value:
    """The cotangent of `value`, from the `terms` that later chunks send for it."""
    return combined(builder, terms, tag, lax.max if combines_by_max(value.dtype) else lax.add)


def _pull_back(
    outer: Builder,
    prologue: Program,
    sums: Mapping[Value, Sequence[Value]],
    loop: TracedLoop,
    platform: Platform,
) -> list[Value]:
    """The weights' gradients, from the accumulated gradients, `sums`, of the prologue's results."""
    if not loop.trained:
        return []
    tag = replace(loop.tag, role=Role.BACKWARD)
    cotangents = [combined(outer, terms, tag) for terms in sums.values()]
    driven = prune(replace(prologue, outputs=tuple(sums)))
    both = trace_vjp(driven, loop.trained_inputs, list(sums), platform)
    backward = prune(replace(both, outputs=both.outputs[len(sums) :]))
    dtypes = [value.dtype for value in loop.outputs[-loop.trained :]]
    return widen(outer, backward, loop.shared_operands, cotangents, dtypes)
