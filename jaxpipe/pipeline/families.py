"""Families: the sets of arrays that ops connect without going through a scalar.

A weight, its gradient, its moments and their new values are one family, and live together.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from jaxpipe.ir import loop as loops
from jaxpipe.ir.analysis import Groups
from jaxpipe.ir.layout import Layout
from jaxpipe.ir.program import Program, Value
from jaxpipe.ir.rewrite import ancestors, free_values
from jaxpipe.ir.trace import LOOP
from jaxpipe.sharding.manual import uses_axis

SMALLEST_SPLIT = 2**14
"""Bytes. A smaller weight is never worth the collectives that splitting it takes."""

_ALWAYS_SPLIT = 2**20
"""Bytes. From this size on, a weight that is alone of its shape, like an embedding, is split."""

_TOLERATED_FILLER = 1.25
_LARGEST_SETTING = 256


@dataclass(eq=False)
class Family:
    """`ranks` are those whose chunks use the family. None among them asks for the whole mesh."""

    leaves: list[Value] = field(default_factory=list)
    ranks: set[int | None] = field(default_factory=set)
    stages: set[int] = field(default_factory=set)  # Where its leaves live now.
    chunk: int | None = None
    trained: bool = False
    dealt: bool = False
    order: float = math.inf

    @property
    def rank(self) -> int | None:
        asked = self.ranks or self.stages
        return next(iter(asked)) if len(asked) == 1 else None

    @property
    def weight(self) -> Value:
        return max(self.leaves, key=lambda leaf: leaf.size)

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in self.leaves)

    @property
    def kind(self) -> Hashable:
        return self.weight.type, self.trained


def find_families(
    program: Program,
    given: Sequence[Layout | None],
    successors: Mapping[int, int],
    pipe_axis: str | None,
) -> dict[Value, Family]:
    """The family of each value that has one. The ops in loops have their ranks."""
    family_of = _families(program, _settings(program, given, successors))
    for value, layout in zip(program.inputs, given, strict=True):
        if family := family_of.get(value):
            family.leaves.append(value)
            if layout and pipe_axis in layout.sharded:
                family.ranks.add(None)
            elif layout and layout.stage is not None:
                family.stages.add(layout.stage)
    _hear_loops(program, family_of, pipe_axis)
    for output, position in successors.items():  # State that is only ever overwritten.
        old, new = family_of.get(program.inputs[position]), family_of.get(program.outputs[output])
        if old and new and not old.ranks:
            old.ranks, old.order = set(new.ranks), min(old.order, new.order)
    return family_of


def lonely(families: Sequence[Family], ranks: int) -> list[Family]:
    """The families to take off their ranks, because most would hold filler in their place."""
    seats: dict[tuple[Hashable, int], list[Family]] = defaultdict(list)
    counts: Counter[Hashable] = Counter()
    needs: Counter[int] = Counter()
    for family in families:
        if family.rank is not None:
            seats[family.kind, counts[family.kind, family.rank]].append(family)
            counts[family.kind, family.rank] += 1
            needs[family.rank] += family.nbytes

    def saving(sharers: Sequence[Family]) -> float:
        return sharers[0].nbytes * (1 - len(sharers) / ranks)

    held: float = sum(sharers[0].nbytes for sharers in seats.values())
    found = []
    for sharers in sorted(seats.values(), key=saving, reverse=True):
        family, size = sharers[0], sharers[0].weight.nbytes
        divides = any(length % ranks == 0 for length in family.weight.shape)
        if not (family.trained and divides and 2 * len(sharers) <= ranks):
            continue
        # Split, it is still gathered once a step, so it takes its moments to make up for that.
        pays = (
            size >= _ALWAYS_SPLIT and saving(sharers) > 2 * size and (family.kind, 1) not in seats
        )
        if pays or (size >= SMALLEST_SPLIT and held > _TOLERATED_FILLER * max(needs.values())):
            found += sharers
            held -= saving(sharers)
            for rank in range(ranks):
                owns = any(each.rank == rank for each in sharers)
                needs[rank] += family.nbytes * len(sharers) // ranks - family.nbytes * owns
    return found


def _settings(
    program: Program, given: Sequence[Layout | None], successors: Mapping[int, int]
) -> set[Value]:
    """The small inputs that no loop reads and no op updates, such as Muon's coefficients."""
    state = {
        program.inputs[j]
        for i, j in successors.items()
        if program.outputs[i] is not program.inputs[j]
    }
    state.update(free_values(ancestors(program.ops, (), also=loops.loops(program))))
    return {
        value
        for value, layout in zip(program.inputs, given, strict=True)
        if value.size <= _LARGEST_SETTING
        and value not in state
        and (layout is None or layout == Layout.replicated(value.ndim))
    }


def _families(program: Program, settings: Collection[Value]) -> dict[Value, Family]:
    """Scalars, keys, settings and what is made of them are in none: every rank has those."""
    bulk = {v: None for v in program.inputs if v.ndim and not v.is_key and v not in settings}
    groups = Groups()
    for op in program.ops:
        members = [value for value in op.inputs if value in bulk]
        if members or op.name in (LOOP, "deal", "collect"):
            results = [value for value in op.outputs if value.ndim and not value.is_key]
            bulk.update(dict.fromkeys(results))
            if op.name not in (LOOP, "deal", "collect"):
                groups.join([*members, *results])
    families: dict[Value, Family] = defaultdict(Family)
    return {value: families[groups.find(value)] for value in bulk}


def _hear_loops(program: Program, family_of: Mapping[Value, Family], pipe_axis: str | None) -> None:
    """Notes in each family which ranks read it or add to it."""
    clock = itertools.count()

    def note(value: Value, rank: int | None, chunk: int | None = None) -> Family:
        family = family_of.get(value) or Family()
        family.ranks.add(rank)
        family.chunk = chunk if family.chunk is None else family.chunk
        family.order = min(family.order, next(clock))
        return family

    for op in program.ops:
        if op.name == LOOP:
            first_gradient = len(op.outputs) - op.params["gradients"]
            for i, (value, result) in enumerate(zip(op.outputs, loops.result_ops(op), strict=True)):
                note(value, result.tag.rank, result.tag.chunk).trained |= i >= first_gradient
            for i, (inner, value) in enumerate(loops.operands(op).items()):
                for reader in op.body.consumers[inner]:
                    note(
                        value, reader.tag.rank if i < op.params["whole"] else None, reader.tag.chunk
                    )
        elif op.name == "deal":
            note(op.inputs[0], None).dealt = True
        elif op.name == "collect":
            note(op.outputs[0], None).trained = True
        elif op.bodies and uses_axis(op, pipe_axis):
            for value in op.inputs:
                note(value, None)
