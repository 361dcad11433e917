"""The overlay pass: from ops that each belong to a rank to one program that every rank runs.

Like arrays of different ranks share one variable, each rank holding its own. Then the same op on
the same variables serves all ranks at once, so it is kept once. An op that a rank has no use for
runs there on filler, which needs no guard, and lets XLA fuse the optimizer and update in place.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from jaxpipe.ir import loop as loops
from jaxpipe.ir.analysis import signature
from jaxpipe.ir.layout import Layout
from jaxpipe.ir.program import Op, Program, Tag, Value
from jaxpipe.ir.rewrite import Builder, prune, substitute
from jaxpipe.ir.trace import LOOP
from jaxpipe.pipeline.branches import is_safe_on_any_operands
from jaxpipe.sharding import lowering


@dataclass(frozen=True)
class Slot:
    """One argument or result of the emitted program.

    Attributes:
      leaves: The step's leaves in it: one on the whole mesh, or at most one on each rank.
      ranks: The rank of each of them, or nothing for the whole mesh.
      layout: Their layout within their rank.
    """

    leaves: tuple[int, ...]
    ranks: tuple[int, ...]
    layout: Layout


def find_slots(
    values: Sequence[Value], layouts: Sequence[Layout], seats: Sequence[Hashable]
) -> list[Slot]:
    """Leaves on different ranks share a slot if they have the same seat, type and layout."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    counts: Counter[Hashable] = Counter()
    for i, (value, layout, seat) in enumerate(zip(values, layouts, seats, strict=True)):
        key = seat, value.type, value.weak, layout.on(None)
        groups[i if layout.stage is None else (key, counts[key, layout.stage])].append(i)
        counts[key, layout.stage] += 1
    return [
        Slot(
            tuple(leaves),
            tuple(stage for i in leaves if (stage := layouts[i].stage) is not None),
            layouts[leaves[0]].on(None),
        )
        for leaves in groups.values()
    ]


def overlay(
    program: Program,
    inputs: Sequence[Slot],
    layouts: Sequence[Layout],
    seats: Mapping[int, Hashable],
    pipe_axis: str | None,
    ranks: int,
) -> tuple[Program, list[Slot]]:
    """The program on the slots `inputs`, and the slots of its results.

    `layouts` are the outputs'. One that has an entry in `seats` is seated by it, like an input.
    """
    variables = {program.inputs[i]: program.inputs[s.leaves[0]] for s in inputs for i in s.leaves}
    builder = Builder()
    known: dict[Hashable, tuple[Value, ...]] = {}
    results: Sequence[Value]
    for original in program.ops:
        op = substitute(original, variables)
        if op.name == LOOP:
            results = _overlay_loop(builder, op)
        elif op.name == "deal" or (op.name == "by_rank" and len(set(op.inputs)) == 1):
            results = [op.inputs[0]] * len(op.outputs)
        elif op.tag.rank is not None and pipe_axis and not is_safe_on_any_operands(op):
            results = builder.add(lowering.on_one_device(op, (pipe_axis,), op.tag.rank))
        elif op.effect or ranks == 1:
            results = builder.add(op)
        else:
            key = signature(op), op.inputs
            results = known[key] = known.get(key) or builder.add(op)
        variables.update(zip(op.outputs, results, strict=True))

    results = [variables[value] for value in program.outputs]
    keys = [seats.get(i, value) for i, value in enumerate(results)]
    outputs = find_slots(program.outputs, layouts, keys)
    joined = [_join(builder, [results[i] for i in s.leaves], s, pipe_axis, ranks) for s in outputs]
    arguments = [program.inputs[slot.leaves[0]] for slot in inputs]
    return prune(builder.program(arguments, joined)), outputs


def _join(
    builder: Builder, parts: Sequence[Value], slot: Slot, pipe_axis: str | None, ranks: int
) -> Value:
    distinct = list(dict.fromkeys(parts))
    if len(distinct) == 1:
        return parts[0]
    choice = {rank: distinct.index(part) for rank, part in zip(slot.ranks, parts, strict=True)}
    params = {"axis": pipe_axis, "choices": tuple(choice.get(rank, 0) for rank in range(ranks))}
    op = Op("by_rank", tuple(distinct), (parts[0].fresh(),), lowering.by_rank, params, Tag())
    return builder.add(op)[0]


def _overlay_loop(builder: Builder, loop: Op) -> list[Value]:
    """Ranks read their weights from shared inputs, and add into shared `totals`."""
    first: dict[Value, Value] = {}
    operands = loops.operands(loop)
    merged = {inner: first.setdefault(operands[inner], inner) for inner in loops.whole_inputs(loop)}
    body = loop.body.with_ops([substitute(op, merged) for op in loop.body.ops])

    numbers: dict[Hashable, int] = {}
    counts: Counter[Hashable] = Counter()
    totals: dict[int, tuple[str, Value]] = {}
    slots = []
    first_gradient = len(loop.outputs) - loop.params["gradients"]
    for i, (result, kind) in enumerate(
        zip(loops.result_ops(loop), loop.params["kinds"], strict=True)
    ):
        total = loop.outputs[i]
        key = kind, total.type, total.layout and total.layout.on(None), i >= first_gradient
        slots.append(numbers.setdefault((key, counts[key, result.tag.rank]), len(numbers)))
        counts[key, result.tag.rank] += 1
        totals.setdefault(slots[-1], (kind, total))

    kinds, outputs = tuple(kind for kind, _ in totals.values()), [v for _, v in totals.values()]
    params = {**loop.params, "kinds": kinds, "totals": tuple(slots)}
    shared = replace(loop, outputs=tuple(outputs), params=params)
    builder.add(loops.with_whole_inputs(shared, body, {v: k for k, v in first.items()}))
    return [outputs[slot] for slot in slots]
