"""The hoist pass: moves what is the same for every micro-batch to before its loop.

It needs loops with their backward ops, since differentiating is what adds such work: a transposed
or cast weight, for example. It leaves them in the same form.
"""

from collections.abc import Sequence

from jaxpipe.ir.invariants import without_barriers_on_weights, worth_moving
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.rewrite import Builder, ancestors, prune, rewrite_each
from jaxpipe.passes.compilation import Compilation


def run(compilation: Compilation) -> Compilation:
    return compilation.with_program(prune(rewrite_each(compilation.program, Loop, _hoist)))


def _hoist(builder: Builder, loop: Loop) -> Sequence[Value]:
    shared = loop.shared_inputs
    body = without_barriers_on_weights(loop.body, shared)
    chosen = worth_moving(_within_chunks(body), shared, ())
    outside = loop.operands
    for op in ancestors(body.ops, (), also=chosen):
        copies = builder.copy(op, [outside[value] for value in op.inputs])
        outside.update(zip(op.outputs, copies, strict=True))
    moved = [*shared, *(value for op in body.ops if op in chosen for value in op.outputs)]
    body = prune(body.with_ops([op for op in body.ops if op not in chosen]))
    return builder.add(loop.with_shared_inputs(body, {value: outside[value] for value in moved}))


def _within_chunks(body: Program) -> list[Op]:
    """The ops whose results only their own chunk reads.

    A linear loss has a constant cotangent, which the chunk before it reads. Moved out of the loop,
    that cotangent would connect two ranks' weights, and they would have to live together.
    """
    readers = body.consumers
    return [
        op
        for op in body.ops
        if all(other.tag.chunk == op.tag.chunk for v in op.outputs for other in readers[v])
    ]
