"""Shows a loop's body as one device would run it, to the passes that come before partitioning.

The stash and the schedule weigh what each device does under the layout pass's layouts. The cut and
the span pass come before that pass, so for them the loop's layouts are worked out here.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from jaxpipe.ir.layout import Layout, Sizes, ways
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.program import Program, Value
from jaxpipe.ir.rewrite import ancestors
from jaxpipe.partitioner.choose import choose
from jaxpipe.partitioner.complete import complete
from jaxpipe.partitioner.hand_offs import travelling_layout
from jaxpipe.partitioner.hoisting import Hoisting
from jaxpipe.partitioner.inferred import Inferred, Requests
from jaxpipe.partitioner.linearity import gradient_terms
from jaxpipe.partitioner.localize import localize_body
from jaxpipe.partitioner.propagate import propagate
from jaxpipe.partitioner.scope import Context
from jaxpipe.passes.batch import batch_inputs
from jaxpipe.passes.compilation import Compilation
from jaxpipe.passes.uneven import padder_for


@dataclass(frozen=True)
class LocalView:
    """One device's view of `loop`, which stands for a loop in the program of `compilation`.

    Attributes:
      forms: For a view that is `padded`, the value that stands for each one that has gaps.
    """

    compilation: Compilation
    loop: Loop
    forms: Mapping[Value, Value] = field(default_factory=dict)

    def padded(self) -> "LocalView":
        """The view as the pad pass will leave the loop, for a pass that comes before that one."""
        compilation, program = self.compilation, replace(self._program, outputs=self.loop.outputs)
        if not (padder := padder_for(compilation, program, batch_inputs(compilation))):
            return self
        program = padder.rewritten(program)
        forms = {value: form.value for value, form in padder.in_loops.items()}
        return LocalView(compilation.with_program(program), program.find(Loop)[-1], forms)

    @cached_property
    def _program(self) -> Program:
        """The loop, and what leads to it."""
        program = self.compilation.program
        return Program(program.inputs, (*ancestors(program.ops, self.loop.inputs), self.loop), ())

    @cached_property
    def _requests(self) -> Requests:
        """What is asked of the loop's layouts. ZeRO stops outside it."""
        compilation, pipe_axis = self.compilation, self.compilation.target.pipe_axis
        given = zip(compilation.program.inputs, compilation.requested_inputs, strict=True)
        return Requests(
            given={value: layout.without(pipe_axis) for value, layout in given if layout},
            batch=batch_inputs(compilation),
            pipe_axis=pipe_axis,
            fsdp_axes=() if compilation.hoisting is Hoisting.ALL else compilation.options.fsdp_axes,
            hoisting=compilation.hoisting,
        )

    @cached_property
    def _seeds(self) -> Inferred:
        return propagate(self._program, self._requests, self.compilation.target.sizes)

    @cached_property
    def _stored(self) -> Inferred:
        return complete(self._program, self._seeds, self._requests, self.compilation.target.sizes)

    @cached_property
    def _inferred(self) -> Inferred:
        """The layout pass's layouts. Before that pass, those that it would choose for the loop."""
        program, requests, target = self._program, self._requests, self.compilation.target
        chosen = self.compilation.layouts or choose(program, self._seeds, requests, target.timer)
        return complete(program, chosen, requests, target.sizes)

    def _layout(self, value: Value) -> Layout:
        dims = self._inferred.dims_of_copy(self.forms.get(value, value))
        return Layout(dims).without(self.compilation.target.pipe_axis)

    def nbytes(self, value: Value) -> int:
        """The size of `value` on a device of one rank. One that the loop lacks is whole."""
        return self.forms.get(value, value).nbytes // ways(self._layout(value).sharded, self._sizes)

    def sent_bytes(self, value: Value) -> int:
        """How much of `value` a device sends to another rank."""
        links, axis = self.compilation.target.timer.links, self.compilation.target.pipe_axis
        assert axis is not None
        form = self.forms.get(value, value)
        layout = travelling_layout(form, self._layout(value), links, axis, self._sizes)
        return form.nbytes // ways(layout.sharded, self._sizes)

    def parts(self, value: Value, dim: int) -> int:
        """Into how many parts the user's specs and FSDP split a dimension of a weight."""
        return ways(self._stored.layout(value).dims[dim], self._stored.sizes)

    def on_a_device(self, body: Program) -> Program:
        """`body`, which has the inputs of the loop's, with local shapes and its collectives."""
        if not self._inferred.dims:
            return body
        loop, target = replace(self.loop, bodies=(body,)), self.compilation.target
        terms, inferred = gradient_terms(Program((), (loop,), ())), self._inferred.with_copies(body)
        return localize_body(Context(target.timer.links, target.pipe_axis, inferred, terms), loop)

    @property
    def _sizes(self) -> Sizes:
        return self._inferred.sizes
