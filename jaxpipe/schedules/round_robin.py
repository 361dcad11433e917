"""Schedules whose chunks are dealt round robin: chunk `c` lives on rank `c % ranks`.

They run the same forward jobs and the same backward jobs in the same order, and differ in how
far the forward jobs run ahead.
"""

from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise

from jaxpipe.schedules.greedy import Blueprint
from jaxpipe.schedules.jobs import Job, Orders


def placement(ranks: int, chunks: int) -> tuple[int, ...]:
    return tuple(range(ranks)) * chunks


def gpipe(ranks: int, chunks: int, microbatches: int) -> Orders:
    """Every forward job, then every backward job."""
    return _orders(ranks, chunks, microbatches, [chunks * microbatches] * ranks)


def eager(ranks: int, chunks: int, microbatches: int) -> Orders:
    """Each rank runs two jobs further ahead than the next, so all can run one kind at a time."""
    return _orders(ranks, chunks, microbatches, _leads(ranks, chunks, microbatches, step=2))


def one_f_one_b(ranks: int, chunks: int, microbatches: int) -> Orders:
    """Each rank runs one job further ahead than the next, and each W job right after its B job."""
    orders = _orders(ranks, chunks, microbatches, _leads(ranks, chunks, microbatches, step=1))
    return [list(_with_weights(order)) for order in orders]


def zero_bubble(ranks: int, chunks: int, microbatches: int) -> Blueprint:
    """1F1B, with W jobs put off for as long as a rank holds no more than the first rank does."""
    leads = _leads(ranks, chunks, microbatches, step=1)
    queues = [[order] for order in _orders(ranks, chunks, microbatches, leads)]
    return Blueprint(placement(ranks, chunks), queues, capacity=leads[0] + 1)


def _groups(ranks: int, microbatches: int) -> list[range]:
    """The micro-batches that pass through a chunk together, largest group first.

    A group smaller than the ring would leave ranks idle on every lap, so leftover micro-batches
    are spread over the full groups.
    """
    count = max(microbatches // ranks, 1)
    size, leftover = divmod(microbatches, count)
    sizes = [size + 1] * leftover + [size] * (count - leftover)
    return [range(start, end) for start, end in pairwise(accumulate(sizes, initial=0))]


def _leads(ranks: int, chunks: int, microbatches: int, step: int) -> list[int]:
    """How many forward jobs each rank runs ahead. Even the last must first reach its last chunk."""
    least = (chunks - 1) * len(_groups(ranks, microbatches)[0])
    return [least + step * later_ranks for later_ranks in reversed(range(ranks))]


def _orders(ranks: int, chunks: int, microbatches: int, leads: list[int]) -> Orders:
    """A rank's lead of forward jobs, then forward and backward in turn, then the backward rest."""
    groups = _groups(ranks, microbatches)
    orders = []
    for rank, lead in enumerate(leads):
        own = range(rank, ranks * chunks, ranks)
        forward = [Job("F", chunk, i) for group in groups for chunk in own for i in group]
        backward = [Job("B", chunk, i) for group in groups for chunk in own[::-1] for i in group]
        steady = forward[lead:]
        in_turn = [job for pair in zip(steady, backward, strict=False) for job in pair]
        orders.append(forward[:lead] + in_turn + backward[len(steady) :])
    return orders


def _with_weights(order: Iterable[Job]) -> Iterator[Job]:
    for job in order:
        yield job
        if job.kind == "B":
            yield Job("W", job.chunk, job.microbatch)
