"""Following the batch's rows through a step, forwards and backwards.

Going backwards finds the values that have rows and don't come from the batch, such as a dropout
mask or the cotangent of a mean. Where two ops disagree about a value, the first one wins. That
can't make a result wrong, since `kinds` checks each op against the rows that were found.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from jaxpipe.ir.control import links
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.ops import Barrier, Scan
from jaxpipe.ir.partitioned import Partitioned
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.microbatching.splits import Rows, Splitter


class _Link(NamedTuple):
    """Values whose rows go together. `follow` gives those of all from one's position and rows."""

    sources: Sequence[Value]
    targets: Sequence[Value]
    follow: Callable[[int, Rows], Sequence[Rows | None]]


class Follower:
    """`rows` has the rows that are known so far, of the values in `program` and in its bodies."""

    def __init__(self, program: Program, splitter: Splitter) -> None:
        self.rows: dict[Value, Rows] = {}
        self._splitter = splitter
        self._waiting = list(self._links(program))

    def follow(self, value: Value, rows: Rows) -> None:
        """Gives `value` its `rows`, and every value that it is linked with."""
        self.rows[value] = rows
        before = None
        while before != len(self._waiting):
            before = len(self._waiting)
            ahead = [link for link in self._waiting if not self._cross(link, link.sources)]
            behind = (x for x in reversed(ahead) if not self._cross(x, [*x.sources, *x.targets]))
            self._waiting = list(behind)[::-1]

    def _cross(self, link: _Link, values: Sequence[Value]) -> bool:
        """Follows `link` from the first of `values` that has rows which it can follow."""
        for position, value in enumerate(values):
            if value in self.rows and (found := link.follow(position, self.rows[value])):
                for other, rows in zip((*link.sources, *link.targets), found, strict=True):
                    if rows is not None:
                        self.rows.setdefault(other, rows)
                return True
        return False

    def _links(self, program: Program) -> Iterator[_Link]:
        for op in program.ops:
            if isinstance(op, Barrier):
                yield from map(self._alike, op.inputs, op.outputs)
            elif op.bodies and not isinstance(op, Loop):
                yield from links(op, self._alike, self._links)
            is_plain = not (op.bodies or isinstance(op, Barrier))
            if op.outputs and (is_plain or isinstance(op, Scan | Partitioned)):
                yield _Link(op.inputs, op.outputs, partial(self._through, op))

    def _through(self, op: Op, position: int, rows: Rows) -> Sequence[Rows | None]:
        split = self._splitter.split(op, position, rows)
        return split.operands + split.results if split else ()

    def _alike(self, source: Value, target: Value) -> _Link:
        """Links the last dimensions of two values, of which one may be a stack of the other."""

        def follow(position: int, rows: Rows) -> Sequence[Rows | None]:
            given, other = (target, source) if position else (source, target)
            moved = rows.shifted(other.ndim - given.ndim)
            return (moved, moved) if self._splitter.fits(other, moved) else ()

        return _Link([source], [target], follow)
