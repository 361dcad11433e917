"""The parts of a micro-batch loop's op.

Its operands are the seed of the backward pass, the micro-batches' coefficients, and one for each
input of its body: `whole` arrays that every micro-batch reads, then stacked ones. From the cut
on, each output of the body comes from a "result" op, which says in which job it is accumulated,
and `placement` gives the rank of each chunk. Once it is differentiated, its last `gradients`
results are gradients.
"""

from collections.abc import Callable, Mapping, Sequence

from jaxpipe.ir import evaluate
from jaxpipe.ir.program import Op, Program, Tag, Value
from jaxpipe.ir.rewrite import Builder, rewrite
from jaxpipe.ir.trace import LOOP


def length(loop: Op) -> int:
    return loop.inputs[1].shape[0]


def operands(loop: Op) -> dict[Value, Value]:
    """The operand behind each input of the body."""
    return dict(zip(loop.body.inputs, loop.inputs[2:], strict=True))


def whole_inputs(loop: Op) -> Sequence[Value]:
    return loop.body.inputs[: loop.params["whole"]]


def result_ops(loop: Op) -> list[Op]:
    return [loop.body.producers[value] for value in loop.body.outputs]


def result(value: Value, tag: Tag) -> Op:
    return Op("result", (value,), (value.fresh(),), evaluate.identity, {}, tag)


def chunk_of(op: Op) -> int:
    assert op.tag.chunk is not None, f"{op.name} in a micro-batch loop has no chunk"
    return op.tag.chunk


def rank_of(op: Op, loop: Op) -> int:
    """The rank that runs `op`, an op of the loop's body."""
    return loop.params["placement"][chunk_of(op)]


def loops(program: Program) -> list[Op]:
    return [op for op in program.ops if op.name == LOOP]


def rewrite_loops(program: Program, rule: Callable[[Builder, Op], Sequence[Value]]) -> Program:
    return rewrite(program, lambda builder, op: rule(builder, op) if op.name == LOOP else None)


def with_whole_inputs(loop: Op, body: Program, whole: Mapping[Value, Value]) -> Op:
    """`loop` with a new body, whose whole inputs are those keys of `whole` that it reads."""
    read = {value for op in body.ops for value in op.inputs}
    kept = {inner: outer for inner, outer in whole.items() if inner in read}
    stacked = {
        inner: outer
        for inner, outer in list(operands(loop).items())[loop.params["whole"] :]
        if inner in read
    }
    return Op(
        LOOP,
        (*loop.inputs[:2], *kept.values(), *stacked.values()),
        loop.outputs,
        loop.run,
        {**loop.params, "whole": len(kept)},
        loop.tag,
        (Program((*kept, *stacked), body.ops, body.outputs),),
        effect=loop.effect,
    )
