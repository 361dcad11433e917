"""Finds the optimizer's ops that are the same for a weight of every layer.

An optimizer takes the leaves in the order of their tree, in which "layer_10" may come before
"layer_2". So no period is looked for. The search starts from a column of weights that the rolled
layers read, and follows it to the ops that read it, and from those to their other operands. This is
how compilers find superword-level parallelism (S. Larsen and S. Amarasinghe, PLDI 2000).

With Adam and clipping by the global norm, each column of weights gets two bodies. One sums the
squares of its gradient. The other updates it, and has to wait for the norm.
"""

import graphlib
from collections import defaultdict
from collections.abc import Collection, Sequence

from jaxpipe.ir.analysis import DisjointSets
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.program import Op, Program
from jaxpipe.ir.rewrite import ancestors
from jaxpipe.ir.scopes import direction
from jaxpipe.rolling.columns import (
    Column,
    OpColumn,
    Repeated,
    as_one_body,
    operands_of,
    results_of,
)
from jaxpipe.rolling.likeness import Likeness


def find_updates(
    program: Program, likeness: Likeness, layers: Sequence[Repeated], weights: Sequence[Column]
) -> list[Repeated]:
    """The bodies of the ops that follow the model's `layers`, and work on columns of `weights`."""
    if not weights:
        return []
    model = {op for each in layers for ops in each.columns for op in ops}
    model.update(ancestors(program.ops, (), also=model.union(program.find(Loop))))
    others = {op for op in likeness.numbers if op not in model and not direction(op.tag.scope)}
    columns = _Packer(program, likeness, others).grown_from(weights)
    try:
        groups = _grouped(program, columns)
    except graphlib.CycleError:  # One layer's update needs another's.
        return []
    return [body for group in groups if (body := as_one_body(group, likeness))]


class _Packer:
    """Packs the `free` ops into columns, each op into at most one."""

    def __init__(self, program: Program, likeness: Likeness, free: set[Op]) -> None:
        self._program, self._likeness, self._free = program, likeness, free
        self._columns: list[OpColumn] = []
        self._made: set[Column] = set()
        self._pending: list[Column] = []

    def grown_from(self, seeds: Sequence[Column]) -> list[OpColumn]:
        self._pending += dict.fromkeys(seeds)
        for column in self._pending:  # It grows meanwhile.
            if len(set(column)) < len(column):
                continue
            if column not in self._made and (makers := self._likeness.makers(column)):
                self._pack(makers)
            for readers in self._readers(column):
                if self._is_own_work(readers):
                    self._pack(readers)
        return self._columns

    def _readers(self, column: Column) -> list[OpColumn]:
        """The first free reader of each of `column`, the second and so on, if they are alike."""
        rows = [[op for op in self._program.consumers[v] if op in self._free] for v in column]
        found = []
        for ops in zip(*rows, strict=False):
            if all(self._likeness.are_alike(ops[0], op) for op in ops) and column in operands_of(
                ops
            ):
                found.append(ops)
        return found

    def _is_own_work(self, ops: OpColumn) -> bool:
        """False for the additions of a global norm, in which each layer adds to the last one's."""
        if any(value.ndim for value in (*ops[0].inputs, *ops[0].outputs)):
            return True
        return all(
            column in self._made or len(set(column)) == 1 or self._likeness.one_constant(column)
            for column in operands_of(ops)
        )

    def _pack(self, ops: OpColumn) -> None:
        if self._free.issuperset(ops) and len(set(ops)) == len(ops):
            self._free.difference_update(ops)
            self._columns.append(ops)
            self._made.update(results_of(ops))
            self._pending += [*operands_of(ops), *results_of(ops)]


def _grouped(program: Program, columns: Collection[OpColumn]) -> list[list[OpColumn]]:
    """`columns` in groups that can each run as one body, with each column as late as it can be.

    A column's *depth* counts the times that its results have yet to be read by something other than
    a column, such as a global norm. Columns of one depth that read each other are a group.
    """
    first_of: dict[Op, Op] = {}  # A column is known by its first op, and any other op by itself.
    made_by: dict[Column, Op] = {}
    for ops in columns:
        first_of.update(dict.fromkeys(ops, ops[0]))
        made_by.update(dict.fromkeys(results_of(ops), ops[0]))
    nodes = [*columns, *((op,) for op in program.ops if op not in first_of and op.inputs)]

    # For each node, its readers, and whether each reads only whole columns of it.
    readers: dict[Op, dict[Op, bool]] = {ops[0]: {} for ops in nodes}
    for ops in nodes:
        for column in operands_of(ops):
            if column in made_by:
                readers[made_by[column]].setdefault(ops[0], True)
                continue
            for source in map(program.producers.get, column):
                if source and (source.inputs or source in first_of):
                    readers[first_of.get(source, source)][ops[0]] = False

    depths: dict[Op, int] = {}
    groups = DisjointSets()
    for node in graphlib.TopologicalSorter(readers).static_order():
        own, is_column = readers[node], node in first_of
        waits = [depths[reader] + (is_column and not own[reader]) for reader in own]
        depths[node] = max(waits, default=0)
        groups.join([node, *(x for x in own if own[x] and depths[x] == depths[node])])
    found = defaultdict(list)
    by_first = {ops[0]: ops for ops in columns}
    for op in filter(by_first.__contains__, program.ops):
        found[groups.find(op)].append(by_first[op])
    return list(found.values())
