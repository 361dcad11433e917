"""Rewrites the looped ops for one micro-batch's rows.

With 64 rows in 4 micro-batches, `x @ w` gets an `x` of 16 rows, and the whole `w`. A value that
needs no loop, such as a dropout mask, can be had in two forms: whole, or only those rows.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxpipe.errors import JaxpipeError
from jaxpipe.ir.analysis import literal
from jaxpipe.ir.context import PLAIN
from jaxpipe.ir.control import NEW_CONSTANT, carries_of, inputs_read, is_test, rebuilt
from jaxpipe.ir.jaxprs import trace
from jaxpipe.ir.ops import Barrier, Cond, Iteration, Scan
from jaxpipe.ir.program import Op, Program, Tag, Value
from jaxpipe.ir.rewrite import Builder, prune, select
from jaxpipe.microbatching.bodies import free_part
from jaxpipe.microbatching.kinds import RowKind, Sorting
from jaxpipe.microbatching.splits import Rows, RowSplit
from jaxpipe.sharding.rule import Factor, Shard

INDEX = Value((), jnp.dtype("int32"))
"""The type of a micro-batch's number."""


class Microbatch:
    """The ops of `program` for the micro-batch with the number `index`.

    A free value is made both whole and, if it has rows, as a part. Pruning then drops the form that
    nothing reads.

    Attributes:
      sliced: For each part that is cut out of a value that is made whole, that value and its tag.
    """

    def __init__(self, sorting: Sorting, program: Program, index: Value) -> None:
        self.sorting, self.program, self.index = sorting, program, index
        self.builder = Builder()
        self.wholes: dict[Value, Value] = {}
        self.parts: dict[tuple[Value, Rows | None], Value] = {}
        self.sliced: dict[Value, tuple[Value, Tag]] = {}

    def whole(self, value: Value) -> Value:
        return self.wholes[value]

    def part(self, value: Value, rows: Rows, tag: Tag) -> Value:
        if (value, rows) not in self.parts:
            part = self.parts[value, rows] = self.cut(value, rows, tag)
            source = self.program.producers.get(value)
            self.sliced[part] = value, source.tag if source else tag
        return self.parts[value, rows]

    def cut(self, value: Value, rows: Rows, tag: Tag) -> Value:
        """Adds the ops that take the micro-batch's part out of the whole `value`."""
        splitter = self.sorting.splitter

        def take(x: Any, index: Any) -> list[Any]:
            turns = in_blocks(x, rows.dim, splitter.count, rows.inner)
            turn = lax.dynamic_index_in_dim(turns, index, rows.dim + 1)
            return [turn.reshape(splitter.part_shape(value, rows))]

        return self.builder.call(take, [self.whole(value), self.index], tag)[0]

    def form(self, value: Value, kind: RowKind, rows: Rows | None, tag: Tag) -> Value:
        """`value` as a value of `kind`. A free one counts in a sum for only one micro-batch."""
        if rows is not None:
            return self.part(value, rows, tag)
        if not self.sorting.is_free(value):
            return self.parts[value, None]
        if kind is not RowKind.SUM or literal(self.program, value) == 0:
            return self.whole(value)

        def once(x: Any, index: Any) -> list[Any]:
            return [lax.select(index == 0, x, lax.full_like(x, 0))]

        return self.builder.call(once, [self.whole(value), self.index], tag)[0]

    def add(self, op: Op, is_whole_elsewhere: bool = False) -> None:
        """Adds the forms of `op`, which isn't late."""
        sorting = self.sorting
        if not is_whole_elsewhere and (free := free_part(op, sorting)):
            copies = self.builder.copy(free, list(map(self.whole, free.inputs)))
            self.wholes.update(zip(free.outputs, copies, strict=True))
        if isinstance(op, Barrier) and op not in sorting.splits:
            self._barrier(op)
        elif op in sorting.entered:
            self._control(op)
        elif op in sorting.splits or op in sorting.looped:
            self._single(op)

    def _define(self, value: Value, rows: Rows | None) -> Value:
        """A new value, which is from now on the form of `value` that has `rows`."""
        new = replace(value, shape=self.sorting.splitter.part_shape(value, rows))
        if rows is None and self.sorting.is_free(value):
            self.wholes[value] = new
        else:
            self.parts[value, rows] = new
        return new

    def _barrier(self, op: Barrier) -> None:
        inputs, outputs = [], []
        for old, new in zip(op.inputs, op.outputs, strict=True):
            for rows in self._forms(old, new):
                inputs.append(self.form(old, RowKind.DATA, rows, op.tag))
                outputs.append(self._define(new, rows))
        self.builder.add(op.rewired(inputs, outputs, op.tag))

    def _forms(self, outer: Value, inner: Value) -> list[Rows | None]:
        """The forms of `inner` that can be had from `outer`: None for the whole, and its rows."""
        forms: list[Rows | None] = [None] if self.sorting.is_free(inner) else []
        return [*forms, self.sorting.rows[inner]] if self.sorting.agree(outer, inner) else forms

    def _single(self, op: Op) -> None:
        sorting = self.sorting
        unsplit = RowSplit((None,) * len(op.inputs), (None,) * len(op.outputs))
        split, terms = sorting.splits.get(op, unsplit), sorting.terms.get(op, ())
        inputs = [
            self.form(value, RowKind.SUM if i in terms else RowKind.DATA, rows, op.tag)
            for i, (value, rows) in enumerate(zip(op.inputs, split.operands, strict=True))
        ]
        forms = list(zip(op.outputs, split.results, strict=True))
        if split.local:
            start = len(self.builder.ops)
            local = self._traced(op, split, inputs)
            results = self.builder.inline(local, [self.index, *inputs], lambda _: op.tag)
            self.parts.update(zip(forms, results, strict=True))
            if op.context is not PLAIN:
                added = self.builder.ops[start:]
                self.builder.ops[start:] = [replace(x, context=op.context) for x in added]
            return
        new = op.rewired(inputs, [self._define(*form) for form in forms], op.tag)
        if isinstance(new, Scan):
            new = replace(new, length=new.length // sorting.splitter.count)
        if split.params:
            new = replace(new, params={**op.params, **split.params})
        self.builder.add(new)

    def _traced(self, op: Op, split: RowSplit, inputs: Sequence[Value]) -> Program:
        """The rule's `local` function, as a program of the micro-batch's number and `inputs`."""
        splitter, local = self.sorting.splitter, split.local
        assert local is not None
        shapes = list(map(splitter.part_shape, op.outputs, split.results))

        def run(parts: int, shapes: Any, index: Any, *operands: Any) -> Sequence[Any]:
            return local(_Turn(op, {split.factor: ("",)}, tuple(shapes), parts, index), *operands)

        types = [INDEX, *inputs]
        program = prune(trace(partial(run, splitter.count, shapes), types, final=True))
        arrays = zip(op.inputs + op.outputs, split.operands + split.results, strict=True)
        blocks = next(splitter.blocks(value, rows) for value, rows in arrays if rows)
        reads_number = bool(program.consumers[program.inputs[0]])
        if blocks == 1 or not reads_number:
            return program
        shapes = [_with_length(x, rows) for x, rows in zip(shapes, split.results, strict=True)]
        one = partial(run, blocks * splitter.count, shapes)
        try:
            return trace(partial(_on_blocks, one, split, blocks, splitter.count), types, final=True)
        except NotImplementedError:
            raise JaxpipeError(
                f"The rule of {op.name} depends on where a micro-batch's rows are, and they are in "
                "several places. Give the primitive a batching rule.",
                where=op.tag.where,
            ) from None

    def _control(self, op: Op) -> None:
        """A carry or a result has one form. Any other operand is passed in each that is read."""
        sorting, outers, inners = self.sorting, op.body_operands(), op.body.inputs
        carries = carries_of(op)
        entries: list[tuple[int, Rows | None]] = []
        for i, (outer, inner) in enumerate(zip(outers, inners, strict=True)):
            if inner in carries:
                entries.append((i, sorting.rows.get(inner)))
            else:
                entries += [(i, rows) for rows in self._forms(outer, inner)]
        exits = [self._exit(op, i) for i in range(len(op.outputs))]
        bodies = [self._body(op, body, entries, exits) for body in op.bodies]

        reads_index, *are_read = inputs_read(bodies)
        keep = [
            flag or inners[i] in carries for flag, (i, _) in zip(are_read, entries, strict=True)
        ]
        operands = [(NEW_CONSTANT, self.index)] if reads_index else []
        for i, rows in select(entries, keep):
            rows = _as_in(outers[i], inners[i], rows)
            operands.append((i, self.form(outers[i], sorting.kinds[inners[i]], rows, op.tag)))
        bodies = [replace(x, inputs=select(x.inputs, [reads_index, *keep])) for x in bodies]
        results = list(enumerate(map(self._define, op.outputs, exits)))
        branch = [self.whole(op.inputs[0])] if isinstance(op, Cond) else []
        self.builder.add(rebuilt(op.rewired(branch, (), op.tag), bodies, operands, results))

    def _exit(self, op: Op, position: int) -> Rows | None:
        """The rows with which a result leaves `op`."""
        sorting, value = self.sorting, op.outputs[position]
        is_carry = isinstance(op, Iteration) and position < op.carries
        if sorting.kinds[value].is_term or (is_carry and sorting.is_free(value)):
            return None
        bodies = op.bodies if isinstance(op, Cond) else [op.body]
        is_shared = any(sorting.agree(value, body.outputs[position]) for body in bodies)
        return sorting.rows.get(value) if is_shared or is_carry else None

    def _body(
        self,
        op: Op,
        body: Program,
        entries: Sequence[tuple[int, Rows | None]],
        exits: Sequence[Rows | None],
    ) -> Program:
        inner = Microbatch(self.sorting, body, INDEX.fresh())
        inner.sliced = self.sliced
        inputs = [inner._define(body.inputs[i], rows) for i, rows in entries]
        for each in body.ops:
            inner.add(each)
        if is_test(op, body):
            outputs = [inner.form(body.outputs[0], RowKind.MAX, None, op.tag)]
        else:
            outputs = [
                inner.form(end, self.sorting.kinds[value], _as_in(end, value, rows), op.tag)
                for end, value, rows in zip(body.outputs, op.outputs, exits, strict=True)
            ]
        return prune(inner.builder.program([inner.index, *inputs], outputs), marks=True)


@dataclass(frozen=True)
class _Turn(Shard):
    """A `Shard` whose one split factor has `parts` parts, of which this is number `number`."""

    parts: int
    number: Any

    def count(self, *factors: Factor | None) -> int:
        return self.parts if self._axes(factors) else 1

    def index(self, *factors: Factor | None) -> Any:
        return self.number if self._axes(factors) else 0


def in_blocks(x: Any, dim: int, *lengths: int) -> Any:
    """`x`, with its dimension `dim` reshaped to its blocks, followed by `lengths`."""
    blocks = x.shape[dim] // math.prod(lengths)
    return x.reshape(*x.shape[:dim], blocks, *lengths, *x.shape[dim + 1 :])


def merged(x: Any, dim: int, count: int) -> Any:
    """`x`, with `count` dimensions from `dim` on reshaped to one."""
    return lax.collapse(x, dim, dim + count)


def _as_in(value: Value, other: Value, rows: Rows | None) -> Rows | None:
    """The `rows` of `other` as they lie in `value`. One of the two may be a stack of the other."""
    return rows and rows.shifted(value.ndim - other.ndim)


def _with_length(shape: Sequence[int], rows: Rows | None) -> tuple[int, ...]:
    return tuple(rows.inner if rows and dim == rows.dim else n for dim, n in enumerate(shape))


def _on_blocks(
    one: Callable[..., Any], split: RowSplit, blocks: int, count: int, index: Any, *operands: Any
) -> list[Any]:
    """Runs `one` on the micro-batch's turn in each block, with the number of that turn."""
    each = zip(operands, split.operands, strict=True)
    given = [in_blocks(x, rows.dim, rows.inner) if rows else x for x, rows in each]
    in_axes = 0, *(rows and rows.dim for rows in split.operands)
    out_axes = [rows.dim if rows else 0 for rows in split.results]
    turns = lax.iota(index.dtype, blocks) * count + index
    results = jax.vmap(lambda *xs: list(one(*xs)), in_axes, out_axes)(turns, *given)
    return [
        merged(y, rows.dim, 2) if rows else getattr(jnp, split.combine)(y, 0)
        for y, rows in zip(results, split.results, strict=True)
    ]
