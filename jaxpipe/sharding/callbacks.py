"""Asks the `partition` callback of a `custom_partitioning` function for one device's part."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, NamedSharding

from jaxpipe.ir.jaxprs import from_jaxpr
from jaxpipe.ir.layout import Layout, Sizes, spec_axes
from jaxpipe.ir.partitioned import Partitioned
from jaxpipe.ir.program import Program, Value
from jaxpipe.ir.rewrite import prune


class Part(NamedTuple):
    """What a callback answered.

    Attributes:
      layouts: Those of the operands and then of the results. They may differ from those offered.
      program: The function on one device's parts, with the collectives that it needs.
      text: Its jaxpr, as JAX prints it.
    """

    layouts: Sequence[Layout]
    program: Program
    text: str


class CallbackFailed(Exception):
    """The callback raised an error, or its answer doesn't fit the op."""


def ask(op: Partitioned, values: Sequence[Value], offered: Sequence[Layout], sizes: Sizes) -> Part:
    """The part of `op`, if its operands and results were `values`, in the `offered` layouts."""
    try:
        with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
            layouts, jaxpr = _call(op, values, offered, sizes)
    except Exception as error:  # It is the user's code, which may refuse a layout in any way.
        raise CallbackFailed(f"{type(error).__name__}: {error}") from error
    program = prune(from_jaxpr(jaxpr, final=True, platform=op.platform))
    each = list(zip(values, layouts, strict=True))[len(op.inputs) :]
    wanted = [(layout.local_shape(value.shape, sizes), value.dtype) for value, layout in each]
    if (found := [value.type for value in program.outputs]) != wanted:
        raise CallbackFailed(f"Its function gives {found}, and its shardings say {wanted}")
    return Part(layouts, program, str(jaxpr))


def _call(
    op: Partitioned, values: Sequence[Value], offered: Sequence[Layout], sizes: Sizes
) -> tuple[list[Layout], Any]:
    mesh, count = AbstractMesh(tuple(sizes.values()), tuple(sizes)), len(op.inputs)
    arguments, results = op.params["in_tree"].unflatten, op.params["out_tree"].unflatten
    types = [
        jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=NamedSharding(mesh, layout.spec))
        for value, layout in zip(values, offered, strict=True)
    ]
    _, fn, of_results, of_operands = op.params["partition"](
        *op.params["static_args"], mesh, arguments(types[:count]), results(types[count:])
    )
    layouts = [
        Layout(spec_axes(sharding.spec, value.ndim, sizes, "one of its arrays"))
        for sharding, value in zip(jax.tree.leaves([of_operands, of_results]), values, strict=True)
    ]
    parts = [
        jax.ShapeDtypeStruct(layout.local_shape(value.shape, sizes), value.dtype)
        for value, layout in zip(values[:count], layouts, strict=False)
    ]
    return layouts, jax.make_jaxpr(fn, axis_env=list(sizes.items()))(*arguments(parts))
