"""Deciding which collectives around a pipeline travel beside its jobs, and in which ticks.

With FSDP and three chunks on a rank, only the first chunk's weights must be gathered before the
loop. The second's are read some ticks later, and the third's later still. Likewise the last chunk's
gradients are complete while the others are still being summed. So the table is cut into
*stretches*, each of which is a scan of its own, with some of those collectives beside its jobs:

    ticks     F0 F0    F1 F1    F2 B2 ... F2 B2    B1 B1       B0 B0
    beside    gather 1 gather 2                    scatter 2   scatter 1

Each iteration of a stretch sends one piece of each array, since a hand-off would have to wait
behind a whole one. A stretch has only its own jobs' code, so the code grows threefold at most.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxpipe.backend.pieces import pays_in_pieces
from jaxpipe.backend.routines import Added, Operand, Routine
from jaxpipe.backend.tick_plan import TickPlan
from jaxpipe.ir.loop import Loop, Pipeline
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.rewrite import ancestors
from jaxpipe.sharding.ops import Reshard
from jaxpipe.target.timer import Timer

_MOST_OPS = 25_000
"""The stretches together get no more ops than this. XLA takes about 3 ms of one core for each."""


class Stretch(NamedTuple):
    """Consecutive iterations of the tick loop, and the collectives that travel beside them."""

    iterations: range
    transfers: Sequence[Reshard] = ()


class Surroundings(NamedTuple):
    """The ops around a loop that run among its iterations.

    Attributes:
      stretches: They have all of the loop's iterations, in order.
      before: The transfers that lead to the loop's operands, and the ops between them and it.
      after: Likewise for its results.
    """

    stretches: Sequence[Stretch]
    before: Sequence[Op] = ()
    after: Sequence[Op] = ()


def plan_stretches(program: Program, loop: Loop, plan: TickPlan, timer: Timer) -> Surroundings:
    """Finds the transfers for `loop`, which is an op of `program` and runs by `plan`."""
    count, position = plan.iterations, program.ops.index(loop)
    if not plan.platform.overlaps_transfers:
        return Surroundings([Stretch(range(count))])
    needed, complete = first_reads(loop, plan), completions(loop, plan)
    # A chunk's turn has an iteration for each rank, or half as many where W jobs fill the drain.
    gap = max(plan.table.ranks // 2, 2)
    filled = min(complete.values(), default=count)
    filling = _spaced([0, *sorted(x for x in needed.values() if x <= filled)], gap)
    draining = _spaced([count, *sorted(complete.values(), reverse=True)], gap)[::-1]
    filling, draining = _within_limit(filling, draining, plan)

    transfers: dict[range, list[Reshard]] = defaultdict(list)
    # What lies between two loops may move only into the first.
    earlier, later = program.ops[:position], program.ops[position + 1 :]
    earlier = () if any(isinstance(op, Pipeline) for op in earlier) else earlier
    later = tuple(itertools.takewhile(lambda op: not isinstance(op, Pipeline), later))
    before = _latest(program, earlier, loop, needed, filling, timer, transfers)
    after = _earliest(later, complete, draining, timer, transfers)
    edges = sorted({0, count}.union(*((each.start, each.stop) for each in transfers)))
    spans = map(range, edges, edges[1:])
    return Surroundings([Stretch(each, transfers.get(each, ())) for each in spans], before, after)


def _within_limit(
    filling: list[int], draining: list[int], plan: TickPlan
) -> tuple[list[int], list[int]]:
    """The edges of the first stretches and of the last, as many as the code has room for."""
    sizes = {routine: sum(1 for _ in routine.program.walk()) for routine in plan.routines}
    runs = {routine: plan.runs(routine).reshape(plan.iterations, -1) for routine in plan.routines}

    def size(edges: Sequence[int]) -> int:
        total = 0
        for start, stop in itertools.pairwise(edges):
            for routine, ops in sizes.items():  # It has a copy in each phase that runs it.
                total += ops * int(runs[routine][start:stop].any(0).sum())
        return total

    for kept in range(max(len(filling), len(draining)), 1, -1):
        if size([*filling[:kept], *draining[-kept:]]) <= _MOST_OPS:
            return filling[:kept], draining[-kept:]
    return filling[:1], draining[-1:]


def first_reads(loop: Loop, plan: TickPlan) -> dict[Value, int]:
    """The first iteration that needs each of the loop's operands."""
    found = dict.fromkeys(loop.inputs, 0)
    read: dict[Value, int] = {}
    for routine in plan.routines:
        first = int(_iterations_of(routine, plan)[0])
        for source in routine.sources:
            if isinstance(source, Operand):
                value = loop.body_operands()[source.position]
                read[value] = min(read.get(value, first), first)
    # Weights that share a buffer are stacked before the loop.
    at_once = loop.seed, loop.coefficients, *(loop.body_operands()[i] for i in plan.weights)
    return found | read | dict.fromkeys(at_once, 0)


def completions(loop: Loop, plan: TickPlan) -> dict[Value, int]:
    """The number of iterations after which each of the loop's results is complete."""
    written: dict[int, int] = {}
    for routine in plan.routines:
        end = int(_iterations_of(routine, plan)[-1]) + 1
        for sink in routine.sinks:
            # To take one out of a common buffer early would need room beside the stashes.
            if isinstance(sink, Added) and sink.position not in plan.accumulators:
                written[sink.position] = max(written.get(sink.position, 0), end)
    return {value: written.get(i, plan.iterations) for i, value in enumerate(loop.outputs)}


def _iterations_of(routine: Routine, plan: TickPlan) -> np.ndarray:
    return np.flatnonzero(plan.runs(routine)) // plan.table.period


def _spaced(points: Iterable[int], gap: int) -> list[int]:
    """The first of `points`, and then each one that is at least `gap` from the last one kept."""
    kept: list[int] = []
    for point in points:
        if not kept or abs(point - kept[-1]) >= gap:
            kept.append(point)
    return kept


def _can_move(op: Op) -> bool:
    return op.is_harmless and not (op.is_expensive or op.tag.checkpoints)


def _latest(
    program: Program,
    ops: Sequence[Op],
    loop: Loop,
    needed: Mapping[Value, int],
    edges: Sequence[int],
    timer: Timer,
    transfers: dict[range, list[Reshard]],
) -> list[Op]:
    """Puts each collective among `ops` in the last stretch that ends before it is needed.

    `edges` are where the stretches start and end. Returns the ops that have moved into the loop.
    """
    starts: dict[Op, int] = {}  # The iteration by which each op must start.
    chosen, outputs = set[Op](), set(program.outputs)
    for op in reversed(ops):
        if not (_can_move(op) and outputs.isdisjoint(op.outputs)):
            continue
        deadlines = []
        for value in op.outputs:
            for reader in program.consumers[value]:
                deadlines.append(needed[value] if reader is loop else starts.get(reader, 0))
        starts[op] = min(deadlines, default=0)
        last = bisect.bisect_right(edges, starts[op]) - 1
        if last > 0 and isinstance(op, Reshard):
            span = range(edges[last - 1], edges[last])
            if pays_in_pieces(op, len(span), timer):
                transfers[span].append(op)
                chosen.add(op)
                starts[op] = span.start

    moved, made = [], set[Value]()
    for op in ops:
        if op in chosen or not made.isdisjoint(op.inputs):
            moved.append(op)
            made.update(op.outputs)
    return moved


def _earliest(
    ops: Sequence[Op],
    complete: Mapping[Value, int],
    edges: Sequence[int],
    timer: Timer,
    transfers: dict[range, list[Reshard]],
) -> list[Op]:
    """Like `_latest`, with the first stretch that starts after a collective's operands are made."""
    ready, chosen = dict(complete), set[Op]()
    for op in ops:
        start = max((ready.get(value, 0) for value in op.inputs), default=0)
        end = start if _can_move(op) else edges[-1]
        first = bisect.bisect_left(edges, end)
        if end > 0 and first + 1 < len(edges) and isinstance(op, Reshard):
            span = range(edges[first], edges[first + 1])
            if pays_in_pieces(op, len(span), timer):
                transfers[span].append(op)
                chosen.add(op)
                end = span.stop
        ready.update(dict.fromkeys(op.outputs, end))
    return ancestors(ops, (), also=chosen)
