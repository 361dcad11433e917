"""Finds what the ops that read a value need of it, by one walk from the results to the inputs.

The product in `sin(position * frequency)` could run in 16 bits, for all that its operands say. But
the sine depends on the last digits of its angle, so the product stays in float32.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from jaxpipe.ir.ops import Cond, CustomDerivative, Iteration
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.precision import policy as lists
from jaxpipe.precision.policy import Policy


@dataclass(frozen=True)
class Need:
    """What becomes of a value.

    Attributes:
      wide: It serves only sensitive ops, as the terms of a sum or the logits of a softmax do.
      exact: Something depends on its last digits, as a sine does on those of its angle.
      product: A matmul or a convolution comes after it, so it is no part of the loss.
    """

    wide: bool = False
    exact: bool = False
    product: bool = False


UNREAD = Need(wide=True)
"""The need that changes no other when merged with it."""


def merge(needs: Iterable[Need]) -> Need:
    needs = list(needs)
    return Need(
        wide=all(need.wide for need in needs),
        exact=any(need.exact for need in needs),
        product=any(need.product for need in needs),
    )


def find_needs(program: Program, results: Sequence[Need], policy: Policy) -> dict[Value, Need]:
    """The need of every value in `program`, given those of its results."""
    needs = dict.fromkeys((*program.inputs, *program.producers), UNREAD)

    def require(values: Sequence[Value], new: Sequence[Need]) -> None:
        for value, need in zip(values, new, strict=True):
            needs[value] = merge([needs[value], need])

    statistics = _statistics(program, policy)
    require(program.outputs, results)
    for op in reversed(program.ops):
        for value in statistics.intersection(op.outputs):
            if not needs[value].product:  # A loss, a metric or a running average.
                needs[value] = replace(needs[value], wide=True)
        require(op.inputs, _operand_needs(op, [needs[value] for value in op.outputs], policy))
    return needs


def step_needs(loop: Iteration, results: Sequence[Need], policy: Policy) -> list[Need]:
    """The needs of the results of one step of a scan or a while loop.

    A carry that feeds no product in the loop is an accumulator, and so the sum of its terms.
    """
    _, carries, _ = loop.parts(_loop_input_needs(loop, [Need()] * len(results), policy))
    needs = list(results)
    for i, inside in enumerate(carries):
        needs[i] = replace(merge([inside, results[i]]), wide=not inside.product)
    return needs


def _statistics(program: Program, policy: Policy) -> set[Value]:
    """The values that come from a sensitive op with no product in between."""
    found: set[Value] = set()
    for op in program.ops:
        if policy.is_sensitive(op) or not (op.name in policy.low or found.isdisjoint(op.inputs)):
            found.update(op.outputs)
    return found


def _operand_needs(op: Op, results: Sequence[Need], policy: Policy) -> list[Need]:
    if isinstance(op, Iteration):
        return _loop_input_needs(op, step_needs(op, results, policy), policy)
    if isinstance(op, Cond):
        branches = [_input_needs(body, results, policy) for body in op.bodies]
        return [Need(exact=True), *map(merge, zip(*branches, strict=True))]
    if isinstance(op, CustomDerivative):
        return _input_needs(op.body, results, policy)
    return [_operand_need(op, merge(results), policy)] * len(op.inputs)


def _operand_need(op: Op, result: Need, policy: Policy) -> Need:
    if policy.is_sensitive(op):
        return replace(result, wide=True, product=result.product or op.name in lists.PRODUCTS)
    if op.name in policy.low:
        return Need(exact=result.exact and lists.is_outer_product(op), product=True)
    if lists.rearranges(op) or op.name in lists.ARITHMETIC:
        return result
    if op.name in lists.LOOKUPS:
        return replace(result, exact=True)
    if op.name in lists.BOUNDED:
        return replace(result, wide=False)
    return Need(exact=True, product=result.product)


def _input_needs(body: Program, results: Sequence[Need], policy: Policy) -> list[Need]:
    needs = find_needs(body, results, policy)
    return [needs[value] for value in body.inputs]


def _loop_input_needs(loop: Iteration, results: Sequence[Need], policy: Policy) -> list[Need]:
    tests = [_input_needs(test, [Need(exact=True)], policy) for test in loop.bodies[:-1]]
    return list(map(merge, zip(_input_needs(loop.body, results, policy), *tests, strict=True)))
