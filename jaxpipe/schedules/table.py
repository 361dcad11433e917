"""A schedule with every job assigned to a tick. The compiled loop steps through such a table."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from jaxpipe.schedules.jobs import Job

Ticks = tuple[tuple[Job | None, ...], ...]


class Urgency(enum.Enum):
    """Whether a tick has hand-offs, and whether one of its own jobs waits for one."""

    NONE = enum.auto()
    LATER = enum.auto()
    NOW = enum.auto()


@dataclass(frozen=True)
class Table:
    """`ticks[t][rank]` is the job that `rank` runs in tick `t`, or None.

    A job comes at least one tick after those it depends on. `placement` is the rank of each chunk.
    """

    name: str
    placement: tuple[int, ...]
    ticks: Ticks = field(repr=False)

    @property
    def ranks(self) -> int:
        return len(self.ticks[0])

    @cached_property
    def microbatches(self) -> int:
        return 1 + max(job.microbatch for job in self._jobs())

    @cached_property
    def splits_backward(self) -> bool:
        return any(job.kind == "W" for job in self._jobs())

    @cached_property
    def period(self) -> int:
        """How many ticks one iteration of the compiled loop runs.

        That is 2 if the even ticks hold only F jobs and the odd ticks only B jobs, and else 1. With
        a period of 2, the hand-off of one tick's results can overlap the next tick's job. Only such
        a table has ticks in which every rank idles, and those take no time.
        """
        alternates = len(self.ticks) % 2 == 0 and all(
            job.kind == "FB"[t % 2] for t, tick in enumerate(self.ticks) for job in tick if job
        )
        return 2 if alternates else 1

    @cached_property
    def hand_offs(self) -> tuple[Urgency, ...]:
        """For each tick, how soon it needs what the tick before it sends to other ranks."""
        found, sent = [], set[tuple[str, int, int]]()
        for tick in self.ticks:
            jobs = [job for job in tick if job]
            is_awaited = not sent.isdisjoint(jobs)
            found.append(Urgency.NOW if is_awaited else Urgency.LATER if sent else Urgency.NONE)
            sent = {
                (kind, reader, microbatch)
                for kind, chunk, microbatch in jobs
                if (reader := self._remote_readers.get((kind, chunk))) is not None
            }
        return tuple(found)

    @cached_property
    def _remote_readers(self) -> dict[tuple[str, int], int]:
        """For each kind of job and chunk, the chunk on another rank that reads its results."""
        ranks = self.placement
        cuts = [c for c in range(len(ranks) - 1) if ranks[c] != ranks[c + 1]]
        return {("F", c): c + 1 for c in cuts} | {("B", c + 1): c for c in cuts}

    def _jobs(self) -> Iterator[Job]:
        return (job for tick in self.ticks for job in tick if job)
