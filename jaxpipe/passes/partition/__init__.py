"""The partition pass: from global shapes to one device's, with every collective written out.

It needs ops and state with their ranks. The partitioner's `propagate` first infers a layout for
every value from the few that the user gave. `localize` then rewrites op by op, and reshards an
operand wherever it isn't in the layout that its op needs. If that puts reshards into a loop that
could be made once, it runs a second time. So it does if `refine` finds cheaper places for
reshards. The pass leaves every value with a layout, and fills in `input_layouts`, `output_layouts`,
`unruled` and `takes_room`.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from jaxpipe.errors import warn
from jaxpipe.ir.layout import Layout
from jaxpipe.ir.parts import coarsened_layout
from jaxpipe.ir.program import Program
from jaxpipe.partitioner.costs import improves
from jaxpipe.partitioner.hoisting import Room, hoist_reshards
from jaxpipe.partitioner.linearity import gradient_terms
from jaxpipe.partitioner.localize import localize
from jaxpipe.partitioner.propagate import Inferred, Requests, propagate
from jaxpipe.partitioner.refine import alternatives
from jaxpipe.partitioner.scope import Context
from jaxpipe.passes.batch import batch_inputs
from jaxpipe.passes.compilation import Compilation
from jaxpipe.passes.partition.waste import warn_of_idle_axes, warn_of_small_microbatches


def run(compilation: Compilation) -> Compilation:
    program, target = compilation.program, compilation.target
    requests = _requests(compilation)
    inferred = propagate(program, requests, target.sizes)
    first = _localize(compilation, inferred)
    resharded = first.context.resharded
    better = hoist_reshards(program, inferred, resharded, compilation.room)
    found = _localize(compilation, better) if better else first
    others = alternatives(program, found.program, found.context, target.timer)
    tries = (_localize(compilation, each) for each in others)
    cheaper = (each for each in tries if improves(each.program, found.program, target.timer))
    program, inputs, outputs, context = next(cheaper, found)

    for name, op in context.unruled.items():
        warn(
            f"{name} has no sharding rule, so its operands are gathered and every device runs all "
            "of it. Give it one with register_rule.",
            op.tag.where,
        )
    warn_of_idle_axes(program, compilation)
    warn_of_small_microbatches(compilation.program, requests, inferred, target.sizes)
    return replace(
        compilation,
        program=program,
        input_layouts=inputs,
        output_layouts=outputs,
        unruled=list(context.unruled.values()),
        takes_room=bool(better or (requests.fsdp_axes and requests.gathers_once)),
    )


class _Localized(NamedTuple):
    program: Program
    inputs: list[Layout]
    outputs: list[Layout]
    context: Context


def _localize(compilation: Compilation, inferred: Inferred) -> _Localized:
    program, target = compilation.program, compilation.target
    ranks = zip(program.inputs, compilation.input_ranks, strict=True)
    inputs = [coarsened_layout(inferred.layout(value)).on(rank) for value, rank in ranks]
    # Only sharding makes partial sums inside a loop.
    terms = gradient_terms(program) if inferred.dims else ()
    context = Context(target.timer.links, target.pipe_axis, inferred, terms)
    program, outputs = localize(context, program, inputs, _output_targets(compilation, inputs))
    return _Localized(program, inputs, outputs, context)


def _requests(compilation: Compilation) -> Requests:
    program, target, options = compilation.program, compilation.target, compilation.options
    layouts = *compilation.requested_outputs, *compilation.requested_inputs
    known = zip((*program.outputs, *program.inputs), layouts, strict=True)
    return Requests(
        given={value: layout for value, layout in known if layout},
        successors={i: program.inputs[j] for i, j in compilation.successors.items()},
        batch=batch_inputs(compilation),
        split_at_rest=compilation.split_at_rest,
        pipe_axis=target.pipe_axis,
        zero_axes=options.zero_axes,
        fsdp_axes=options.fsdp_axes,
        gathers_once=compilation.room is Room.ALL,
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
