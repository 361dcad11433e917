"""Bytes for state, gradients and stash: what each rank needs, and what all allocate."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from jaxpipe.backend.allocation import Route, job_ticks
from jaxpipe.backend.estimates import (
    accumulator_bytes,
    copied_bytes,
    host_stash_bytes,
    peak_host_bytes,
)
from jaxpipe.backend.places import HostStash
from jaxpipe.backend.tick_plan import TickPlan
from jaxpipe.backend.ticks import TickLoop
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.memories import host_bytes
from jaxpipe.passes.compilation import Compilation
from jaxpipe.report.figures import Host


class Footprint(NamedTuple):
    """The bytes that a device of each rank needs, and those that every device allocates."""

    needed: list[int]
    allocated: int


def state(compilation: Compilation, weights: Collection[int]) -> Footprint:
    """The arguments that hold `weights`, are fed back, or live on ranks, on the device."""
    ranks = [layout.rank for layout in compilation.input_layouts]
    leaves = {*weights, *compilation.successors.values()}
    leaves.update(i for i, rank in enumerate(ranks) if rank is not None)
    arguments = [leaf.argument for leaf in compilation.traced.leaves]
    holders = {arguments[i] for i in leaves}
    leaves = {i for i, argument in enumerate(arguments) if argument in holders}
    leaves -= compilation.traced.host_inputs
    sizes = [value.nbytes for value in compilation.history["partition"].inputs]
    needed = []
    for rank in range(compilation.target.ranks):
        needed.append(sum(sizes[i] for i in leaves if ranks[i] in (None, rank)))
    groups = (group for group in compilation.input_groups if not leaves.isdisjoint(group.leaves))
    return Footprint(needed, sum(sizes[group.leaves[0]] for group in groups))


def gradients(compilation: Compilation) -> Footprint:
    """The gradients' accumulators, summed over the loops, since a gradient outlives its loop."""
    needed, allocated = np.zeros(compilation.target.ranks, np.int64), 0
    for loop in compilation.program.find(Loop):
        positions = loop.accumulator_of[loop.first_gradient :]
        results = loop.results[loop.first_gradient :]
        for position, rank in set(zip(positions, (op.tag.rank for op in results), strict=True)):
            needed[_every_rank_or(rank)] += loop.outputs[position].nbytes
        allocated += accumulator_bytes(loop, set(positions))
    return Footprint(needed.tolist(), allocated)


def stash(compilation: Compilation) -> Footprint:
    """The stashes and inboxes of the loop that has the largest, since they end with their loop."""
    needed, allocated = np.zeros(compilation.target.ranks, np.int64), 0
    for loop in compilation.program.find(TickLoop):
        needed = np.maximum(needed, _most_waiting(loop.plan))
        allocated = max(allocated, loop.plan.allocation.nbytes)
    return Footprint(needed.tolist(), allocated)


def host(compilation: Compilation) -> Host:
    program = compilation.program
    return Host(
        arguments=sum(map(host_bytes, program.inputs)),
        stash=max(map(host_stash_bytes, program.find(TickLoop)), default=0),
        total=peak_host_bytes(program, compilation.input_groups, compilation.target),
        copied=copied_bytes(program),
    )


def _most_waiting(plan: TickPlan) -> np.ndarray:
    """For each rank, the most bytes that wait for a job on the device in any tick."""
    table, ticks = plan.table, job_ticks(plan.table)
    changes = np.zeros((len(table.ticks) + 1, table.ranks), np.int64)
    for saved in plan.allocation.places:
        if saved.route is Route.ONLY_OUTBOX:
            continue
        nbytes, ranks = sum(value.nbytes for value in saved.values), _every_rank_or(saved.rank)
        for microbatch in range(table.microbatches):
            life = saved.lifetime(microbatch, ticks)
            spells = [(life.stored, life.last_read)]
            if isinstance(saved.use, HostStash) and life.last_read > life.written + 2:
                # It is on the device only while it is copied out, and before each read.
                reads = (ticks[task.on(microbatch)] for task in saved.readers)
                spells = [(life.written, life.written + 1), *((t - 1, t) for t in reads)]
            for first, last in spells:
                changes[first, ranks] += nbytes
                changes[last + 1, ranks] -= nbytes
    return changes.cumsum(0).max(0)


def _every_rank_or(rank: int | None) -> slice | int:
    return slice(None) if rank is None else rank
