"""Checks that any program must pass. A failure is a fault in jaxpipe, caught before anything runs.

What holds only after certain passes is checked in `passes/facts.py`.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from jaxpipe.errors import JaxpipeError
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.ops import Alias, Barrier, Cond, Constraint, Iteration, Layer, Scan, ShardMap, While
from jaxpipe.ir.printing import format_type
from jaxpipe.ir.program import Op, Program, Value


class BrokenProgram(JaxpipeError):
    """A check failed. `problem` continues a sentence that begins with the op's name."""

    def __init__(self, op: Op | None, problem: str) -> None:
        message = f"This is a bug in jaxpipe: {op.name if op else 'the program'} {problem}."
        super().__init__(message, where=op.tag.where if op else "")


def verify(program: Program) -> None:
    """Each value is defined once, before it is read, and has the type that its place calls for.

    The types of a primitive's results are JAX's to say, and are checked as the op is staged.
    """
    defined = set(program.inputs)
    for op in program.ops:
        if not defined.issuperset(op.inputs):
            raise BrokenProgram(op, "reads a value that is not defined before it")
        if not defined.isdisjoint(op.outputs):
            raise BrokenProgram(op, "defines a value a second time")
        defined.update(op.outputs)
        for body in op.bodies:
            body.once(verify, partial(verify, body))
        if type(op) is not Op:
            _check_types(op)
    if not defined.issuperset(program.outputs):
        raise BrokenProgram(None, "returns a value that is not defined")


def _check_types(op: Op) -> None:
    for what, found, expected in _agreements(op):
        if [value.type for value in found] != [value.type for value in expected]:
            types = [", ".join(map(format_type, values)) for values in (found, expected)]
            raise BrokenProgram(op, f"has {what} of the types ({types[0]}), not ({types[1]})")


def _agreements(op: Op) -> Iterator[tuple[str, Sequence[Value], Sequence[Value]]]:
    """Yields `(what, found, expected)` for each two lists of values whose types must be equal."""
    if isinstance(op, Alias | Barrier | Constraint):
        yield "results", op.outputs, op.inputs
    elif isinstance(op, Loop):
        sliced = [value.stacked(op.microbatches) for value in op.sliced_inputs]
        yield "operands", op.body_operands(), [*op.shared_inputs, *sliced]
        yield from _accumulators(op)
    elif isinstance(op, Iteration) and not isinstance(op, Layer):
        length = op.length if isinstance(op, Scan) else 0
        for body in op.bodies:
            consts, carries, slices = op.parts(body.inputs)
            yield "operands", op.inputs, [*consts, *carries, *(v.stacked(length) for v in slices)]
        carries, slices = op.body.outputs[: op.carries], op.body.outputs[op.carries :]
        yield "carries", carries, op.parts(op.inputs).carries
        yield "results", op.outputs, [*carries, *(value.stacked(length) for value in slices)]
        if isinstance(op, While):
            yield "a test", op.test.outputs, [Value((), np.dtype(bool))]
    elif not isinstance(op, ShardMap):  # That op's body has the shapes of one device's parts.
        for body in op.bodies:
            yield "operands", op.inputs[1:] if isinstance(op, Cond) else op.inputs, body.inputs
            yield "results", op.outputs, body.outputs


def _accumulators(loop: Loop) -> Iterator[tuple[str, Sequence[Value], Sequence[Value]]]:
    positions = loop.accumulator_of or range(len(loop.outputs))
    expected = [
        loop.reductions[i].accumulator(value, loop.microbatches)
        for i, value in zip(positions, loop.summands, strict=True)
    ]
    yield "accumulators", [loop.outputs[i] for i in positions], expected
