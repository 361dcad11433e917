"""Writing a chosen cut into a loop's body, as the chunk in each op's tag."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace

from jaxpipe.ir.invariants import (
    differentiable,
    has_custom_gradient,
    movable,
    worth_moving,
)
from jaxpipe.ir.loop import Loop, Placement, Result, Task
from jaxpipe.ir.ops import Mark, Rolled, Scan
from jaxpipe.ir.program import Op, Program, Role, Tag, Value
from jaxpipe.ir.rewrite import Builder, descendants, prune, substitute
from jaxpipe.passes.cut.choice import Choice
from jaxpipe.passes.cut.graph import Graph
from jaxpipe.passes.cut.layers import Piece, cut_scan, split_indexed_stacks
from jaxpipe.rolling.divide import divided


def steps_of(body: Program, graph: Graph, choice: Choice) -> dict[Op, list[tuple[int, int]]]:
    """For each op of `body` that has nodes, the chunk and the layer of each of its steps."""
    steps: dict[Op, list[tuple[int, int]]] = defaultdict(list)
    for node, chunk in zip(graph.nodes, choice.chunks, strict=True):
        op = body.producers[node.op.outputs[0]] if node.op.outputs else node.op
        steps[op] += [(chunk, layer) for layer in node.layers or [0]]
    return dict(steps)


def layers_cut_within(body: Program, graph: Graph, choice: Choice) -> dict[Rolled, set[int]]:
    """For each rolled op of `body`, the layers that have nodes in several chunks, if any has."""
    found: dict[Rolled, set[int]] = defaultdict(set)
    for op, steps in steps_of(body, graph, choice).items():
        for (chunk, layer), (next_chunk, next_layer) in itertools.pairwise(steps):
            if isinstance(op, Rolled) and layer == next_layer and chunk != next_chunk:
                found[op].add(layer)
    return found


def tag_nodes(
    body: Program,
    steps: Mapping[Op, Sequence[tuple[int, int]]],
    placement: Placement,
    outside: Collection[Value],
) -> Program:
    """Gives each op in `steps` its chunk, and cuts the scans that span several.

    `outside` are the values that could be computed before the loop.
    """
    floating = {*body.inputs, *(v for op in body.ops if op not in steps for v in op.outputs)}
    known: dict[Hashable, Sequence[Value]] = {}
    builder = Builder()
    new: dict[Value, Value] = {}
    for op in body.ops:
        pieces = []
        for chunk, run in itertools.groupby(steps.get(op, ()), lambda step: step[0]):
            layers = [layer for _, layer in run]
            pieces.append(Piece(min(layers), max(layers) + 1, chunk, placement[chunk]))
        op = substitute(op, new)
        if isinstance(op, Scan) and len(pieces) > 1:
            ranks = max(placement) + 1
            results = cut_scan(builder, body, op, pieces, ranks, outside, floating, known)
            new.update(zip(op.outputs, results, strict=True))
        elif not isinstance(op, Mark):
            builder.add(op.tagged(chunk=pieces[0].chunk) if pieces else op)
    return divided(builder.program(body.inputs, [new.get(value, value) for value in body.outputs]))


def tag_the_rest(loop: Loop, trained: Sequence[Value]) -> Program:
    """The body of `loop` with its `Result` ops, and with each floating op wherever it is needed.

    That is before the loop if it is worth moving, and else in each chunk that reads it. What comes
    from a custom gradient goes only into the first such chunk, since its cotangents must be summed
    before the rule sees them.
    """
    body, shared, chunks = loop.body, loop.shared_inputs, len(loop.placement)
    if any(loop.placement):
        can_move = movable(body.ops, shared, differentiable(body.ops, trained))
        body = prune(split_indexed_stacks(body, loop.placement, can_move))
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
            role = Role.BACKWARD if op.tag.role is Role.BACKWARD else Role.FORWARD
            placed = substitute(op, copies[chunk]).tagged(role=role, chunk=chunk)
            if i:
                copied = builder.copy(placed, placed.inputs)
                copies[chunk].update(zip(op.outputs, copied, strict=True))
            else:
                builder.add(placed)
    builder.ops.sort(key=lambda op: (-1, 0) if op.tag.chunk is None else Task.of(op).order)
    return builder.program(body.inputs, [op.outputs[0] for op in results])


def _result_tag(body: Program, value: Value, chunks: int) -> Tag:
    """The tag of a result: its producer's, else a reader's, else the last chunk's."""
    near = [body.producers[value]] if value in body.producers else []
    tags = (op.tag for op in (*near, *body.consumers[value]) if op.tag.chunk is not None)
    role = near[0].tag.role if near else Role.FORWARD
    return replace(next(tags, Tag(chunk=chunks - 1)), role=role, checkpoints=())


def _outside_first(chunk: int | None) -> int:
    return -1 if chunk is None else chunk
