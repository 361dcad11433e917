"""A tick loop as the models of time and memory see it: its routines, and what it allocates."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from jaxpipe.backend.allocation import NOTHING
from jaxpipe.backend.groups import LeafGroup
from jaxpipe.backend.routines import Added, Operand, Routine, Stored
from jaxpipe.backend.ticks import TickLoop
from jaxpipe.ir.loop import Loop, Pipeline, Task
from jaxpipe.ir.memories import HostCopy, host_bytes
from jaxpipe.ir.ops import Constant, Layer
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.reductions import Reduction
from jaxpipe.target.buffers import with_buffers
from jaxpipe.target.kernels import fusion_of
from jaxpipe.target.memory import MemoryModel
from jaxpipe.target.platform import Platform
from jaxpipe.target.target import Target
from jaxpipe.target.timer import Timer


def job_program(loop: TickLoop, routine: Routine) -> Program:
    """One run of `routine`, with its reads and writes of the loop's buffers."""
    plan, program = loop.plan, routine.program
    loaded, stored, added, flattened = [], [], {}, set[Value]()
    for value, source in zip(program.inputs, routine.sources, strict=True):
        if not isinstance(source, Operand) or source.position >= loop.shared:
            loaded.append(value)
        if isinstance(source, Stored) and source.place.is_tiled(value.shape):
            flattened.add(value)
    for value, sink in zip(program.outputs, routine.sinks, strict=True):
        if isinstance(sink, Added) and loop.reductions[sink.position].is_sum:
            added[value] = loop.outputs[sink.position]
            # An accelerator copies a slice of a flattened buffer to add to it.
            place = plan.accumulators.get(sink.position)
            if place and place.buffer.is_flattened_sums and not plan.platform.is_cpu:
                flattened.add(value)
            # Nor can a matmul give its result a micro-batch's weight, as it adds it.
            if (
                plan.platform.adds_in_products
                and loop.reductions[sink.position] is not Reduction.SUM
            ):
                flattened.add(value)
        else:
            stored.append(value)
    return with_buffers(program, loaded, stored, added, plan.streamed[routine], flattened)


def peak_bytes(program: Program, inputs: Sequence[LeafGroup], target: Target) -> int:
    """The most bytes that a device holds at once in the lowered `program`, arguments included."""
    workspace = int(target.timer.hardware.workspace_memory)
    model = MemoryModel(target.timer.platform, _pipeline_bytes, workspace=workspace)
    return model.step(program, _donated(program, inputs))


def peak_host_bytes(program: Program, inputs: Sequence[LeafGroup], target: Target) -> int:
    """The most bytes that a device has in host memory at once, arguments included."""
    if not (any(group.in_host for group in inputs) or copied_bytes(program)):
        return 0
    model = MemoryModel(target.timer.platform, _pipeline_host_bytes, host_bytes)
    return model.step(program, _donated(program, inputs))


def _donated(program: Program, inputs: Sequence[LeafGroup]) -> set[Value]:
    return {value for group, value in zip(inputs, program.inputs, strict=True) if group.donated}


def copied_bytes(program: Program) -> int:
    """The bytes that the busiest device copies to and from host memory in a run of `program`.

    A `cond` counts its largest branch, and a `while` one step.
    """

    def count(op: Op) -> int:
        if isinstance(op, HostCopy):
            return op.inputs[0].nbytes
        if not isinstance(op, TickLoop):
            return op.trips * max(map(copied_bytes, op.bodies), default=0)
        plan = op.plan
        by_rank = np.zeros(plan.table.ranks, np.int64)
        for each in plan.copies:
            by_rank += each.runs(plan.table.period) * plan.allocation.slot_bytes(each.buffers)
        for routine in plan.routines:
            for task in routine.tasks:
                ranks = slice(None) if (rank := op.rank_of(task.chunk)) is None else rank
                by_rank[ranks] += op.microbatches * copied_bytes(routine.program)
        return int(by_rank.max())

    return program.once(copied_bytes, lambda: sum(map(count, program.ops)))


def host_stash_bytes(loop: TickLoop) -> int:
    """What a device allocates for the loop's stashes in host memory."""
    allocation = loop.plan.allocation
    return sum(
        allocation.host_stashes[each.stash] * allocation.slot_bytes(each.buffers)
        for each in loop.plan.copies
    )


def copy_seconds(loop: TickLoop, task: Task, job: float, timer: Timer) -> float:
    """How much longer than `job` the tick of a `task` takes, for the loop's copies to the host."""
    plan, period = loop.plan, loop.plan.table.period
    phase, beside, alone = task.kind_index % period, 0, 0
    for each in plan.copies if task.chunk not in loop.spanning else ():
        nbytes = plan.allocation.slot_bytes(each.buffers)
        waiting = [
            saved
            for saved, slots in plan.allocation.host_slots.items()
            if saved.use == each.stash and max(slots) != NOTHING
        ]
        if each.hides_stores(period):
            beside += nbytes * (phase == each.storing_phase(period))
        else:
            alone += nbytes * any(task == saved.writer for saved in waiting)
        if each.overlaps:
            beside += nbytes * (phase in each.fetching_phases(period))
        else:
            alone += nbytes * any(task in saved.readers for saved in waiting)
    return max(timer.host_seconds(beside) - job, 0.0) + timer.host_seconds(alone)


def accumulator_bytes(loop: Loop, positions: Collection[int]) -> int:
    """What the loop allocates for some accumulators, counting all of each buffer that has one."""
    places = loop.plan.accumulators if isinstance(loop, TickLoop) else {}
    rows = loop.plan.accumulator_rows if isinstance(loop, TickLoop) else {}
    buffers = {places[i].buffer for i in positions if i in places}
    apart = sum(loop.outputs[i].nbytes for i in positions if i not in places)
    return apart + sum(rows[buffer] * buffer.row_bytes for buffer in buffers)


def _pipeline_bytes(model: MemoryModel, loop: Pipeline) -> int:
    """Stashes, inboxes, outboxes, hand-offs in transit, and the largest job's temporaries."""
    assert isinstance(loop, TickLoop)
    plan, allocation = loop.plan, loop.plan.allocation
    results = sum(value.nbytes for value in loop.outputs)
    flattening = accumulator_bytes(loop, range(len(loop.outputs))) - results
    copies: Mapping[object, int] = Counter(
        [*allocation.inboxes, *(h.channel for h in plan.departures)]
    )
    outboxes = sum(n * each.row_bytes * copies[each.use] for each, n in allocation.rows.items())
    programs = [job_program(loop, routine) for routine in plan.routines]
    jobs = (model.peak(job) + _late_bytes(job, plan.platform) for job in programs)
    # With one phase, a job reads one fetched slot while the next is being fetched.
    overlapping = [x for each in plan.copies if each.overlaps for x in each.buffers]
    in_transit = allocation.slot_bytes(overlapping) if plan.table.period == 1 else 0
    return flattening + outboxes + in_transit + allocation.nbytes + max(jobs, default=0)


def _late_bytes(job: Program, platform: Platform) -> int:
    """What a layer on a GPU has yet to store, or to multiply into a gradient, as the next runs."""
    layers = [op for op in job.find(Layer) if op.is_expensive]
    if len(layers) < 2 or not platform.adds_in_products:
        return 0
    fusion = fusion_of(layers[0].body, platform)
    held: dict[Value, int] = {}
    for kernel in fusion.kernels:
        if kernel.root.name in ("store", "accumulate"):
            held |= kernel.reads
    makers = fusion.program.producers
    return sum(n for x, n in held.items() if x in makers and not isinstance(makers[x], Constant))


def _pipeline_host_bytes(model: MemoryModel, loop: Pipeline) -> int:
    assert isinstance(loop, TickLoop)
    jobs = (model.peak(job_program(loop, routine)) for routine in loop.plan.routines)
    return host_stash_bytes(loop) + max(jobs, default=0)
