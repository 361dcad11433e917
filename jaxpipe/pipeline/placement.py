"""The place pass: gives the ops around a loop their rank, and the step's state its home.

A *family* is a set of arrays that ops connect without going through a scalar: a weight, its
gradient, its moments and their new values. A family that one rank's chunks use lives on that
rank, and its ops run there. Any other lives on the whole mesh.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from jaxpipe.ir import loop as loops
from jaxpipe.ir.analysis import Groups
from jaxpipe.ir.layout import Layout
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.trace import LOOP
from jaxpipe.sharding.manual import uses_axis

_SMALLEST_SPLIT = 2**15
"""Bytes. A smaller weight is never worth the collectives that splitting it takes."""

_ALWAYS_SPLIT = 2**20
"""Bytes. From this size on, a weight of a shape that most ranks have none of is split."""

_TOLERATED_FILLER = 1.2


@dataclass(frozen=True)
class Homes:
    """Where a step's arguments and results live on the pipe axis.

    Attributes:
      inputs: The rank of each input, or None for the whole mesh.
      outputs: Likewise for each output that is not fed back.
      seats: For each input on a rank, a key that it shares with its like on other ranks.
      at_rest: The inputs to split over the pipe axis.
    """

    inputs: Sequence[int | None]
    outputs: Sequence[int | None]
    seats: Mapping[int, Hashable]
    at_rest: Sequence[Value]

    def targets(
        self,
        wanted: Sequence[Layout | None],
        successors: Mapping[int, int],
        inputs: Sequence[Layout],
        pipe_axis: str | None,
    ) -> list[Layout | int | None]:
        """For each output, its layout if that is decided, and else its rank."""
        targets: list[Layout | int | None] = []
        for i, (spec, rank) in enumerate(zip(wanted, self.outputs, strict=True)):
            fed_back = inputs[successors[i]] if i in successors else None
            if spec is None:
                targets.append(fed_back or rank)
            elif pipe_axis in spec.sharded:
                targets.append(spec)
            elif fed_back and fed_back.without(pipe_axis).dims == spec.dims:
                targets.append(fed_back)
            else:
                targets.append(spec.on(fed_back.stage if fed_back else rank))
        return targets


@dataclass(eq=False)
class _Family:
    """`ranks` are those whose chunks use the family. None among them asks for the whole mesh."""

    leaves: list[Value] = field(default_factory=list)
    ranks: set[int | None] = field(default_factory=set)
    stages: set[int] = field(default_factory=set)  # Where its leaves live now.
    chunk: int | None = None
    trained: bool = False
    dealt: bool = False
    order: int = 1 << 62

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


def place(
    program: Program,
    given: Sequence[Layout | None],
    successors: Mapping[int, int],
    pipe_axis: str | None,
    ranks: int,
) -> tuple[Program, Homes]:
    """`given` are the inputs' layouts, and `successors` maps outputs to the inputs they become."""
    if ranks == 1:
        nowhere = [None] * len(program.inputs), [None] * len(program.outputs)
        return program, Homes(*nowhere, {}, ())
    program = program.with_ops([_with_ranks(op) if op.name == LOOP else op for op in program.ops])
    family_of = _families(program)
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

    families = [f for f in dict.fromkeys(family_of.values()) if f.leaves]
    families.sort(key=lambda family: family.order)
    for family in _lonely(families, ranks):
        family.ranks.add(None)
    at_rest = [
        leaf
        for family in families
        if family.rank is None and (family.trained or family.dealt)
        for leaf in family.leaves
        if leaf.nbytes >= _SMALLEST_SPLIT
    ]

    def home(value: Value, layout: Layout | None) -> int | None:
        family = family_of.get(value)
        if family is None:
            return None
        return (
            family.rank
            if family.ranks or not (layout and layout.stage is not None)
            else layout.stage
        )

    inputs = list(map(home, program.inputs, given))
    outputs = [
        family.rank if family and (family.trained or family.leaves) else None
        for family in map(family_of.get, program.outputs)
    ]
    seats = _seats(program, families, inputs)
    return _tag_ops(program, family_of, inputs), Homes(inputs, outputs, seats, at_rest)


def _with_ranks(loop: Op) -> Op:
    ops = [op.tagged(rank=loops.rank_of(op, loop)) for op in loop.body.ops]
    return replace(loop, bodies=(loop.body.with_ops(ops),))


def _families(program: Program) -> dict[Value, _Family]:
    """Scalars, keys, and what is made from those alone are in none: any rank can have them."""
    bulk = {value: None for value in program.inputs if value.ndim and not value.is_key}
    groups = Groups()
    for op in program.ops:
        members = [value for value in op.inputs if value in bulk]
        if members or op.name in (LOOP, "deal", "collect"):
            results = [value for value in op.outputs if value.ndim and not value.is_key]
            bulk.update(dict.fromkeys(results))
            if op.name not in (LOOP, "deal", "collect"):
                groups.join([*members, *results])
    families: dict[Value, _Family] = defaultdict(_Family)
    return {value: families[groups.find(value)] for value in bulk}


def _hear_loops(
    program: Program, family_of: Mapping[Value, _Family], pipe_axis: str | None
) -> None:
    """Notes in each family which ranks read it or add to it."""
    clock = iter(range(1 << 62))

    def note(value: Value, rank: int | None, chunk: int | None = None) -> _Family:
        family = family_of.get(value) or _Family()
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


def _lonely(families: Sequence[_Family], ranks: int) -> list[_Family]:
    """The families to take off their ranks, because most ranks would hold filler in their place."""
    seats: dict[Hashable, list[_Family]] = defaultdict(list)
    counts: Counter[Hashable] = Counter()
    needs: Counter[int] = Counter()
    for family in families:
        if family.rank is not None:
            kind = family.weight.type, family.trained
            seats[kind, counts[kind, family.rank]].append(family)
            counts[kind, family.rank] += 1
            needs[family.rank] += family.nbytes

    def saving(sharers: Sequence[_Family]) -> float:
        return sharers[0].nbytes * (1 - len(sharers) / ranks)

    held = sum(sharers[0].nbytes for sharers in seats.values())
    found = []
    for (kind, _), sharers in sorted(seats.items(), key=lambda item: -saving(item[1])):  # type: ignore[misc]
        weight = sharers[0].weight
        divides = any(length % ranks == 0 for length in weight.shape)
        if sharers[0].trained and divides and 2 * len(sharers) <= ranks:
            rare = 2 * len(seats[kind, 0]) <= ranks and weight.nbytes >= _ALWAYS_SPLIT
            wasteful = held > _TOLERATED_FILLER * max(needs.values())
            if rare or (wasteful and weight.nbytes >= _SMALLEST_SPLIT):
                found += sharers
                held -= saving(sharers)  # type: ignore[assignment]
    return found


def _seats(
    program: Program, families: Sequence[_Family], homes: Sequence[int | None]
) -> dict[int, Hashable]:
    """The k-th family of a kind on each rank sits with the others, leaf by leaf.

    So a weight and its moments keep the same company, and one op can update them for all ranks.
    """
    positions = {value: i for i, value in enumerate(program.inputs)}
    counts: Counter[Hashable] = Counter()
    seats = {}
    for family in families:
        by_rank = defaultdict(list)
        for leaf in family.leaves:
            by_rank[homes[positions[leaf]]].append(positions[leaf])
        by_rank.pop(None, None)
        kind = family.weight.type, family.trained
        for rank, leaves in by_rank.items():
            seats |= {leaf: (kind, counts[kind, rank], i) for i, leaf in enumerate(leaves)}
            counts[kind, rank] += 1
    return seats


def _tag_ops(
    program: Program, family_of: Mapping[Value, _Family], homes: Sequence[int | None]
) -> Program:
    """An op runs with its family. One on scalars runs on a rank if they all come from that rank.

    An array that is made from scalars or keys, such as noise, is made where it is read.
    """
    stages = {v: home for v, home in zip(program.inputs, homes, strict=True) if v in family_of}
    ops = []
    made_where_read = set()
    for op in program.ops:
        ranks: Sequence[int | None] = ()
        if op.name == LOOP:
            ranks = [result.tag.rank for result in loops.result_ops(op)]
        elif op.name == "deal":
            ranks = range(len(op.outputs))
        elif family := next(filter(None, map(family_of.get, (*op.outputs, *op.inputs))), None):
            op = op.tagged(rank=family.rank, chunk=None if family.rank is None else family.chunk)
            ranks = [family.rank] * len(op.outputs)
        elif any(value.ndim and not value.is_key for value in op.outputs):
            made_where_read.add(op)
            ranks = [None] * len(op.outputs)
        elif near := {stages[value] for value in op.inputs if value in stages}:
            op = op.tagged(rank=near.pop() if len(near) == 1 else None)
            ranks = [op.tag.rank] * len(op.outputs)
        stages.update(zip(op.outputs, ranks, strict=False))
        ops.append(op)

    readers: dict[Value, set[int | None]] = defaultdict(set, {v: {None} for v in program.outputs})
    for i, op in reversed(list(enumerate(ops))):
        if (
            op in made_where_read
            and len(near := set().union(*map(readers.__getitem__, op.outputs))) == 1
        ):
            ops[i] = op.tagged(rank=near.pop())
        for value in op.inputs:
            readers[value].add(ops[i].tag.rank)
    return program.with_ops(ops)
