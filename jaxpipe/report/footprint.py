"""Bytes for state, gradients and stash: what each rank needs, and what every device allocates."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from jaxpipe.compiler import Compilation
from jaxpipe.ir import loop as loops
from jaxpipe.ir.program import Op
from jaxpipe.pipeline.buffers import Wire, arrival, job_ticks, lifetime
from jaxpipe.pipeline.machine import Machine


class Footprint(NamedTuple):
    needed: list[int]
    allocated: int


def state(compilation: Compilation, weights: Collection[int]) -> Footprint:
    """The arguments that hold `weights`, are fed back, or live on ranks."""
    stages = [layout.stage for layout in compilation.input_layouts]
    leaves = {*weights, *compilation.successors.values()}
    leaves.update(i for i, stage in enumerate(stages) if stage is not None)
    arguments = [leaf.argument for leaf in compilation.traced.leaves]
    holders = {arguments[i] for i in leaves}
    leaves = {i for i, argument in enumerate(arguments) if argument in holders}
    sizes = [value.nbytes for value in compilation.passes["partition"].inputs]
    needed = [
        sum(sizes[i] for i in leaves if stages[i] in (None, rank))
        for rank in range(compilation.stages.count)
    ]
    slots = (slot for slot in compilation.input_slots if not leaves.isdisjoint(slot.leaves))
    return Footprint(needed, sum(sizes[slot.leaves[0]] for slot in slots))


def gradients(compilation: Compilation) -> Footprint:
    """Summed over the loops, since gradients outlive theirs."""
    needed, allocated = [0] * compilation.stages.count, 0
    for loop in loops.loops(compilation.program):
        first = len(loop.body.outputs) - loop.params["gradients"]
        numbers = loop.params["totals"][first:]
        for result, number in zip(loops.result_ops(loop)[first:], numbers, strict=True):
            ranks = (
                [loops.rank_of(result, loop)] if "machine" in loop.params else range(len(needed))
            )
            for rank in ranks:
                needed[rank] += loop.outputs[number].nbytes
        allocated += totals_bytes(loop, set(numbers))
    return Footprint(needed, allocated)


def totals_bytes(loop: Op, numbers: Collection[int]) -> int:
    """What the loop allocates for some of its totals, counting whole pools."""
    machine: Machine | None = loop.params.get("machine")
    pooled, rows = (machine.pooled, machine.pool_rows) if machine else ({}, {})
    pools = {pooled[number].pool for number in numbers if number in pooled}
    apart = sum(loop.outputs[number].nbytes for number in numbers if number not in pooled)
    return apart + sum(rows[pool] * pool.row_bytes for pool in pools)


def stash(compilation: Compilation) -> Footprint:
    """The largest of any loop, since a stash ends with its loop."""
    needed, allocated = np.zeros(compilation.stages.count, np.int64), 0
    for loop in loops.loops(compilation.program):
        if machine := loop.params.get("machine"):
            needed = np.maximum(needed, _most_waiting(machine))
            allocated = max(allocated, machine.buffers.nbytes)
    return Footprint(needed.tolist(), allocated)


def _most_waiting(machine: Machine) -> np.ndarray:
    """For each rank, the most bytes that wait for a job in any tick."""
    table, ticks = machine.table, job_ticks(machine.table)
    changes = np.zeros((len(table.ticks) + 1, table.ranks), np.int64)
    for bundle in machine.buffers.places:
        nbytes = sum(value.nbytes for value in bundle.values)
        for microbatch in range(table.microbatches):
            written, first_read, last_read = lifetime(bundle, microbatch, ticks)
            start = arrival(written, first_read) if isinstance(bundle.use, Wire) else written
            changes[start, bundle.rank] += nbytes
            changes[last_read + 1, bundle.rank] -= nbytes
    return changes.cumsum(0).max(0)
