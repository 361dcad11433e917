"""The lower pass: gives each pipeline its buffers and its tick loop, for the target's platform.

It needs the one program of all ranks, and leaves one that `backend/emit.py` can stage. First,
`memories` puts each value in the device's memory or in the host's.

Unlike ranks need less memory if their arrays are flattened into common buffers. On an accelerator
that costs every job passes over memory, so there it is done only if the step might not fit without.
"""

from jaxpipe.backend.cpu import adapt_to_cpus
from jaxpipe.backend.estimates import peak_bytes
from jaxpipe.backend.gpu import adapt_to_gpus
from jaxpipe.backend.stretches import plan_stretches
from jaxpipe.backend.tick_plan import plan_ticks
from jaxpipe.backend.ticks import TickLoop
from jaxpipe.backend.tpu import adapt_to_tpus
from jaxpipe.ir.loop import Pipeline
from jaxpipe.ir.program import Program
from jaxpipe.passes.compilation import Compilation
from jaxpipe.passes.lower.memories import settle


def run(compilation: Compilation) -> Compilation:
    target = compilation.target
    groups = compilation.input_groups, compilation.output_groups
    program = settle(compilation.program, *([x.in_host for x in each] for each in groups))
    if target.platform.adds_in_products:
        program = adapt_to_gpus(program)
    if target.platform.is_cpu:
        program = adapt_to_cpus(program, target.pipe_axis)
    if target.platform.fuses_products:
        program = adapt_to_tpus(program)

    def lowered(saves_memory: bool) -> Program:
        def lower(loop: Pipeline) -> TickLoop:
            plan = plan_ticks(loop, target.platform, saves_memory)
            around = plan_stretches(program, loop, plan, target.timer)
            return loop.specialized(
                TickLoop, pipe_axis=target.pipe_axis, plan=plan, surroundings=around
            )

        return program.replacing(Pipeline, lower)

    if target.allowance and not target.platform.is_cpu and program.find(Pipeline):
        fast = lowered(saves_memory=False)
        if target.allowance.surely_holds(peak_bytes(fast, compilation.input_groups, target)):
            return compilation.with_program(fast)
    return compilation.with_program(lowered(saves_memory=True))
