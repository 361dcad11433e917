"""Chooses the layout in which a value travels between ranks.

Under tensor parallelism all devices of a rank hold the same activations, and each would send them
whole over the slow links between nodes. Each can send a part instead, which the receivers gather
over their fast links. This is the scatter/gather of Narayanan et al., "Efficient Large-Scale
Language Model Training on GPU Clusters Using Megatron-LM", SC 2021.
"""

from dataclasses import replace

from jaxpipe.ir.layout import Layout, Sizes, ways
from jaxpipe.ir.program import Value
from jaxpipe.ir.sub_axes import whole_axis
from jaxpipe.target.links import Links

_WORTH_GATHERING = 2
"""A hand-off must get shorter by this many gathers' time, since part of it is hidden by a job."""


def travelling_layout(
    value: Value, layout: Layout, links: Links, pipe_axis: str, sizes: Sizes
) -> Layout:
    """`layout`, split further over each axis on which that makes the hand-off of `value` faster."""
    free = [x for x in sizes if sizes[x] > 1 and x not in (pipe_axis, *layout.sharded)]
    for axis in reversed(free):
        whole = value.nbytes / ways(layout.sharded, sizes)
        before, after = (
            links.seconds("ppermute", (pipe_axis,), whole / parts) for parts in (1, sizes[axis])
        )
        gather = links.seconds("all_gather", (whole_axis(axis),), whole / sizes[axis], sizes[axis])
        lengths = layout.local_shape(value.shape, sizes)
        dim = next((dim for dim, n in enumerate(lengths) if n % sizes[axis] == 0), None)
        if dim is not None and before - after > _WORTH_GATHERING * gather:
            dims = list(layout.dims)
            dims[dim] += (axis,)
            layout = replace(layout, dims=tuple(dims))
    return layout
