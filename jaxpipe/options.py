"""The options of `parallelize`, checked."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jax.sharding import AbstractMesh, Mesh

from jaxpipe import schedules
from jaxpipe.errors import JaxpipeError
from jaxpipe.pipeline.choice import Cut, Placement, check_cut
from jaxpipe.pipeline.differentiate import Remat
from jaxpipe.runtime.mesh import Stages
from jaxpipe.schedules import Schedule


@dataclass(frozen=True, eq=False)
class Options:
    """See `parallelize`."""

    mesh: Mesh | AbstractMesh
    in_specs: Any
    out_specs: Any
    pipe_axis: str
    schedule: str | Schedule
    chunks: int | None
    cut: Cut
    remat: Remat
    zero_axis: str | None
    donate_argnums: int | Sequence[int]
    static_argnums: int | Sequence[int]

    def __post_init__(self) -> None:
        if not isinstance(self.mesh, Mesh | AbstractMesh):
            raise JaxpipeError(
                f"parallelize takes a mesh first, not a {type(self.mesh).__name__}. "
                "Write @parallelize(make_mesh(pipe=...))."
            )
        if not isinstance(self.schedule, str | Schedule):
            raise JaxpipeError(f"schedule={self.schedule!r}. Pass a name or a Schedule.")
        if self.chunks is not None and not (
            isinstance(self.chunks, numbers.Integral) and self.chunks > 0
        ):
            raise JaxpipeError(f"chunks={self.chunks!r}. Pass a Python int of 1 or more.")
        if not isinstance(self.remat, bool) and not callable(self.remat):
            raise JaxpipeError(
                f"remat={self.remat!r}. Pass True, False or a jax.checkpoint policy."
            )
        others = [axis for axis in self.mesh.axis_names if axis != self.pipe_axis]
        if self.zero_axis is not None and self.zero_axis not in others:
            raise JaxpipeError(
                f"zero_axis={self.zero_axis!r} must be an axis of the mesh other than the pipe "
                f"axis. Those are {others}."
            )
        check_cut(self.cut, len(self.placement) if self.has_pipe_axis else None)

    @cached_property
    def stages(self) -> Stages:
        return Stages.of(self.mesh, self.pipe_axis)

    @property
    def has_pipe_axis(self) -> bool:
        return self.pipe_axis in self.mesh.axis_names

    @cached_property
    def placement(self) -> Placement:
        """The rank of each chunk."""
        ranks = self.stages.count
        if isinstance(self.schedule, str):
            return schedules.placement(self.schedule, ranks, self.chunks)
        given = self.schedule.placement
        if self.schedule.ranks != ranks:
            raise JaxpipeError(
                f"The Schedule has {self.schedule.ranks} ranks, but the mesh's pipe axis has "
                f"{ranks}. Give it one list of jobs for each rank."
            )
        if self.chunks is not None and self.chunks * ranks != len(given):
            raise JaxpipeError(
                f"The Schedule has {len(given)} chunks, not {self.chunks} on each of {ranks} "
                "ranks. Leave chunks out."
            )
        return given
