"""Tools for ops with bodies: following values through them, and changing their operands.

Take `h, ys = scan(lambda h, x: (h @ w + x, h), h0, xs)`. Its operands `w`, `h0` and `xs` become the
body's inputs, and the body's outputs become the results. The first output is also the next step's
`h`. `links` lists these pairs.

That last pair makes a cycle. If `xs` comes from the batch and `h0` doesn't, one pass over the body
finds that `ys` doesn't either, which is wrong from the second step on. So whatever is worked out
about a loop is repeated until it stops changing for the carries. `fixed_point` does that.

An op that is rebuilt here keeps its class, and any fields that the class adds.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress
from typing import Any, TypeVar

from jax.sharding import PartitionSpec

from jaxpipe.ir.ops import Cond, Iteration, Scan, ShardMap, While
from jaxpipe.ir.partitioned import Partitioned
from jaxpipe.ir.program import AnyOp, Op, Program, Value

Known = TypeVar("Known")
Found = TypeVar("Found")

Numbered = Sequence[tuple[int, Value]]
"""New operands or results, each with the position of the old one whose part it plays."""

NEW_CONSTANT = -1
"""The position to give an operand that is new, and the same for all steps and devices."""


def fixed_point(
    start: Sequence[Known],
    step: Callable[[list[Known]], tuple[Sequence[Known], Found]],
    join: Callable[[Known, Known], Known],
) -> tuple[list[Known], Found]:
    """What holds of a loop's carries in every step, and what `step` finds for those carries.

    Args:
      start: What holds of each carry before the loop.
      step: Takes that through the body once. Returns what holds then, and anything else it finds.
      join: What holds of a carry both before and after. It must move only one way, as `max` does.
    """
    carries = list(start)
    while True:
        after, found = step(carries)
        joined = [join(old, new) for old, new in zip(carries, after, strict=True)]
        if joined == carries:
            return carries, found
        carries = joined


def is_test(op: Op, body: Program) -> bool:
    """Whether `body` is a while loop's test, whose output is no result of the op."""
    return isinstance(op, While) and body is op.test


def carries_of(op: Op) -> Sequence[Value]:
    """The inputs of a loop's step that the step before it returns. Other ops have none."""
    return op.parts(op.body.inputs).carries if isinstance(op, Iteration) else ()


def carried(op: Op) -> list[tuple[Value, Value]]:
    """Each carry as it enters a step, and as it leaves it."""
    return list(zip(carries_of(op), op.body.outputs, strict=False))


def uncarried_operands(op: Op, body: Program) -> dict[Value, Value]:
    """The operand behind each input of `body` that is not a carry."""
    pairs = list(zip(body.inputs, op.body_operands(), strict=True))
    if isinstance(op, Iteration):
        consts, _, stacked = op.parts(pairs)
        return dict([*consts, *stacked])
    return dict(pairs)


def stacked_results(scan: Scan) -> dict[Value, Value]:
    """For each result that is a stack, the output of the body that fills it."""
    return dict(zip(scan.outputs[scan.carries :], scan.body.outputs[scan.carries :], strict=True))


def links(
    op: Op, link: Callable[[Value, Value], Found], inside: Callable[[Program], Iterable[Found]]
) -> Iterator[Found]:
    """`link(source, target)` for each value that enters a body, leaves one, or is carried.

    They come in the order in which the values flow, with `inside(body)` in its place among them.
    One of the two values may be a stack of the other.
    """
    for body in op.bodies:
        yield from map(link, op.body_operands(), body.inputs)
        yield from inside(body)
        if not is_test(op, body):
            yield from map(link, body.outputs, op.outputs)
    for start, end in carried(op):
        yield link(end, start)


def inputs_read(bodies: Sequence[Program]) -> list[bool]:
    """For each position among the inputs of an op's `bodies`, whether any of them reads it."""
    flags = ([value in body.used for value in body.inputs] for body in bodies)
    return [any(column) for column in zip(*flags, strict=True)]


def rebuilt(op: AnyOp, bodies: Sequence[Program], operands: Numbered, results: Numbered) -> AnyOp:
    """`op` with other bodies, which take `operands` and give `results`. A cond keeps its index."""
    index = op.inputs[:1] if isinstance(op, Cond) else ()
    changes: dict[str, Any] = {
        "inputs": (*index, *(value for _, value in operands)),
        "outputs": tuple(value for _, value in results),
    }
    if isinstance(op, Iteration):
        changes["consts"] = sum(i < op.consts for i, _ in operands)
        changes["carries"] = sum(i < op.carries for i, _ in results)
    elif isinstance(op, ShardMap):
        ins = tuple(PartitionSpec() if i == NEW_CONSTANT else op.in_specs[i] for i, _ in operands)
        outs = tuple(op.out_specs[i] for i, _ in results)
        changes["params"] = {**op.params, "jaxpr": None, "in_specs": ins, "out_specs": outs}
    elif isinstance(op, Partitioned):  # Its rule and its callback are for the function that it was.
        changes["params"] = op.without_rule().params
    return op.with_bodies(*bodies, **changes)


def restricted(
    op: AnyOp, ops: Sequence[Sequence[Op]], operands: Sequence[bool], results: Sequence[bool]
) -> AnyOp:
    """`op` with `ops` in each body, and only the operands and results whose flags are true."""
    bodies = []
    for body, own in zip(op.bodies, ops, strict=True):
        outputs = body.outputs if is_test(op, body) else tuple(compress(body.outputs, results))
        bodies.append(Program(tuple(compress(body.inputs, operands)), tuple(own), outputs))
    kept = list(compress(enumerate(op.body_operands()), operands))
    return rebuilt(op, bodies, kept, list(compress(enumerate(op.outputs), results)))
