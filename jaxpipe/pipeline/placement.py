"""The place pass: gives the ops around a loop their rank, and the step's state its home.

A family that one rank's chunks use lives on that rank, and its ops run there. Any other lives on
the whole mesh, and is split over the ranks if it is large.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from jaxpipe.ir import loop as loops
from jaxpipe.ir.layout import Layout
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.trace import LOOP
from jaxpipe.pipeline.families import SMALLEST_SPLIT, Family, find_families, lonely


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
    family_of = find_families(program, given, successors, pipe_axis)
    families = [f for f in dict.fromkeys(family_of.values()) if f.leaves]
    families.sort(key=lambda family: family.order)
    for family in lonely(families, ranks):
        family.ranks.add(None)
    at_rest = [
        leaf
        for family in families
        if family.rank is None and (family.trained or family.dealt)
        for leaf in family.leaves
        if leaf.nbytes >= SMALLEST_SPLIT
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


def _seats(
    program: Program, families: Sequence[Family], homes: Sequence[int | None]
) -> dict[int, Hashable]:
    """The k-th family of a kind on each rank sits with the others, leaf by leaf.

    So a weight and its moments keep the same company, and one op can update them for all ranks.
    """
    positions = {value: i for i, value in enumerate(program.inputs)}
    counts: Counter[Hashable] = Counter()
    seats: dict[int, Hashable] = {}
    for family in families:
        by_rank = defaultdict(list)
        for leaf in family.leaves:
            by_rank[homes[positions[leaf]]].append(positions[leaf])
        by_rank.pop(None, None)
        kind = family.kind
        for rank, leaves in by_rank.items():
            seats |= {leaf: (kind, counts[kind, rank], i) for i, leaf in enumerate(leaves)}
            counts[kind, rank] += 1
    return seats


def _tag_ops(
    program: Program, family_of: Mapping[Value, Family], homes: Sequence[int | None]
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
