"""The micro-batch loop: the op that `value_and_grad` and `microbatched` become.

Its class says how far compiling has come. It is traced as a `TracedLoop`, or made of a plain step's
ops as a `PlainLoop`. The differentiate pass makes either a `Loop`, whose body has the backward ops.
If its chunks are on several ranks, the schedule pass makes that a `Pipeline`, and the lower pass
the back end's `TickLoop`.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxpipe.ir.evaluate import evaluate
from jaxpipe.ir.ops import Alias
from jaxpipe.ir.primitives import loop_p
from jaxpipe.ir.program import Op, Program, Role, Tag, Value
from jaxpipe.ir.reductions import Reduction, accumulate
from jaxpipe.schedules import Job, Table
from jaxpipe.schedules.jobs import KINDS, Kind

Placement = tuple[int, ...]
"""The rank of each chunk."""


class Task(NamedTuple):
    """A job's kind and chunk: the code that it runs, on whichever micro-batch."""

    kind: Kind
    chunk: int

    @staticmethod
    def of(op: Op) -> "Task":
        """The task that an op of a loop's body belongs to."""
        assert op.tag.chunk is not None and op.tag.role is not Role.OPTIMIZE, op.name
        return Task(op.tag.role.value, op.tag.chunk)

    @property
    def kind_index(self) -> int:
        """0 for a forward pass, 1 for a backward pass and 2 for a weight gradient."""
        return KINDS.index(self.kind)

    @property
    def order(self) -> tuple[int, int]:
        """Sorts tasks as they could run: forward ones up the chunks, then each other kind down."""
        return self.kind_index, self.chunk if self.kind == "F" else -self.chunk

    def on(self, microbatch: int) -> Job:
        return Job(self.kind, self.chunk, microbatch)


def ops_by_task(body: Program) -> dict[Task, list[Op]]:
    found = defaultdict(list)
    for op in body.ops:
        found[Task.of(op)].append(op)
    return dict(found)


@dataclass(frozen=True, eq=False, kw_only=True)
class Result(Alias):
    """Makes a value an output of a loop's body. Its tag says which job accumulates the value.

    Attributes:
      linear: Whether the reduction commutes with a sum over devices, as a maximum doesn't.
    """

    name: str = "result"
    linear: bool = True

    @staticmethod
    def of(value: Value, tag: Tag) -> "Result":
        return Result((value,), (value.fresh(),), tag)


@dataclass(frozen=True, eq=False, kw_only=True)
class Loop(Op):
    """Runs its body on each micro-batch in turn, and accumulates the body's outputs.

    The operands are the `seed`, the `coefficients`, and then one for each input of the body: the
    shared ones, which every micro-batch reads, and then the stacked ones, of which each reads its
    own slice. The results are the accumulators.

    Attributes:
      shared: How many inputs of the body are shared.
      trained: The number of weights whose gradients the user asked for. It is 0 for evaluation.
      reductions: How each accumulator combines its micro-batches.
      placement: The rank of each chunk, from the cut pass on.
      spans: Whether the first and the last chunk are *spanning*: all ranks run them together. In
        `placement`, such a chunk has its neighbour's rank, where it meets the other chunks.
      split_lengths: For each spanning chunk, the length of the dimensions that the ranks split in
        it, such as the vocabulary's. The span pass chooses them.
      gradients: How many outputs of the body, at the end, are gradients.
      accumulator_of: For each output of the body, the position of its accumulator among the loop's
        results. The overlay pass lets outputs on different ranks share one.
      number: Its place among the step's loops after the cut pass. Later passes may reorder them.
    """

    name: str = "microbatch_loop"
    shared: int
    trained: int
    reductions: tuple[Reduction, ...]
    placement: Placement = (0,)
    spans: bool = False
    split_lengths: tuple[int, ...] = ()
    gradients: int = 0
    accumulator_of: tuple[int, ...] = ()
    number: int = 0

    @property
    def seed(self) -> Value:
        """The cotangent of the loss: 1, or the loss scale."""
        return self.inputs[0]

    @property
    def coefficients(self) -> Value:
        """Each micro-batch's factor in a weighted sum."""
        return self.inputs[1]

    @property
    def microbatches(self) -> int:
        return self.coefficients.shape[0]

    @property
    def trips(self) -> int:
        return self.microbatches

    @property
    def summands(self) -> Sequence[Value]:
        """Values with the types of what one micro-batch gives to the accumulators."""
        return self.body.outputs

    @property
    def operands(self) -> dict[Value, Value]:
        """The operand behind each input of the body."""
        return dict(zip(self.body.inputs, self.body_operands(), strict=True))

    @property
    def shared_inputs(self) -> Sequence[Value]:
        """The inputs of the body that are the same for every micro-batch."""
        return self.body.inputs[: self.shared]

    @property
    def sliced_inputs(self) -> Sequence[Value]:
        """The inputs of the body that are one micro-batch's slice of a stacked operand."""
        return self.body.inputs[self.shared :]

    @property
    def shared_operands(self) -> Sequence[Value]:
        return self.body_operands()[: self.shared]

    @property
    def stacked_operands(self) -> Sequence[Value]:
        return self.body_operands()[self.shared :]

    @property
    def results(self) -> list[Op]:
        """The `Result` behind each output of the body, from the cut pass on."""
        return [self.body.producers[value] for value in self.body.outputs]

    @property
    def first_gradient(self) -> int:
        """The position of the first gradient among the outputs of the body."""
        return len(self.body.outputs) - self.gradients

    @property
    def spanning(self) -> tuple[int, ...]:
        """The numbers of the spanning chunks."""
        return (0, len(self.placement) - 1) if self.spans else ()

    def rank_of(self, chunk: int | None) -> int | None:
        """The rank that runs `chunk`, or None if all do."""
        assert chunk is not None
        return None if chunk in self.spanning else self.placement[chunk]

    def with_operands(self, operands: Sequence[Value]) -> Self:
        """The loop with other operands behind the inputs of its body."""
        return replace(self, inputs=(self.seed, self.coefficients, *operands))

    def with_shared_inputs(self, body: Program, shared: Mapping[Value, Value]) -> Self:
        """The loop with the ops and outputs of `body`, and without the inputs that it doesn't read.

        `shared` maps each shared input of the new body to its operand.
        """
        read = {value for op in body.ops for value in op.inputs}
        kept = {inner: outer for inner, outer in shared.items() if inner in read}
        sliced = zip(self.sliced_inputs, self.stacked_operands, strict=True)
        operands = kept | {inner: outer for inner, outer in sliced if inner in read}
        new = replace(self, shared=len(kept), bodies=(replace(body, inputs=tuple(operands)),))
        return new.with_operands(list(operands.values()))

    def run(self, *args: Any) -> Sequence[Any]:
        _, coefficients, *operands = args
        body = partial(evaluate, self.body, *operands[: self.shared])
        zeros = [jnp.zeros(*value.type) for value in self.outputs]
        return accumulate(body, operands[self.shared :], self.reductions, zeros, coefficients)


class TracedLoop(Loop):
    """A loop whose body has only the forward pass, with the loss as its first output.

    Its results are the accumulated outputs of the body, and then the gradients of the loss with
    respect to the first `trained` inputs.
    """

    @property
    def trained_inputs(self) -> Sequence[Value]:
        return self.body.inputs[: self.trained]

    @property
    def summands(self) -> Sequence[Value]:
        return *self.body.outputs, *self.trained_inputs

    def run(self, *args: Any) -> Sequence[Any]:
        jaxpr = jax.make_jaxpr(partial(evaluate, self.body))(*(v.struct for v in self.body.inputs))
        return loop_p.bind(
            *args, jaxpr=jaxpr, trained=self.trained, shared=self.shared, reductions=self.reductions
        )


class PlainLoop(Loop):
    """A loop that `microbatches` made, whose body has the backward ops that JAX traced, if any."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Pipeline(Loop):
    """A loop whose chunks are on several ranks.

    Attributes:
      table: Which job each rank runs in each tick.
      offloaded: The values of the body that wait in host memory, if a later job of their chunk
        reads them. The lower pass finds them.
    """

    table: Table
    offloaded: frozenset[Value] = frozenset()

    def shown(self) -> Mapping[str, Any]:
        return {name: x for name, x in super().shown().items() if name != "offloaded"}
