"""Into how many parts each dimension may be split, whether or not that many divide it.

The counts spread from the user's specs, as layouts will in the partition pass. Here they only say
what to pad, so a count that is too high costs some masks, and nothing else.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

from jaxpipe.ir.ops import ShardMap
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.partitioner.relations import find_relations
from jaxpipe.partitioner.shifts import Shift, shifts_of
from jaxpipe.sharding.rule import Factor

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
            for body in () if isinstance(op, ShardMap) else op.bodies:
                visit(body)

    visit(program)
    return list(found)


class Dimensions:
    """The counts of parts in `program`, given those of some dimensions."""

    def __init__(self, program: Program, given: Iterable[tuple[Dimension, int]]) -> None:
        self._parts: dict[Dimension, int] = {}
        self._factors: dict[Dimension, list[list[Dimension]]] = defaultdict(list)
        self._shifts: dict[Value, list[Shift]] = defaultdict(list)
        for relation in dict.fromkeys(find_relations(program)):
            factors: dict[Factor, list[Dimension]] = defaultdict(list)
            for value, labels in (*relation.operands, *relation.results):
                for dim, label in enumerate(labels):
                    if label is not None:
                        factors[label].append((value, dim))
                        self._factors[value, dim].append(factors[label])
        for op in global_ops(program):
            for shift in shifts_of(op):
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

    def edges(self, op: Op) -> Sequence[tuple[Shift, int]]:
        """The shifts of `op` for which devices exchange edges, each with its count of parts."""
        found = []
        for shift in self._shifts.get(op.outputs[0], ()) if op.outputs else ():
            arrays = (*op.inputs, *op.outputs) if shift.op is op else ()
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
        for factor in self._factors.get(dimension, ()):
            for other, own in factor:
                # A gap can't be carried between unequal lengths, as through a reshape into heads.
                if other.shape[own] == length or math.gcd(other.shape[own], length) % parts == 0:
                    yield other, own
        for shift in self._shifts.get(value, ()):
            if dimension in (long := _long(shift, parts)):
                yield from long


def _long(shift: Shift, parts: int) -> list[Dimension]:
    arrays = *shift.op.inputs, *shift.op.outputs
    return [(arrays[array], dim) for array, dim in shift.long(parts)]
