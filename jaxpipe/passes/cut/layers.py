"""Cutting stacked layers: a scan into shorter scans, and its weights into each rank's part."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxpipe.ir.analysis import literal, only_sums
from jaxpipe.ir.ops import Mark, Rolled, Scan
from jaxpipe.ir.primitives import split_stack_p
from jaxpipe.ir.program import Op, Program, Role, Tag, Value
from jaxpipe.ir.rewrite import Builder, combined, descendants, rewrite
from jaxpipe.ir.weights import is_weight


class Piece(NamedTuple):
    """Layers `start` to `stop - 1` of a stack, with the chunk and the rank that run them."""

    start: int
    stop: int
    chunk: int
    rank: int


def unroll_outer_scans(body: Program, same: Collection[Value]) -> Program:
    """Unrolls each scan over groups of layers, so that the scans within it can be cut.

    `same` are the values that are the same for every micro-batch. A backward scan is unrolled with
    the forward one, and reads each step's residuals as they are.
    """
    entries: dict[Value, Sequence[Value]] = {}

    def rule(builder: Builder, op: Op) -> Sequence[Value] | None:
        if not isinstance(op, Scan) or isinstance(op, Rolled) or not op.length:
            return None
        consts, carries, stacked = op.parts(op.inputs)
        mirrors = op.tag.role is Role.BACKWARD and any(value in entries for value in stacked)
        if not (mirrors or _holds_layers(op, same)):
            return None

        def retag(tag: Tag) -> Tag:
            around, again = op.tag.checkpoints, op.tag.rematerialized or tag.rematerialized
            checkpoints = around + tag.checkpoints
            return replace(tag, role=op.tag.role, checkpoints=checkpoints, rematerialized=again)

        steps = {}
        for i in op.order:
            slices = builder.call(lambda *xs, i=i: [x[i] for x in xs], stacked, op.tag)
            slices = [
                entries[v][i] if v in entries else x for v, x in zip(stacked, slices, strict=True)
            ]
            results = builder.inline(op.body, [*consts, *carries, *slices], retag)
            carries, steps[i] = results[: len(carries)], results[len(carries) :]
        columns = list(zip(*(steps[i] for i in sorted(steps)), strict=True))
        stacks = [builder.call(lambda *ys: [jnp.stack(ys)], ys, op.tag)[0] for ys in columns]
        entries.update(zip(stacks, columns, strict=True))
        return [*carries, *stacks]

    return rewrite(body, rule)


def _holds_layers(scan: Scan, same: Collection[Value]) -> bool:
    """Whether a scan's step is a scan over stacked weights, or has several marks."""
    stacked = scan.parts(list(zip(scan.inputs, scan.body.inputs, strict=True))).stacked
    weights = [inner for outer, inner in stacked if outer in same and is_weight(outer)]
    nested = [op.stacked_inputs for op in scan.body.ops if isinstance(op, Scan)]
    carried = descendants(scan.body.ops, scan.parts(scan.body.inputs).carries)
    sliced = descendants(scan.body.ops, weights) - carried
    marks = sum(isinstance(op, Mark) for op in scan.body.ops)
    return marks > 1 or any(not sliced.isdisjoint(xs) for xs in nested)


def stored_as(body: Program, stacked: Value) -> tuple[Value, int]:
    """The array that `stacked` is a reshape of, and the number of layers in each of its rows.

    Weights stored as [chunks, layers / chunks, ...] and reshaped can interleave without moving. Any
    other stack is returned as it is, as one row of all its layers.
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
    scan: Scan,
    pieces: Sequence[Piece],
    ranks: int,
    outside: Collection[Value],
    floating: Collection[Value],
    known: dict[Hashable, Sequence[Value]],
) -> list[Value]:
    """Adds a scan for each of `pieces`, which are in the order they run. Returns the results.

    `outside` are the values that could be computed before the loop, and `floating` those that no
    node makes. `known` keeps the parts of each stack, for the backward scan that reads it again.
    """
    consts, carries, stacked = scan.parts(scan.inputs)
    ordered = sorted(pieces)
    parts = []
    for value in stacked:
        if (value, *ordered) in known:
            split = known[value, *ordered]
        elif value in outside and is_weight(value) and ranks > 1 and not isinstance(scan, Rolled):
            source, _ = stored_as(body, value)
            fn = partial(pieces_on_ranks, like=value, pieces=ordered, ranks=ranks)
            split = builder.call(fn, [source], scan.tag)
        else:
            tag = scan.tag if value in floating else replace(scan.tag, chunk=pieces[0].chunk)
            sizes = [piece.stop - piece.start for piece in ordered]
            split = builder.call(partial(lax.split, sizes=sizes), [value], tag)
        if scan.tag.role is Role.FORWARD:
            known[value, *ordered] = split
        parts.append(dict(zip(ordered, split, strict=True)))

    # The gradient of what all layers share isn't handed from piece to piece. Each sums its own.
    ends = zip(carries, scan.parts(scan.body.inputs).carries, scan.body.outputs, strict=False)
    zeros = {
        i: first
        for i, (first, start, end) in enumerate(ends)
        if scan.tag.role is Role.BACKWARD and literal(body, first) == 0
        if only_sums(scan.body, start, end)
    }
    outputs, sums = {}, defaultdict(list)
    for piece in pieces:
        carries = [zeros.get(i, value) for i, value in enumerate(carries)]
        count, length = len(carries), piece.stop - piece.start
        results = [value.fresh() for value in scan.outputs[:count]]
        results += [replace(y, shape=(length, *y.shape[1:])) for y in scan.outputs[count:]]
        inputs = [*consts, *carries, *(part[piece] for part in parts)]
        shorter = scan.rewired(inputs, results, replace(scan.tag, chunk=piece.chunk))
        builder.add(replace(shorter, length=length))
        carries, outputs[piece] = results[:count], results[count:]
        for i in zeros:
            sums[i].append(carries[i])
    last: Tag = replace(scan.tag, chunk=pieces[-1].chunk)
    totals = {i: combined(builder, sums[i], last) for i in zeros}
    results = [totals.get(i, value) for i, value in enumerate(carries)]
    for column in zip(*(outputs[piece] for piece in ordered), strict=True):
        results += builder.call(lambda *ys: [jnp.concatenate(ys)], column, last)
        known[results[-1], *ordered] = column
    return results


def split_indexed_stacks(
    body: Program, placement: Sequence[int], outside: Collection[Value]
) -> Program:
    """Splits over the ranks each stack that a Python loop indexes. The nodes have their chunks."""
    readers: dict[Value, set[int]] = defaultdict(set)
    for op in reversed(body.ops):
        chunks = set().union(*(readers[value] for value in op.outputs))
        for value in op.inputs:
            readers[value].update(chunks if op.tag.chunk is None else [op.tag.chunk])

    on_ranks: dict[Value, Sequence[Value]] = {}

    def rule(builder: Builder, op: Op) -> Sequence[Value] | None:
        taken = layers_taken(op)
        if not taken or (stack := op.inputs[0]) not in outside or not is_weight(stack):
            return None
        if stack not in on_ranks:
            owners: list[set[int]] = [set() for _ in range(stack.shape[0])]
            for reader in body.consumers[stack]:
                for value, i in layers_taken(reader).items():
                    owners[i] |= readers[value]
            is_cut = {len(chunks) for chunks in owners} == {1} and len(set().union(*owners)) > 1
            fn = partial(_layers_on_ranks, like=stack, owners=owners, placement=placement)
            on_ranks[stack] = builder.call(fn, [stack], op.tag) if is_cut else ()
        if not on_ranks[stack]:
            return None
        layers = [on_ranks[stack][i] for i in taken.values()]
        return builder.call(
            lambda *xs: [x.reshape(op.outputs[0].shape) for x in xs], layers, op.tag
        )

    return rewrite(body, rule)


def layers_taken(op: Op) -> dict[Value, int]:
    """The results of `op` that are one entry along its operand's first axis, with the index."""
    if op.name == "unstack" and op.params["axis"] == 0:
        return {value: i for i, value in enumerate(op.outputs)}
    if op.name == "slice" and op.outputs[0].shape == (1, *op.inputs[0].shape[1:]):
        return {op.outputs[0]: op.params["start_indices"][0]}
    return {}


def _layers_on_ranks(
    stack: Any, like: Value, owners: Sequence[set[int]], placement: Sequence[int]
) -> list[Any]:
    """Each layer of `stack`, on the rank of the chunk that `owners` has for it."""
    pieces: list[Piece] = []
    for chunk, run in itertools.groupby(map(min, owners)):
        start = pieces[-1].stop if pieces else 0
        pieces.append(Piece(start, start + len(list(run)), chunk, placement[chunk]))
    parts = pieces_on_ranks(stack, like, pieces, max(placement) + 1)
    return [layer for part in parts for layer in lax.split(part, [1] * len(part))]


def pieces_on_ranks(stored: Any, like: Value, pieces: Sequence[Piece], ranks: int) -> list[Any]:
    """The `pieces` of a stack, each from a `SplitStack` that puts it on its rank."""
    stored = stored.astype(like.dtype)
    rows = stored if stored.ndim > like.ndim else stored[None]
    sizes = [piece.stop - piece.start for piece in pieces]
    in_turn = [piece.rank for piece in pieces] == list(range(ranks)) * len(rows)
    if in_turn and len(set(sizes)) == 1:
        split = lax.split(rows, [1] * len(rows)) if rows is stored else [rows]
        return [part for row in split for part in split_stack_p.bind(row[0], ranks=ranks)]

    # Each round gives every rank its next piece, padded to the longest.
    parts = dict(zip(pieces, lax.split(stored.reshape(like.shape), sizes), strict=True))
    on_ranks = {}
    queues = [[piece for piece in pieces if piece.rank == rank] for rank in range(ranks)]
    for turn in itertools.zip_longest(*queues):
        longest = max(len(parts[piece]) for piece in turn if piece)
        padded = []
        for piece in turn:
            padded += [parts[piece]] if piece else []
            if gap := longest - (len(parts[piece]) if piece else 0):
                padded.append(jnp.zeros((gap, *like.shape[1:]), like.dtype))
        for piece, part in zip(
            turn, split_stack_p.bind(jnp.concatenate(padded), ranks=ranks), strict=True
        ):
            if piece:
                on_ranks[piece] = part[: len(parts[piece])]
    return [on_ranks[piece] for piece in pieces]
