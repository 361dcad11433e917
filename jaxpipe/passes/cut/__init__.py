"""The cut pass: gives every op in a micro-batch loop its chunk.

It needs the traced loops. `graph` lines their heavy ops up, `segments` finds where that line may be
cut, and `choice` assigns the segments to chunks, by their `prices`. `ends` may first set the
embedding and the head aside, for all ranks to share. A scan over layers that lies in several chunks
is then cut into shorter ones, by `layers`.

It leaves each loop with its `placement`, and a `Result` op for each output. Ops that read only
weights may have no chunk: they will run once, outside the loop. The other ops that `graph` left out
are copied into each chunk that needs them.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

from jaxpipe.errors import JaxpipeError
from jaxpipe.frontend.options import Cut
from jaxpipe.ir.dtypes import is_unknown
from jaxpipe.ir.invariants import (
    differentiable,
    has_custom_gradient,
    invariant,
    movable,
    worth_moving,
)
from jaxpipe.ir.loop import Loop, Placement, Result, TracedLoop
from jaxpipe.ir.ops import Mark, Scan
from jaxpipe.ir.program import Op, Program, Role, Tag, Value
from jaxpipe.ir.rewrite import Builder, descendants, prune, select, substitute
from jaxpipe.passes.compilation import Compilation
from jaxpipe.passes.cut.choice import Choice, TooFewSegments, choose_cut
from jaxpipe.passes.cut.ends import choose_with_ends
from jaxpipe.passes.cut.graph import Graph, Origin, build_graph
from jaxpipe.passes.cut.layers import Piece, cut_scan, split_indexed_stacks, unroll_outer_scans
from jaxpipe.passes.cut.prices import Prices

_MOST_CHUNKS_FOLLOWED = 16
"""An evaluation loop tries placements with up to this many chunks on a rank."""


def run(compilation: Compilation) -> Compilation:
    program, options = compilation.program, compilation.options
    _refuse_nested_loops(program)
    _refuse_unknown_types(program)
    origins = _origins(compilation)
    used = {*program.outputs, *(value for op in program.ops for value in op.inputs)}

    def cut_loop(loop: TracedLoop) -> TracedLoop:
        loop = _without_unused_results(loop, used)
        try:
            return _cut_loop(compilation, loop, origins, options.cut, options.placement)
        except JaxpipeError as error:
            if isinstance(error, TooFewSegments) and compilation.target.ranks == 1:
                return _cut_loop(compilation, loop, origins, "auto", (0,))
            if error.where:
                raise
            raise JaxpipeError(str(error), where=loop.tag.where) from None

    return compilation.with_program(program.replacing(TracedLoop, cut_loop))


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


def _cut_loop(
    compilation: Compilation,
    loop: TracedLoop,
    origins: Mapping[Value, Origin],
    how: Cut,
    placement: Placement,
) -> TracedLoop:
    """`loop` with a chunk for its ops, and with the placement that was chosen."""
    shared, trained, operands = loop.shared_inputs, loop.trained_inputs, loop.operands
    body = prune(loop.body, marks=True)
    if len(placement) > 1:
        body = unroll_outer_scans(body, invariant(body.ops, shared))
    active = differentiable(body.ops, trained)
    known = {value: origins.get(operands[value], Origin("", value.ndim)) for value in shared}
    prices = Prices(compilation, loop.with_bodies(body), active)
    graph = build_graph(body, known, active, prices.of if len(placement) > 1 else lambda _: 0.0)
    placements = [placement] if trained else [placement, *_usual_placements(max(placement) + 1)]
    choose = partial(choose_cut, body, cut=how, placements=placements, prices=prices)
    span = compilation.options.span if any(placement) else False
    choice = choose_with_ends(graph, how, span, len(placement), prices, choose)
    body = _tag_nodes(body, graph, choice, movable(body.ops, shared, active))
    if any(choice.placement):
        body = split_indexed_stacks(
            prune(body), choice.placement, movable(body.ops, shared, active)
        )
    body = _tag_the_rest(prune(body), shared, trained, len(choice.placement))
    return loop.with_bodies(body, placement=choice.placement, spans=choice.spans)


def _usual_placements(ranks: int) -> list[Placement]:
    """The V-shaped and round-robin placements, which a train step's weights are likely to have.

    An evaluation loop can run on any placement, so it tries these to leave the weights in place.
    """
    down = tuple(range(ranks))
    return [down + down[::-1], *(down * n for n in range(1, _MOST_CHUNKS_FOLLOWED + 1))]


def _tag_nodes(body: Program, graph: Graph, choice: Choice, outside: Collection[Value]) -> Program:
    """Gives each node its chunk, and cuts the scans that span several.

    `outside` are the values that could be computed before the loop.
    """
    steps = defaultdict(list)
    for node, chunk in zip(graph.nodes, choice.chunks, strict=True):
        steps[node.op].append((chunk, node.layer or 0))
    floating = {*body.inputs, *(v for op in body.ops if op not in steps for v in op.outputs)}
    builder = Builder()
    new: dict[Value, Value] = {}
    for op in body.ops:
        pieces = []
        for chunk, run in itertools.groupby(steps.get(op, ()), lambda step: step[0]):
            layers = [layer for _, layer in run]
            pieces.append(Piece(min(layers), max(layers) + 1, chunk, choice.placement[chunk]))
        op = substitute(op, new)
        if isinstance(op, Scan) and len(pieces) > 1:
            ranks = max(choice.placement) + 1
            results = cut_scan(builder, body, op, pieces, ranks, outside, floating)
            new.update(zip(op.outputs, results, strict=True))
        elif not isinstance(op, Mark):
            builder.add(op.tagged(chunk=pieces[0].chunk) if pieces else op)
    return builder.program(body.inputs, [new.get(value, value) for value in body.outputs])


def _tag_the_rest(
    body: Program, shared: Sequence[Value], trained: Sequence[Value], chunks: int
) -> Program:
    """Adds the `Result` ops, and puts each floating op wherever it is needed.

    That is before the loop if it is worth moving, and else in each chunk that reads it. What comes
    from a custom gradient goes only into the first such chunk, since its cotangents must be summed
    before the rule sees them.
    """
    active = differentiable(body.ops, trained)
    floating = [op for op in body.ops if op.tag.chunk is None]
    outside = worth_moving(floating, shared, active)
    custom = [op for op in floating if has_custom_gradient(op, active)]
    single = descendants(floating, (value for op in custom for value in op.outputs))
    results = [Result.of(value, _result_tag(body, value, chunks)) for value in body.outputs]

    wanted: dict[Value, set[int | None]] = defaultdict(set)
    places: dict[Op, Collection[int | None]] = {}
    for op in reversed([*body.ops, *results]):
        readers = set().union(*(wanted[value] for value in op.outputs))
        if op.tag.chunk is not None or op in outside:
            places[op] = [op.tag.chunk]
        elif op.outputs[0] in single:
            places[op] = [min(chunk for chunk in readers if chunk is not None)]
        else:
            places[op] = sorted(readers, key=_outside_first)
        for value in op.inputs:
            wanted[value].update(places[op])

    builder = Builder()
    copies: dict[int | None, dict[Value, Value]] = defaultdict(dict)
    for op in [*body.ops, *results]:
        for i, chunk in enumerate(places[op]):
            placed = substitute(op, copies[chunk]).tagged(role=Role.FORWARD, chunk=chunk)
            if i:
                copied = builder.copy(placed, placed.inputs)
                copies[chunk].update(zip(op.outputs, copied, strict=True))
            else:
                builder.add(placed)
    builder.ops.sort(key=lambda op: _outside_first(op.tag.chunk))
    return builder.program(body.inputs, [op.outputs[0] for op in results])


def _result_tag(body: Program, value: Value, chunks: int) -> Tag:
    """The tag of a result: its producer's, else a reader's, else the last chunk's."""
    near = [body.producers[value]] if value in body.producers else []
    tags = (op.tag for op in (*near, *body.consumers[value]) if op.tag.chunk is not None)
    return replace(next(tags, Tag(chunk=chunks - 1)), checkpoints=())


def _outside_first(chunk: int | None) -> int:
    return -1 if chunk is None else chunk
