"""Zero-bubble tables, tick by tick.

Nothing waits for a W job, so it can fill any tick in which its rank would be idle. It can't wait
for ever, though: it frees the activations that make room for the next forward job.
"""

from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from jaxpipe.schedules.jobs import Job, predecessor
from jaxpipe.schedules.table import Ticks


@dataclass(frozen=True)
class Blueprint:
    """A zero-bubble schedule before its W jobs are placed."""

    placement: tuple[int, ...]
    queues: Sequence[Sequence[Sequence[Job]]]
    """For each rank, its F and B jobs in one or more queues. Each queue runs in order."""
    capacity: int
    """How many activations a rank may hold, each of one chunk and one micro-batch."""
    due: Callable[[Job], int] = lambda job: 0
    """Between a rank's queues, the job that is due first has priority."""
    windows: Mapping[int, int] = field(default_factory=dict)
    """For some chunks, how many F jobs may await their B jobs."""


def fill(blueprint: Blueprint, *, line_up: bool) -> Ticks:
    """In every tick, each rank runs the best job that it can.

    With `line_up`, the ranks settle for lesser jobs if that gives them all the same kind.
    """
    done: set[Job | None] = {None}
    ranks = [_Rank(blueprint, queues, done) for queues in blueprint.queues]
    ticks = []
    while any(options := [rank.options() for rank in ranks]):
        if line_up:
            options = _of_one_kind(options)
        tick = tuple(jobs[0] if jobs else None for jobs in options)
        for rank, job in zip(ranks, tick, strict=True):
            if job:
                rank.run(job)
        ticks.append(tick)
    assert not any(rank.queues for rank in ranks), "the blueprint deadlocks"
    return tuple(ticks)


def _of_one_kind(options: list[list[Job]]) -> list[list[Job]]:
    """Narrows the options to a kind that every rank with work can run, if there is one."""
    working = [jobs for jobs in options if jobs]
    for wanted in working[0]:
        if all(any(job.kind == wanted.kind for job in jobs) for jobs in working):
            return [[job for job in jobs if job.kind == wanted.kind] for jobs in options]
    return options


class _Rank:
    """What one rank has left to run, and what it holds."""

    def __init__(
        self, blueprint: Blueprint, queues: Sequence[Sequence[Job]], done: set[Job | None]
    ) -> None:
        self.blueprint = blueprint
        self.queues = [deque(queue) for queue in queues]
        self.done = done
        self.weights: deque[Job] = deque()
        self.awaiting_backward: Counter[int] = Counter()
        self.live = 0

    def options(self) -> list[Job]:
        """The jobs that could run now, best first.

        The oldest W job comes last, unless it stands in for an F job that has no room.
        """
        heads = sorted((queue[0] for queue in self.queues), key=self.blueprint.due)
        full = self.live == self.blueprint.capacity
        weight = self.weights[0] if self.weights else None
        jobs = [weight if full and job.kind == "F" else job for job in filter(self._ready, heads)]
        return [job for job in (*jobs, weight) if job]

    def run(self, job: Job) -> None:
        self.done.add(job)
        if job.kind == "W":
            self.weights.popleft()
            self.live -= 1
            return
        next(queue for queue in self.queues if queue[0] == job).popleft()
        self.queues = [queue for queue in self.queues if queue]
        if job.kind == "F":
            self.awaiting_backward[job.chunk] += 1
            self.live += 1
        else:
            self.awaiting_backward[job.chunk] -= 1
            self.weights.append(Job("W", job.chunk, job.microbatch))

    def _ready(self, job: Job) -> bool:
        window = self.blueprint.windows.get(job.chunk)
        if job.kind == "F" and self.awaiting_backward[job.chunk] == window:
            return False
        return predecessor(job, len(self.blueprint.placement)) in self.done
