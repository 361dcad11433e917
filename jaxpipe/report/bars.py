"""What each rank does when, over a whole step: the bars of its timeline."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from jaxpipe.ir.loop import Task
from jaxpipe.report.collectives import PHASES
from jaxpipe.report.timing import TimedLoop, TimedStep, by_cause, collectives_over
from jaxpipe.schedules import Job, Timeline


class Bar(NamedTuple):
    """A job, a wait for collectives, or kernels outside the loops. Only the first has a `job`."""

    rank: int
    name: str
    start: float
    end: float
    job: Job | None = None

    @property
    def is_wait(self) -> bool:
        return self.name.startswith(collectives_over(()))


def find_bars(step: TimedStep, ranks: int, only_jobs: bool) -> list[Bar]:
    """The bars, in seconds, or none if the step has no pipeline.

    A job's waits for its own collectives are spread through it, but are drawn together at its end.
    """
    if not any(loop.timeline for loop in step.loops):
        return []
    bars: list[Bar] = []

    def on_every_rank(causes: Mapping[str, float], start: float) -> float:
        if only_jobs:
            return start
        for rank in range(ranks):
            bars.extend(_in_a_row(causes, rank, start))
        return start + sum(causes.values())

    now = on_every_rank(by_cause(step.model, "compute"), 0.0)
    for loop in step.loops:
        if loop.timeline:
            bars += _jobs(loop, loop.timeline, now, only_jobs)
            for start, end in loop.timeline.waits:
                on_every_rank({collectives_over(step.pipe_axes): end - start}, now + start)
        now += loop.seconds
    on_every_rank(by_cause(step.optimizer, "optimizer"), now)
    return bars


def _jobs(loop: TimedLoop, timeline: Timeline, offset: float, only_jobs: bool) -> Iterator[Bar]:
    waits = {}
    for task, timings in loop.tasks.items():
        waits[task] = {} if only_jobs else by_cause((x for x in timings if x.axes), "")
    for rank, job, start, end in timeline.spans:
        name, own = f"{PHASES[job.kind]}, chunk {job.chunk}", waits[Task(job.kind, job.chunk)]
        yield Bar(rank, name, offset + start, offset + end, job)
        yield from _in_a_row(own, rank, offset + max(start, end - sum(own.values())))


def _in_a_row(causes: Mapping[str, float], rank: int, start: float) -> Iterator[Bar]:
    for cause, seconds in causes.items():
        if seconds:
            yield Bar(rank, cause, start, start + seconds)
            start += seconds
