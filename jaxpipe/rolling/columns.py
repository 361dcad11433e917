"""Makes one body of the ops of several layers.

Write each layer's ops in a row, and the rows one under the other:

    layer 0:    h0 = x  @ w0      y0 = h0 * mask
    layer 1:    h1 = y0 @ w1      y1 = h1 * mask
    layer 2:    h2 = y1 @ w2      y2 = h2 * mask

A *column* is the same op, or the same operand, in every layer. Each column of operands shows what
it is to a scan. `(h0, h1, h2)` is made in the body. `(mask, mask, mask)` is a constant,
`(x, y0, y1)` a carry, since it is `(y0, y1, y2)` one layer late, and `(w0, w1, w2)` is stacked.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from jaxpipe.ir.program import Op, Tag, Value
from jaxpipe.ir.rewrite import Builder
from jaxpipe.rolling.likeness import Likeness

Column = tuple[Value, ...]
"""A value for each layer."""

OpColumn = tuple[Op, ...]
"""An op for each layer."""


@dataclass(eq=False)
class Repeated:
    """Columns of ops, and the one body that stands for them. The dicts give its values.

    Attributes:
      reverse: Whether the last layer runs first, as in a backward pass.
      shared_checkpoints: How many calls of `jax.checkpoint` are around all the layers together.
      carries: By its first value and the column that gives its later ones.
      made: All the ops' results.
    """

    columns: Sequence[OpColumn]
    reverse: bool
    shared_checkpoints: int
    body: Builder = field(default_factory=Builder)
    consts: dict[Value, Value] = field(default_factory=dict)
    carries: dict[tuple[Value, Column], Value] = field(default_factory=dict)
    stacked: dict[Column, Value] = field(default_factory=dict)
    made: dict[Column, Value] = field(default_factory=dict)

    @property
    def length(self) -> int:
        return len(self.columns[0])

    @property
    def last(self) -> int:
        """The position of the layer that runs last."""
        return 0 if self.reverse else -1

    def delayed(self, start: Value, column: Column) -> Column:
        """What a carry is as each layer begins, if it is `column` as each ends."""
        return (*column[1:], start) if self.reverse else (start, *column[:-1])


def as_one_body(
    columns: Sequence[OpColumn], likeness: Likeness, reverse: bool = False
) -> Repeated | None:
    """The body for `columns` of like ops, or None if the layers aren't connected alike."""
    found = Repeated(columns, reverse, _shared_checkpoints(columns))
    for ops in columns:
        for column in results_of(ops):
            found.made[column] = column[0].fresh()
    inside = {value for column in found.made for value in column}
    passed_on = {(column[1:] if reverse else column[:-1]): column for column in found.made}

    def operand(column: Column, tag: Tag) -> Value | None:
        if column in found.made:
            return found.made[column]
        if constant := likeness.one_constant(column):
            if not column[0].ndim:  # The passes can then see its number.
                return found.body.copy(constant, (), tag)[0]
            column = (column[0],) * len(column)
        if len({value.type for value in column}) > 1:
            return None
        start, later = (column[-1], column[:-1]) if reverse else (column[0], column[1:])
        if start not in inside and later in passed_on:
            return found.carries.setdefault((start, passed_on[later]), start.fresh())
        if not inside.isdisjoint(column):
            return None
        if len(set(column)) == 1:
            return found.consts.setdefault(start, start.fresh())
        return found.stacked.setdefault(column, start.fresh())

    for ops in columns:
        tag = _common_tag(ops, found.shared_checkpoints)
        inputs = []
        for column in operands_of(ops):
            if (value := operand(column, tag)) is None:
                return None
            inputs.append(value)
        outputs = [found.made[column] for column in results_of(ops)]
        found.body.add(ops[0].rewired(inputs, outputs, tag))
    return found


def operands_of(ops: OpColumn) -> list[Column]:
    return list(zip(*(op.inputs for op in ops), strict=True))


def results_of(ops: OpColumn) -> list[Column]:
    return list(zip(*(op.outputs for op in ops), strict=True))


def _shared_checkpoints(columns: Sequence[OpColumn]) -> int:
    corners = columns[0][0], columns[0][-1], columns[-1][0], columns[-1][-1]
    count = 0
    for calls in zip(*(op.tag.checkpoints for op in corners), strict=False):
        count += len(set(calls)) == 1
    return count


def _common_tag(ops: OpColumn, shared_checkpoints: int) -> Tag:
    """The first layer's tag. Of the scopes "layer_0/fc1" and "layer_7/fc1" it has "layer_*/fc1"."""
    tag, last = ops[0].tag, ops[-1].tag.scope
    if tag.scope != last:
        pairs = zip(re.split(r"(\d+)", tag.scope), re.split(r"(\d+)", last), strict=False)
        tag = replace(tag, scope="".join(a if a == b or not a.isdigit() else "*" for a, b in pairs))
    if shared_checkpoints:
        tag = replace(tag, checkpoints=tag.checkpoints[shared_checkpoints:])
    return tag
