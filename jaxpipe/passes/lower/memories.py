"""The lower pass's first step: settles which memory each value lies in, and makes the copies.

The other passes know nothing of memories, and may have put a reshard or a mask on a value that the
user has in host memory. A device computes only on its own memory. So an array in host memory is
only passed along, sliced or updated, and any other op gets a copy of it on the device.

In a pipeline, what one job offloads for a later job is left to the tick loop, which copies it while
other jobs run. The jobs themselves write and read such a value on the device.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from jaxpipe.ir.loop import Loop, Pipeline, ops_by_task
from jaxpipe.ir.memories import (
    HostCopy,
    HostValue,
    change_memory_p,
    changes_memory,
    in_host,
    is_fetch,
    is_offload,
    is_pairwise,
)
from jaxpipe.ir.ops import Alias, Cond, Iteration, While, XlaCall
from jaxpipe.ir.program import Op, Program, Tag, Value
from jaxpipe.ir.rewrite import Builder, ancestors, part_of_body, renamed
from jaxpipe.sharding.ops import Guarded

Flags = Sequence[bool]
"""For each of some values, whether it is in host memory."""


def settle(program: Program, inputs: Flags, outputs: Flags) -> Program:
    """`program` with `HostValue`s and `HostCopy`s, and its inputs and outputs in given memories."""
    if not (any(inputs) or any(outputs) or changes_memory(program)):
        return program
    key = settle, tuple(inputs), tuple(outputs)
    return program.once(key, lambda: _Settler(program, inputs, outputs).finish())


class _Settler:
    """Takes the ops in order. A value has a form in one memory or in both.

    Attributes:
      wanted: The values that the user has in host memory.
      on_device: The forms on the device. If its op makes a value there, that is the value itself.
      on_host: The forms in host memory.
    """

    def __init__(self, program: Program, inputs: Flags, outputs: Flags) -> None:
        self.program, self.outputs, self.builder = program, outputs, Builder()
        self.on_device: dict[Value, Value] = {}
        self.on_host: dict[Value, Value] = {}
        self.inputs = self.define(program.inputs, inputs)
        leaving = (v for v, flag in zip(program.outputs, outputs, strict=True) if not flag)
        self.wanted = in_host(program, self.on_host) - _behind(program.ops, leaving)
        self.wanted.update(self.on_host)

    def finish(self) -> Program:
        for op in self.program.ops:
            self.add(op)
        each = zip(self.program.outputs, self.outputs, strict=True)
        results = [self.get(value, flag, self.program.tag_of(value)) for value, flag in each]
        ops = self.builder.ops
        kept = ancestors(ops, results, also={op for op in ops if op.effect})
        return Program(tuple(self.inputs), tuple(kept), tuple(results))

    def define(self, values: Sequence[Value], flags: Flags) -> list[Value]:
        """Gives each of `values` a form in the memory that its flag says."""
        forms: list[Value] = []
        for value, flag in zip(values, flags, strict=True):
            forms.append(HostValue.like(value) if flag else value)
            (self.on_host if flag else self.on_device)[value] = forms[-1]
        return forms

    def get(self, value: Value, to_host: bool, tag: Tag) -> Value:
        """The form of `value` in one memory, copied from the other if it has none there yet."""
        here, there = (self.on_host, self.on_device) if to_host else (self.on_device, self.on_host)
        if value not in here:
            copy = HostValue.like(value) if to_host else value.fresh()
            [here[value]] = self.builder.add(
                HostCopy((there[value],), (copy,), tag, to_host=to_host)
            )
        return here[value]

    def emit(self, op: Op, operands: Flags, results: Flags) -> None:
        """Adds `op`, with its operands and results in the given memories."""
        inputs = [self.get(v, flag, op.tag) for v, flag in zip(op.inputs, operands, strict=True)]
        self.builder.add(op.rewired(inputs, self.define(op.outputs, results), op.tag))

    def add(self, op: Op) -> None:
        there = [value in self.on_host for value in op.inputs]
        if is_fetch(op) and there[0]:
            self.emit(HostCopy(op.inputs, op.outputs, op.tag, to_host=False), there, [False])
        elif op.primitive is change_memory_p:
            self.compute(Alias(op.inputs, op.outputs, op.tag), is_offload(op))
        elif isinstance(op, Loop):
            self.loop(op)
        elif _runs_on_host(op):
            self.host_computation(op)
        elif isinstance(op, Iteration):
            self.iteration(op)
        elif op.bodies:
            self.call(op)
        elif _only_passes_on(op):
            self.emit(op, there, there)
        elif type(op) is Op and op.name in ("slice", "dynamic_slice") and self.only_in_host(op):
            self.emit(op, [True] + [False] * (len(there) - 1), [True])
            self.get(op.outputs[0], False, op.tag)
            del self.on_host[op.outputs[0]]  # XLA slices host memory only on the way to the device.
        elif type(op) is Op and op.name == "dynamic_update_slice" and there[0]:
            self.emit(op, [True, True] + [False] * (len(there) - 2), [True])
        else:
            self.compute(op, any(there) and self.on_device.keys() >= set(op.inputs))

    def only_in_host(self, op: Op) -> bool:
        return op.inputs[0] not in self.on_device

    def compute(self, op: Op, offloads: bool) -> None:
        """Runs `op` on the device.

        An op that follows an offload reads what was offloaded, and `offloads` its own results.
        """
        self.emit(op, [False] * len(op.inputs), [False] * len(op.outputs))
        self.offload(op.outputs if offloads else (), op.tag)

    def offload(self, values: Sequence[Value], tag: Tag) -> None:
        for value in filter(self.wanted.__contains__, values):
            self.get(value, True, tag)

    def call(self, op: Op) -> None:
        """The bodies of a call or a `cond` fetch what they need. Branches end on the device."""
        passed = [value in self.on_host for value in op.body_operands()]
        has_branches = isinstance(op, Cond | Guarded)
        results = [value in self.wanted and not has_branches for value in op.outputs]
        bodies = tuple(settle(body, passed, results) for body in op.bodies)
        index = [False] * (len(op.inputs) - len(passed))
        self.emit(replace(op, bodies=bodies), [*index, *passed], results)
        self.offload(op.outputs, op.tag)

    def iteration(self, op: Iteration) -> None:
        """A scan reads and writes stacks in host memory, a step's slice at a time."""
        operands = [value in self.wanted or value not in self.on_device for value in op.inputs]
        results = [value in self.wanted for value in op.outputs]
        operands[op.consts : op.consts + op.carries] = results[: op.carries]
        bodies = [settle(op.test, operands, [False])] if isinstance(op, While) else []
        bodies.append(settle(op.body, operands, results))
        self.emit(replace(op, bodies=tuple(bodies)), operands, results)

    def host_computation(self, op: Op) -> None:
        """What the user runs on the host takes its operands where the user has them."""
        operands = [value in self.wanted for value in op.inputs]
        typed = in_host(Program(op.inputs, (op,), ()), self.wanted.intersection(op.inputs))
        bodies = tuple(map(_as_written, op.bodies))
        self.emit(replace(op, bodies=bodies), operands, [value in typed for value in op.outputs])

    def loop(self, op: Loop) -> None:
        """Weights can stay in host memory. The batch and the accumulators are on the device."""
        shared = [v in self.wanted or v not in self.on_device for v in op.shared_operands]
        inputs = shared + [False] * len(op.stacked_operands)
        if isinstance(op, Pipeline):
            op = _settle_jobs(op, inputs)
        else:
            op = replace(op, bodies=(settle(op.body, inputs, [False] * len(op.body.outputs)),))
        self.emit(op, [False, False, *inputs], [False] * len(op.outputs))


def _only_passes_on(op: Op) -> bool:
    return type(op) is Alias or op.name == "optimization_barrier"


def _runs_on_host(op: Op) -> bool:
    """Whether `op` is under `compute_on`, which is a call or a context, by JAX's version."""
    return (isinstance(op, XlaCall) and op.name == "compute_on") or bool(op.context.compute_type)


def _as_written(program: Program) -> Program:
    """`program` with a copy wherever the user asked for one, and nowhere else."""

    def convert(op: Op) -> Op:
        if op.primitive is change_memory_p:
            return HostCopy(op.inputs, op.outputs, op.tag, to_host=is_offload(op))
        return replace(op, bodies=tuple(map(_as_written, op.bodies))) if op.bodies else op

    return program.with_ops([convert(op) for op in program.ops])


def _behind(ops: Sequence[Op], leaving: Iterable[Value]) -> set[Value]:
    """`leaving`, and what it is made from with no fetch on the way.

    Such a value has to be on the device in the end, so offloading it would be in vain.
    """
    found = set(leaving)
    for op in reversed(ops):
        if is_pairwise(op):
            found.update(a for a, b in zip(op.inputs, op.outputs, strict=True) if b in found)
        elif not (op.bodies or is_fetch(op) or found.isdisjoint(op.outputs)):
            found.update(op.inputs)
    return found


def _settle_jobs(loop: Pipeline, flags: Flags) -> Pipeline:
    """Settles each job by itself, with all that it leaves for other jobs on the device."""
    body, ops = loop.body, list[Op]()
    each = zip(body.inputs, flags, strict=True)
    weights: dict[Value, Value] = {value: HostValue.like(value) for value, flag in each if flag}
    if not (weights or changes_memory(body)):
        return loop
    for _, own in sorted(ops_by_task(body).items(), key=lambda item: item[0].order):
        job = part_of_body(own, body)
        settled = settle(
            job, [value in weights for value in job.inputs], [False] * len(job.outputs)
        )
        # The other jobs know this one's inputs and outputs by their old names.
        names = {new: weights.get(v, v) for v, new in zip(job.inputs, settled.inputs, strict=True)}
        names.update(zip(settled.outputs, job.outputs, strict=True))
        ops += (renamed(op, names) for op in settled.ops)
    new = Program(tuple(weights.get(v, v) for v in body.inputs), tuple(ops), body.outputs)
    return replace(loop, bodies=(new,), offloaded=frozenset(in_host(body, weights)))
