"""Resharding once, before a loop, what the loop doesn't change; and once, after it, what it sums.

A first try at partitioning shows which values are resharded. If one is made of a loop's constant
alone, its axes are taken off that constant, and spread again from how the body uses it. The operand
is then resharded as it enters the loop. A gradient gets the same treatment from the other end.
"""

import enum
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from jaxpipe.ir.analysis import only_sums
from jaxpipe.ir.layout import Dims
from jaxpipe.ir.loop import Loop, Result
from jaxpipe.ir.memories import is_fetch
from jaxpipe.ir.ops import Barrier, Constraint, Iteration, Scan
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.traits import Trait
from jaxpipe.partitioner.propagate import Inferred
from jaxpipe.partitioner.relations import Relation, find_relations
from jaxpipe.partitioner.spread import Spread, closing
from jaxpipe.sharding.reshards import Move, without


class Room(enum.IntEnum):
    """Which gathers, and the reduce-scatters that mirror them, may move out of a loop.

    The whole array is then held for all of the loop. Each level allows those before it too.
    """

    NONE = 0
    NOT_FSDP = 1
    """Those over other axes than FSDP's."""
    SCANS = 2
    """FSDP's, out of the user's scans."""
    ALL = 3
    """FSDP's, out of the micro-batch loop."""


Resharded = Mapping[Value, Collection[Move]]
"""The moves that a first try made of each value."""

_Ends = dict[Value, frozenset[Value]]
"""For values in a loop's body, at any depth, the body's inputs or outputs that they belong to."""


def hoist_reshards(
    program: Program, inferred: Inferred, resharded: Resharded, room: Room
) -> Inferred | None:
    """Layouts under which fewer reshards are in loops, or None if there are none to move."""
    pending = {value: list(moves) for value, moves in resharded.items()}
    freed: dict[Value, set[str]] = defaultdict(set)
    edges: set[Value] = set()
    for op in (op for op in program.walk() if isinstance(op, Loop | Iteration)):
        for ends, growing in (_constants(op), "all_gather"), (_sums(op), "psum_scatter"):
            axes_of: dict[Value, set[str]] = defaultdict(set)
            for value in filter(pending.__contains__, ends):
                moves = [x for x in pending[value] if _may_move(x, growing, op, room, inferred)]
                pending[value] = [move for move in pending[value] if move not in moves]
                for end in ends[value] if moves else ():
                    axes_of[end].update(axis for move in moves for axis in move.axes)
            edges.update(axes_of)
            for value, own in ends.items():
                for end in filter(axes_of.__contains__, own):
                    freed[value] |= axes_of[end]
    if not edges:
        return None

    dims = _spread_again(program, inferred, freed, edges)
    hoisted = {value for value in edges if dims.get(value) != inferred.dims.get(value)}
    return replace(inferred, dims=dims, hoisted=hoisted) if hoisted else None


def _may_move(move: Move, growing: str, loop: Op, room: Room, inferred: Inferred) -> bool:
    """`growing` is the kind of move whose larger side would be held throughout `loop`."""
    if move.kind != growing:
        return move.kind == "all_to_all"
    if not any(axis in inferred.fsdp_axes for axis in move.axes):
        return room >= Room.NOT_FSDP
    return room >= (Room.ALL if isinstance(loop, Loop) else Room.SCANS)


def _spread_again(
    program: Program,
    inferred: Inferred,
    freed: Mapping[Value, Collection[str]],
    edges: Collection[Value],
) -> dict[Value, Dims]:
    """The layouts once the `freed` values have only those of these axes that their uses need."""

    def crosses(relation: Relation) -> bool:
        """Whether it leads from outside a loop to one of the `edges`, which are inside."""
        op, arrays = relation.op, [v for v, _ in (*relation.operands, *relation.results)]
        outside = op and op.bodies and any(v in op.inputs or v in op.outputs for v in arrays)
        return bool(outside) and any(value in edges for value in arrays)

    pins = {op.outputs[0] for op in program.walk() if isinstance(op, Constraint)}
    loose = {value: axes for value, axes in freed.items() if value not in pins}
    relations = [
        relation
        for relation in dict.fromkeys(find_relations(program))
        if any(value in loose for value, _ in (*relation.operands, *relation.results))
        if not crosses(relation)
    ]
    spread = Spread(inferred.sizes, inferred.weights, relations)
    spread.dims = dict(inferred.dims)
    for value, axes in loose.items():
        spread.dims[value] = tuple(without(x, tuple(axes)) for x in inferred.layout(value).dims)
    others = (value for value in spread.touching if value not in loose)
    spread.run(relations, set().union(*loose.values()), closing(others))
    return {value: dims for value, dims in spread.dims.items() if any(dims)}


def _constants(loop: Loop | Iteration) -> _Ends:
    """What cheap ops make of the loop's constant inputs alone."""
    count = loop.shared if isinstance(loop, Loop) else loop.consts
    ends = {value: frozenset([value]) for body in loop.bodies for value in body.inputs[:count]}
    for body in loop.bodies:
        _follow_constants(body, ends)
    return ends


def _follow_constants(body: Program, ends: _Ends) -> None:
    for op in body.ops:
        pairs: Sequence[tuple[Value, Value]] = ()
        if isinstance(op, Barrier):
            pairs = list(zip(op.inputs, op.outputs, strict=True))
        elif isinstance(op, Scan):
            consts, _, stacked = op.parts(list(zip(op.inputs, op.body.inputs, strict=True)))
            pairs = [*consts, *stacked]
        elif is_fetch(op):  # A weight that stays in host memory is gathered after each fetch.
            continue
        elif not (op.effect or op.bodies or op.is_expensive) and all(v in ends for v in op.inputs):
            own = frozenset[Value]().union(*(ends[value] for value in op.inputs))
            ends.update(dict.fromkeys(op.outputs, own))
        for old, new in (pair for pair in pairs if pair[0] in ends):
            ends[new] = ends.get(new, frozenset()) | ends[old]
        if isinstance(op, Scan):
            _follow_constants(op.body, ends)


def _sums(loop: Loop | Iteration) -> _Ends:
    """The terms of what the loop only sums, back to the products or reductions that make them."""
    ends: _Ends = {}
    if isinstance(loop, Loop):
        for value, reduction in zip(loop.body.outputs, loop.reductions, strict=True):
            _claim(ends, _terms(loop.body, value) if reduction.is_sum else iter(()), [value])
    elif isinstance(loop, Scan):
        for start, end in zip(
            loop.parts(loop.body.inputs).carries, loop.body.outputs, strict=False
        ):
            if only_sums(loop.body, start, end):
                _claim(ends, _terms(loop.body, end), [start, end])
    return ends


def _claim(ends: _Ends, values: Iterator[Value], own: Sequence[Value]) -> None:
    for value in values:
        ends[value] = ends.get(value, frozenset()).union(own)


def _terms(body: Program, value: Value) -> Iterator[Value]:
    """`value`, and what only views, casts, additions and scans turn into it."""
    yield value
    op = body.producers.get(value)
    if op is None:
        return
    sources: Sequence[Value] = ()
    if isinstance(op, Scan):
        i = op.outputs.index(value)
        if i >= op.carries:
            yield from _terms(op.body, op.body.outputs[i])
        elif only_sums(op.body, op.body.inputs[op.consts + i], op.body.outputs[i]):
            yield from _terms(op.body, op.body.outputs[i])
            sources = [op.inputs[op.consts + i]]
    elif isinstance(op, Barrier):
        sources = [op.inputs[op.outputs.index(value)]]
    elif isinstance(op, Result) or op.has(Trait.REARRANGES | Trait.ADDS) or _is_cast(op):
        sources = op.inputs
    for source in dict.fromkeys(sources):
        if source.ndim and len(body.consumers[source]) == 1:
            yield from _terms(body, source)


def _is_cast(op: Op) -> bool:
    return op.name == "convert_element_type"
