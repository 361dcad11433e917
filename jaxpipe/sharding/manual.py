"""A user's own `shard_map`: an op with given layouts, whose body is already one device's."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpipe.errors import JaxpipeError, located
from jaxpipe.ir import loop as loops
from jaxpipe.ir.layout import Layout, Sizes
from jaxpipe.ir.program import Op, Program
from jaxpipe.ir.verify import named_axes
from jaxpipe.sharding.specs import spec_axes


def uses_axis(op: Op, axis: str | None) -> bool:
    """Whether `op` is a `shard_map` that names `axis`, or has one in it."""
    for inner in op.walk():
        specs = (
            (*inner.params["in_specs"], *inner.params["out_specs"])
            if inner.name == "shard_map"
            else ()
        )
        if axis in (*named_axes(inner), *jax.tree.leaves([list(spec) for spec in specs])):
            return True
    return False


def refuse_pipe_axis(program: Program, pipe_axis: str | None) -> None:
    """A chunk runs on one rank, so the user's code in it can't use the others."""
    for op in (op for loop in loops.loops(program) for op in loop.body.walk()):
        if op.name == "shard_map" and uses_axis(op, pipe_axis):
            message = f"This shard_map uses the pipe axis, {pipe_axis!r}. Use only the other axes."
            raise JaxpipeError(located(message, op.tag.where))


def layouts(op: Op, sizes: Sizes) -> tuple[list[Layout], list[Layout]]:
    """The layouts of the operands and of the results.

    In a chunk they may name the pipe axis after all: JAX stacks a copy of each residual for every
    device. A rank then holds the one copy that it reads, and nothing is sent.
    """
    theirs = op.params["mesh"].shape
    if any(sizes.get(axis) != theirs[axis] for axis in op.params["newly_manual_axes"]):
        message = f"This shard_map has the mesh {dict(theirs)}. Give it the step's, {dict(sizes)}."
        raise JaxpipeError(located(message, op.tag.where))
    specs = *op.params["in_specs"], *op.params["out_specs"]
    found = [
        Layout(spec_axes(spec, value.ndim, sizes, "a value of shard_map"))
        for spec, value in zip(specs, (*op.inputs, *op.outputs), strict=True)
    ]
    return found[: len(op.inputs)], found[len(op.inputs) :]


def local_body(body: Program, barred: str | None) -> Program:
    """`body`, made fit for the step's own `shard_map`. On a rank, `barred` is the pipe axis."""

    def convert(op: Op) -> Op:
        axes = named_axes(op)
        if op.bodies:
            return replace(op, bodies=tuple(local_body(inner, barred) for inner in op.bodies))
        if op.name == "ppermute" and barred:
            return replace(op, name="all_gather", run=_permute_by_gathering)
        if op.name == "psum_invariant" or (op.name == "psum" and barred in axes):
            kept = tuple(axis for axis in axes if axis != barred)
            copies = tuple(axis for axis in axes if axis == barred)
            return replace(op, name="psum", run=_sum, params={"axes": kept, "copies": copies})
        if op.name == "all_gather_invariant":
            return replace(op, name="all_gather", run=_gather)
        return op

    return body.with_ops([convert(op) for op in body.ops])


def _sum(op: Op, *args: Any) -> Sequence[Any]:
    """JAX's transpose sums over the pipe axis too, where every rank would add the same."""
    totals = lax.psum(list(args), op.params["axes"])
    return [x * lax.axis_size(op.params["copies"]) if op.params["copies"] else x for x in totals]


def _gather(op: Op, x: Any) -> Sequence[Any]:
    axis, tiled = op.params["all_gather_dimension"], op.params["tiled"]
    return [lax.all_gather(x, named_axes(op), axis=axis, tiled=tiled)]


def _permute_by_gathering(op: Op, *args: Any) -> Sequence[Any]:
    """A real `ppermute` waits for every device, so it would hang under a rank's guard."""
    axes = named_axes(op)
    sources = np.full(lax.axis_size(axes), -1)
    for source, target in op.params["perm"]:
        sources[target] = source
    source = jnp.asarray(sources)[lax.axis_index(axes)]
    return jax.tree.map(lambda x: jnp.where(source < 0, 0, lax.all_gather(x, axes)[source]), args)
