"""Sorts a step's ops into those that need no loop, those in it, and those that wait for it.

Each value gets a kind from those of its op's operands, in one pass over the step:

    count = mask.sum()        # DATA: it has no weight in it, so it is made before the loop.
    w16 = w.astype(bf16)      # WEIGHT
    h = x @ w16               # ROWS: each micro-batch makes its own rows.
    total = (h * mask).sum()  # SUM: each micro-batch makes a term.
    loss = total / count      # LATE: it waits for the loop.
    g = h - total             # LATE too, but it needs all rows of `h` at once.

The last is how batch norm starts. `Cause` records it, and the step is refused if a product follows.
"""

import enum
from collections.abc import Hashable, Iterable, Sequence, Set
from functools import reduce
from typing import NamedTuple

from jaxpipe.ir.analysis import literal, only_rounds, program_signature
from jaxpipe.ir.control import carried, carries_of, fixed_point
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.ops import Barrier, Collective, Cond, Iteration, Scan, While
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.rewrite import ancestors, descendants, select, substitute
from jaxpipe.ir.scopes import direction
from jaxpipe.ir.traits import Trait
from jaxpipe.microbatching.follow import Follower
from jaxpipe.microbatching.splits import RowSplit, rule_of
from jaxpipe.partitioner.multipliers import Multipliers


class RowKind(enum.IntEnum):
    """What a value is to the micro-batches.

    `DATA` is made without weights, as a count of tokens is, and `WEIGHT` without their meeting any
    rows. Both are *free*: they can be computed whole, before the loop. Of `ROWS` each micro-batch
    has its own part, and of `SUM`, `MAX` and `MIN` its own term. `LATE` needs all micro-batches.
    """

    DATA = enum.auto()
    WEIGHT = enum.auto()
    ROWS = enum.auto()
    SUM = enum.auto()
    MAX = enum.auto()
    MIN = enum.auto()
    LATE = enum.auto()

    @property
    def is_free(self) -> bool:
        return self <= RowKind.WEIGHT

    @property
    def is_term(self) -> bool:
        return RowKind.SUM <= self <= RowKind.MIN

    def joined(self, other: "RowKind") -> "RowKind":
        """The kind of a value that can be either, as the result of a `cond` can."""
        low, high = sorted((self, other))
        return high if low.is_free or low is high else RowKind.LATE


class Cause(NamedTuple):
    """Why a value is late: `reducer` combined all rows, or `reader` read them all, or both."""

    reducer: Op | None = None
    reader: Op | None = None


class Sorting:
    """The kind of each value, and the place of each op. An op is free unless it is named here.

    Attributes:
      looped: The ops that run on each micro-batch.
      entered: The looped and the free ops whose bodies are sorted too. They may hold late ops.
      late: The ops that wait for the loop, with the cause.
      splits: How to run an op on a micro-batch, for the looped and the free ops that have rows.
      terms: For a looped op that is linear in sums, the positions of the operands that are terms.
      backward: The ops of a backward pass, as far as their names tell.
    """

    def __init__(
        self, program: Program, follower: Follower, weights: Set[Value], postponed: Set[Op]
    ) -> None:
        """The `postponed` ops are left for another loop."""
        self._postponed = postponed
        self._settled = set(ancestors(program.ops, (), program.find(Loop)))
        self.rows, self.splitter = follower.rows, follower.splitter
        self._step, self._weights = program, weights
        self.kinds = {v: RowKind.WEIGHT if v in weights else RowKind.DATA for v in program.inputs}
        self.looped: set[Op] = set()
        self.entered: set[Op] = set()
        self.late: dict[Op, Cause] = {}
        self.splits: dict[Op, RowSplit] = {}
        self.terms: dict[Op, Sequence[int]] = {}
        self.backward: set[Op] = set()
        self._causes: dict[Value, Cause] = {}
        self._multipliers = Multipliers(program)
        self._sort(program, None)

    @property
    def needs_loop(self) -> bool:
        return not self.looped.isdisjoint(self._step.ops)

    def is_free(self, value: Value) -> bool:
        return self.kinds[value].is_free

    def agree(self, outer: Value, inner: Value) -> bool:
        """Whether an operand or a result has the same rows as its counterpart in a body."""
        rows = self.rows.get(outer)
        return rows is not None and rows.shifted(inner.ndim - outer.ndim) == self.rows.get(inner)

    def _sort(self, program: Program, around: str | None) -> None:
        for op in program.ops:
            self.looped.discard(op)  # The body of a scan is sorted until its carries settle.
            self.entered.discard(op)
            for record in self.late, self.splits, self.terms:
                record.pop(op, None)
            way = around or direction(op.tag.scope)
            if way == "backward":
                self.backward.add(op)
            if op in self._postponed:
                self._wait(op)
            elif isinstance(op, Barrier):
                self._barrier(op)
            elif op in self._settled:  # An earlier loop needs it.
                self._free(op)
            elif op.bodies and self._split(op) is None:
                self._control(op, way, program is not self._step)
            else:
                self._single(op, program)

    def _barrier(self, op: Barrier) -> None:
        for old, new in zip(op.inputs, op.outputs, strict=True):
            self._pass(op, [old], new, self._entering(old, new))
        if all(self.kinds[value] is RowKind.LATE for value in op.outputs):
            self._wait(op)
        elif not all(map(self.is_free, op.outputs)):
            self.looped.add(op)

    def _single(self, op: Op, program: Program) -> None:
        """Sorts an op whose bodies, if it has any, stay as they are."""
        kinds, split = [self.kinds[value] for value in op.inputs], self._split(op)
        if op.effect and program is not self._step:
            return self._wait(op)
        if all(kind.is_free for kind in kinds):
            is_gradient = op in self.backward and op.holds(Trait.PRODUCT)
            if split is None or not (RowKind.WEIGHT in kinds or is_gradient):
                if split and all(split.results):
                    self.splits[op] = split
                return self._free(op)
        terms = [i for i, kind in enumerate(kinds) if kind.is_term]
        if RowKind.LATE in kinds:
            return self._wait(op)
        if split and all(i in split.starts and kinds[i] is RowKind.SUM for i in terms):
            self.splits[op], self.terms[op] = split, split.starts
            results = [
                RowKind.ROWS if rows else RowKind[split.combine.upper()] for rows in split.results
            ]
            self._causes.update((value, Cause(op)) for value in op.outputs)
        elif terms and not split and RowKind.ROWS not in kinds and self._keeps_terms(op, program):
            results = [kinds[terms[0]]] * len(op.outputs)
            self._causes.update((value, self._cause(op.inputs)) for value in op.outputs)
        else:
            return self._wait(op)
        self.looped.add(op)
        self.kinds.update(zip(op.outputs, results, strict=True))

    def _split(self, op: Op) -> RowSplit | None:
        """A split that suits the rows of the results of `op`, and of its operands from the loop."""
        arrays = *op.inputs, *op.outputs
        fixed = [i for i, value in enumerate(op.inputs) if self.kinds[value] is RowKind.ROWS]
        fixed += range(len(op.inputs), len(arrays))
        for position in dict.fromkeys((*fixed, *range(len(op.inputs)))):
            if (rows := self.rows.get(arrays[position])) is None:
                continue
            if split := self.splitter.split(op, position, rows):
                found = split.operands + split.results
                if all(found[i] == self.rows.get(arrays[i]) for i in fixed):
                    return split
        return None

    def _keeps_terms(self, op: Op, program: Program) -> bool:
        """Whether `op` can work on each micro-batch's terms, in place of what they combine to.

        In a body, the alternative is to take the body apart. Outside one, only a gradient's ops are
        kept, and the cut pass decides which of them to move behind the loop.

        An op whose factor may be infinite always waits for the loop: `(4 - 2) * inf` is infinite,
        but `4 * inf - 2 * inf` is a NaN.
        """
        is_nested = program is not self._step
        terms = {i: self.kinds[v] for i, v in enumerate(op.inputs) if self.kinds[v].is_term}
        if op.effect or op.bodies or not (is_nested or op in self.backward):
            return False
        if set(terms.values()) != {RowKind.SUM}:
            name = terms[min(terms)].name.lower()
            return op.has(Trait.VIEW) or op.name in (f"p{name}", f"reduce_{name}")
        rule = rule_of(op)
        groups = rule.linear if rule else ()
        if isinstance(op, Collective):
            groups = () if op.name in ("pmax", "pmin") else (tuple(range(len(op.inputs))),)
        elif op.name == "convert_element_type" and op in self.backward:
            groups = ((0,),) if only_rounds(op) else groups
        for group in groups:
            if not set(terms) <= set(group):
                continue
            others = (op.inputs[i] for i in group if i not in terms)
            adds_no_more = is_nested or all(literal(program, value) == 0 for value in others)
            if adds_no_more and self._multipliers.are_safe(op, group, op in self.backward):
                self.terms[op] = group
                return True
        return False

    def _control(self, op: Op, way: str | None, is_nested: bool) -> None:
        """Sorts a scan, a while loop, a cond, a call or a `shard_map`, and the ops in it."""
        inside = [value for inner in op.walk() for value in (*inner.inputs, *inner.outputs)]
        # A recurrence over the batch alone, such as a discounted return, may be needed whole.
        are_data = all(self.kinds[value] is RowKind.DATA for value in op.inputs)
        is_recurrence = are_data and any(value in self.rows for value in carries_of(op))
        has_rows = any(value in self.rows for value in inside)
        if has_rows and not (is_recurrence and self._weights.isdisjoint(inside)):
            ends = self._sort_bodies(op, way)
            ops = [inner for body in op.bodies for inner in body.ops]
            values = (value for sources in ends for value in sources)
            is_looped = not self.looped.isdisjoint(ops) or RowKind.ROWS in map(
                self.kinds.get, values
            )
            if is_looped:
                return self._enter(op, ends)
            if all(map(self.is_free, op.inputs)) and not op.effect:
                self.entered.add(op)
        if all(map(self.is_free, op.inputs)) and not (op.effect and is_nested):
            return self._free(op)
        return self._wait(op)

    def _sort_bodies(self, op: Op, way: str | None) -> list[Sequence[Value]]:
        """Returns, for each result of `op`, the values in its bodies that it can come from."""
        for body in op.bodies:
            for outer, inner in zip(op.body_operands(), body.inputs, strict=True):
                self._pass(op, [outer], inner, self._entering(outer, inner))
        if not isinstance(op, Iteration):
            for body in op.bodies:
                self._sort(body, way)
            return list(zip(*(body.outputs for body in op.bodies), strict=True))

        carries = carries_of(op)
        for value in carries:
            if value in self.rows and self.is_free(value):
                self.kinds[value] = RowKind.ROWS

        def step(_: list[RowKind]) -> tuple[list[RowKind], None]:
            self._sort(op.body, way)
            for start, end in carried(op):
                kind = self.kinds[start].joined(self._leaving(end, start))
                self._pass(op, [start, end], start, kind)
            return [self.kinds[value] for value in carries], None

        fixed_point([self.kinds[value] for value in carries], step, RowKind.joined)
        if isinstance(op, While):
            for value, like in zip(op.test.inputs, op.body.inputs, strict=True):
                agrees = self.kinds[like] is not RowKind.ROWS or self.agree(like, value)
                self._pass(op, [like], value, self.kinds[like] if agrees else RowKind.LATE)
            self._sort(op.test, way)
        return [(value,) for value in (*carries, *op.body.outputs[op.carries :])]

    def _enter(self, op: Op, ends: Sequence[Sequence[Value]]) -> None:
        """Puts `op`, of which something runs on each micro-batch, into the loop if it can be."""
        decides = op.inputs[:1] if isinstance(op, Cond) else ()
        if isinstance(op, While):
            stops_alone = self.kinds[op.test.outputs[0]] is RowKind.MAX and _is_vmapped(op)
            decides = () if stops_alone else op.test.outputs
        for value, sources in zip(op.outputs, ends, strict=True):
            kind = reduce(RowKind.joined, (self._leaving(source, value) for source in sources))
            self._pass(op, sources, value, kind)
        inside = [value for body in op.bodies for value in body.inputs]
        late = [inner for body in op.bodies for inner in body.ops if inner in self.late]
        waiting = [v for v in (*inside, *op.outputs) if self.kinds[v] is RowKind.LATE]
        readers = [self._causes.get(value, Cause()).reader for value in waiting]
        if isinstance(op, Scan):
            # A scan can be taken apart, unless it and its body disagree on where the rows are.
            is_stuck = op in readers
        elif isinstance(op, While):
            is_stuck = bool(late or waiting or op.effect)
        else:
            # So can a cond or a call, if what waits in it needs no rows.
            late_ends = select(ends, [value in waiting for value in op.outputs])
            returns_rows = any(
                self.kinds[x] is RowKind.ROWS for sources in late_ends for x in sources
            )
            reads_rows = any(readers) or any(self.late[inner].reader for inner in late)
            is_stuck = returns_rows or reads_rows or op.effect
        if all(map(self.is_free, decides)) and not is_stuck:
            self.looped.add(op)
            self.entered.add(op)
            return
        around_late = (value for inner in late for value in (*inner.outputs, *inner.inputs))
        cause = self._cause([*decides, *around_late, *waiting])
        self._wait(op, Cause(cause.reducer, cause.reader or op))

    def _entering(self, outer: Value, inner: Value) -> RowKind:
        """The kind of what a body, or a barrier's reader, gets of the operand `outer`."""
        return RowKind.LATE if self.kinds[outer].is_term else self._leaving(outer, inner)

    def _leaving(self, source: Value, target: Value) -> RowKind:
        kind = self.kinds[source]
        return RowKind.LATE if kind is RowKind.ROWS and not self.agree(source, target) else kind

    def _pass(self, op: Op, sources: Sequence[Value], target: Value, kind: RowKind) -> None:
        """Gives `target` its `kind`, and the cause of the values that `op` makes it from."""
        cause = self._cause(sources)
        kinds = {self.kinds[value] for value in sources}
        if kind is RowKind.LATE and RowKind.ROWS in kinds and all(x <= RowKind.ROWS for x in kinds):
            cause = Cause(None, op)
        self.kinds[target], self._causes[target] = kind, cause

    def _free(self, op: Op) -> None:
        kind = max((self.kinds[value] for value in op.inputs), default=RowKind.DATA)
        is_weight = isinstance(op, Loop) or not self._weights.isdisjoint(op.outputs)
        self.kinds.update((value, RowKind.WEIGHT if is_weight else kind) for value in op.outputs)

    def _wait(self, op: Op, cause: Cause | None = None) -> None:
        cause = cause or self._cause(op.inputs)
        if cause.reader is None and any(self.kinds[value] is RowKind.ROWS for value in op.inputs):
            cause = Cause(cause.reducer, op)
        self.late[op] = cause
        for value in op.outputs:
            self.kinds[value] = RowKind.LATE
            # A scalar has no rows left, whatever it took to compute it.
            self._causes[value] = cause if value.ndim else Cause(cause.reducer or cause.reader)

    def _cause(self, values: Iterable[Value]) -> Cause:
        """The cause of the first of `values` that holds all rows, or else of the first term."""
        first = Cause()
        for value in values:
            if self.kinds[value] > RowKind.ROWS and (cause := self._causes.get(value)):
                if cause.reader:
                    return cause
                if first.reducer is None:
                    first = cause
        return first


def _is_vmapped(loop: While) -> bool:
    """Whether `loop` runs while any of some flags is set, and changes a carry only under them."""

    def computing(body: Program, value: Value) -> Hashable:
        while (op := body.producers.get(value)) and op.name == "broadcast_in_dim":
            value = op.inputs[0]
        # The test and the step each have their own inputs for the constants that both read.
        consts = loop.parts(loop.inputs).consts
        first = {x: body.inputs[consts.index(y)] for x, y in zip(body.inputs, consts, strict=False)}
        ops = tuple(substitute(op, first) for op in ancestors(body.ops, [value]))
        return program_signature(Program(body.inputs, ops, (first.get(value, value),)))

    test, step = loop.bodies
    if (any_of := test.producers.get(test.outputs[0])) is None or any_of.name != "reduce_or":
        return False
    flags = computing(test, any_of.inputs[0])
    for old, new in carried(loop):
        op = step.producers.get(new)
        keeps_old = op is not None and op.name == "select_n" and op.inputs[1] is old
        if not (op and keeps_old and computing(step, op.inputs[0]) == flags):
            return False
    return True


class OneBatch(Sorting):
    """The sorting for a single micro-batch, which has all rows, so that none can interact.

    The model's ops run as they are, and each result is a sum of one term.
    """

    def _sort(self, program: Program, around: str | None) -> None:
        self.backward = {op for op in program.ops if direction(op.tag.scope) == "backward"}
        gradients = descendants(program.ops, (v for op in self.backward for v in op.outputs))
        inputs = (value for value in program.inputs if value not in self._weights)
        batch = {value: self.rows[value] for value in inputs if value in self.rows}
        for op in program.ops:
            kinds = [self.kinds[value] for value in op.inputs]
            follows = not (direction(op.tag.scope) or gradients.isdisjoint(op.inputs))
            is_free = all(kind.is_free for kind in kinds)
            is_effect = op.effect and not op.bodies
            needs_no_loop = is_effect or follows or op in self._settled
            if is_free and (needs_no_loop or batch.keys().isdisjoint(op.inputs)):
                self._free(op)
            elif RowKind.LATE in kinds or follows or is_effect or op in self._postponed:
                self._wait(op)
            else:
                self.looped.add(op)
                self.splits[op] = RowSplit(
                    tuple(map(batch.get, op.inputs)), (None,) * len(op.outputs)
                )
                self.kinds.update(dict.fromkeys(op.outputs, RowKind.SUM))
