"""The pad pass: lets axes split the dimensions that they don't divide, and those that shift.

A dimension such as a vocabulary of 50,257, or the 255 tokens of `logits[:, :-1]`, gets a gap at its
end. A slice, a pad or a window along a split dimension becomes a `Splice`, for which devices will
exchange only halos, and an `argmax` along one becomes two reductions.

The pass needs loops with their backward ops, so that no custom derivative hides what an op does
along a dimension. It leaves them in the same form, and the step's inputs and outputs keep their
shapes. Since no JAX array can be split unevenly, it changes what is requested of those.
"""

from dataclasses import replace

from jaxpipe.ir.layout import Dims, Layout, Sizes, ways
from jaxpipe.ir.program import Value
from jaxpipe.passes.batch import batch_inputs
from jaxpipe.passes.compilation import Compilation
from jaxpipe.passes.uneven import padder_for


def run(compilation: Compilation) -> Compilation:
    program = compilation.program
    padder = padder_for(compilation, program, batch_inputs(compilation))
    done = _with_stored_layouts(compilation)
    return done.with_program(padder.rewritten(program)) if padder else done


def _with_stored_layouts(compilation: Compilation) -> Compilation:
    """Moves the axes that don't divide a leaf to another of its dimensions, to save its memory.

    A batch keeps its layout, since its axes decide how the whole model is split.
    """
    if not (compilation.uneven_inputs or compilation.uneven_outputs):
        return compilation
    program, sizes = compilation.program, compilation.target.sizes
    inputs, outputs = list(compilation.requested_inputs), list(compilation.requested_outputs)
    batch, state = batch_inputs(compilation), compilation.successors.values()
    for i, dims in compilation.uneven_inputs.items():
        value = program.inputs[i]
        if i in state or (value.is_inexact and value not in batch):
            inputs[i] = _stored(value, inputs[i], dims, sizes)
    for i, dims in compilation.uneven_outputs.items():
        outputs[i] = _stored(program.outputs[i], outputs[i], dims, sizes)
    # A result like such a leaf, as its gradient is, need not be gathered either.
    like = {program.inputs[i].shape: inputs[i] for i in compilation.uneven_inputs}
    for i, value in enumerate(program.outputs):
        layout = like.get(value.shape)
        if layout and layout.sharded and not (outputs[i] or i in compilation.successors):
            outputs[i] = layout.without(compilation.target.pipe_axis).on(None)
    return replace(compilation, requested_inputs=inputs, requested_outputs=outputs)


def _stored(value: Value, layout: Layout | None, uneven: Dims, sizes: Sizes) -> Layout:
    """`layout`, with each `uneven` axis on another dimension if it divides one.

    The first dimension comes last, since a stack of layers is cut along it.
    """
    assert layout is not None
    dims = list(layout.dims)
    others = [dim for dim in range(value.ndim) if not uneven[dim]]
    for axis in sum(uneven, ()):
        usable = [dim for dim in others if value.shape[dim] % ways((*dims[dim], axis), sizes) == 0]
        if usable:
            dims[min(usable, key=lambda d: (bool(dims[d]), d == 0, -value.shape[d]))] += (axis,)
    return replace(layout, dims=tuple(dims))
