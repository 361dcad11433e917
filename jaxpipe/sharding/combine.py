"""The combine pass: independent reductions over the same axes travel as one collective."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.sharding import lowering

_BUCKET = 2**25
"""Bytes. A collective of this size is bound by bandwidth, and a larger one only takes room."""


def combine(program: Program) -> Program:
    """Delays each reduction until nothing else can run, and then merges those that wait."""
    rounds: dict[int, tuple[list[Op], list[Op]]] = defaultdict(lambda: ([], []))
    ready: dict[Value, int] = {}
    for op in program.ops:
        turn = max((ready.get(value, 0) for value in op.inputs), default=0)
        merges = _key(op) is not None
        rounds[turn][merges].append(op)
        ready.update(dict.fromkeys(op.outputs, turn + merges))

    ops = []
    for turn in sorted(rounds):
        others, reductions = rounds[turn]
        groups = defaultdict(list)
        for op in reductions:
            groups[_key(op)].append(op)
        ops += others
        ops += [_merge(bucket) for group in groups.values() for bucket in _buckets(group)]
    return program.with_ops(ops)


def _key(op: Op) -> Hashable:
    if op.name != "psum" or op.run is not lowering.move:
        return None
    dtype = op.inputs[0].dtype
    return (op.params["move"].axes, dtype) if jnp.issubdtype(dtype, jnp.number) else None


def _buckets(ops: Sequence[Op]) -> Iterator[list[Op]]:
    bucket: list[Op] = []
    size = 0
    for op in ops:
        if bucket and size + op.inputs[0].nbytes > _BUCKET:
            yield bucket
            bucket, size = [], 0
        bucket.append(op)
        size += op.inputs[0].nbytes
    yield bucket


def _merge(ops: Sequence[Op]) -> Op:
    if len(ops) == 1:
        return ops[0]
    largest = max(ops, key=lambda op: op.inputs[0].nbytes)
    return Op(
        "psum",
        tuple(op.inputs[0] for op in ops),
        tuple(op.outputs[0] for op in ops),
        _psum_together,
        {"axes": largest.params["move"].axes},
        replace(largest.tag, chunk=None, rank=None),
    )


def _psum_together(op: Op, *args: Any) -> Sequence[Any]:
    total = lax.psum(jnp.concatenate([jnp.ravel(x) for x in args]), op.params["axes"])
    ends = itertools.pairwise([0, *itertools.accumulate(value.size for value in op.inputs)])
    return [total[a:b].reshape(value.shape) for (a, b), value in zip(ends, op.inputs, strict=True)]
