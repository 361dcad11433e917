"""Tells which stacks exist only for the passes, and makes the ops that join and part them."""

from collections.abc import Callable, Iterator, Sequence

from jax import lax
from jax.extend.core import Primitive

from jaxpipe.ir.analysis import DisjointSets
from jaxpipe.ir.loop import Loop, Result
from jaxpipe.ir.ops import Barrier, Rolled
from jaxpipe.ir.program import Op, Program, Tag, Value
from jaxpipe.ir.reductions import Reduction
from jaxpipe.ir.rewrite import Builder
from jaxpipe.ir.traits import Trait
from jaxpipe.sharding.ops import FromRank, Reshard, Send


class Regrouping(Op):
    """A `stack`, `unstack`, `concatenate` or `split` that only says which layers are in a stack."""


def stack(layers: Sequence[Value], stacked: Value, tag: Tag) -> Op:
    return _op(lax.stack_p, layers, [stacked], tag, axis=0)


def unstack(stacked: Value, layers: Sequence[Value], tag: Tag) -> Op:
    return _op(lax.unstack_p, [stacked], layers, tag, axis=0)


def concatenate(parts: Sequence[Value], whole: Value, tag: Tag) -> Op:
    return _op(lax.concatenate_p, parts, [whole], tag, dimension=0)


def split(whole: Value, parts: Sequence[Value], tag: Tag) -> Op:
    sizes = tuple(part.shape[0] for part in parts)
    return _op(lax.split_p, [whole], parts, tag, sizes=sizes, axis=0)


def _op(
    primitive: Primitive,
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    tag: Tag,
    **params: object,
) -> Op:
    name = primitive.name
    return Regrouping(
        tuple(inputs), tuple(outputs), tag, name=name, primitive=primitive, params=params
    )


def along_layers(op: Op, *names: str) -> bool:
    """Whether `op` is a `stack`, `unstack`, `split` or `concatenate` of `names`, on dimension 0."""
    return op.name in names and op.params.get("axis", op.params.get("dimension")) == 0


def is_update(op: Op) -> bool:
    """Whether `op` is an optimizer's rolled work, and no pass over a model."""
    return isinstance(op, Rolled) and not op.carries


def by_layer(builder: Builder, add: Callable[[Value], Value], stacked: Value, tag: Tag) -> Value:
    """The stack of what `add` makes of each layer of `stacked`. So no real stack is needed."""
    layer = Value(stacked.shape[1:], stacked.dtype, stacked.weak)
    layers = builder.add(unstack(stacked, [layer.fresh() for _ in range(stacked.shape[0])], tag))
    results = list(map(add, layers))
    return builder.add(stack(results, results[0].stacked(len(results)), tag))[0]


def stacks_of(op: Op) -> Sequence[Value]:
    """The operands and results of which `op` takes one layer at a time. They are equally long."""
    if isinstance(op, Rolled):
        return (*op.stacked_inputs, *op.outputs[op.carries :])
    if not (op.has(Trait.ELEMENTWISE) or isinstance(op, Reshard | FromRank | Send)):
        return ()
    arrays = [value for value in (*op.inputs, *op.outputs) if value.ndim]
    if any(value.layout and value.layout.dims[0] for value in arrays):
        return ()
    return arrays if len({value.shape[0] for value in arrays}) == 1 else ()


def rolled_stacks(program: Program) -> set[Value]:
    """The stacks of rolled layers in `program` and its loops, with their casts, parts and sums."""
    loops = program.find(Loop)
    ops = [*program.ops, *(op for loop in loops for op in loop.body.ops)]
    roots: list[Value] = []
    for op in ops:
        if isinstance(op, Rolled):
            roots += stacks_of(op)
        elif isinstance(op, Regrouping):
            roots += op.inputs if op.name == "unstack" else op.outputs
    return related_stacks(roots, ops)


def related_stacks(roots: Sequence[Value], ops: Sequence[Op]) -> set[Value]:
    """`roots`, and the stacks that `ops` make of them or make them of, a layer at a time."""
    if not roots:
        return set()
    sets, members = DisjointSets(), set(roots)
    for op in ops:
        for values in _related(op):
            sets.join(values)
            members.update(values)
    found = set(map(sets.find, roots))
    return {value for value in members if sets.find(value) in found}


def _related(op: Op) -> Iterator[Sequence[Value]]:
    """Sets of values of which either all are such stacks, or none is."""
    if isinstance(op, Loop):
        yield from zip(op.shared_inputs, op.shared_operands, strict=True)
        for summand, total, reduction in zip(op.summands, op.outputs, op.reductions, strict=True):
            maker = op.body.producers.get(summand)
            if reduction is not Reduction.STACK:
                yield summand, total, *(maker.inputs if isinstance(maker, Result) else ())
    elif isinstance(op, Barrier):
        yield from zip(op.inputs, op.outputs, strict=True)
    elif along_layers(op, "split", "concatenate"):
        yield (*op.inputs, *op.outputs)
    else:
        yield stacks_of(op)
