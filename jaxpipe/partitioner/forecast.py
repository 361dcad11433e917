"""Foresees where a program would reshard, given its values' layouts, without rewriting it.

For `y = x @ w`, with `x` and `w` both split by rows over "data", the forecast has one `Site`. It
reads `w` whole, while `w` is held split, so there is a gather between the two. Each site is split
by the solver that `localize` uses, and partial sums last as long as they will there.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from jaxpipe.ir.analysis import only_sums
from jaxpipe.ir.control import carried
from jaxpipe.ir.layout import Axes, Layout, Sizes, ways
from jaxpipe.ir.loop import Loop, Result
from jaxpipe.ir.ops import Cond, Iteration, JoinStack, Scan, ShardMap, SplitStack, While, XlaCall
from jaxpipe.ir.partitioned import Partitioned
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.reductions import Reduction
from jaxpipe.ir.sub_axes import refined_layout
from jaxpipe.partitioner.experts import expert_layouts
from jaxpipe.partitioner.inferred import Inferred, Requests
from jaxpipe.partitioner.linearity import exact_groups, gradient_terms
from jaxpipe.partitioner.manual import manual_layouts
from jaxpipe.partitioner.relations import Relation, step_relations
from jaxpipe.partitioner.reshaping import divided_operand
from jaxpipe.partitioner.scope import job_of, may_stay_partial
from jaxpipe.partitioner.spanning import spanning_ops
from jaxpipe.sharding.reshards import Move, plan
from jaxpipe.sharding.rule import Factor, Rule, operand_layout
from jaxpipe.sharding.rules import rule_for
from jaxpipe.sharding.solver import Array, Solution, solve

_WHILE_TRIPS = 10
"""A guess at the steps of a while loop. It only has to make a reshard cheaper outside it."""


@dataclass(eq=False, slots=True)
class Site:
    """An op, or the passage of one value into a body, out of one or to the next step.

    Attributes:
      solution: Its split, and the layouts in which it reads its operands and makes its results.
      rule: Its other ways to run, or None if it has only this one.
      lengths: See `Relation`.
      computes: Whether it is a primitive, and not a passage.
      moves: The reshards before and after it, each with the value that it moves.
    """

    op: Op | None
    operands: Sequence[Value]
    results: Sequence[Value]
    solution: Solution
    rule: Rule | None = None
    lengths: tuple[tuple[Factor, int], ...] = ()
    computes: bool = False
    moves: Sequence[tuple[Value, Move]] = ()

    @property
    def values(self) -> tuple[Value, ...]:
        return *self.operands, *self.results

    @property
    def is_product(self) -> bool:
        return self.computes and self.op is not None and self.op.is_expensive


def all_agree(program: Program, inferred: Inferred, requests: Requests) -> bool:
    """Whether it is plain, without a forecast, that nothing has to be gathered or exchanged."""
    relations = step_relations(program, requests.successors)
    if not all(relation.agrees(inferred.dims) for relation in relations):
        return False
    related = {relation.op for relation in relations}
    reading = (op for op in program.walk() if op not in related and _lacks_rule(op))
    return not any(value in inferred.dims for op in reading for value in op.inputs)


def _lacks_rule(op: Op) -> bool:
    return isinstance(op, ShardMap) or rule_for(op) is None


class Forecast:
    """The sites of a step, and the layout in which each value is held.

    Attributes:
      programs: The step and its bodies, each with how often it runs in a step.
      home: The program that each value is in.
      loop_bodies: The bodies of micro-batch loops.
      sum_carries: The carries that a scan only adds to, as they enter its body and as they leave.
      over_ranks: The values that a spec splits over the pipe axis. They are taken to be whole.
      terms: The terms of the weights' gradients in loops, which are reduced once in a step.
    """

    def __init__(self, program: Program, inferred: Inferred, requests: Requests, mesh: Sizes):
        self.program, self.inferred, self._mesh = program, inferred, mesh
        self._pipe = requests.pipe_axis
        self.programs: dict[Program, int] = defaultdict(int)
        self.sum_carries: set[Value] = set()
        self._count_runs(program, 1)
        self.loop_bodies = {loop.body for loop in program.find(Loop)}
        self.home = {v: each for each in self.programs for v in (*each.inputs, *each.producers)}
        self._outputs = {value for each in self.programs for value in each.outputs}
        self.terms = gradient_terms(program)
        self._stacked: set[Value] = set()
        for loop in program.find(Loop):
            pairs = zip(loop.outputs, loop.reductions, strict=True)
            self._stacked.update(value for value, how in pairs if how is Reduction.STACK)

        self.held = {value: inferred.layout(value) for value in self.home}
        self._spanning = spanning_ops(program)
        self.over_ranks = {v for v, x in self.held.items() if requests.pipe_axis in x.sharded}
        for op in self._spanning:
            self.over_ranks.difference_update(op.inputs, op.outputs)
        for value in self.over_ranks:
            self.held[value] = self.held[value].without(requests.pipe_axis)

        self.sites = list(map(self._site, step_relations(program, requests.successors)))
        related = {site.op for site in self.sites}
        for op in (op for each in self.programs for op in each.ops if op not in related):
            if _lacks_rule(op):
                self.sites.append(self._fixed(op, op.inputs, op.outputs, self._required(op)))
        for value in program.outputs:
            if asked := requests.given.get(value):
                layout = refined_layout(asked.without(requests.pipe_axis), inferred.sizes)
                self.sites.append(self._fixed(None, [value], [], [layout.on(None)]))
        for site in self.sites:
            self.find_moves(site)

    def runs(self, value: Value) -> int:
        return self.programs[self.home[value]]

    def splitting(self, value: Value, axes: Axes) -> set[str]:
        """Those of `axes` that split `value`."""
        return set(axes).intersection(self.held[value].sharded)

    def job(self, value: Value, site: Site) -> Hashable:
        """The sites that read `value` share its reshards only if this is equal."""
        return job_of(site.op.tag) if site.op and self.home[value] in self.loop_bodies else None

    def find_moves(self, site: Site) -> None:
        sizes, moves = self.inferred.sizes, []
        for value, read in zip(site.operands, site.solution.operands, strict=True):
            moves += [(value, move) for move in plan(value.shape, self.held[value], read, sizes)]
        for value, made in zip(site.results, site.solution.results, strict=True):
            moves += [(value, move) for move in plan(value.shape, made, self.held[value], sizes)]
        site.moves = moves

    def may_be_partial(self, value: Value) -> bool:
        home, is_output = self.home[value], value in self._outputs
        if value not in home.producers or (is_output and home is self.program):
            return value in self.sum_carries
        return may_stay_partial(home, value, is_output, home in self.loop_bodies)

    def _count_runs(self, program: Program, runs: int) -> None:
        self.programs[program] += runs
        for op in program.ops:
            if isinstance(op, Loop | Iteration | Cond | XlaCall):
                trips = _WHILE_TRIPS if isinstance(op, While) else op.trips
                for body in op.bodies:
                    self._count_runs(body, runs * trips)
            for start, end in carried(op) if isinstance(op, Scan) else ():
                if only_sums(op.body, start, end):
                    self.sum_carries.update((start, end))

    def _site(self, relation: Relation) -> Site:
        """Splits the op of `relation`, and notes which of its results then stay partial sums."""
        op, sizes = relation.op, self.inferred.sizes
        operands = [value for value, _ in relation.operands]
        results = [value for value, _ in relation.results]
        held, goals = [self.held[v] for v in operands], [self.held[v] for v in results]
        rule, lengths = relation.rule, tuple(relation.lengths.items())
        if op and (solution := self._special(op, held, goals[0])):
            rule = None
        elif op and rule:
            groups = exact_groups(rule, op, self.home[results[0]], self.terms)
            rule = rule if groups == rule.linear else replace(rule, linear=groups)
            if op.name == "convert_element_type" and results[0] in self.terms:
                goals = [_with_sums_of(goals[0], held[0])]  # It is reduced after the loop.
            solution = solve(
                rule,
                lengths,
                _arrays(operands, held),
                _arrays(results, goals),
                tuple(sizes.items()),
                None if op in self._spanning else self._pipe,
                all(map(self.may_be_partial, results)),
                op.is_expensive,
            )
        else:
            rule, solution = self._passage(relation)
        for value, made in zip(results, solution.results, strict=True):
            if made.partial and made.combine == "sum" and self.may_be_partial(value):
                self.held[value] = _with_sums_of(self.held[value], made)
        if isinstance(op, Partitioned):  # It is split as `jax.jit` would split it.
            rule = None
        return Site(op, operands, results, solution, rule, lengths, bool(rule and relation.rule))

    def _passage(self, relation: Relation) -> tuple[Rule, Solution]:
        """A value passes as it is, and as a partial sum if it is accumulated or stacked."""
        op, [(source, before)], [(target, after)] = relation.op, relation.operands, relation.results
        is_summed = source in self.sum_carries or target in self.sum_carries
        is_stacked = isinstance(op, Scan) and target.ndim > source.ndim
        is_accumulated = isinstance(op, Result) or (isinstance(op, Loop) and target in op.outputs)
        is_linear = is_summed or is_stacked or is_accumulated

        held, sizes, split = self.held[source], self.inferred.sizes, {}
        for factor, axes in zip(before, held.dims, strict=True):
            if axes and factor is not None and relation.lengths[factor] % ways(axes, sizes) == 0:
                split[factor] = axes
        sums = held.partial if is_linear else ()
        read, made = (operand_layout(x, split).with_partial(sums) for x in (before, after))
        rule = Rule((before,), (after,), linear=((0,),) if is_linear else ())
        return rule, Solution(split, (read,), (made,))

    def _special(self, op: Op, operands: Sequence[Layout], result: Layout) -> Solution | None:
        """How `op` runs, if `localize` doesn't go by a rule for it."""
        if isinstance(op, SplitStack | JoinStack):
            read = Layout(((), *result.dims[1:]))
        elif op.name == "reshape" and op.inputs[0] in self._stacked:
            read = operands[0]  # The micro-batches' rows are exchanged, however they are split.
        elif dims := divided_operand(op, result.dims, self.inferred.sizes):
            read = Layout(dims)
        else:
            return expert_layouts(op, operands, result, self.inferred.batch_axes)
        read = _with_sums_of(read, operands[0])
        return Solution({}, (read,), (_with_sums_of(result, read),))

    def _required(self, op: Op) -> Sequence[Layout]:
        """The layouts in which an op without a rule reads its operands."""
        if isinstance(op, ShardMap):
            layouts, _ = manual_layouts(op, self._mesh)
            return [refined_layout(x.without(self._pipe), self.inferred.sizes) for x in layouts]
        return [Layout.replicated(value.ndim) for value in op.inputs]

    def _fixed(
        self,
        op: Op | None,
        operands: Sequence[Value],
        results: Sequence[Value],
        required: Sequence[Layout],
    ) -> Site:
        made = tuple(self.held[value] for value in results)
        return Site(op, operands, results, Solution({}, tuple(required), made))


def _arrays(values: Sequence[Value], layouts: Sequence[Layout]) -> tuple[Array, ...]:
    return tuple(Array(v.shape, v.itemsize, (x,)) for v, x in zip(values, layouts, strict=True))


def _with_sums_of(layout: Layout, other: Layout) -> Layout:
    """`layout`, partial where `other` is, unless it is sharded there."""
    return layout.with_partial(set(other.partial).difference(layout.sharded))
