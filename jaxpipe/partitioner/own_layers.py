"""Gives each rank its own layers of a stack, in an optimizer that works layer by layer.

Muon's products and Shampoo's factorizations need whole matrices. A stack that is cut evenly is
stored with each rank's layers on that rank, which suits them. Any other stack is stored split along
its last dimension, from which one `all_to_all` deals its layers out. Its optimizer would have to
gather that. So the optimizer's state is split by layers instead, and only the gradient and the
update change layouts.
"""

from collections.abc import Iterator, Mapping, Sequence

from jaxpipe.ir.layout import Dims, Layout
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.ops import JoinStack, SplitStack
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.rewrite import ancestors, descendants
from jaxpipe.ir.traits import Trait
from jaxpipe.partitioner.relations import Relation
from jaxpipe.partitioner.spread import Closed, Spread, closing


def outside_loops(program: Program, relations: Sequence[Relation]) -> list[Relation]:
    """The relations of what all ranks run together outside the loops, bodies included."""
    together = _on_all_ranks(program.ops)
    return [relation for relation in relations if relation.op is None or relation.op in together]


def split_by_layers(
    spread: Spread, program: Program, relations: Sequence[Relation], pipe: str, fixed: Closed
) -> None:
    """Moves `pipe` to the layers' dimension, in an optimizer whose ops need whole layers."""
    seeds = list(_layer_dimensions(spread, program, relations, pipe))
    if not seeds:
        return
    pieces = _gradient_pieces(program)
    closed = closing([*_beside_the_weights(program), *pieces]) | {**fixed}
    trial = Spread(spread.sizes, spread.weights, relations)
    trial.dims = {value: Layout(dims).without(pipe).dims for value, dims in spread.dims.items()}
    for value, dim in seeds:
        if value not in closed:
            trial.add(value, (pipe,), [dim])
    trial.run(relations, {pipe}, closed)
    spread.dims |= {v: dims for v, dims in trial.dims.items() if pipe in Layout(dims).sharded}
    # An op that can't split the layers would gather them, if it had no other dimension to take.
    detours = [x.results[0][0] for x in relations if _loses_split(x, spread.dims, pipe)]
    for value in detours:
        spread.dims[value] = Layout(spread.dims[value]).without(pipe).dims
    for value in (*pieces, *detours):
        spread.add(value, (pipe,), range(1, value.ndim)[::-1])


def _on_all_ranks(ops: Sequence[Op]) -> set[Op]:
    """Those of a step's `ops` that all ranks run together outside loops, and the ops in them."""
    return {
        inner
        for op in ops
        if op.tag.rank is None and not isinstance(op, Loop | SplitStack | JoinStack)
        for inner in op.walk()
    }


def _layer_dimensions(
    spread: Spread, program: Program, relations: Sequence[Relation], pipe: str
) -> Iterator[tuple[Value, int]]:
    """The arrays of the expensive ops that follow a stack's gradient, each with a batch dimension.

    That is a dimension which all arrays of the op have, and which the ranks divide. An array that
    is split along one already is left out.
    """
    gradients = descendants(program.ops, (op.outputs[0] for op in program.find(JoinStack)))
    updating = _on_all_ranks([op for op in program.ops if not gradients.isdisjoint(op.inputs)])
    for relation in relations:
        if relation.op not in updating or relation.is_cheap:
            continue
        arrays = [each for each in (*relation.operands, *relation.results) if each[0].ndim]
        shared = [
            factor
            for factor, length in relation.lengths.items()
            if length % spread.sizes[pipe] == 0 and all(factor in factors for _, factors in arrays)
        ]
        for value, factors in arrays if shared else ():
            held = zip(spread.dims.get(value, ()), factors, strict=False)
            if not any(pipe in axes and factor in shared for axes, factor in held):
                yield value, factors.index(shared[0])


def _beside_the_weights(program: Program) -> set[Value]:
    """The values that keep the layout of a stored stack.

    They are the stack on its way to the ranks, and what is computed from it after the optimizer's
    expensive ops, such as an update with weight decay.
    """
    before = ancestors(program.ops, (), program.find(SplitStack))
    dealt = {value for op in before for value in op.inputs}
    outside = [op for op in program.ops if not isinstance(op, Loop | SplitStack)]
    expensive = ancestors(outside, (), {op for op in outside if op.is_expensive})
    derived = descendants(outside, (value for value in dealt if value.ndim))
    return dealt | (derived - {value for op in expensive for value in op.outputs})


def _gradient_pieces(program: Program) -> list[Value]:
    """The pieces in which the gradient of a stack that was dealt out comes back, and their join."""
    joined = {op.outputs[0] for op in program.find(JoinStack)}
    pieces: list[Value] = []
    for op in program.ops:
        arrays = [value for value in op.inputs if value.ndim]
        if joined.isdisjoint(arrays) or not op.has(Trait.REARRANGES) or op.has(Trait.VIEW):
            continue
        if any(value.shape[:1] != arrays[0].shape[:1] for value in op.outputs):
            joined.update(op.outputs)
            pieces += op.outputs
    return pieces


def _loses_split(relation: Relation, dims: Mapping[Value, Dims], pipe: str) -> bool:
    """Whether `relation` is a reshape with `pipe` on both sides, that can't keep either split.

    That is so when [chunks, layers / chunks, ...] is flattened to a batch of matrices, and back.
    """
    if relation.op is None or relation.op.name != "reshape":
        return False
    found = [
        factor
        for value, factors in (*relation.operands, *relation.results)
        for axes, factor in zip(dims.get(value, ()), factors, strict=False)
        if pipe in axes
    ]
    return len(found) == 2 and None in found
