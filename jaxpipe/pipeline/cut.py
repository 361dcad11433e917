"""The cut pass: gives every op in a micro-batch loop its chunk.

Ops that read only weights get no chunk: they will run once, outside the loop. Other floating ops
are copied into each chunk that needs them.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from jaxpipe.errors import JaxpipeError, located
from jaxpipe.ir import loop as loops
from jaxpipe.ir.program import Op, Program, Role, Tag, Value
from jaxpipe.ir.rewrite import Builder, descendants, prune, select, substitute, with_body
from jaxpipe.ir.trace import LOOP, MARK
from jaxpipe.pipeline import invariants
from jaxpipe.pipeline.choice import Choice, Cut, Placement, TooFewSegments, choose_cut
from jaxpipe.pipeline.graph import Graph, Origin, build_graph
from jaxpipe.pipeline.layers import Piece, cut_scan, deal_slices, unroll_outer_scans

_MOST_CHUNKS_FOLLOWED = 16


def cut(
    program: Program, leaves: Sequence[Origin], how: Cut, placement: Placement, strict: bool
) -> Program:
    """`leaves` describes the program's inputs, and `placement` gives the rank of each chunk.

    Unless `strict`, a model with too few segments for its chunks is left in one piece.
    """
    _refuse_nested_loops(program)
    origins = dict(zip(program.inputs, leaves, strict=True))
    for op in program.ops:
        source = next((origins[v] for v in op.inputs if v.ndim and v in origins), None)
        if source and op.name != LOOP:
            origins.update(dict.fromkeys(op.outputs, source))
    used = {*program.outputs, *(value for op in program.ops for value in op.inputs)}

    def cut_loop(op: Op) -> Op:
        op = _without_unused_results(op, used)
        try:
            return _cut_loop(op, origins, how, placement)
        except JaxpipeError as error:
            if isinstance(error, TooFewSegments) and not strict:
                return _cut_loop(op, origins, "auto", (0,))
            message = str(error) if "\n  at " in str(error) else located(str(error), op.tag.where)
            raise JaxpipeError(message) from None

    return program.with_ops([cut_loop(op) if op.name == LOOP else op for op in program.ops])


def _refuse_nested_loops(program: Program) -> None:
    for op in program.ops:
        for inner in (inner for body in op.bodies for inner in body.walk() if inner.name == LOOP):
            message = (
                f"A micro-batch loop inside {op.name} can't be pipelined. Call value_and_grad or "
                "microbatched in the step itself, and loop over steps in Python."
            )
            raise JaxpipeError(located(message, inner.tag.where))


def _without_unused_results(loop: Op, used: Collection[Value]) -> Op:
    """A weight whose gradient nothing reads is frozen: it moves behind the trained inputs."""
    body, count = loop.body, len(loop.body.outputs)
    keep = [value in used for value in loop.outputs]
    keep[0] |= any(keep[count:])
    frozen = {i for i, kept in enumerate(keep[count:]) if not kept}
    trained = loop.params["trained"] - len(frozen)
    order = sorted(
        range(len(body.inputs)), key=lambda i: i >= loop.params["trained"] or i in frozen
    )
    return with_body(
        loop,
        Program(tuple(body.inputs[i] for i in order), body.ops, select(body.outputs, keep[:count])),
        inputs=(*loop.inputs[:2], *(loop.inputs[2 + i] for i in order)),
        outputs=select(loop.outputs, keep),
        params={**loop.params, "trained": trained, "kinds": select(loop.params["kinds"], keep)},
    )


def _cut_loop(loop: Op, origins: Mapping[Value, Origin], how: Cut, placement: Placement) -> Op:
    whole, operands = loops.whole_inputs(loop), loops.operands(loop)
    trained = whole[: loop.params["trained"]]
    body = prune(loop.body, marks=True)
    if len(placement) > 1:
        body = unroll_outer_scans(body, invariants.invariant(body.ops, whole))
    active = invariants.differentiable(body.ops, trained)
    known = {value: origins.get(operands[value], Origin("", value.ndim)) for value in whole}
    graph = build_graph(body, known, active)
    placements = [placement] if trained else [placement, *_usual_placements(max(placement) + 1)]
    choice = choose_cut(body, graph, how, placements, loops.length(loop))
    body = _tag_nodes(body, graph, choice, invariants.movable(body.ops, whole, active))
    if any(choice.placement):
        body = deal_slices(
            prune(body), choice.placement, invariants.movable(body.ops, whole, active)
        )
    body = _settle_floating(prune(body), whole, trained, len(choice.placement))
    return with_body(loop, body, params={**loop.params, "placement": choice.placement})


def _usual_placements(ranks: int) -> list[Placement]:
    """A forward loop can run on any placement, so it can follow any train step's weights."""
    down = tuple(range(ranks))
    return [down + down[::-1], *(down * n for n in range(1, _MOST_CHUNKS_FOLLOWED + 1))]


def _tag_nodes(body: Program, graph: Graph, choice: Choice, movable: Collection[Value]) -> Program:
    """Gives each node its chunk, and cuts the scans that span several."""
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
        if len(pieces) > 1:
            ranks = max(choice.placement) + 1
            results = cut_scan(builder, body, op, pieces, ranks, movable, floating)
            new.update(zip(op.outputs, results, strict=True))
        elif op.name != MARK:
            builder.add(op.tagged(chunk=pieces[0].chunk) if pieces else op)
    return builder.program(body.inputs, [new.get(value, value) for value in body.outputs])


def _settle_floating(
    body: Program, whole: Sequence[Value], trained: Sequence[Value], chunks: int
) -> Program:
    """Adds the result ops, and puts each op without a chunk wherever it is needed."""
    active = invariants.differentiable(body.ops, trained)
    floating = [op for op in body.ops if op.tag.chunk is None]
    outside = invariants.worth_moving(floating, whole, active)
    custom = [op for op in floating if invariants.has_custom_gradient(op, active)]
    single = descendants(floating, (value for op in custom for value in op.outputs))
    results = [loops.result(value, _home(body, value, chunks)) for value in body.outputs]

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


def _home(body: Program, value: Value, chunks: int) -> Tag:
    """The tag of a result: its producer's, else a reader's, else the last chunk's."""
    near = [body.producers[value]] if value in body.producers else []
    tags = (op.tag for op in (*near, *body.consumers[value]) if op.tag.chunk is not None)
    return replace(next(tags, Tag(chunk=chunks - 1)), checkpoints=())


def _outside_first(chunk: int | None) -> int:
    return -1 if chunk is None else chunk
