"""The passes, in order: from a step and its arguments' types to the program that devices run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxpipe.arguments import argnums
from jaxpipe.feedback import find_successors
from jaxpipe.ir.cpu import adapt_to_cpus
from jaxpipe.ir.layout import Layout
from jaxpipe.ir.program import Op, Program, few_collections
from jaxpipe.ir.rewrite import prune
from jaxpipe.ir.verify import verify
from jaxpipe.options import Options
from jaxpipe.pipeline.branches import dissolve_conds
from jaxpipe.pipeline.cut import cut
from jaxpipe.pipeline.differentiate import differentiate
from jaxpipe.pipeline.graph import Origin
from jaxpipe.pipeline.invariants import hoist
from jaxpipe.pipeline.overlay import Slot, find_slots, overlay
from jaxpipe.pipeline.placement import place
from jaxpipe.pipeline.scheduling import schedule
from jaxpipe.pipeline.ticks import lower_loops
from jaxpipe.runtime.mesh import Stages
from jaxpipe.sharding.combine import combine
from jaxpipe.sharding.manual import refuse_pipe_axis
from jaxpipe.sharding.partition import partition
from jaxpipe.sharding.propagate import Wishes, propagate
from jaxpipe.tracing import Call, Traced, trace_on_a_mesh, under_mesh
from jaxpipe.wishes import asked_of_inputs, asked_of_outputs, batch_inputs, warn_of_idle_axes


@dataclass(frozen=True, eq=False)
class Compilation:
    """All that the passes found out about one call of a step.

    Attributes:
      passes: The program after each pass. The last is the one that every device runs.
      successors: For each output that will be fed back, the input that it becomes.
      donated: The positions of the donated arguments.
      unruled: An op for each primitive that has no sharding rule and met a sharded operand.
    """

    name: str
    stages: Stages
    traced: Traced
    passes: Mapping[str, Program]
    input_layouts: Sequence[Layout]
    output_layouts: Sequence[Layout]
    input_slots: Sequence[Slot]
    output_slots: Sequence[Slot]
    successors: Mapping[int, int]
    donated: Sequence[int]
    unruled: Sequence[Op]

    @property
    def program(self) -> Program:
        return self.passes["lower"]

    def donates(self, slot: Slot) -> bool:
        return self.traced.leaves[slot.leaves[0]].argument in self.donated


@few_collections()
def compile_step(
    fn: Callable[..., Any], call: Call, current: Sequence[Layout | None], options: Options
) -> Compilation:
    """`current` has the layout of each leaf that is already on the mesh."""
    given = asked_of_inputs(fn, call, current, options)
    mesh, traced = trace_on_a_mesh(fn, call, options.stages)
    with under_mesh(mesh):
        return _run_passes(getattr(fn, "__name__", "step"), traced, call, given, options)


def _run_passes(
    name: str, traced: Traced, call: Call, given: Sequence[Layout | None], options: Options
) -> Compilation:
    stages, passes = options.stages, dict[str, Program]()
    axis, sizes = stages.axis, stages.sizes
    donated = argnums("donate_argnums", options.donate_argnums, len(call.abstract[0]))
    wanted = asked_of_outputs(traced, options)

    def done(name: str, program: Program, **checks: Any) -> Program:
        verify(program, name, **checks)
        passes[name] = program
        return program

    refuse_pipe_axis(traced.program, axis)
    program = done("trace", prune(dissolve_conds(traced.program)) if axis else traced.program)
    successors = find_successors(program, call.tree, traced.result_tree)
    origins = [
        Origin.of(leaf.path, value, layout, axis)
        for leaf, value, layout in zip(traced.leaves, program.inputs, given, strict=True)
    ]
    program = done(
        "cut", cut(program, origins, options.cut, options.placement, options.has_pipe_axis)
    )
    program = done(
        "differentiate", differentiate(program, options.remat, stages.platform), jobs=True
    )
    program = done("hoist", hoist(program), jobs=True)
    may_fold = options.cut == "auto" and not any(o.stage is not None for o in origins)
    program = done("schedule", schedule(program, options.schedule, may_fold), jobs=True)
    program, homes = place(program, given, successors, axis, stages.count)
    done("place", program, jobs=True)

    known = zip((*program.outputs, *program.inputs), (*wanted, *given), strict=True)
    wishes = Wishes(
        given={value: layout for value, layout in known if layout},
        successors={i: program.inputs[j] for i, j in successors.items()},
        batch=batch_inputs(program, traced.leaves, given, successors),
        at_rest=homes.at_rest,
        pipe_axis=axis,
        zero_axis=options.zero_axis if sizes.get(options.zero_axis or "", 1) > 1 else None,
    )
    hints = propagate(program, wishes, sizes)
    inputs = [
        hints.layout(v).on(home) for v, home in zip(program.inputs, homes.inputs, strict=True)
    ]
    targets = homes.targets(wanted, successors, inputs, axis)
    program, outputs, unruled = partition(program, inputs, targets, hints, sizes, axis)
    done("partition", program, jobs=True, sizes=sizes)
    warn_of_idle_axes(program, given, options)

    seats = [(homes.seats.get(i), leaf.argument in donated) for i, leaf in enumerate(traced.leaves)]
    input_slots = find_slots(program.inputs, inputs, seats)
    inherited = {i: seats[j] for i, j in successors.items()}
    program, output_slots = overlay(program, input_slots, outputs, inherited, axis, stages.count)
    done("overlay", program, jobs=True)
    program = done("combine", combine(program))
    program = adapt_to_cpus(program) if stages.platform == "cpu" else program
    done("lower", lower_loops(program, axis, stages.platform))
    slots = input_slots, output_slots
    return Compilation(
        name, stages, traced, passes, inputs, outputs, *slots, successors, donated, unruled
    )
