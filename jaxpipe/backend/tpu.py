"""Keeping the TPU's compiler from fusing work into the products of a backward job.

A product there can compute its operands as it goes. For an operand that is read from a stash or
computed again, that slows the product by half, which is more than a pass over memory would take.
"""

from collections.abc import Sequence
from functools import partial

from jaxpipe.ir.loop import Pipeline
from jaxpipe.ir.ops import Barrier, Scan
from jaxpipe.ir.program import Op, Program, Role, Value
from jaxpipe.ir.rewrite import Builder, substitute
from jaxpipe.ir.traits import Trait

SMALLEST_KEPT_APART = 2**20
"""Bytes. A smaller operand is left to the compiler."""


def adapt_to_tpus(program: Program) -> Program:
    """Puts a barrier on each large elementwise operand of a backward product in a pipeline."""

    def adapt(loop: Pipeline) -> Op:
        backward = [op for op in loop.body.ops if op.tag.role is not Role.FORWARD]
        return loop.with_bodies(_with_barriers(loop.body, backward))

    return program.replacing(Pipeline, adapt)


def _with_barriers(program: Program, backward: Sequence[Op]) -> Program:
    """All readers in a job get an operand from behind its barrier, so it is computed once."""
    own = set(backward)
    products = (op for op in backward if op.has(Trait.PRODUCT))
    held = {_computed(program, value, op) for op in products for value in op.inputs}
    builder, behind = Builder(), dict[tuple[Role, int | None], dict[Value, Value]]()
    for op in program.ops:
        new = behind.setdefault((op.tag.role, op.tag.chunk), {})
        if op in own and isinstance(op, Scan):
            inside = partial(_with_barriers, op.body, op.body.ops)
            op = op.with_bodies(op.body.once(_with_barriers, inside))
        builder.add(substitute(op, new))
        for value in (value for value in op.outputs if value in held):
            [new[value]] = builder.add(Barrier.on([value], op.tag))
    return builder.program(program.inputs, program.outputs)


def _computed(program: Program, value: Value, product: Op) -> Value | None:
    """What `value` is a view or a cast of, if the job of `product` computes that elementwise."""
    op = program.producers.get(value)
    if op is None or (op.tag.role, op.tag.chunk) != (product.tag.role, product.tag.chunk):
        return None
    is_cast = op.name == "convert_element_type"
    if op.has(Trait.VIEW) or is_cast:
        source = _computed(program, op.inputs[0], product)
        return value if source and is_cast else source
    return value if op.has(Trait.ELEMENTWISE) and value.nbytes >= SMALLEST_KEPT_APART else None
