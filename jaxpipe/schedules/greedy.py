"""Builds a zero-bubble table greedily, one tick at a time.

Zero-bubble schedules split the backward pass into the input gradient (B) and the weight gradient
(W). No other job depends on a W job, so a rank can postpone its W jobs to ticks in which it would
be idle. Memory limits how long: a micro-batch's activations are freed only by its W job, so a rank
that is at its capacity must run a W job before its next F job.

The idea is from Qi et al., "Zero Bubble Pipeline Parallelism", arXiv:2401.10241.
"""

from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from jaxpipe.schedules.jobs import Job, predecessor
from jaxpipe.schedules.table import Ticks


@dataclass(frozen=True)
class Constraints:
    """What a zero-bubble table has to respect. The ticks, and when W jobs run, are left open."""

    placement: tuple[int, ...]
    """The rank of each chunk."""
    queues: Sequence[Sequence[Sequence[Job]]]
    """For each rank, its F and B jobs in one or more queues. Each queue runs in order."""
    capacity: int
    """The most F jobs whose activations a rank may hold at once. A W job frees those of one."""
    due: Callable[[Job], int] = lambda job: 0
    """A job's ideal tick. If several of a rank's queues are ready, the job due first is chosen."""
    max_in_flight: Mapping[int, int] = field(default_factory=dict)
    """For some chunks, the most micro-batches that may be past their F job and before their B."""


def fill(constraints: Constraints, *, match_kinds: bool) -> Ticks:
    """The ticks that result if each rank always runs the job that it prefers among the ready ones.

    With `match_kinds`, a rank gives up its first choice if that lets all ranks run the same kind of
    job. Jobs of one kind take about equally long, so little of such a tick is spent waiting.
    """
    done: set[Job | None] = {None}
    ranks = [_RankState(constraints, queues, done) for queues in constraints.queues]
    ticks = []
    while any(options := [rank.options() for rank in ranks]):
        if match_kinds:
            options = _of_one_kind(options)
        tick = tuple(jobs[0] if jobs else None for jobs in options)
        for rank, job in zip(ranks, tick, strict=True):
            if job:
                rank.run(job)
        ticks.append(tick)
    assert not any(rank.queues for rank in ranks), "the queues deadlock under these constraints"
    return tuple(ticks)


def _of_one_kind(options: list[list[Job]]) -> list[list[Job]]:
    """Narrows the options to a kind that every rank with work can run, if there is one."""
    working = [jobs for jobs in options if jobs]
    for wanted in working[0]:
        if all(any(job.kind == wanted.kind for job in jobs) for jobs in working):
            return [[job for job in jobs if job.kind == wanted.kind] for jobs in options]
    return options


class _RankState:
    """One rank while a table is built: the jobs that it has left, and the activations it holds."""

    def __init__(
        self, constraints: Constraints, queues: Sequence[Sequence[Job]], done: set[Job | None]
    ) -> None:
        self.constraints = constraints
        self.queues = [deque(queue) for queue in queues]
        self.done = done
        self.pending_w: deque[Job] = deque()
        self.in_flight: Counter[int] = Counter()
        self.activations = 0

    def options(self) -> list[Job]:
        """The jobs that this rank could run now, in its order of preference.

        The oldest pending W job comes last. But when the rank is at its capacity, that W job also
        takes the place of each ready F job, since running it frees the memory that the F job needs.
        """
        heads = sorted((queue[0] for queue in self.queues), key=self.constraints.due)
        full = self.activations == self.constraints.capacity
        oldest_w = self.pending_w[0] if self.pending_w else None
        jobs = [oldest_w if full and job.kind == "F" else job for job in filter(self._ready, heads)]
        return [job for job in (*jobs, oldest_w) if job]

    def run(self, job: Job) -> None:
        self.done.add(job)
        if job.kind == "W":
            self.pending_w.popleft()
            self.activations -= 1
            return
        next(queue for queue in self.queues if queue[0] == job).popleft()
        self.queues = [queue for queue in self.queues if queue]
        if job.kind == "F":
            self.in_flight[job.chunk] += 1
            self.activations += 1
        else:
            self.in_flight[job.chunk] -= 1
            self.pending_w.append(Job("W", job.chunk, job.microbatch))

    def _ready(self, job: Job) -> bool:
        limit = self.constraints.max_in_flight.get(job.chunk)
        if job.kind == "F" and self.in_flight[job.chunk] == limit:
            return False
        return predecessor(job, len(self.constraints.placement)) in self.done
