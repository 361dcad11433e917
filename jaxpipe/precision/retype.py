"""Gives each op of a program its type, and casts its operands to match."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from jaxpipe.ir.control import fixed_point
from jaxpipe.ir.jaxprs import from_jaxpr
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.ops import Cond, Constant, CustomDerivative, Iteration
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.rewrite import prune
from jaxpipe.precision.casts import Caster, with_result_types
from jaxpipe.precision.derivatives import MixedDerivative
from jaxpipe.precision.kinds import (
    Precision,
    constant_kind,
    dtype_of,
    input_kind,
    is_activation,
    op_kind,
    result_kind,
)
from jaxpipe.precision.needs import Need, find_needs, merge, step_needs
from jaxpipe.precision.policy import LOOKUPS, Policy
from jaxpipe.target.platform import Platform

Precisions = Sequence[Precision]
Needs = Sequence[Need]


def read(jaxpr: Any) -> Program:
    """The program of `jaxpr`, less the unused ops, whose needs must not count."""
    platform = Platform.current().name
    return prune(from_jaxpr(jaxpr, final=False, platform=platform, keep_layouts=True), marks=True)


def retype_inside(program: Program, inputs: Precisions, policy: Policy) -> Program:
    """`program` in mixed precision, with the types of its inputs and results kept."""
    kinds = [Precision.PLAIN if kind is Precision.LOW else kind for kind in inputs]
    mixed, _ = retype(program, kinds, [Need()] * len(program.outputs), policy)
    return with_result_types(mixed, [value.dtype for value in program.outputs], policy.dtype)


def retype(
    program: Program, inputs: Precisions, results: Needs, policy: Policy
) -> tuple[Program, Precisions]:
    """`program` in mixed precision, for inputs of the given kinds, and the kinds of its results."""
    needs = find_needs(program, results, policy)
    retyper = _Retyper(policy, Caster(policy.dtype))
    parameters = retyper.values(program.inputs, inputs)
    env = dict(zip(program.inputs, parameters, strict=True))
    kinds = dict(zip(program.inputs, inputs, strict=True))
    for op in program.ops:
        values, found = retyper.op(
            op,
            [env[value] for value in op.inputs],
            [kinds[value] for value in op.inputs],
            [needs[value] for value in op.outputs],
        )
        env.update(zip(op.outputs, values, strict=True))
        kinds.update(zip(op.outputs, found, strict=True))
    mixed = retyper.builder.program(parameters, [env[value] for value in program.outputs])
    return mixed, [kinds[value] for value in program.outputs]


_Results = tuple[Sequence[Value], Precisions]


@dataclass(frozen=True)
class _Retyper:
    """Each rule takes an op, its new operands, their kinds and the needs of its results."""

    policy: Policy
    builder: Caster

    def op(self, op: Op, args: Sequence[Value], kinds: Precisions, needs: Needs) -> _Results:
        if isinstance(op, Iteration):
            return self.loop(op, args, kinds, needs)
        if isinstance(op, Cond):
            return self.cond(op, args, kinds, needs)
        if isinstance(op, CustomDerivative):
            return self.custom_derivative(op, args, kinds, needs)
        if isinstance(op, Loop):
            inputs = kinds[len(args) - len(op.body.inputs) :]
            op = replace(op, bodies=(retype_inside(op.body, inputs, self.policy),))
        return self.primitive(op, args, kinds, merge(needs))

    def primitive(self, op: Op, args: Sequence[Value], kinds: Precisions, need: Need) -> _Results:
        if isinstance(op, Constant):
            kind = constant_kind(op, self.policy)
        else:
            kind = op_kind(op, kinds, need, self.policy)
        if kind is Precision.LOW:
            results = self.builder.copy_low(op, args)
        else:
            results = self.builder.copy(op, self.cast(op, args, [kind] * len(args)))
        if op.name in LOOKUPS and is_activation(op.outputs[0], kind, need, self.policy):
            return [self.builder.cast(results[0], self.policy.dtype, op.tag)], [Precision.LOW]
        return results, [result_kind(value, kind) for value in op.outputs]

    def loop(
        self, op: Iteration, args: Sequence[Value], kinds: Precisions, needs: Needs
    ) -> _Results:
        """Retypes a scan or a while loop, whose carries must keep one type over all steps.

        A carry starts low if a step returns it low. Its kind then rises until a step returns no
        greater.
        """
        consts, initial, stacked = op.parts(kinds)
        _, values, _ = op.parts(op.inputs)
        needs = step_needs(op, needs, self.policy)

        def step(carries: Precisions) -> tuple[Precisions, tuple[Program, Precisions]]:
            body, results = retype(op.body, [*consts, *carries, *stacked], needs, self.policy)
            held = [
                Precision.LOW if is_activation(value, kind, need, self.policy) else kind
                for value, kind, need in zip(values, results, needs, strict=False)
            ]
            return held, (body, results[op.carries :])

        start = [
            input_kind(value) if kind is Precision.CONSTANT else kind
            for value, kind in zip(values, initial, strict=True)
        ]
        for i, after in enumerate(step(start)[0]):
            if after is Precision.LOW and start[i] is not Precision.HUGE:
                start[i] = Precision.LOW
        carries, (body, outputs) = fixed_point(start, step, max)

        operands, results = [*consts, *carries, *stacked], [*carries, *outputs]
        tests = [retype(test, operands, [Need()], self.policy)[0] for test in op.bodies[:-1]]
        bodies = (*tests, self.returning(op, body, results))
        return self.call(replace(op, bodies=bodies), self.cast(op, args, operands), results)

    def cond(self, op: Op, args: Sequence[Value], kinds: Precisions, needs: Needs) -> _Results:
        branches = [retype(body, kinds[1:], needs, self.policy) for body in op.bodies]
        results = [max(same) for same in zip(*(found for _, found in branches), strict=True)]
        bodies = tuple(self.returning(op, body, results) for body, _ in branches)
        return self.call(replace(op, bodies=bodies), args, results)

    def custom_derivative(
        self, op: Op, args: Sequence[Value], kinds: Precisions, needs: Needs
    ) -> _Results:
        body, results = retype(op.body, kinds, needs, self.policy)
        rewrite = partial(_retype_jaxpr, policy=self.policy)
        mixed = replace(op, bodies=(body,)).specialized(
            MixedDerivative,
            original=op,
            operands=kinds,
            results=results,
            needs=needs,
            rewrite=rewrite,
            low=self.policy.dtype,
        )
        return self.call(mixed, args, results)

    def call(self, op: Op, args: Sequence[Value], results: Precisions) -> _Results:
        """Adds `op`, whose bodies are retyped, on `args`. Its results get the kinds `results`."""
        outputs = self.values(op.outputs, results)
        return self.builder.add(op.rewired(args, outputs, op.tag)), results

    def returning(self, op: Op, body: Program, results: Precisions) -> Program:
        """`body`, with its outputs cast to the types that `op` has for the kinds `results`."""
        dtypes = [value.dtype for value in self.values(op.outputs, results)]
        return with_result_types(body, dtypes, self.policy.dtype)

    def cast(self, op: Op, args: Sequence[Value], kinds: Precisions) -> list[Value]:
        """The new operands of `op`, in the types of `kinds`."""
        return [
            self.builder.cast(new, dtype_of(old, kind, self.policy), op.tag)
            for old, new, kind in zip(op.inputs, args, kinds, strict=True)
        ]

    def values(self, like: Sequence[Value], kinds: Precisions) -> list[Value]:
        """New values like those of `like`, in the low type where the kind is `LOW`."""
        return [
            self.builder.narrowed(value) if kind is Precision.LOW else value.fresh()
            for value, kind in zip(like, kinds, strict=True)
        ]


def _retype_jaxpr(
    jaxpr: Any, inputs: Precisions, needs: Needs, policy: Policy
) -> tuple[Program, Precisions]:
    return retype(read(jaxpr), inputs, needs, policy)
