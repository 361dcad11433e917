"""Sharing out an optimizer's `lax.map` over the layers of a stack.

A map is a scan, and every device runs all steps of a scan. So each rank would gather the stack, and
update every layer. Here one step takes a layer from each rank's part at once. The ranks then split
that step as any batched op, and each still holds one layer's temporaries at a time.
"""

import contextlib
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import jax
from jax import lax

from jaxpipe.ir.evaluate import evaluate
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.ops import Cond, Constant, JoinStack, Rolled, Scan, SplitStack
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.rewrite import Builder, ancestors, descendants, free_values, rewrite
from jaxpipe.sharding.rules import rule_for


def share_maps(program: Program, ranks: int) -> Program:
    """`program`, with such steps in each map that updates a stack and is as long.

    That is a map that follows the stack's gradient, or one that only such an update reads.
    """
    stacks = free_values(ancestors(program.ops, (), program.find(SplitStack)))
    lengths = {value.shape[0] for value in stacks if value.ndim and value.shape[0] % ranks == 0}
    outside = [op for op in program.ops if not isinstance(op, Loop)]
    updates = descendants(outside, (op.outputs[0] for op in program.find(JoinStack)))
    for_loops = set(ancestors(program.ops, (), program.find(Loop)))
    for op in ancestors(outside, updates):
        if op not in for_loops:
            updates.update(op.outputs)

    def rule(builder: Builder, op: Op) -> Sequence[Value] | None:
        return None if updates.isdisjoint(op.outputs) else _shared(lengths, ranks, builder, op)

    return rewrite(program, rule) if lengths and updates else program


def _shared(
    lengths: Collection[int], ranks: int, builder: Builder, op: Op
) -> Sequence[Value] | None:
    if isinstance(op, Rolled):  # Its layers are separate arrays, each on one rank.
        return None
    is_map = isinstance(op, Scan) and not op.carries and op.stacked_inputs and op.length in lengths
    if is_map and all(map(_can_be_batched, op.body.walk())):
        with contextlib.suppress(NotImplementedError):  # A primitive may lack a batching rule.
            return builder.call(partial(_in_turns, op, ranks), op.inputs, op.tag)
    if isinstance(op, Cond):
        rule = partial(_shared, lengths, ranks)
        return builder.add(op.with_bodies(*(rewrite(body, rule) for body in op.bodies)))
    return None


def _can_be_batched(op: Op) -> bool:
    """Under `vmap`, a `cond` would lose its condition, and some keys would give other numbers."""
    if type(op) is not Op:
        return isinstance(op, Scan | Constant)
    is_random = any(value.is_key for value in op.inputs)
    return not (is_random or op.effect) and (op.is_harmless or rule_for(op) is not None)


def _in_turns(scan: Any, ranks: int, *args: Any) -> list[Any]:
    consts, _, stacks = scan.parts(args)
    turns = [x.reshape(ranks, len(x) // ranks, *x.shape[1:]).swapaxes(0, 1) for x in stacks]
    results = lax.map(jax.vmap(lambda layers: evaluate(scan.body, *consts, *layers)), turns)
    return [lax.collapse(y.swapaxes(0, 1), 0, 2) for y in results]
