"""Running one job: reading its inputs from the loop's buffers, and writing its results to them."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

from jaxpipe.ir.evaluate import evaluate, run_op, scan_parts
from jaxpipe.ir.program import Op, Value
from jaxpipe.pipeline import reductions
from jaxpipe.pipeline.buffers import TILE, Place, Pool, Wire
from jaxpipe.pipeline.machine import Machine
from jaxpipe.pipeline.routines import Added, Operand, Routine, Sent, Sink, Stored

State = dict[Hashable, Any]
"""A stash or an inbox by its pool, a total by its number, a payload by "outbox" and its pool."""


def key_of(sink: Sink, machine: Machine) -> Hashable:
    """Where in the state a sink's buffer is."""
    if isinstance(sink, Added):
        place = machine.pooled.get(sink.number)
        return place.pool if place else sink.number
    return ("outbox", sink.place.pool) if isinstance(sink, Sent) else sink.place.pool


@dataclass(frozen=True)
class Access:
    """A job's view of the loop. `row` is its entry in the machine's table of jobs."""

    loop: Op
    coefficients: Any
    args: Sequence[Any]
    row: Any

    @property
    def machine(self) -> Machine:
        return self.loop.params["machine"]

    def run(self, routine: Routine, state: State) -> None:
        """Puts the routine's results into `state`."""
        program, streamed = routine.program, self.machine.streamed[routine]
        sources = dict(zip(program.inputs, routine.sources, strict=True))
        env = {value: self.read(state, source, value) for value, source in sources.items()}
        for op in program.ops:
            if op.name == "scan" and not streamed.keys().isdisjoint((*op.inputs, *op.outputs)):
                outputs = tuple(value for value in op.outputs if value not in streamed)
                scan = partial(self.scan, op, streamed, state)
                run_op(replace(op, outputs=outputs, run=scan), env)
            elif all(value in env for value in op.inputs):
                run_op(op, env)
        for sink, value in zip(routine.sinks, program.outputs, strict=True):
            if value in env:
                key = key_of(sink, self.machine)
                state[key] = self.write(state[key], sink, env[value])

    def scan(
        self, op: Op, streamed: Mapping[Value, Any], state: State, _: Op, *args: Any
    ) -> list[Any]:
        """A scan that reads and writes the `streamed` stacks where they are kept."""
        consts, carries, stacks = scan_parts(op, args)
        read, written = scan_parts(op, op.inputs)[2], op.outputs[len(carries) :]
        keys = list(
            dict.fromkeys(key_of(streamed[v], self.machine) for v in written if v in streamed)
        )

        def step(carried: Any, item: Any) -> Any:
            buffers, (layer, given) = dict(zip(keys, carried[1], strict=True)), item
            slices = [
                self.read(state, streamed[value], value, layer) if value in streamed else x
                for value, x in zip(read, given, strict=True)
            ]
            results, kept = evaluate(op.body, *consts, *carried[0], *slices), []
            for value, x in zip(written, results[len(carries) :], strict=True):
                if value in streamed:
                    key = key_of(streamed[value], self.machine)
                    buffers[key] = self.write(buffers[key], streamed[value], x, layer)
                else:
                    kept.append(x)
            return (results[: len(carries)], list(buffers.values())), kept

        (carries, buffers), kept = lax.scan(
            step,
            (list(carries), [state[key] for key in keys]),
            (
                jnp.arange(op.params["length"], dtype="int32"),
                [None if value in streamed else x for value, x in zip(read, stacks, strict=True)],
            ),
            reverse=op.params["reverse"],
            unroll=op.params["unroll"],
        )
        state.update(zip(keys, buffers, strict=True))
        return [*carries, *kept]

    def read(self, state: State, source: Operand | Stored, value: Value, layer: Any = None) -> Any:
        if isinstance(source, Operand):
            x = self.args[source.number]
            return x if source.number < self.loop.params["whole"] else index(x, self.row[1])
        place, slot = source.place, self.row[2 + source.column]
        if isinstance(place.pool.use, Wire):
            return load(index(state[place.pool], slot), place, 0, value.shape)
        return load(state[place.pool], place, slot, value.shape[layer is not None :], layer)

    def write(self, buffer: Any, sink: Sink, x: Any, layer: Any = None) -> Any:
        """`buffer` with `x` in it, which is one `layer` of the sink's value if that is given."""
        if not isinstance(sink, Added):
            start = self.row[2 + sink.column] if isinstance(sink, Stored) else 0
            return _store(buffer, sink.place, start, x, layer)

        def added(total: Any, x: Any) -> Any:
            kind = self.loop.params["kinds"][sink.number]
            return reductions.update(kind, total, x, self.row[1], self.coefficients)

        if place := self.machine.pooled.get(sink.number):
            # Zero, but XLA can't know that. A GPU copies the pool around a slice at a fixed place.
            first, block = _as_block(x, place, jnp.minimum(self.row[1], 0), layer)
        elif layer is None:
            return added(buffer, x)
        else:
            first, block = [layer, *[np.int32(0)] * jnp.ndim(x)], lax.expand_dims(x, [0])
        total = added(_slice(buffer, first, block.shape), block)
        return lax.dynamic_update_slice(buffer, total, first, allow_negative_indices=False)


def index(x: Any, i: Any) -> Any:
    return lax.dynamic_index_in_dim(x, i, keepdims=False, allow_negative_indices=False)


def load(buffer: Any, place: Place, start: Any, shape: tuple[int, ...], layer: Any = None) -> Any:
    """The array of `shape` at `place`, or that `layer` of the stack there."""
    block = _in_order(_slice(buffer, *place.block(start, shape, layer)), place.pool)
    size = math.prod(shape)
    if grid := place.tiles(shape):
        return block.reshape(*grid, *TILE).swapaxes(1, 2).reshape(shape)
    return (block if block.size == size else block.ravel()[:size]).reshape(shape)


def _store(buffer: Any, place: Place, start: Any, x: Any, layer: Any) -> Any:
    first, block = _as_block(x, place, start, layer)
    return lax.dynamic_update_slice(buffer, block, first, allow_negative_indices=False)


def _slice(buffer: Any, first: Sequence[Any], shape: Sequence[int]) -> Any:
    return lax.dynamic_slice(buffer, first, shape, allow_negative_indices=False)


def _as_block(x: Any, place: Place, start: Any, layer: Any) -> tuple[Sequence[Any], Any]:
    first, shape = place.block(start, jnp.shape(x), layer)
    if grid := place.tiles(jnp.shape(x)):
        x = lax.reshape(x, (grid[0], TILE[0], grid[1], TILE[1])).swapaxes(1, 2)
    elif spare := math.prod(shape) - jnp.size(x):
        x = jnp.pad(jnp.ravel(x), (0, spare))
    return first, _in_order(lax.reshape(x, shape), place.pool)


def _in_order(block: Any, pool: Pool) -> Any:
    """Left to choose, a TPU lays a pool out differently for each job, and copies it between them.

    The two dimensions that fill a tile best go last.
    """
    if not pool.on_tpu or len(pool.row) < 2 or jnp.issubdtype(pool.dtype, jax.dtypes.prng_key):
        return block
    free, last = list(range(1, block.ndim)), list[int]()
    for side in reversed(TILE):
        filled = {dim: n / (n + -n % side or 1) for dim, n in enumerate(pool.row, 1)}
        last.insert(0, max(reversed(free), key=filled.__getitem__))
        free.remove(last[0])
    return with_layout_constraint(block, Layout((0, *free, *last)))
