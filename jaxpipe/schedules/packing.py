"""Assigns ticks to jobs, once each rank's order is fixed.

A tick lasts as long as its slowest job. So running every job as early as possible wastes time
wherever a short job shares a tick with a long one. It can be faster to reserve ticks for certain
kinds of job, in a repeating *pattern*, even though some jobs then have to wait for their turn.
"""

from collections import deque
from collections.abc import Sequence

from jaxpipe.schedules.checker import running_order
from jaxpipe.schedules.jobs import Job, Orders
from jaxpipe.schedules.schedule import Schedule
from jaxpipe.schedules.simulator import Costs, duration
from jaxpipe.schedules.table import Table, Ticks

Pattern = tuple[str, ...]
"""The kinds of job that each tick admits, repeated for the length of the table.

`("F", "BW", "BW")` admits F jobs in ticks 0, 3, 6 and so on, and B and W jobs in all the others.
"""

EARLIEST: Pattern = ("FBW",)
ALTERNATING: Pattern = ("F", "B")
WHOLE_BACKWARD_PATTERNS = (ALTERNATING, EARLIEST)
SPLIT_BACKWARD_PATTERNS = (
    EARLIEST,
    ("F", "B", "W"),
    ("F", "W", "B"),
    ("FB", "FB", "W"),
    ("F", "BW", "BW"),
)


def tabulate(schedule: Schedule, costs: Costs) -> Table:
    """The table for a user's schedule, under the pattern that simulates fastest.

    Each rank keeps its order. Without W jobs `ALTERNATING` wins a tie, because its loop lets more
    hand-offs overlap jobs (see `Table.period`).
    """
    patterns = SPLIT_BACKWARD_PATTERNS if schedule.splits_backward else WHOLE_BACKWARD_PATTERNS
    name, placement = schedule.name, schedule.placement
    tables = (Table(name, placement, pack(schedule.jobs, len(placement), p)) for p in patterns)
    return min(tables, key=lambda table: duration(table, costs))


def pack(orders: Orders, model_chunks: int, pattern: Pattern) -> Ticks:
    """Puts each job in the first tick that `pattern` admits it to and that is late enough.

    That is after the job's predecessor, and after the previous job of its rank.
    """
    rows: list[list[Job | None]] = []
    tick_of: dict[Job | None, int] = {None: -1}
    latest = [-1] * len(orders)
    for rank, job, needed in running_order(orders, model_chunks):
        tick = 1 + max(latest[rank], tick_of[needed])
        while job.kind not in pattern[tick % len(pattern)]:
            tick += 1
        while len(rows) <= tick:
            rows.append([None] * len(orders))
        rows[tick][rank] = job
        latest[rank] = tick_of[job] = tick
    # An alternating table keeps its empty ticks, so that F jobs stay in the even ones.
    return tuple(tuple(row) for row in rows if any(row) or pattern == ALTERNATING)


def with_w_jobs(alternating: Ticks) -> Ticks:
    """A table of F and B ticks in turn, with a W job for each B job. It has a period of 3.

    Each rank runs W jobs where it would have idled, which is while the pipeline drains. The others
    get a third tick, but only once all ranks have one to spare, so that no rank idles in that.
    """
    pending: list[deque[Job]] = [deque() for _ in alternating[0]]
    idle = (None,) * len(pending)
    ticks: list[tuple[Job | None, ...]] = []

    def add(tick: Sequence[Job | None], fills: bool) -> None:
        row = []
        for job, own in zip(tick, pending, strict=True):
            row.append(own.popleft() if job is None and own and fills else job)
            if job and job.kind == "B":
                own.append(job._replace(kind="W"))
        ticks.append(tuple(row))

    for first in range(0, len(alternating), 2):
        for tick in alternating[first : first + 2]:
            add(tick, fills=any(tick))
        coming = [tick for tick in alternating[first + 2 : first + 4] if any(tick)]
        kept = [sum(tick[rank] is None for tick in coming) for rank in range(len(pending))]
        add(idle, fills=all(len(own) > n for own, n in zip(pending, kept, strict=True)))
    while any(pending) or len(ticks) % 3:
        add(idle, fills=True)
    return tuple(ticks)
