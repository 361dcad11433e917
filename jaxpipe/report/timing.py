"""A step's time: its kernels and collectives by the timer, and its loops by the simulator."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from jaxpipe.backend.estimates import copy_seconds, job_program
from jaxpipe.backend.pieces import copying_seconds, sending_seconds
from jaxpipe.backend.ticks import TickLoop
from jaxpipe.ir.layout import Axes
from jaxpipe.ir.loop import Loop, Task
from jaxpipe.ir.memories import HostCopy
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.rewrite import ancestors
from jaxpipe.schedules import Costs, Timeline, simulate
from jaxpipe.schedules.jobs import KINDS, Kind
from jaxpipe.schedules.simulator import job_times
from jaxpipe.schedules.table import Urgency
from jaxpipe.sharding.ops import Guarded
from jaxpipe.target.buffers import one_step
from jaxpipe.target.target import Target
from jaxpipe.target.timer import Timer, Timing, total

HOST_COPIES = "copies to and from the host"


@dataclass(frozen=True)
class TimedLoop:
    """A loop with the timings of one job of each task. A pipeline has `costs` and a `timeline`."""

    op: Loop
    tasks: Mapping[Task, Sequence[Timing]]
    costs: Costs | None = None
    timeline: Timeline | None = None

    @property
    def seconds(self) -> float:
        return self.timeline.duration if self.timeline else total(self.timings)

    @property
    def timings(self) -> list[Timing]:
        """Those of all jobs, for the average rank."""
        loop, found = self.op, list[Timing]()
        for task, timings in self.tasks.items():
            share = 1 if task.chunk in loop.spanning else 1 / (max(loop.placement) + 1)
            found += [x._replace(seconds=share * loop.microbatches * x.seconds) for x in timings]
        return found

    @property
    def waiting(self) -> float:
        """The time in which all ranks wait for hand-offs."""
        return sum(end - start for start, end in self.timeline.waits) if self.timeline else 0.0


@dataclass(frozen=True)
class TimedStep:
    """A step: the model's timings outside any loop, the loops, and the optimizer's timings."""

    model: Sequence[Timing]
    loops: Sequence[TimedLoop]
    optimizer: Sequence[Timing]
    pipe_axes: Axes

    @property
    def seconds(self) -> float:
        return total(self.model) + sum(loop.seconds for loop in self.loops) + total(self.optimizer)

    @property
    def model_timings(self) -> list[Timing]:
        return list(itertools.chain(self.model, *(loop.timings for loop in self.loops)))

    def causes(self) -> dict[str, float]:
        """The average device's seconds by cause. They add up to `seconds`."""
        found = dict.fromkeys(("compute", "recomputation", "idle", "optimizer"), 0.0)
        parts = [by_cause(self.model_timings, "compute"), by_cause(self.optimizer, "optimizer")]
        for loop in self.loops:
            if loop.timeline:
                idle = max(loop.seconds - total(loop.timings) - loop.waiting, 0.0)
                parts.append({"idle": idle, collectives_over(self.pipe_axes): loop.waiting})
        for part in parts:
            for cause, seconds in part.items():
                found[cause] = found.get(cause, 0.0) + seconds
        return found


def collectives_over(axes: Axes) -> str:
    return f"collectives over {','.join(axes)}"


def by_cause(timings: Iterable[Timing], usual: str) -> dict[str, float]:
    """The seconds of `timings` by cause. `usual` is that of a kernel that repeats nothing."""
    found: dict[str, float] = defaultdict(float)
    for timing in timings:
        kernel = "recomputation" if timing.recomputed else usual
        kernel = HOST_COPIES if isinstance(timing.op, HostCopy) else kernel
        found[collectives_over(timing.axes) if timing.axes else kernel] += timing.seconds
    return found


def time_step(program: Program, target: Target) -> TimedStep:
    """Times the lowered `program`."""
    return program.once((time_step, target.timer), lambda: _time_step(program, target))


def _time_step(program: Program, target: Target) -> TimedStep:
    loops = program.find(Loop)
    # The model is what leads to a loop. If no loop takes a gradient, it is what leads to a product.
    trains = any(loop.gradients for loop in loops)
    ends = {*loops, *(op for op in program.ops if op.is_expensive and not trains)}
    in_model = {op.outputs for op in ancestors(program.ops, (), also=ends)}
    model: list[Timing] = []
    optimizer: list[Timing] = []
    timed = [_time_loop(loop, target) for loop in loops]
    beside_jobs = {made: each for loop in timed for made, each in _transfers(loop, target.timer)}
    for op, timings in _of_slowest_rank(target.timer.by_op(program), target).items():
        timings = beside_jobs.get(op.outputs, timings)
        is_model = op.outputs in in_model or not ends or op.name == "as_kernel"
        (model if is_model else optimizer).extend(timings)
    pipe_axes = (target.pipe_axis,) if target.pipe_axis else ()
    return TimedStep(model, timed, optimizer, pipe_axes)


def _transfers(loop: TimedLoop, timer: Timer) -> Iterator[tuple[tuple[Value, ...], list[Timing]]]:
    """What the collectives beside a loop's jobs add to the step, by their results."""
    if not (isinstance(loop.op, TickLoop) and loop.costs):
        return
    ticks, period = job_times(loop.op.table, loop.costs), loop.op.table.period
    for iterations, transfers in loop.op.surroundings.stretches:
        jobs = sum(ticks[period * iterations.start : period * iterations.stop])
        sending = [sending_seconds(op, timer) for op in transfers]
        for op, seconds in zip(transfers, sending, strict=True):
            hidden = timer.hardware.overlap * min(1.0, jobs / (sum(sending) or 1.0))
            seconds = seconds * (1 - hidden) + copying_seconds(op, len(iterations), timer)
            yield op.outputs, [Timing(op, seconds, timer.links.named(op.axes))]


def _of_slowest_rank(timings: dict[Op, list[Timing]], target: Target) -> dict[Op, list[Timing]]:
    """`timings` without the guarded ops that the slowest rank skips. They run beside its own."""
    guarded: dict[Op, Sequence[int]] = {
        op: op.indices
        for op in timings
        if isinstance(op, Guarded) and op.axes == (target.pipe_axis,)
    }

    def seconds(rank: int) -> float:
        return sum(total(timings[op]) for op, ranks in guarded.items() if rank in ranks)

    slowest = max(range(target.ranks), key=seconds)
    return {op: each for op, each in timings.items() if slowest in guarded.get(op, [slowest])}


def _time_loop(loop: Loop, target: Target) -> TimedLoop:
    timer = target.timer
    tasks: dict[Task, list[Timing]] = defaultdict(list)
    if not isinstance(loop, TickLoop):
        for op, timings in timer.by_op(one_step(loop)).items():
            tasks[Task("F", 0) if op.tag.chunk is None else Task.of(op)] += timings
        return TimedLoop(loop, tasks)

    for routine in loop.plan.routines:
        tasks |= dict.fromkeys(routine.tasks, timer.timings(job_program(loop, routine)))
    for task, timings in tasks.items():
        if seconds := copy_seconds(loop, task, total(timings), timer):
            tasks[task] = [*timings, Timing(HostCopy((), (), loop.tag, to_host=True), seconds)]

    def by_chunk(kind: Kind) -> tuple[float, ...]:
        return tuple(total(tasks[Task(kind, chunk)]) for chunk in range(len(loop.placement)))

    forward, backward, weight = map(by_chunk, KINDS)
    hand_off, overlaps = _hand_off_seconds(loop, target), any(x.late for x in loop.plan.departures)
    between = timer.tick_seconds, hand_off, overlaps, timer.contention
    costs = Costs(forward, backward, weight, backward, *between)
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
