"""The ops that only a partitioned program has. Each runs on one device, inside `shard_map`."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxpipe.ir.evaluate import evaluate
from jaxpipe.ir.layout import Axes, Sizes
from jaxpipe.ir.ops import Collective
from jaxpipe.ir.program import Op, Tag, Value
from jaxpipe.ir.rewrite import as_body
from jaxpipe.ir.sub_axes import SubAxis, whole_axes
from jaxpipe.sharding.moves import all_reduce, apply, apply_together, permute
from jaxpipe.sharding.reshards import Move
from jaxpipe.sharding.rule import Shard, Split

SMALL_BYTES = 2**20
"""A collective of this size takes mostly latency."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Local(Op):
    """One device's part of a primitive, as its rule's `local` function computes it.

    It is still that primitive: it has the name, the traits and the parameters of `original`.

    Attributes:
      original: The op with global shapes.
      split: The mesh axes that split each of the rule's factors.
      function: The rule's `local` function.
    """

    original: Op
    split: Split
    function: Callable[..., Sequence[Any]]

    @staticmethod
    def of(op: Op, split: Split, function: Callable[..., Sequence[Any]]) -> "Local":
        return op.specialized(Local, original=op, split=split, function=function)

    def run(self, *args: Any) -> Sequence[Any]:
        shapes = tuple(value.shape for value in self.outputs)
        return self.function(Shard(self.original, self.split, shapes), *args)

    def shown(self) -> Mapping[str, Any]:
        return self.params


@dataclass(frozen=True, eq=False, kw_only=True)
class Guarded(Op):
    """Runs its body only on the devices at `indices` along `axes`. The others get zeros."""

    name: str = "guarded"
    axes: Axes
    indices: tuple[int, ...]

    @staticmethod
    def around(op: Op, axes: Axes, indices: Iterable[int]) -> "Guarded":
        """What takes the place of `op`, with its operands and results."""
        guarded = Guarded(op.inputs, op.outputs, op.tag, axes=axes, indices=tuple(sorted(indices)))
        return guarded.with_bodies(as_body(op, replace(op.tag, scope="")))

    def run(self, *args: Any) -> Sequence[Any]:
        return lax.cond(
            jnp.any(lax.axis_index(self.axes) == np.array(self.indices, "int32")),
            lambda: evaluate(self.body, *args),
            lambda: [jnp.zeros(*value.type) for value in self.outputs],
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Reshard(Collective):
    """Runs one `Move` on each operand. Several moves are of one kind, and run as one collective."""

    moves: tuple[Move, ...]

    @staticmethod
    def of(
        moves: Sequence[Move], inputs: Sequence[Value], outputs: Sequence[Value], tag: Tag
    ) -> "Reshard":
        kind, axes = moves[0].kind, whole_axes(moves[0].axes)
        name = "local_slice" if kind == "slice" else kind  # `lax.slice` has other parameters.
        return Reshard(tuple(inputs), tuple(outputs), tag, name=name, axes=axes, moves=tuple(moves))

    @staticmethod
    def merged(ops: Sequence["Reshard"]) -> "Reshard":
        """One op for several of one kind and context. It has the tag of the largest."""
        largest = max(ops, key=lambda op: max(op.inputs[0].nbytes, op.outputs[0].nbytes))
        return replace(
            largest,
            inputs=tuple(value for op in ops for value in op.inputs),
            outputs=tuple(value for op in ops for value in op.outputs),
            moves=tuple(move for op in ops for move in op.moves),
        )

    def devices(self, sizes: Sizes) -> int:
        return math.prod(x.size if isinstance(x, SubAxis) else sizes[x] for x in self.moves[0].axes)

    def all_reduce(self, x: Any, axes: Axes, combine: str) -> Any:
        return all_reduce(x, axes, combine)

    def split(self, joined: Any, sizes: Sequence[int]) -> Sequence[Any]:
        """Each operand's columns of the matrix in which several have travelled."""
        return lax.split(joined, sizes, 1)

    def run(self, *args: Any) -> Sequence[Any]:
        if not self.outputs[0].size:  # XLA refuses some collectives of nothing.
            return [jnp.zeros(*value.type) for value in self.outputs]
        if len(args) > 1:
            return apply_together(self.moves, args, self.all_reduce, self.split)
        return [apply(self.moves[0], args[0], self.all_reduce)]

    def shown(self) -> Mapping[str, Any]:
        return {"axes": self.moves[0].axes}


@dataclass(frozen=True, eq=False, kw_only=True)
class Grouped(Reshard):
    """Moves whose arrays aren't joined, which would copy them. XLA makes one NCCL group of them.

    Attributes:
      own_stream: Whether other collectives, such as tensor parallelism's, may overtake them.
    """

    own_stream: bool

    def run(self, *args: Any) -> Sequence[Any]:
        results = []
        for move, x in zip(self.moves, args, strict=True):
            moved = apply(move, x, self.all_reduce)
            # Only a move's last op can be marked: a context manager would also mark the addition
            # in a reduction, and crash XLA. Along several dimensions that op is no collective.
            changed = sum(a != b for a, b in zip(x.shape, moved.shape, strict=True))
            if self.own_stream and changed == 1 and not self.inputs[0].is_key:
                moved = set_xla_metadata(moved, _xla_stream_annotation="2")
            results.append(moved)
        return results


@dataclass(frozen=True, eq=False, kw_only=True)
class Send(Collective):
    """Moves a value from the rank `source` to the rank `target`."""

    name: str = "ppermute"
    source: int
    target: int

    def run(self, *args: Any) -> Sequence[Any]:
        return [permute(args[0], self.axes[0], [(self.source, self.target)])]


@dataclass(frozen=True, eq=False, kw_only=True)
class FromRank(Op):
    """Makes one rank's value a partial sum over the pipe axis, to which the others add nothing."""

    name: str = "from_rank"
    pipe_axis: str
    rank: int

    def run(self, *args: Any) -> Sequence[Any]:
        [x] = args
        # Adding +0.0 would turn -0.0 into +0.0. Adding -0.0 changes no float.
        nothing = -jnp.zeros_like(x) if self.inputs[0].is_inexact else jnp.zeros_like(x)
        return [lax.select(lax.axis_index(self.pipe_axis) == self.rank, x, nothing)]


@dataclass(frozen=True, eq=False, kw_only=True)
class ByRank(Op):
    """On rank `i`, the operand at the position `choices[i]`."""

    name: str = "by_rank"
    pipe_axis: str
    choices: tuple[int, ...]

    def run(self, *args: Any) -> Sequence[Any]:
        return [lax.select_n(jnp.asarray(self.choices)[lax.axis_index(self.pipe_axis)], *args)]


@dataclass(frozen=True, eq=False, kw_only=True)
class ToRanks(Op):
    """Takes a value that is sharded over the pipe axis, and makes result `i` the part on rank `i`.

    Nothing moves, since each rank has its part already.
    """

    name: str = "to_ranks"

    def run(self, *args: Any) -> Sequence[Any]:
        return [args[0]] * len(self.outputs)
