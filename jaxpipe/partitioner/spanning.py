"""Splits the spanning chunks of a loop over the ranks.

A head of [4096, 128256] that 4 ranks run together gets the pipe axis on its vocabulary. From the
weight and its gradient that spreads to the logits, but to no op of another chunk.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from jaxpipe.ir.layout import ways
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.ops import Scan
from jaxpipe.ir.program import Op, Program
from jaxpipe.partitioner.inferred import Inferred, all_values
from jaxpipe.partitioner.relations import step_relations
from jaxpipe.partitioner.spread import Spread, closing


def split_spanning_chunks(program: Program, inferred: Inferred, pipe: str | None) -> Inferred:
    """`inferred`, with the axis `pipe` on the dimensions that the span pass has chosen."""
    loops = [loop for loop in program.find(Loop) if loop.split_lengths]
    if not (pipe and loops):
        return inferred
    ops = spanning_ops(program)
    relations = [relation for relation in step_relations(program, {}) if relation.op in ops]
    spread = Spread(inferred.sizes, inferred.weights, relations)
    spread.dims = dict(inferred.dims)
    for loop in loops:
        lengths: dict[int | None, int] = dict(zip(loop.spanning, loop.split_lengths, strict=True))
        seeds = [(value, op) for value in loop.shared_inputs for op in loop.body.consumers[value]]
        seeds += [(op.outputs[0], op) for op in loop.results[loop.first_gradient :]]
        for value, op in seeds:
            dims = list(spread.dims.get(value, ((),) * value.ndim))
            found = [dim for dim, n in enumerate(value.shape) if n == lengths.get(op.tag.chunk)]
            if found and not any(pipe in axes for axes in dims):
                # It goes before the batch's axes, so that FSDP can gather those alone.
                axes = sorted((*dims[found[-1]], pipe), key=lambda x: x in inferred.batch_axes)
                dims[found[-1]] = tuple(axes)
                if lengths[op.tag.chunk] % ways(axes, spread.sizes) == 0:
                    spread.dims[value] = tuple(dims)
    spread.run(relations, {pipe}, closing(value for loop in loops for value in loop.body.inputs))
    return replace(inferred, dims=spread.sharded(), known=inferred.known or all_values(program))


def spanning_ops(program: Program) -> set[Op]:
    """The ops in loops that may use the pipe axis."""
    found: set[Op] = set()
    for loop in program.find(Loop):
        found.update(_with_scanned(op for op in loop.body.ops if op.tag.chunk in loop.spanning))
    return found


def _with_scanned(ops: Iterable[Op]) -> Iterator[Op]:
    """`ops`, and the ops in the bodies of those that are scans."""
    for op in ops:
        yield op
        if isinstance(op, Scan):
            yield from _with_scanned(op.body.ops)
