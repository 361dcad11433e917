"""A tick loop's routines in the form that the models of time and memory take."""

from jaxpipe.backend.routines import Added, Operand, Routine, Stored
from jaxpipe.backend.ticks import TickLoop
from jaxpipe.ir.program import Program, Value
from jaxpipe.target.buffers import with_buffers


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
            if sink.position in plan.flattened and not plan.platform.is_cpu:
                flattened.add(value)
        else:
            stored.append(value)
    return with_buffers(program, loaded, stored, added, plan.streamed[routine], flattened)
