"""`Schedule`, with which users write a pipeline schedule of their own."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from jaxpipe.schedules.checker import check, parse
from jaxpipe.schedules.jobs import Job


@dataclass(frozen=True, init=False, repr=False)
class Schedule:
    """A pipeline schedule of your own, to pass as `parallelize(..., schedule=...)`.

    It lists the jobs that each rank runs, in order. jaxpipe keeps those orders, and chooses which
    jobs of different ranks run at the same time.

    This is 1F1B, for two ranks with one chunk each and two micro-batches:

    >>> schedule = jp.Schedule(
    ...     [
    ...         [("F", 0, 0), ("F", 0, 1), ("B", 0, 0), ("B", 0, 1)],
    ...         [("F", 1, 0), ("B", 1, 0), ("F", 1, 1), ("B", 1, 1)],
    ...     ],
    ...     name="mine",
    ... )
    >>> schedule
    Schedule(name='mine', placement=(0, 1), microbatches=2)
    >>> schedule.ranks, schedule.splits_backward
    (2, False)

    Args:
      jobs: One list for each rank, of `(kind, chunk, microbatch)` tuples. The kind "F" is a chunk's
        forward pass and "B" its backward pass. If there are "W" jobs, they compute the weight
        gradients, and "B" only the input gradient. Chunks are numbered from 0 over the whole model,
        and live on the rank that lists them. Micro-batches are numbered from 0 too.
      name: What a `Plan` calls the schedule.

    Raises:
      JaxpipeError: If a job is malformed, missing or repeated, if two ranks list the same chunk, or
        if the ranks would deadlock. The message names the job.
    """

    jobs: tuple[tuple[Job, ...], ...]
    name: str

    def __init__(self, jobs: Iterable[Iterable[Sequence[str | int]]], name: str = "custom") -> None:
        object.__setattr__(self, "jobs", parse(jobs))
        object.__setattr__(self, "name", str(name))
        check(self.jobs)

    @property
    def ranks(self) -> int:
        """The number of ranks, which must be the size of the mesh's pipe axis."""
        return len(self.jobs)

    @cached_property
    def microbatches(self) -> int:
        """The number of micro-batches, which must be that of the step's micro-batch loop."""
        return 1 + max(job.microbatch for job in self.jobs[0])

    @cached_property
    def placement(self) -> tuple[int, ...]:
        """The rank of each chunk."""
        owners = {job.chunk: rank for rank, order in enumerate(self.jobs) for job in order}
        return tuple(owners[chunk] for chunk in range(len(owners)))

    @cached_property
    def splits_backward(self) -> bool:
        """Whether the weight gradients are "W" jobs of their own."""
        return any(job.kind == "W" for job in self.jobs[0])

    def __repr__(self) -> str:
        return (
            f"Schedule(name={self.name!r}, placement={self.placement}, "
            f"microbatches={self.microbatches})"
        )
