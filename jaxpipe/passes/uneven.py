"""Decides which dimensions of a step to pad for the user's axes, and which ops exchange halos.

A vocabulary of 50,257 on `model=4` gets a gap of 3 entries in the head, the logits and the head's
gradient. The optimizer works on the head as it is stored, without one.

The pad pass applies this to the whole step. Before that, the cut applies it to a copy of a loop,
only to time it.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from jax.sharding import PartitionSpec

from jaxpipe.frontend.specs import stated_dims, worth_padding
from jaxpipe.ir.layout import Axes, Dims, Layout, ways
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.ops import Constraint, ShardMap
from jaxpipe.ir.program import Op, Program, Tag, Value
from jaxpipe.ir.rewrite import Builder, ancestors, descendants
from jaxpipe.ir.traits import Trait
from jaxpipe.partitioner.dimensions import Dimension, Dimensions, global_ops
from jaxpipe.partitioner.gaps import Gaps, Padded, Padder, Padding, first_extreme
from jaxpipe.partitioner.manual import manual_layouts
from jaxpipe.partitioner.shifts import HaloRewriter, Shift, Window
from jaxpipe.passes.compilation import Compilation
from jaxpipe.rolling.stacks import Regrouping, is_update, rolled_stacks
from jaxpipe.sharding.rules import rule_for

_SHORTEST_SEARCHED = 8
"""With fewer entries on a device, gathering them for an `argmax` beats two all-reduces."""


def padder_for(
    compilation: Compilation, program: Program, batch: Collection[Value]
) -> Padder | None:
    """What rewrites `program`, or None if it can stay as it is.

    Args:
      compilation: Has the user's requests.
      program: That of `compilation`, or a part of it with the same inputs.
      batch: The inputs that hold the batch.
    """
    step = compilation.program
    uneven = {step.inputs[i]: dims for i, dims in compilation.uneven_inputs.items()}
    uneven |= {step.outputs[i]: dims for i, dims in compilation.uneven_outputs.items()}
    uneven |= dict(_uneven_microbatches(compilation, program, batch))
    if not (given := list(_given_parts(compilation, program, uneven))):
        return None
    state = [step.inputs[i] for i in compilation.successors.values()]
    padder = _StepPadder(program, Dimensions(program, given), uneven, state)
    return padder if any(map(padder.touches, program.ops)) else None


def _uneven_microbatches(
    compilation: Compilation, program: Program, batch: Collection[Value]
) -> Iterator[tuple[Value, Dims]]:
    """The axes that split the batch's rows are wanted on a micro-batch's too."""
    target = compilation.target
    for i, layout in enumerate(compilation.requested_inputs):
        value = program.inputs[i]
        if not (layout and value.ndim and value in batch):
            continue
        dim = compilation.batch.get(value, 0)
        axes = layout.dims[dim] or compilation.uneven_inputs.get(i, layout.dims)[dim]
        for loop in program.find(Loop):
            rows = value.shape[dim] // loop.microbatches
            if rows % ways(axes, target.sizes) and any(worth_padding([axes], (rows,), target)):
                yield from _slices_of(program, loop, (value, dim), axes)


def _slices_of(
    program: Program, loop: Loop, rows: Dimension, axes: Axes
) -> Iterator[tuple[Value, Dims]]:
    """The micro-batches that `loop` takes of an input's `rows`, each with `axes` on its own."""
    value, dim = rows
    length, made = value.shape[dim] // loop.microbatches, descendants(program.ops, [value])
    at = dim + 1 if dim else 0  # Unless the rows come first, a dimension of blocks precedes them.
    for inner, stack in zip(loop.sliced_inputs, loop.stacked_operands, strict=True):
        if stack in made and inner.shape[at : at + 1] == (length,):
            yield inner, _only_on(at, axes, inner)
            if dim:  # The gap is made before the micro-batches move to the front.
                before = program.producers[stack].inputs[0]
                yield before, _only_on(at + 1, axes, before)


def _only_on(dim: int, axes: Axes, value: Value) -> Dims:
    return tuple(axes if d == dim else () for d in range(value.ndim))


def _given_parts(
    compilation: Compilation, program: Program, uneven: Mapping[Value, Dims]
) -> Iterator[tuple[Dimension, int]]:
    """The counts of parts that specs, constraints and `shard_map`s ask for, without the ranks."""
    step, target = compilation.program, compilation.target
    requested = *compilation.requested_inputs, *compilation.requested_outputs
    each = zip((*step.inputs, *step.outputs), requested, strict=True)
    stated = [*uneven.items(), *((value, layout.dims) for value, layout in each if layout)]
    for op in global_ops(program):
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


class _StepPadder(Padder):
    """Pads each dimension to a multiple of its count of parts, other than in the optimizer.

    Args:
      program: The step.
      dimensions: Its counts of parts.
      uneven: For some values, the axes that are wanted on dimensions that they don't divide.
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
        self.stacks = rolled_stacks(program)
        for stack in self.stacks:
            if dims := self._axes.get((stack.shape[1:], self.gaps(stack)[1:])):
                self._axes.setdefault((stack.shape, self.gaps(stack)), ((), *dims))
        self._state_shapes = {_squeezed(value) for value in state if any(self.gaps(value))}
        self._model = {op for op in program.ops if any(map(self._needs_split, op.walk()))}
        self._before_model = set(ancestors(program.ops, (), also=self._model))

    def gaps(self, value: Value) -> Gaps:
        if value not in self._gaps:
            gaps = []
            for dim, length in enumerate(value.shape):
                gap = -length % self._dimensions.parts(value, dim)
                gaps.append(Padding(length, 1, gap) if gap else None)
            self._gaps[value] = tuple(gaps)
        return self._gaps[value]

    def touches(self, op: Op) -> bool:
        return bool(self._dimensions.halos(op)) or self._searches(op) or super().touches(op)

    def pads(self, op: Op) -> bool:
        """The optimizer runs on state as it is stored, so that only a gradient has to move.

        A gradient keeps its gaps until it is complete: until it meets state, or has two readers.
        """
        if self._only_updates(op):
            return False
        long = [value for value in (*op.inputs, *op.outputs) if any(self.gaps(value))]
        is_like_state = long and all(_squeezed(value) in self._state_shapes for value in long)
        if not (is_like_state and op in self._outer) or op in self._model:
            return True
        inputs, readers = [value for value in op.inputs if value in long], self._program.consumers
        if op in self._before_model:
            return any(value in self.made for value in inputs)
        return bool(inputs) and all(x in self.made and len(readers[x]) == 1 for x in inputs)

    def _only_updates(self, op: Op) -> bool:
        """Whether `op` is a rolled optimizer's, or stacks or unstacks its state."""
        if op not in self._outer or op in self._before_model:
            return False
        is_stored = self.made.keys().isdisjoint(op.inputs)
        return is_update(op) or (isinstance(op, Regrouping) and is_stored)

    def _needs_split(self, op: Op) -> bool:
        """Whether `op` is part of the model, and not of an update that any layout would suit."""
        is_heavy = isinstance(op, Loop) or op.has(Trait.PRODUCT | Trait.SCATTERS)
        return is_heavy or op.name == "gather" or bool(self._dimensions.halos(op))

    def pinned(self, value: Value, form: Value, tag: Tag) -> Value:
        """Puts the axes where the user wants them, and keeps the stored layout from spreading."""
        dims = self._axes.get((value.shape, self.gaps(value)))
        if dims is None or form.shape != Padded.new(value, self.gaps(value)).value.shape:
            return form
        spec = PartitionSpec(*(axes or PartitionSpec.UNCONSTRAINED for axes in dims))
        return self.builder.add(Constraint((form,), (form.fresh(),), tag, spec=spec))[0]

    def add_primitive(self, op: Op) -> None:
        if halos := self._dimensions.halos(op):
            self._add_shifted(op, halos)
        elif self._searches(op):
            self._add_search(op)
        else:
            super().add_primitive(op)

    def _add_shifted(self, op: Op, halos: Sequence[tuple[Shift, int]]) -> None:
        rule, arrays = rule_for(op), (*op.inputs, *op.outputs)
        assert rule is not None
        others = self.agreed(op, rule)
        gaps = list(map(list, others))
        for shift, parts in halos:
            for array, dim in shift.long(parts):
                gaps[array][dim] = self.gaps(arrays[array])[dim]

        inputs = []
        for i, labels in enumerate(rule.operands):
            # A `Splice` reads no gap, but a convolution sums over features and over its kernel.
            summed = [d for d, x in enumerate(labels) if others[i][d] and x not in rule.results[0]]
            if op.has(Trait.PRODUCT):
                followers = [x.follower for x, _ in halos if isinstance(x, Window)]
                summed += [dim for array, dim in followers if array == i]
            form = self.get(op.inputs[i], tuple(gaps[i]), op.tag)
            inputs.append(self.masked(form, summed, "sum", op.tag).value)
        outputs = list(map(Padded.new, op.outputs, map(tuple, gaps[len(inputs) :])))
        rewriter = HaloRewriter(self.builder, op, inputs, [form.value for form in outputs])
        shifts: Any = halos  # An op's are all of one class.
        has_windows = isinstance(halos[0][0], Window)
        for i, (value, form) in enumerate(zip(op.outputs, outputs, strict=True)):
            result = rewriter.windows(shifts) if has_windows else rewriter.moved(shifts, i)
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
