"""The passes, in order: from a traced step to the program that every device runs.

Each is a function from one `Compilation` to the next, in the module or folder of its name.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from jaxpipe.frontend.layers import with_layers_rolled
from jaxpipe.frontend.marked import static_and_donated
from jaxpipe.frontend.meshes import specs_in_types, under_mesh
from jaxpipe.frontend.options import Options
from jaxpipe.frontend.requests import divided, requested_of_inputs, requested_of_outputs
from jaxpipe.frontend.tracing import Call, Traced, trace_step
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.program import Program, gc_paused
from jaxpipe.ir.rewrite import ancestors, free_values
from jaxpipe.ir.verify import BrokenProgram, verify
from jaxpipe.passes import (
    combine,
    cut,
    differentiate,
    divide,
    halve,
    hoist,
    layout,
    lower,
    overlay,
    pad,
    partition,
    place,
    prefetch,
    regroup,
    schedule,
    span,
    trace,
    unroll,
)
from jaxpipe.passes.compilation import Compilation, Fact
from jaxpipe.passes.cut.prices import DryRun
from jaxpipe.passes.cut.shares import SegmentShares
from jaxpipe.passes.facts import check_facts
from jaxpipe.passes.fitting import fastest_that_fits, most_hoisting
from jaxpipe.passes.local_view import LocalView


class Pass(NamedTuple):
    """`needs` are the facts that `run` relies on, and `leaves` all that hold once it has run."""

    name: str
    run: Callable[[Compilation], Compilation]
    needs: Fact
    leaves: Fact


def _dry_run(compilation: Compilation, loop: Loop) -> DryRun:
    """Runs the passes that shape the jobs on a `loop` of one chunk, for the cut to time them."""
    inputs = tuple(free_values([loop]))
    options = replace(compilation.options, remat=False)  # Prices leave recomputation out.
    alone = replace(compilation, options=options, program=Program(inputs, (loop,), loop.outputs))
    done = hoist.run(differentiate.run(alone)).program

    step, [loop] = compilation.program, done.find(Loop)
    ops = *ancestors(step.ops, inputs), *ancestors(done.ops, (), also=[loop])
    part = replace(
        compilation,
        program=Program(step.inputs, ops, loop.outputs),
        requested_outputs=[None] * len(loop.outputs),
        uneven_outputs={},
    )
    part = regroup.run(part)
    loop = part.program.find(Loop)[-1]
    layouts = LocalView(part, loop).padded()
    return DryRun(loop, layouts, schedule.local_loop(layouts))


_GLOBAL, _CHUNKS, _JOBS = Fact.GLOBAL_SHAPES, Fact.CHUNKS, Fact.JOBS
_PLACED = _JOBS | Fact.TABLES | Fact.RANKS
_OVERLAID = _PLACED | Fact.GROUPS

PASSES = (
    Pass("trace", trace.run, needs=_GLOBAL, leaves=_GLOBAL),
    Pass("cut", partial(cut.run, dry_run=_dry_run), needs=_GLOBAL, leaves=_GLOBAL | _CHUNKS),
    Pass("differentiate", differentiate.run, needs=_GLOBAL | _CHUNKS, leaves=_GLOBAL | _JOBS),
    Pass("divide", divide.run, needs=_GLOBAL | _JOBS, leaves=_GLOBAL | _JOBS),
    Pass("hoist", hoist.run, needs=_GLOBAL | _JOBS, leaves=_GLOBAL | _JOBS),
    Pass("regroup", regroup.run, needs=_GLOBAL | _JOBS, leaves=_GLOBAL | _JOBS),
    Pass("pad", pad.run, needs=_GLOBAL | _JOBS, leaves=_GLOBAL | _JOBS),
    Pass("span", span.run, needs=_GLOBAL | _JOBS, leaves=_GLOBAL | _JOBS),
    Pass("layout", layout.run, needs=_GLOBAL | _JOBS, leaves=_GLOBAL | _JOBS),
    Pass("schedule", schedule.run, needs=_GLOBAL | _JOBS, leaves=_GLOBAL | _JOBS | Fact.TABLES),
    Pass("place", place.run, needs=_GLOBAL | _JOBS | Fact.TABLES, leaves=_GLOBAL | _PLACED),
    Pass("partition", partition.run, needs=_GLOBAL | _PLACED, leaves=_PLACED | Fact.LAYOUTS),
    Pass("unroll", unroll.run, needs=_PLACED | Fact.LAYOUTS, leaves=_PLACED | Fact.LAYOUTS),
    Pass("halve", halve.run, needs=_PLACED | Fact.LAYOUTS, leaves=_PLACED | Fact.LAYOUTS),
    Pass("overlay", overlay.run, needs=_PLACED | Fact.LAYOUTS, leaves=_OVERLAID),
    Pass("prefetch", prefetch.run, needs=_OVERLAID, leaves=_OVERLAID),
    Pass("combine", combine.run, needs=_OVERLAID, leaves=_OVERLAID),
    Pass("lower", lower.run, needs=_OVERLAID, leaves=_OVERLAID | Fact.BUFFERS),
)


AfterPass = Callable[[str, Program], None]
"""Is called with the name of each pass, and the program that it has made."""


@gc_paused()
def compile_step(
    fn: Callable[..., Any],
    call: Call,
    leaves: Sequence[Any],
    options: Options,
    traced: Traced | None = None,
    until: str = "lower",
    after_pass: AfterPass | None = None,
) -> Compilation:
    """Traces `fn`, unless it is `traced` already, and runs the passes `until` the one so named.

    `leaves` are the arguments', real or abstract. A search counts its work by `after_pass`.
    """
    passes = PASSES[: [each.name for each in PASSES].index(until) + 1]
    with options.target.platform.entered():
        start = _start(fn, call, leaves, options, traced)
        with under_mesh(start.traced.mesh):
            return fastest_that_fits(
                start.hoisting,
                lambda hoisting: run_passes(replace(start, hoisting=hoisting), passes, after_pass),
            )


def segment_shares(compilation: Compilation, loop: Loop) -> SegmentShares:
    """The segments of a `loop` of a step that is compiled as far as the trace pass."""
    with compilation.target.platform.entered(), under_mesh(compilation.traced.mesh):
        return cut.segment_shares(compilation, loop, _dry_run)


def _start(
    fn: Callable[..., Any],
    call: Call,
    leaves: Sequence[Any],
    options: Options,
    traced: Traced | None,
) -> Compilation:
    current = list(map(options.target.layout, leaves))
    asked = requested_of_inputs(call, current, options)
    if traced is None:
        traced = trace_step(fn, call, options, specs_in_types(leaves, options.target))
        traced = with_layers_rolled(traced, call, asked, options)
    program, sizes = traced.program, options.target.sizes
    inputs, uneven_inputs = divided(asked, program.inputs, sizes)
    outputs, uneven_outputs = divided(requested_of_outputs(traced, options), program.outputs, sizes)
    (args, kwargs), keys = call.abstract, call.keys
    donated = [] if call.debugging else static_and_donated(fn, options)[1].within(len(args), kwargs)
    return Compilation(
        name=getattr(fn, "__name__", "step"),
        options=options,
        call=call,
        traced=traced,
        donated=[keys[leaf.argument] in donated for leaf in traced.leaves],
        requested_inputs=inputs,
        requested_outputs=outputs,
        uneven_inputs=uneven_inputs,
        uneven_outputs=uneven_outputs,
        hoisting=most_hoisting(options, traced.program),
        program=traced.program,
    )


def run_passes(
    compilation: Compilation, passes: Sequence[Pass], after_pass: AfterPass | None = None
) -> Compilation:
    """Runs `passes`, and checks after each that the program is well typed and as it promises."""
    for each in passes:
        try:
            if missing := each.needs & ~compilation.facts:
                raise BrokenProgram(None, f"lacks {missing.name}, which a pass needs")
            done = each.run(compilation)
            verify(done.program)
            check_facts(done, each.leaves)
        except BrokenProgram as error:
            error.add_note(f"It was found in the {each.name} pass.")
            raise
        history = {**done.history, each.name: done.program}
        compilation = replace(done, facts=each.leaves, history=history)
        if after_pass:
            after_pass(each.name, done.program)
    return compilation
