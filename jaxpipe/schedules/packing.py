"""From each rank's order of jobs to ticks.

A tick lasts as long as its slowest job, so running every job as early as possible wastes time
wherever a short job lands beside a long one. A rhythm holds jobs back to line them up by kind.
"""

from jaxpipe.schedules.checker import running_order
from jaxpipe.schedules.jobs import Job, Orders
from jaxpipe.schedules.schedule import Schedule
from jaxpipe.schedules.simulator import Costs, duration
from jaxpipe.schedules.table import Table, Ticks

Rhythm = tuple[str, ...]
"""The kinds of job that each tick admits, repeated for the length of the table."""

EARLIEST: Rhythm = ("FBW",)
ALTERNATING: Rhythm = ("F", "B")
WHOLE_RHYTHMS = (ALTERNATING, EARLIEST)
SPLIT_RHYTHMS = (EARLIEST, ("F", "B", "W"), ("F", "W", "B"), ("FB", "FB", "W"), ("F", "BW", "BW"))


def tabulate(schedule: Schedule, costs: Costs) -> Table:
    """The fastest table found that keeps each rank's order. Alternation wins a tie."""
    rhythms = SPLIT_RHYTHMS if schedule.splits_backward else WHOLE_RHYTHMS
    tables = (
        Table(schedule.name, schedule.placement, pack(schedule.jobs, len(schedule.placement), r))
        for r in rhythms
    )
    return min(tables, key=lambda table: duration(table, costs))


def pack(orders: Orders, model_chunks: int, rhythm: Rhythm) -> Ticks:
    """Puts each job in the first tick that its inputs, its rank and the rhythm allow."""
    rows: list[list[Job | None]] = []
    tick_of: dict[Job | None, int] = {None: -1}
    latest = [-1] * len(orders)
    for rank, job, needed in running_order(orders, model_chunks):
        tick = 1 + max(latest[rank], tick_of[needed])
        while job.kind not in rhythm[tick % len(rhythm)]:
            tick += 1
        while len(rows) <= tick:
            rows.append([None] * len(orders))
        rows[tick][rank] = job
        latest[rank] = tick_of[job] = tick
    return tuple(tuple(row) for row in rows if any(row) or rhythm == ALTERNATING)
