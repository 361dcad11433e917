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
from jaxpipe.ir.analysis import program_signature
from jaxpipe.ir.evaluate import evaluate
from jaxpipe.ir.program import Op
from jaxpipe.pipeline.machine import Machine
from jaxpipe.pipeline.routines import Added, Routine


def executable_of(step: jp.Step, *args: Any) -> Any:
    return step._executable(args, {})[0]


def loop_of(step: jp.Step, *args: Any) -> Op:
    ops = executable_of(step, *args).compilation.program.ops
    (loop,) = (op for op in ops if "machine" in op.params)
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
    def of(machines: Mapping[str, Machine]) -> "Jobs":
        known: dict[Hashable, str] = {}
        names, runs = {}, {}
        for routine in (routine for machine in machines.values() for routine in machine.routines):
            key = program_signature(routine.program), tuple(map(type, routine.sinks))
            names[routine] = name = known.setdefault(key, f"job {len(known)}")
            if name not in runs:
                runs[name] = _alone(routine)
        return Jobs(names, runs)

    def costs(self, machine: Machine, seconds: Mapping[str, np.ndarray]) -> schedules.Costs:
        times = {
            task: float(np.median(seconds[self.names[routine]]))
            for routine in machine.routines
            for task in routine.columns
        }
        chunks = range(len(machine.table.placement))
        return schedules.Costs(*(tuple(times.get((k, c), 0.0) for c in chunks) for k in "FBW"))


def _alone(routine: Routine) -> Callable[[], object]:
    """As in the loop, results go into memory that is already there, and totals are added to."""

    def job(inputs: Any, buffers: Any) -> list[jax.Array]:
        each = zip(routine.sinks, evaluate(routine.program, *inputs), buffers, strict=True)
        return [buffer + x if isinstance(sink, Added) else x for sink, x, buffer in each]

    def arrays(values: Any) -> list[jax.Array]:
        filled = [np.full(value.shape, 0.01).astype(value.dtype) for value in values]
        return jax.device_put(filled, jax.local_devices()[0], may_alias=False)

    inputs, buffers = arrays(routine.program.inputs), arrays(routine.program.outputs)
    compiled = jax.jit(job, donate_argnums=1, keep_unused=True).lower(inputs, buffers).compile()

    def run() -> object:
        buffers[:] = compiled(inputs, buffers)
        return buffers

    return run
