"""Schedules whose chunks go down the ranks and back up, two to a rank.

The rank whose first chunk holds its activations longest has the second chunk that holds them
least, so all ranks need about the same memory.
"""

from itertools import accumulate

from jaxpipe.schedules.greedy import Blueprint
from jaxpipe.schedules.jobs import KINDS, Job

CHUNKS = 2
_PERIOD = CHUNKS * len(KINDS)
"""Ticks from one micro-batch to the next."""


def placement(ranks: int) -> tuple[int, ...]:
    return (*range(ranks), *reversed(range(ranks)))


def zero_bubble(ranks: int, chunks: int, microbatches: int) -> Blueprint:
    """No idle time once a rank has started, in the memory of 1F1B."""
    path = _path(ranks, down=4, up=2, turns=(1, 1, 1))
    capacity = chunks * ranks
    windows = {rank: capacity - 1 - rank for rank in range(ranks)}
    return _blueprint(ranks, microbatches, path, capacity, windows)


def half(ranks: int, chunks: int, microbatches: int) -> Blueprint:
    """Micro-batches travel twice as fast as in `zero_bubble`, so half as many are under way."""
    # These pauses keep any two of a rank's jobs from falling on the same tick of the period.
    path = _path(ranks, down=2, up=1, turns=(1, 1, 2) if ranks % 2 else (1, 4, 2))
    capacity = chunks * (ranks // 2 + 1)
    windows = {rank: (path[-1 - rank] - path[rank]) // _PERIOD + 1 for rank in range(ranks)}
    return _blueprint(ranks, microbatches, path, capacity, windows)


def _path(ranks: int, down: int, up: int, turns: tuple[int, int, int]) -> list[int]:
    """The ticks at which one micro-batch's F jobs, and then its B jobs, are due.

    It travels down and up twice, taking `down` or `up` ticks a hop and `turns` between the legs.
    """
    descent, ascent = [down] * (ranks - 1), [up] * (ranks - 1)
    gaps = [*descent, turns[0], *ascent, turns[1], *descent, turns[2], *ascent]
    return list(accumulate(gaps, initial=0))


def _blueprint(
    ranks: int, microbatches: int, path: list[int], capacity: int, windows: dict[int, int]
) -> Blueprint:
    """Every kind and chunk has its own queue, so a job may run early where one ahead is late.

    The windows keep a rank's first chunk from taking the room that its second needs.
    """

    def due(job: Job) -> int:
        return _PERIOD * job.microbatch + path[job.chunk if job.kind == "F" else -1 - job.chunk]

    queues = [
        [
            [Job(kind, chunk, i) for i in range(microbatches)]
            for kind in KINDS[:2]
            for chunk in (rank, CHUNKS * ranks - 1 - rank)
        ]
        for rank in range(ranks)
    ]
    return Blueprint(placement(ranks), queues, capacity, due, windows)
