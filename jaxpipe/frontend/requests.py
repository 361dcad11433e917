"""What the user's specs, and the places where arrays are now, ask of a step's layouts."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax.sharding import PartitionSpec

from jaxpipe.errors import JaxpipeError, warn
from jaxpipe.frontend.options import Options
from jaxpipe.frontend.specs import Rules, annotated, constrained_dims, leaf_specs, resolve
from jaxpipe.frontend.tracing import Call, Traced
from jaxpipe.ir.layout import Dims, Layout, Sizes, ways
from jaxpipe.ir.ops import Constraint
from jaxpipe.ir.program import Program, Value
from jaxpipe.target.target import Target
from jaxpipe.trees import argument_names


def requested_of_inputs(
    call: Call, current: Sequence[Layout | None], options: Options
) -> list[Layout | None]:
    """Each leaf's layout by its spec; else the one it has; else the one its model declares."""
    target, arguments = options.target, call.arguments
    specs = _specs_of_arguments(call, options)
    matched: set[re.Pattern[str]] = set()
    stated, declared = [], []
    for spec, (name, tree) in zip(specs, arguments, strict=True):
        stated += resolve(spec, tree, name, target, matched)
        declared += annotated(tree, target)
    _warn_of_unmatched(specs, matched, "in_specs")
    shapes = [shape for shape, _, _ in call.types]
    return list(map(partial(_requested, target), stated, current, declared, shapes))


def _requested(
    target: Target,
    stated: Layout | None,
    current: Layout | None,
    declared: Layout | None,
    shape: tuple[int, ...],
) -> Layout | None:
    """The layout of a leaf, by its spec, by where it is now, and by its model's annotation."""
    if stated is None and declared and any(_undivided(declared, shape, target.sizes)):
        stated = declared  # No array can have that layout, so the one it has says nothing.
    if current is None:
        return stated or declared
    if stated is None:
        # An array that is replicated on the whole mesh just hasn't been placed yet.
        return declared if declared and current == Layout.replicated(len(shape)) else current
    if target.pipe_axis in stated.sharded:
        return stated
    # A spec that is silent about the pipe axis leaves the array where it is on that axis.
    if current.without(target.pipe_axis).dims == stated.dims:
        return current
    return stated.on(current.rank)


def divided(
    layouts: Sequence[Layout | None], values: Sequence[Value], sizes: Sizes
) -> tuple[list[Layout | None], dict[int, Dims]]:
    """`layouts` without the axes that don't divide their dimensions, and those axes by position.

    A dimension of length 1 has nothing to split, so its axes are only left out.
    """
    even, uneven = list(layouts), {}
    for i, (layout, value) in enumerate(zip(layouts, values, strict=True)):
        if layout and any(dims := _undivided(layout, value.shape, sizes)):
            even[i] = layout.without(*sum(dims, ()))
            dims = tuple(axes if n > 1 else () for axes, n in zip(dims, value.shape, strict=True))
            if any(dims):
                uneven[i] = dims
    return even, uneven


def _undivided(layout: Layout, shape: tuple[int, ...], sizes: Sizes) -> Dims:
    each = zip(layout.dims, shape, strict=True)
    return tuple(axes if length % ways(axes, sizes) else () for axes, length in each)


def _specs_of_arguments(call: Call, options: Options) -> list[Any]:
    """The entry of `in_specs` for each argument. Those past the positional ones go to keywords."""
    (args, kwargs), specs = call.abstract, options.in_specs
    count = len(args)
    if type(specs) not in (tuple, list):
        specs = [specs] * count
    keywords = argument_names(call.fn, len(specs))[count:]
    if len(specs) < count or not kwargs.keys() >= set(keywords):
        raise JaxpipeError(
            f"in_specs has {len(specs)} entries, but the step got {count} positional arguments. "
            "Give one for each, with None for those to infer."
        )
    by_key = dict(zip([*range(count), *keywords], specs, strict=True))
    return [None if key in call.static_values else by_key.get(key) for key in call.keys]


def stated_specs(call: Call, options: Options) -> list[PartitionSpec | None]:
    """Each input's spec. Unlike its layout, that still has the mesh's axes of size 1."""
    specs = []
    for given, (name, tree) in zip(_specs_of_arguments(call, options), call.arguments, strict=True):
        specs += leaf_specs(given, tree, name, set())
    return specs


def requested_of_outputs(traced: Traced, options: Options) -> list[Layout | None]:
    """Each result's layout by its spec; else the one that the step pins it to."""
    program, sizes = traced.as_written, options.target.sizes
    result = traced.result_tree.unflatten([value.struct for value in program.outputs])
    specs, matched = options.out_specs, set[re.Pattern[str]]()
    by_position = type(specs) in (tuple, list) and type(result) in (tuple, list)
    if by_position and len(specs) == len(result):
        layouts = []
        for i, spec in enumerate(specs):
            layouts += resolve(spec, result[i], f"result[{i}]", options.target, matched)
    else:
        layouts = resolve(specs, result, "result", options.target, matched)
    _warn_of_unmatched(specs, matched, "out_specs")
    return [x or _pinned(program, v, sizes) for x, v in zip(layouts, program.outputs, strict=True)]


def _pinned(program: Program, value: Value, sizes: Sizes) -> Layout | None:
    """The layout of `value`, if it comes straight from a constraint on all of its dimensions."""
    op = program.producers.get(value)
    if not isinstance(op, Constraint):
        return None
    dims, stated = constrained_dims(op, sizes, None)
    return Layout(dims) if len(stated) == value.ndim else None


def _warn_of_unmatched(specs: Any, matched: set[re.Pattern[str]], option: str) -> None:
    unmatched = []
    for given in jax.tree.leaves(specs):
        if isinstance(given, Rules):
            unmatched += [pattern for pattern, _ in given.entries if pattern not in matched]
    for pattern in dict.fromkeys(unmatched):
        warn(
            f"The pattern {pattern.pattern!r} in {option} matches no leaf. "
            "Paths are written like layers/3/up/kernel."
        )
