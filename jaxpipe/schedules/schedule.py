"""The public form of a schedule."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from jaxpipe.schedules.checker import check, parse
from jaxpipe.schedules.jobs import Job


@dataclass(frozen=True, init=False, repr=False)
class Schedule:
    """For each rank, the (kind, chunk, microbatch) jobs that it runs, in order.

    "F" is a chunk's forward pass and "B" its backward pass. If there are "W" jobs, they compute
    the weight gradients, and "B" only the input gradient. Chunks are numbered over the whole
    model, and live on the rank that lists them. A schedule that drops or repeats a job, or
    that would deadlock, raises a `JaxpipeError` here.

    >>> Schedule([[("F", 0, 0), ("B", 0, 0)], [("F", 1, 0), ("B", 1, 0)]])
    Schedule(name='custom', placement=(0, 1), microbatches=1)
    """

    jobs: tuple[tuple[Job, ...], ...]
    name: str

    def __init__(self, jobs: Iterable[Iterable[Sequence[str | int]]], name: str = "custom") -> None:
        object.__setattr__(self, "jobs", parse(jobs))
        object.__setattr__(self, "name", str(name))
        check(self.jobs)

    @property
    def ranks(self) -> int:
        return len(self.jobs)

    @cached_property
    def microbatches(self) -> int:
        return 1 + max(job.microbatch for job in self.jobs[0])

    @cached_property
    def placement(self) -> tuple[int, ...]:
        """The rank of each chunk."""
        owners = {job.chunk: rank for rank, order in enumerate(self.jobs) for job in order}
        return tuple(owners[chunk] for chunk in range(len(owners)))

    @cached_property
    def splits_backward(self) -> bool:
        return any(job.kind == "W" for job in self.jobs[0])

    def __repr__(self) -> str:
        return (
            f"Schedule(name={self.name!r}, placement={self.placement}, "
            f"microbatches={self.microbatches})"
        )
