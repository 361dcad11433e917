"""Lists which dimensions of a program's values are split alike.

For `y = x @ w` the relation is that of `einsum("ij,jk->ik")`: an axis on the rows of `x` belongs on
the rows of `y` too. A scan's operand and its body's input are related in the same way.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from jaxpipe.ir.control import links
from jaxpipe.ir.layout import Axes, Dims
from jaxpipe.ir.loop import Loop, Result
from jaxpipe.ir.ops import (
    Barrier,
    Cond,
    Constraint,
    Iteration,
    JoinStack,
    Rolled,
    SplitStack,
    XlaCall,
)
from jaxpipe.ir.partitioned import Partitioned
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.sharding.rule import Factor, Factors, Rule
from jaxpipe.sharding.rules import rule_for


@dataclass(frozen=True, eq=False)
class Relation:
    """Values with a label on each dimension, as in a `Rule`.

    Attributes:
      lengths: For each label, the number that the count of its parts must divide.
      op: The op behind the relation, or None for one between a step's result and its argument.
      outer: Whether the op is one of the step's own, not in a body or at the edge of one.
      rule: The op's sharding rule, if the relation comes from one.
    """

    operands: Sequence[tuple[Value, Factors]]
    results: Sequence[tuple[Value, Factors]]
    lengths: Mapping[Factor, int]
    op: Op | None
    outer: bool = False
    rule: Rule | None = None

    @property
    def values(self) -> list[Value]:
        return [value for value, _ in (*self.operands, *self.results)]

    def agrees(self, dims: Mapping[Value, Dims]) -> bool:
        """Whether one split of the op gives all its values the layouts that `dims` has for them."""
        split: dict[Factor | None, Axes] = {None: ()}
        for value, factors in (*self.operands, *self.results):
            for factor, axes in zip(factors, dims.get(value) or [()] * value.ndim, strict=False):
                if split.setdefault(factor, axes) != axes:
                    return False
        used = sum(split.values(), ())
        return len(set(used)) == len(used)

    @property
    def is_cheap(self) -> bool:
        """Whether the op is cheap, so that its results are still its operands in another form."""
        op = self.op
        if op is None or (op.bodies and not isinstance(op, Partitioned)):
            return True
        return not op.is_expensive


def alike(source: Value, target: Value, op: Op | None, outer: bool = False) -> Relation:
    """Relates the last dimensions of two values. One may have a leading axis more."""
    shared = min(source.ndim, target.ndim)
    shorter = source if source.ndim == shared else target

    def labelled(value: Value) -> list[tuple[Value, Factors]]:
        return [(value, (None,) * (value.ndim - shared) + tuple(range(shared)))]

    return Relation(labelled(source), labelled(target), dict(enumerate(shorter.shape)), op, outer)


def step_relations(program: Program, successors: Mapping[int, Value]) -> list[Relation]:
    """A step's relations, each once, with those between its results and its next arguments."""
    own = program.once(step_relations, lambda: list(dict.fromkeys(find_relations(program))))
    fed_back = [alike(program.outputs[i], value, None, True) for i, value in successors.items()]
    return own + fed_back


def find_relations(program: Program, outer: bool = True) -> Iterator[Relation]:
    """The relations of `program` and its bodies, in the order that the ops run."""
    batches = {value for loop in program.find(Loop) for value in loop.stacked_operands}
    for op in program.ops:
        if isinstance(op, Loop):
            yield from _loop_relations(program, op)
        elif isinstance(op, Iteration | Cond | XlaCall):
            # The optimizer's ops are the step's own, even if those of all layers are rolled.
            is_own = outer and isinstance(op, Rolled) and not op.carries
            inside = partial(_relations_inside, outer=is_own)
            yield from links(op, partial(alike, op=op, outer=is_own), inside)
        elif isinstance(op, Barrier | Result | Constraint):
            yield from (alike(*pair, op, outer) for pair in zip(op.inputs, op.outputs, strict=True))
        elif isinstance(op, SplitStack | JoinStack):
            for pair in ((a, b) for a in op.inputs for b in op.outputs):
                labels = (None, *range(1, pair[0].ndim))
                lengths: dict[Factor, int] = dict(enumerate(pair[0].shape))
                yield Relation([(pair[0], labels)], [(pair[1], labels)], lengths, op, outer)
        elif op.name == "reshape" and op.outputs[0] in batches:
            continue  # The batch's rows are related to a micro-batch's, not to their count.
        elif any(value.ndim for value in (*op.inputs, *op.outputs)) and (rule := rule_for(op)):
            operands = list(zip(op.inputs, rule.operands, strict=True))
            results = list(zip(op.outputs, rule.results, strict=True))
            yield Relation(operands, results, rule.lengths(op), op, outer, rule)


def _loop_relations(program: Program, loop: Loop) -> Iterator[Relation]:
    """Relates a loop's operands and results to its body's, and the batch to a micro-batch."""
    for inner, operand in loop.operands.items():
        source = program.producers.get(operand)
        if operand.ndim > inner.ndim and source and source.name == "reshape":
            batch = source.inputs[0]
            if batch.shape[1:] == inner.shape[1:]:
                labels = tuple(range(inner.ndim))
                yield Relation(
                    [(batch, labels)], [(inner, labels)], dict(enumerate(inner.shape)), loop
                )
        yield alike(operand, inner, loop)
    yield from find_relations(loop.body, outer=False)
    yield from (alike(*pair, loop) for pair in zip(loop.summands, loop.outputs, strict=True))


def _relations_inside(body: Program, outer: bool) -> list[Relation]:
    return body.once((find_relations, outer), lambda: list(find_relations(body, outer)))
