"""Puts a step's looped ops into a micro-batch loop, and its other ops around that."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp

from jaxpipe.ir.loop import Loop, PlainLoop
from jaxpipe.ir.ops import Barrier, Constraint, Mark
from jaxpipe.ir.program import Op, Program, Role, Tag, Value
from jaxpipe.ir.reductions import Reduction
from jaxpipe.ir.rewrite import Builder, ancestors, free_values, prune, select, substitute
from jaxpipe.ir.scopes import direction
from jaxpipe.microbatching.bodies import free_part
from jaxpipe.microbatching.kinds import RowKind, Sorting
from jaxpipe.microbatching.parts import INDEX, Microbatch, in_blocks, merged
from jaxpipe.microbatching.splits import Rows

Whole = tuple[Value, Tag]
"""A value that holds all rows at once, and the tag of the op that is to blame."""


class _LoopBody(Microbatch):
    """The loop's body. What it doesn't make itself is an operand, made by the ops of `before`."""

    def __init__(self, sorting: Sorting, program: Program) -> None:
        super().__init__(sorting, program, INDEX.fresh())
        self.before = Builder()
        self.shared: dict[Value, Value] = {}
        count = sorting.splitter.count
        [numbers] = self.before.call(lambda: [jnp.arange(count, dtype=INDEX.dtype)], [], Tag())
        self.stacked = {self.index: numbers}

    def whole(self, value: Value) -> Value:
        if value not in self.wholes:
            self.wholes[value] = value.fresh()
            self.shared[self.wholes[value]] = value
        return self.wholes[value]

    def cut(self, value: Value, rows: Rows, tag: Tag) -> Value:
        count = self.sorting.splitter.count
        is_one_block = self._is_one_block(value, rows)

        def stack(x: Any) -> list[Any]:
            if is_one_block:
                return [x.reshape(count, rows.inner, *x.shape[1:])]
            return [jnp.moveaxis(in_blocks(x, rows.dim, count, rows.inner), rows.dim + 1, 0)]

        [stacked] = self.before.call(stack, [value], replace(tag, scope=""))
        inner = replace(stacked, shape=stacked.shape[1:])
        self.stacked[inner] = stacked
        if is_one_block:
            return inner
        return self.builder.call(lambda x: [merged(x, rows.dim, 2)], [inner], Tag())[0]

    def output(self, value: Value) -> tuple[Value, Reduction]:
        """What the body gives to the accumulator of `value`, and how that combines."""
        kind, tag = self.sorting.kinds[value], self.program.producers[value].tag
        if kind.is_term:
            return self.parts[value, None], Reduction.LAST if value.is_key else Reduction[kind.name]
        rows = self.sorting.rows[value]
        part = self.part(value, rows, tag)
        if not self._is_one_block(value, rows):
            [part] = self.builder.call(lambda x: [in_blocks(x, rows.dim, rows.inner)], [part], tag)
        return part, Reduction.STACK

    def finished(self, value: Value, accumulator: Any) -> list[Any]:
        """`value` itself, from its accumulator."""
        if self.sorting.kinds[value].is_term:
            return [accumulator if value.is_key else accumulator.astype(value.dtype)]
        rows = self.sorting.rows[value]
        if not self._is_one_block(value, rows):
            accumulator = jnp.moveaxis(accumulator, 0, rows.dim + 1)
        return [accumulator.reshape(value.shape)]

    def _is_one_block(self, value: Value, rows: Rows) -> bool:
        return rows.dim == 0 and self.sorting.splitter.blocks(value, rows) == 1


def with_loop(program: Program, sorting: Sorting) -> tuple[Program, list[Whole]]:
    """`program` with a loop in place of its looped ops, and the rows that it has all at once."""
    microbatch, marks = _LoopBody(sorting, program), _own_marks(program, sorting)
    outside = _made_outside(program, sorting)
    for op in program.ops:
        if op in marks or not (op in sorting.late or isinstance(op, Mark)):
            microbatch.add(op, op.effect or not outside.isdisjoint(op.outputs))

    late = [op for op in program.ops if op in sorting.late]
    read = free_values(late, program.outputs)
    results = [value for value in read if RowKind.ROWS <= sorting.kinds[value] < RowKind.LATE]
    gradients = [value for value in results if _is_gradient(value, program, sorting)]
    results = [*(value for value in results if value not in gradients), *gradients]
    loop = _loop(microbatch, results, len(gradients))

    after, new = Builder(), {}
    for value, accumulator in zip(results, loop.outputs, strict=True):
        tag = replace(program.producers[value].tag, rematerialized=False)
        [new[value]] = after.call(lambda x, v=value: microbatch.finished(v, x), [accumulator], tag)
    rest = []
    for op in program.ops:
        left = op if op in sorting.late else free_part(op, sorting)
        if left is not None and op not in marks:
            rest.append(substitute(left, new))
    needed = ancestors([*rest, *microbatch.before.ops], loop.inputs)
    before = set(needed)
    ops = [*needed, loop, *after.ops, *(op for op in rest if op not in before)]
    outputs = tuple(new.get(value, value) for value in program.outputs)

    inside = {*loop.body.inputs, *(value for op in loop.body.walk() for value in op.outputs)}
    wholes = [whole for part, whole in microbatch.sliced.items() if part in inside]
    for op in late:
        wholes += [(value, op.tag) for value in op.inputs if sorting.kinds[value] is RowKind.ROWS]
    return prune(Program(program.inputs, tuple(ops), outputs), marks=True), wholes


def _loop(microbatch: _LoopBody, results: Sequence[Value], gradients: int) -> PlainLoop:
    count = microbatch.sorting.splitter.count
    outputs, reductions = zip(*map(microbatch.output, results), strict=True)
    body = _with_roles(prune(microbatch.builder.program((), outputs), marks=True))
    read = body.used
    shared = {value: outer for value, outer in microbatch.shared.items() if value in read}
    stacked = {value: outer for value, outer in microbatch.stacked.items() if value in read}
    operands = shared | stacked
    tag = Tag(source=microbatch.program.producers[results[0]].tag.source)
    given = microbatch.before.call(lambda: [jnp.ones(()), jnp.ones(count, "float32")], [], tag)
    has_backward = any(op.tag.role is Role.BACKWARD for op in body.ops)
    return PlainLoop(
        (*given, *operands.values()),
        tuple(how.accumulator(x, count) for how, x in zip(reductions, outputs, strict=True)),
        tag,
        bodies=(replace(body, inputs=tuple(operands)),),
        shared=len(shared),
        trained=gradients or int(has_backward),
        reductions=reductions,
        gradients=gradients,
    )


def _with_roles(body: Program) -> Program:
    """An op is backward if its name says so, or if it reads from one that is."""
    backward: set[Value] = set()
    ops = []
    for op in body.ops:
        is_backward = direction(op.tag.scope) == "backward" or not backward.isdisjoint(op.inputs)
        if is_backward:
            backward.update(op.outputs)
        ops.append(op.tagged(role=Role.BACKWARD if is_backward else Role.FORWARD))
    return body.with_ops(ops)


def _is_gradient(value: Value, program: Program, sorting: Sorting) -> bool:
    op = program.producers[value]
    is_sum = sorting.kinds[value] is RowKind.SUM and value.is_inexact
    return is_sum and op in sorting.backward and not op.tag.rematerialized


def _own_marks(program: Program, sorting: Sorting) -> set[Op]:
    """The marks that stand before a looped op. Any others belong to a later loop."""
    marks, is_looped = set[Op](), True
    for op in reversed(program.ops):
        if isinstance(op, Mark):
            if is_looped:
                marks.add(op)
        elif op in sorting.looped or op in sorting.late:
            is_looped = op in sorting.looped
    return marks


def _made_outside(program: Program, sorting: Sorting) -> set[Value]:
    """The values whose whole form the loop takes as an operand.

    It computes the other free values itself, as if the loss did, and later passes move them out
    where that pays. But a weight that the user gathers before `jax.grad` is gathered only once.
    """
    found = {value for value in program.inputs if value in sorting.rows}
    for op in program.ops:
        gathers = isinstance(op, Constraint) and sorting.backward and not direction(op.tag.scope)
        if isinstance(op, Barrier):
            found.update(select(op.outputs, [value in found for value in op.inputs]))
        elif op.effect or gathers or isinstance(op, Loop) or not found.isdisjoint(op.inputs):
            found.update(op.outputs)
    return found
