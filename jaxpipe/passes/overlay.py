"""The overlay pass: from ops that each belong to a rank to one program that every rank runs.

Like arrays of different ranks share one variable, in which each rank holds its own. The same op on
the same variables then serves all ranks at once, so it is kept once. A harmless op also runs on
the ranks that have no use for it, on padding. That needs no guard, and lets XLA fuse the optimizer
and update in place. Any other op is guarded, unless every rank needs it.

It needs a partitioned program. It leaves one whose inputs and outputs are `LeafGroup`s, and whose
values' layouts no longer say which rank they are on.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

import jax.numpy as jnp

from jaxpipe.backend.groups import LeafGroup
from jaxpipe.ir.analysis import signature
from jaxpipe.ir.layout import Layout
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.program import Op, Program, Tag, Value
from jaxpipe.ir.rewrite import Builder, prune, substitute
from jaxpipe.ir.traits import Trait
from jaxpipe.passes.compilation import Compilation
from jaxpipe.sharding.ops import ByRank, Guarded, ToRanks
from jaxpipe.target.target import Target


def run(compilation: Compilation) -> Compilation:
    program, traced, target = compilation.program, compilation.traced.program, compilation.target
    host_inputs, host_outputs = compilation.traced.host_inputs, compilation.traced.host_outputs
    keys = [(compilation.counterparts.get(i), x) for i, x in enumerate(compilation.donated)]
    inputs = [
        replace(group, donated=compilation.donated[group.leaves[0]])
        for group in _groups(traced.inputs, compilation.input_layouts, keys, host_inputs)
    ]
    variables = {program.inputs[i]: program.inputs[g.leaves[0]] for g in inputs for i in g.leaves}
    builder = _overlay(program, variables, target)

    # An output that is fed back is grouped as its input is, so that it needn't be joined again.
    results, successors = [variables[value] for value in program.outputs], compilation.successors
    output_keys = [keys[successors[i]] if i in successors else x for i, x in enumerate(results)]
    outputs = _groups(traced.outputs, compilation.output_layouts, output_keys, host_outputs)
    given = set(program.inputs)
    joined = [
        _join(builder, [results[i] for i in each.leaves], each, target, given) for each in outputs
    ]
    program = prune(builder.program([program.inputs[group.leaves[0]] for group in inputs], joined))
    return replace(compilation, program=program, input_groups=inputs, output_groups=outputs)


def _groups(
    values: Sequence[Value],
    layouts: Sequence[Layout],
    keys: Sequence[Hashable],
    in_host: Collection[int],
) -> list[LeafGroup]:
    """Leaves on different ranks form a group if they have the same key, type, layout and memory."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    counts: Counter[Hashable] = Counter()
    for i, (value, layout, key) in enumerate(zip(values, layouts, keys, strict=True)):
        key = key, value.type, value.weak, layout.on(None), i in in_host
        groups[i if layout.rank is None else (key, counts[key, layout.rank])].append(i)
        counts[key, layout.rank] += 1
    return [
        LeafGroup(
            leaves=tuple(leaves),
            ranks=tuple(rank for i in leaves if (rank := layouts[i].rank) is not None),
            layout=layouts[leaves[0]].on(None),
            like=values[leaves[0]],
            in_host=leaves[0] in in_host,
        )
        for leaves in groups.values()
    ]


def _overlay(program: Program, variables: dict[Value, Value], target: Target) -> Builder:
    """The ops of all ranks, with equal ops on the same variables kept once.

    `variables` maps each value to the variable that holds it. It comes with the inputs, and gains
    the results of the ops.
    """
    builder = Builder()
    known: dict[Hashable, Op] = {}
    needed_by: dict[Op, set[int]] = defaultdict(set)
    all_ranks = range(target.ranks)
    results: Sequence[Value]
    sums = {op: pair for loop in program.find(Loop) for op, pair in _only_added(program, loop)}
    for original in program.ops:
        op = substitute(original, variables)
        if isinstance(op, Loop):
            results = _overlay_loop(builder, op, dict(sums.values()))
        elif original in sums:
            results = op.inputs[:1]
        elif isinstance(op, ToRanks | ByRank) and len(set(op.inputs)) == 1:
            results = [op.inputs[0]] * len(op.outputs)
        else:
            is_unique = op.effect or target.ranks == 1
            kept = op if is_unique else known.setdefault((signature(op), op.inputs), op)
            results = builder.add(op) if kept is op else kept.outputs
            needed_by[kept].update(all_ranks if op.tag.rank is None else [op.tag.rank])
        variables.update(zip(op.outputs, results, strict=True))

    for i, op in enumerate(builder.ops):
        ranks = needed_by.get(op, all_ranks)
        if target.pipe_axis and len(ranks) < target.ranks and not op.is_harmless:
            builder.ops[i] = Guarded.around(op, (target.pipe_axis,), ranks)
    return builder


def _join(
    builder: Builder,
    parts: Sequence[Value],
    group: LeafGroup,
    target: Target,
    inputs: Collection[Value],
) -> Value:
    """One variable that holds, on the rank of each of the group's leaves, its one of `parts`.

    The other ranks hold zeros. What ops have made of padding may be a NaN, as in `g / norm(g)`,
    which JAX's checks would report, and which would be the next step's padding.
    """
    distinct = list(dict.fromkeys(parts))
    choice = {rank: distinct.index(part) for rank, part in zip(group.ranks, parts, strict=False)}
    padding = 0
    is_computed = parts[0].is_inexact and parts[0] not in inputs
    if is_computed and 0 < len(group.ranks) < target.ranks:
        padding = len(distinct)
        distinct += builder.call(lambda: [jnp.zeros(*parts[0].type)], [], Tag())
    if len(distinct) == 1:
        return parts[0]
    assert target.pipe_axis is not None
    choices = tuple(choice.get(rank, padding) for rank in range(target.ranks))
    op = ByRank(tuple(distinct), (parts[0].fresh(),), pipe_axis=target.pipe_axis, choices=choices)
    return builder.add(op)[0]


def _only_added(program: Program, loop: Loop) -> Iterator[tuple[Op, tuple[Value, Value]]]:
    """The additions of two gradients that nothing else reads, as of a tied table that spans.

    Each comes with the later of the loop's two results, and the earlier.
    """
    each = list(zip(loop.outputs, loop.results, loop.reductions, strict=True))[
        loop.first_gradient :
    ]
    sums = [
        value
        for value, result, reduction in each
        if result.tag.chunk in loop.spanning and reduction.is_sum and value not in program.outputs
    ]
    for first, second in itertools.combinations(sums, 2):
        readers = {*program.consumers[first], *program.consumers[second]}
        if len(readers) == 1 and (op := readers.pop()).has(Trait.ADDS):
            forms = {(value.type, value.layout) for value in (first, second, *op.outputs)}
            if len(forms) == 1 and set(op.inputs) == {first, second}:
                yield op, (second, first)


def _overlay_loop(builder: Builder, loop: Loop, added_to: Mapping[Value, Value]) -> list[Value]:
    """Adds `loop`, in which ranks now share inputs for their weights, and share accumulators.

    A result in `added_to` is summed in the accumulator of the one that it maps to.
    """
    first_input: dict[Value, Value] = {}  # For each variable among the shared operands.
    shared = zip(loop.shared_inputs, loop.shared_operands, strict=True)
    merged = {inner: first_input.setdefault(outer, inner) for inner, outer in shared}
    body = loop.body.with_ops([substitute(op, merged) for op in loop.body.ops])

    # The n-th accumulator of a type on one rank is also the n-th of that type on each other rank.
    positions: dict[Hashable, int] = {}
    counts: Counter[Hashable] = Counter()
    accumulator_of: list[int] = []
    kept: list[int] = []
    for i, (result, value) in enumerate(zip(loop.results, loop.outputs, strict=True)):
        if value in added_to:
            accumulator_of.append(accumulator_of[loop.outputs.index(added_to[value])])
            continue
        layout, spans = value.layout and value.layout.on(None), result.tag.rank is None
        key = loop.reductions[i], value.type, layout, i >= loop.first_gradient, spans
        position = positions.setdefault((key, counts[key, result.tag.rank]), len(positions))
        counts[key, result.tag.rank] += 1
        accumulator_of.append(position)
        if position == len(kept):
            kept.append(i)

    overlaid = replace(
        loop,
        outputs=tuple(loop.outputs[i] for i in kept),
        reductions=tuple(loop.reductions[i] for i in kept),
        accumulator_of=tuple(accumulator_of),
    )
    inputs = {inner: outer for outer, inner in first_input.items()}
    outputs = builder.add(overlaid.with_shared_inputs(body, inputs))
    return [outputs[position] for position in accumulator_of]
