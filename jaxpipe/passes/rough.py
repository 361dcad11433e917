"""A loop's body as one device would roughly run it, for the passes that come before partitioning.

The cut, the span, the stash and the schedule must weigh what each device does, but the partition
pass needs their choices first. So they run the partitioner on a copy of the body, only to look.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from jaxpipe.ir.layout import Sizes, ways
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.program import Program, Value
from jaxpipe.ir.rewrite import ancestors
from jaxpipe.partitioner.hand_offs import travelling_layout
from jaxpipe.partitioner.hoisting import Room
from jaxpipe.partitioner.linearity import gradient_terms
from jaxpipe.partitioner.localize import localize_body
from jaxpipe.partitioner.propagate import Inferred, Requests, propagate
from jaxpipe.partitioner.scope import Context
from jaxpipe.passes.batch import batch_inputs
from jaxpipe.passes.compilation import Compilation
from jaxpipe.passes.uneven import padder_for


@dataclass(frozen=True)
class Rough:
    """One device's view of `loop`, which stands for a loop in the program of `compilation`.

    Attributes:
      forms: For a view that is `padded`, the value that stands for each one that has gaps.
    """

    compilation: Compilation
    loop: Loop
    forms: Mapping[Value, Value] = field(default_factory=dict)

    def padded(self) -> "Rough":
        """The view as the pad pass will leave the loop, for a pass that comes before that one."""
        compilation, count = self.compilation, len(self.loop.body.outputs)
        sums = {"outputs": self.loop.outputs[:count], "reductions": self.loop.reductions[:count]}
        loop = self.loop.specialized(Loop, **sums)
        ops = *ancestors(compilation.program.ops, loop.inputs), loop
        program = Program(compilation.program.inputs, ops, loop.outputs)
        if not (padder := padder_for(compilation, program, batch_inputs(compilation))):
            return self
        program = padder.rewritten(program)
        forms = {value: form.value for value, form in padder.in_loops.items()}
        return Rough(compilation.with_program(program), program.find(Loop)[-1], forms)

    @cached_property
    def _inferred(self) -> Inferred:
        """Only what leads to the loop is looked at. ZeRO stops outside it."""
        compilation, program = self.compilation, self.compilation.program
        ops = [*ancestors(program.ops, self.loop.inputs), self.loop]
        given = zip(program.inputs, compilation.requested_inputs, strict=True)
        pipe_axis = compilation.target.pipe_axis
        requests = Requests(
            given={value: layout.without(pipe_axis) for value, layout in given if layout},
            batch=batch_inputs(compilation),
            pipe_axis=pipe_axis,
            fsdp_axes=() if compilation.room is Room.ALL else compilation.options.fsdp_axes,
        )
        return propagate(
            Program(program.inputs, tuple(ops), ()), requests, compilation.target.sizes
        )

    def nbytes(self, value: Value) -> int:
        """The size of `value` on a device of one rank. One that the loop lacks is whole."""
        value = self.forms.get(value, value)
        if value not in self._inferred.dims:
            return value.nbytes
        layout = self._inferred.layout(value).without(self.compilation.target.pipe_axis)
        return value.nbytes // ways(layout.sharded, self._sizes)

    def sent_bytes(self, value: Value) -> int:
        """How much of `value` a device sends to another rank."""
        links, axis = self.compilation.target.timer.links, self.compilation.target.pipe_axis
        assert axis is not None
        value = self.forms.get(value, value)
        layout = travelling_layout(
            value, self._inferred.layout(value).without(axis), links, axis, self._sizes
        )
        return value.nbytes // ways(layout.sharded, self._sizes)

    def parts(self, value: Value, dim: int) -> int:
        """Into how many parts a dimension of `value` is split."""
        return ways(self._inferred.layout(value).dims[dim], self._sizes)

    def on_a_device(self, body: Program) -> Program:
        """`body`, which has the inputs of the loop's, with local shapes and its collectives."""
        if not self._inferred.dims:
            return body
        loop, target = replace(self.loop, bodies=(body,)), self.compilation.target
        terms = gradient_terms(Program((), (loop,), ()))
        return localize_body(
            Context(target.timer.links, target.pipe_axis, self._inferred, terms), loop
        )

    @property
    def _sizes(self) -> Sizes:
        return self._inferred.sizes
