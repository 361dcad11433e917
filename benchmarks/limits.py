"""A schedule's limit: its table, simulated in lock step with each job's measured time.

This reads jaxpipe's own program, so the table and the jobs are those that really run.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

import jaxpipe as jp
from jaxpipe import schedules
from jaxpipe.backend.routines import Added, Routine
from jaxpipe.backend.tick_plan import TickPlan
from jaxpipe.backend.ticks import TickLoop
from jaxpipe.ir.analysis import program_signature
from jaxpipe.ir.evaluate import evaluate


def executable_of(step: jp.Step, *args: Any) -> Any:
    return step._executable(args, {})[0]


def loop_of(step: jp.Step, *args: Any) -> TickLoop:
    [loop] = executable_of(step, *args).compilation.program.find(TickLoop)
    return loop


def total_bytes(compiled: jax.stages.Compiled) -> int:
    """One device's arguments, results and temporaries."""
    memory = compiled.memory_analysis()
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + results + memory.temp_size_in_bytes


@dataclass(frozen=True)
class Jobs:
    """The routines of several loops, each ready to run alone. Equal ones are timed once."""

    names: Mapping[Routine, str]
    runs: Mapping[str, Callable[[], object]]

    @staticmethod
    def of(plans: Mapping[str, TickPlan]) -> "Jobs":
        known: dict[Hashable, str] = {}
        names, runs = {}, {}
        for plan, routine in ((x, each) for x in plans.values() for each in x.routines):
            key = program_signature(routine.program), tuple(map(type, routine.sinks))
            names[routine] = name = known.setdefault(key, f"job {len(known)}")
            if name not in runs:
                ranks = plan.table.ranks if routine.first_task in plan.spanning else None
                runs[name] = _alone(routine, ranks)
        return Jobs(names, runs)

    def costs(self, plan: TickPlan, seconds: Mapping[str, np.ndarray]) -> schedules.Costs:
        times = {
            task: float(np.median(seconds[self.names[routine]]))
            for routine in plan.routines
            for task in routine.tasks
        }
        chunks = range(len(plan.table.placement))
        return schedules.Costs(*(tuple(times.get((k, c), 0.0) for c in chunks) for k in "FBW"))


def _alone(routine: Routine, ranks: int | None) -> Callable[[], object]:
    """As in the loop, results go into memory that is there already, or are accumulated.

    A spanning routine runs on all its `ranks`, with its collectives.
    """
    local = jax.sharding.Mesh(jax.local_devices()[:1], ("pipe",))
    mesh = jp.make_mesh(pipe=ranks) if ranks else local

    def job(inputs: Any, buffers: Any) -> list[jax.Array]:
        each = zip(routine.sinks, evaluate(routine.program, *inputs), buffers, strict=True)
        return [buffer + x if isinstance(sink, Added) else x for sink, x, buffer in each]

    def arrays(values: Any) -> list[jax.Array]:
        filled = [np.full(value.shape, 0.01).astype(value.dtype) for value in values]
        everywhere = jax.NamedSharding(mesh, jax.P())
        return [jax.make_array_from_callback(x.shape, everywhere, lambda _, x=x: x) for x in filled]

    inputs, buffers = arrays(routine.program.inputs), arrays(routine.program.outputs)
    manual = jax.shard_map(job, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    compiled = jax.jit(manual, donate_argnums=1, keep_unused=True).lower(inputs, buffers).compile()

    def run() -> object:
        buffers[:] = compiled(inputs, buffers)
        return buffers

    return run
