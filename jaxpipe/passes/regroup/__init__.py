"""The regroup pass: reorders the columns of a fused weight, so that its pieces stay split.

A weight [q | k | v] that is split over two devices gives one of them q and half of k. Each block
would then exchange activations to get its heads. In the order [q₀ k₀ v₀ | q₁ k₁ v₁], each device
has its own part of every piece. So this pass reorders the weight once, before the model reads it,
and puts the gradient back in order. `columns` finds the values that have the new order, and `order`
rewrites the ops that cut and join them.

It needs loops with their backward ops, and leaves them in the same form.
"""

from collections.abc import Callable, Sequence
from functools import partial

from jax.sharding import PartitionSpec

from jaxpipe.ir.ops import Constraint
from jaxpipe.ir.program import Op, Program, Tag, Value
from jaxpipe.ir.rewrite import Builder, prune, renamed, substitute
from jaxpipe.partitioner.inferred import Requests
from jaxpipe.partitioner.propagate import propagate
from jaxpipe.passes.batch import batch_inputs
from jaxpipe.passes.compilation import Compilation
from jaxpipe.passes.regroup.columns import FusedColumns, find_columns, fused_values
from jaxpipe.rolling.stacks import by_layer, rolled_stacks

_Change = Callable[[Builder, FusedColumns, int, Tag, Value], Value]


def run(compilation: Compilation) -> Compilation:
    program, target = compilation.program, compilation.target
    if target.mesh.size == target.ranks or not (fused := fused_values(program)):
        return compilation
    given = zip(program.inputs, compilation.requested_inputs, strict=True)
    requests = Requests(
        given={value: layout.without(target.pipe_axis) for value, layout in given if layout},
        batch=batch_inputs(compilation),
        pipe_axis=None,
    )
    found = find_columns(program, fused, propagate(program, requests, target.sizes))
    return compilation.with_program(_regrouped(program, found)) if found else compilation


def _regrouped(program: Program, found: Sequence[FusedColumns]) -> Program:
    """`program`, whose own ops read a value in the new order only if they are among its users."""
    ends = {op: (each, dim) for each in found for op, dim in each.ends.items()}
    builder, bodies = Builder(), dict[Program, Program]()
    reordered: dict[tuple[Value, int], Value] = {}
    restored: dict[Value, Value] = {}
    stacks = rolled_stacks(program)

    def changed(change: _Change, value: Value, like: Value, columns: FusedColumns, op: Op) -> Value:
        dim = columns.dims[like]
        if like not in stacks:
            return change(builder, columns, dim, op.tag, value)
        return by_layer(builder, partial(change, builder, columns, dim - 1, op.tag), value, op.tag)

    def add(builder: Builder, op: Op, original: Op) -> None:
        if original in ends:
            columns, dim = ends[original]
            first = len(builder.ops)
            made = builder.call(partial(columns.order.run_end, original, dim), op.inputs, op.tag)
            names = dict(zip(made, op.outputs, strict=True))  # Other ops read the old values.
            builder.ops[first:] = [renamed(each, names) for each in builder.ops[first:]]
        else:
            new = tuple(map(inside, op.bodies))
            builder.add(op if new == op.bodies else op.with_bodies(*new))

    def inside(body: Program) -> Program:
        if body not in bodies:
            inner = Builder()
            for op in body.ops:
                add(inner, op, op)
            bodies[body] = body if tuple(inner.ops) == body.ops else body.with_ops(inner.ops)
        return bodies[body]

    for op in program.ops:
        new = {value: restored[value] for value in op.inputs if value in restored}
        for i, columns in enumerate(found):
            if op not in columns.users:
                continue
            for value in op.inputs:
                if value in columns.weights and (value, i) not in reordered:
                    weight = new.get(value, value)
                    reordered[value, i] = changed(_reorder, weight, value, columns, op)
                if value in columns.dims:
                    new[value] = reordered.get((value, i), value)
        add(builder, substitute(op, new), op)
        for columns in found:
            for value in filter(columns.gradients.__contains__, op.outputs):
                restored[value] = changed(_restore, value, value, columns, op)
    return prune(builder.program(program.inputs, [restored.get(x, x) for x in program.outputs]))


def _reorder(builder: Builder, columns: FusedColumns, dim: int, tag: Tag, weight: Value) -> Value:
    """`weight` in the new order. No rule takes its axes there, so they are pinned."""
    free = PartitionSpec.UNCONSTRAINED
    made = builder.call(partial(columns.order.apply, dim), [weight], tag)
    spec = PartitionSpec(*(columns.axes if d == dim else free for d in range(weight.ndim)))
    return builder.add(Constraint(tuple(made), (weight.fresh(),), tag, spec=spec))[0]


def _restore(builder: Builder, columns: FusedColumns, dim: int, tag: Tag, gradient: Value) -> Value:
    return builder.call(partial(columns.order.restore, dim), [gradient], tag)[0]
