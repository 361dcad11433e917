"""A step's time: its kernels and collectives by the timer, and its loops by the simulator."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from jaxpipe.backend.estimates import copy_seconds, job_program
from jaxpipe.backend.ticks import TickLoop
from jaxpipe.ir.layout import Axes
from jaxpipe.ir.loop import Loop, Task
from jaxpipe.ir.memories import HostCopy
from jaxpipe.ir.program import Op, Program
from jaxpipe.ir.rewrite import ancestors
from jaxpipe.schedules import Costs, Timeline, simulate
from jaxpipe.schedules.jobs import KINDS, Kind
from jaxpipe.schedules.table import Urgency
from jaxpipe.sharding.ops import Guarded
from jaxpipe.target.buffers import one_step
from jaxpipe.target.target import Target
from jaxpipe.target.timer import Charge, total

HOST_COPIES = "copies to and from the host"


@dataclass(frozen=True)
class TimedLoop:
    """A loop with the charges of one job of each task. A pipeline has `costs` and a `timeline`."""

    op: Loop
    tasks: Mapping[Task, Sequence[Charge]]
    costs: Costs | None = None
    timeline: Timeline | None = None

    @property
    def seconds(self) -> float:
        return self.timeline.duration if self.timeline else total(self.charges)

    @property
    def charges(self) -> list[Charge]:
        """Those of all jobs, for the average rank."""
        loop, found = self.op, list[Charge]()
        for task, charges in self.tasks.items():
            share = 1 if task.chunk in loop.spanning else 1 / (max(loop.placement) + 1)
            found += [x._replace(seconds=share * loop.microbatches * x.seconds) for x in charges]
        return found

    @property
    def waiting(self) -> float:
        """The time in which all ranks wait for hand-offs."""
        return sum(end - start for start, end in self.timeline.waits) if self.timeline else 0.0


@dataclass(frozen=True)
class TimedStep:
    """A step: the model's charges outside any loop, the loops, and the optimizer's charges."""

    model: Sequence[Charge]
    loops: Sequence[TimedLoop]
    optimizer: Sequence[Charge]
    pipe_axes: Axes

    @property
    def seconds(self) -> float:
        return total(self.model) + sum(loop.seconds for loop in self.loops) + total(self.optimizer)

    @property
    def model_charges(self) -> list[Charge]:
        return list(itertools.chain(self.model, *(loop.charges for loop in self.loops)))

    def causes(self) -> dict[str, float]:
        """The average device's seconds by cause. They add up to `seconds`."""
        found = dict.fromkeys(("compute", "recomputation", "idle", "optimizer"), 0.0)
        parts = [by_cause(self.model_charges, "compute"), by_cause(self.optimizer, "optimizer")]
        for loop in self.loops:
            if loop.timeline:
                idle = max(loop.seconds - total(loop.charges) - loop.waiting, 0.0)
                parts.append({"idle": idle, collectives_over(self.pipe_axes): loop.waiting})
        for part in parts:
            for cause, seconds in part.items():
                found[cause] = found.get(cause, 0.0) + seconds
        return found


def collectives_over(axes: Axes) -> str:
    return f"collectives over {','.join(axes)}"


def by_cause(charges: Iterable[Charge], usual: str) -> dict[str, float]:
    """The seconds of `charges` by cause. `usual` is that of a kernel that repeats nothing."""
    found: dict[str, float] = defaultdict(float)
    for charge in charges:
        kernel = "recomputation" if charge.recomputed else usual
        kernel = HOST_COPIES if isinstance(charge.op, HostCopy) else kernel
        found[collectives_over(charge.axes) if charge.axes else kernel] += charge.seconds
    return found


def time_step(program: Program, target: Target) -> TimedStep:
    """Times the lowered `program`."""
    loops = program.find(Loop)
    # The model is what leads to a loop. If no loop takes a gradient, it is what leads to a product.
    trains = any(loop.gradients for loop in loops)
    ends = {*loops, *(op for op in program.ops if op.is_expensive and not trains)}
    in_model = {op.outputs for op in ancestors(program.ops, (), also=ends)}
    model: list[Charge] = []
    optimizer: list[Charge] = []
    for op, charges in _of_slowest_rank(target.timer.by_op(program), target).items():
        is_model = op.outputs in in_model or not ends or op.name == "as_kernel"
        (model if is_model else optimizer).extend(charges)
    pipe_axes = (target.pipe_axis,) if target.pipe_axis else ()
    return TimedStep(model, [_time_loop(loop, target) for loop in loops], optimizer, pipe_axes)


def _of_slowest_rank(charges: dict[Op, list[Charge]], target: Target) -> dict[Op, list[Charge]]:
    """`charges` without the guarded ops that the slowest rank skips. They run beside its own."""
    guarded: dict[Op, Sequence[int]] = {
        op: op.indices
        for op in charges
        if isinstance(op, Guarded) and op.axes == (target.pipe_axis,)
    }

    def seconds(rank: int) -> float:
        return sum(total(charges[op]) for op, ranks in guarded.items() if rank in ranks)

    slowest = max(range(target.ranks), key=seconds)
    return {op: each for op, each in charges.items() if slowest in guarded.get(op, [slowest])}


def _time_loop(loop: Loop, target: Target) -> TimedLoop:
    timer = target.timer
    tasks: dict[Task, list[Charge]] = defaultdict(list)
    if not isinstance(loop, TickLoop):
        for op, charges in timer.by_op(one_step(loop)).items():
            tasks[Task("F", 0) if op.tag.chunk is None else Task.of(op)] += charges
        return TimedLoop(loop, tasks)

    for routine in loop.plan.routines:
        tasks |= dict.fromkeys(routine.tasks, timer.charges(job_program(loop, routine)))
    for task, charges in tasks.items():
        if seconds := copy_seconds(loop, task, total(charges), timer):
            tasks[task] = [*charges, Charge(HostCopy((), (), loop.tag, to_host=True), seconds)]

    def by_chunk(kind: Kind) -> tuple[float, ...]:
        return tuple(total(tasks[Task(kind, chunk)]) for chunk in range(len(loop.placement)))

    forward, backward, weight = map(by_chunk, KINDS)
    hand_off, overlaps = _hand_off_seconds(loop, target), any(x.late for x in loop.plan.departures)
    costs = Costs(forward, backward, weight, backward, timer.tick_seconds, hand_off, overlaps)
    return TimedLoop(loop, tasks, costs, simulate(loop.table, costs))


def _hand_off_seconds(loop: TickLoop, target: Target) -> float:
    """The mean time of the hand-offs of a tick that has any."""
    allocation, links = loop.plan.allocation, target.timer.links
    seconds = 0.0
    for hand_off, departs in loop.plan.departures.items():
        if hand_off.channel.shift:
            for buffer in allocation.buffers(hand_off.channel):
                nbytes = allocation.rows[buffer] * buffer.row_bytes
                seconds += int(departs.sum()) * links.seconds("ppermute", (loop.pipe_axis,), nbytes)
    return seconds / max(len(loop.table.ticks) - loop.table.hand_offs.count(Urgency.NONE), 1)
