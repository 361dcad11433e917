"""Decides which gathers of weights may move out of loops, by whether the step then still fits."""

from collections.abc import Callable

from jaxpipe.backend.estimates import peak_bytes
from jaxpipe.frontend.options import Options
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.program import Program
from jaxpipe.partitioner.hoisting import Hoisting
from jaxpipe.passes.compilation import Compilation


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
    """The compilation that hoists the most and still fits in memory, or else the smallest."""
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
        if target.allowance.surely_holds(peaks[done]) or not has_hoisted:
            break
    return min(peaks, key=peaks.__getitem__)
