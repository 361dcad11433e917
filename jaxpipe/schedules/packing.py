"""Assigns ticks to jobs, once each rank's order is fixed.

A tick lasts as long as its slowest job. So running every job as early as possible wastes time
wherever a short job shares a tick with a long one. It can be faster to reserve ticks for certain
kinds of job, in a repeating *pattern*, even though some jobs then have to wait for their turn.
"""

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
