"""Scales what a scan or a while loop sums once, after its last step.

The gradient of `w` in `scan(lambda h, x: h @ jnp.tanh(w) + x, ...)` is a carry, to which each step
adds `term * slope`. The slope may be infinite, so it must wait until `term` is summed over the
micro-batches and the data shards. That would take an accumulator, or an all-reduce, for each step.
But all steps have the same slope. So the scan sums `term` alone, and the product follows it.
"""

from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxpipe.ir.analysis import literal, only_sums
from jaxpipe.ir.control import carries_of, stacked_results
from jaxpipe.ir.ops import Barrier, Iteration, Scan, While
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.reductions import wide
from jaxpipe.ir.rewrite import (
    Builder,
    ancestors,
    free_values,
    prune,
    rewrite,
    rewrite_innermost,
    select,
)
from jaxpipe.ir.traits import Trait
from jaxpipe.ir.widen import widen
from jaxpipe.microbatching.splits import rule_of


def scaled_after_loops(program: Program, waiting: Set[Op]) -> Program | None:
    """`program`, with some of the `waiting` ops behind the loop that held them. None if none can.

    An op moves out of one loop in each call, and takes along what reads it.
    """

    def rule(builder: Builder, op: Op) -> Sequence[Value] | None:
        if isinstance(op, Iteration) and op.trips and not waiting.isdisjoint(op.body.ops):
            return _scale_after(builder, op, waiting)
        return None

    return rewrite_innermost(program, lambda op: bool(op.bodies), rule)


def _scale_after(builder: Builder, loop: Iteration, waiting: Set[Op]) -> list[Value] | None:
    """Adds a loop that sums unscaled terms, and the ops that scale those sums."""
    chains = _summing_chains(loop)
    if not chains or (isinstance(loop, While) and loop.effect):
        return None
    body, after = loop.body, Builder()
    same = _same_in_all_steps(after, loop, builder.ops)
    summing = {op for chain in chains.values() for op in chain}
    moved, terms = _movable(body, waiting, same, summing)
    if not moved:
        return None

    made = {value for op in moved for value in op.outputs}
    addends = {op: value for op in summing for value in op.inputs if value in made}
    shorter, results, sums = _summing_terms(builder, loop, chains, addends, terms)
    factors = [value for value in free_values(moved) if value not in terms]
    scaling = Program((*factors, *terms), tuple(moved), tuple(dict.fromkeys(addends.values())))
    dtypes = [wide(value.dtype) for value in scaling.outputs]
    ends = widen(after, scaling, [same[value] for value in factors], sums, dtypes)
    scaled = dict(zip(scaling.outputs, ends, strict=True))

    # A while loop that takes no step adds nothing, and not `0 * inf`.
    ran = after.inline(loop.test, loop.inputs, lambda tag: tag) if isinstance(loop, While) else []
    for i, chain in chains.items():
        if own := [scaled[addends[op]] for op in chain if op in addends]:
            [results[i]] = after.call(partial(_added, len(own)), [results[i], *own, *ran], loop.tag)
    builder.add(shorter)
    for op in ancestors(after.ops, results):
        builder.add(op.rewired(op.inputs, op.outputs, replace(loop.tag, source=op.tag.source)))
    return results


def _added(count: int, start: Any, *others: Any) -> list[Any]:
    """`start` plus `count` of the `others`. If a flag follows those, only where that is set."""
    total = sum(others[:count], start.astype(wide(start.dtype))).astype(start.dtype)
    return [jnp.where(others[count], total, start) if others[count:] else total]


def _summing_chains(loop: Iteration) -> dict[int, list[Op]]:
    """For the position of each carry that the loop only adds to, the ops that it passes through."""
    body, chains = loop.body, dict[int, list[Op]]()
    for i, value in enumerate(carries_of(loop)):
        is_tested = isinstance(loop, While) and loop.test.inputs[loop.consts + i] in loop.test.used
        if _is_float(value) and not is_tested and only_sums(body, value, body.outputs[i]):
            chains[i] = []
            while value is not body.outputs[i]:
                chains[i] += body.consumers[value]
                value = chains[i][-1].outputs[0]
    return chains


def _same_in_all_steps(
    builder: Builder, loop: Iteration, earlier: Sequence[Op]
) -> dict[Value, Value]:
    """Computes, outside `loop`, the values of its body that no step changes.

    JAX stacks such a value for the backward scan too, so a stack from an `earlier` scan may be one.
    """
    same = dict(loop.parts(list(zip(loop.body.inputs, loop.inputs, strict=True))).consts)
    slices = list(zip(loop.parts(loop.body.inputs).stacked, loop.stacked_inputs, strict=True))
    for scan in earlier:
        if isinstance(scan, Scan) and not set(scan.outputs).isdisjoint(loop.stacked_inputs):
            known = _same_in_all_steps(builder, scan, ())
            behind = stacked_results(scan)
            for value, stack in slices:
                if behind.get(stack) in known:
                    same[value] = known[behind[stack]]
    for op in loop.body.ops:
        may_run = isinstance(loop, Scan) or op.is_harmless or op.has(Trait.PRODUCT)
        if isinstance(op, Barrier):
            same |= {y: same[x] for x, y in zip(op.inputs, op.outputs, strict=True) if x in same}
        elif may_run and not op.effect and all(value in same for value in op.inputs):
            builder.replay(op, same)
    return same


def _movable(
    body: Program, waiting: Set[Op], same: Collection[Value], summing: Set[Op]
) -> tuple[list[Op], list[Value]]:
    """The ops that can follow the loop, and the terms that they read.

    They start at a `waiting` op with a factor, and lead only to additions among the `summing` ops.
    """
    additions = {op for op in summing if op.has(Trait.ADDS)}
    linear: dict[Op, list[Value]] = {}
    for op in reversed(body.ops):
        readers = (reader for value in op.outputs for reader in body.consumers[value])
        is_summed = all(reader in linear or reader in additions for reader in readers)
        is_returned = any(value in body.outputs for value in op.outputs)
        may_move = is_summed and not is_returned and op not in summing
        if may_move and (terms := _terms(body, op, same)):
            linear[op] = terms

    moved, made, found = [], set[Value](), dict[Value, None]()
    for op in body.ops:
        starts = op in waiting and any(value in same for value in op.inputs)
        if op in linear and (starts or not made.isdisjoint(op.inputs)):
            moved.append(op)
            found |= {value: None for value in linear[op] if value not in made}
            made.update(op.outputs)
    return moved, list(found)


def _terms(body: Program, op: Op, same: Collection[Value]) -> list[Value]:
    """The operands in which `op` is linear, if all its others are the `same` in every step."""
    if op.effect or op.bodies or not op.outputs or not all(map(_is_float, op.outputs)):
        return []
    is_narrow = any(x.is_inexact and wide(x.dtype) != x.dtype for x in (*op.inputs, *op.outputs))
    if (is_narrow and not op.has(Trait.ANY_FLOAT)) or (rule := rule_of(op)) is None:
        return []
    # A cast that narrows isn't linear by its rule, but after the loop it leaves the sum wide.
    groups = ((0,),) if op.name == "convert_element_type" else rule.linear
    for group in groups:
        terms = [op.inputs[i] for i in group if literal(body, op.inputs[i]) != 0]
        others = (value for i, value in enumerate(op.inputs) if i not in group)
        if all(x in same for x in others) and all(_is_float(x) and x not in same for x in terms):
            return terms
    return []


def _is_float(value: Value) -> bool:
    """Whether it has a float type of 16 bits or more, and not one with its own rule for sums."""
    return jax.dtypes.issubdtype(value.dtype, jnp.inexact) and value.itemsize > 1


def _summing_terms(
    builder: Builder,
    loop: Iteration,
    chains: Mapping[int, Sequence[Op]],
    addends: Mapping[Op, Value],
    terms: Sequence[Value],
) -> tuple[Op, list[Value], list[Value]]:
    """`loop` without the additions of `addends`, and with a new carry that sums each of `terms`.

    Also returns what stands for each of its old results, and the new sums.
    """
    zeros, starts, ends, step = list[Value](), list[Value](), list[Value](), Builder()
    step.ops += loop.body.ops
    for term in terms:
        starts.append(Value(term.shape, wide(term.dtype)))
        zeros += builder.call(lambda x=starts[-1]: [jnp.zeros(*x.type)], [], loop.tag)
        ends += step.call(partial(_added, 1), [starts[-1], term], loop.body.tag_of(term))
    sums = [value.fresh() for value in starts]

    # A carry to which nothing is added any more stays what it was, and leaves the loop.
    kept = [True] * len(loop.outputs)
    for i, chain in chains.items():
        kept[i] = any(op not in addends and op.name != "convert_element_type" for op in chain)
    read = [True] * loop.consts + kept[: loop.carries] + [True] * len(loop.stacked_inputs)

    def with_sums(old: Sequence[Value], new: Sequence[Value]) -> tuple[Value, ...]:
        others = select(old, read)
        return *others[: loop.consts], *new, *others[loop.consts :]

    dropped = {op.outputs[0]: addend for op, addend in addends.items()}

    def skip(_: Builder, op: Op) -> Sequence[Value] | None:
        addend = dropped.get(op.outputs[0]) if op.outputs else None
        return [value for value in op.inputs if value is not addend] if addend else None

    outputs = [*ends, *select(loop.body.outputs, kept)]
    body = rewrite(step.program(with_sums(loop.body.inputs, starts), outputs), skip)
    bodies = [prune(body, marks=True)]
    if isinstance(loop, While):
        unread = [value.fresh() for value in starts]
        bodies.insert(0, replace(loop.test, inputs=with_sums(loop.test.inputs, unread)))
    results = [
        value.fresh() if kept[i] else loop.inputs[loop.consts + i]
        for i, value in enumerate(loop.outputs)
    ]
    shorter = loop.with_bodies(
        *bodies,
        inputs=with_sums(loop.inputs, zeros),
        outputs=(*sums, *select(results, kept)),
        carries=len(sums) + sum(kept[: loop.carries]),
    )
    return shorter, results, sums
