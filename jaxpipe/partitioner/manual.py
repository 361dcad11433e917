"""Takes in a user's own `shard_map`, which has given layouts and a body for one device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from jax import lax

from jaxpipe.errors import JaxpipeError
from jaxpipe.ir.evaluate import evaluate
from jaxpipe.ir.layout import Layout, Sizes, spec_axes
from jaxpipe.ir.ops import Collective, ShardMap
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.rewrite import Builder, rewrite
from jaxpipe.sharding.permutes import add_permute


def manual_layouts(op: ShardMap, sizes: Sizes) -> tuple[list[Layout], list[Layout]]:
    """The layouts of the operands and of the results.

    In a chunk they may name the pipe axis after all: JAX stacks a copy of each residual for every
    device. A rank then holds the one copy that it reads, and nothing is sent.
    """
    theirs = op.params["mesh"].shape
    if any(sizes.get(axis) != theirs[axis] for axis in op.params["newly_manual_axes"]):
        raise JaxpipeError(
            f"This shard_map has the mesh {dict(theirs)}. Give it the step's, {dict(sizes)}.",
            where=op.tag.where,
        )
    if any(spec.unreduced or spec.reduced for spec in (*op.in_specs, *op.out_specs)):
        raise JaxpipeError(
            "This shard_map has reduced or unreduced axes in its specs. Sum inside it, with psum.",
            where=op.tag.where,
        )
    found = [
        Layout(spec_axes(spec, value.ndim, sizes, "a value of shard_map"))
        for spec, value in zip((*op.in_specs, *op.out_specs), op.inputs + op.outputs, strict=True)
    ]
    return found[: len(op.inputs)], found[len(op.inputs) :]


@dataclass(frozen=True, eq=False, kw_only=True)
class ManualCall(Op):
    """The body of a user's `shard_map`, run on one device's parts inside the step's own."""

    name: str = "shard_map"

    @staticmethod
    def of(op: ShardMap, excluded: str | None) -> "ManualCall":
        """If `op` runs on only one rank, `excluded` is the pipe axis."""
        body = _convert(op.body, excluded, op.params["mesh"].shape)
        return ManualCall(op.inputs, op.outputs, op.tag).with_bodies(body)

    def run(self, *args: Any) -> Sequence[Any]:
        return evaluate(self.body, *args)


def _convert(body: Program, excluded: str | None, sizes: Sizes) -> Program:
    """Replaces the collectives that would hang on a rank, or that need JAX's `check_vma` types."""

    def convert(op: Op) -> Op:
        if op.bodies:
            return replace(op, bodies=tuple(_convert(each, excluded, sizes) for each in op.bodies))
        if not isinstance(op, Collective):
            return op
        same = op.inputs, op.outputs, op.tag
        if op.name == "psum_invariant" or (op.name == "psum" and excluded in op.axes):
            kept = tuple(axis for axis in op.axes if axis != excluded)
            return _Sum(*same, axes=kept, equal_along=excluded if excluded in op.axes else None)
        if op.name == "all_gather_invariant":
            dim, tiled = op.params["all_gather_dimension"], op.params["tiled"]
            return _AllGather(*same, axes=op.axes, dim=dim, tiled=tiled)
        return op

    def expand(builder: Builder, op: Op) -> list[Value] | None:
        if isinstance(op, ShardMap):
            return _inline_nested(builder, op, excluded, sizes)
        if not (excluded and isinstance(op, Collective) and op.name == "ppermute"):
            return None
        # JAX numbers a permute's devices in the mesh's order, whatever the order of its axes.
        axes, pairs = tuple(axis for axis in sizes if axis in op.axes), op.params["perm"]
        return [
            add_permute(builder, x, axes, pairs, sizes, op.tag, guarded=True) for x in op.inputs
        ]

    return rewrite(body.with_ops([convert(op) for op in body.ops]), expand)


def _inline_nested(
    builder: Builder, op: ShardMap, excluded: str | None, sizes: Sizes
) -> list[Value]:
    """Adds a `shard_map` that is within another. Around it, values are whole along its own axes."""
    own, tag = op.params["newly_manual_axes"], op.tag
    operands, results = manual_layouts(op, sizes)

    def splits(layout: Layout) -> list[tuple[int, str]]:
        return [(dim, axis) for dim, axes in enumerate(layout.dims) for axis in axes]

    parts = []
    for x, layout in zip(op.inputs, operands, strict=True):
        for dim, axis in splits(layout):
            [index] = builder.add(OwnIndex((), (Value((), np.dtype("int32")),), tag, axes=(axis,)))
            [x] = builder.call(partial(_part, dim, sizes[axis]), [x, index], tag)
        parts.append(x)
    wholes = []
    for y, layout in zip(builder.inline(op.body, parts, lambda _: tag), results, strict=True):
        for dim, axis in reversed(splits(layout)):
            if axis == excluded or axis not in own:  # A residual, of which JAX stacks copies.
                [y] = builder.call(partial(_joined, dim), [y] * sizes[axis], tag)
            else:
                shape = tuple(n * sizes[axis] if d == dim else n for d, n in enumerate(y.shape))
                whole = replace(y, shape=shape)
                [y] = builder.add(
                    _AllGather((y,), (whole,), tag, axes=(axis,), dim=dim, tiled=True)
                )
        wholes.append(y)
    return wholes


def _part(dim: int, count: int, x: Any, index: Any) -> list[Any]:
    length = x.shape[dim] // count
    return [lax.dynamic_slice_in_dim(x, index * length, length, dim)]


def _joined(dim: int, *parts: Any) -> list[Any]:
    return [lax.concatenate(parts, dim)]


@dataclass(frozen=True, eq=False, kw_only=True)
class OwnIndex(Collective):
    """A device's position along an axis of a nested `shard_map`."""

    name: str = "axis_index"

    def run(self, *args: Any) -> Sequence[Any]:
        return [lax.axis_index(self.axes)]


@dataclass(frozen=True, eq=False, kw_only=True)
class _Sum(Collective):
    """A sum over `axes`, and over the axis `equal_along`, on which all terms would be the same.

    JAX's transpose of a `shard_map` sums over the pipe axis too, where only one rank is running.
    """

    name: str = "psum"
    equal_along: str | None

    def run(self, *args: Any) -> Sequence[Any]:
        sums = lax.psum(list(args), self.axes)
        return [x * lax.axis_size(self.equal_along) if self.equal_along else x for x in sums]


@dataclass(frozen=True, eq=False, kw_only=True)
class _AllGather(Collective):
    name: str = "all_gather"
    dim: int
    tiled: bool

    def run(self, *args: Any) -> Sequence[Any]:
        return [lax.all_gather(args[0], self.axes, axis=self.dim, tiled=self.tiled)]
