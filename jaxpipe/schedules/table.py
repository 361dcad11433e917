"""A schedule with every job assigned to a tick. The compiled loop steps through such a table."""

import enum
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from jaxpipe.schedules.jobs import Job, Kind

Ticks = tuple[tuple[Job | None, ...], ...]


def with_ends(placement: tuple[int, ...]) -> tuple[int, ...]:
    """`placement` with two spanning chunks, each of which has the rank of its neighbour."""
    return placement[0], *placement, placement[-1]


def phases(kind: Kind, period: int) -> Sequence[int]:
    """The ticks of an iteration that may hold jobs of `kind`. See `Table.period`."""
    return range(period) if kind == "W" else ["FB".index(kind) % period]


class Urgency(enum.Enum):
    """Whether a tick has hand-offs, and whether one of its own jobs waits for one."""

    NONE = enum.auto()
    LATER = enum.auto()
    NOW = enum.auto()


@dataclass(frozen=True)
class Table:
    """`ticks[t][rank]` is the job that `rank` runs in tick `t`, or None.

    A job comes at least one tick after those it depends on. `placement` is the rank of each chunk.

    If the table `spans`, the first and the last chunk are *spanning*: all ranks run their jobs
    together. Those jobs are not in `ticks`. Each runs right `before` or `after` a job of the
    neighbouring chunk, whose rank the spanning chunk has in `placement`.
    """

    name: str
    placement: tuple[int, ...]
    ticks: Ticks = field(repr=False)
    spans: bool = False

    def with_spanning_ends(self) -> "Table":
        """This table, for a model with a spanning chunk before its chunks, and one after them."""
        ticks = tuple(
            tuple(job and Job(job.kind, job.chunk + 1, job.microbatch) for job in tick)
            for tick in self.ticks
        )
        return Table(self.name, with_ends(self.placement), ticks, spans=True)

    @cached_property
    def before(self) -> Sequence[Sequence[Job]]:
        """For each tick, the spanning jobs that run first: the embedding's forward pass."""
        return self._spanning_jobs({("F", 1): [("F", 0)]})

    @cached_property
    def after(self) -> Sequence[Sequence[Job]]:
        """For each tick, the spanning jobs that run last: the head's, and the embedding's B."""
        last = len(self.placement) - 1
        trains = any(job.kind == "B" for job in self._jobs())
        head: list[tuple[Kind, int]] = [("F", last), ("B", last)] if trains else [("F", last)]
        return self._spanning_jobs({("F", last - 1): head, ("B", 1): [("B", 0)]})

    def _spanning_jobs(
        self, beside: Mapping[tuple[Kind, int], Sequence[tuple[Kind, int]]]
    ) -> Sequence[Sequence[Job]]:
        """In each tick, the jobs that go `beside` those that it has, on the same micro-batches."""
        if not self.spans:
            return [()] * len(self.ticks)
        return [
            [
                Job(kind, chunk, job.microbatch)
                for neighbour, tasks in beside.items()
                for job in tick
                if job and job[:2] == neighbour
                for kind, chunk in tasks
            ]
            for tick in self.ticks
        ]

    def is_spanning(self, chunk: int) -> bool:
        return self.spans and chunk in (0, len(self.placement) - 1)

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

        That is 2 if the even ticks hold only F jobs and the odd ticks only B jobs. With W jobs it
        is 3, if F jobs and B jobs keep to the first and the second of every three ticks. The
        hand-off of one tick's results can then overlap the next tick's job. Only such tables have
        ticks in which every rank idles, and those take no time. Any other has a period of 1.
        """
        period = 3 if self.splits_backward else 2
        for t, tick in enumerate(self.ticks):
            if any(t % period not in phases(job.kind, period) for job in tick if job):
                return 1
        return 1 if len(self.ticks) % period else period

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
