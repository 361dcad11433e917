"""The pad pass: lets axes split the dimensions that they don't divide, and those that shift.

A dimension such as a vocabulary of 50,257, or the 255 tokens of `logits[:, :-1]`, gets a gap at its
end. A slice, a pad or a window along a split dimension becomes a `Splice`, for which devices will
exchange only edges, and an `argmax` along one becomes two reductions.

The pass needs loops with their backward ops, so that no custom derivative hides what an op does
along a dimension. It leaves them in the same form, and the step's inputs and outputs keep their
shapes. Since no JAX array can be split unevenly, it changes what is requested of those.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from jax.sharding import PartitionSpec

from jaxpipe.frontend.specs import stated_dims, worth_padding
from jaxpipe.ir.layout import Dims, Layout, Sizes, ways
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.ops import Constraint, ShardMap
from jaxpipe.ir.program import Op, Program, Tag, Value
from jaxpipe.ir.rewrite import Builder, ancestors, descendants
from jaxpipe.ir.traits import Trait
from jaxpipe.partitioner.manual import manual_layouts
from jaxpipe.partitioner.padding import Gaps, Padded, Padder, Padding, first_extreme
from jaxpipe.passes.compilation import Compilation
from jaxpipe.passes.pad.dimensions import Dimension, Dimensions, global_ops
from jaxpipe.passes.pad.shifts import Rewriter, Shift, Window
from jaxpipe.passes.rough import batch_inputs
from jaxpipe.sharding.rules import rule_for

_SHORTEST_SEARCHED = 8
"""With fewer entries on a device, gathering them for an `argmax` beats two all-reduces."""


def run(compilation: Compilation) -> Compilation:
    program, uneven = compilation.program, _uneven_values(compilation)
    if not (given := list(_given_parts(compilation, uneven))):
        return compilation
    state = [program.inputs[i] for i in compilation.successors.values()]
    padder = _StepPadder(program, Dimensions(program, given), uneven, state)
    if not any(map(padder.touches, program.ops)):
        return _with_stored_layouts(compilation)
    return _with_stored_layouts(compilation).with_program(padder.rewritten(program))


def _uneven_values(compilation: Compilation) -> dict[Value, Dims]:
    """The axes that the user wants on dimensions that they don't divide, for some values."""
    program = compilation.program
    found = {program.inputs[i]: dims for i, dims in compilation.uneven_inputs.items()}
    found |= {program.outputs[i]: dims for i, dims in compilation.uneven_outputs.items()}
    return found | dict(_uneven_microbatches(compilation))


def _uneven_microbatches(compilation: Compilation) -> Iterator[tuple[Value, Dims]]:
    """The axes that split the batch's rows are wanted on a micro-batch's too."""
    program, target, batch = compilation.program, compilation.target, batch_inputs(compilation)
    for i, (value, layout) in enumerate(
        zip(program.inputs, compilation.requested_inputs, strict=True)
    ):
        if not (layout and value.ndim and value in batch):
            continue
        axes = layout.dims[0] or compilation.uneven_inputs.get(i, layout.dims)[0]
        for loop in program.find(Loop):
            rows = value.shape[0] // loop.microbatches
            if rows % ways(axes, target.sizes) and any(worth_padding([axes], (rows,), target)):
                made = descendants(program.ops, [value])
                for inner, stack in zip(loop.sliced_inputs, loop.stacked_operands, strict=True):
                    if stack in made and inner.shape[:1] == (rows,):
                        yield inner, (axes, *((),) * (inner.ndim - 1))


def _given_parts(
    compilation: Compilation, uneven: Mapping[Value, Dims]
) -> Iterator[tuple[Dimension, int]]:
    """The counts of parts that specs, constraints and `shard_map`s ask for, without the ranks."""
    program, target = compilation.program, compilation.target
    requested = *compilation.requested_inputs, *compilation.requested_outputs
    each = zip((*program.inputs, *program.outputs), requested, strict=True)
    stated = [*uneven.items(), *((value, layout.dims) for value, layout in each if layout)]
    for op in global_ops(program, set()):
        if isinstance(op, Constraint):
            [value], dims = op.outputs, stated_dims(op, target.sizes)
            stated.append((value, worth_padding(dims, value.shape, target)))
        elif isinstance(op, ShardMap):
            layouts = [x.dims for side in manual_layouts(op, target.sizes) for x in side]
            stated += zip((*op.inputs, *op.outputs), layouts, strict=True)
    for value, dims in stated:
        for dim, axes in enumerate(Layout(dims).without(target.pipe_axis).dims):
            if axes and value.size:
                yield (value, dim), ways(axes, target.sizes)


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


class _StepPadder(Padder):
    """Pads each dimension to a multiple of its count of parts, other than in the optimizer.

    Args:
      program: The step.
      dimensions: Its counts of parts.
      uneven: As `_uneven_values` gives it.
      state: The inputs that are fed back.
    """

    def __init__(
        self,
        program: Program,
        dimensions: Dimensions,
        uneven: Mapping[Value, Dims],
        state: Collection[Value],
    ) -> None:
        super().__init__()
        self._program, self._dimensions, self._outer = program, dimensions, set(program.ops)
        self._gaps: dict[Value, Gaps] = {}
        self._axes = {(value.shape, self.gaps(value)): dims for value, dims in uneven.items()}
        self._state_shapes = {_squeezed(value) for value in state if any(self.gaps(value))}
        self._model = {op for op in program.ops if any(map(self._needs_split, op.walk()))}
        self._before_model = set(ancestors(program.ops, (), also=self._model))

    def gaps(self, value: Value) -> Gaps:
        if value not in self._gaps:
            each = ((n, -n % self._dimensions.parts(value, d)) for d, n in enumerate(value.shape))
            self._gaps[value] = tuple(Padding(n, 1, gap) if gap else None for n, gap in each)
        return self._gaps[value]

    def touches(self, op: Op) -> bool:
        return bool(self._dimensions.edges(op)) or self._searches(op) or super().touches(op)

    def pads(self, op: Op) -> bool:
        """The optimizer runs on state as it is stored, so that only a gradient has to move.

        A gradient keeps its gaps until it is complete: until it meets state, or has two readers.
        """
        long = [value for value in (*op.inputs, *op.outputs) if any(self.gaps(value))]
        is_like_state = long and all(_squeezed(value) in self._state_shapes for value in long)
        if not (is_like_state and op in self._outer) or op in self._model:
            return True
        inputs, readers = [value for value in op.inputs if value in long], self._program.consumers
        if op in self._before_model:
            return any(value in self.made for value in inputs)
        return bool(inputs) and all(x in self.made and len(readers[x]) == 1 for x in inputs)

    def _needs_split(self, op: Op) -> bool:
        """Whether `op` is part of the model, and not of an update that any layout would suit."""
        is_heavy = isinstance(op, Loop) or op.has(Trait.PRODUCT | Trait.SCATTERS)
        return is_heavy or op.name == "gather" or bool(self._dimensions.edges(op))

    def pinned(self, value: Value, form: Value, tag: Tag) -> Value:
        """Puts the axes where the user wants them, and keeps the stored layout from spreading."""
        dims = self._axes.get((value.shape, self.gaps(value)))
        if dims is None or form.shape != Padded.new(value, self.gaps(value)).value.shape:
            return form
        spec = PartitionSpec(*(axes or PartitionSpec.UNCONSTRAINED for axes in dims))
        return self.builder.add(Constraint((form,), (form.fresh(),), tag, spec=spec))[0]

    def add_primitive(self, op: Op) -> None:
        if edges := self._dimensions.edges(op):
            self._add_shifted(op, edges)
        elif self._searches(op):
            self._add_search(op)
        else:
            super().add_primitive(op)

    def _add_shifted(self, op: Op, edges: Sequence[tuple[Shift, int]]) -> None:
        rule, arrays = rule_for(op), (*op.inputs, *op.outputs)
        assert rule is not None
        others = self.agreed(op, rule)
        gaps = list(map(list, others))
        for shift, parts in edges:
            for array, dim in shift.long(parts):
                gaps[array][dim] = self.gaps(arrays[array])[dim]

        inputs = []
        for i, labels in enumerate(rule.operands):
            # A `Splice` reads no gap, but a convolution sums over features and over its kernel.
            summed = [d for d, x in enumerate(labels) if others[i][d] and x not in rule.results[0]]
            if op.has(Trait.PRODUCT):
                followers = [x.follower for x, _ in edges if isinstance(x, Window)]
                summed += [dim for array, dim in followers if array == i]
            form = self.get(op.inputs[i], tuple(gaps[i]), op.tag)
            inputs.append(self.masked(form, summed, "sum", op.tag).value)
        outputs = list(map(Padded.new, op.outputs, map(tuple, gaps[len(inputs) :])))
        rewriter = Rewriter(self.builder, op, inputs, [form.value for form in outputs])
        shifts: Any = edges
        for i, (value, form) in enumerate(zip(op.outputs, outputs, strict=True)):
            is_cut = not isinstance(edges[0][0], Window)
            result = rewriter.cut(shifts, i) if is_cut else rewriter.windows(shifts)
            self.define(value, form._replace(value=result), op.tag)

    def _searches(self, op: Op) -> bool:
        """Whether `op` is an `argmax` or an `argmin` along a long dimension that is split."""
        if op.name not in ("argmax", "argmin"):
            return False
        [x], [axis] = op.inputs, op.params["axes"]
        return 1 < self._dimensions.parts(x, axis) <= x.shape[axis] / _SHORTEST_SEARCHED

    def _add_search(self, op: Op) -> None:
        [x], [y], builder = op.inputs, op.outputs, Builder()
        builder.call(partial(first_extreme, op), [x], op.tag)
        *ops, last = builder.ops
        for value in (value for each in ops for value in each.outputs if value.ndim):
            like = x if value.ndim == x.ndim else y
            same = zip(self.gaps(like), like.shape, value.shape, strict=True)
            self._gaps[value] = tuple(gap if old == new else None for gap, old, new in same)
        for each in (*ops, last.rewired(last.inputs, [y], last.tag)):
            self.add(each)


def _squeezed(value: Value) -> tuple[int, ...]:
    return tuple(length for length in value.shape if length != 1)
