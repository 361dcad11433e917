"""What the user's specs, and the places where arrays are now, ask of a step's layouts."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jaxpipe.errors import JaxpipeError, warn
from jaxpipe.ir import loop as loops
from jaxpipe.ir.layout import Layout
from jaxpipe.ir.program import Program, Value
from jaxpipe.ir.rewrite import ancestors, free_values
from jaxpipe.ir.trace import LOOP
from jaxpipe.options import Options
from jaxpipe.sharding.propagate import pinned
from jaxpipe.sharding.specs import Rules, annotated, resolve
from jaxpipe.sharding.ties import stacked_operands
from jaxpipe.tracing import Call, Leaf, Traced


def asked_of_inputs(
    fn: Callable[..., Any], call: Call, current: Sequence[Layout | None], options: Options
) -> list[Layout | None]:
    """Each leaf's layout by its spec; else the one it has; else the one its model declares."""
    stages, arguments = options.stages, call.arguments(fn)
    count, specs = len(call.abstract[0]), options.in_specs
    if type(specs) not in (tuple, list):
        specs = [specs] * count
    elif len(specs) != count:
        raise JaxpipeError(
            f"in_specs has {len(specs)} entries, but the step got {count} positional arguments. "
            "Give one for each, with None for those to infer."
        )
    static = [position for position, _, _ in call.static]
    specs = [None if i in static else spec for i, spec in enumerate(specs)]
    matched: set[re.Pattern[str]] = set()
    stated, declared = [], []
    for spec, (name, tree) in zip([*specs, *[None] * len(arguments)], arguments, strict=False):
        stated += resolve(spec, tree, name, stages.sizes, matched)
        declared += annotated(tree, stages.sizes)
    _warn_of_unmatched(specs, matched, "in_specs")

    def merge(spec: Layout | None, now: Layout | None, box: Layout | None) -> Layout | None:
        if spec is None:
            return box if now in (None, box and Layout.replicated(len(box.dims))) else now
        if now is None or stages.axis in spec.sharded:
            return spec
        # A spec that is silent about the pipe axis leaves the array where it is on it.
        return now if now.without(stages.axis).dims == spec.dims else spec.on(now.stage)

    return list(map(merge, stated, current, declared))


def asked_of_outputs(traced: Traced, options: Options) -> list[Layout | None]:
    """Each result's layout by its spec; else the one that the step pins it to."""
    program, sizes = traced.program, options.stages.sizes
    result = traced.result_tree.unflatten([value.struct for value in program.outputs])
    specs, matched = options.out_specs, set[re.Pattern[str]]()
    by_position = type(specs) in (tuple, list) and type(result) in (tuple, list)
    if by_position and len(specs) == len(result):
        parts = [(spec, result[i], f"result[{i}]") for i, spec in enumerate(specs)]
    else:
        parts = [(specs, result, "result")]
    layouts = [x for part in parts for x in resolve(*part, sizes, matched)]
    _warn_of_unmatched(specs, matched, "out_specs")
    return [x or pinned(program, v, sizes) for x, v in zip(layouts, program.outputs, strict=True)]


def _warn_of_unmatched(specs: Any, matched: set[re.Pattern[str]], option: str) -> None:
    sets = [given for given in jax.tree.leaves(specs) if isinstance(given, Rules)]
    for pattern in dict.fromkeys(p for given in sets for p, _ in given.entries if p not in matched):
        warn(
            f"The pattern {pattern.pattern!r} in {option} matches no leaf. "
            "Paths are written like layers/3/up/kernel."
        )


def batch_inputs(
    program: Program,
    leaves: Sequence[Leaf],
    given: Sequence[Layout | None],
    successors: Mapping[int, int],
) -> list[Value]:
    """The inputs that hold the batch: those whose rows a loop splits.

    Without a loop it is a guess: of the arguments whose rows are sharded, one that isn't state,
    and has the fewest leaves.
    """
    if stacked := [value for loop in loops.loops(program) for value in stacked_operands(loop)]:
        rows = {value.shape[0] * value.shape[1] for value in stacked if value.ndim > 1}
        sources = set(
            free_values(ancestors([op for op in program.ops if op.name != LOOP], stacked))
        )
        return [v for v in program.inputs if v in sources and v.ndim and v.shape[0] in rows]
    sizes = Counter(leaf.argument for leaf in leaves)
    state = {leaves[i].argument for i in successors.values()}
    each = zip(leaves, given, strict=True)
    sharded = {leaf.argument for leaf, layout in each if layout and any(layout.dims[:1])}
    best = min(sharded, key=lambda n: (n in state, sizes[n], -n), default=None)
    return [v for v, leaf in zip(program.inputs, leaves, strict=True) if leaf.argument == best]


def warn_of_idle_axes(program: Program, given: Sequence[Layout | None], options: Options) -> None:
    """`program` is partitioned. One that only follows state, such as an EMA, has no axis to use."""
    stages, arrays = options.stages, zip(given, program.inputs, strict=True)
    follows = all(layout or not value.ndim for layout, value in arrays)
    if follows and options.in_specs is None and not loops.loops(program):
        return
    values = [*program.inputs, *(value for op in program.walk() for value in op.outputs)]
    layouts = {value.layout for value in values if value.layout}
    used = {axis for layout in layouts for axis in layout.sharded}
    if loops.loops(program) or any(layout.stage is not None for layout in layouts):
        used.add(stages.axis or "")
    for axis, size in stages.sizes.items():
        if size > 1 and axis not in used:
            way_out = "Name it in in_specs"
            if axis == stages.axis:
                way_out = "Call jaxpipe's value_and_grad or microbatched in the step"
            warn(
                f"The mesh axis {axis!r} shards nothing, so its {size} devices all do the same "
                f"work. {way_out}, or take it out of the mesh."
            )
