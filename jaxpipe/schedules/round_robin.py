"""Orders for chunks dealt round robin, where chunk `c` lives on rank `c % ranks`.

They differ in two numbers for each rank: how many forward jobs it runs ahead of its backward
jobs, and how far its weight gradients trail behind.
"""

from itertools import accumulate, pairwise

from jaxpipe.schedules.jobs import Job, Orders


def gpipe(ranks: int, chunks: int, microbatches: int) -> Orders:
    """Every forward job, then every backward job."""
    groups = _groups(ranks, microbatches)
    return [_order(rank, ranks, chunks, groups, chunks * microbatches) for rank in range(ranks)]


def eager(ranks: int, chunks: int, microbatches: int) -> Orders:
    """Each rank runs two more jobs ahead than the next, so that all can do the same kind at once."""
    groups = _groups(ranks, microbatches)
    lap = (chunks - 1) * len(groups[0])
    return [
        _order(rank, ranks, chunks, groups, lap + 2 * (ranks - 1 - rank)) for rank in range(ranks)
    ]


def one_f_one_b(ranks: int, chunks: int, microbatches: int) -> Orders:
    """Each rank runs as little ahead as keeps it busy, and a W job right after its B job."""
    groups = _groups(ranks, microbatches)
    lap = (chunks - 1) * len(groups[0])
    return [
        _with_weights(_order(rank, ranks, chunks, groups, lap + ranks - 1 - rank))
        for rank in range(ranks)
    ]


def _groups(ranks: int, microbatches: int) -> list[range]:
    """The micro-batches that pass through a chunk together, largest group first.

    A group smaller than the ring would leave ranks idle on every lap, so leftover micro-batches
    are spread over the full groups.
    """
    count = max(microbatches // ranks, 1)
    size, leftover = divmod(microbatches, count)
    sizes = [size + 1] * leftover + [size] * (count - leftover)
    return [range(start, end) for start, end in pairwise(accumulate(sizes, initial=0))]


def _order(rank: int, ranks: int, chunks: int, groups: list[range], ahead: int) -> list[Job]:
    """`ahead` forward jobs, then forward and backward in turn, then the other backward jobs."""
    own = range(rank, ranks * chunks, ranks)
    forward = [Job("F", chunk, i) for group in groups for chunk in own for i in group]
    backward = [Job("B", chunk, i) for group in groups for chunk in reversed(own) for i in group]
    steady = forward[ahead:]
    in_turn = [job for pair in zip(steady, backward, strict=False) for job in pair]
    return forward[:ahead] + in_turn + backward[len(steady) :]


def _with_weights(order: list[Job]) -> list[Job]:
    jobs = []
    for job in order:
        jobs.append(job)
        if job.kind == "B":
            jobs.append(Job("W", job.chunk, job.microbatch))
    return jobs
