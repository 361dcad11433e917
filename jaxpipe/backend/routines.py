"""Routines: the code of a loop's jobs, with where it reads its inputs and writes its results.

Tasks whose code and places are the same share one routine, whatever their rank. So like layers are
compiled once. What differs between their jobs, the slots, is looked up in a table as the loop runs.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from jaxpipe.backend.allocation import Allocation, Route, SavedValues
from jaxpipe.backend.places import Channel, HostStash, Place
from jaxpipe.ir.analysis import program_signature
from jaxpipe.ir.loop import Loop, Result, Task, ops_by_task
from jaxpipe.ir.ops import Layer, Scan
from jaxpipe.ir.program import Program, Value
from jaxpipe.ir.rewrite import free_values


@dataclass(frozen=True)
class Operand:
    """The input of the loop's body at `position`: shared, or this micro-batch's slice.

    With a `column`, the job reads the input that lies so many rows after that one in their buffer.
    """

    position: int
    column: int | None = None


@dataclass(frozen=True)
class Stored:
    """A place in a stash or an inbox. The job's `column` in the table of jobs has the slot.

    A spanning job runs on all ranks, but writes an inbox only on the one `rank`.
    """

    place: Place
    column: int
    rank: int | None = None


@dataclass(frozen=True)
class Sent:
    """A place in the outbox of a channel, or of a stash in host memory."""

    place: Place


@dataclass(frozen=True)
class Fetched:
    """A place in the slot that was fetched from a stash in host memory, in the last tick."""

    place: Place


@dataclass(frozen=True)
class Added:
    """The accumulator at `position` among the loop's results. See `Operand` for `column`."""

    position: int
    column: int | None = None


Source = Operand | Stored | Sent | Fetched
Sink = Stored | Sent | Added


class Use(NamedTuple):
    """How one task runs a routine.

    Attributes:
      program: The task's own ops. They are the routine's, on other values.
      columns: For each of the routine's columns, each micro-batch's entry: a row of a buffer, or an
        index into an inbox.
    """

    program: Program
    columns: Sequence[Sequence[int]]


@dataclass(frozen=True, eq=False)
class Routine:
    """A program, with a source for each input, a sink for each output, and the tasks it serves."""

    program: Program
    sources: tuple[Source, ...]
    sinks: tuple[Sink, ...]
    tasks: dict[Task, Use] = field(default_factory=dict)

    @property
    def first_task(self) -> Task:
        """All tasks of a routine are of this one's kind."""
        return next(iter(self.tasks))


def find_routines(loop: Loop, allocation: Allocation) -> list[Routine]:
    """The routines of all tasks: the forward ones, the backward ones, and the weight gradients."""
    tasks = ops_by_task(loop.body)
    written: dict[Task, list[SavedValues]] = defaultdict(list)
    holding: dict[tuple[Value, Task], SavedValues] = {}  # By value, and the task that reads it.
    for saved in allocation.places:
        written[saved.writer].append(saved)
        holding |= {(value, task): saved for value in saved.values for task in saved.readers}
    operands = {value: Operand(i) for i, value in enumerate(loop.body.inputs)}
    accumulators = dict(zip(loop.body.outputs, map(Added, loop.accumulator_of), strict=True))

    routines: dict[Hashable, Routine] = {}
    for task in sorted(tasks, key=lambda task: task.kind_index):
        ops, columns = tasks[task], _Columns(allocation)
        inputs = free_values(ops)
        sources = tuple(
            operands.get(value) or columns.source(value, holding[value, task]) for value in inputs
        )
        results: list[tuple[Value, Sink]] = [
            (op.outputs[0], accumulators[op.outputs[0]]) for op in ops if isinstance(op, Result)
        ]
        for saved in written[task]:
            results += [(value, columns.sink(value, saved)) for value in saved.values]
        program = Program(tuple(inputs), tuple(ops), tuple(value for value, _ in results))
        sinks = tuple(sink for _, sink in results)
        alone = task.chunk if task.chunk in loop.spanning else None
        key = task.kind, alone, program_signature(program), sources, sinks
        routine = routines.setdefault(key, Routine(program, sources, sinks))
        routine.tasks[task] = Use(program, [slots for _, slots in columns.numbers])
    return list(routines.values())


def streamed(
    loop: Loop, routine: Routine, weights: Collection[int], accumulators: Mapping[int, Place]
) -> dict[Value, Source | Sink]:
    """The stacked operands and results of the routine's scans that can stay where they are kept.

    `weights` and `accumulators` are those that lie in buffers, by their positions.
    """
    program, uses = routine.program, Counter(routine.program.outputs)
    values, ends = (*program.inputs, *program.outputs), (*routine.sources, *routine.sinks)
    kept_in: dict[Value, Source | Sink] = dict(zip(values, ends, strict=True))
    stacks: dict[Value, Source | Sink] = {}
    for scan in program.find(Scan):
        if isinstance(scan, Layer):  # It has no stacks.
            continue
        stacks |= {v: kept_in[v] for v in scan.stacked_inputs if v in program.inputs}
        for value in scan.outputs[scan.carries :]:
            readers = program.consumers[value]
            if not readers and uses[value] == 1:
                stacks[value] = kept_in[value]
            elif list(map(type, readers)) == [Result] and not uses[value]:
                stacks[value] = kept_in[readers[0].outputs[0]]

    def has_layers(stack: Value, where: Source | Sink) -> bool:
        if isinstance(where, Operand):
            return where.position in weights
        if isinstance(where, Added):
            place, is_sum = accumulators.get(where.position), loop.reductions[where.position].is_sum
            return is_sum and (place is None or place.has_layers(stack))
        return not isinstance(where.place.buffer.use, Channel) and where.place.has_layers(stack)

    return {v: where for v, where in stacks.items() if v.size and has_layers(v, where)}


class _Columns:
    """Numbers the columns that one task needs in the table of jobs."""

    def __init__(self, allocation: Allocation) -> None:
        self.allocation = allocation
        self.numbers: dict[tuple[SavedValues, tuple[int, ...]], int] = {}

    def source(self, value: Value, saved: SavedValues) -> Stored | Sent | Fetched:
        if isinstance(saved.use, HostStash):
            return Fetched(self.allocation.places[saved][value])
        if saved.route is Route.ONLY_OUTBOX:
            return Sent(self.allocation.places[saved][value])
        return self._stored(value, saved)

    def sink(self, value: Value, saved: SavedValues) -> Stored | Sent:
        if saved.route is Route.ONLY_INBOX:
            return replace(self._stored(value, saved), rank=saved.rank)
        if saved.route or isinstance(saved.use, HostStash):
            return Sent(self.allocation.places[saved][value])
        return self._stored(value, saved)

    def _stored(self, value: Value, saved: SavedValues) -> Stored:
        """Values that are saved together share a column, unless their buffers' slots differ."""
        place = self.allocation.places[saved][value]
        if isinstance(saved.use, Channel):
            slots = self.allocation.inbox_slots[saved]
        else:
            slots = self.allocation.stash_rows[saved, place.buffer]
        return Stored(place, self.numbers.setdefault((saved, tuple(slots)), len(self.numbers)))
