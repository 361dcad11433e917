"""The table of an evaluation loop."""

from collections.abc import Sequence

from jaxpipe.schedules.jobs import Job, check_counts, check_size
from jaxpipe.schedules.table import Table


def forward_only(placement: Sequence[int], microbatches: int) -> Table:
    """Forward jobs only, for any placement of chunks on ranks.

    A micro-batch sets out once its whole path is clear, and then moves on one chunk every tick.
    So no value ever waits, and at most one is on its way to each rank.
    """
    check_counts(microbatches=microbatches)
    ranks = 1 + max(placement)
    check_size(ranks, len(placement), microbatches)
    rows: list[list[Job | None]] = []
    start = 0
    for microbatch in range(microbatches):
        while any(row[rank] for row, rank in zip(rows[start:], placement, strict=False)):
            start += 1
        rows += [[None] * ranks for _ in range(len(rows), start + len(placement))]
        for chunk, rank in enumerate(placement):
            rows[start + chunk][rank] = Job("F", chunk, microbatch)
    return Table("forward", tuple(placement), tuple(map(tuple, rows)))
