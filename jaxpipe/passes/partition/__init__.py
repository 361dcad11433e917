"""The partition pass: from global shapes to one device's, with every collective written out.

It needs ops and state with their ranks. `complete` adds the axes that split state at rest to the
layouts that the layout pass chose. `localize` then rewrites op by op, and reshards an operand
wherever it isn't in the layout that its op needs. The pass leaves every value with a layout, and
fills in `input_layouts`, `output_layouts` and `unruled`.
"""

from collections.abc import Sequence
from dataclasses import replace

from jaxpipe.errors import warn
from jaxpipe.ir.layout import Layout
from jaxpipe.ir.sub_axes import coarsened_layout
from jaxpipe.partitioner.complete import complete
from jaxpipe.partitioner.linearity import gradient_terms
from jaxpipe.partitioner.localize import localize
from jaxpipe.partitioner.scope import Context
from jaxpipe.passes.compilation import Compilation
from jaxpipe.passes.partition.waste import warn_of_idle_axes, warn_of_small_microbatches
from jaxpipe.passes.requests import requests_of


def run(compilation: Compilation) -> Compilation:
    program, target, requests = compilation.program, compilation.target, requests_of(compilation)
    assert compilation.layouts is not None
    inferred = complete(program, compilation.layouts, requests, target.sizes)
    ranks = zip(program.inputs, compilation.input_ranks, strict=True)
    inputs = [coarsened_layout(inferred.layout(value)).on(rank) for value, rank in ranks]
    # Only sharding makes partial sums inside a loop.
    terms = gradient_terms(program) if inferred.dims else ()
    context = Context(target.timer.links, target.pipe_axis, inferred, terms)
    local, outputs = localize(context, program, inputs, _output_targets(compilation, inputs))

    for name, op in context.unruled.items():
        warn(
            f"{name} has no sharding rule, so its operands are gathered and every device runs all "
            "of it. Give it one with register_rule.",
            op.tag.where,
        )
    warn_of_idle_axes(local, compilation)
    warn_of_small_microbatches(program, requests, inferred, target.sizes)
    return replace(
        compilation,
        program=local,
        layouts=inferred,
        input_layouts=inputs,
        output_layouts=outputs,
        unruled=list(context.unruled.values()),
    )


def _output_targets(
    compilation: Compilation, inputs: Sequence[Layout]
) -> list[Layout | int | None]:
    """For each output, its layout if the user or its successor decides that, and else its rank."""
    pipe_axis, successors = compilation.target.pipe_axis, compilation.successors
    targets: list[Layout | int | None] = []
    each = zip(compilation.requested_outputs, compilation.output_ranks, strict=True)
    for i, (spec, rank) in enumerate(each):
        fed_back = inputs[successors[i]] if i in successors else None
        if spec is None:
            targets.append(fed_back or rank)
        elif pipe_axis in spec.sharded:
            targets.append(spec)
        elif fed_back and spec.dims in (
            fed_back.without(pipe_axis).dims,
            fed_back.without(pipe_axis, *compilation.options.fsdp_axes).dims,
        ):
            targets.append(fed_back)
        else:
            targets.append(spec.on(fed_back.rank if fed_back else rank))
    return targets
