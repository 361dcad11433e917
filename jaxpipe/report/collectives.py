"""The collectives that a program will emit, and how often each rank runs them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import jax

from jaxpipe.backend.places import Buffer
from jaxpipe.backend.ticks import TickLoop
from jaxpipe.ir.analysis import signature
from jaxpipe.ir.jaxprs import from_jaxpr
from jaxpipe.ir.layout import Axes, Sizes
from jaxpipe.ir.loop import Loop, Task
from jaxpipe.ir.ops import Collective, Cond, Scan, While
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.traits import Trait
from jaxpipe.report.figures import CollectiveFigures
from jaxpipe.report.names import joined_axes
from jaxpipe.sharding.moves import permute
from jaxpipe.sharding.ops import Guarded
from jaxpipe.target.links import SENT, Links

PHASES = {"F": "forward", "B": "backward", "W": "weight gradient"}


class Message(NamedTuple):
    """One operand of one of JAX's collectives, and the bytes that a device sends for it."""

    kind: str
    axes: Axes
    operand: Value
    sent: float
    devices: int


@dataclass(frozen=True)
class Messenger:
    """Finds what an op sends by tracing it alone, since keys and booleans travel as other types."""

    links: Links
    pipe_axis: str | None
    _known: dict[Hashable, list[Message]] = field(default_factory=dict)

    def of(self, op: Op) -> list[Message]:
        if not op.has(Trait.COMMUNICATES):
            return []
        key = signature(op), tuple(value.type for value in op.inputs)
        if key not in self._known:
            self._known[key] = self.traced(op.run, op.inputs)
        return self._known[key]

    def traced(self, fn: Callable[..., object], inputs: Sequence[Value]) -> list[Message]:
        trace = jax.make_jaxpr(fn, axis_env=list(self.links.sizes.items()))
        program = from_jaxpr(trace(*(value.struct for value in inputs)), final=True)
        messages = []
        for op in program.walk():
            if not (isinstance(op, Collective) and op.name in SENT):
                continue
            if axes := tuple(axis for axis in self.links.sizes if axis in op.axes):
                count = self.links.devices(op)
                share = SENT[op.name](count)
                messages += [Message(op.name, axes, x, share * x.nbytes, count) for x in op.payload]
        return messages


class _Context(NamedTuple):
    """When some ops run. `CollectiveFigures` explains the fields."""

    phase: str
    runs: tuple[int, ...]
    conditional: bool = False

    def times(self, count: int) -> "_Context":
        return self._replace(runs=tuple(n * count for n in self.runs))

    def collective(self, message: Message, where: str) -> CollectiveFigures:
        kind, axes, operand, sent, _ = message
        timing = self.phase, self.runs, round(sent * max(self.runs)), self.conditional
        return CollectiveFigures(kind, axes, operand.shape, str(operand.dtype), *timing, where)


def find_collectives(
    program: Program, ranks: int, messenger: Messenger
) -> tuple[CollectiveFigures, ...]:
    """The collectives of the lowered `program`, in its order."""
    return tuple(_walk(program.ops, _Context("step", (1,) * ranks), messenger))


def busiest(collectives: Sequence[CollectiveFigures]) -> tuple[int, int]:
    """The runs and bytes of the rank that sends most. A device runs only its own rank's jobs."""
    by_rank = []
    for rank in range(len(collectives[0].runs)):
        running = [each for each in collectives if each.runs[rank]]
        sent = sum(each.sent * each.runs[rank] / max(each.runs) for each in running)
        by_rank.append((sent, sum(each.runs[rank] for each in running)))
    sent, runs = max(by_rank)
    return runs, round(sent)


def sent_by_axes(collectives: Sequence[CollectiveFigures], sizes: Sizes) -> dict[str, int]:
    """The bytes that a device of the busiest rank sends over each set of axes."""
    groups: dict[str, list[CollectiveFigures]] = defaultdict(list)
    for each in collectives:
        groups[joined_axes(each.axes, sizes)].append(each)
    return {axes: busiest(group)[1] for axes, group in groups.items() if axes}


def _walk(
    ops: Sequence[Op], context: _Context, messenger: Messenger
) -> Iterator[CollectiveFigures]:
    for op in ops:
        inner = context
        if isinstance(op, Loop):
            yield from _loop(op, context, messenger)
            continue
        if isinstance(op, Guarded) and op.axes == (messenger.pipe_axis,):
            runs = tuple(n * (rank in op.indices) for rank, n in enumerate(context.runs))
            inner = context._replace(runs=runs)
        elif isinstance(op, Scan):
            inner = context.times(op.trips)
        elif isinstance(op, Cond | While):
            inner = context._replace(conditional=True)
        for body in op.bodies:
            yield from _walk(body.ops, inner, messenger)
        yield from (context.collective(message, op.tag.where) for message in messenger.of(op))


def _loop(loop: Loop, context: _Context, messenger: Messenger) -> Iterator[CollectiveFigures]:
    context = context.times(loop.microbatches)
    if not isinstance(loop, TickLoop):
        for op in loop.body.ops:
            yield from _walk([op], context._replace(phase=PHASES[Task.of(op).kind]), messenger)
        return
    for routine in loop.plan.routines:
        tasks = Counter(loop.rank_of(task.chunk) for task in routine.tasks)
        runs = tuple(n * (tasks[rank] + tasks[None]) for rank, n in enumerate(context.runs))
        phase = PHASES[routine.first_task.kind]
        yield from _walk(routine.program.ops, _Context(phase, runs), messenger)
    yield from _hand_offs(loop, len(context.runs), messenger)


def _hand_offs(loop: TickLoop, ranks: int, messenger: Messenger) -> Iterator[CollectiveFigures]:
    """An unguarded hand-off runs in every iteration of a stretch that needs it in any."""
    plan, allocation = loop.plan, loop.plan.allocation
    send = partial(permute, axis=loop.pipe_axis, pairs=[(0, 1)])
    for hand_off, departs in plan.departures.items():
        if not hand_off.channel.shift:
            continue
        count = int(departs.sum())
        if hand_off.late:
            due = departs.reshape(plan.iterations, -1)
            spans = (each.iterations for each in loop.surroundings.stretches)
            count = sum(len(span) for span in spans if due[span].any())
        context = _Context("hand-off", (count,) * ranks)
        for buffer in allocation.buffers(hand_off.channel):
            outbox = Value((allocation.rows[buffer], *buffer.row), buffer.dtype)
            [message] = messenger.traced(send, [outbox])
            yield context.collective(message, _maker(loop, buffer).tag.where or loop.tag.where)


def _maker(loop: TickLoop, buffer: Buffer) -> Op:
    """The op that makes the largest value in one of a channel's buffers."""
    values = []
    for places in loop.plan.allocation.places.values():
        values += [value for value, place in places.items() if place.buffer == buffer]
    return loop.body.producers[max(values, key=lambda value: value.nbytes)]
