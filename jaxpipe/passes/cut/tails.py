"""The last, linear ops of a plain step's gradients, most of which can run once, after the loop.

They undo what the loss did to a weight: a cast, a slice of a stack, or its use in several chunks.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxpipe.ir.analysis import literal, only_rounds
from jaxpipe.ir.invariants import invariant
from jaxpipe.ir.loop import Loop, Placement
from jaxpipe.ir.ops import Constraint
from jaxpipe.ir.program import Op, Program, Role, Value
from jaxpipe.ir.reductions import Reduction
from jaxpipe.ir.rewrite import Builder, ancestors, combined, free_values, prune, rewrite
from jaxpipe.ir.traits import Trait
from jaxpipe.ir.widen import widen
from jaxpipe.passes.cut.layers import Piece, pieces_on_ranks
from jaxpipe.rolling.stacks import Regrouping
from jaxpipe.sharding.rules import rule_for


def find_tail(body: Program, gradients: Sequence[Value], same: Collection[Value]) -> dict[Op, None]:
    """The ops, in order, that are linear, shrink nothing, and lead only to `gradients`."""
    others = set(body.outputs[: len(body.outputs) - len(gradients)])
    found: set[Op] = set()
    for op in reversed(body.ops):
        readers = (reader for value in op.outputs for reader in body.consumers[value])
        if (
            others.isdisjoint(op.outputs)
            and found.issuperset(readers)
            and _is_linear(body, op, same)
        ):
            found.add(op)
    return dict.fromkeys(op for op in body.ops if op in found)


def _is_linear(body: Program, op: Op, same: Collection[Value]) -> bool:
    """Whether `op` gives the sum of its results from the sum of its operands, in float32 too."""
    varying = {i for i, value in enumerate(op.inputs) if value not in same}
    if op.tag.role is not Role.BACKWARD or not varying or len(op.outputs) != 1:
        return False
    [result], arrays = op.outputs, [*op.outputs, *(op.inputs[i] for i in varying)]
    if not all(value.is_inexact and value.size <= result.size for value in arrays):
        return False
    if not op.has(Trait.ANY_FLOAT) and any(value.itemsize < 4 for value in arrays):
        return False
    if isinstance(op, Constraint) or op.name == "convert_element_type":
        return isinstance(op, Constraint) or only_rounds(op)
    rule = rule_for(op)
    return any(
        varying <= set(group) and all(literal(body, op.inputs[i]) == 0 for i in {*group} - varying)
        for group in (rule.linear if rule else ())
    )


def lift_tail(loop: Loop) -> tuple[Loop, Program]:
    """`loop` without the ops that had better follow it, and those ops. All ops have their chunks.

    The ops take the shared operands and the new loop's gradients, and give the old one's.
    """
    body, first = loop.body, loop.first_gradient
    same = invariant(body.ops, loop.shared_inputs)
    body = _summed_by_chunk(body, find_tail(body, body.outputs[first:], same))
    lifted: list[Op] = []
    after: set[Value] = set()
    for op in find_tail(body, body.outputs[first:], same):
        chunks = {_chunk(body, value) for value in op.inputs if value not in same}
        is_view = op.has(Trait.VIEW) and op.outputs[0].size == op.inputs[0].size
        stays = is_view or isinstance(op, Constraint) or op.has(Trait.ADDS)
        if not stays or len(chunks) > 1 or not after.isdisjoint(op.inputs):
            lifted.append(op)
            after.update(op.outputs)

    wanted = body.outputs[first:]
    read = dict.fromkeys((*free_values(lifted), *wanted))
    terms = [v for v in read if v not in after and (v not in same or v in wanted)]
    order = {value: i for i, value in enumerate(body.producers)}
    terms.sort(key=lambda value: (_chunk(body, value) or 0, -order.get(value, 0)))
    sums = tuple(Reduction.SUM.accumulator(value, loop.microbatches) for value in terms)
    given = [
        op for op in body.ops if same.issuperset(op.outputs) and set(terms).isdisjoint(op.outputs)
    ]
    ops = (*ancestors(given, free_values(lifted)), *lifted)

    builder, weights = Builder(), [value.fresh() for value in loop.shared_inputs]
    narrow = Program((*loop.shared_inputs, *terms), ops, wanted)
    results = widen(builder, narrow, weights, sums, [v.dtype for v in loop.outputs[first:]])
    chunks_of = {new: _chunk(body, old) for new, old in zip(sums, terms, strict=True)}
    rest = _joining_stacks(builder.program([*weights, *sums], results), chunks_of, loop.placement)
    return loop.with_bodies(
        prune(replace(body, outputs=(*body.outputs[:first], *terms))),
        outputs=(*loop.outputs[:first], *(value.fresh() for value in sums)),
        reductions=(*loop.reductions[:first], *[Reduction.SUM] * len(sums)),
        gradients=len(sums),
    ), rest


def _chunk(body: Program, value: Value) -> int | None:
    return body.producers[value].tag.chunk if value in body.producers else None


def _terms(body: Program, value: Value, sums: Collection[Op]) -> list[Value]:
    """What the ops in `sums` add up to `value`, from left to right."""
    found, pending = [], [value]
    while pending:
        op = body.producers.get(term := pending.pop())
        is_inner = term is value or (len(body.consumers[term]) == 1 and term not in body.outputs)
        if op in sums and op and is_inner and all(x.type == value.type for x in op.inputs):
            pending += op.inputs[::-1]
        else:
            found.append(term)
    return found


def _summed_by_chunk(body: Program, tail: Collection[Op]) -> Program:
    """`body`, in which each chunk adds up its own terms of a gradient, for one accumulator."""
    sums, olds, new = (
        {op for op in tail if op.has(Trait.ADDS)},
        iter(body.ops),
        dict[Value, Value](),
    )

    def rule(builder: Builder, op: Op) -> Sequence[Value] | None:
        old = next(olds)
        if old not in sums or any(x in sums for x in body.consumers[old.outputs[0]]):
            return None
        groups: dict[int | None, list[Value]] = {}
        for term in _terms(body, old.outputs[0], sums):
            groups.setdefault(_chunk(body, term), []).append(new.get(term, term))
        if len(groups) == 1 or max(map(len, groups.values())) == 1:
            return None
        own = [
            combined(builder, terms, replace(op.tag, chunk=chunk))
            for chunk, terms in groups.items()
        ]
        new[old.outputs[0]] = combined(builder, own, op.tag)
        return [new[old.outputs[0]]]

    return rewrite(body, rule)


def _joining_stacks(
    program: Program, chunks: Mapping[Value, int | None], placement: Placement
) -> Program:
    """`program`, in which the ranks' layers of a stack's gradient are joined where they lie."""
    chunk_of, olds = dict(chunks), iter(program.ops)
    sums = {op for op in program.ops if op.has(Trait.ADDS)}
    new: dict[Value, Value] = {}
    stored: dict[Value, Value] = {}

    def rule(builder: Builder, op: Op) -> Sequence[Value] | None:
        old = next(olds)
        own = {chunk_of[value] for value in old.inputs if value in chunk_of}
        if own:
            chunk_of.update(dict.fromkeys(old.outputs, own.pop() if len(own) == 1 else None))
        if op.name == "reshape" and op.inputs[0] in stored:
            source = stored[op.inputs[0]]
            return [source] if source.shape == op.outputs[0].shape else None
        parts = _layers(program, old, sums)
        owners = [chunk for part in parts if (chunk := chunk_of.get(part)) is not None]
        if len(owners) < len(parts) or len({placement[chunk] for chunk in owners}) < 2:
            return None
        [result] = old.outputs
        shapes = (x.outputs[0].shape for x in program.consumers[result] if x.name == "reshape")
        shape = next(
            (x for x in shapes if x[2:] == result.shape[1:] and len(x) > result.ndim), result.shape
        )
        join = partial(_join, result, shape, owners, placement)
        whole, new[result] = builder.call(join, [new.get(part, part) for part in parts], op.tag)
        stored[new[result]] = whole
        return [new[result]]

    return prune(rewrite(program, rule))


def _layers(program: Program, op: Op, sums: Collection[Op]) -> Sequence[Value]:
    """The operands that `op` lays one after the other along its first axis, if it does that."""
    if isinstance(op, Regrouping):  # Its layers are separate weights, which stay on their ranks.
        return ()
    if op.name in ("concatenate", "stack"):
        return () if op.params["dimension" if op.name == "concatenate" else "axis"] else op.inputs
    if op not in sums or any(x in sums for x in program.consumers[op.outputs[0]]):
        return ()
    # The transposes of slices pad each layer to the whole stack, and add those up.
    starts = {}
    for term in (terms := _terms(program, op.outputs[0], sums)):
        pad = program.producers.get(term)
        if pad is None or pad.name != "pad" or literal(program, pad.inputs[1]) != 0:
            return ()
        (start, end, between), *others = pad.params["padding_config"]
        if between or min(start, end) < 0 or any(map(any, others)):
            return ()
        starts[start] = pad.inputs[0]
    parts = [starts[start] for start in sorted(starts)]
    ends = list(itertools.accumulate(part.shape[0] for part in parts))
    is_tiled = len(parts) == len(terms) and [0, *ends] == [*sorted(starts), op.outputs[0].shape[0]]
    return parts if is_tiled else ()


def _join(
    like: Value, shape: Sequence[int], owners: Sequence[int], placement: Placement, *parts: Any
) -> list[Any]:
    """The stack of `parts`, in the `shape` that it is stored in, and in that of `like`."""
    pieces: list[Piece] = []
    arrays = []
    for chunk, run in itertools.groupby(zip(owners, parts, strict=True), lambda pair: pair[0]):
        arrays.append(jnp.concatenate([lax.broadcast_to_rank(x, like.ndim) for _, x in run]))
        start = pieces[-1].stop if pieces else 0
        pieces.append(Piece(start, start + len(arrays[-1]), chunk, placement[chunk]))
    split = partial(pieces_on_ranks, like=like, pieces=pieces, ranks=max(placement) + 1)
    [whole] = jax.vjp(split, jnp.zeros(shape, like.dtype))[1](arrays)
    return [whole, whole.reshape(like.shape)]
