"""How long a table takes in lock step, where a tick lasts as long as its slowest job."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from jaxpipe.errors import JaxpipeError
from jaxpipe.schedules.jobs import Job, Kind
from jaxpipe.schedules.table import Table, Urgency


@dataclass(frozen=True)
class Costs:
    """The time of each chunk's jobs, in any one unit.

    `backward` is the input gradient and `weight` the weight gradient. `whole` is both in one job,
    by default their sum. `tick` is an overhead on every tick that holds a job. `hand_off` is
    the time that results take to reach another rank. If it `overlaps`, they travel beside the next
    tick's jobs, unless one of those needs them, and slow them by the share `contention` of that.
    """

    forward: tuple[float, ...]
    backward: tuple[float, ...]
    weight: tuple[float, ...]
    whole: tuple[float, ...] | None = None
    tick: float = 0.0
    hand_off: float = 0.0
    overlaps: bool = True
    contention: float = 0.0

    def __post_init__(self) -> None:
        for name in ("forward", "backward", "weight", "whole"):
            times = getattr(self, name)
            if times is None:
                continue
            if len(times) != len(self.forward) or not all(0 <= t < math.inf for t in times):
                raise JaxpipeError(
                    f"Costs.{name} is {times}.\n"
                    f"Give {len(self.forward)} finite times, one for each chunk, none negative."
                )
            object.__setattr__(self, name, tuple(map(float, times)))
        if self.whole is None:
            sums = tuple(b + w for b, w in zip(self.backward, self.weight, strict=True))
            object.__setattr__(self, "whole", sums)

    def mapped(self, change: Callable[[tuple[float, ...]], tuple[float, ...]]) -> "Costs":
        """These costs, with a `change` to the chunks' times for each kind of job."""
        assert self.whole is not None
        times = self.forward, self.backward, self.weight, self.whole
        forward, backward, weight, whole = map(change, times)
        return replace(self, forward=forward, backward=backward, weight=weight, whole=whole)


class TimedJob(NamedTuple):
    """When a job starts and ends in a simulation, and on which rank."""

    rank: int
    job: Job
    start: float
    end: float


@dataclass(frozen=True)
class Timeline:
    """A simulated step.

    Attributes:
      duration: The step's time, in the unit of its `Costs`.
      idle: For each rank, the time in which it runs no job.
      efficiency: The share of `duration` in which the average rank is busy.
      waits: The start and the end of each time in which all ranks wait for hand-offs.
      spans: Every job, with its start and end.
      peak_activations: For each rank, the most activations that it holds at once, where 1 is one
        micro-batch's in all of the rank's chunks. A chunk holds them from its F job until its W
        job, or until its B job if there are no W jobs.
    """

    duration: float
    idle: tuple[float, ...]
    efficiency: float
    waits: tuple[tuple[float, float], ...] = field(repr=False)
    spans: tuple[TimedJob, ...] = field(repr=False)
    peak_activations: tuple[float, ...]


def simulate(table: Table, costs: Costs) -> Timeline:
    """Runs `table` on `costs`."""
    times = _times_by_kind(table, costs)
    spans: list[TimedJob] = []
    busy = [0.0] * table.ranks
    now, waits = 0.0, []

    def on_all_ranks(jobs: Sequence[Job], start: float) -> float:
        for job in jobs:
            time = times[job.kind][job.chunk]
            for rank in range(table.ranks) if time else ():
                spans.append(TimedJob(rank, job, start, start + time))
                busy[rank] += time
            start += time
        return start

    each = zip(table.before, table.ticks, table.after, _tick_times(table, costs), strict=True)
    for first, tick, last, (before, running, after) in each:
        now = on_all_ranks(first, now)
        start = now + before
        for rank, job in enumerate(tick):
            if job:
                time = times[job.kind][job.chunk]
                spans.append(TimedJob(rank, job, start, start + time))
                busy[rank] += time
        end = start + running
        waits += [wait for wait in ((now, start), (end, end + after)) if wait[0] < wait[1]]
        now = on_all_ranks(last, end + after)
    return Timeline(
        duration=now,
        idle=tuple(now - time for time in busy),
        efficiency=sum(busy) / (table.ranks * now) if now else 1.0,
        waits=tuple(waits),
        spans=tuple(spans),
        peak_activations=_peak_activations(table),
    )


def duration(table: Table, costs: Costs) -> float:
    """The `duration` of `simulate`, computed faster, for comparing tables.

    It is rounded, so that floating-point error doesn't decide between equally fast tables. It
    leaves out spanning jobs, which add the same to every table.
    """
    total = math.fsum(map(sum, _tick_times(table, costs)))
    return float(f"{total:.10g}")


def job_times(table: Table, costs: Costs) -> list[float]:
    """For each tick, how long its jobs take."""
    return [running for _, running, _ in _tick_times(table, costs)]


def _tick_times(table: Table, costs: Costs) -> Iterator[tuple[float, float, float]]:
    """For each tick: the wait for hand-offs before its jobs, their time, and the wait after."""
    times = _times_by_kind(table, costs)
    urgencies = table.hand_offs if costs.hand_off else [Urgency.NONE] * len(table.ticks)
    for tick, urgency in zip(table.ticks, urgencies, strict=True):
        jobs = [times[job.kind][job.chunk] for job in tick if job]
        running = costs.tick + max(jobs) if jobs else 0.0
        if urgency is Urgency.NONE:
            yield 0.0, running, 0.0
        elif urgency is Urgency.LATER and costs.overlaps:
            hidden = min(costs.hand_off, running)
            yield 0.0, running, costs.hand_off - (1 - costs.contention) * hidden
        else:
            yield costs.hand_off, running, 0.0


def check_costs(costs: Costs, name: str, model_chunks: int) -> None:
    if len(costs.forward) != model_chunks:
        raise JaxpipeError(
            f"The costs are for {len(costs.forward)} chunks, but schedule {name!r} has "
            f"{model_chunks}.\nGive one time for each chunk of the whole model."
        )


def _times_by_kind(table: Table, costs: Costs) -> Mapping[Kind, tuple[float, ...]]:
    check_costs(costs, table.name, len(table.placement))
    assert costs.whole is not None
    backward = costs.backward if table.splits_backward else costs.whole
    return {"F": costs.forward, "B": backward, "W": costs.weight}


def _peak_activations(table: Table) -> tuple[float, ...]:
    freeing_kind = "W" if table.splits_backward else "B"
    chunks_on_rank = Counter(table.placement[1:-1] if table.spans else table.placement)
    peaks = []
    for rank, order in enumerate(zip(*table.ticks, strict=True)):
        live = peak = 0
        for job in filter(None, order):
            live += (job.kind == "F") - (job.kind == freeing_kind)
            # The peak is read just before a job frees activations. A table of F jobs alone frees
            # none, and rightly gets a peak of 0: it saves nothing for a backward pass.
            if job.kind == freeing_kind:
                peak = max(peak, live + 1)
        peaks.append(peak / max(chunks_on_rank[rank], 1))
    return tuple(peaks)
