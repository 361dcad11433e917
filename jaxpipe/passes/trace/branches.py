"""Dissolving a `cond` over many arrays, so that each array's ops can run on its own rank.

`optax.MultiSteps` and `apply_if_finite` put the whole optimizer into one `cond`. Here the harmless
ops of both branches run, and each result is selected. That costs a pass over the state, which is
small next to gathering it on one rank. Any other op gets a `cond` of its own.

Shampoo factorizes each weight's statistics once in many steps. Such work, on one set of arrays,
stays whole under a `cond` of its own, so that the steps in between do none of it. Every rank has
the same condition, so the collectives in a branch can't hang.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

import jax.numpy as jnp
from jax import lax

from jaxpipe.ir.analysis import DisjointSets
from jaxpipe.ir.ops import Cond
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.rewrite import Builder, ancestors, as_body, prune, rewrite_each


def dissolve_conds(program: Program) -> Program:
    return rewrite_each(program, Cond, _dissolve)


def _dissolve(builder: Builder, cond: Cond) -> Sequence[Value] | None:
    """Adds what takes the place of `cond`, or returns None to keep it."""
    sets = _array_sets(cond)
    if len({sets.find(value) for value in (*cond.inputs, *cond.outputs) if value.ndim}) < 2:
        return None
    results = {value: value for value in cond.outputs}
    rest = set(cond.outputs)
    for own in () if cond.effect else _expensive_parts(cond, sets):
        builder.add(_part(cond, own))
        rest.difference_update(own)
    if rest or cond.effect:
        others = _part(cond, rest)
        results.update(zip(others.outputs, _selected(builder, others), strict=True))
    return list(results.values())


def _expensive_parts(cond: Cond, sets: DisjointSets) -> list[list[Value]]:
    """The results of each set of arrays that has ops which aren't harmless, if it stands alone.

    It must read no other set, and no other result may need those ops.
    """
    by_sources: dict[frozenset[Value], list[Value]] = defaultdict(list)
    sources = {value: {sets.find(value)} if value.ndim else set() for value in cond.outputs}
    for body in cond.bodies:
        reads = {value: {sets.find(value)} if value.ndim else set() for value in body.inputs}
        for op in body.ops:
            reads.update(dict.fromkeys(op.outputs, set().union(*map(reads.__getitem__, op.inputs))))
        for value, end in zip(cond.outputs, body.outputs, strict=True):
            sources[value] |= reads[end]
    for value, own in sources.items():
        by_sources[frozenset(own)].append(value)

    def guarded_ops(results: Collection[Value]) -> set[Op]:
        """The ops on arrays that `results` need, and that aren't harmless."""
        positions = [i for i, value in enumerate(cond.outputs) if value in results]
        return {
            op
            for body in cond.bodies
            for op in ancestors(body.ops, (body.outputs[i] for i in positions))
            if not op.is_harmless and any(value.ndim for value in op.inputs)
        }

    shared = guarded_ops({v for own, each in by_sources.items() if len(own) != 1 for v in each})
    return [
        results
        for own, results in by_sources.items()
        if len(own) == 1 and (ops := guarded_ops(set(results))) and shared.isdisjoint(ops)
    ]


def _part(cond: Cond, results: Collection[Value]) -> Op:
    """`cond` with only `results`, and with only the operands and ops that they and effects need."""
    whole = Program(tuple(dict.fromkeys(cond.inputs)), (cond,), ())
    return prune(replace(whole, outputs=tuple(results))).ops[0]


def _selected(builder: Builder, cond: Op) -> Sequence[Value]:
    """Adds the ops of all branches and a select for each result.

    An op that is unsafe on the wrong operands keeps a small `cond` of its own.
    """
    index, *args = cond.inputs
    branches = []
    for number, body in enumerate(map(dissolve_conds, cond.bodies)):
        [taken] = builder.call(lambda i, n=number: [(i == n).astype("int32")], [index], cond.tag)
        env = dict(zip(body.inputs, args, strict=True))
        for op in body.ops:
            inputs = [env[value] for value in op.inputs]
            if op.is_harmless:
                results = builder.copy(op, inputs)
            else:
                results = builder.copy(_only_if(op), [taken, *inputs])
            env.update(zip(op.outputs, results, strict=True))
        branches.append([env[value] for value in body.outputs])
    return [
        builder.call(lambda *xs: [lax.select_n(*xs)], [index, *options], cond.tag)[0]
        if len(set(options)) > 1
        else options[0]
        for options in zip(*branches, strict=True)
    ]


def _array_sets(cond: Cond) -> DisjointSets:
    """The sets of arrays that the branches work on, if only scalars may pass between sets."""
    groups = DisjointSets()
    for body in cond.bodies:
        for pair in zip(
            (*body.inputs, *body.outputs), (*cond.inputs[1:], *cond.outputs), strict=True
        ):
            groups.join(pair)
        for op in body.ops:
            groups.join(value for value in (*op.inputs, *op.outputs) if value.ndim)
    return groups


def _only_if(op: Op) -> Cond:
    """A `cond` that runs `op` if its first operand is 1, and else gives zeros."""
    builder = Builder()
    zeros = builder.call(lambda: [jnp.zeros(*value.type) for value in op.outputs], [], op.tag)
    otherwise = builder.program([value.fresh() for value in op.inputs], zeros)
    return Cond(op.inputs, op.outputs, op.tag).with_bodies(otherwise, as_body(op))
