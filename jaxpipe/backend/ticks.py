"""The tick loop: a `scan` over a schedule's table, in which each rank runs its own jobs.

A tick has four steps:

1. The outboxes that the last tick filled are sent.
2. The hand-offs that this tick's jobs read enter their inboxes.
3. Each rank runs its job.
4. The other hand-offs, which have travelled beside the job, enter their inboxes.

The jobs of spanning chunks run on all ranks, before step 1 or right after step 3. The copies to and
from host memory run beside step 3, and so do the pieces of the collectives around the loop. No
hand-off is under a job's guard.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxpipe.backend.copier import Copier, CopyRow
from jaxpipe.backend.guards import by_switch, guard_on
from jaxpipe.backend.job import JobRunner, Outbox, State, key_of
from jaxpipe.backend.pieces import Pieces
from jaxpipe.backend.places import Buffer, read_row
from jaxpipe.backend.routines import Routine
from jaxpipe.backend.stretches import Surroundings
from jaxpipe.backend.tick_plan import IDLE, HandOff, JobRow, TickPlan
from jaxpipe.ir import compat
from jaxpipe.ir.loop import Pipeline
from jaxpipe.ir.program import Value
from jaxpipe.schedules import Job
from jaxpipe.sharding.moves import permute
from jaxpipe.target import nccl
from jaxpipe.trees import is_key

_SCOPE_NAMES = {"F": "forward", "B": "backward", "W": "weight_gradient"}

_JOBS_DONE = "jobs done"
"""The state's key of a count that every job adds to. What reads it has to wait for the job."""


@dataclass(frozen=True, eq=False, kw_only=True)
class TickLoop(Pipeline):
    """A pipeline as one device runs it."""

    pipe_axis: str
    plan: TickPlan
    surroundings: Surroundings

    def run(self, *args: Any) -> Sequence[Any]:
        ticks = Ticks.of(self, args, range(self.plan.iterations))
        state, _ = ticks.run(ticks.start(), Pieces((), ()))
        return [ticks.accumulated(state, position) for position in range(len(self.outputs))]

    def shown(self) -> Mapping[str, Any]:
        return {name: x for name, x in super().shown().items() if name != "surroundings"}


@dataclass(frozen=True)
class Ticks:
    """Stages some `iterations` of a `TickLoop`, on the arrays `coefficients` and `operands`."""

    loop: TickLoop
    plan: TickPlan
    coefficients: Any
    operands: Sequence[Any]
    iterations: range

    @staticmethod
    def of(loop: TickLoop, args: Sequence[Any], iterations: range) -> "Ticks":
        """`args` are the loop's. One that these iterations don't read may be None."""
        _, coefficients, *operands = args
        stacks = defaultdict(list)
        for position, place in loop.plan.weights.items():
            stacks[place.buffer].append(operands[position])
        buffers = {buffer: jnp.stack(rows) for buffer, rows in stacks.items()}
        for position, place in loop.plan.weights.items():
            operands[position] = buffers[place.buffer]
        return Ticks(loop, loop.plan, coefficients, operands, iterations)

    @cached_property
    def copiers(self) -> list[Copier]:
        plan, guard = self.plan, guard_on(self.plan.platform)
        return [Copier(x, plan.allocation, plan.table.period, guard) for x in plan.copies]

    def own(self, table: Any) -> Any:
        """The rows of a table of ticks that are these iterations', by iteration and phase."""
        by_iteration = table.reshape(-1, self.plan.table.period, *table.shape[1:])
        return by_iteration[self.iterations.start : self.iterations.stop]

    def run(self, state: State, pieces: Pieces) -> tuple[State, dict[Value, Any]]:
        """The state after these iterations, and the results of the `pieces` beside them.

        An iteration of the scan has one tick for each phase of the table's period.
        """
        plan, phases = self.plan, range(self.plan.table.period)
        rank = lax.axis_index(self.loop.pipe_axis)
        by_rank = plan.jobs, list(plan.arrivals.values()), [x.tables for x in self.copiers]
        tables = by_rank, list(plan.departures.values()), list(plan.spanning.values())
        start = state | pieces.start()
        # The pieces travel in the phase with the most jobs, or else beside the longer ones.
        jobs = (self.own(plan.jobs)[..., 0] != IDLE).sum((0, 2))
        busiest = max(reversed(phases), key=jobs.__getitem__)

        def iteration(carried: list[Any], item: Any) -> tuple[list[Any], None]:
            state = dict(zip(start, carried, strict=True)) | {_JOBS_DONE: np.int32(0)}
            number, rows = item
            for phase in phases:
                by_rank, departs, spanning = jax.tree.map(lambda row, i=phase: row[i], rows)
                job, slots, copies = jax.tree.map(lambda row: read_row(row, rank), by_rank)
                beside = (pieces, number) if phase == busiest and pieces.parts else None
                self.tick(state, phase, job, slots, departs, spanning, copies, beside)
            return [state[key] for key in start], None

        numbers = np.arange(len(self.iterations), dtype=np.int32) if pieces.parts else None
        end, _ = lax.scan(
            iteration, list(start.values()), (numbers, jax.tree.map(self.own, tables))
        )
        state = dict(zip(start, end, strict=True))
        return state, {part.result: state.pop(part.result) for part in pieces.parts}

    def start(self) -> State:
        """What the loop carries, before its first tick."""
        allocation, state = self.plan.allocation, State()
        for buffer in allocation.rows:
            state[buffer] = _empty(buffer, allocation.shape(buffer))
        state |= self.empty_outboxes(self.plan.table.period - 1)
        for copier in self.copiers:
            state |= copier.start()
        for buffer, rows in self.plan.accumulator_rows.items():
            state[buffer] = jnp.zeros((rows, *buffer.row), buffer.dtype)
        for position, like in enumerate(self.loop.outputs):
            if position not in self.plan.accumulators:
                state[position] = self.loop.reductions[position].start(jnp.zeros(*like.type))
        return state

    def empty_outboxes(self, phase: int) -> State:
        allocation, outboxes = self.plan.allocation, State()
        for copier in self.copiers:
            outboxes |= copier.empty_outbox(phase)
        return outboxes | {
            Outbox(buffer): _empty(buffer, (allocation.rows[buffer], *buffer.row))
            for channel in allocation.inboxes
            if channel.phase == phase
            for buffer in allocation.buffers(channel)
        }

    def tick(
        self,
        state: State,
        phase: int,
        job: Any,
        slots: Any,
        departs: Any,
        spanning: Any,
        copies: Sequence[CopyRow],
        beside: tuple[Pieces, Any] | None,
    ) -> None:
        """Runs one tick, and updates `state`.

        `job` is this rank's row of the table of jobs. `slots` has the inbox slot of each of the
        plan's arrivals, and `departs` whether any rank has something for each of its departures.
        `spanning` has a row for each spanning task. It is the same on all ranks, so it may guard
        collectives over the pipe axis. `copies` has this rank's row for each stash in host memory.
        `beside` has the transfers that travel beside the jobs, and the number of their piece.
        """
        plan, period = self.plan, self.plan.table.period
        routines = [x for x in plan.routines if self.own(plan.runs(x))[:, phase].any()]

        def run_spanning(table: Sequence[Sequence[Job]]) -> None:
            own = table[phase::period][self.iterations.start : self.iterations.stop]
            tasks = {job[:2] for jobs in own for job in jobs}
            for task, row in zip(plan.spanning, map(JobRow, spanning), strict=True):
                if task in tasks:
                    self.run_jobs([x for x in routines if task in x.tasks], row, state)

        run_spanning(plan.table.before)
        arriving = {
            hand_off: self.send(state, hand_off, due)
            for hand_off, due in zip(plan.departures, departs, strict=True)
            if self.own(plan.departures[hand_off])[:, phase].any()
        }

        def after_jobs_so_far(x: Any) -> Any:
            return jnp.minimum(x, x + state[_JOBS_DONE])  # This is `x`, but XLA can't know that.

        def deliver(late: bool) -> None:
            for hand_off, slot in zip(plan.arrivals, slots, strict=True):
                arrived = arriving.get(plan.carrier(hand_off), {}) if hand_off.late == late else {}
                for buffer, x in arrived.items():
                    index = after_jobs_so_far(slot)
                    state[buffer] = lax.dynamic_update_index_in_dim(state[buffer], x, index, 0)

        if beside:
            # The pieces wait for the hand-offs that the jobs need, which would queue behind them.
            pieces, number = beside
            awaited = [x for each, x in arriving.items() if not each.late]
            number, _, _ = lax.optimization_barrier((number, state[_JOBS_DONE], awaited))
            transferred = pieces.send(state, number, _on_stream(plan, 2))
        deliver(late=False)
        row = JobRow(after_jobs_so_far(job))
        copying = list(zip(self.copiers, copies, strict=True))
        fetched = [copier.before_jobs(state, phase, own) for copier, own in copying]
        state |= self.empty_outboxes(phase)
        self.run_jobs([x for x in routines if x.first_task not in plan.spanning], row, state)
        run_spanning(plan.table.after)
        if any(slot and x.copies.overlaps for x, slot in zip(self.copiers, fetched, strict=True)):
            # The next store must wait for these fetches, or XLA copies the host's whole buffers.
            # And the hand-offs must end here too, or XLA starts them only after the jobs.
            keys = [_JOBS_DONE, *(buffer for each in plan.copies for buffer in each.buffers)]
            landed: list[dict[Any, Any]] = [*fetched, *arriving.values()]
            _wait_for_all((state, keys), *((x, list(x)) for x in landed))
        elif late := [x for each, x in arriving.items() if each.late and each.channel.shift]:
            # If the inbox has another layout, XLA transposes what arrives. Without the barrier it
            # runs that beside the jobs, and the hand-off before them.
            _wait_for_all((state, [_JOBS_DONE]), *((x, list(x)) for x in late))
        if beside:
            _wait_for_all((state, [_JOBS_DONE]), (transferred, list(transferred)))
            pieces.deliver(state, number, transferred)
        deliver(late=True)
        for (copier, own), slot in zip(copying, fetched, strict=True):
            copier.after_jobs(state, phase, own, slot)

    def send(self, state: State, hand_off: HandOff, due: Any) -> dict[Buffer, Any]:
        """Sends an outbox, and returns what arrives on this rank for each buffer of the inbox.

        `due` is the same on all ranks, so it may guard a `ppermute`.
        """
        plan, channel = self.plan, hand_off.channel
        slots = [each for x, each in plan.arrivals.items() if plan.carrier(x) == hand_off]
        receives = np.any(np.array(slots) != plan.allocation.inboxes[channel] - 1, axis=(0, 1))
        ranks = range(plan.table.ranks)
        pairs = [((rank - channel.shift) % len(ranks), rank) for rank in ranks if receives[rank]]
        buffers = plan.allocation.buffers(channel)
        outbox = [state[Outbox(buffer)] for buffer in buffers]

        def permuted() -> list[Any]:
            stream = _on_stream(plan, 1) if hand_off.late else {}
            with jax.named_scope("hand_off"), set_xla_metadata(**stream):
                return [permute(x, self.loop.pipe_axis, pairs) for x in outbox]

        if not channel.shift:
            arrived = outbox
        elif hand_off.late:
            arrived = permuted()
        elif plan.platform.overlaps_hand_offs:
            arrived = lax.cond(due, permuted, lambda: outbox)
        else:
            # A hand-off that blocks must stand between the same two jobs on every rank, or the
            # ranks would take turns. Counting it as a job fixes its place.
            done = state[_JOBS_DONE]
            arrived, state[_JOBS_DONE] = lax.cond(
                due, lambda: (permuted(), done + 1), lambda: (outbox, done)
            )
        return dict(zip(buffers, arrived, strict=True))

    def run_jobs(self, routines: Sequence[Routine], row: JobRow, state: State) -> None:
        """Runs whichever of `routines` the `row` names, if any, and updates `state`."""
        plan, platform = self.plan, self.plan.platform
        groups: dict[Hashable, list[Routine]] = defaultdict(list)
        switches = platform.guards_with_while and (platform.is_cpu or not compat.GPU_COND_COPIES)
        for routine in routines:
            shares_guard = switches and not plan.writes_in_loop(routine)
            groups[routine.first_task.kind if shares_guard else routine].append(routine)

        for key, group in groups.items():
            sinks = (sink for routine in group for sink in routine.sinks)
            keys = [_JOBS_DONE, *dict.fromkeys(key_of(sink, plan) for sink in sinks)]
            due = [row.routine == plan.routines.index(routine) for routine in group]
            runs = [partial(self.run_job, routine, state, keys) for routine in group]
            entries, written = row.entries, [state[key] for key in keys]
            if platform.is_cpu and not platform.guards_with_while:
                # Inside the guard, XLA would fuse the slices into kernels that are otherwise equal.
                entries = jnp.unstack(entries)
            if isinstance(key, Routine):
                written = guard_on(platform)(due[0], runs[0], entries, written)
            else:
                written = by_switch(due, runs, entries, written)
            state.update(zip(keys, written, strict=True))

    def run_job(
        self,
        routine: Routine,
        state: State,
        keys: Sequence[Hashable],
        entries: Any,
        written: list[Any],
    ) -> list[Any]:
        """The arrays under `keys` after a job. Before it, they are `written`."""
        mine = state | dict(zip(keys, written, strict=True))
        chunks = "_".join(str(task.chunk) for task in sorted(routine.tasks))
        given = self.coefficients, self.operands, JobRow(entries)
        with jax.named_scope(f"{_SCOPE_NAMES[routine.first_task.kind]}_chunk_{chunks}"):
            JobRunner(self.loop, self.plan, self.loop.pipe_axis, *given).run(routine, mine)
        mine[_JOBS_DONE] += 1
        return [mine[key] for key in keys]

    def accumulated(self, state: State, position: int) -> Any:
        """One of the loop's results, in its own shape."""
        if place := self.plan.accumulators.get(position):
            shape = self.loop.outputs[position].shape
            return place.load(state[place.buffer], 0, shape, self.plan.platform)
        return state[position]


def _empty(buffer: Buffer, shape: tuple[int, ...]) -> Any:
    make = jnp.zeros if is_key(buffer) else lax.empty  # JAX has no uninitialized keys.
    return make(shape, buffer.dtype)


def _on_stream(plan: TickPlan, number: int) -> dict[str, str]:
    """The metadata that gives a collective its own stream, so that a job's don't wait for it."""
    has_streams = plan.platform.uses_nccl and nccl.ORDERS_LAUNCHES
    return {"_xla_stream_annotation": str(number)} if has_streams else {}


def _wait_for_all(*parts: tuple[dict[Any, Any], Sequence[Any]]) -> None:
    """Puts the arrays under some keys of some dicts behind one barrier."""
    places = [(arrays, key) for arrays, keys in parts for key in keys]
    behind = lax.optimization_barrier([arrays[key] for arrays, key in places])
    for (arrays, key), x in zip(places, behind, strict=True):
        arrays[key] = x
