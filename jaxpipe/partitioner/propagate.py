"""Inferring the layout that each value should have, from the few that the user gave.

Axes spread along relations, forwards and backwards, in rounds. The batch goes first, so that where
a weight is sharded on the same axis (FSDP), it is the weight that gets gathered. Then come the
other layouts that were given, and then the pipe axis within spanning chunks. Last come the axes
that only split state while it is not in use: the pipe axis, FSDP's and ZeRO's.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from jaxpipe.frontend.specs import constrained_dims
from jaxpipe.ir.layout import Axes, Dims, Layout, Sizes, ways
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.ops import Constraint, JoinStack, Scan, ShardMap, SplitStack
from jaxpipe.ir.parts import refined, refined_dims, with_parts
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.weights import is_weight
from jaxpipe.partitioner.manual import manual_layouts
from jaxpipe.partitioner.own_layers import outside_loops, split_by_layers
from jaxpipe.partitioner.relations import Relation, alike, find_relations
from jaxpipe.partitioner.spread import Closed, Spread, closing
from jaxpipe.sharding.reshapes import blocked, is_plain_reshape
from jaxpipe.sharding.rule import Split


@dataclass(frozen=True)
class Requests:
    """What is asked of a program's layouts.

    Attributes:
      given: The layouts of some inputs and outputs.
      successors: For some outputs, by position, the input that they will be fed back as.
      batch: The inputs that hold the batch.
      split_at_rest: The inputs to split over the pipe axis.
      zero_axes: The axes over which to split optimizer state.
      fsdp_axes: The axes over which to split the model's weights.
      gathers_once: Whether those weights are gathered before any loop or scan that reads them.
    """

    given: Mapping[Value, Layout]
    batch: Collection[Value]
    pipe_axis: str | None
    successors: Mapping[int, Value] = field(default_factory=dict)
    split_at_rest: Sequence[Value] = ()
    zero_axes: Axes = ()
    fsdp_axes: Axes = ()
    gathers_once: bool = False


@dataclass(frozen=True)
class Inferred:
    """The layouts that partitioning aims for.

    Attributes:
      sizes: The mesh's axes, with parts in place of those that some dimension is too short for.
      dims: The axes on each dimension, for the values that are sharded.
      weights: The inputs other than the batch, and what cheap ops make of them alone.
      batch_axes: The axes that split the batch.
      fsdp_axes: The axes that split weights only to save memory, so that each use gathers them.
      at_rest: The axes that split some values only until a loop or a scan reads them.
      hoisted: The inputs of loops and scans whose operands are resharded before those start.
      splits: How to split some ops. The solver decides for the others.
    """

    sizes: Sizes
    dims: Mapping[Value, Dims]
    weights: Collection[Value]
    batch_axes: Collection[str] = ()
    fsdp_axes: Collection[str] = ()
    at_rest: Collection[str] = ()
    hoisted: Collection[Value] = ()
    splits: Mapping[Op, Split] = field(default_factory=dict)

    def layout(self, value: Value) -> Layout:
        dims = self.dims.get(value)
        return Layout(dims) if dims else Layout.replicated(value.ndim)


def propagate(program: Program, requests: Requests, mesh: Sizes) -> Inferred:
    """Infers a layout for every value of `program`, in the rounds that this module describes."""
    pins = dict(_pins(program, mesh, requests.pipe_axis))
    given = {value: layout.dims for value, layout in requests.given.items()}
    stacks = [op.inputs[0] for op in program.ops if isinstance(op, SplitStack)]
    seeds = [*given.values(), *(dims for dims, _ in pins.values())]
    spanning = [loop for loop in program.find(Loop) if loop.split_lengths]
    at_rest = requests.split_at_rest, requests.zero_axes, requests.fsdp_axes
    if not any([*map(any, seeds), stacks, spanning, *at_rest]):
        return Inferred(mesh, {}, ())

    relations = list(dict.fromkeys(find_relations(program)))  # Ops may share a body.
    relations += [
        alike(program.outputs[i], value, None, True) for i, value in requests.successors.items()
    ]
    weights = _weights(program, relations, requests.batch)
    by_rows = {a for v in requests.batch for axes in given.get(v, ()) for a in axes}
    sizes = mesh
    while True:
        spread = Spread(sizes, weights, relations)
        batch_axes = set(refined(by_rows - {requests.pipe_axis}, sizes))
        activations = _spread_given(spread, relations, given, pins, requests, batch_axes)
        wanted = (x for x in _parts_wanted(spread, relations) if x[0] != requests.pipe_axis)
        if (cut := next(wanted, None)) is None:
            break
        sizes = with_parts(sizes, *cut)
    model = _read_by_model(relations, weights, activations)

    # Outside the loops, state may be split further while it is at rest: not in use by the model.
    resting = [relation for relation in relations if relation.outer and relation.is_cheap]
    if pipe := requests.pipe_axis:
        whole_mesh = [
            relation for relation in resting if relation.op is None or _is_whole_mesh(relation.op)
        ]
        on_one_rank = {v for op in program.ops if op.tag.rank is not None for v in op.outputs}
        fixed = closing([*on_one_rank, *requests.batch])
        for loop in spanning:
            _span(spread, loop, relations, pipe, batch_axes, fixed)
        for value in stacks:
            spread.add(value, (pipe,), [0])
        # A rank's own layers stay on it through any op of the optimizer.
        updating = outside_loops(program, relations) if stacks else whole_mesh
        spread.run(updating, {pipe}, fixed)
        for value in requests.split_at_rest:
            spread.add(value, (pipe,), range(value.ndim)[::-1])
        spread.run(whole_mesh, {pipe}, fixed)
        split_by_layers(spread, program, updating, pipe, fixed)

    fsdp, zero = refined(requests.fsdp_axes, sizes), refined(requests.zero_axes, sizes)
    state = requests.successors.values()
    if fsdp:
        for value in (v for v in program.inputs if v in model or v in state):
            spread.add(value, fsdp if is_weight(value) else (), _longest_first(value))
        cheap = [relation for relation in relations if relation.is_cheap]
        fixed = closing([*program.inputs, *activations.difference(weights)])
        spread.run(resting if requests.gathers_once else cheap, fsdp, fixed)
    if zero:
        for value in (value for value in state if value not in model):
            spread.add(value, zero, _longest_first(value))
        spread.run(resting, zero, closing([*program.inputs, *model]))
    dims = {value: dims for value, dims in spread.dims.items() if any(dims)}
    in_each_use = batch_axes.difference(fsdp) if requests.gathers_once else batch_axes.union(fsdp)
    return Inferred(sizes, dims, weights, batch_axes, in_each_use, at_rest=zero)


def _spread_given(
    spread: Spread,
    relations: Sequence[Relation],
    given: Mapping[Value, Dims],
    pins: Mapping[Value, tuple[Dims, Collection[int]]],
    requests: Requests,
    batch_axes: Collection[str],
) -> set[Value]:
    """Spreads the layouts that the user states. Returns the values that the batch's round split."""
    sizes = spread.sizes
    given = {value: refined_dims(dims, sizes) for value, dims in given.items()}
    spread.dims |= {v: refined_dims(dims, sizes) for v, (dims, _) in pins.items() if any(dims)}
    closed = {value: dims for value, (_, dims) in pins.items()} | closing(given)
    spread.dims |= {value: given[value] for value in requests.batch if value in given}
    spread.run(relations, batch_axes, closed, larger_first=True)
    spread.run(relations, batch_axes, closed)
    activations = set(spread.dims)
    spread.dims |= given
    # Cheap ops go first, so that a gradient has its weight's layout before the product that makes
    # the gradient offers another.
    others = set(sizes) - {requests.pipe_axis}
    cheap = [relation for relation in relations if relation.is_cheap]
    spread.run(cheap, others, closed, larger_first=True)
    spread.run(relations, others, closed, larger_first=True)
    return activations


def _parts_wanted(spread: Spread, relations: Sequence[Relation]) -> Iterator[tuple[str, int]]:
    """The axes that a reshape of activations stops, with the size of the part that would pass."""
    for relation in (relation for relation in relations if is_plain_reshape(relation.op)):
        pair = [value for value, _ in (*relation.operands, *relation.results)]
        for source, target in () if pair[0] in spread.weights else (pair, pair[::-1]):
            dims = spread.dims.get(source, ())
            yield from blocked(dims, source.shape, target.shape, spread.sizes)


def _longest_first(value: Value) -> list[int]:
    """The dimensions to split at rest, in order. A stack's short first one is cut into chunks."""
    return sorted(range(value.ndim), key=value.shape.__getitem__, reverse=True)


def _span(
    spread: Spread,
    loop: Loop,
    relations: Sequence[Relation],
    pipe: str,
    batch_axes: Collection[str],
    fixed: Closed,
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
    whole = closing(body.inputs)
    spread.run([relation for relation in relations if relation.op in ops], {pipe}, whole)
    # From there it spreads out of the loop, to the weights and their gradients, but not back in.
    whole |= closing([*body.outputs, *loop.stacked_operands])
    spread.run(
        [relation for relation in relations if relation.op is loop], {pipe}, {**whole, **fixed}
    )


def _with_scanned(ops: Iterable[Op]) -> Iterator[Op]:
    """`ops`, and the ops in the bodies of those that are scans."""
    for op in ops:
        yield op
        if isinstance(op, Scan):
            yield from _with_scanned(op.body.ops)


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
