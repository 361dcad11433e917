"""The cut pass: gives every op in a micro-batch loop its chunk.

It needs the traced loops. `graph` lines their ops up, `segments` finds where that line may be
cut, and `choice` assigns the segments to chunks, by their `prices`. `ends` may first set the
embedding and the head aside, for all ranks to share. A scan over layers that lies in several chunks
is then cut into shorter ones, by `layers`, and `tags` marks each op. If a cut falls within a rolled
layer, that layer is written out, and the cut is chosen again.

A plain step's loop has its backward ops already. The cut is chosen on its `forward` pass, the
`backward` ops follow with the help of `recomputed`, and the gradients' `tails` are lifted out.

It leaves each loop with its `placement`, and a `Result` op for each output. Ops that read only
weights may have no chunk: they will run once, outside the loop. The other ops that `graph` left out
are copied into each chunk that needs them.
"""

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from jaxpipe.errors import JaxpipeError
from jaxpipe.frontend.options import Cut
from jaxpipe.ir.dtypes import is_unknown
from jaxpipe.ir.invariants import differentiable, invariant, movable
from jaxpipe.ir.loop import Loop, Placement, TracedLoop
from jaxpipe.ir.ops import Alias
from jaxpipe.ir.program import Op, Program, Role, Tag, Value
from jaxpipe.ir.rewrite import Builder, prune, select, without_aliases
from jaxpipe.passes.compilation import Compilation
from jaxpipe.passes.cut.backward import tag_backward_ops
from jaxpipe.passes.cut.choice import Choice, TooFewSegments, choose_cut, gives_counts
from jaxpipe.passes.cut.ends import choose_with_ends, last_rolled_layers
from jaxpipe.passes.cut.forward import forward_pass, mirrored_steps, weights_of_gradients
from jaxpipe.passes.cut.graph import Graph, Origin, build_graph
from jaxpipe.passes.cut.layers import unroll_outer_scans
from jaxpipe.passes.cut.prices import DryRun, Prices, numbered
from jaxpipe.passes.cut.recomputed import (
    find_originals,
    with_barriers_joined,
    with_plain_routes,
    with_shared_weights,
)
from jaxpipe.passes.cut.shares import SegmentShares
from jaxpipe.passes.cut.tags import layers_cut_within, steps_of, tag_nodes, tag_the_rest
from jaxpipe.passes.cut.tails import lift_tail
from jaxpipe.rolling.divide import peeled

_MOST_CHUNKS_FOLLOWED = 16
"""An evaluation loop tries placements with up to this many chunks on a rank."""


CompileDry = Callable[[Compilation, Loop], DryRun]
"""Runs later passes on a loop of one chunk, only to time it."""


def run(compilation: Compilation, dry_run: CompileDry) -> Compilation:
    program, options = compilation.program, compilation.options
    _refuse_nested_loops(program)
    _refuse_unknown_types(program)
    used = program.used

    def cut_loop(loop: Loop, how: Cut, placement: Placement) -> Sequence[Op]:
        kept = _without_unused_results(loop, used) if isinstance(loop, TracedLoop) else loop
        try:
            if options.span is True and any(placement):
                loss = _loss_of(compilation, kept, len(placement))
                if layers := last_rolled_layers(_graph_of(compilation, loss, how)):
                    kept = kept.with_bodies(peeled(loss.body, layers))
            while True:
                loss = _loss_of(compilation, kept, len(placement))
                graph = _graph_of(compilation, loss, how)
                prices = _prices(compilation, kept, loss, graph, dry_run)
                graph, choice = _choose(compilation, loss, graph, prices, how, placement)
                if not (layers := layers_cut_within(loss.body, graph, choice)):
                    return _cut(kept, loss, graph, choice)
                kept = kept.with_bodies(peeled(loss.body, layers))
        except JaxpipeError as error:
            if isinstance(error, TooFewSegments) and compilation.target.ranks == 1:
                return cut_loop(loop, "auto", (0,))
            if error.where:
                raise
            raise JaxpipeError(str(error), where=loop.tag.where) from None

    each = partial(cut_loop, how=options.cut, placement=options.placement)
    ops = [new for op in program.ops for new in (each(op) if isinstance(op, Loop) else [op])]
    numbers = itertools.count()
    program = program.with_ops(ops).replacing(Loop, lambda op: replace(op, number=next(numbers)))
    return compilation.with_program(without_aliases(program))


def segment_shares(compilation: Compilation, loop: Loop, dry_run: CompileDry) -> SegmentShares:
    """The segments of a `loop` that this pass has yet to cut."""
    loss, how = _loss_of(compilation, loop, chunks=2), compilation.options.cut
    graph = _graph_of(compilation, loss, how)
    return SegmentShares.of(graph.priced(_prices(compilation, loop, loss, graph, dry_run).of), how)


def _origins(compilation: Compilation) -> dict[Value, Origin]:
    """For each value that is computed from an input outside a loop, the first such input."""
    program, pipe_axis = compilation.program, compilation.target.pipe_axis
    each = zip(program.inputs, compilation.traced.leaves, compilation.requested_inputs, strict=True)
    origins = {value: Origin.of(leaf.path, value, x, pipe_axis) for value, leaf, x in each}
    for op in program.ops:
        source = next((origins[v] for v in op.inputs if v.ndim and v in origins), None)
        if source and not isinstance(op, Loop):
            origins.update(dict.fromkeys(op.outputs, source))
    return origins


def _refuse_nested_loops(program: Program) -> None:
    for op in program.ops:
        for inner in (
            inner for body in op.bodies for inner in body.walk() if isinstance(inner, Loop)
        ):
            message = (
                f"A micro-batch loop inside {op.name} can't be pipelined. Call value_and_grad or "
                "microbatched in the step itself, and loop over steps in Python."
            )
            raise JaxpipeError(message, where=inner.tag.where)


def _refuse_unknown_types(program: Program) -> None:
    """No buffer could hold a value of such a type, and its gradient could be anything."""
    for op in (op for loop in program.find(Loop) for op in loop.body.walk()):
        for dtype in {value.dtype for value in op.outputs}:
            if is_unknown(dtype):
                raise JaxpipeError(
                    f"A micro-batch loop can't hold a value of the extended type {dtype}. Use a "
                    "plain type, with a custom_vjp if its gradient needs another.",
                    where=op.tag.where,
                )


def _without_unused_results(loop: TracedLoop, used: Collection[Value]) -> TracedLoop:
    """`loop` without the results that nothing reads.

    A weight whose gradient is unread is frozen: it moves behind the trained inputs.
    """
    body, count = loop.body, len(loop.body.outputs)
    keep = [value in used for value in loop.outputs]
    if any(keep[count:]):
        keep[0] = True  # A gradient needs the loss.
    trained = select(loop.trained_inputs, keep[count:])
    inputs = tuple(dict.fromkeys((*trained, *body.inputs)))
    operands = loop.operands
    return loop.with_operands([operands[value] for value in inputs]).with_bodies(
        Program(inputs, body.ops, select(body.outputs, keep[:count])),
        outputs=select(loop.outputs, keep),
        trained=len(trained),
        reductions=select(loop.reductions, keep),
    )


class _Loss(NamedTuple):
    """What a loop's cut is chosen on.

    Attributes:
      body: The loop's, ready to be cut.
      forward: The loop with only the forward pass of `body`.
      weights: For each gradient, the shared inputs that it updates.
      trained: The inputs that get a gradient.
      active: The values that a gradient flows through.
    """

    body: Program
    forward: Loop
    weights: Sequence[Sequence[Value]]
    trained: Sequence[Value]
    active: Collection[Value]


def _loss_of(compilation: Compilation, loop: Loop, chunks: int) -> _Loss:
    body, shared = _unrolled(loop, chunks), loop.shared_inputs
    if isinstance(loop, TracedLoop):
        own = loop.trained_inputs
        active = differentiable(body.ops, own)
        return _Loss(body, loop.with_bodies(body), [[weight] for weight in own], own, active)
    weights = weights_of_gradients(compilation, loop)
    trained = [weight for own in weights for weight in own]
    trained = trained or [value for value in shared if loop.trained and value.is_inexact]
    active = differentiable(body.ops, trained)
    body = with_shared_weights(body, shared, active)
    return _Loss(body, forward_pass(loop.with_bodies(body)), weights, trained, active)


def _graph_of(compilation: Compilation, loss: _Loss, how: Cut) -> Graph:
    loop, origins = loss.forward, _origins(compilation)
    operands = loop.operands
    known = {v: origins.get(operands[v], Origin("", v.ndim)) for v in loop.shared_inputs}
    return build_graph(loop.body, known, loss.active, every_step=gives_counts(how))


def _prices(
    compilation: Compilation, loop: Loop, loss: _Loss, graph: Graph, dry_run: CompileDry
) -> Prices:
    """The prices of the ops of `graph`, from a dry run of `loop` as one chunk."""
    numbers = {op: i for i, op in enumerate(dict.fromkeys(node.op for node in graph.nodes))}

    def compile_as_one_chunk() -> DryRun:
        # An op goes with the number of the chunk that it would be in, if each node had its own.
        apart = Choice([numbers[node.op] for node in graph.nodes], (0,) * len(numbers), 0.0)
        tagged = _with_chunks(loop, loss, graph, apart).producers
        ops: list[Op] = []
        for op in loss.body.ops:
            chunks = {tagged[value].tag.chunk for value in op.outputs if value in tagged}
            ops.append(numbered(op, [n for n in chunks if n is not None]) if op.outputs else op)
        together = Choice([0] * len(graph.nodes), (0,), 0.0)
        whole = _cut(loop, loss._replace(body=loss.body.with_ops(ops)), graph, together)
        return dry_run(compilation, next(op for op in whole if isinstance(op, Loop)))

    return Prices(compilation, loss.forward, loss.active, numbers, compile_as_one_chunk)


def _choose(
    compilation: Compilation,
    loss: _Loss,
    graph: Graph,
    prices: Prices,
    how: Cut,
    placement: Placement,
) -> tuple[Graph, Choice]:
    loop, span = loss.forward, compilation.options.span if any(placement) else False
    if len(placement) > 1 and (span is True or not gives_counts(how)):
        graph = graph.priced(prices.of)
    others = [] if loop.trained else _usual_placements(max(placement) + 1)
    choose = partial(choose_cut, loop.body, cut=how, placements=[placement, *others], prices=prices)
    return graph, choose_with_ends(graph, how, span, len(placement), prices, choose)


def _with_chunks(loop: Loop, loss: _Loss, graph: Graph, choice: Choice) -> Program:
    """The body of `loop`, with a chunk for each op that doesn't float."""
    body, shared = loss.body, loop.shared_inputs
    is_plain = not isinstance(loop, TracedLoop)
    steps = steps_of(body, graph, choice)
    if is_plain:
        steps |= mirrored_steps(body, steps)
    body = prune(tag_nodes(body, steps, choice.placement, movable(body.ops, shared, loss.active)))
    if not is_plain:
        return body
    originals = find_originals(body, shared)
    return tag_backward_ops(body, shared, originals, loss.weights, len(choice.placement))


def _cut(loop: Loop, loss: _Loss, graph: Graph, choice: Choice) -> Sequence[Op]:
    """`loop` as `choice` cuts it. The ops that are lifted out of a plain step's loop follow it."""
    body = _with_chunks(loop, loss, graph, choice)
    loop = loop.with_bodies(body, placement=choice.placement, spans=choice.spans)
    if isinstance(loop, TracedLoop):
        return [loop.with_bodies(tag_the_rest(loop, loss.trained))]

    originals = find_originals(body, loop.shared_inputs)
    cut, rest = lift_tail(loop)
    body = with_plain_routes(tag_the_rest(cut, loss.trained), originals)

    builder, first = Builder(), cut.first_gradient
    sums = builder.add(cut.with_bodies(with_barriers_joined(prune(body))))[first:]
    gradients = builder.inline(rest, [*cut.shared_operands, *sums], _after_the_loop)
    builder.add(Alias(tuple(gradients), loop.outputs[first:]))
    return builder.ops


def _after_the_loop(tag: Tag) -> Tag:
    return replace(tag, role=Role.BACKWARD, chunk=None, rematerialized=False)


def _unrolled(loop: Loop, chunks: int) -> Program:
    body = prune(loop.body, marks=True)
    if chunks == 1:
        return body
    return prune(unroll_outer_scans(body, invariant(body.ops, loop.shared_inputs)), marks=True)


def _usual_placements(ranks: int) -> list[Placement]:
    """The V-shaped and round-robin placements, which a train step's weights are likely to have.

    An evaluation loop can run on any placement, so it tries these to leave the weights in place.
    """
    down = tuple(range(ranks))
    return [down + down[::-1], *(down * n for n in range(1, _MOST_CHUNKS_FOLLOWED + 1))]
