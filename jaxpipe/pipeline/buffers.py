"""Where values wait between the job that makes them and the jobs that read them.

All ranks run one program, so each allocates every buffer in it. Ranks and chunks therefore share
buffers, and each job is told its rows by a table. No job both reads and writes one stash, and no
job writes an inbox. That is what lets XLA update them in place.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxpipe.ir.program import Program, Value
from jaxpipe.pipeline.stash import job_of
from jaxpipe.schedules import Job, Table

Task = tuple[Any, int]
"""A job's kind and chunk: the code that it runs on whichever micro-batch."""

Lane = tuple[int, ...]
"""The shape of a row in a buffer of flattened values."""

TILE = 8, 128
"""How a TPU's memory holds a matrix. Flattening one in that order moves nothing."""

_WORTH_FLATTENING = 1.15


class Pool(NamedTuple):
    """A buffer of rows. `use` and `number` keep apart what must not share one."""

    use: Hashable
    row: tuple[int, ...]
    dtype: Any
    on_tpu: bool
    number: int = 0

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row) * self.dtype.itemsize


class Place(NamedTuple):
    """`rows` rows of a pool, from `offset` on."""

    pool: Pool
    offset: int
    rows: int

    def has_layers(self, stack: Value) -> bool:
        """Whether each layer of `stack`, which lies here, can be addressed by itself."""
        in_rows = (stack.size // stack.shape[0]) % math.prod(self.pool.row) == 0
        mixed = stack.ndim == 2 and self.tiles(stack.shape)
        return stack.shape == self.pool.row or (in_rows and not mixed)

    def tiles(self, shape: tuple[int, ...]) -> tuple[int, int] | None:
        """The grid of tiles that an array of `shape` lies here as, if it doesn't lie row by row."""
        if self.pool.row != TILE or len(shape) < 2 or shape[-2] % TILE[0] or shape[-1] % TILE[1]:
            return None
        return math.prod(shape[:-1]) // TILE[0], shape[-1] // TILE[1]

    def block(
        self, start: Any, shape: tuple[int, ...], layer: Any = None
    ) -> tuple[list[Any], tuple[int, ...]]:
        """The first index and the shape of what lies here, or of its `layer` of that `shape`."""
        row, first, zero = self.pool.row, start + np.int32(self.offset), np.int32(0)
        if layer is None:
            return [first, *[zero] * len(row)], (self.rows, *row)
        if self.rows == 1 and row and row[1:] == shape:
            return [first, layer, *[zero] * len(shape)], (1, 1, *shape)
        rows = math.prod(shape) // math.prod(row)
        return [first + layer * rows, *[zero] * len(row)], (rows, *row)


class Wire(NamedTuple):
    """Hand-offs to the rank `shift` places on, from the jobs in one phase of the table's period."""

    phase: int
    shift: int


@dataclass(frozen=True, eq=False)
class Bundle:
    """Values that one task makes, and that wait together on `rank` until `readers` have run."""

    writer: Task
    rank: int
    readers: tuple[Task, ...]
    values: tuple[Value, ...]
    use: Hashable


@dataclass(frozen=True)
class Buffers:
    """A loop's stashes and inboxes.

    Attributes:
      places: Where each value lies within its bundle.
      rows: The length of each stash pool, and of each pool in one payload of a wire.
      starts: The row at which a stashed bundle starts, for each pool and micro-batch.
      slots: The slot of its wire's inbox in which a bundle waits, for each micro-batch.
      inboxes: The number of slots of each wire's inbox. The last takes what nobody sent.
    """

    places: Mapping[Bundle, Mapping[Value, Place]]
    rows: Mapping[Pool, int]
    starts: Mapping[tuple[Bundle, Pool], Sequence[int]]
    slots: Mapping[Bundle, Sequence[int]]
    inboxes: Mapping[Any, int]

    @cached_property
    def nbytes(self) -> int:
        """What every device allocates."""
        return sum(n * p.row_bytes * self.inboxes.get(p.use, 1) for p, n in self.rows.items())


def find_bundles(body: Program, table: Table) -> list[Bundle]:
    """A value for the same chunk is stashed. One for another goes by wire, even on one rank."""
    groups: dict[tuple[Task, int, Hashable], dict[Value, set[Task]]] = defaultdict(dict)
    for op in body.ops:
        writer = job_of(op)
        rank = table.placement[writer[1]]
        for value in op.outputs:
            readers = set(map(job_of, body.consumers[value])) - {writer}
            if own := {task for task in readers if task[1] == writer[1]}:
                last = max((kind for kind, _ in own), key="FBW".index)
                groups[writer, rank, writer[0] + last][value] = {(last, writer[1])}
            for task in sorted(readers - own):
                target = table.placement[task[1]]
                wire = Wire("FBW".index(writer[0]) % table.period, (target - rank) % table.ranks)
                groups[writer, target, wire].setdefault(value, set()).add(task)
    return [
        Bundle(writer, rank, tuple(sorted(set().union(*values.values()))), tuple(values), use)
        for (writer, rank, use), values in groups.items()
    ]


def job_ticks(table: Table) -> dict[Job, int]:
    return {job: t for t, tick in enumerate(table.ticks) for job in tick if job}


def lifetime(bundle: Bundle, microbatch: int, ticks: Mapping[Job, int]) -> tuple[int, int, int]:
    """The ticks in which a bundle is written, first read and last read."""
    reads = [ticks[Job(*task, microbatch)] for task in bundle.readers]
    return ticks[Job(*bundle.writer, microbatch)], min(reads), max(reads)


def arrival(written: int, first_read: int) -> int:
    """The tick before which a hand-off is in its inbox. With slack, it travels beside a job."""
    return min(written + 2, first_read)


def allocate(body: Program, table: Table, lane: Lane) -> Buffers:
    """Gives every bundle room from the tick that writes it to the last that reads it."""
    ticks = job_ticks(table)
    by_use: dict[Hashable, list[Bundle]] = defaultdict(list)
    spans: dict[Bundle, list[tuple[int, int]]] = {}
    for bundle in find_bundles(body, table):
        by_use[bundle.use].append(bundle)
        lives = (lifetime(bundle, i, ticks) for i in range(table.microbatches))
        sent = isinstance(bundle.use, Wire)
        spans[bundle] = [(arrival(w, first) if sent else w, last) for w, first, last in lives]

    parts = []
    for use, bundles in by_use.items():
        lay_out = _inbox if isinstance(use, Wire) else _stash
        shaped, flat = (
            lay_out({b: pack(b.values, use, lane, flatten) for b in bundles}, spans)
            for flatten in (False, True)
        )
        parts.append(flat if shaped.nbytes > _WORTH_FLATTENING * flat.nbytes else shaped)
    fields = "places", "rows", "starts", "slots", "inboxes"
    return Buffers(*({k: v for part in parts for k, v in getattr(part, f).items()} for f in fields))


def pack(values: Iterable[Value], use: Hashable, lane: Lane, flatten: bool) -> dict[Value, Place]:
    """Puts `values` one after the other, each in the pool for its type.

    In a stash that isn't flattened, each has a pool to itself. Then no offset is compiled into the
    kernels that read and write them, and like layers can share those kernels.
    """
    ends: Counter[Pool] = Counter()
    places = {}
    for value in values:
        pool, rows = pool_for(value, use, lane, flatten)
        if not flatten and not isinstance(use, Wire):
            places[value] = Place(pool._replace(number=ends[pool]), 0, rows)
        else:
            places[value] = Place(pool, ends[pool], rows)
        ends[pool] += rows
    return places


def pool_for(value: Value, use: Hashable, lane: Lane, flatten: bool) -> tuple[Pool, int]:
    if not flatten or value.is_key or not value.size:
        return Pool(use, value.shape, value.dtype, lane == TILE), 1
    return Pool(use, lane, value.dtype, lane == TILE), -(-value.size // math.prod(lane))


def _extent(places: Mapping[Value, Place]) -> dict[Pool, int]:
    return {place.pool: place.offset + place.rows for place in places.values()}


_Places = Mapping[Bundle, Mapping[Value, Place]]
_Spans = Mapping[Bundle, Sequence[tuple[int, int]]]


def _inbox(places: _Places, spans: _Spans) -> Buffers:
    """A wire's payload has room for any one of its bundles. Its inbox holds whole payloads."""
    bundles = list(places)
    rows: dict[Pool, int] = {}
    for packed in places.values():
        rows |= {pool: max(n, rows.get(pool, 0)) for pool, n in _extent(packed).items()}
    slots: dict[Bundle, Sequence[int]] = {}
    for rank in {bundle.rank for bundle in bundles}:
        slots |= _assign_slots([b for b in bundles if b.rank == rank], spans)
    wire = bundles[0].use
    assert isinstance(wire, Wire)
    return Buffers(places, rows, {}, slots, {wire: _count(slots) + 1})


def _stash(places: _Places, spans: _Spans) -> Buffers:
    lengths: dict[tuple[Pool, int], dict[Bundle, int]] = defaultdict(dict)
    for bundle, packed in places.items():
        for pool, length in _extent(packed).items():
            lengths[pool, bundle.rank][bundle] = length

    @cache
    def lay_out(*items: tuple[Bundle, int]) -> tuple[int, dict[Bundle, tuple[int, ...]]]:
        """A rank's chunks share slots of the largest size, or only those of one size do."""
        sizes = dict(items)
        apart = [[b for b in sizes if sizes[b] == n] for n in dict.fromkeys(sizes.values())]
        options = (_regions(groups, sizes, spans) for groups in ([list(sizes)], apart))
        return min(options, key=lambda option: option[0])

    rows: dict[Pool, int] = {}
    starts: dict[tuple[Bundle, Pool], Sequence[int]] = {}
    for (pool, _), sizes in lengths.items():
        total, found = lay_out(*sizes.items())
        rows[pool] = max(total, rows.get(pool, 0))
        starts |= {(bundle, pool): each for bundle, each in found.items()}
    return Buffers(places, rows, starts, {}, {})


def _regions(
    groups: Sequence[Sequence[Bundle]], sizes: Mapping[Bundle, int], spans: _Spans
) -> tuple[int, dict[Bundle, tuple[int, ...]]]:
    """The rows that a region of slots for each group takes, and where each bundle starts."""
    end = 0
    starts: dict[Bundle, tuple[int, ...]] = {}
    for group in groups:
        stride, slots = max(sizes[bundle] for bundle in group), _assign_slots(group, spans)
        starts |= {b: tuple(end + stride * slot for slot in slots[b]) for b in group}
        end += stride * _count(slots)
    return end, starts


def _assign_slots(bundles: Sequence[Bundle], spans: _Spans) -> dict[Bundle, Sequence[int]]:
    """A slot for each micro-batch of each bundle, with as few slots as their spans allow."""
    slots = [[0] * len(spans[bundle]) for bundle in bundles]
    items = [
        (*span, b, i) for b, bundle in enumerate(bundles) for i, span in enumerate(spans[bundle])
    ]
    busy: list[tuple[int, int]] = []  # Each slot, with the last tick that needs it.
    for start, end, b, i in sorted(items):
        slots[b][i] = heapq.heappop(busy)[1] if busy and busy[0][0] < start else len(busy)
        heapq.heappush(busy, (end, slots[b][i]))
    return dict(zip(bundles, slots, strict=True))


def _count(slots: Mapping[Bundle, Sequence[int]]) -> int:
    return 1 + max(map(max, slots.values()))
