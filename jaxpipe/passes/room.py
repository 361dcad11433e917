"""Decides which gathers of weights may move out of loops, by whether the step then still fits."""

from collections.abc import Callable

from jaxpipe.backend.estimates import peak_bytes
from jaxpipe.frontend.options import Options
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.program import Program
from jaxpipe.partitioner.hoisting import Room
from jaxpipe.passes.compilation import Compilation


def most_room(options: Options, traced: Program) -> Room:
    """Where memory is unknown, FSDP that specs ask for is taken to be needed in a loop's jobs."""
    if options.fsdp_gather != "auto":
        return Room.ALL if options.fsdp_gather == "step" else Room.NOT_FSDP
    has_loop = options.microbatches or traced.find(Loop)
    is_known = options.target.allowance is not None
    return Room.ALL if is_known or (options.fsdp_axes and has_loop) else Room.SCANS


def fastest_that_fits(most: Room, compile_with: Callable[[Room], Compilation]) -> Compilation:
    """The compilation with the most room that fits in memory, or else the smallest."""
    peaks: dict[Compilation, int] = {}
    for room in reversed([room for room in Room if room <= most]):
        done = compile_with(room)
        target, is_fixed = done.target, done.options.fsdp_gather == "step"
        takes_room = bool(done.layouts and done.layouts.takes_room)
        if is_fixed or target.allowance is None or not (takes_room or peaks):
            return done
        peaks[done] = peak_bytes(done.program, done.input_groups, target)
        if target.allowance.surely_holds(peaks[done]) or not takes_room:
            break
    return min(peaks, key=peaks.__getitem__)
