"""A program as propagation sees it: groups of values whose dimensions are split alike."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from jaxpipe.ir import loop as loops
from jaxpipe.ir.costs import is_expensive
from jaxpipe.ir.evaluate import scan_parts
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.trace import LOOP
from jaxpipe.sharding.rule import Factor, Factors
from jaxpipe.sharding.rules import rule_for


@dataclass(frozen=True, eq=False)
class Tie:
    """Values with a label on each dimension, as in a `Rule`.

    Attributes:
      lengths: For each label, the number that the count of its parts must divide.
      op: The op behind the tie, or None for one between a step's result and its argument.
      outer: Whether the op is one of the step's own, not in a body or at the edge of one.
    """

    operands: Sequence[tuple[Value, Factors]]
    results: Sequence[tuple[Value, Factors]]
    lengths: Mapping[Factor, int]
    op: Op | None
    outer: bool = False

    @property
    def is_light(self) -> bool:
        """Whether the results are still the operands, in another form."""
        return self.op is None or bool(self.op.bodies) or not is_expensive(self.op)


def alike(source: Value, target: Value, op: Op | None, outer: bool = False) -> Tie:
    """Ties the last dimensions of two values. One may have a leading axis more."""
    shared = min(source.ndim, target.ndim)
    shorter = source if source.ndim == shared else target

    def labelled(value: Value) -> list[tuple[Value, Factors]]:
        return [(value, (None,) * (value.ndim - shared) + tuple(range(shared)))]

    return Tie(labelled(source), labelled(target), dict(enumerate(shorter.shape)), op, outer)


def find_ties(program: Program, outer: bool = True) -> Iterator[Tie]:
    """The ties of `program` and its bodies, in the order that the ops run."""
    batches = {value for loop in loops.loops(program) for value in stacked_operands(loop)}
    for op in program.ops:
        if op.name == LOOP:
            yield from _loop_ties(program, op)
        elif op.name in ("scan", "while", "cond"):
            yield from _control_ties(op)
        elif op.name in ("optimization_barrier", "result", "sharding_constraint"):
            yield from (alike(*pair, op, outer) for pair in zip(op.inputs, op.outputs, strict=True))
        elif op.name in ("deal", "collect"):
            for pair in ((a, b) for a in op.inputs for b in op.outputs):
                labels = (None, *range(1, pair[0].ndim))
                lengths: dict[Factor, int] = dict(enumerate(pair[0].shape))
                yield Tie([(pair[0], labels)], [(pair[1], labels)], lengths, op, outer)
        elif op.name == "reshape" and op.outputs[0] in batches:
            continue  # The batch's rows are tied to a micro-batch's, not to their count.
        elif any(value.ndim for value in (*op.inputs, *op.outputs)) and (rule := rule_for(op)):
            operands = list(zip(op.inputs, rule.operands, strict=True))
            results = list(zip(op.outputs, rule.results, strict=True))
            yield Tie(operands, results, rule.lengths(op), op, outer)


def stacked_operands(loop: Op) -> Sequence[Value]:
    return loop.inputs[2 + loop.params["whole"] :]


def _loop_ties(program: Program, loop: Op) -> Iterator[Tie]:
    for inner, operand in loops.operands(loop).items():
        source = program.producers.get(operand)
        if operand.ndim > inner.ndim and source and source.name == "reshape":
            batch = source.inputs[0]
            if batch.shape[1:] == inner.shape[1:]:
                labels = tuple(range(inner.ndim))
                yield Tie([(batch, labels)], [(inner, labels)], dict(enumerate(inner.shape)), loop)
        yield alike(operand, inner, loop)
    yield from find_ties(loop.body, outer=False)
    yield from (alike(*pair, loop) for pair in zip(loop.body.outputs, loop.outputs, strict=True))


def _control_ties(op: Op) -> Iterator[Tie]:
    operands = op.inputs[1:] if op.name == "cond" else op.inputs
    for body in op.bodies:
        yield from (alike(*pair, op) for pair in zip(operands, body.inputs, strict=True))
        yield from find_ties(body, outer=False)
        if op.name == "cond" or body is op.body:
            yield from (alike(*pair, op) for pair in zip(body.outputs, op.outputs, strict=True))
    if op.name != "cond":
        carries = scan_parts(op, op.body.inputs)[1]
        yield from (alike(*pair, op) for pair in zip(op.body.outputs, carries, strict=False))
