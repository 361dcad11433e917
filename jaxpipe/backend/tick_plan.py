"""Everything that the tick loop needs to know, worked out before any of it is traced."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxpipe.backend.allocation import Allocation, Route, allocate, job_ticks
from jaxpipe.backend.offload import Copies, plan_copies
from jaxpipe.backend.places import Buffer, Channel, Place, rows_needed
from jaxpipe.backend.routines import (
    Routine,
    Sink,
    Source,
    Use,
    find_routines,
    streamed,
)
from jaxpipe.backend.sharing import share
from jaxpipe.ir.loop import Loop, Pipeline, Task
from jaxpipe.ir.program import Value
from jaxpipe.schedules import Table
from jaxpipe.target.platform import TPU_TILE, Platform, RowShape

_WORTH_FLATTENING = 1.25
"""Accumulators are flattened only if they would take this many times the room in their shapes."""

_MOST_TICKS = 0.75

IDLE = -1
"""In the table of jobs, the routine of a rank that has no job."""


class HandOff(NamedTuple):
    """The sending of a channel's outbox, at the start of the tick after the one that filled it.

    One that is `late` enters the inbox after that tick's job, and may travel beside it. The others
    enter it before the job, which reads them.
    """

    channel: Channel
    late: bool


@dataclass(frozen=True)
class JobRow:
    """One rank's entry for one tick in the table of jobs, in NumPy or as a tracer."""

    entries: Any

    @property
    def routine(self) -> Any:
        """The position of the routine to run, or `IDLE`."""
        return self.entries[0]

    @property
    def microbatch(self) -> Any:
        return self.entries[1]

    def slot(self, column: int) -> Any:
        return self.entries[2 + column]


@dataclass(frozen=True, eq=False)
class TickPlan:
    """A pipeline's code, buffers and tables.

    Attributes:
      jobs: The table of jobs. `jobs[tick, rank]` holds the entries of a `JobRow`.
      spanning: For each spanning task, its own table, in which `[tick]` is the same for all ranks.
      arrivals: For each hand-off, `[tick, rank]` is the inbox slot for what is sent in that tick.
      departures: For each hand-off with a `ppermute` of its own, whether any rank has something to
        send in each tick. A late one is here only if it travels beside the job. It then has no
        guard, which would prevent that. Any other is skipped when it carries nothing.
      weights: The place of each shared operand, by position, that is stacked with like ones.
      accumulators: Likewise for the accumulators. They also share buffers, flattened, if the ranks'
        gradients have different shapes.
      streamed: For each routine, the stacks that its scans read or write in a buffer or an
        accumulator a layer at a time, so that the job holds no copy of them.
      copies: Those of each stash in host memory.
    """

    table: Table
    platform: Platform
    routines: Sequence[Routine]
    allocation: Allocation
    jobs: np.ndarray
    spanning: Mapping[Task, np.ndarray]
    arrivals: Mapping[HandOff, np.ndarray]
    departures: Mapping[HandOff, np.ndarray]
    weights: Mapping[int, Place]
    accumulators: Mapping[int, Place]
    streamed: Mapping[Routine, Mapping[Value, Source | Sink]]
    copies: Sequence[Copies]

    @property
    def iterations(self) -> int:
        return len(self.table.ticks) // self.table.period

    def runs(self, routine: Routine) -> np.ndarray:
        """For each tick, whether any rank runs `routine` in it."""
        if routine.first_task in self.spanning:
            return self.spanning[routine.first_task][:, 0] != IDLE
        return (self.jobs[:, :, 0] == self.routines.index(routine)).any(1)

    def writes_in_loop(self, routine: Routine) -> bool:
        """Whether a scan of `routine` writes a stash or an accumulator, a layer at a time."""
        return not self.streamed[routine].keys().isdisjoint(routine.program.producers)

    def carrier(self, hand_off: HandOff) -> HandOff:
        """The one of `departures` whose `ppermute` brings what `hand_off` delivers."""
        return hand_off if hand_off in self.departures else hand_off._replace(late=False)

    @property
    def accumulator_rows(self) -> dict[Buffer, int]:
        """The length of each buffer of accumulators."""
        return rows_needed(self.accumulators.values())


def plan_ticks(loop: Pipeline, platform: Platform, saves_memory: bool) -> TickPlan:
    """Allocates the buffers of `loop`, finds its routines, and builds its tables.

    Unless it `saves_memory`, nothing is flattened where that would take time.
    """
    table = loop.table
    for row in platform.flat_rows:
        flat_row = row if saves_memory or row != TPU_TILE else None
        allocation = allocate(loop.body, table, flat_row, loop.offloaded)
        flattened = _flatten_accumulators(loop, row) if saves_memory else {}
        slots = max(allocation.host_stashes.values(), default=0)
        ends = [*allocation.rows.values(), *(n * slots for n in allocation.host_rows.values())]
        ends += [place.end for place in flattened.values()]
        if max(ends, default=0) < 2**31:
            break
    routines, weights, accumulators = share(loop, find_routines(loop, allocation), flattened)
    arrivals, departures = _hand_offs(table, allocation, platform)
    uses = {task: (i, use) for i, each in enumerate(routines) for task, use in each.tasks.items()}
    spanning = sorted((task for task in uses if task.chunk in loop.spanning), key=lambda t: t.order)
    return TickPlan(
        table=table,
        platform=platform,
        routines=routines,
        allocation=allocation,
        jobs=_job_table(table, {t: x for t, x in uses.items() if t not in spanning}),
        spanning={
            x: _job_table(table, {x: uses[x]})[:, table.placement[x.chunk]] for x in spanning
        },
        arrivals=arrivals,
        departures=departures,
        weights=weights,
        accumulators=accumulators,
        streamed={each: streamed(loop, each, weights, accumulators) for each in routines},
        copies=plan_copies(table, allocation, platform),
    )


def _job_table(table: Table, uses: Mapping[Task, tuple[int, Use]]) -> np.ndarray:
    """The table of the jobs of some tasks. `uses` has the position of each one's routine."""
    width = 2 + max((len(use.columns) for _, use in uses.values()), default=0)
    jobs = np.full((len(table.ticks), table.ranks, width), IDLE, np.int32)
    ticks, count = job_ticks(table), table.microbatches
    for task, (position, use) in uses.items():
        when = [ticks[task.on(microbatch)] for microbatch in range(count)]
        entries = np.array([[position] * count, range(count), *use.columns]).T
        jobs[when, table.placement[task.chunk], : entries.shape[1]] = entries
    return jobs


def _hand_offs(
    table: Table, allocation: Allocation, platform: Platform
) -> tuple[dict[HandOff, np.ndarray], dict[HandOff, np.ndarray]]:
    """`TickPlan.arrivals` and `TickPlan.departures`."""
    ticks, shape = job_ticks(table), (len(table.ticks), table.ranks)
    arrivals: dict[HandOff, np.ndarray] = {}
    departures: dict[HandOff, np.ndarray] = defaultdict(lambda: np.zeros(len(table.ticks), bool))
    for saved, slots in allocation.inbox_slots.items():
        channel = saved.use
        assert isinstance(channel, Channel)
        for microbatch, slot in enumerate(slots) if saved.route is Route.SENT else ():
            life = saved.lifetime(microbatch, ticks)
            sent = life.written + 1
            hand_off = HandOff(channel, late=life.stored > sent)
            if hand_off not in arrivals:
                arrivals[hand_off] = np.full(shape, allocation.inboxes[channel] - 1, np.int32)
            arrivals[hand_off][sent, saved.rank] = slot
            departures[hand_off][sent] = True
    for late in [hand_off for hand_off in departures if hand_off.late]:
        early = late._replace(late=False)
        alone = departures[late] & ~departures.get(early, np.False_)
        if not (platform.overlaps_hand_offs and _is_worth_overlapping(table, alone)):
            departures[early] |= departures.pop(late)
    return dict(sorted(arrivals.items())), dict(sorted(departures.items()))


def _is_worth_overlapping(table: Table, needed: np.ndarray) -> bool:
    """Whether a `ppermute` that is `needed` in some ticks should run in every iteration.

    It then hides behind those ticks' jobs. If ticks have phases, it carries nothing only while the
    pipeline fills or drains. In other tables, half of its runs could be in vain.
    """
    hidden = sum(any(tick) for tick in itertools.compress(table.ticks, needed))
    return hidden > 0 if table.period > 1 else hidden >= _MOST_TICKS * len(table.ticks)


def _flatten_accumulators(loop: Loop, row: RowShape) -> dict[int, Place]:
    """The place of each accumulator that is a sum, or nothing if flattening saves too little.

    Accumulators of different ranks may overlap. Those that most ranks have are laid down first.
    """
    ranks: list[set[int | None]] = [set() for _ in loop.outputs]
    for result, position in zip(loop.results, loop.accumulator_of, strict=True):
        ranks[position].add(loop.rank_of(result.tag.chunk))
    sums = [i for i, reduction in enumerate(loop.reductions) if reduction.is_sum]
    sums = [i for i in sums if None not in ranks[i]]  # Every rank needs a spanning chunk's.
    ends: dict[tuple[Buffer, int | None], int] = defaultdict(int)
    places = {}
    for i in sorted(sums, key=lambda i: -len(ranks[i])):
        buffer, rows = Buffer.holding(loop.outputs[i], None, row)
        offset = max(ends[buffer, rank] for rank in ranks[i])
        ends.update({(buffer, rank): offset + rows for rank in ranks[i]})
        places[i] = Place(buffer, offset, rows)
    flat = sum(buffer.row_bytes * rows for buffer, rows in rows_needed(places.values()).items())
    return places if sum(loop.outputs[i].nbytes for i in sums) > _WORTH_FLATTENING * flat else {}
