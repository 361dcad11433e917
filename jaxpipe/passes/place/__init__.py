"""The place pass: gives a rank to the step's state, and to the ops around its loops.

A weight and the arrays that are connected to it form a `Component`, and live together. A component
that only one rank's chunks use lives on that rank, and its ops run there. Any other component lives
on the whole mesh. Its large weights are *split at rest*: stored in parts over the ranks, and
gathered for use.

It needs loops whose chunks have their final ranks. It leaves each op with its rank or None, and
fills in `input_ranks`, `output_ranks`, `counterparts` and `split_at_rest`.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from jaxpipe.ir.layout import Layout
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.ops import SplitStack
from jaxpipe.ir.program import Program, Value
from jaxpipe.passes.compilation import Compilation
from jaxpipe.passes.place.components import Component, find_components
from jaxpipe.passes.place.layers import pad_layers
from jaxpipe.passes.place.maps import share_maps
from jaxpipe.passes.place.padding import SMALLEST_SPLIT, better_split


def run(compilation: Compilation) -> Compilation:
    program, target, requested = (
        compilation.program,
        compilation.target,
        compilation.requested_inputs,
    )
    if target.pipe_axis is None:
        inputs, outputs = [None] * len(program.inputs), [None] * len(program.outputs)
        return replace(compilation, input_ranks=inputs, output_ranks=outputs)

    program = pad_layers(share_maps(program, target.ranks), target.ranks)
    program = program.replacing(Loop, _with_ranks)
    component_of = find_components(program, requested, compilation.successors, target.pipe_axis)
    components = [each for each in dict.fromkeys(component_of.values()) if each.leaves]
    components.sort(key=lambda component: component.first_use)
    for component in better_split(components, target.ranks):
        component.wanted_by.add(None)

    def rank_of_input(value: Value, layout: Layout | None) -> int | None:
        component = component_of.get(value)
        if component is None:
            return None
        if not component.wanted_by and layout and layout.rank is not None:
            return layout.rank  # No loop uses it, so it stays where it is.
        return component.rank

    input_ranks = list(map(rank_of_input, program.inputs, requested))
    return replace(
        compilation,
        program=_tag_ops(program, component_of, input_ranks),
        input_ranks=input_ranks,
        output_ranks=[
            each.rank if each and (each.trained or each.leaves) else None
            for each in map(component_of.get, program.outputs)
        ],
        counterparts=_counterparts(program, components, input_ranks),
        split_at_rest=[
            leaf
            for component in components
            if component.rank is None and (component.trained or component.is_stack)
            for leaf in component.leaves
            if leaf.nbytes >= SMALLEST_SPLIT
        ],
    )


def _with_ranks(loop: Loop) -> Loop:
    ops = [op.tagged(rank=loop.rank_of(op.tag.chunk)) for op in loop.body.ops]
    return loop.with_bodies(loop.body.with_ops(ops))


def _counterparts(
    program: Program, components: Sequence[Component], input_ranks: Sequence[int | None]
) -> dict[int, Hashable]:
    """Pairs each rank's n-th weight of a type with the other ranks' n-th weights of that type.

    The weights' optimizer state is paired in the same way, leaf by leaf. The overlay pass can then
    update the weights of all ranks with one set of ops.
    """
    positions = {value: i for i, value in enumerate(program.inputs)}
    counts: Counter[Hashable] = Counter()
    keys: dict[int, Hashable] = {}
    for component in components:
        weight_type = component.weight_type
        for _, layer in sorted(component.layers.items()):
            by_rank = defaultdict(list)
            for leaf in layer:
                by_rank[input_ranks[positions[leaf]]].append(positions[leaf])
            by_rank.pop(None, None)
            for rank, leaves in by_rank.items():
                n = counts[weight_type, rank]
                keys |= {leaf: (weight_type, n, i) for i, leaf in enumerate(leaves)}
                counts[weight_type, rank] += 1
    return keys


def _tag_ops(
    program: Program, component_of: Mapping[Value, Component], input_ranks: Sequence[int | None]
) -> Program:
    """Gives each op outside the loops its rank, or None for the whole mesh.

    An op runs where its component lives. An op on scalars runs on a rank if all its operands come
    from that rank. An array that is made from scalars or keys, such as noise, is made where it is
    read.
    """
    rank_of = {
        v: rank for v, rank in zip(program.inputs, input_ranks, strict=True) if v in component_of
    }
    ops = []
    made_where_read = set()
    for op in program.ops:
        ranks: Sequence[int | None] = ()
        if isinstance(op, Loop):
            ranks = [result.tag.rank for result in op.results]
        elif isinstance(op, SplitStack):
            ranks = range(len(op.outputs))
        elif component := next(
            filter(None, map(component_of.get, (*op.outputs, *op.inputs))), None
        ):
            op = op.tagged(
                rank=component.rank, chunk=None if component.rank is None else component.chunk
            )
            ranks = [component.rank] * len(op.outputs)
        elif any(value.ndim and not value.is_key for value in op.outputs):
            made_where_read.add(op)
            ranks = [None] * len(op.outputs)
        elif near := {rank_of[value] for value in op.inputs if value in rank_of}:
            op = op.tagged(rank=near.pop() if len(near) == 1 else None)
            ranks = [op.tag.rank] * len(op.outputs)
        rank_of.update(zip(op.outputs, ranks, strict=False))
        ops.append(op)

    readers: dict[Value, set[int | None]] = defaultdict(set, {v: {None} for v in program.outputs})
    for i, op in reversed(list(enumerate(ops))):
        if op in made_where_read:
            near = set().union(*(readers[value] for value in op.outputs))
            ops[i] = op.tagged(rank=near.pop()) if len(near) == 1 else op
        for value in op.inputs:
            readers[value].add(ops[i].tag.rank)
    return program.with_ops(ops)
