"""Gives every value a first layout, from the few that the user gave.

With `x` split as P("data") and `w` as P(None, "model"), `x @ w` gets P("data", "model"), and so
does whatever is added to it. Axes spread along relations in this way, forwards and backwards, and a
value keeps the first that reach it. The batch goes first, so that where a weight is sharded on the
same axis (FSDP), it is the weight that gets gathered. The pipe axis is added later, by
`spanning.py` and `complete.py`.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence

from jaxpipe.frontend.specs import constrained_dims
from jaxpipe.ir.layout import Dims, Sizes
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.ops import Constraint, ShardMap
from jaxpipe.ir.program import Program, Value
from jaxpipe.ir.sub_axes import refined, refined_dims, with_sub_axes
from jaxpipe.partitioner.inferred import Inferred, Requests, all_values
from jaxpipe.partitioner.manual import manual_layouts
from jaxpipe.partitioner.relations import Relation, step_relations
from jaxpipe.partitioner.spread import Spread, closing
from jaxpipe.sharding.reshapes import blocked, is_plain_reshape

Pins = dict[Value, tuple[Dims, Collection[int]]]
"""The values whose layouts the step itself states, with the dimensions that it states."""


def propagate(program: Program, requests: Requests, mesh: Sizes) -> Inferred:
    """Spreads the layouts that are given, and those that the step states, to all values."""
    pins = find_pins(program, mesh, requests.pipe_axis)
    is_given = any(layout.sharded for layout in requests.given.values())
    if not (is_given or any(any(dims) for dims, _ in pins.values())):
        return Inferred(mesh)

    relations = step_relations(program, requests.successors)
    weights = find_weights(program, relations, requests.batch)
    sizes = mesh
    while True:
        spread = Spread(sizes, weights, relations)
        activations = spread_given(spread, relations, requests, pins)
        wanted = (x for x in _parts_wanted(spread, relations) if x[0] != requests.pipe_axis)
        if (part := next(wanted, None)) is None:
            break
        sizes = with_sub_axes(sizes, *part)
    batch_axes = _batch_axes(requests, sizes)
    known, dims = all_values(program), spread.sharded()
    data_axes = {axis for axis in batch_axes if _splits_alike(axis, requests.batch, dims)}
    return Inferred(sizes, dims, known, weights, activations, batch_axes, batch_axes, data_axes)


def _splits_alike(axis: str, values: Collection[Value], dims: Mapping[Value, Dims]) -> bool:
    """Whether `axis` splits the same dimension of all those `values` that it splits.

    If a step has no loop and only its weights are split, those are taken for its batch. But tensor
    parallelism splits some by rows and others by columns.
    """
    found = {
        dim for value in values for dim, axes in enumerate(dims.get(value, ())) if axis in axes
    }
    return len(found) <= 1


def spread_given(
    spread: Spread,
    relations: Sequence[Relation],
    requests: Requests,
    pins: Pins,
    known: Collection[Value] = (),
) -> set[Value]:
    """Spreads the layouts that the user states, to all values but the `known` ones.

    Returns the values that were split before the weights' axes began to spread.
    """
    sizes, batch_axes = spread.sizes, _batch_axes(requests, spread.sizes)
    given = {v: refined_dims(x.dims, sizes) for v, x in requests.given.items() if v not in known}
    closed = {}
    for value, (dims, stated) in pins.items():
        closed[value] = stated
        if any(dims) and value not in known:
            spread.dims[value] = refined_dims(dims, sizes)
    closed |= closing([*given, *known])

    spread.dims |= {value: given[value] for value in requests.batch if value in given}
    spread.run(relations, batch_axes, closed, larger_first=True)
    spread.run(relations, batch_axes, closed)
    activations = set(spread.dims).difference(known)

    spread.dims |= given
    # Cheap ops go first, so that a gradient has its weight's layout before the product that makes
    # the gradient offers another.
    others = set(sizes) - {requests.pipe_axis}
    cheap = [relation for relation in relations if relation.is_cheap]
    spread.run(cheap, others, closed, larger_first=True)
    spread.run(relations, others, closed, larger_first=True)
    return activations


def _batch_axes(requests: Requests, sizes: Sizes) -> set[str]:
    layouts = [requests.given[value] for value in requests.batch if value in requests.given]
    axes = {axis for layout in layouts for axis in layout.sharded}
    return set(refined(axes - {requests.pipe_axis}, sizes))


def _parts_wanted(spread: Spread, relations: Sequence[Relation]) -> Iterator[tuple[str, int]]:
    """The axes that a reshape of activations stops, with the size of the part that would pass."""
    for relation in relations:
        if is_plain_reshape(relation.op) and (pair := relation.values)[0] not in spread.weights:
            for source, target in pair, pair[::-1]:
                dims = spread.dims.get(source, ())
                yield from blocked(dims, source.shape, target.shape, spread.sizes)


def find_pins(program: Program, sizes: Sizes, pipe_axis: str | None) -> Pins:
    pins: Pins = {}
    for top in program.ops:
        excluded_axis = pipe_axis if isinstance(top, Loop) or top.tag.rank is not None else None
        for op in top.walk() if not isinstance(top, ShardMap) else [top]:
            if isinstance(op, ShardMap):
                operands, results = manual_layouts(op, sizes)
                for value, layout in zip(op.inputs, operands, strict=True):
                    pins[value] = layout.dims, ()
                for value, layout in zip(op.outputs, results, strict=True):
                    pins[value] = layout.dims, range(value.ndim)
            elif isinstance(op, Constraint):
                pins[op.outputs[0]] = constrained_dims(op, sizes, excluded_axis)
    return pins


def find_weights(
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
