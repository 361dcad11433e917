"""A tick loop as the models of time and memory see it: its routines, and what it allocates."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from jaxpipe.backend.groups import LeafGroup
from jaxpipe.backend.routines import Added, Operand, Routine, Stored
from jaxpipe.backend.ticks import TickLoop
from jaxpipe.ir.loop import Loop, Pipeline
from jaxpipe.ir.program import Program, Value
from jaxpipe.target.buffers import with_buffers
from jaxpipe.target.memory import Gauge
from jaxpipe.target.target import Target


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
        else:
            stored.append(value)
    return with_buffers(program, loaded, stored, added, plan.streamed[routine], flattened)


def peak_bytes(program: Program, inputs: Sequence[LeafGroup], target: Target) -> int:
    """The most bytes that a device holds at once in the lowered `program`, arguments included."""
    groups = zip(inputs, program.inputs, strict=True)
    donated = {value for group, value in groups if group.donated}
    return Gauge(target.timer.platform, _pipeline_bytes).step(program, donated)


def accumulator_bytes(loop: Loop, positions: Collection[int]) -> int:
    """What the loop allocates for some accumulators, counting all of each buffer that has one."""
    places = loop.plan.accumulators if isinstance(loop, TickLoop) else {}
    rows = loop.plan.accumulator_rows if isinstance(loop, TickLoop) else {}
    buffers = {places[i].buffer for i in positions if i in places}
    apart = sum(loop.outputs[i].nbytes for i in positions if i not in places)
    return apart + sum(rows[buffer] * buffer.row_bytes for buffer in buffers)


def _pipeline_bytes(gauge: Gauge, loop: Pipeline) -> int:
    """Stashes, inboxes, outboxes, hand-offs in transit, and the largest job's temporaries."""
    assert isinstance(loop, TickLoop)
    plan, allocation = loop.plan, loop.plan.allocation
    results = sum(value.nbytes for value in loop.outputs)
    flattening = accumulator_bytes(loop, range(len(loop.outputs))) - results
    copies: Mapping[object, int] = Counter(
        [*allocation.inboxes, *(h.channel for h in plan.departures)]
    )
    outboxes = sum(n * each.row_bytes * copies[each.use] for each, n in allocation.rows.items())
    jobs = (gauge.peak(job_program(loop, routine)) for routine in plan.routines)
    return flattening + outboxes + allocation.nbytes + max(jobs, default=0)
