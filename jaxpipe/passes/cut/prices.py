"""What each op of a loss costs one device, with the backward pass that it doesn't have yet."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import cached_property

from jaxpipe.ir.invariants import invariant
from jaxpipe.ir.jaxprs import ONLY_FOR_DERIVATIVES
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.ops import Constraint, CustomDerivative, Scan
from jaxpipe.ir.program import Op, Program, Tag, Value
from jaxpipe.ir.rewrite import Builder, rewrite
from jaxpipe.ir.traits import Trait
from jaxpipe.passes.compilation import Compilation
from jaxpipe.passes.rough import Rough
from jaxpipe.sharding.rules import rule_for
from jaxpipe.target.timer import Charge

_SHORTEST_COLLECTIVE = 1e-5
"""Seconds. The stand-in for an unknown CPU has no latencies, and would span the tiniest model."""

_KERNELS = 3
"""An op and its backward pass take about this many kernels, however small a device's part is."""


class Prices:
    """Prices in the body of `loop`, in seconds. A gradient flows through the `active` values."""

    def __init__(self, compilation: Compilation, loop: Loop, active: Collection[Value]):
        self._compilation, self._loop, self._active = compilation, loop, active
        self._target, self.microbatches = compilation.target, loop.microbatches
        self._origins: dict[int, tuple[Tag, Op]] = {}

    @property
    def step_trains(self) -> bool:
        """Whether any loop of the step takes a gradient."""
        return any(loop.trained for loop in self._compilation.program.find(Loop))

    def of(self, op: Op) -> float:
        """One micro-batch's time in `op`, which is in the body or nested there."""
        return self._seconds[op]

    def moving(self, stacks: Iterable[Value]) -> float:
        """The time to deal `stacks` out to the ranks, and to bring their gradients back."""
        target = self._target
        nbytes = sum(map(self._rough.nbytes, stacks)) / target.ranks
        assert target.pipe_axis is not None
        return 2 * target.timer.links.seconds("all_to_all", (target.pipe_axis,), nbytes)

    def gathering(self, ops: Iterable[Op], others: Iterable[Op]) -> float:
        """The time to gather the trained weights of `ops` over the ranks, and scatter gradients.

        A weight that is like one of the `others` shares a variable with it, and isn't split.
        """
        assert self._target.pipe_axis is not None
        common = {v.type for op in others for v in op.inputs if v in self._same}
        weights = {v for op in ops for v in op.inputs if v in self._active and v in self._same}
        nbytes = sum(self._rough.nbytes(v) for v in weights if v.type not in common)
        part = nbytes / self._target.ranks
        return 2 * self._target.timer.links.seconds("all_gather", (self._target.pipe_axis,), part)

    def on_all_ranks(self, ops: Sequence[Op]) -> float:
        """One micro-batch's time in `ops` as a spanning chunk.

        The ranks split the longest dimension of its largest weight. Each of them runs all of an op
        that lacks that dimension, or that needs it whole.
        """
        weights = [v for op in ops for v in op.inputs if v in self._same and v.ndim]
        length = max(max(weights, key=lambda v: v.size).shape) if weights else None
        ranks, seconds = self._target.ranks, 0.0
        for op in ops:
            cost, long = self.of(op), [v for v in (*op.inputs, *op.outputs) if length in v.shape]
            if long and _splits(op, length):
                latency = min(cost, _KERNELS * self._target.timer.hardware.kernel_latency)
                seconds += latency + (cost - latency) / ranks
                seconds += self._over_ranks("psum", 0) if op.has(Trait.REDUCES) else 0
            else:
                gathered = sum(map(self._rough.nbytes, long)) / ranks
                seconds += cost + (self._over_ranks("all_gather", gathered) if long else 0)
        return seconds

    def spreading(self, values: Iterable[Value]) -> float:
        """The time to take `values` into or out of a spanning chunk, and their cotangents back."""
        return sum(
            (1 + (value in self._active)) * self._over_ranks("psum", self._rough.sent_bytes(value))
            for value in values
        )

    def _over_ranks(self, collective: str, nbytes: float) -> float:
        assert self._target.pipe_axis is not None
        links, axes = self._target.timer.links, (self._target.pipe_axis,)
        return max(links.seconds(collective, axes, nbytes), _SHORTEST_COLLECTIVE)

    @cached_property
    def _same(self) -> Collection[Value]:
        return invariant(self._loop.body.ops, self._loop.shared_inputs)

    @cached_property
    def _rough(self) -> Rough:
        loop = self._loop.with_bodies(self._plain(self._loop.body))
        return Rough(self._compilation, loop).padded()

    @cached_property
    def _seconds(self) -> dict[Op, float]:
        rough, timer, body = self._rough, self._target.timer, self._loop.body
        seconds: dict[Op, float] = defaultdict(float)
        for local, charges in timer.by_op(rough.on_a_device(rough.loop.body)).items():
            _, op = self._origins[id(local.tag)]
            for charge in charges:
                time = charge.seconds * self._runs(op, charge)
                for payer in {op, self._origins.get(id(charge.op.tag), (None, op))[1]}:
                    seconds[payer] += time

        # A weight's gradient is read again, and added to an accumulator in float32.
        for op in body.ops:
            for weight in (v for v in op.inputs if v in self._active and v in self._same):
                passes = 1 + 2 * max(4 / weight.itemsize, 1)
                seconds[op] += timer.memory_seconds(passes * rough.nbytes(weight))
        return seconds

    def _runs(self, op: Op, charge: Charge) -> int:
        """How many times as long a charge of `op` takes with its backward pass.

        That has a kernel for each operand that gets a gradient, or one collective that mirrors it.
        """
        gradients = min(sum(value in self._active for value in op.inputs), 1 if charge.axes else 2)
        around = (*op.tag.checkpoints, *charge.op.tag.checkpoints)
        is_repeated = bool(gradients) and any(call.policy is None for call in around)
        return 1 + is_repeated + gradients

    def _plain(self, program: Program) -> Program:
        """`program` without what only derivatives need, and with a tag object for each op.

        An op that the partitioner inserts gets the very tag of the op that it serves.
        """

        def rule(builder: Builder, op: Op) -> Sequence[Value]:
            if op.name in ONLY_FOR_DERIVATIVES:
                return op.inputs
            tag, bodies = replace(op.tag), tuple(map(self._plain, op.bodies))
            self._origins[id(tag)] = tag, originals[op.outputs] if op.outputs else op
            if isinstance(op, CustomDerivative):
                return builder.inline(bodies[0], op.inputs, lambda _: tag)
            return builder.add(replace(op, tag=tag, bodies=bodies))

        originals = {op.outputs: op for op in program.ops}  # `rewrite` may give the rule a copy.
        return rewrite(program, rule)


def _splits(op: Op, length: int | None) -> bool:
    """Whether devices can share the work of `op` along its operands' dimensions of `length`."""
    if isinstance(op, Scan | CustomDerivative):
        return all(_splits(inner, length) for inner in op.body.ops)
    if not any(length in value.shape for value in op.inputs):
        return True
    if isinstance(op, Constraint) or op.name in ("argmax", "argmin", *ONLY_FOR_DERIVATIVES):
        return True
    rule = rule_for(op)
    return rule is not None and all(
        label is not None
        for value, labels in zip(op.inputs, rule.operands, strict=True)
        for n, label in zip(value.shape, labels, strict=True)
        if n == length
    )
