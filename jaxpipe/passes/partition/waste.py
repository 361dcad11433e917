"""Warning of mesh axes whose devices all do the same work."""

from jaxpipe.errors import warn
from jaxpipe.ir.layout import Sizes, ways
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.program import Program
from jaxpipe.ir.scopes import direction
from jaxpipe.ir.sub_axes import whole_axes
from jaxpipe.partitioner.inferred import Inferred, Requests
from jaxpipe.partitioner.manual import OwnIndex
from jaxpipe.passes.compilation import Compilation


def warn_of_idle_axes(partitioned: Program, compilation: Compilation) -> None:
    target, has_loop = compilation.target, bool(partitioned.find(Loop))
    arrays = zip(compilation.requested_inputs, partitioned.inputs, strict=True)
    all_placed = all(layout or not value.ndim for layout, value in arrays)
    scopes = (op.tag.scope for op in compilation.traced.program.walk() if op.is_expensive)
    trains = not has_loop and "backward" in map(direction, scopes)
    if trains and target.pipe_axis:
        warn(
            f"The step takes a plain gradient, so the {target.ranks} ranks of {target.pipe_axis!r} "
            "make no pipeline. Pass microbatches to parallelize, such as "
            f"microbatches={4 * target.ranks}."
        )
    if all_placed and compilation.options.in_specs is None and not has_loop:
        return  # The step only follows state, as an EMA does, and has no use for the axes.
    values = [*partitioned.inputs, *(value for op in partitioned.walk() for value in op.outputs)]
    layouts = {value.layout for value in values if value.layout}
    used = {axis for layout in layouts for axis in whole_axes(layout.sharded)}
    # A `shard_map` within another has no layouts. It takes its parts by the index along its axes.
    for op in partitioned.walk():
        if isinstance(op, OwnIndex):
            used.update(op.axes)
    if target.pipe_axis and (
        has_loop or trains or any(layout.rank is not None for layout in layouts)
    ):
        used.add(target.pipe_axis)
    for axis, size in target.sizes.items():
        if size > 1 and axis not in used:
            way_out = "Name it in in_specs"
            if axis == target.pipe_axis:
                way_out = "Pass microbatches to parallelize, to make it a pipeline"
            warn(
                f"The mesh axis {axis!r} shards nothing, so its {size} devices all do the same "
                f"work. {way_out}, or take it out of the mesh."
            )


def warn_of_small_microbatches(
    program: Program, requests: Requests, inferred: Inferred, sizes: Sizes
) -> None:
    """An axis that splits the batch can't split a micro-batch whose rows it doesn't divide."""
    given = [requests.given[value] for value in requests.batch if value in requests.given]
    by_rows = {axis for layout in given for axes in layout.dims[:1] for axis in axes}
    by_rows.discard(requests.pipe_axis or "")
    for loop in program.find(Loop):
        arrays = [value for value in loop.sliced_inputs if value.ndim]
        values = [*arrays, *(value for op in loop.body.ops for value in op.outputs)]
        activations = (value for value in values if value not in inferred.weights)
        used = {axis for value in activations for axis in inferred.layout(value).sharded}
        idle, shards = [axis for axis in sizes if axis in by_rows - used], ways(by_rows, sizes)
        if arrays and idle and (rows := arrays[0].shape[0]) % shards:
            warn(
                f"A micro-batch has {rows} rows, which the batch's {shards} shards don't divide, "
                f"so the devices along {' × '.join(map(repr, idle))} all do the same work. Use "
                f"fewer micro-batches or a larger batch, so that each has a multiple of {shards} "
                "rows.",
                loop.tag.where,
            )
