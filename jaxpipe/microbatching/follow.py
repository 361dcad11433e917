"""Follows the batch's rows through a step, forwards and backwards.

With `x` of shape [rows, time], `embed[x]` has rows in its first dimension, and so has its product
with a dropout mask. The mask doesn't come from the batch, so its rows are found by going back from
that product. Likewise for the cotangent of a mean, which is a broadcast scalar.

Where two ops disagree about a value, the first one wins. That can't make a result wrong, since
`kinds` checks each op against the rows that were found.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from jaxpipe.ir.control import links
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.ops import Barrier, Scan
from jaxpipe.ir.partitioned import Partitioned
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.microbatching.splits import Rows, Splitter


class _RowRelation(NamedTuple):
    """Values whose rows go together. `rows_from` gives those of all from one's position and rows.

    The `arrays` are the `sources`, and then what is made from them.
    """

    sources: Sequence[Value]
    arrays: Sequence[Value]
    rows_from: Callable[[int, Rows], Sequence[Rows | None]]


class Follower:
    """`rows` has the rows that are known so far, of the values in `program` and in its bodies."""

    def __init__(self, program: Program, splitter: Splitter) -> None:
        self.rows: dict[Value, Rows] = {}
        self.splitter = splitter
        self._waiting = list(self._relations(program))

    def copy(self) -> "Follower":
        """One that can go on from here, and leave this one as it is."""
        other = copy.copy(self)
        other.rows = dict(self.rows)
        return other

    def follow(self, value: Value, rows: Rows) -> None:
        """Gives `value` its `rows`, and sweeps forwards and backwards until no more are found."""
        self.rows[value] = rows
        before = None
        while before != len(self._waiting):
            before = len(self._waiting)
            forwards = [each for each in self._waiting if not self._cross(each, each.sources)]
            backwards = [each for each in reversed(forwards) if not self._cross(each, each.arrays)]
            self._waiting = backwards[::-1]

    def _cross(self, relation: _RowRelation, values: Sequence[Value]) -> bool:
        """Follows `relation` from the first of `values` that has rows which it can follow."""
        for position, value in enumerate(values):
            if value in self.rows and (found := relation.rows_from(position, self.rows[value])):
                for other, rows in zip(relation.arrays, found, strict=True):
                    if rows is not None:
                        self.rows.setdefault(other, rows)
                return True
        return False

    def _relations(self, program: Program) -> Iterator[_RowRelation]:
        for op in program.ops:
            if isinstance(op, Barrier):
                yield from map(self._alike, op.inputs, op.outputs)
            elif op.bodies and not isinstance(op, Loop):
                yield from links(op, self._alike, self._relations)
            is_plain = not (op.bodies or isinstance(op, Barrier))
            if op.outputs and (is_plain or isinstance(op, Scan | Partitioned)):
                yield _RowRelation(op.inputs, op.inputs + op.outputs, partial(self._through, op))

    def _through(self, op: Op, position: int, rows: Rows) -> Sequence[Rows | None]:
        split = self.splitter.split(op, position, rows)
        return split.operands + split.results if split else ()

    def _alike(self, source: Value, target: Value) -> _RowRelation:
        """Relates the last dimensions of two values, of which one may be a stack of the other."""

        def rows_from(position: int, rows: Rows) -> Sequence[Rows | None]:
            given, other = (target, source) if position else (source, target)
            moved = rows.shifted(other.ndim - given.ndim)
            return (moved, moved) if self.splitter.fits(other, moved) else ()

        return _RowRelation([source], [source, target], rows_from)
