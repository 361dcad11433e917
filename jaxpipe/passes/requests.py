"""Collects what the user's specs and options ask of a step's layouts."""

from jaxpipe.partitioner.inferred import Requests
from jaxpipe.passes.batch import batch_inputs
from jaxpipe.passes.compilation import Compilation


def requests_of(compilation: Compilation) -> Requests:
    program, options = compilation.program, compilation.options
    layouts = *compilation.requested_outputs, *compilation.requested_inputs
    asked = zip((*program.outputs, *program.inputs), layouts, strict=True)
    return Requests(
        given={value: layout for value, layout in asked if layout},
        successors={i: program.inputs[j] for i, j in compilation.successors.items()},
        batch=batch_inputs(compilation),
        split_at_rest=compilation.split_at_rest,
        pipe_axis=compilation.target.pipe_axis,
        zero_axes=options.zero_axes,
        fsdp_axes=options.fsdp_axes,
        hoisting=compilation.hoisting,
    )
