"""Everything that the tick loop needs to know, worked out before any of it is traced."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxpipe.ir.evaluate import scan_parts
from jaxpipe.ir.program import Op, Value
from jaxpipe.pipeline.buffers import (
    TILE,
    Buffers,
    Lane,
    Place,
    Pool,
    Wire,
    allocate,
    arrival,
    job_ticks,
    lifetime,
    pool_for,
)
from jaxpipe.pipeline.reductions import SUMS
from jaxpipe.pipeline.routines import Added, Routine, Stored, find_routines, total_ranks
from jaxpipe.schedules import Table

_WORTH_FLATTENING = 1.25
_LINE: Lane = (1024,)


class Trip(NamedTuple):
    """A wire's payload on its way. It leaves a tick after it is made; a `late` one beside a job."""

    wire: Wire
    late: bool


@dataclass(frozen=True, eq=False)
class Machine:
    """A loop, ready to run.

    Attributes:
      jobs: `[tick, rank]` holds the number of a routine or -1, the micro-batch, and the
        routine's columns.
      arrivals: For each trip, `[tick, rank]` is the inbox slot for what is sent in that tick.
      departures: For each trip, whether any rank sends something in each tick.
      pooled: The totals that lie flattened in a pool, because ranks' shapes differ.
      streamed: For each routine, the stacks that its scans read or write in a stash or a total, a
        layer at a time, so that the job holds no copy of them.
      overlaps: Whether a hand-off can travel while a job runs. On a CPU it blocks its thread.
    """

    table: Table
    routines: Sequence[Routine]
    buffers: Buffers
    jobs: np.ndarray
    arrivals: Mapping[Trip, np.ndarray]
    departures: Mapping[Trip, np.ndarray]
    pooled: Mapping[int, Place]
    streamed: Mapping[Routine, Mapping[Value, Stored | Added]]
    overlaps: bool

    def is_guarded(self, trip: Trip) -> bool:
        """Whether it is skipped when it carries nothing. A guard keeps it from overlapping."""
        return not (self.overlaps and trip.late)

    @property
    def pool_rows(self) -> dict[Pool, int]:
        """The length of each pool of totals."""
        rows: dict[Pool, int] = defaultdict(int)
        for place in self.pooled.values():
            rows[place.pool] = max(rows[place.pool], place.offset + place.rows)
        return dict(rows)


def build_machine(loop: Op, platform: str) -> Machine:
    table: Table = loop.params["table"]
    # Indices have 32 bits, so only small pools can have rows of one entry.
    lanes: dict[str, list[Lane]] = {"cpu": [(), _LINE], "tpu": [TILE]}
    for lane in lanes.get(platform, [_LINE]):
        buffers, pooled = allocate(loop.body, table, lane), _pool_totals(loop, lane)
        ends = [*buffers.rows.values(), *(place.offset + place.rows for place in pooled.values())]
        if max(ends, default=0) < 2**31:
            break
    routines = find_routines(loop, buffers)
    jobs = _job_table(table, routines)
    streamed = {routine: _streamed(routine, loop.params["kinds"], pooled) for routine in routines}
    trips = _trips(table, buffers)
    return Machine(table, routines, buffers, jobs, *trips, pooled, streamed, platform != "cpu")


def _job_table(table: Table, routines: Sequence[Routine]) -> np.ndarray:
    entries = {}
    for number, routine in enumerate(routines):
        for task, columns in routine.columns.items():
            count = table.microbatches
            entries[task] = np.array([[number] * count, range(count), *columns]).T
    width = max((entry.shape[1] for entry in entries.values()), default=2)
    jobs = np.full((len(table.ticks), table.ranks, width), -1, np.int32)
    for job, tick in job_ticks(table).items():
        if (entry := entries.get((job.kind, job.chunk))) is not None:
            jobs[tick, table.placement[job.chunk], : entry.shape[1]] = entry[job.microbatch]
    return jobs


def _trips(table: Table, buffers: Buffers) -> tuple[dict[Trip, np.ndarray], dict[Trip, np.ndarray]]:
    ticks, shape = job_ticks(table), (len(table.ticks), table.ranks)
    arrivals: dict[Trip, np.ndarray] = {}
    departures: dict[Trip, np.ndarray] = defaultdict(lambda: np.zeros(len(table.ticks), bool))
    for bundle, slots in buffers.slots.items():
        wire = bundle.use
        assert isinstance(wire, Wire)
        for microbatch, slot in enumerate(slots):
            written, first_read, _ = lifetime(bundle, microbatch, ticks)
            trip = Trip(wire, late=arrival(written, first_read) > written + 1)
            if trip not in arrivals:
                arrivals[trip] = np.full(shape, buffers.inboxes[wire] - 1, np.int32)
            arrivals[trip][written + 1, bundle.rank] = slot
            departures[trip][written + 1] = True
    return dict(sorted(arrivals.items())), dict(sorted(departures.items()))


def _pool_totals(loop: Op, lane: Lane) -> dict[int, Place]:
    """Totals of different ranks may overlap. Those that most ranks have are laid down first."""
    ranks = total_ranks(loop)
    sums = [i for i, kind in enumerate(loop.params["kinds"]) if kind in SUMS]
    ends: dict[tuple[Pool, int], int] = defaultdict(int)
    places = {}
    for i in sorted(sums, key=lambda i: -len(ranks[i])):
        pool, rows = pool_for(loop.outputs[i], "totals", lane, flatten=True)
        offset = max(ends[pool, rank] for rank in ranks[i])
        ends.update({(pool, rank): offset + rows for rank in ranks[i]})
        places[i] = Place(pool, offset, rows)
    pools = {pool for pool, _ in ends}
    flat = sum(p.row_bytes * max(n for (q, _), n in ends.items() if q == p) for p in pools)
    return places if sum(loop.outputs[i].nbytes for i in sums) > _WORTH_FLATTENING * flat else {}


def _streamed(
    routine: Routine, kinds: Sequence[str], pooled: Mapping[int, Place]
) -> dict[Value, Stored | Added]:
    program, uses = routine.program, Counter(routine.program.outputs)
    ends = dict(
        zip((*program.inputs, *program.outputs), (*routine.sources, *routine.sinks), strict=True)
    )
    stacks: dict[Value, Any] = {}
    for scan in (op for op in program.ops if op.name == "scan"):
        stacks |= {v: ends[v] for v in scan_parts(scan, scan.inputs)[2] if v in program.inputs}
        for value in scan.outputs[scan.params["carries"] :]:
            readers = program.consumers[value]
            if not readers and uses[value] == 1:
                stacks[value] = ends[value]
            elif [op.name for op in readers] == ["result"] and not uses[value]:
                stacks[value] = ends[readers[0].outputs[0]]

    def has_layers(value: Value, end: Any) -> bool:
        if isinstance(end, Added):
            place = pooled.get(end.number)
            return kinds[end.number] in SUMS and (place is None or place.has_layers(value))
        in_stash = isinstance(end, Stored) and not isinstance(end.place.pool.use, Wire)
        return in_stash and end.place.has_layers(value)

    return {value: end for value, end in stacks.items() if value.size and has_layers(value, end)}
