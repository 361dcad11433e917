"""The combine pass: independent collectives of one kind, over the same axes, travel as one.

It needs a partitioned program, and leaves the same with fewer `Reshard`s, each of several moves. No
collective is merged with one of another job.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import cast

import jax.numpy as jnp

from jaxpipe.ir.loop import Loop, Task
from jaxpipe.ir.ops import Alias, Barrier, JustInTime, Layer, Scan
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.rewrite import ancestors, free_values
from jaxpipe.passes.compilation import Compilation
from jaxpipe.sharding.ops import Reshard

_BUCKET = 2**25
"""Bytes. A collective of this size is bound by bandwidth, and a larger one only takes room."""

_SHARES = 8
"""Into about how many buckets a job's gathers, or its reduce-scatters, are merged.

A *bucket* is a set of moves that run as one collective. Weights and gradients are sharded to save
memory, so a single bucket for all of them would undo that.
"""


def run(compilation: Compilation) -> Compilation:
    program = _bucket(compilation.program, _SHARES, by_job=False)
    program = program.replacing(Loop, _merge_spanning_sums)
    ops = _merge_sums(program.ops, compilation.target.pipe_axis)
    return compilation.with_program(program.with_ops(ops))


def _merge_spanning_sums(loop: Loop) -> Loop:
    """All ranks wait for each all-reduce of a spanning job, such as a cross-entropy's two."""
    ops: list[Op] = []
    for task, group in itertools.groupby(loop.body.ops, Task.of):
        job = list(group)
        ops += _merge_sums(job) if task.chunk in loop.spanning else job
    return replace(loop, bodies=(loop.body.with_ops(ops),))


def _merge_sums(given: Sequence[Op], pipe_axis: str | None = None) -> list[Op]:
    """Delays each all-reduce until nothing else can run, and then merges those that wait.

    Sums that differ along `pipe_axis` travel apart from the others. The checks for hangs follow
    whole arrays, and must see that a sum which decides a `cond` is the same on all ranks.
    """
    rounds: dict[int, tuple[list[Op], list[Op]]] = defaultdict(lambda: ([], []))
    ready: dict[Value, int] = {}
    for op in given:
        turn = max((ready.get(value, 0) for value in op.inputs), default=0)
        merges = _is_move(op, "psum")
        others, sums = rounds[turn]
        (sums if merges else others).append(op)
        ready.update(dict.fromkeys(op.outputs, turn + merges))

    ops = []
    for turn in sorted(rounds):
        others, sums = rounds[turn]
        ops += others
        differing = [op for op in sums if _differs(op.outputs[0], pipe_axis)]
        equal = [op for op in sums if not _differs(op.outputs[0], pipe_axis)]
        for group in (*_alike(equal), *_alike(differing)):
            ops += map(_merge, _buckets(group, _BUCKET))
    return ops


def _differs(value: Value, pipe_axis: str | None) -> bool:
    layout = value.layout
    if pipe_axis is None or layout is None:
        return False
    return layout.rank is not None or pipe_axis in (*layout.sharded, *layout.partial)


def _bucket(program: Program, shares: float, by_job: bool) -> Program:
    """Merges neighbouring gathers and reduce-scatters, into about `shares` of each in a job."""

    layers = Counter((op.tag.role, op.tag.chunk) for op in program.find(Layer))

    def inside(op: Op) -> Op:
        if isinstance(op, Loop):
            return replace(op, bodies=(_bucket(op.body, shares, by_job=True),))
        if isinstance(op, Scan) and op.length:
            each = shares / (
                layers[op.tag.role, op.tag.chunk] if isinstance(op, Layer) else op.length
            )
            body = op.body.once((_bucket, each), lambda: _bucket(op.body, each, by_job=False))
            return replace(op, bodies=(body,))
        return op

    ops: list[Op] = []
    for _, group in itertools.groupby(
        program.ops, lambda op: by_job and (op.tag.role, op.tag.chunk)
    ):
        job = _prefetch(list(map(inside, group)), program, shares)
        ops += _delay(_delay(job, "psum_scatter", shares), "all_gather", shares)
    return program.with_ops(ops)


def _prefetch(ops: Sequence[Op], program: Program, shares: float) -> Sequence[Op]:
    """Gathers the next few sharded weights together with the one that a product waits for.

    The partition pass put each such gather behind a `Barrier` on the weight and the product's other
    operand. A bucket's gathers now all stand behind the first one's barrier.
    """
    gathers = {
        op: after
        for op, after in itertools.pairwise(ops)
        if isinstance(op, JustInTime)
        and _is_move(after, "all_gather")
        and (op.outputs[0], len(op.outputs)) == (after.inputs[0], 2)
        and list(program.consumers[op.outputs[0]]) == [after]
    }
    if len(gathers) < 2:
        return ops
    early = set(free_values(ops))  # What can be had at any time, such as a cast of a weight.
    for op in ops:
        if not (_is_work(op) or op in gathers) and early.issuperset(op.inputs):
            early.update(op.outputs)
    waits = {gather: wait for wait, gather in gathers.items() if wait.inputs[0] in early}
    sizes = {wait.inputs[0]: _bytes(gather) for gather, wait in waits.items()}
    limit = min(_BUCKET, sum(sizes.values()) / shares)
    makers = ancestors(ops, sizes)

    new: dict[Op, Sequence[Op]] = {}
    for bucket in (b for group in _alike(list(waits)) for b in _buckets(group, limit)):
        first, weights = waits[bucket[0]], [waits[gather].inputs[0] for gather in bucket]
        for gather in bucket:
            wait, new[gather] = waits[gather], ()
            new[wait] = [Alias(wait.inputs[1:], wait.outputs[1:], wait.tag)]
        held = *(gather.inputs[0] for gather in bucket), first.outputs[1]
        together = Barrier((*weights, first.inputs[1]), held, first.tag)
        new[first] = [*ancestors(makers, weights), together, _merge(bucket)]
    return list(dict.fromkeys(each for op in ops for each in new.get(op, [op])))


def _delay(ops: Sequence[Op], kind: str, shares: float) -> Sequence[Op]:
    """Holds back each move of `kind` that no product waits for, until a bucket is full."""
    if sum(_is_move(op, kind) for op in ops) < 2:
        return ops
    urgent = set(ancestors(ops, (), also=set(filter(_is_work, ops))))
    idle = {op for op in ops if _is_move(op, kind) and op not in urgent}
    limit = min(_BUCKET, sum(map(_bytes, idle)) / shares)
    done: list[Op] = []
    bucket: list[Op] = []
    behind: list[Op] = []
    missing: set[Value] = set()

    def send() -> None:
        done.extend([*map(_merge, _alike(bucket)), *behind])
        for each in bucket, behind, missing:
            each.clear()

    for op in ops:
        if op in idle and sum(map(_bytes, [*bucket, op])) > limit:
            send()
        waits = not missing.isdisjoint(op.inputs)
        (behind if waits else bucket if op in idle else done).append(op)
        if waits or op in idle:
            missing.update(op.outputs)
    send()
    return done


def _is_work(op: Op) -> bool:
    """Whether `op` takes enough time, or has an effect, so that it must not be delayed or moved."""
    return op.effect or op.is_expensive or bool(op.bodies and not isinstance(op, Layer))


def _is_move(op: Op, kind: str) -> bool:
    """Whether `op` is a reshard of `kind` that can be merged: one of numbers, not keys or bools."""
    is_kind = type(op) is Reshard and op.name == kind and op.inputs[0].size > 0
    return is_kind and jnp.issubdtype(op.inputs[0].dtype, jnp.number)


def _bytes(move: Op) -> int:
    return max(move.inputs[0].nbytes, move.outputs[0].nbytes)


def _alike(moves: Sequence[Op]) -> list[list[Op]]:
    """`moves`, grouped by axes, dtype and context. Only moves of one group can be merged."""
    groups: dict[Hashable, list[Op]] = defaultdict(list)
    for op in moves:
        groups[cast(Reshard, op).moves[0].axes, op.inputs[0].dtype, op.context].append(op)
    return list(groups.values())


def _buckets(moves: Sequence[Op], limit: float) -> Iterator[list[Op]]:
    """`moves`, in order, cut into runs of at most `limit` bytes, or of one larger move."""
    bucket: list[Op] = []
    size = 0
    for op in moves:
        if bucket and size + _bytes(op) > limit:
            yield bucket
            bucket, size = [], 0
        bucket.append(op)
        size += _bytes(op)
    yield bucket


def _merge(moves: Sequence[Op]) -> Op:
    return moves[0] if len(moves) == 1 else Reshard.merged(cast(Sequence[Reshard], moves))
