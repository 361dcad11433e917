"""Keeps stashes small: a job computes again what is cheaper to compute than to store.

JAX saves several arrays for the backward pass of `gelu(h)`, each a few elementwise ops away from
`h`. It is cheaper to stash `h` alone, and give the backward job copies of those ops.

Storing a value costs passes over memory, and a slot for every micro-batch in flight. An elementwise
op that is fused into its reader costs only its arithmetic. The hardware's figures weigh the two.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

from jaxpipe.ir.control import uncarried_operands
from jaxpipe.ir.fission import residuals, with_copies
from jaxpipe.ir.invariants import invariant
from jaxpipe.ir.loop import Task, ops_by_task
from jaxpipe.ir.ops import Scan
from jaxpipe.ir.program import Op, Program, Role, Tag, Value
from jaxpipe.ir.rewrite import Builder, alike_once, free_values, prune, substitute
from jaxpipe.ir.traits import Trait
from jaxpipe.passes.schedule.mincut import values_to_remake
from jaxpipe.target.timer import Timer
from jaxpipe.target.work import work_of

_PASSES = 4
"""A stashed value is written and read. Its copies into and out of the stash add as much again."""


@dataclass(frozen=True)
class StashPrices:
    """Weighs storing against computing, in a device's bytes in a stash."""

    nbytes: Callable[[Value], int]
    timer: Timer

    def effort(self, op: Op | None, value: Value) -> int:
        """How many bytes could be stashed in the time that `op` takes to compute `value`."""
        if op is None or not value.nbytes:
            return 0
        operations = work_of(op).elementwise * self.nbytes(value) / value.nbytes
        seconds = operations / self.timer.hardware.vector_flops
        return int(seconds / self.timer.memory_seconds(_PASSES))


def shrink_stashes(
    body: Program, shared: Sequence[Value], roles: Collection[Role], prices: StashPrices
) -> Program:
    """Makes each job with one of `roles` compute again what it had better not read from others."""
    same = invariant(body.ops, shared)
    body = shrink_residuals(body, roles, same, prices)
    constants = invariant(body.ops, ())
    producers = dict(body.producers)
    tasks = ops_by_task(body)
    order = {op: i for i, op in enumerate(body.ops)}
    ops: list[Op] = []
    for task in sorted(tasks, key=lambda task: task.order):
        job = tasks[task]
        if job[0].tag.role in roles:
            job = _recomputing_job(job, task, producers, same, constants, order, prices)
        ops += job
    return prune(body.with_ops(ops))


def _recomputing_job(
    job: Sequence[Op],
    task: Task,
    producers: dict[Value, Op],
    same: Collection[Value],
    constants: Collection[Value],
    order: dict[Op, int],
    prices: StashPrices,
) -> list[Op]:
    """The ops of `job`, after copies of the other jobs' ops whose results it had better remake.

    `same` are the values that all micro-batches share, and `constants` those made from no input.
    """

    def made_from(value: Value) -> Sequence[Value] | None:
        op = producers.get(value)
        if op is None:
            return ()
        # Another chunk's weights are on another rank, so only its constants can be remade here.
        if op.tag.chunk != task.chunk:
            return op.inputs if value in constants else None
        return op.inputs if value in same or op.has(Trait.RECOMPUTABLE) else None

    def price(value: Value) -> float:
        op = producers.get(value)
        if op is None:
            return 0
        # What is stored anyway costs half: a hand-off, or a forward value that the weight gradient
        # reads, since the input gradient has most of those in the stash already.
        stored = op.tag.chunk != task.chunk or (task.kind == "W" and op.tag.role is Role.FORWARD)
        return max(prices.nbytes(value), 1) / (2 if stored else 1)

    def effort(value: Value) -> float:
        return prices.effort(producers.get(value), value)

    remade = values_to_remake(free_values(job), made_from, price, effort)
    makers = {producers[value] for value in remade if value in producers}
    again = sorted(makers, key=order.__getitem__)
    role, chunk = job[0].tag.role, task.chunk
    copies, new = _copies(again, remade, lambda tag: replace(tag, role=role, chunk=chunk))
    return [*copies, *(substitute(op, new) for op in job)]


def _copies(
    ops: Sequence[Op], remade: Collection[Value], retag: Callable[[Tag], Tag]
) -> tuple[list[Op], dict[Value, Value]]:
    """Copies of `ops`, and the copy of each `remade` value, which they read in its place."""
    builder = Builder()
    new: dict[Value, Value] = {}
    for op in ops:
        copies = builder.copy(op, [new.get(value, value) for value in op.inputs], retag(op.tag))
        new.update(pair for pair in zip(op.outputs, copies, strict=True) if pair[0] in remade)
    return builder.ops, new


def shrink_residuals(
    body: Program, roles: Collection[Role], same: Collection[Value], prices: StashPrices
) -> Program:
    """Shrinks the residuals that one scan over layers stacks for another, as for a job's stash."""
    current = {scan: scan for scan in body.find(Scan)}
    for late in body.find(Scan):
        if late.tag.role not in roles:
            continue
        for early in dict.fromkeys(map(body.producers.get, late.stacked_inputs)):
            if isinstance(early, Scan) and early.tag.chunk == late.tag.chunk:
                pair = current[early], current[late]
                key = _shrink_pair, *(value in same for value in pair[0].inputs)
                shrunk = alike_once(pair, key, partial(_shrink_pair, *pair, same, prices))
                current[early], current[late] = cast(list[Scan], shrunk)
    return body.replacing(Scan, current.__getitem__)


def _shrink_pair(
    early: Scan, late: Scan, same: Collection[Value], prices: StashPrices
) -> tuple[Scan, Scan]:
    """The two scans, with `early` stacking only what `late` had better not compute again."""
    source, needed = early.body, residuals(early, late)
    given = uncarried_operands(early, source)
    free = invariant(source.ops, [inner for inner, outer in given.items() if outer in same])

    def made_from(value: Value) -> Sequence[Value] | None:
        op = source.producers.get(value)
        if op is None:
            return () if value in free else None
        return op.inputs if op.has(Trait.RECOMPUTABLE) or value in free else None

    def price(value: Value) -> float:
        return max(prices.nbytes(value), 1) / (2 if value in given else 1)

    def effort(value: Value) -> float:
        return prices.effort(source.producers.get(value), value)

    remade = values_to_remake(needed.values(), made_from, price, effort)
    again = [op for op in source.ops if not remade.isdisjoint(op.outputs)]
    return with_copies(early, late, *_copies(again, remade, lambda tag: tag))
