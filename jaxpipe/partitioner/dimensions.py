"""Follows a dimension through a program, and finds into how many parts each may be split.

In `logits = x @ head`, the columns of `head` and of `logits` are one dimension, since the sharding
rule gives them one label. So are those of `softmax(logits)`, and of the gradient of `head`. If the
user splits the columns of `head` four ways, all of these get four parts, whether or not four
divides their length.

The counts only say what to pad, so one that is too high costs some masks, and nothing else.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

from jaxpipe.ir.ops import ShardMap
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.partitioner.relations import Relation, find_relations
from jaxpipe.partitioner.shifts import Shift, shifts_of

Dimension = tuple[Value, int]


def global_ops(program: Program) -> list[Op]:
    """The ops with global shapes in `program` and its bodies, each once.

    The pieces of a cut scan share a body, or have bodies that share most of their ops.
    """
    found: dict[Op, None] = {}

    @cache
    def visit(program: Program) -> None:
        for op in program.ops:
            found[op] = None
            if not isinstance(op, ShardMap):
                for body in op.bodies:
                    visit(body)

    visit(program)
    return list(found)


def relations_by_value(program: Program) -> dict[Value, list[Relation]]:
    """The relations that each value of `program`, or of a body in it, is part of."""
    found = defaultdict(list)
    for relation in dict.fromkeys(find_relations(program)):  # Ops may share a body.
        for value in dict.fromkeys(x for x, _ in (*relation.operands, *relation.results)):
            found[value].append(relation)
    return found


def same_dimension(relation: Relation, value: Value, dim: int) -> list[Dimension]:
    """The dimensions that `relation` splits if it splits `dim` of `value`, that one included.

    There are none if it can't split that one. In `x @ x`, a dimension of `x` has two labels, and
    leads to the dimensions of both.
    """
    arrays, found = (*relation.operands, *relation.results), []
    for label in (labels[dim] for array, labels in arrays if array is value):
        for array, labels in arrays if label is not None else ():
            found += [(array, d) for d, own in enumerate(labels) if own == label]
    return found


class Dimensions:
    """The counts of parts in `program`, given those of some dimensions."""

    def __init__(self, program: Program, given: Iterable[tuple[Dimension, int]]) -> None:
        self._parts: dict[Dimension, int] = {}
        self._relations = relations_by_value(program)
        self._shifts: dict[Value, list[Shift]] = defaultdict(list)
        self._shifts_of = {op: shifts_of(op) for op in global_ops(program)}
        for op, shifts in self._shifts_of.items():
            for shift in shifts:
                for value in (*op.inputs, *op.outputs):
                    self._shifts[value].append(shift)

        due = list(given)
        while due:
            dimension, parts = due.pop()
            old = self.parts(*dimension)
            if (new := math.lcm(old, parts)) != old:
                self._parts[dimension] = new
                due += [(other, new) for other in self._followers(dimension, new)]

    def parts(self, value: Value, dim: int) -> int:
        return self._parts.get((value, dim), 1)

    def halos(self, op: Op) -> Sequence[tuple[Shift, int]]:
        """The shifts of `op` for which devices exchange halos, each with its count of parts."""
        found = []
        for shift in self._shifts_of.get(op, ()):
            arrays = *op.inputs, *op.outputs
            counts = {self.parts(value, dim) for value in arrays for dim in range(value.ndim)}
            for parts in counts - {1}:
                long = _long(shift, parts)
                if long and all(self.parts(*dimension) == parts for dimension in long):
                    found.append((shift, parts))
        return found

    def _followers(self, dimension: Dimension, parts: int) -> Iterator[Dimension]:
        """The dimensions that are split into `parts` if `dimension` is."""
        value, dim = dimension
        length = value.shape[dim]
        for relation in self._relations[value]:
            for other, own in same_dimension(relation, value, dim):
                # A gap can't be carried between unequal lengths, as through a reshape into heads.
                if other.shape[own] == length or math.gcd(other.shape[own], length) % parts == 0:
                    yield other, own
        for shift in self._shifts.get(value, ()):
            if dimension in (long := _long(shift, parts)):
                yield from long


def _long(shift: Shift, parts: int) -> list[Dimension]:
    arrays = *shift.op.inputs, *shift.op.outputs
    return [(arrays[array], dim) for array, dim in shift.long(parts)]
