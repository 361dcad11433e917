"""Running one job: reading its inputs from the loop's buffers, and writing its results to them."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpipe.backend.places import Buffer, Channel, read_block, read_row, write_block
from jaxpipe.backend.routines import Added, Fetched, Operand, Routine, Sent, Sink, Source, Stored
from jaxpipe.backend.tick_plan import JobRow, TickPlan
from jaxpipe.backend.tpu import SMALLEST_KEPT_APART
from jaxpipe.ir.evaluate import Env, evaluate, run_op, staging
from jaxpipe.ir.loop import Loop, Result
from jaxpipe.ir.ops import Barrier, Collective, Layer, Scan
from jaxpipe.ir.program import Op, Program, Value

State = dict[Hashable, Any]
"""The arrays that the tick loop carries.

A stash, an inbox or accumulators that share a buffer are found under their `Buffer`, an outbox
under its `Outbox`, what was fetched from host memory under its `FetchedSlot`, and any other
accumulator under its position among the loop's results.
"""


@dataclass(frozen=True)
class Outbox:
    """The key of a channel's outbox in the `State`. The buffer itself is the key of the inbox."""

    buffer: Buffer


@dataclass(frozen=True)
class FetchedSlot:
    """The key of the device's copy of one slot of a buffer that is in host memory."""

    buffer: Buffer


def key_of(sink: Sink, plan: TickPlan) -> Hashable:
    """Where in the state the array is that `sink` writes to."""
    if isinstance(sink, Added):
        place = plan.accumulators.get(sink.position)
        return place.buffer if place else sink.position
    return Outbox(sink.place.buffer) if isinstance(sink, Sent) else sink.place.buffer


@dataclass(frozen=True)
class JobRunner:
    """Runs a routine on the micro-batch and the slots that `row` gives.

    Attributes:
      coefficients: Each micro-batch's factor in a weighted sum.
      operands: The array behind each input of the loop's body, or the buffer that it lies in.
      row: This rank's entry for this tick in the table of jobs.
    """

    loop: Loop
    plan: TickPlan
    pipe_axis: str
    coefficients: Any
    operands: Sequence[Any]
    row: JobRow

    def run(self, routine: Routine, state: State) -> None:
        """Puts the routine's results into `state`."""
        program, streamed = routine.program, self.plan.streamed[routine]
        sources = dict(zip(program.inputs, routine.sources, strict=True))
        env = {value: self.read(state, source, value) for value, source in sources.items()}
        unwritten = list(zip(routine.sinks, program.outputs, strict=True))
        written: list[Hashable] = []
        for op in _with_results_early(program):
            if isinstance(op, Layer) and self.plan.platform.adds_in_products and _only_computes(op):
                _wait_for(written, _weights_of(op, program, sources), state, env)
                written = self._write_finished(unwritten, state, env)
            if isinstance(op, Scan) and not streamed.keys().isdisjoint((*op.inputs, *op.outputs)):
                outputs = [value for value in op.outputs if value not in streamed]
                with staging(op):
                    results = self.scan(op, streamed, state, [env[value] for value in op.inputs])
                env.update(zip(outputs, results, strict=True))
            elif all(value in env for value in op.inputs):
                # This skips the `Result` of a streamed stack, which its scan has accumulated.
                run_op(op, env)
        self._write_finished(unwritten, state, env)

    def _write_finished(
        self, unwritten: list[tuple[Sink, Value]], state: State, env: Env
    ) -> list[Hashable]:
        """Takes the results that are in `env` out of `unwritten`, and returns where they went."""
        keys = []
        for sink, value in unwritten:
            if value in env:
                keys.append(key := key_of(sink, self.plan))
                state[key] = self.write(state[key], sink, env[value])
        unwritten[:] = [(sink, value) for sink, value in unwritten if value not in env]
        return list(dict.fromkeys(keys))

    def scan(
        self, op: Scan, streamed: Mapping[Value, Any], state: State, args: Sequence[Any]
    ) -> list[Any]:
        """Runs the scan `op`, and returns those of its results that are not streamed.

        The `streamed` stacks are read from `state` and written to it, a layer at a time.
        """
        consts, carries, stacks = op.parts(args)
        read, written = op.stacked_inputs, op.outputs[op.carries :]
        keys = list(dict.fromkeys(key_of(streamed[v], self.plan) for v in written if v in streamed))

        def step(carried: Any, item: Any) -> Any:
            (carries, arrays), (layer, given) = carried, item
            buffers = dict(zip(keys, arrays, strict=True))
            slices = [
                self.read(state, streamed[value], value, layer) if value in streamed else x
                for value, x in zip(read, given, strict=True)
            ]
            results, kept = evaluate(op.body, *consts, *carries, *slices), []
            for value, x in zip(written, results[op.carries :], strict=True):
                if value in streamed:
                    key = key_of(streamed[value], self.plan)
                    buffers[key] = self.write(buffers[key], streamed[value], x, layer)
                else:
                    kept.append(x)
            return (results[: op.carries], list(buffers.values())), kept

        (carries, buffers), kept = lax.scan(
            step,
            (list(carries), [state[key] for key in keys]),
            (
                jnp.arange(op.length, dtype="int32"),
                [None if value in streamed else x for value, x in zip(read, stacks, strict=True)],
            ),
            reverse=op.reverse,
            unroll=op.unroll,
        )
        state.update(zip(keys, buffers, strict=True))
        return [*carries, *kept]

    def read(self, state: State, source: Source, value: Value, layer: Any = None) -> Any:
        """The array for `value`, or one `layer` of it."""
        shape, platform = value.shape if layer is None else value.shape[1:], self.plan.platform
        if isinstance(source, Operand):
            x = self.operands[source.position]
            if stacked := self.plan.weights.get(source.position):
                return stacked.load(x, self._rows_on(source), shape, platform, layer)
            return x if source.position < self.loop.shared else read_row(x, self.row.microbatch)
        place = source.place
        if isinstance(source, Sent):
            return place.load(state[Outbox(place.buffer)], 0, value.shape, platform)
        if isinstance(source, Fetched):
            return place.load(state[FetchedSlot(place.buffer)], 0, shape, platform, layer)
        slot = self.row.slot(source.column)
        if isinstance(place.buffer.use, Channel):
            return place.load(read_row(state[place.buffer], slot), 0, value.shape, platform)
        x = place.load(state[place.buffer], slot, shape, platform, layer)
        is_large = math.prod(shape) * value.itemsize >= SMALLEST_KEPT_APART
        return lax.optimization_barrier(x) if platform.fuses_products and is_large else x

    def write(self, array: Any, sink: Sink, x: Any, layer: Any = None) -> Any:
        """`array` with `x` in it, which is one `layer` of the sink's value if that is given."""
        platform = self.plan.platform
        if isinstance(sink, Stored) and sink.rank is not None:
            # The other ranks write an inbox's last slot, which nothing reads.
            is_reader = lax.axis_index(self.pipe_axis) == sink.rank
            slot = jnp.where(is_reader, self.row.slot(sink.column), len(array) - 1)
            first, block = sink.place.as_block(x, 0, platform)
            return write_block(array, [slot, *first], block[None])
        if not isinstance(sink, Added):
            start = self.row.slot(sink.column) if isinstance(sink, Stored) else 0
            return write_block(array, *sink.place.as_block(x, start, platform, layer))

        def updated(accumulator: Any, x: Any) -> Any:
            reduction = self.loop.reductions[sink.position]
            return reduction.update(accumulator, x, self.row.microbatch, self.coefficients)

        if place := self.plan.accumulators.get(sink.position):
            first, block = place.as_block(x, self._rows_on(sink), platform, layer)
        elif layer is None:
            return updated(array, x)
        else:
            first, block = [layer, *[np.int32(0)] * jnp.ndim(x)], lax.expand_dims(x, [0])
        return write_block(array, first, updated(read_block(array, first, block.shape), block))

    def _rows_on(self, end: Operand | Added) -> Any:
        """How many rows after the routine's own weight or accumulator this job's lies.

        A GPU copies a whole buffer to update a slice at a constant index. So a zero is written in a
        way that XLA can't see through.
        """
        if end.column is None:
            return jnp.minimum(self.row.microbatch, 0)
        return self.row.slot(end.column)


def _with_results_early(program: Program) -> list[Op]:
    """The ops of `program`, with each `Result` of a `Layer` right after it."""
    ops: dict[Op, None] = {}
    for op in program.ops:
        ops[op] = None
        for value in op.outputs if isinstance(op, Layer) else ():
            ops |= dict.fromkeys(x for x in program.consumers[value] if isinstance(x, Result))
    return list(ops)


def _only_computes(layer: Layer) -> bool:
    """A layer's collectives hide behind the matmuls that earlier layers have left for later."""
    return layer.is_expensive and not layer.body.find(Collective)


def _weights_of(layer: Layer, program: Program, sources: Mapping[Value, Source]) -> list[Value]:
    """Its inputs that are in memory anyway: the loop's operands, and prefetched weights."""
    found = []
    for value in layer.inputs:
        is_prefetched = isinstance(program.producers.get(value), Barrier)
        if is_prefetched or isinstance(sources.get(value), Operand):
            found.append(value)
    return found


def _wait_for(keys: Sequence[Hashable], weights: Sequence[Value], state: State, env: Env) -> None:
    """Makes the readers of `weights` wait for the writes to the arrays at `keys`.

    On a GPU, XLA leaves all of a job's writes to its end, with the matmuls that add gradients, and
    holds their operands until then. So a layer waits for those of the layer before last.
    """
    if keys and weights:
        held = [state[key] for key in keys], [env[value] for value in weights]
        written, read = lax.optimization_barrier(held)
        state.update(zip(keys, written, strict=True))
        env.update(zip(weights, read, strict=True))
