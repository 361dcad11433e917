"""Completes the chosen layouts, with the axes that split state only while it is stored.

The layout pass decides how a weight is split while the model uses it, say as P(None, "model").
With `fsdp_axis="data"` it is stored as P("data", "model"), and so is its optimizer state. Which
weights are stored in parts over the ranks is known only after the place pass. So such axes are
added here, and none of the chosen ones moves: first the pipe axis, then FSDP's, then ZeRO's.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from jaxpipe.ir.layout import Axes, Sizes
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.ops import JoinStack, SplitStack
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.sub_axes import refined
from jaxpipe.ir.weights import is_weight
from jaxpipe.partitioner.hoisting import Hoisting, hoistable
from jaxpipe.partitioner.inferred import Inferred, Requests, all_values
from jaxpipe.partitioner.own_layers import outside_loops, split_by_layers
from jaxpipe.partitioner.propagate import find_pins, find_weights, spread_given
from jaxpipe.partitioner.relations import Relation, step_relations
from jaxpipe.partitioner.spread import Spread, closing


def complete(program: Program, chosen: Inferred, requests: Requests, mesh: Sizes) -> Inferred:
    """The layouts of all values of `program`, which may have ops that are newer than `chosen`."""
    chosen, values = chosen.with_copies(program), all_values(program)
    has_new_values = bool(chosen.dims) and not values <= chosen.known
    spans = any(loop.split_lengths for loop in program.find(Loop))
    uses_pipe = spans or program.find(SplitStack) or requests.split_at_rest
    if not (has_new_values or uses_pipe or requests.zero_axes or requests.fsdp_axes):
        return chosen

    relations = step_relations(program, requests.successors)
    weights = find_weights(program, relations, requests.batch)
    spread = Spread(chosen.sizes, weights, relations)
    spread.dims, activations = dict(chosen.dims), set(chosen.activations)
    if has_new_values:
        pins = find_pins(program, mesh, requests.pipe_axis)
        new = [x for x in relations if not all(value in chosen.known for value in x.values)]
        activations |= spread_given(spread, new, requests, pins, chosen.known)
    if requests.pipe_axis:
        _add_pipe_axis(spread, program, relations, requests)

    fsdp = refined(requests.fsdp_axes, chosen.sizes)
    zero = refined(requests.zero_axes, chosen.sizes)
    model = _read_by_model(relations, weights, activations) if fsdp or zero else set()
    state = set(requests.successors.values())
    resting = [relation for relation in relations if relation.outer and relation.is_cheap]
    fsdp_axes, has_hoisted = {*chosen.batch_axes, *fsdp}, chosen.has_hoisted
    if fsdp:
        for value in program.inputs:
            if (value in model or value in state) and is_weight(value):
                _split_at_rest(spread, value, fsdp, requests.pipe_axis)
        closed = closing([*program.inputs, *(activations - weights)])
        if requests.hoisting is Hoisting.ALL:
            # Weights are gathered before any loop or scan reads them.
            spread.run(resting, fsdp, closed)
            fsdp_axes, has_hoisted = fsdp_axes.difference(fsdp), True
        else:
            gathered = hoistable(program, requests.hoisting, for_fsdp=True)
            cheap = [relation for relation in relations if relation.is_cheap]
            spread.run(cheap, fsdp, closed | closing(gathered))
            has_hoisted |= any(value.ndim for value in gathered & weights)
    if zero:
        for value in state - model:
            _split_at_rest(spread, value, zero, requests.pipe_axis)
        spread.run(resting, zero, closing([*program.inputs, *model]))
    return replace(
        chosen,
        dims=spread.sharded(),
        known=values,
        weights=weights,
        fsdp_axes=fsdp_axes,
        at_rest=zero,
        has_hoisted=has_hoisted,
    )


def _add_pipe_axis(
    spread: Spread,
    program: Program,
    relations: Sequence[Relation],
    requests: Requests,
) -> None:
    """Splits stacks of layers, and the weights that no one rank owns."""
    pipe = requests.pipe_axis
    assert pipe is not None
    on_one_rank = {v for op in program.ops if op.tag.rank is not None for v in op.outputs}
    fixed = closing([*on_one_rank, *requests.batch])
    for loop in program.find(Loop):
        if loop.split_lengths:
            # From a spanning chunk it spreads out to weights and gradients, but not back in.
            inside = closing([*loop.body.inputs, *loop.body.outputs, *loop.stacked_operands])
            spread.run([x for x in relations if x.op is loop], {pipe}, inside | fixed)

    resting = [x for x in relations if x.outer and x.is_cheap and _is_whole_mesh(x.op)]
    stacks = [op.inputs[0] for op in program.find(SplitStack)]
    for value in stacks:
        spread.add(value, (pipe,), [0])
    # A rank's own layers stay on it through any op of the optimizer.
    updating = outside_loops(program, relations) if stacks else resting
    spread.run(updating, {pipe}, fixed)
    for value in requests.split_at_rest:
        spread.add(value, (pipe,), range(value.ndim)[::-1])
    spread.run(resting, {pipe}, fixed)
    split_by_layers(spread, program, updating, pipe, fixed)


def _split_at_rest(spread: Spread, value: Value, axes: Axes, pipe_axis: str | None) -> None:
    """Puts `axes` on the longest dimension. A stack's short first one is cut into chunks.

    A stack that is stored in parts over the ranks is dealt out to them in every step. That sends
    least while `axes` still split it, so they keep off its layers and off the ranks' dimension.
    """
    order = sorted(range(value.ndim), key=value.shape.__getitem__, reverse=True)
    dims = spread.dims.get(value, ())
    if value.ndim > 2 and any(pipe_axis in held for held in dims[1:]):
        spread.add(value, axes, [dim for dim in order if dim and pipe_axis not in dims[dim]])
        spread.add(value, axes, [dim for dim in order if dim])
    spread.add(value, axes, order)


def _is_whole_mesh(op: Op | None) -> bool:
    """Whether `op` runs on all ranks, so that the pipe axis may spread through it."""
    return op is None or (op.tag.rank is None and not isinstance(op, SplitStack | JoinStack))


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
