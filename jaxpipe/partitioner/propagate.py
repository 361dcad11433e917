"""Inferring the layout that each value should have, from the few that the user gave.

Axes spread along relations, forwards and backwards, in rounds. The batch goes first, so that where
a weight is sharded on the same axis (FSDP), it is the weight that gets gathered. Then come the
other layouts that were given, and then the pipe axis within spanning chunks. Last come the axes
that only split state while it is not in use: the pipe axis and ZeRO's.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from jaxpipe.frontend.specs import constrained_dims
from jaxpipe.ir.layout import Axes, Dims, Layout, Sizes, ways
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.ops import Constraint, JoinStack, Scan, ShardMap, SplitStack
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.partitioner.manual import manual_layouts
from jaxpipe.partitioner.relations import Relation, alike, find_relations
from jaxpipe.sharding.rule import Factor


@dataclass(frozen=True)
class Requests:
    """What is asked of a program's layouts.

    Attributes:
      given: The layouts of some inputs and outputs.
      successors: For some outputs, by position, the input that they will be fed back as.
      batch: The inputs that hold the batch.
      split_at_rest: The inputs to split over the pipe axis.
    """

    given: Mapping[Value, Layout]
    batch: Collection[Value]
    pipe_axis: str | None
    successors: Mapping[int, Value] = field(default_factory=dict)
    split_at_rest: Sequence[Value] = ()
    zero_axis: str | None = None


@dataclass(frozen=True)
class Inferred:
    """The layouts that partitioning aims for.

    Attributes:
      dims: The axes on each dimension, for the values that are sharded.
      weights: The inputs other than the batch, and what cheap ops make of them alone.
      batch_axes: The axes that split the batch.
    """

    dims: Mapping[Value, Dims]
    weights: Collection[Value]
    batch_axes: Collection[str]

    def layout(self, value: Value) -> Layout:
        dims = self.dims.get(value)
        return Layout(dims) if dims else Layout.replicated(value.ndim)


def propagate(program: Program, requests: Requests, sizes: Sizes) -> Inferred:
    """Infers a layout for every value of `program`, in the rounds that this module describes."""
    pins = dict(_pins(program, sizes, requests.pipe_axis))
    given = {value: layout.dims for value, layout in requests.given.items()}
    stacks = [op.inputs[0] for op in program.ops if isinstance(op, SplitStack)]
    seeds = [*given.values(), *(dims for dims, _ in pins.values())]
    spanning = [loop for loop in program.find(Loop) if loop.split_lengths]
    if not any([*map(any, seeds), stacks, spanning, requests.split_at_rest, requests.zero_axis]):
        return Inferred({}, (), ())

    relations = list(dict.fromkeys(find_relations(program)))  # Ops may share a body.
    relations += [
        alike(program.outputs[i], value, None, True) for i, value in requests.successors.items()
    ]
    weights = _weights(program, relations, requests.batch)
    spread = _Spread(sizes, weights, relations)
    spread.dims |= {value: dims for value, (dims, _) in pins.items() if any(dims)}
    closed = {value: dims for value, (_, dims) in pins.items()}
    closed |= {value: range(value.ndim) for value in given}
    others = set(sizes) - {requests.pipe_axis}

    spread.dims |= {value: given[value] for value in requests.batch if value in given}
    batch_axes = {a for v in requests.batch for axes in given.get(v, ()) for a in axes} & others
    spread.run(relations, batch_axes, closed)
    model = _read_by_model(relations, weights, spread.dims)
    spread.dims |= given
    # Cheap ops go first, so that a gradient has its weight's layout before the product that makes
    # the gradient offers another.
    spread.run([relation for relation in relations if relation.is_cheap], others, closed)
    spread.run(relations, others, closed)

    # Outside the loops, state may be split further while it is at rest: not in use by the model.
    resting = [relation for relation in relations if relation.outer and relation.is_cheap]
    if pipe := requests.pipe_axis:
        whole_mesh = [
            relation for relation in resting if relation.op is None or _is_whole_mesh(relation.op)
        ]
        on_one_rank = {v for op in program.ops if op.tag.rank is not None for v in op.outputs}
        fixed = {value: range(value.ndim) for value in (*on_one_rank, *requests.batch)}
        for loop in spanning:
            _span(spread, loop, relations, pipe, batch_axes, fixed)
        for value in stacks:
            spread.add(value, pipe, [0])
        spread.run(whole_mesh, {pipe}, fixed)
        for value in requests.split_at_rest:
            spread.add(value, pipe, range(value.ndim)[::-1])
        spread.run(whole_mesh, {pipe}, fixed)
    if zero := requests.zero_axis:
        state = [value for value in requests.successors.values() if value not in model]
        for value in state:
            # The longest dimension first: a stack's first one is cut between chunks.
            spread.add(
                value, zero, sorted(range(value.ndim), key=value.shape.__getitem__, reverse=True)
            )
        fixed = {value: range(value.ndim) for value in (*program.inputs, *model)}
        spread.run(resting, {zero}, fixed)
    return Inferred({v: dims for v, dims in spread.dims.items() if any(dims)}, weights, batch_axes)


def _span(
    spread: "_Spread",
    loop: Loop,
    relations: Sequence[Relation],
    pipe: str,
    batch_axes: Collection[str],
    fixed: Mapping[Value, Collection[int]],
) -> None:
    """Spreads `pipe` from the weights and gradients of a loop's spanning chunks.

    The pipe axis goes before the batch's on a dimension, so that FSDP can gather those alone.
    """
    body = loop.body
    lengths: dict[int | None, int] = dict(zip(loop.spanning, loop.split_lengths, strict=True))
    seeds = [(value, op) for value in loop.shared_inputs for op in body.consumers[value]]
    seeds += [(op.outputs[0], op) for op in loop.results[loop.first_gradient :]]
    for value, op in seeds:
        dims = list(spread.dims.get(value, ((),) * value.ndim))
        found = [dim for dim, n in enumerate(value.shape) if n == lengths.get(op.tag.chunk)]
        if found and not any(pipe in axes for axes in dims):
            held = dims[found[-1]]
            dims[found[-1]] = tuple(sorted((*held, pipe), key=lambda axis: axis in batch_axes))
            if lengths[op.tag.chunk] % ways(dims[found[-1]], spread.sizes) == 0:
                spread.dims[value] = tuple(dims)

    ops = set(_with_scanned(op for op in body.ops if op.tag.chunk in lengths))
    whole = {value: range(value.ndim) for value in body.inputs}
    spread.run([relation for relation in relations if relation.op in ops], {pipe}, whole)
    # From there it spreads out of the loop, to the weights and their gradients, but not back in.
    whole |= {value: range(value.ndim) for value in (*body.outputs, *loop.stacked_operands)}
    spread.run(
        [relation for relation in relations if relation.op is loop], {pipe}, {**whole, **fixed}
    )


def _with_scanned(ops: Iterable[Op]) -> Iterator[Op]:
    """`ops`, and the ops in the bodies of those that are scans."""
    for op in ops:
        yield op
        if isinstance(op, Scan):
            yield from _with_scanned(op.body.ops)


class _Spread:
    """The axes on each value's dimensions. They only ever grow."""

    def __init__(
        self, sizes: Sizes, weights: Collection[Value], relations: Sequence[Relation]
    ) -> None:
        self.sizes, self.weights = sizes, weights
        self.touching: dict[Value, list[Relation]] = {}
        for relation in relations:
            for value, _ in (*relation.operands, *relation.results):
                self.touching.setdefault(value, []).append(relation)
        self.dims: dict[Value, Dims] = {}

    def run(
        self,
        relations: Sequence[Relation],
        axes: Collection[str],
        closed: Mapping[Value, Collection[int]],
    ) -> None:
        """Spreads `axes` as far as they go, but not into the `closed` dimensions of values."""
        touching, given = self.touching, set(relations)
        due = given & {
            relation
            for value, dims in self.dims.items()
            if any(axis in axes for held in dims for axis in held)
            for relation in touching.get(value, ())
        }
        while due:
            for relation in (*relations, *reversed(relations)):
                if relation in due:
                    for value in self._step(relation, axes, closed):
                        due.update(given.intersection(touching[value]))
                    due.remove(relation)

    def add(self, value: Value, axis: str, order: Iterable[int]) -> None:
        """Puts `axis` on the first dimension that it divides, if possible one not yet split."""
        dims = self.dims.get(value, ((),) * value.ndim)
        if any(axis in axes for axes in dims):
            return
        for dim in sorted(order, key=lambda dim: bool(dims[dim])):
            if value.shape[dim] % ways((*dims[dim], axis), self.sizes) == 0:
                self.dims[value] = (*dims[:dim], (*dims[dim], axis), *dims[dim + 1 :])
                return

    def _step(
        self, relation: Relation, allowed: Collection[str], closed: Mapping[Value, Collection[int]]
    ) -> list[Value]:
        """Makes the values of `relation` agree where they can, and returns those that changed."""
        (first, labels), *others = *relation.results, *relation.operands
        dims = self.dims.get(first)
        if all(not x or (x == labels and self.dims.get(value) == dims) for value, x in others):
            return []  # This is the usual case: an elementwise op whose arrays agree already.

        # Where an axis could go two ways, results decide, and then weights.
        arrays = [
            *relation.results,
            *sorted(relation.operands, key=lambda x: x[0] not in self.weights),
        ]
        split: dict[Factor, Axes] = {}
        for value, factors in arrays:
            for axes, factor in zip(self.dims.get(value, ()), factors, strict=False):
                if factor is not None and axes:
                    taken = [axis for held in split.values() for axis in held]
                    held = split.get(factor, ())
                    split[factor] = self._extend(
                        held, axes, taken, relation.lengths[factor], self.sizes
                    )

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
    """Whether `op` runs on all ranks, so that the pipe axis may spread through it."""
    return op.tag.rank is None and not isinstance(op, SplitStack | JoinStack)


def _pins(
    program: Program, sizes: Sizes, pipe_axis: str | None
) -> Iterable[tuple[Value, tuple[Dims, Collection[int]]]]:
    """The values whose layouts the step itself states, with the dimensions that it states."""
    for top in program.ops:
        excluded_axis = pipe_axis if isinstance(top, Loop) or top.tag.rank is not None else None
        for op in top.walk() if not isinstance(top, ShardMap) else [top]:
            if isinstance(op, ShardMap):
                operands, results = manual_layouts(op, sizes)
                for value, layout in zip(op.inputs, operands, strict=True):
                    yield value, (layout.dims, ())
                for value, layout in zip(op.outputs, results, strict=True):
                    yield value, (layout.dims, range(value.ndim))
            elif isinstance(op, Constraint):
                yield op.outputs[0], constrained_dims(op, sizes, excluded_axis)


def _weights(
    program: Program, relations: Sequence[Relation], batch: Collection[Value]
) -> set[Value]:
    """The inputs other than the batch, and what cheap ops make of those alone."""
    found = {value for value in program.inputs if value not in batch}
    found.update(value for loop in program.find(Loop) for value in loop.shared_inputs)
    for relation in relations:
        arrays = [value for value, _ in relation.operands if value.ndim]
        if arrays and relation.is_cheap and found.issuperset(arrays):
            found.update(value for value, _ in relation.results)
    return found


def _read_by_model(
    relations: Sequence[Relation], weights: Collection[Value], batch: Collection[Value]
) -> set[Value]:
    """The weights that meet the batch. Other state is the optimizer's."""
    found: set[Value] = set()
    for relation in reversed(relations):
        enters_loop = isinstance(relation.op, Loop)
        if relation.op and (
            enters_loop or any(v in batch or v in found for v, _ in relation.results)
        ):
            found.update(value for value, _ in relation.operands if value in weights)
    return found
