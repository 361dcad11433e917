"""A user's own `shard_map`: an op with given layouts, whose body is already one device's."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpipe.errors import JaxpipeError, located
from jaxpipe.ir import compat, evaluate
from jaxpipe.ir.layout import Layout, Sizes, ways
from jaxpipe.ir.program import Op, Program
from jaxpipe.ir.verify import named_axes
from jaxpipe.sharding.specs import spec_axes

_REDUCERS = {"psum": lax.psum, "psum_invariant": lax.psum, "pmax": lax.pmax, "pmin": lax.pmin}


def layouts(op: Op, sizes: Sizes, pipe_axis: str | None) -> tuple[list[Layout], list[Layout]]:
    """The layouts of the operands and of the results."""
    theirs = op.params["mesh"].shape
    if any(sizes.get(axis) != theirs[axis] for axis in compat.manual_axes(dict(op.params))):
        message = f"This shard_map has the mesh {dict(theirs)}. Give it the step's, {dict(sizes)}."
        raise JaxpipeError(located(message, op.tag.where))
    specs = *op.params["in_specs"], *op.params["out_specs"]
    found = [
        Layout(spec_axes(spec, value.ndim, sizes, "a value of shard_map"))
        for spec, value in zip(specs, (*op.inputs, *op.outputs), strict=True)
    ]
    if any(pipe_axis in layout.sharded for layout in found):
        raise _uses_pipe_axis(op, pipe_axis)
    return found[: len(op.inputs)], found[len(op.inputs) :]


def local_body(body: Program, sizes: Sizes, pipe_axis: str | None) -> Program:
    """`body`, made safe to run on one rank, under a guard."""

    def convert(op: Op) -> Op:
        if op.bodies:
            return replace(op, bodies=tuple(local_body(b, sizes, pipe_axis) for b in op.bodies))
        if op.name == "sharding_constraint":
            return replace(op, run=evaluate.identity)
        axes = named_axes(op)
        if op.name in _REDUCERS:
            # JAX's own transpose sums over every axis that the specs leave out. Ranks would agree.
            kept = tuple(axis for axis in axes if axis != pipe_axis)
            copies = ways(set(axes) - set(kept), sizes) if op.name.startswith("psum") else 1
            params = {"axes": kept, "copies": copies, "groups": op.params.get("axis_index_groups")}
            return replace(op, name=op.name.removesuffix("_invariant"), run=_reduce, params=params)
        if pipe_axis in axes:
            raise _uses_pipe_axis(op, pipe_axis)
        if op.name == "ppermute":
            return replace(op, name="all_gather", run=_permute_by_gathering)
        if op.name == "all_gather_invariant":
            return replace(op, name="all_gather", run=_gather)
        return op

    return body.with_ops([convert(op) for op in body.ops])


def _uses_pipe_axis(op: Op, pipe_axis: str | None) -> JaxpipeError:
    message = f"This {op.name} uses the pipe axis, {pipe_axis!r}. Use only the mesh's other axes."
    return JaxpipeError(located(message, op.tag.where))


def _reduce(op: Op, *args: Any) -> Sequence[Any]:
    axes, copies, groups = op.params["axes"], op.params["copies"], op.params["groups"]
    results = _REDUCERS[op.name](list(args), axes, axis_index_groups=groups)
    return [x * copies if copies > 1 else x for x in results]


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
