"""Giving room to the values that wait between the job that makes them and the jobs that read them.

The room for one micro-batch's values is a *slot*, which is used again once they have been read. No
job both reads and writes one stash, and only spanning jobs write an inbox. That is what lets XLA
update those buffers in place.
"""

import enum
import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cache, cached_property
from typing import Any, NamedTuple

from jaxpipe.backend.places import Buffer, Channel, HostStash, Place, Stash, Storage, rows_needed
from jaxpipe.ir.loop import Task
from jaxpipe.ir.program import Program, Value
from jaxpipe.schedules import Job, Table
from jaxpipe.target.platform import RowShape

_WORTH_FLATTENING = 1.15
"""Values are flattened only if they would take this many times the room in their own shapes."""

NOTHING = -1
"""In place of a slot in host memory, for values that never go there."""


class Lifetime(NamedTuple):
    """The ticks in which one micro-batch's `SavedValues` are made and read.

    Attributes:
      stored: The first tick in which they take up a slot. A hand-off that has a tick of slack
        travels beside that tick's job, and so reaches its inbox a tick later.
    """

    written: int
    stored: int
    last_read: int


class Route(enum.Enum):
    """The parts of a channel that values go through. See `Channel`."""

    SENT = enum.auto()
    ONLY_OUTBOX = enum.auto()
    ONLY_INBOX = enum.auto()


@dataclass(frozen=True, eq=False)
class SavedValues:
    """Values that one task makes, and that wait together on `rank` until `readers` have run.

    Attributes:
      rank: It is None for a spanning stash, which every rank has.
      route: How values with a channel get to their readers.
    """

    writer: Task
    rank: int | None
    readers: tuple[Task, ...]
    values: tuple[Value, ...]
    use: Storage
    route: Route | None

    def lifetime(self, microbatch: int, ticks: Mapping[Job, int]) -> Lifetime:
        written = ticks[self.writer.on(microbatch)]
        reads = [ticks[task.on(microbatch)] for task in self.readers]
        stored = min(written + 2, *reads) if self.route is Route.SENT else written
        return Lifetime(written, stored, max(reads))


@dataclass(frozen=True)
class Allocation:
    """A loop's stashes and inboxes.

    Attributes:
      places: Where each saved value lies within its slot.
      rows: The length of each buffer of a stash, and of each buffer of an outbox.
      stash_rows: For each micro-batch, the row of a stash's buffer at which its slot starts.
      inbox_slots: For each micro-batch, the slot of the inbox in which its hand-off waits.
      inboxes: The number of slots in each channel's inbox. The last one receives what arrives
        in a tick in which the sender had nothing to send.
      host_rows: The length of a slot in each buffer of a stash in host memory.
      host_slots: For each micro-batch, the slot in host memory in which its values wait.
      host_stashes: The number of slots in each such stash. The last is spare, as in an inbox.
    """

    places: Mapping[SavedValues, Mapping[Value, Place]]
    rows: Mapping[Buffer, int]
    stash_rows: Mapping[tuple[SavedValues, Buffer], Sequence[int]] = field(default_factory=dict)
    inbox_slots: Mapping[SavedValues, Sequence[int]] = field(default_factory=dict)
    inboxes: Mapping[Channel, int] = field(default_factory=dict)
    host_rows: Mapping[Buffer, int] = field(default_factory=dict)
    host_slots: Mapping[SavedValues, Sequence[int]] = field(default_factory=dict)
    host_stashes: Mapping[HostStash, int] = field(default_factory=dict)

    def shape(self, buffer: Buffer) -> tuple[int, ...]:
        """The shape of a stash's buffer, or of an inbox's, which has an outbox in each slot."""
        slots = (self.inboxes[buffer.use],) if isinstance(buffer.use, Channel) else ()
        return *slots, self.rows[buffer], *buffer.row

    def buffers(self, channel: Channel) -> list[Buffer]:
        return [buffer for buffer in self.rows if buffer.use == channel]

    @cached_property
    def nbytes(self) -> int:
        """What every device allocates. Of a host stash, it has the outbox and a fetched slot."""
        own = sum(math.prod(self.shape(buffer)) * buffer.dtype.itemsize for buffer in self.rows)
        return own + 2 * self.slot_bytes(self.host_rows)

    def slot_bytes(self, buffers: Iterable[Buffer]) -> int:
        """The size of a slot in some `buffers` of stashes in host memory."""
        return sum(self.host_rows[buffer] * buffer.row_bytes for buffer in buffers)


_Places = Mapping[SavedValues, Mapping[Value, Place]]
_Lifetimes = Mapping[SavedValues, Sequence[Lifetime]]


def job_ticks(table: Table) -> dict[Job, int]:
    """The tick in which each job runs."""
    ticks = map(itertools.chain, table.before, table.ticks, table.after)
    return {job: t for t, tick in enumerate(ticks) for job in tick if job}


def allocate(
    body: Program, table: Table, flat_row: RowShape | None, offloaded: Collection[Value] = ()
) -> Allocation:
    """Gives room to all that the jobs of `body` save. With a `flat_row`, it may flatten them.

    Those of the `offloaded` values that stay in their chunk wait in host memory.
    """
    ticks = job_ticks(table)
    by_use: dict[Storage, list[SavedValues]] = defaultdict(list)
    lifetimes: dict[SavedValues, list[Lifetime]] = {}
    for saved in _find_saved(body, table, offloaded):
        by_use[saved.use].append(saved)
        lifetimes[saved] = [saved.lifetime(i, ticks) for i in range(table.microbatches)]

    parts = []
    for use, all_saved in by_use.items():
        options = [
            _lay_out(use, {saved: _pack(saved, row) for saved in all_saved}, lifetimes)
            for row in dict.fromkeys((None, flat_row))
        ]
        shaped, flat = options[0], options[-1]
        # A GPU has only a few copies in flight at once, so those to the host must be few and large.
        flattens = isinstance(use, HostStash) or shaped.nbytes > _WORTH_FLATTENING * flat.nbytes
        parts.append(flat if flattens else shaped)
    return Allocation(*(_merged(getattr(x, f.name) for x in parts) for f in fields(Allocation)))


def _lay_out(use: Storage, places: _Places, lifetimes: _Lifetimes) -> Allocation:
    if isinstance(use, Channel):
        return _inbox(use, places, lifetimes)
    if isinstance(use, HostStash):
        return _host_stash(use, places, lifetimes)
    return _stash(places, lifetimes)


def _merged(mappings: Iterable[Mapping[Any, Any]]) -> dict[Any, Any]:
    return {key: value for mapping in mappings for key, value in mapping.items()}


def _find_saved(body: Program, table: Table, offloaded: Collection[Value]) -> list[SavedValues]:
    """A value for the same chunk is stashed. One for another is handed off, even on one rank."""
    groups: dict[tuple[Task, int | None, Storage, Route | None], dict[Value, set[Task]]]
    groups = defaultdict(dict)
    for op in body.ops:
        writer = Task.of(op)
        spans = table.is_spanning(writer.chunk)
        rank = None if spans else table.placement[writer.chunk]
        for value in op.outputs:
            readers = set(map(Task.of, body.consumers[value])) - {writer}
            own = {
                task
                for task in readers
                if task.chunk == writer.chunk or (spans and table.is_spanning(task.chunk))
            }
            if own and value in offloaded and value.size and not (spans or value.is_key):
                stash = HostStash(writer.kind, tuple(sorted(task.kind for task in own)))
                groups[writer, rank, stash, None][value] = own
            elif own:
                last = max(own, key=lambda task: task.order)
                groups[writer, rank, Stash(writer.kind, last.kind, spans), None][value] = own
            for task in sorted(readers - own):
                key = writer, table.placement[task.chunk], *_way(writer, task, table)
                groups[key].setdefault(value, set()).add(task)
    return [
        SavedValues(writer, rank, _all_tasks(each), tuple(each), use, route)
        for (writer, rank, use, route), each in groups.items()
    ]


def _all_tasks(readers: Mapping[Value, set[Task]]) -> tuple[Task, ...]:
    return tuple(sorted(set().union(*readers.values())))


def _way(writer: Task, reader: Task, table: Table) -> tuple[Channel, Route]:
    """How a value gets from one chunk to another.

    To and from a spanning chunk, it takes the channel that the other chunk's neighbour uses.
    """
    placement, phase = table.placement, writer.kind_index % table.period

    def channel(source: int, target: int) -> Channel:
        return Channel(phase, (placement[target] - placement[source]) % table.ranks)

    onward = 1 if writer.kind == "F" else -1
    if table.is_spanning(writer.chunk):
        following = reader.chunk + onward
        if table.is_spanning(following):
            return channel(reader.chunk - onward, reader.chunk), Route.ONLY_INBOX
        return channel(reader.chunk, following), Route.ONLY_INBOX
    if table.is_spanning(reader.chunk) and reader.chunk == writer.chunk + onward:
        return channel(writer.chunk - onward, writer.chunk), Route.ONLY_OUTBOX
    return channel(writer.chunk, reader.chunk), Route.SENT


def _pack(saved: SavedValues, flat_row: RowShape | None) -> dict[Value, Place]:
    """Puts the values one after the other, each in the buffer for its type.

    In a stash that isn't flattened, each value has a buffer to itself. Then no offset is compiled
    into the kernels that read and write them, and like layers can share those kernels.
    """
    ends: Counter[Buffer] = Counter()
    places = {}
    for value in saved.values:
        buffer, rows = Buffer.holding(value, saved.use, flat_row)
        if flat_row is None and not isinstance(saved.use, Channel):
            places[value] = Place(buffer._replace(number=ends[buffer]), 0, rows)
        else:
            places[value] = Place(buffer, ends[buffer], rows)
        ends[buffer] += rows
    return places


def _longest(places: _Places) -> dict[Buffer, int]:
    """The most rows that any one task's values take in each buffer."""
    return rows_needed(place for packed in places.values() for place in packed.values())


def _slots_by_rank(
    saved: Collection[SavedValues], lifetimes: _Lifetimes
) -> dict[SavedValues, Sequence[int]]:
    slots: dict[SavedValues, Sequence[int]] = {}
    for rank in {each.rank for each in saved}:
        slots |= _assign_slots([each for each in saved if each.rank == rank], lifetimes)
    return slots


def _inbox(channel: Channel, places: _Places, lifetimes: _Lifetimes) -> Allocation:
    """The outbox has room for what any one task sends. A slot of the inbox is as large."""
    rows = _longest(places)
    waiting = [saved for saved in places if saved.route is not Route.ONLY_OUTBOX]
    slots = _slots_by_rank(waiting, lifetimes)
    return Allocation(places, rows, inbox_slots=slots, inboxes={channel: _count(slots) + 1})


def _host_stash(stash: HostStash, places: _Places, lifetimes: _Lifetimes) -> Allocation:
    """Values get there a tick after they are written, and leave a tick before they are read."""
    in_host = {
        saved: [Lifetime(x.written, x.written + 1, x.last_read - 1) for x in lifetimes[saved]]
        for saved in places
    }
    slots = _slots_by_rank(places, in_host)
    rows, count = _longest(places), _count(slots) + 1
    return Allocation(places, {}, host_rows=rows, host_slots=slots, host_stashes={stash: count})


def _stash(places: _Places, lifetimes: _Lifetimes) -> Allocation:
    """Each rank lays its own values out in a buffer, which is as long as any rank needs."""
    lengths: dict[tuple[Buffer, int | None], dict[SavedValues, int]] = defaultdict(dict)
    for saved, packed in places.items():
        for buffer, length in rows_needed(packed.values()).items():
            lengths[buffer, saved.rank][saved] = length

    @cache
    def lay_out(*items: tuple[SavedValues, int]) -> tuple[int, dict[SavedValues, tuple[int, ...]]]:
        """The smaller of two ways: all of a rank's chunks share slots, or those of one size do."""
        sizes = dict(items)
        by_size = [[s for s in sizes if sizes[s] == n] for n in dict.fromkeys(sizes.values())]
        options = (_regions(groups, sizes, lifetimes) for groups in ([list(sizes)], by_size))
        return min(options, key=lambda option: option[0])

    rows: dict[Buffer, int] = {}
    starts: dict[tuple[SavedValues, Buffer], Sequence[int]] = {}
    for (buffer, _), sizes in lengths.items():
        needed, found = lay_out(*sizes.items())
        rows[buffer] = max(needed, rows.get(buffer, 0))
        starts |= {(saved, buffer): each for saved, each in found.items()}
    return Allocation(places, rows, stash_rows=starts)


def _regions(
    groups: Sequence[Sequence[SavedValues]], sizes: Mapping[SavedValues, int], lifetimes: _Lifetimes
) -> tuple[int, dict[SavedValues, tuple[int, ...]]]:
    """Gives each group a region of equal slots. Returns the rows of all, and where slots start."""
    end = 0
    starts: dict[SavedValues, tuple[int, ...]] = {}
    for group in groups:
        stride, slots = max(sizes[saved] for saved in group), _assign_slots(group, lifetimes)
        starts |= {saved: tuple(end + stride * slot for slot in slots[saved]) for saved in group}
        end += stride * _count(slots)
    return end, starts


def _assign_slots(
    group: Sequence[SavedValues], lifetimes: _Lifetimes
) -> dict[SavedValues, Sequence[int]]:
    """A slot for each micro-batch of each member, with as few slots as their lifetimes allow."""
    slots = [[NOTHING] * len(lifetimes[saved]) for saved in group]
    items = [
        (life.stored, life.last_read, member, microbatch)
        for member, saved in enumerate(group)
        for microbatch, life in enumerate(lifetimes[saved])
        if life.stored <= life.last_read
    ]
    busy: list[tuple[int, int]] = []  # A heap of the last tick that needs each slot, and the slot.
    for start, end, member, microbatch in sorted(items):
        slot = heapq.heappop(busy)[1] if busy and busy[0][0] < start else len(busy)
        slots[member][microbatch] = slot
        heapq.heappush(busy, (end, slot))
    return dict(zip(group, slots, strict=True))


def _count(slots: Mapping[SavedValues, Sequence[int]]) -> int:
    return 1 + max(map(max, slots.values()), default=-1)
