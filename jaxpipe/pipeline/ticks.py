"""The tick loop: a `scan` over a schedule's table, in which each rank runs its own jobs.

In a tick, the last tick's results set off, urgent ones go into the inboxes, each rank runs its job,
and late ones, which have travelled beside it, go in after it. Every job has a guard of its own that
carries only what it writes: one switch over all state would make XLA copy the stashes. No hand-off
is under such a guard.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpipe.ir.evaluate import evaluate
from jaxpipe.ir.program import Op, Program
from jaxpipe.ir.trace import LOOP
from jaxpipe.pipeline import reductions
from jaxpipe.pipeline.access import Access, State, index, key_of, load
from jaxpipe.pipeline.buffers import Pool, Wire
from jaxpipe.pipeline.machine import Machine, Trip, build_machine
from jaxpipe.pipeline.routines import Routine
from jaxpipe.sharding.lowering import permute

_JOB_NAMES = {"F": "forward", "B": "backward", "W": "weight_gradient"}

_DONE = "done"
"""The key of a count that every job adds to. What reads it can't be moved ahead of the job."""


def lower_loops(program: Program, pipe_axis: str | None, platform: str) -> Program:
    """Makes each loop runnable on a device."""

    def lower(loop: Op) -> Op:
        if "table" not in loop.params:
            return replace(loop, run=_run_on_one_rank)
        added = {"machine": build_machine(loop, platform), "axis": pipe_axis, "platform": platform}
        return replace(loop, run=_run_pipeline, params={**loop.params, **added})

    return program.with_ops([lower(op) if op.name == LOOP else op for op in program.ops])


def _run_on_one_rank(loop: Op, seed: Any, coefficients: Any, *args: Any) -> Sequence[Any]:
    whole = loop.params["whole"]
    body = partial(evaluate, loop.body, *args[:whole])
    return reductions.accumulate(
        body, args[whole:], loop.params["kinds"], loop.outputs, coefficients
    )


def _run_pipeline(loop: Op, seed: Any, coefficients: Any, *args: Any) -> Sequence[Any]:
    return _TickLoop(loop, loop.params["machine"], coefficients, args).run()


@dataclass(frozen=True)
class _TickLoop:
    loop: Op
    machine: Machine
    coefficients: Any
    args: Sequence[Any]

    def run(self) -> list[Any]:
        machine, period = self.machine, self.machine.table.period
        rank = lax.axis_index(self.loop.params["axis"])

        def by_iteration(table: Any) -> Any:
            return table.reshape(-1, period, *table.shape[1:])

        tables = machine.jobs, list(machine.arrivals.values()), list(machine.departures.values())
        start = self.start()

        def iteration(carried: list[Any], rows: Any) -> tuple[list[Any], None]:
            state = dict(zip(start, carried, strict=True)) | {_DONE: np.int32(0)}
            for phase in range(period):
                jobs, slots, departs = jax.tree.map(lambda row, i=phase: row[i], rows)
                job, slots = jax.tree.map(lambda row: index(row, rank), (jobs, slots))
                self.tick(state, phase, job, slots, departs)
            return [state[key] for key in start], None

        end, _ = lax.scan(iteration, list(start.values()), jax.tree.map(by_iteration, tables))
        state = dict(zip(start, end, strict=True))
        return [self.total(state, number) for number in range(len(self.loop.outputs))]

    def start(self) -> State:
        """What the loop carries."""
        buffers, state = self.machine.buffers, State()
        for pool, rows in buffers.rows.items():
            slots = (buffers.inboxes[pool.use],) if isinstance(pool.use, Wire) else ()
            state[pool] = _uninitialized((*slots, rows, *pool.row), pool.dtype)
        state |= self.empty_outboxes(self.machine.table.period - 1)
        for pool, rows in self.machine.pool_rows.items():
            state[pool] = jnp.zeros((rows, *pool.row), pool.dtype)
        for number, total in enumerate(self.loop.outputs):
            if number not in self.machine.pooled:
                state[number] = reductions.start(self.loop.params["kinds"][number], total)
        return state

    def pools(self, wire: Wire) -> list[Pool]:
        return [pool for pool in self.machine.buffers.rows if pool.use == wire]

    def empty_outboxes(self, phase: int) -> State:
        buffers = self.machine.buffers
        pools = [p for wire in buffers.inboxes if wire.phase == phase for p in self.pools(wire)]
        return {("outbox", p): jnp.zeros((buffers.rows[p], *p.row), p.dtype) for p in pools}

    def tick(self, state: State, phase: int, job: Any, slots: Any, departs: Any) -> None:
        machine, period = self.machine, self.machine.table.period
        arriving = [
            (trip, slot, self.hand_off(state, trip, due))
            for trip, slot, due in zip(machine.arrivals, slots, departs, strict=True)
            if (trip.wire.phase + 1) % period == phase
        ]

        def in_turn(x: Any) -> Any:
            return jnp.minimum(x, x + state[_DONE])  # It is `x`, but XLA can't know that.

        def deliver(late: bool) -> None:
            for trip, slot, payload in (each for each in arriving if each[0].late == late):
                for pool, x in zip(self.pools(trip.wire), payload, strict=True):
                    state[pool] = lax.dynamic_update_index_in_dim(state[pool], x, in_turn(slot), 0)

        deliver(late=False)
        job = in_turn(job)
        state |= self.empty_outboxes(phase)
        for number, routine in enumerate(machine.routines):
            if "FBW".index(routine.kind) % period == phase:
                self.guarded(state, routine, job[0] == number, job)
        deliver(late=True)

    def hand_off(self, state: State, trip: Trip, due: Any) -> list[Any]:
        """What arrives. `due` is the same on every rank, so it may guard a `ppermute`."""
        ranks, shift = self.machine.table.ranks, trip.wire.shift
        senders = {bundle.rank for bundle in self.machine.buffers.slots if bundle.use == trip.wire}
        pairs = [((rank - shift) % ranks, rank) for rank in sorted(senders)]
        payload = [state["outbox", pool] for pool in self.pools(trip.wire)]

        def send() -> list[Any]:
            with jax.named_scope("hand_off"):
                return [permute(x, self.loop.params["axis"], pairs) for x in payload]

        if not shift:
            return payload
        if not self.machine.is_guarded(trip):
            return send()
        if self.machine.overlaps:
            return lax.cond(due, send, lambda: payload)
        # One that blocks must stand between the same jobs on every rank, or ranks take turns.
        done = state[_DONE]
        arrived, state[_DONE] = lax.cond(due, lambda: (send(), done + 1), lambda: (payload, done))
        return arrived

    def guarded(self, state: State, routine: Routine, due: Any, job: Any) -> None:
        keys = [_DONE, *dict.fromkeys(key_of(sink, self.machine) for sink in routine.sinks)]

        def run(job: Any, written: list[Any]) -> list[Any]:
            mine = state | dict(zip(keys, written, strict=True))
            chunks = "_".join(str(chunk) for _, chunk in sorted(routine.columns))
            with jax.named_scope(f"{_JOB_NAMES[routine.kind]}_chunk_{chunks}"):
                Access(self.loop, self.coefficients, self.args, job).run(routine, mine)
            mine[_DONE] += 1
            return [mine[key] for key in keys]

        guard = _by_while if self.loop.params["platform"] in ("gpu", "cuda", "rocm") else _by_cond
        state.update(zip(keys, guard(due, run, job, [state[key] for key in keys]), strict=True))

    def total(self, state: State, number: int) -> Any:
        place, shape = self.machine.pooled.get(number), self.loop.outputs[number].shape
        return load(state[place.pool], place, 0, shape) if place else state[number]


def _by_cond(due: Any, run: Callable[..., Any], job: Any, written: list[Any]) -> list[Any]:
    return lax.cond(due, partial(run, job), lambda same: same, written)


def _by_while(due: Any, run: Callable[..., Any], job: Any, written: list[Any]) -> list[Any]:
    """A loop of no trips or one. On a GPU, a `cond` would copy the stashes."""

    def once(carried: Any) -> Any:
        # The job's row is carried, or XLA could move the whole job out of the loop.
        _, row, written = carried
        return np.False_, row + 1, run(row, written)

    return lax.while_loop(lambda carried: carried[0], once, (due, job, written))[2]


def _uninitialized(shape: tuple[int, ...], dtype: Any) -> Any:
    is_key = jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
    return jnp.zeros(shape, dtype) if is_key else lax.empty(shape, dtype)
