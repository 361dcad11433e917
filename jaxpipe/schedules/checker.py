"""Refuses a schedule that would compute the wrong gradient or hang, and names the job at fault."""

from collections.abc import Iterable
from itertools import product
from typing import Any

from jaxpipe.errors import JaxpipeError
from jaxpipe.schedules.jobs import KINDS, Job, Orders, check_size, is_index, predecessor


def parse(jobs: Any) -> tuple[tuple[Job, ...], ...]:
    """A user's nested lists as `Job`s."""
    orders = tuple(
        tuple(_parse_job(entry, rank) for entry in _as_list(order, f"Rank {rank}'s entry"))
        for rank, order in enumerate(_as_list(jobs, "The schedule"))
    )
    if not orders:
        raise JaxpipeError(f"The schedule has no ranks.\n{_FORM}")
    for rank, order in enumerate(orders):
        if not order:
            raise JaxpipeError(f"Rank {rank} has no jobs.\nGive it a chunk, or use fewer ranks.")
    return orders


def check(orders: Orders) -> None:
    """Every job must run once, on its chunk's rank, in an order that can finish."""
    jobs = _distinct_jobs(orders)
    model_chunks = 1 + max(job.chunk for job in jobs)
    microbatches = 1 + max(job.microbatch for job in jobs)
    _check_complete(jobs, model_chunks, microbatches)
    check_size(len(orders), model_chunks, microbatches)
    running_order(orders, model_chunks)


def running_order(orders: Orders, model_chunks: int) -> list[tuple[int, Job, Job | None]]:
    """Every (rank, job, predecessor), each after all that it waits for. Refuses a deadlock."""
    steps: list[tuple[int, Job, Job | None]] = []
    done: set[Job | None] = {None}
    cursors = [0] * len(orders)
    waiting: dict[Job | None, int] = {}
    awake = list(range(len(orders)))
    while awake:
        rank = awake.pop()
        order = orders[rank]
        while cursors[rank] < len(order):
            job = order[cursors[rank]]
            needed = predecessor(job, model_chunks)
            if needed not in done:
                # Only a job's own rank could be a second waiter, and that is a deadlock anyway.
                if job.kind != "W":
                    waiting[needed] = rank
                break
            steps.append((rank, job, needed))
            done.add(job)
            cursors[rank] += 1
            if job in waiting:
                awake.append(waiting.pop(job))
    stuck = {rank: orders[rank][at] for rank, at in enumerate(cursors) if at < len(orders[rank])}
    if stuck:
        raise JaxpipeError(_describe_deadlock(orders, stuck, done, model_chunks))
    return steps


_FORM = "Give one list for each rank, of jobs like ('F', chunk, microbatch)."


def _as_list(value: Any, what: str) -> list[Any]:
    if isinstance(value, str | set | frozenset | dict) or not isinstance(value, Iterable):
        raise JaxpipeError(f"{what} is a {type(value).__name__}, not a list.\n{_FORM}")
    return list(value)


def _parse_job(entry: Any, rank: int) -> Job:
    if not isinstance(entry, tuple | list) or len(entry) != len(Job._fields):
        raise JaxpipeError(f"Rank {rank} lists {entry!r}, which is not a job.\n{_FORM}")
    kind, chunk, microbatch = entry
    if not isinstance(kind, str) or kind not in KINDS:
        raise JaxpipeError(
            f"Job {tuple(entry)} on rank {rank} has the unknown kind {kind!r}.\n"
            "Use 'F' (forward), 'B' (backward) or 'W' (weight gradient)."
        )
    if not is_index(chunk) or not is_index(microbatch):
        raise JaxpipeError(
            f"Job {tuple(entry)} on rank {rank} has a bad number.\n"
            "Number chunks and micro-batches with integers from 0."
        )
    return Job(kind, int(chunk), int(microbatch))


def _distinct_jobs(orders: Orders) -> set[Job]:
    jobs: set[Job] = set()
    owners: dict[int, int] = {}
    for rank, order in enumerate(orders):
        for job in order:
            owner = owners.setdefault(job.chunk, rank)
            if owner != rank:
                raise JaxpipeError(
                    f"Job {job} is on rank {rank}, but chunk {job.chunk} also runs on rank "
                    f"{owner}.\nPut all jobs of a chunk on one rank, which holds its weights."
                )
            if job in jobs:
                raise JaxpipeError(f"Rank {rank} runs job {job} twice.\nRemove one of them.")
            jobs.add(job)
    return jobs


def _check_complete(jobs: set[Job], model_chunks: int, microbatches: int) -> None:
    kinds = KINDS if any(job.kind == "W" for job in jobs) else KINDS[:2]
    if len(jobs) == len(kinds) * model_chunks * microbatches:
        return
    # A gap turns up within len(jobs) steps, however large a mistyped number is.
    chunks, numbers = (range(min(n, len(jobs) + 1)) for n in (model_chunks, microbatches))
    expected = (Job(kind, c, i) for c, i, kind in product(chunks, numbers, kinds))
    missing = next(job for job in expected if job not in jobs)
    raise JaxpipeError(
        f"No rank runs job {missing}.\nThe schedule names chunks up to {model_chunks - 1} and "
        f"micro-batches up to {microbatches - 1}: give every pair its {', '.join(kinds)} jobs."
    )


def _describe_deadlock(
    orders: Orders, stuck: dict[int, Job], done: set[Job | None], model_chunks: int
) -> str:
    """Follows the waits from rank to rank until they close a circle."""
    owners = {job.chunk: rank for rank, order in enumerate(orders) for job in order}

    def first_undone(job: Job) -> Job:
        """The earliest job in the chain behind `job`: it could run, were its rank not stuck."""
        while (needed := predecessor(job, model_chunks)) and needed not in done:
            job = needed
        return job

    waits: dict[int, Job] = {}
    rank = min(stuck)
    while rank not in waits:
        waits[rank] = first_undone(stuck[rank])
        rank = owners[waits[rank].chunk]
    circle = list(waits)[list(waits).index(rank) :]
    lines = [
        f"  rank {r} stops at job {stuck[r]}, which needs {waits[r]} "
        f"from further down rank {owners[waits[r].chunk]}'s list"
        for r in circle
    ]
    repair = f"Move {waits[circle[-1]]} ahead of {stuck[rank]} on rank {rank}."
    return "\n".join(["The schedule would deadlock:", *lines, repair])
