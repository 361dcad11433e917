"""Tells which of a step's inputs hold the batch.

A micro-batch loop shows that: the batch is what it takes slices of. Without a loop there are only
the specs to go by. In `step(params, tokens)` with `P("data")` on both, as for FSDP, `tokens` is the
batch, because `params` is fed back and has more leaves. A wrong guess costs only speed.

A plain step has to know its batch before it can have a loop. `microbatching/batch.py` finds that.
"""

from collections import Counter
from collections.abc import Collection

from jaxpipe.ir.loop import Loop
from jaxpipe.ir.program import Value
from jaxpipe.ir.rewrite import inputs_behind
from jaxpipe.passes.compilation import Compilation


def batch_inputs(compilation: Compilation) -> list[Value]:
    """The inputs whose rows a loop splits, or without a loop the likeliest ones."""
    program = compilation.program
    if compilation.batch:
        return list(compilation.batch)
    if stacked := [value for loop in program.find(Loop) for value in loop.stacked_operands]:
        rows = {value.shape[0] * value.shape[1] for value in stacked if value.ndim > 1}
        sources = inputs_behind([op for op in program.ops if not isinstance(op, Loop)], stacked)
        return [v for v in program.inputs if v in sources and v.ndim and v.shape[0] in rows]

    # Floats count if their rows are sharded. Integers, such as tokens, count however they are.
    sharded, widths = set(), {value.shape[-1] for value in program.inputs if value.ndim > 1}
    for i, layout in enumerate(compilation.requested_inputs):
        value = program.inputs[i]
        if value.is_inexact and value.ndim == 1 and value.size in widths:
            continue  # It is a bias or a scale.
        if layout and any(layout.dims[:1] if value.is_inexact else layout.dims):
            sharded.add(compilation.traced.leaves[i].argument)
    return likeliest_batch(compilation, sharded)


def state_arguments(compilation: Compilation) -> set[int]:
    """The positions of the arguments of which some leaf is fed back."""
    return {compilation.traced.leaves[i].argument for i in compilation.successors.values()}


def likeliest_batch(compilation: Compilation, arguments: Collection[int]) -> list[Value]:
    """The leaves of one of `arguments`: at best not state, then with few leaves, then late."""
    leaves, state = compilation.traced.leaves, state_arguments(compilation)
    sizes = Counter(leaf.argument for leaf in leaves)
    best = min(arguments, key=lambda n: (n in state, sizes[n], -n), default=None)
    each = zip(compilation.program.inputs, leaves, strict=True)
    return [value for value, leaf in each if leaf.argument == best]
