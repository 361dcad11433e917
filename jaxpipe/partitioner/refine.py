"""Settling conflicts between layouts by their cost over the whole step.

Propagation gives a value the first layout that reaches it. Where two meet, it can't see that the
reshard would be cheaper elsewhere: before a head in place of after it, or of the keys in place of
the queries. So for one mesh axis at a time, every op chooses the factor that the axis splits, and
every activation the dimension, such that their work and the reshards between them cost least.
Weights keep their layouts. The costs here are rough, so the caller partitions with the result, and
keeps that only if it `improves` on the first try.
"""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from jaxpipe.ir.layout import Axes, Dims, Layout, ways
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.ops import Barrier, Constraint, Iteration, Scan, ShardMap
from jaxpipe.ir.partitioned import Partitioned
from jaxpipe.ir.parts import refined_layout
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.partitioner.costs import Cost, operations, relative_prices, seconds_each
from jaxpipe.partitioner.labelling import Graph, Table
from jaxpipe.partitioner.linearity import exact_groups
from jaxpipe.partitioner.manual import manual_layouts
from jaxpipe.partitioner.propagate import Inferred
from jaxpipe.partitioner.relations import Relation, find_relations
from jaxpipe.partitioner.scope import Context
from jaxpipe.sharding.reshards import without
from jaxpipe.sharding.rule import Factors, Split
from jaxpipe.sharding.rules import rule_for
from jaxpipe.target.timer import Timer

_MOST_OPS = 5000
"""Larger programs keep their first try, since the search takes about a millisecond for each op."""


def alternatives(
    program: Program, first: Program, context: Context, timer: Timer
) -> Iterator[Inferred]:
    """Other layouts to try for `program`, whose `first` try was made in `context`.

    There are none for a step with ranks or a micro-batch loop, whose cut and stash were chosen for
    the layouts that it has. Nor does FSDP's gathering of weights count as a conflict.
    """
    inferred = context.inferred
    contested = {
        axis
        for value, moves in context.resharded.items()
        for move in moves
        if move.kind in ("all_gather", "all_to_all")
        for axis in move.axes
        if not (value in inferred.weights and axis in inferred.fsdp_axes)
    }
    axes = [axis for axis in context.sizes if axis in contested and axis not in inferred.at_rest]
    if not axes or any(isinstance(op, Loop) or op.tag.rank is not None for op in program.ops):
        return
    if sum(1 for _ in program.walk()) > _MOST_OPS:
        return
    prices = relative_prices(Cost.of(first, timer))
    # The second set of prices is for a step whose time is nearly all work, or nearly all sending.
    seconds = seconds_each(timer)
    leaning = 4 if seconds.work / prices.work > seconds.sent / prices.sent else 1 / 4
    for each in prices, prices._replace(work=leaning * prices.work):
        search = _Search(program, context, each)
        for axis in axes:
            search.settle(axis)
        yield search.result()


_WHOLE, _PARTIAL = "whole", "partial"

_Place = Hashable
"""Where the axis is in an array: `_WHOLE`, `_PARTIAL`, or a dimension and the axes before it."""


class _Choice(NamedTuple):
    """A way to run an op. The operands at the positions `summed` are partial sums over the axis."""

    split: Split
    summed: tuple[int, ...] = ()


class _Search:
    """The layouts of a program's values and the splits of its ops, improved axis by axis."""

    def __init__(self, program: Program, context: Context, prices: Cost) -> None:
        self.program, self.context, self.prices = program, context, prices
        self.sizes, inferred = context.sizes, context.inferred
        self.relations = list(dict.fromkeys(find_relations(program)))
        self.dims = dict(inferred.dims)
        self.splits = {relation: self._first_split(relation) for relation in self.relations}

        self.runs: dict[Op | Value | None, int] = dict.fromkeys(program.inputs, 1)
        self.homes: dict[Op | Value, Program] = {}
        self._count_runs(program, 1)
        ops = [op for op in self.runs if isinstance(op, Op)]
        related = {relation.op for relation in self.relations}
        self.unrelated = [op for op in ops if op not in related]
        pinning = [*self.unrelated, *(op for op in ops if isinstance(op, Constraint))]
        self.fixed = {*program.inputs, *program.outputs, *inferred.weights}
        self.fixed.update(value for op in pinning for value in op.outputs)

    def result(self) -> Inferred:
        inferred = self.context.inferred
        entering = (
            x for op in self.program.walk() if isinstance(op, Iteration) for x in op.body.inputs
        )
        return replace(
            inferred,
            dims={value: dims for value, dims in self.dims.items() if any(dims)},
            hoisted={*inferred.hoisted, *(x for x in entering if x not in inferred.weights)},
            splits={x.op: split for x, split in self.splits.items() if x.op and _is_primitive(x)},
        )

    def settle(self, axis: str) -> None:
        """Chooses anew where `axis` is in each value and op, with the other axes as they are."""
        graph, ops = Graph(), []
        values: dict[Value, tuple[int, Mapping[_Place, Dims]]] = {}

        def connect(node: int, places: Sequence[_Place], value: Value, reads: bool) -> None:
            if not value.ndim:
                return
            if value in self.fixed and not (reads and self._shares_reshards(value, axis)):
                table = self._table(value, [_place(self._dims(value), axis)], places, axis, reads)
                return graph.charge(node, table[0])
            if value not in values:
                values[value] = self._add_value(graph, value, axis)
            other, options = values[value]
            graph.add_edge(other, node, self._table(value, options, places, axis, reads))

        for relation in self.relations:
            choices = list(self._choices(relation, axis))
            node = graph.add_node([self._work(relation, choice.split) for choice in choices])
            ops.append((relation, node, choices))
            for i, (value, factors) in enumerate(relation.operands):
                connect(node, [_read(x, i, factors, axis) for x in choices], value, reads=True)
            for value, factors in relation.results:
                connect(node, [_made(x, factors, axis) for x in choices], value, reads=False)
        for op in self.unrelated:
            for value, layout in zip(op.inputs, self._required(op), strict=True):
                connect(graph.add_node([0.0]), [_place(layout.dims, axis)], value, reads=True)

        labels = graph.solve()
        self.splits = {relation: choices[labels[node]].split for relation, node, choices in ops}
        for value, (node, options) in values.items():
            if value not in self.fixed:
                self.dims[value] = list(options.values())[labels[node]]

    def _add_value(self, graph: Graph, value: Value, axis: str) -> tuple[int, dict[_Place, Dims]]:
        """The node for the form of `value` that its readers start from, and that form's options."""
        now = self._dims(value)
        rest = tuple(without(axes, [axis]) for axes in now)
        options: dict[_Place, Dims] = {_place(now, axis): now, _WHOLE: rest}
        for d, held in enumerate(rest):
            for axes in self._with_axis(held, axis, value.shape[d]):
                dims = (*rest[:d], axes, *rest[d + 1 :])
                options[_place(dims, axis)] = dims
        if value not in self.fixed and len(self.homes[value].consumers[value]) <= 1:
            options[_PARTIAL] = rest
        weight = self.prices.made * self.runs[value] * value.nbytes
        node = graph.add_node([weight / ways(sum(x, ()), self.sizes) for x in options.values()])
        if value in self.fixed:
            graph.charge(node, self._table(value, [_place(now, axis)], options, axis, True)[0])
        return node, options

    def _choices(self, relation: Relation, axis: str) -> Iterator[_Choice]:
        """The present split comes first, so that it wins a tie."""
        now = self.splits[relation]
        rest = {f: kept for f, axes in now.items() if (kept := without(axes, [axis]))}
        splits = [rest]
        for factor, length in relation.lengths.items():
            each = self._with_axis(rest.get(factor, ()), axis, length)
            splits += (rest | {factor: axes} for axes in each)
        yield from map(_Choice, [now, *(split for split in splits if split != now)])
        yield from (_Choice(rest, group) for group in self._linear_groups(relation))

    def _linear_groups(self, relation: Relation) -> Sequence[tuple[int, ...]]:
        op = relation.op
        if isinstance(op, Scan):  # What a scan stacks may stay partial, and so may what it sums.
            [(source, _)], [(target, _)] = relation.operands, relation.results
            start = op.parts(op.body.inputs).carries
            return [(0,)] if source in op.body.outputs or target in start else []
        if op and _is_primitive(relation) and (rule := rule_for(op)):
            return exact_groups(rule, op, self.homes[op], ())
        return []

    def _with_axis(self, held: Axes, axis: str, length: int) -> list[Axes]:
        """The ways to add `axis` to the axes `held` on a dimension."""
        if length % ways((*held, axis), self.sizes):
            return []
        return [(*held[:i], axis, *held[i:]) for i in range(len(held), -1, -1)]

    def _work(self, relation: Relation, split: Split) -> float:
        if not (relation.op and _is_primitive(relation)):
            return 0.0
        parts = ways(sum(split.values(), ()), self.sizes)
        return self.prices.work * self.runs[relation.op] * operations(relation.op) / parts

    def _table(
        self,
        value: Value,
        held: Collection[_Place],
        used: Collection[_Place],
        axis: str,
        reads: bool,
    ) -> Table:
        """The cost of each reshard between how `value` is `held` and how it is read or made."""
        parts = ways(without(sum(self._dims(value), ()), [axis]), self.sizes)
        unit = self.prices.sent * self.runs[value] * value.nbytes / parts
        shares = _shares_sent(tuple(held), tuple(used), self.sizes[axis], reads)
        return [[unit * share for share in row] for row in shares]

    def _shares_reshards(self, value: Value, axis: str) -> bool:
        """FSDP gathers a weight anew for each of its readers."""
        inferred = self.context.inferred
        return not (value in inferred.weights and axis in inferred.fsdp_axes)

    def _required(self, op: Op) -> Sequence[Layout]:
        """The layouts in which an op without a rule takes its operands."""
        if isinstance(op, ShardMap):
            layouts, _ = manual_layouts(op, self.context.links.sizes)
            return [refined_layout(layout, self.sizes) for layout in layouts]
        return [Layout.replicated(value.ndim) for value in op.inputs]

    def _dims(self, value: Value) -> Dims:
        return self.dims.get(value) or ((),) * value.ndim

    def _first_split(self, relation: Relation) -> Split:
        if relation.op in self.context.splits:
            return self.context.splits[relation.op]
        value, factors = relation.results[0]
        return {
            f: x for f, x in zip(factors, self._dims(value), strict=True) if x and f is not None
        }

    def _count_runs(self, program: Program, runs: int) -> None:
        """Also notes the program that each op and value is in. Ops may share a body."""
        made = (value for op in program.ops for value in op.outputs)
        items: list[Op | Value] = [*program.inputs, *program.ops, *made]
        for item in items:
            self.runs[item], self.homes[item] = runs, program
        for op in program.ops:
            for body in op.bodies if not isinstance(op, ShardMap | Partitioned) else ():
                self._count_runs(body, runs * op.trips)


def _is_primitive(relation: Relation) -> bool:
    """Whether it comes from a sharding rule that the solver applies."""
    op = relation.op
    return not (op is None or op.bodies or isinstance(op, Barrier | Constraint))


def _place(dims: Dims, axis: str) -> _Place:
    return next(
        ((d, axes[: axes.index(axis)]) for d, axes in enumerate(dims) if axis in axes), _WHOLE
    )


def _read(choice: _Choice, position: int, factors: Factors, axis: str) -> _Place:
    if position in choice.summed:
        return _PARTIAL
    return _place(tuple([choice.split.get(factor, ()) for factor in factors]), axis)


def _made(choice: _Choice, factors: Factors, axis: str) -> _Place:
    place = _read(choice, -1, factors, axis)
    is_used = choice.summed or any(axis in axes for axes in choice.split.values())
    return _PARTIAL if is_used and place == _WHOLE else place


@lru_cache(maxsize=1 << 12)
def _shares_sent(held: Sequence[_Place], used: Sequence[_Place], count: int, reads: bool) -> Table:
    """What each of `count` devices sends, as a share of the array that they have together."""

    def share(source: _Place, target: _Place) -> float:
        if source in (target, _WHOLE):
            return 0.0
        if source == _PARTIAL:
            return (2 if target == _WHOLE else 1) * (count - 1) / count
        return (count - 1) / (count if target in (_WHOLE, _PARTIAL) else count**2)

    return [[share(x, y) if reads else share(y, x) for y in used] for x in held]
