"""Cutting a scan over stacked layers into shorter scans, and dealing its weights to the ranks."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxpipe.ir.evaluate import scan_parts
from jaxpipe.ir.program import Op, Program, Tag, Value
from jaxpipe.ir.rewrite import Builder, descendants, rewrite
from jaxpipe.ir.trace import MARK
from jaxpipe.pipeline.graph import is_weight
from jaxpipe.pipeline.primitives import deal_p


class Piece(NamedTuple):
    """Layers `start` to `stop - 1` of a stack, and who runs them."""

    start: int
    stop: int
    chunk: int
    rank: int


def unroll_outer_scans(body: Program, same: Collection[Value]) -> Program:
    """Unrolls each scan over groups of layers, so that the scans within it can be cut."""

    def rule(builder: Builder, op: Op) -> Sequence[Value] | None:
        if op.name != "scan" or not op.params["length"] or not _holds_layers(op, same):
            return None
        consts, carries, stacked = scan_parts(op, op.inputs)
        around = op.tag.checkpoints
        steps = {}
        for i in range(op.params["length"])[:: -1 if op.params["reverse"] else 1]:
            slices = builder.call(lambda *xs, i=i: [x[i] for x in xs], stacked, op.tag)
            results = builder.inline(
                op.body,
                [*consts, *carries, *slices],
                lambda tag: replace(tag, checkpoints=around + tag.checkpoints),
            )
            carries, steps[i] = results[: len(carries)], results[len(carries) :]
        columns = zip(*(steps[i] for i in sorted(steps)), strict=True)
        stacks = [builder.call(lambda *ys: [jnp.stack(ys)], ys, op.tag)[0] for ys in columns]
        return [*carries, *stacks]

    return rewrite(body, rule)


def _holds_layers(scan: Op, same: Collection[Value]) -> bool:
    """Whether a scan's step is a scan over stacked weights, or has several marks."""
    stacked = scan_parts(scan, list(zip(scan.inputs, scan.body.inputs, strict=True)))[2]
    weights = [inner for outer, inner in stacked if outer in same and is_weight(outer)]
    nested = [scan_parts(op, op.inputs)[2] for op in scan.body.ops if op.name == "scan"]
    carried = descendants(scan.body.ops, scan_parts(scan, scan.body.inputs)[1])
    sliced = descendants(scan.body.ops, weights) - carried
    marks = sum(op.name == MARK for op in scan.body.ops)
    return marks > 1 or any(not sliced.isdisjoint(xs) for xs in nested)


def stored_as(body: Program, stacked: Value) -> tuple[Value, int]:
    """What `stacked` is a view of, and how many layers that has in a row.

    Weights stored as [chunks, layers / chunks, ...] and reshaped can interleave without moving.
    """
    op = body.producers.get(stacked)
    if op is not None and op.name == "convert_element_type":
        source, row = stored_as(body, op.inputs[0])
        return (source, row) if source.ndim > stacked.ndim else (stacked, row)
    if op is not None and op.name == "reshape" and op.params["dimensions"] is None:
        source = op.inputs[0]
        if source.ndim > stacked.ndim and source.shape[2:] == stacked.shape[1:]:
            return source, source.shape[1]
    return stacked, stacked.shape[0]


def cut_scan(
    builder: Builder,
    body: Program,
    scan: Op,
    pieces: Sequence[Piece],
    ranks: int,
    movable: Collection[Value],
    floating: Collection[Value],
) -> list[Value]:
    """Adds a scan for each of `pieces`, which are in the order they run. Returns the results."""
    consts, carries, stacked = scan_parts(scan, scan.inputs)
    ordered = sorted(pieces)
    parts = []
    for value in stacked:
        if value in movable and is_weight(value) and ranks > 1:
            source, _ = stored_as(body, value)
            deal = partial(_deal, like=value, pieces=ordered, ranks=ranks)
            split = builder.call(deal, [source], scan.tag)
        else:
            tag = scan.tag if value in floating else replace(scan.tag, chunk=pieces[0].chunk)
            sizes = [piece.stop - piece.start for piece in ordered]
            split = builder.call(partial(lax.split, sizes=sizes), [value], tag)
        parts.append(dict(zip(ordered, split, strict=True)))

    outputs = {}
    for piece in pieces:
        count, length = len(carries), piece.stop - piece.start
        results = [value.fresh() for value in scan.outputs[:count]]
        results += [
            replace(value, shape=(length, *value.shape[1:])) for value in scan.outputs[count:]
        ]
        inputs = [*consts, *carries, *(part[piece] for part in parts)]
        shorter = scan.rewired(inputs, results, replace(scan.tag, chunk=piece.chunk))
        builder.add(replace(shorter, params={**scan.params, "length": length}))
        carries, outputs[piece] = results[:count], results[count:]
    last: Tag = replace(scan.tag, chunk=pieces[-1].chunk)
    columns = zip(*(outputs[piece] for piece in ordered), strict=True)
    return [
        *carries,
        *(builder.call(lambda *ys: [jnp.concatenate(ys)], c, last)[0] for c in columns),
    ]


def deal_slices(body: Program, placement: Sequence[int], movable: Collection[Value]) -> Program:
    """Deals the stacks that a Python loop indexes layer by layer. Nodes have their chunks."""
    readers: dict[Value, set[int]] = defaultdict(set)
    for op in reversed(body.ops):
        chunks = set().union(*(readers[value] for value in op.outputs))
        for value in op.inputs:
            readers[value].update(chunks if op.tag.chunk is None else [op.tag.chunk])

    dealt: dict[Value, Sequence[Value]] = {}

    def rule(builder: Builder, op: Op) -> Sequence[Value] | None:
        taken = _layers_taken(op)
        if not taken or (stack := op.inputs[0]) not in movable or not is_weight(stack):
            return None
        if stack not in dealt:
            owners: list[set[int]] = [set() for _ in range(stack.shape[0])]
            for reader in body.consumers[stack]:
                for value, i in _layers_taken(reader).items():
                    owners[i] |= readers[value]
            is_cut = {len(chunks) for chunks in owners} == {1} and len(set().union(*owners)) > 1
            deal = partial(_deal_layers, like=stack, owners=owners, placement=placement)
            dealt[stack] = builder.call(deal, [stack], op.tag) if is_cut else ()
        if not dealt[stack]:
            return None
        layers = [dealt[stack][i] for i in taken.values()]
        return builder.call(
            lambda *xs: [x.reshape(op.outputs[0].shape) for x in xs], layers, op.tag
        )

    return rewrite(body, rule)


def _layers_taken(op: Op) -> dict[Value, int]:
    """The results of `op` that are one entry along its operand's first axis, with the index."""
    if op.name == "unstack" and op.params["axis"] == 0:
        return {value: i for i, value in enumerate(op.outputs)}
    if op.name == "slice" and op.outputs[0].shape == (1, *op.inputs[0].shape[1:]):
        return {op.outputs[0]: op.params["start_indices"][0]}
    return {}


def _deal_layers(
    stack: Any, like: Value, owners: Sequence[set[int]], placement: Sequence[int]
) -> list[Any]:
    pieces: list[Piece] = []
    for chunk, run in itertools.groupby(map(min, owners)):
        start = pieces[-1].stop if pieces else 0
        pieces.append(Piece(start, start + len(list(run)), chunk, placement[chunk]))
    parts = _deal(stack, like, pieces, max(placement) + 1)
    return [layer for part in parts for layer in lax.split(part, [1] * len(part))]


def _deal(stored: Any, like: Value, pieces: Sequence[Piece], ranks: int) -> list[Any]:
    """The `pieces` of a stack, each from a `deal` that puts it on its rank."""
    stored = stored.astype(like.dtype)
    rows = stored if stored.ndim > like.ndim else stored[None]
    sizes = [piece.stop - piece.start for piece in pieces]
    in_turn = [piece.rank for piece in pieces] == list(range(ranks)) * len(rows)
    if in_turn and len(set(sizes)) == 1:
        split = lax.split(rows, [1] * len(rows)) if rows is stored else [rows]
        return [part for row in split for part in deal_p.bind(row[0], ranks=ranks)]

    # Each round gives every rank its next piece, padded to the longest.
    parts = dict(zip(pieces, lax.split(stored.reshape(like.shape), sizes), strict=True))
    dealt = {}
    queues = [[piece for piece in pieces if piece.rank == rank] for rank in range(ranks)]
    for turn in itertools.zip_longest(*queues):
        longest = max(len(parts[piece]) for piece in turn if piece)
        padded = []
        for piece in turn:
            padded += [parts[piece]] if piece else []
            if gap := longest - (len(parts[piece]) if piece else 0):
                padded.append(jnp.zeros((gap, *like.shape[1:]), like.dtype))
        for piece, part in zip(
            turn, deal_p.bind(jnp.concatenate(padded), ranks=ranks), strict=True
        ):
            if piece:
                dealt[piece] = part[: len(parts[piece])]
    return [dealt[piece] for piece in pieces]
