"""What each op of a loss costs one device, together with its part of the backward pass.

The cut is chosen on the forward pass, before there are jobs to time. So the loop first gets a *dry
run*: it is compiled as one chunk, by the real passes, until it has a forward job and a backward job
with one device's shapes. These are timed as the schedule and the plan time any job.

To tell which op is to pay for a kernel, each op gets a number in its name scope, which JAX passes
on to its derivative. If `y = x @ w` is op 7, then its own matmul, the store of `x` in the stash,
both matmuls of its gradient and the addition to the accumulator of `w` all add to the price of 7.

With `remat`, the prices leave recomputation out. The head isn't recomputed, but the last
backward job runs its forward ops, so equal chunks have equally long backward jobs all the same.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from jaxpipe.ir.invariants import invariant
from jaxpipe.ir.jaxprs import ONLY_FOR_DERIVATIVES
from jaxpipe.ir.loop import Loop, ops_by_task
from jaxpipe.ir.ops import Constraint, CustomDerivative, Scan
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.traits import Trait
from jaxpipe.passes.compilation import Compilation
from jaxpipe.passes.local_view import LocalView
from jaxpipe.sharding.rules import rule_for
from jaxpipe.target.buffers import one_job
from jaxpipe.target.timer import total

_NUMBER = re.compile(r"<op (\d+)>")

_UNKNOWN_LATENCY = 1e-5
"""Seconds for a collective, if the hardware states no latency. Else the tiniest head would span."""


class DryRun(NamedTuple):
    """A loop of one chunk with its backward ops, its `layouts`, and what one device runs of it."""

    loop: Loop
    layouts: LocalView
    local: Loop


class Prices:
    """Prices in the body of `loop`, in seconds.

    Args:
      compilation: The step.
      loop: Has only the forward pass.
      active: The values that a gradient flows through.
      numbers: The ops of the loop's body that have a price, with their numbers.
      dry_run: Compiles the loop, whose ops are `numbered`. It is called only if a price is needed.
    """

    def __init__(
        self,
        compilation: Compilation,
        loop: Loop,
        active: Collection[Value],
        numbers: Mapping[Op, int],
        dry_run: Callable[[], DryRun],
    ) -> None:
        self._compilation, self._loop, self._active = compilation, loop, active
        self._numbers, self._compile = numbers, dry_run
        self._timer, self._ranks = compilation.target.timer, compilation.target.ranks
        self.microbatches = loop.microbatches

    @property
    def step_trains(self) -> bool:
        """Whether any loop of the step takes a gradient."""
        return any(loop.trained for loop in self._compilation.program.find(Loop))

    def of(self, op: Op) -> float:
        """One micro-batch's time in `op`."""
        seconds, _ = self._totals
        return seconds[self._numbers[op]]

    def moving(self, stacks: Iterable[Value]) -> float:
        """The time to send the layers of `stacks` to their ranks, and their gradients back."""
        return 2 * self._over_ranks("all_to_all", sum(map(self._nbytes, stacks)) / self._ranks)

    def gathering(self, ops: Iterable[Op], others: Iterable[Op]) -> float:
        """The time to gather the trained weights of `ops` over the ranks, and scatter gradients.

        A weight with the type of one of the `others` shares a variable with it, and isn't split.
        """
        common = {v.type for op in others for v in op.inputs if v in self._shared}
        weights = {v for op in ops for v in op.inputs if v in self._active and v in self._shared}
        nbytes = sum(self._nbytes(v) for v in weights if v.type not in common)
        return 2 * self._over_ranks("all_gather", nbytes / self._ranks)

    def on_all_ranks(self, ops: Sequence[Op]) -> float:
        """One micro-batch's time in `ops` as a spanning chunk.

        The ranks split the longest dimension of its largest weight. Each of them runs all of an op
        that lacks that dimension, or that needs it whole.
        """
        weights = [v for op in ops for v in op.inputs if v in self._shared and v.ndim]
        length = max(max(weights, key=lambda v: v.size).shape) if weights else None
        _, latencies = self._totals
        seconds = 0.0
        for op in ops:
            long = [v for v in (*op.inputs, *op.outputs) if length in v.shape]
            if not long:
                seconds += self.of(op)
            elif _splits(op, length):
                latency = latencies[self._numbers[op]]
                seconds += latency + (self.of(op) - latency) / self._ranks
                seconds += self._in_a_job("psum", 0) if op.has(Trait.REDUCES) else 0
            else:
                part = sum(map(self._nbytes, long)) / self._ranks
                seconds += self.of(op) + self._in_a_job("all_gather", part)
        return seconds

    def spreading(self, values: Iterable[Value]) -> float:
        """The time to take `values` into or out of a spanning chunk, and their cotangents back."""
        seconds = 0.0
        for value in values:
            one_way = self._in_a_job("psum", self._dry_run.layouts.sent_bytes(self._found(value)))
            seconds += 2 * one_way if value in self._active else one_way
        return seconds

    def _over_ranks(self, collective: str, nbytes: float) -> float:
        axis = self._compilation.target.pipe_axis
        assert axis is not None
        return self._timer.links.seconds(collective, (axis,), nbytes)

    def _in_a_job(self, collective: str, nbytes: float) -> float:
        seconds = self._over_ranks(collective, nbytes)
        return seconds if self._timer.hardware.link_latency else max(seconds, _UNKNOWN_LATENCY)

    def _nbytes(self, value: Value) -> int:
        return self._dry_run.layouts.nbytes(self._found(value))

    def _found(self, value: Value) -> Value:
        """Differentiating makes new values. One of the same type stands for the old one."""
        is_kept = value in self._dry_run.loop.body.consumers
        return value if is_kept else self._by_type.get(value.type, value)

    @cached_property
    def _by_type(self) -> dict[object, Value]:
        return {value.type: value for value in reversed(list(self._dry_run.loop.body.consumers))}

    @cached_property
    def _shared(self) -> Collection[Value]:
        return invariant(self._loop.body.ops, self._loop.shared_inputs)

    @cached_property
    def _dry_run(self) -> DryRun:
        return self._compile()

    @cached_property
    def _totals(self) -> tuple[Mapping[int, float], Mapping[int, float]]:
        """The seconds of each op, by its number, and those of them that are kernels' latencies."""
        seconds, latencies = defaultdict[int, float](float), defaultdict[int, float](float)
        local, latency = self._dry_run.local, self._timer.hardware.kernel_latency
        loop = local.with_bodies(_all_numbered(local.body))
        for ops in ops_by_task(loop.body).values():
            for op, timings in self._timer.by_op(one_job(loop, ops)).items():
                payers = _numbers_of(op)
                starting = sum(min(each.runs * latency, each.seconds) for each in timings)
                for number in payers:
                    seconds[number] += total(timings) / len(payers)
                    latencies[number] += starting / len(payers)
        return seconds, latencies


def numbered(op: Op, numbers: Iterable[int]) -> Op:
    """`op`, with `numbers` in its name scope."""
    return op.tagged(scope=op.tag.scope + "/" + "".join(f"<op {n}>" for n in numbers))


def _numbers_of(op: Op) -> list[int]:
    return [int(number) for number in _NUMBER.findall(op.tag.scope)]


def _all_numbered(body: Program) -> Program:
    """`body`, with numbers for the ops that lack one.

    The readers of a dropout mask, for example, share its price. What has no reader with a number,
    such as a gradient on its way to an accumulator, goes with the op that made it.
    """
    numbers = {op: set(_numbers_of(op)) for op in body.ops}
    lacking = [op for op in body.ops if not numbers[op]]
    for op in reversed(lacking):
        for value in op.outputs:
            numbers[op].update(*(numbers[reader] for reader in body.consumers[value]))
    for op in lacking:
        if not numbers[op]:
            sources = filter(None, map(body.producers.get, op.inputs))
            numbers[op].update(*(numbers[source] for source in sources))
    new = {op: numbered(op, sorted(numbers[op])) for op in lacking}
    return body.with_ops([new.get(op, op) for op in body.ops])


def _splits(op: Op, length: int | None) -> bool:
    """Whether devices can share the work of `op` along its operands' dimensions of `length`."""
    if isinstance(op, Scan | CustomDerivative):
        return all(_splits(inner, length) for inner in op.body.ops)
    if not any(length in value.shape for value in op.inputs):
        return True
    if isinstance(op, Constraint) or op.name in ("argmax", "argmin", *ONLY_FOR_DERIVATIVES):
        return True
    rule = rule_for(op)
    if rule is None:
        return False
    for value, labels in zip(op.inputs, rule.operands, strict=True):
        if any(n == length and x is None for n, x in zip(value.shape, labels, strict=True)):
            return False
    return True
