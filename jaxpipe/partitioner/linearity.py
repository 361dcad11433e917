"""Decides when a partial sum may be multiplied or divided before it is reduced.

Over the reals it always may. With floats, `(3 + 0) / 0` is infinite, but `3 / 0 + 0 / 0` is a NaN,
and a later `minimum` or `exp` can turn the first into an ordinary number. Large terms that cancel
can also overflow once they are scaled. So the other operand must be a literal that can only shrink
them.

A term of a weight's gradient in a micro-batch loop is no exception: the slope of `sqrt` at 0 is
infinite, and clipping makes an ordinary update of that. But reducing it there sends the weight's
size for every micro-batch, so `multipliers` looks harder for a reason why it may stay partial.
"""

import operator
from collections.abc import Collection, Iterable, Sequence
from functools import partial

from jaxpipe.ir.analysis import literal
from jaxpipe.ir.control import carries_of, fixed_point
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.ops import Alias, Barrier, Cond, Constraint, Scan, XlaCall
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.rewrite import select
from jaxpipe.partitioner.multipliers import Multipliers
from jaxpipe.sharding.rule import Rule
from jaxpipe.sharding.rules import rule_for
from jaxpipe.sharding.rules.common import Groups


def exact_groups(rule: Rule, op: Op, program: Program, gradients: Collection[Value]) -> Groups:
    """Those of `rule.linear` in which `op`, an op of `program`, may take partial sums."""
    if all(value in gradients for value in op.outputs):
        return rule.linear

    def is_safe(factor: Value) -> bool:
        if not factor.is_inexact:
            return True
        if (number := literal(program, factor)) is None:
            return False
        return bool(abs(number) >= 1 if op.name == "div" else abs(number) <= 1)

    return tuple(
        group
        for group in rule.linear
        if all(is_safe(value) for i, value in enumerate(op.inputs) if i not in group)
    )


def gradient_terms(program: Program) -> set[Value]:
    """The values in loops that only linear ops read, all the way to the weights' gradients.

    The result of an op whose multipliers aren't safe is left out, so that its operands are reduced.
    """
    unsafe = {value for op in unsafe_scalings(program) for value in op.outputs}
    return _loops_terms(program) - unsafe


def unsafe_scalings(program: Program) -> set[Op]:
    """The linear ops on the way to a loop's gradients that have a factor which may be infinite."""
    terms, multipliers, found = _loops_terms(program), Multipliers(program), set()
    for op in multipliers.ops:
        if op.bodies or terms.isdisjoint(op.outputs) or (rule := rule_for(op)) is None:
            continue
        if rule.linear and not any(multipliers.are_safe(op, group, True) for group in rule.linear):
            found.add(op)
    return found


def _loops_terms(program: Program) -> set[Value]:
    found: set[Value] = set()
    for loop in program.find(Loop):
        gradients = loop.body.outputs[loop.first_gradient :]
        found |= loop.body.once((_terms, gradients), partial(_terms, loop.body, gradients))
    return found


def _terms(program: Program, gradients: Iterable[Value]) -> set[Value]:
    """The values of `program` and its bodies that are terms only of the outputs `gradients`."""
    found = set(gradients)
    spoiled = set(program.outputs) - found
    for op in reversed(program.ops):
        found -= spoiled.intersection(op.outputs)
        linear: Collection[int] = ()
        if isinstance(op, Scan | Cond | XlaCall):
            are_terms = [value not in spoiled for value in op.outputs]
            key = _terms_inside, op.bodies, *op.attributes().values(), *are_terms
            inner = op.body.once(key, partial(_terms_inside, op, are_terms))
            found |= inner
            passed = enumerate(zip(*(body.inputs for body in op.bodies), strict=True))
            first = len(op.inputs) - len(op.body.inputs)
            linear = [first + i for i, same in passed if inner.issuperset(same)]
        elif isinstance(op, Alias | Barrier | Constraint):
            linear = [i for i, value in enumerate(op.outputs) if value in found]
        elif found.issuperset(op.outputs) and (rule := rule_for(op)):
            linear = {i for group in rule.linear for i in group}
        for i, value in enumerate(op.inputs):
            if i in linear:
                found.add(value)
            else:
                spoiled.add(value)
    return found - spoiled


def _terms_inside(op: Scan | Cond | XlaCall, are_terms: Sequence[bool]) -> set[Value]:
    """The terms in the bodies of `op`, given which of its results are terms."""
    count = op.carries if isinstance(op, Scan) else 0

    def step(carries: list[bool]) -> tuple[list[bool], set[Value]]:
        """A carry is a term only if the next step takes it as one too."""
        found: set[Value] = set()
        for body in op.bodies:
            found |= _terms(body, select(body.outputs, [*carries, *are_terms[count:]]))
        return [value in found for value in carries_of(op)], found

    return fixed_point(are_terms[:count], step, operator.and_)[1]
