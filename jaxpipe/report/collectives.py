"""The collectives that a program will emit, and how often each rank runs them."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import jax

from jaxpipe.ir.analysis import signature
from jaxpipe.ir.layout import Axes, Sizes, ways
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.trace import LOOP, from_jaxpr
from jaxpipe.ir.verify import named_axes
from jaxpipe.pipeline.buffers import Pool
from jaxpipe.pipeline.machine import Machine
from jaxpipe.report.figures import Collective
from jaxpipe.sharding.lowering import permute

_SENT: dict[str, Callable[[int], float]] = {
    "all_gather": lambda n: n - 1,
    "all_to_all": lambda n: (n - 1) / n,
    "reduce_scatter": lambda n: (n - 1) / n,
    "ppermute": lambda n: n > 1,
    **dict.fromkeys(("psum", "pmax", "pmin"), lambda n: 2 * (n - 1) / n),
}
"""What each device of a ring of n sends, as a multiple of its operand."""

PHASES = {"F": "forward", "B": "backward", "W": "weight gradient"}


class Message(NamedTuple):
    """One operand of one of JAX's collectives, and the bytes that a device sends for it."""

    kind: str
    axes: Axes
    operand: Value
    sent: float


@dataclass(frozen=True)
class Messenger:
    """Finds what an op sends by tracing it alone, since keys and booleans travel as other types."""

    sizes: Sizes
    _known: dict[Hashable, list[Message]] = field(default_factory=dict)

    def of(self, op: Op) -> list[Message]:
        if op.name not in _SENT and op.name != "psum_scatter":
            return []
        key = signature(op), tuple(value.type for value in op.inputs)
        if key not in self._known:
            self._known[key] = self.traced(partial(op.run, op), op.inputs)
        return self._known[key]

    def traced(self, fn: Callable[..., object], inputs: Sequence[Value]) -> list[Message]:
        trace = jax.make_jaxpr(fn, axis_env=list(self.sizes.items()))
        program = from_jaxpr(trace(*(value.struct for value in inputs)), final=True)
        return [
            Message(op.name, axes, x, x.nbytes * _SENT[op.name](self._devices(op)))
            for op in program.walk()
            if op.name in _SENT and (axes := tuple(a for a in self.sizes if a in named_axes(op)))
            for x in op.inputs
        ]

    def _devices(self, op: Op) -> int:
        groups = op.params.get("axis_index_groups")
        return len(groups[0]) if groups else ways(named_axes(op), self.sizes)


class _Context(NamedTuple):
    """When some ops run."""

    phase: str
    runs: tuple[int, ...]
    conditional: bool = False

    def times(self, count: int) -> "_Context":
        return self._replace(runs=tuple(n * count for n in self.runs))

    def collective(self, message: Message, where: str) -> Collective:
        kind, axes, operand, sent = message
        timing = self.phase, self.runs, round(sent * max(self.runs)), self.conditional
        return Collective(kind, axes, operand.shape, str(operand.dtype), *timing, where)


def find_collectives(program: Program, ranks: int, messenger: Messenger) -> tuple[Collective, ...]:
    """Those of the lowered `program`, in its order."""
    return tuple(_walk(program.ops, _Context("step", (1,) * ranks), messenger))


def _walk(ops: Sequence[Op], context: _Context, messenger: Messenger) -> Iterator[Collective]:
    for op in ops:
        inner = context
        if op.name == LOOP:
            yield from _loop(op, context, messenger)
            continue
        if guarded := op.params.get("op"):
            if op.tag.rank is not None and context.phase == "step":
                runs = tuple(n * (rank == op.tag.rank) for rank, n in enumerate(context.runs))
                inner = context._replace(runs=runs)
            yield from _walk([guarded], inner, messenger)
            continue
        if op.name == "scan":
            inner = context.times(op.params["length"])
        elif op.name in ("cond", "while"):
            inner = context._replace(conditional=True)
        for body in op.bodies:
            yield from _walk(body.ops, inner, messenger)
        yield from (context.collective(message, op.tag.where) for message in messenger.of(op))


def _loop(loop: Op, context: _Context, messenger: Messenger) -> Iterator[Collective]:
    context = context.times(loop.inputs[1].shape[0])
    if "machine" not in loop.params:
        for op in loop.body.ops:
            yield from _walk([op], context._replace(phase=PHASES[op.tag.role.value]), messenger)
        return
    machine: Machine = loop.params["machine"]
    for routine in machine.routines:
        tasks = Counter(machine.table.placement[chunk] for _, chunk in routine.columns)
        runs = tuple(n * tasks[rank] for rank, n in enumerate(context.runs))
        yield from _walk(routine.program.ops, _Context(PHASES[routine.kind], runs), messenger)
    yield from _hand_offs(loop, len(context.runs), messenger)


def _hand_offs(loop: Op, ranks: int, messenger: Messenger) -> Iterator[Collective]:
    """An unguarded hand-off runs in every iteration, even one in which it carries nothing."""
    machine: Machine = loop.params["machine"]
    table, buffers = machine.table, machine.buffers
    send = partial(permute, axis=loop.params["axis"], pairs=[(0, 1)])
    for trip, departs in machine.departures.items():
        if not trip.wire.shift:
            continue
        count = int(departs.sum()) if machine.is_guarded(trip) else len(table.ticks) // table.period
        context = _Context("hand-off", (count,) * ranks)
        for pool in (pool for pool in buffers.rows if pool.use == trip.wire):
            [message] = messenger.traced(send, [Value((buffers.rows[pool], *pool.row), pool.dtype)])
            yield context.collective(message, _maker(loop, pool).tag.where or loop.tag.where)


def _maker(loop: Op, pool: Pool) -> Op:
    """The op that makes the largest value in a wire's pool."""
    places = loop.params["machine"].buffers.places.values()
    values = [value for each in places for value, place in each.items() if place.pool == pool]
    return loop.body.producers[max(values, key=lambda value: value.nbytes)]
