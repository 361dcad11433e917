"""Decides which gathers of weights may move out of loops, by whether the step then still fits."""

from collections.abc import Callable

from jaxpipe.backend.estimates import peak_bytes
from jaxpipe.frontend.options import Options
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.program import Program
from jaxpipe.partitioner.hoisting import Hoisting
from jaxpipe.passes.compilation import Compilation, Fact
from jaxpipe.target.buffers import one_step


def most_hoisting(options: Options, traced: Program) -> Hoisting:
    """Where memory is unknown, FSDP that specs ask for is taken to be needed in a loop's jobs."""
    if options.fsdp_gather != "auto":
        return Hoisting.ALL if options.fsdp_gather == "step" else Hoisting.NOT_FSDP
    has_loop = options.microbatches or traced.find(Loop)
    is_known = options.target.allowance is not None
    return Hoisting.ALL if is_known or (options.fsdp_axes and has_loop) else Hoisting.SCANS


def fastest_that_fits(
    most: Hoisting, compile_with: Callable[[Hoisting], Compilation]
) -> Compilation:
    """The compilation that hoists the most and still fits in memory, or else the smallest.

    But on one rank of GPUs, nothing hides a gather before the loop, while those in it are
    prefetched. There the time model says which is faster.
    """
    peaks: dict[Compilation, int] = {}
    for hoisting in reversed(Hoisting):
        if hoisting > most:
            continue
        done = compile_with(hoisting)
        target, is_fixed = done.target, done.options.fsdp_gather == "step"
        has_hoisted = bool(done.layouts and done.layouts.has_hoisted)
        if is_fixed or target.allowance is None or not (has_hoisted or peaks):
            return done
        peaks[done] = peak_bytes(done.program, done.input_groups, target)
        fits = target.allowance.surely_holds(peaks[done])
        if fits and hoisting is Hoisting.ALL and _may_hide_gathers(done):
            return min(done, compile_with(Hoisting.SCANS), key=_seconds)
        if fits or not has_hoisted:
            break
    return min(peaks, key=peaks.__getitem__)


def _may_hide_gathers(done: Compilation) -> bool:
    target, is_lowered = done.target, Fact.BUFFERS in done.facts
    is_flat = target.ranks == 1 and bool(done.program.find(Loop))
    return is_lowered and is_flat and target.platform.adds_in_products


def _seconds(done: Compilation) -> float:
    """The time of a step on one rank."""
    timer, loops = done.target.timer, done.program.find(Loop)
    in_loops = sum(loop.microbatches * timer.seconds(one_step(loop)) for loop in loops)
    return timer.seconds(done.program) + in_loops
