"""The propagate pass: the layout that each value should have, from the few that the user gave.

Axes spread along ties, forwards and backwards, in rounds. The batch goes first, so that where a
weight is sharded on the same axis (FSDP), it is the weight that gets gathered. Then comes the
rest. Last come the axes that only split state at rest: the pipe axis and ZeRO's.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from jax.sharding import PartitionSpec

from jaxpipe.errors import JaxpipeError, located
from jaxpipe.ir import loop as loops
from jaxpipe.ir.layout import Axes, Layout, Sizes, ways
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.trace import LOOP
from jaxpipe.sharding import manual
from jaxpipe.sharding.rule import Factor
from jaxpipe.sharding.specs import spec_axes
from jaxpipe.sharding.ties import Tie, alike, find_ties

Dims = tuple[Axes, ...]


@dataclass(frozen=True)
class Wishes:
    """What is asked of a program's layouts.

    Attributes:
      given: The layouts of some inputs and outputs.
      successors: For some outputs, by position, the input that they will be fed back as.
      batch: The inputs that hold the batch.
      at_rest: The inputs to split over the pipe axis.
    """

    given: Mapping[Value, Layout]
    successors: Mapping[int, Value]
    batch: Collection[Value]
    at_rest: Sequence[Value]
    pipe_axis: str | None
    zero_axis: str | None


@dataclass(frozen=True)
class Hints:
    """The layouts that partitioning aims for.

    Attributes:
      dims: Of the values that are sharded.
      weights: The values that are a weight, in some form.
      batch_axes: The axes that split the batch.
    """

    dims: Mapping[Value, Dims]
    weights: Collection[Value]
    batch_axes: Collection[str]

    def layout(self, value: Value) -> Layout:
        dims = self.dims.get(value)
        return Layout(dims) if dims else Layout.replicated(value.ndim)


def propagate(program: Program, wishes: Wishes, sizes: Sizes) -> Hints:
    pins = dict(_pins(program, sizes, wishes.pipe_axis))
    given = {value: layout.dims for value, layout in wishes.given.items()}
    dealt = [op.inputs[0] for op in program.ops if op.name == "deal"]
    seeds = [*given.values(), *(dims for dims, _ in pins.values())]
    if not (any(map(any, seeds)) or dealt or wishes.at_rest or wishes.zero_axis):
        return Hints({}, (), ())

    ties = list(find_ties(program))
    ties += [alike(program.outputs[i], value, None, True) for i, value in wishes.successors.items()]
    weights = _weights(program, ties, wishes.batch)
    spread = _Spread(sizes, weights)
    spread.dims |= {value: dims for value, (dims, _) in pins.items() if any(dims)}
    closed = {value: dims for value, (_, dims) in pins.items()}
    closed |= {value: range(value.ndim) for value in given}
    others = set(sizes) - {wishes.pipe_axis}

    spread.dims |= {value: given[value] for value in wishes.batch if value in given}
    batch_axes = {a for v in wishes.batch for axes in given.get(v, ()) for a in axes} & others
    spread.run(ties, batch_axes, closed)
    model = _read_by_model(ties, weights, spread.dims)
    spread.dims |= given
    # So that a gradient has its weight's layout before the product that makes it offers another.
    spread.run([tie for tie in ties if tie.is_light], others, closed)
    spread.run(ties, others, closed)

    resting = [tie for tie in ties if tie.outer and tie.is_light]
    if pipe := wishes.pipe_axis:
        whole_mesh = [tie for tie in resting if tie.op is None or _is_whole_mesh(tie.op)]
        on_stage = {v for op in program.ops if op.tag.rank is not None for v in op.outputs}
        fixed = {value: range(value.ndim) for value in (*on_stage, *wishes.batch)}
        for value in dealt:
            spread.add(value, pipe, [0])
        spread.run(whole_mesh, {pipe}, fixed)
        for value in wishes.at_rest:
            spread.add(value, pipe, range(value.ndim)[::-1])
        spread.run(whole_mesh, {pipe}, fixed)
    if zero := wishes.zero_axis:
        state = [value for value in wishes.successors.values() if value not in model]
        for value in state:
            # The longest dimension first: a stack's first one is cut between chunks.
            spread.add(
                value, zero, sorted(range(value.ndim), key=value.shape.__getitem__, reverse=True)
            )
        fixed = {value: range(value.ndim) for value in (*program.inputs, *model)}
        spread.run(resting, {zero}, fixed)
    return Hints({v: dims for v, dims in spread.dims.items() if any(dims)}, weights, batch_axes)


class _Spread:
    """The axes on each value's dimensions. They only ever grow."""

    def __init__(self, sizes: Sizes, weights: Collection[Value]) -> None:
        self.sizes, self.weights = sizes, weights
        self.dims: dict[Value, Dims] = {}

    def run(
        self, ties: Sequence[Tie], axes: Collection[str], closed: Mapping[Value, Collection[int]]
    ) -> None:
        """Spreads `axes` as far as they go, but not into the `closed` dimensions of values."""
        touching: dict[Value, list[Tie]] = {}
        for tie in ties:
            for value, _ in (*tie.operands, *tie.results):
                touching.setdefault(value, []).append(tie)
        due = {
            tie
            for value, dims in self.dims.items()
            if any(axis in axes for held in dims for axis in held)
            for tie in touching.get(value, ())
        }
        while due:
            for tie in (*ties, *reversed(ties)):
                if tie in due:
                    for value in self._step(tie, axes, closed):
                        due.update(touching[value])
                    due.remove(tie)

    def add(self, value: Value, axis: str, order: Iterable[int]) -> None:
        """Puts `axis` on the first dimension that it divides, if possible one that is whole."""
        dims = self.dims.get(value, ((),) * value.ndim)
        if any(axis in axes for axes in dims):
            return
        for dim in sorted(order, key=lambda dim: bool(dims[dim])):
            if value.shape[dim] % ways((*dims[dim], axis), self.sizes) == 0:
                self.dims[value] = (*dims[:dim], (*dims[dim], axis), *dims[dim + 1 :])
                return

    def _step(
        self, tie: Tie, allowed: Collection[str], closed: Mapping[Value, Collection[int]]
    ) -> list[Value]:
        """Makes the values of `tie` agree where they can, and returns those that changed."""
        # Where an axis could go two ways, results decide, and then weights.
        arrays = [*tie.results, *sorted(tie.operands, key=lambda x: x[0] not in self.weights)]
        split: dict[Factor, Axes] = {}
        for value, factors in arrays:
            for axes, factor in zip(self.dims.get(value, ()), factors, strict=False):
                if factor is not None and axes:
                    taken = [axis for held in split.values() for axis in held]
                    held = split.get(factor, ())
                    split[factor] = self._extend(held, axes, taken, tie.lengths[factor], self.sizes)

        changed = []
        for value, factors in arrays:
            old = self.dims.get(value, ((),) * value.ndim)
            new = list(old)
            for dim, factor in enumerate(factors):
                if factor in split and dim not in closed.get(value, ()):
                    taken = [axis for held in new for axis in held]
                    new[dim] = self._extend(new[dim], split[factor], taken, 0, allowed)
            if tuple(new) != old:
                self.dims[value] = tuple(new)
                changed.append(value)
        return changed

    def _extend(
        self, held: Axes, axes: Axes, taken: Collection[str], length: int, allowed: Collection[str]
    ) -> Axes:
        """`held`, continued as `axes` for as long as those are free and divide `length`."""
        if axes[: len(held)] != held:
            return held
        for axis in axes[len(held) :]:
            if axis in taken or axis not in allowed or length % ways((*held, axis), self.sizes):
                break
            held += (axis,)
        return held


def _is_whole_mesh(op: Op) -> bool:
    return op.tag.rank is None and op.name not in ("deal", "collect")


def _pins(
    program: Program, sizes: Sizes, pipe_axis: str | None
) -> Iterable[tuple[Value, tuple[Dims, Collection[int]]]]:
    """The values whose layouts the step itself states, with the dimensions that it states."""
    for top in program.ops:
        barred = pipe_axis if top.name == LOOP or top.tag.rank is not None else None
        for op in top.walk() if top.name != "shard_map" else [top]:
            if op.name == "shard_map":
                operands, results = manual.layouts(op, sizes)
                for value, layout in zip(op.inputs, operands, strict=True):
                    yield value, (layout.dims, ())
                for value, layout in zip(op.outputs, results, strict=True):
                    yield value, (layout.dims, range(value.ndim))
            elif op.name == "sharding_constraint":
                yield op.outputs[0], _constraint(op, sizes, barred)


def pinned(program: Program, value: Value, sizes: Sizes) -> Layout | None:
    """The layout of `value`, if it comes straight from a constraint on all of its dimensions."""
    op = program.producers.get(value)
    if op is None or op.name != "sharding_constraint":
        return None
    dims, stated = _constraint(op, sizes, None)
    return Layout(dims) if len(stated) == value.ndim else None


def _constraint(op: Op, sizes: Sizes, barred: str | None) -> tuple[Dims, Collection[int]]:
    spec, shape = op.params["spec"], op.outputs[0].shape
    try:
        layout = Layout(spec_axes(spec, len(shape), sizes, "a value")).without(barred)
    except JaxpipeError as error:
        raise JaxpipeError(located(str(error), op.tag.where)) from None
    each = zip(layout.dims, shape, strict=True)
    dims = tuple(() if length % ways(axes, sizes) else axes for axes, length in each)
    free = {dim for dim, entry in enumerate(spec) if entry is PartitionSpec.UNCONSTRAINED}
    return dims, set(range(len(shape))) - free


def _weights(program: Program, ties: Sequence[Tie], batch: Collection[Value]) -> set[Value]:
    found = {value for value in program.inputs if value not in batch}
    found.update(value for loop in loops.loops(program) for value in loops.whole_inputs(loop))
    for tie in ties:
        arrays = [value for value, _ in tie.operands if value.ndim]
        if arrays and tie.is_light and found.issuperset(arrays):
            found.update(value for value, _ in tie.results)
    return found


def _read_by_model(
    ties: Sequence[Tie], weights: Collection[Value], batch: Collection[Value]
) -> set[Value]:
    """The weights that meet the batch. Other state is the optimizer's."""
    found: set[Value] = set()
    for tie in reversed(ties):
        enters_loop = tie.op is not None and tie.op.name == LOOP
        if tie.op and (enters_loop or any(v in batch or v in found for v, _ in tie.results)):
            found.update(value for value, _ in tie.operands if value in weights)
    return found
