"""The ops that a traced function has beside plain primitives: constants, control flow and marks.

The micro-batch loop is in `loop.py`, and the ops of a partitioned program in `sharding/ops.py`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, Self, TypeVar

import jax
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jaxpipe.ir import compat
from jaxpipe.ir.evaluate import evaluate
from jaxpipe.ir.layout import Axes, Sizes
from jaxpipe.ir.primitives import constraint_p, retype_p
from jaxpipe.ir.program import Op, Program, Tag, Value
from jaxpipe.ir.scopes import ROLLED_SCOPE

Item = TypeVar("Item")


@dataclass(frozen=True, eq=False, kw_only=True)
class Constant(Op):
    """A literal, or an array that the function closes over."""

    name: str = "constant"
    value: Any

    def run(self, *args: Any) -> Sequence[Any]:
        own = jax.typeof(self.value)
        if isinstance(self.value, jax.core.Tracer) or own.sharding.mesh.empty:
            return [self.value]
        # Its type names the mesh of the trace that made it, which is not the ambient one now.
        if self.outputs[0].is_key:
            data: Any = np.asarray(jax.random.key_data(self.value))
            return [jax.random.wrap_key_data(data, dtype=own.dtype)]
        options = {"new_dtype": own.dtype, "weak_type": own.weak_type, "sharding": None}
        return [lax.convert_element_type_p.bind(np.array(self.value, own.dtype), **options)]


@dataclass(frozen=True, eq=False, kw_only=True)
class Alias(Op):
    """Gives its operands new names."""

    name: str = "alias"

    def run(self, *args: Any) -> Sequence[Any]:
        return args


@dataclass(frozen=True, eq=False, kw_only=True)
class Barrier(Op):
    """Returns its operands, and keeps XLA from using any of them before all are ready."""

    name: str = "optimization_barrier"

    @classmethod
    def on(cls, values: Sequence[Value], tag: Tag) -> Self:
        return cls(tuple(values), tuple(value.fresh() for value in values), tag)

    def run(self, *args: Any) -> Sequence[Any]:
        return lax.optimization_barrier_p.bind(*args)


class JustInTime(Barrier):
    """A barrier on a part of a weight and a matmul's other operand, so its gather starts late."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Constraint(Op):
    """Returns its operand, and asks for it to be sharded as `spec` says."""

    name: str = "sharding_constraint"
    spec: PartitionSpec

    def run(self, *args: Any) -> Sequence[Any]:
        return [constraint_p.bind(*args, spec=self.spec)]


class Mark(Op):
    """A call of `boundary`. As imported it has no operands or results, only its position."""

    @property
    def starts_backward(self) -> bool:
        """Whether the differentiate pass put it between a chunk's forward and backward ops."""
        return self.params.get("backward", False)


class Parts(NamedTuple, Generic[Item]):
    """A scan's or a while loop's operands, or anything that has an item for each of them."""

    consts: Sequence[Item]
    carries: Sequence[Item]
    stacked: Sequence[Item]


@dataclass(frozen=True, eq=False, kw_only=True)
class Iteration(Op):
    """What `Scan` and `While` have in common.

    The operands are `consts` constants, then `carries` initial values, then a scan's stacked
    inputs. Each body takes the same, with one slice of each stack. The results are the carries,
    and then a scan's stacked outputs.
    """

    consts: int
    carries: int

    def parts(self, items: Sequence[Item]) -> Parts[Item]:
        """Splits `items`, of which there is one for each operand."""
        first, last = self.consts, self.consts + self.carries
        return Parts(items[:first], items[first:last], items[last:])

    @property
    def stacked_inputs(self) -> Sequence[Value]:
        return self.inputs[self.consts + self.carries :]


@dataclass(frozen=True, eq=False, kw_only=True)
class Scan(Iteration):
    """`lax.scan`."""

    name: str = "scan"
    length: int
    reverse: bool
    unroll: int | bool

    @property
    def trips(self) -> int:
        return self.length

    @property
    def order(self) -> range:
        """The positions in the stacks, in the order in which the steps read them."""
        return range(self.length)[:: -1 if self.reverse else 1]

    def run(self, *args: Any) -> Sequence[Any]:
        consts, carries, stacked = self.parts(args)

        def step(carries: Any, slices: Any) -> Any:
            results = evaluate(self.body, *consts, *carries, *slices)
            return results[: self.carries], results[self.carries :]

        last, outputs = lax.scan(
            step, list(carries), list(stacked), self.length, self.reverse, self.unroll
        )
        return [*last, *outputs]


@dataclass(frozen=True, eq=False, kw_only=True)
class Rolled(Scan):
    """The layers of a Python loop, or an optimizer's work on a weight of each, as one scan.

    Its stacks are only for the passes. The unroll pass replaces it by a `Layer` for each step.
    """

    name: str = "rolled"
    unroll: int | bool = 1

    def run(self, *args: Any) -> Sequence[Any]:
        with jax.named_scope(ROLLED_SCOPE):
            return super().run(*args)


@dataclass(frozen=True, eq=False, kw_only=True)
class Layer(Scan):
    """One step of a `Rolled` op. It has no carries, and one array where a scan has a stack."""

    name: str = "layer"

    def run(self, *args: Any) -> Sequence[Any]:
        return evaluate(self.body, *args)


@dataclass(frozen=True, eq=False, kw_only=True)
class While(Iteration):
    """`lax.while_loop`. Its bodies are the test and the step."""

    name: str = "while"

    @property
    def test(self) -> Program:
        return self.bodies[0]

    def run(self, *args: Any) -> Sequence[Any]:
        consts, carries, _ = self.parts(args)
        test, step = (partial(evaluate, body, *consts) for body in self.bodies)
        return lax.while_loop(lambda c: test(*c)[0], lambda c: step(*c), list(carries))


@dataclass(frozen=True, eq=False, kw_only=True)
class Cond(Op):
    """`lax.switch`. The first operand is the index of the body to run on the others."""

    name: str = "cond"

    def run(self, *args: Any) -> Sequence[Any]:
        index, *operands = args
        return lax.switch(index, [partial(evaluate, body) for body in self.bodies], *operands)


@dataclass(frozen=True, eq=False, kw_only=True)
class CustomDerivative(Op):
    """A `custom_jvp` or `custom_vjp` call. Its body is the function, and `params` hold the rule.

    Attributes:
      restores_shardings: Whether the program around the op has lost the Explicit shardings that the
        rule's types still have, so that they must be put back for the call.
    """

    restores_shardings: bool

    @property
    def is_vjp(self) -> bool:
        return self.name == "custom_vjp_call"

    def run(self, *args: Any) -> Sequence[Any]:
        jaxpr = self.params["call_jaxpr"]
        shardings = [aval.sharding for aval in (*jaxpr.in_avals, *jaxpr.out_avals)]
        ambient = jax.sharding.get_abstract_mesh()
        # Under `auto_axes` or `explicit_axes`, the rule was traced on other types of axes.
        mesh = next((each.mesh for each in shardings if not each.mesh.empty), ambient)
        is_plain = mesh == ambient and not any(map(_names_axes, shardings))
        if is_plain or not self.restores_shardings:
            return self.bind(*args)
        return _bind_retyped(self, args, shardings, mesh)


def _bind_retyped(op: Op, args: Sequence[Any], shardings: Sequence[Any], mesh: Any) -> list[Any]:
    """Binds `op` under `mesh`, with `shardings` in its operands' types and none in its results'."""
    plain = jax.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P())
    with jax.sharding.use_abstract_mesh(mesh):
        each = zip(args, shardings, strict=False)
        results = op.bind(*(retype_p.bind(x, sharding=sharding) for x, sharding in each))
    return [retype_p.bind(x, sharding=plain) for x in results]


def _names_axes(sharding: jax.NamedSharding) -> bool:
    spec = sharding.spec
    return bool(spec.unreduced or spec.reduced or any(spec))


class XlaCall(Op):
    """A call whose boundary means something to XLA: `compute_on`, or `xla_metadata_call`.

    Its body stands for the primitive's parameter `jaxpr`.
    """

    def run(self, *args: Any) -> Sequence[Any]:
        jaxpr = jax.make_jaxpr(partial(evaluate, self.body))(*args)
        opened = compat.constants_as_inputs(jaxpr, after=0)
        return self.bind(*jaxpr.consts, *args, jaxpr=opened)


@dataclass(frozen=True, eq=False, kw_only=True)
class ShardMap(Op):
    """A `jax.shard_map` in the user's code. Its body has one device's shapes.

    Attributes:
      shardings: The Explicit shardings that the program around the op has lost from the types of
        its operands. JAX needs them back to differentiate the op.
    """

    shardings: tuple[jax.NamedSharding, ...] = ()

    def run(self, *args: Any) -> Sequence[Any]:
        if not self.shardings:
            return self.bind(*args)
        return _bind_retyped(self, args, self.shardings, self.params["mesh"].abstract_mesh)

    @property
    def in_specs(self) -> Sequence[PartitionSpec]:
        return self.params["in_specs"]

    @property
    def out_specs(self) -> Sequence[PartitionSpec]:
        return self.params["out_specs"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Collective(Op):
    """An op over the mesh axes `axes`: one of JAX's collectives, `axis_index`, or a reshard."""

    axes: Axes

    @property
    def payload(self) -> Sequence[Value]:
        """The operands that travel. A ragged exchange's others say where, and receive."""
        return self.inputs[:1] if self.name == "ragged_all_to_all" else self.inputs

    def devices(self, sizes: Sizes) -> int:
        """How many devices take part in one run."""
        groups = self.params.get("axis_index_groups")
        return len(groups[0]) if groups else math.prod(sizes.get(axis, 1) for axis in self.axes)


class SplitStack(Op):
    """Splits a stack of layers into equal parts, and puts result `i` on rank `i`."""


class JoinStack(Op):
    """The transpose of `SplitStack`: concatenates one operand from each rank."""
