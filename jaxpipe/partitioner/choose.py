"""Settles conflicts between layouts, by the seconds that they cost a step.

Say that logits are split by rows, and their labels by position. Propagation gives the one-hot
labels whichever layout reaches them first, and then an array as large as the logits may have to
move, where the labels would do. No single op can see that.

So for one mesh axis at a time, each value chooses the dimension that the axis splits, and each op
the factor. An op costs its time on one device. A value that is made or read in another layout than
its own costs the collectives between the two. Both count as often as they run, which also moves a
gather out of a loop. `conflicts.py` limits the choices, and `labelling.py` finds the cheapest.

One turn for each axis can fall short. Rows that are split as P(("a", "b")) gain little until both
axes have moved, and an axis may have settled beside another that then left. Those get a turn more.
Last, `sequence.py` splits the work that tensor parallelism would have each device repeat.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxpipe.ir.layout import Axes, Layout
from jaxpipe.ir.program import Program, Value
from jaxpipe.partitioner.conflicts import GATHERS, Conflicts, Freedom
from jaxpipe.partitioner.forecast import Forecast, Site, all_agree
from jaxpipe.partitioner.inferred import Inferred, Requests
from jaxpipe.partitioner.labelling import CostGraph
from jaxpipe.partitioner.seconds import Seconds
from jaxpipe.partitioner.sequence import axes_for_tokens, part_for_rows, split_tokens
from jaxpipe.partitioner.spanning import split_spanning_chunks
from jaxpipe.sharding.alternatives import layouts_along, solutions_along
from jaxpipe.sharding.solver import Solution
from jaxpipe.target.timer import Timer


def choose(program: Program, seeds: Inferred, requests: Requests, timer: Timer) -> Inferred:
    """The layouts for `program`. They differ from `seeds` only around conflicts and all-reduces."""
    is_settled = not seeds.dims or all_agree(program, seeds, requests)
    seeds = split_spanning_chunks(program, seeds, requests.pipe_axis)
    if is_settled and not axes_for_tokens(seeds, requests, timer):
        return seeds
    forecast = Forecast(program, seeds, requests, timer.links.sizes)
    if part := part_for_rows(forecast, axes_for_tokens(seeds, requests, timer)):
        finer = Forecast(program, seeds.with_sub_axes(*part), requests, timer.links.sizes)
        found, splits_tokens = _chosen(finer, requests, timer, is_settled)
        if splits_tokens:
            return found
    return _chosen(forecast, requests, timer, is_settled)[0]


def _chosen(
    forecast: Forecast, requests: Requests, timer: Timer, is_settled: bool
) -> tuple[Inferred, bool]:
    """The best layouts from `forecast` on, and whether they have gained sequence parallelism."""
    seeds = forecast.inferred
    conflicts, seconds = Conflicts(forecast, requests), Seconds(timer, seeds.sizes)
    changed: dict[Site, Axes] = {}
    has_hoisted = False
    for axes in () if is_settled else _turns(forecast, changed):
        if requests.pipe_axis not in axes and (freedom := conflicts.freedom(axes)):
            before = {value: forecast.splitting(value, axes) for value in freedom.stored}
            changed |= dict.fromkeys(_Problem(forecast, axes, freedom, seconds).solve(), axes)
            has_hoisted |= any(old - forecast.splitting(v, axes) for v, old in before.items())
    allowed = axes_for_tokens(seeds, requests, timer)
    by_tokens = split_tokens(forecast, allowed, conflicts.fixed, seconds) if allowed else {}
    changed |= by_tokens

    chosen = {value for site in changed for value in site.values} - conflicts.fixed
    dims = {**seeds.dims, **{value: forecast.held[value].dims for value in chosen}}
    dims = {value: axes for value, axes in dims.items() if any(axes)}
    found = replace(seeds, dims=dims, chosen=chosen, has_hoisted=has_hoisted)
    splits = {}
    for site in changed:
        if site.op and site.computes and forecast.over_ranks.isdisjoint(site.values):
            splits[site.results[0]] = found.signature(site.op), site.solution.split
    return replace(found, splits=splits), bool(by_tokens)


def _turns(forecast: Forecast, changed: Mapping[Site, Axes]) -> Iterator[Axes]:
    """The axes to settle, in order. `changed` gains each site's last turn meanwhile."""
    yield from ((axis,) for axis in forecast.inferred.sizes)
    again = []
    for site in forecast.sites:
        for _, move in site.moves:
            for held in move.source.dims if move.kind in GATHERS else ():
                leaving = tuple(axis for axis in held if axis in move.axes)
                if len(leaving) > 1 or (leaving and changed.get(site, leaving) != leaving):
                    again.append(leaving)
    yield from dict.fromkeys(again)


class _Options(NamedTuple):
    """A node of the graph, and the layout that each of its labels gives to one value."""

    number: int
    layouts: tuple[Layout, ...]


class _Problem:
    """Where `axes` should be in each value and op, with the other axes as they are.

    Each value and each site is a node of a graph, and its present choice is its label 0.
    """

    def __init__(self, forecast: Forecast, axes: Axes, freedom: Freedom, seconds: Seconds) -> None:
        self._forecast, self._axes, self._freedom, self._seconds = forecast, axes, freedom, seconds
        self._mesh = tuple(forecast.inferred.sizes.items())
        self._graph = CostGraph()
        self._values: dict[Value, _Options] = {}
        self._shared: dict[tuple[Value, Hashable], _Options] = {}
        self._sites = [site for site in forecast.sites if not freedom.free.isdisjoint(site.values)]
        self._readers = Counter(
            (value, forecast.job(value, site)) for site in self._sites for value in site.operands
        )

    def solve(self) -> list[Site]:
        """Puts the best choices into the forecast. Returns the sites that they affect."""
        choices = {site: self._add_site(site) for site in self._sites}
        around = {self._held(value).number for value in self._freedom.moved}
        around.update(choices[site][0] for site in self._freedom.starts if site in choices)
        labels = self._graph.solve(around, [node.number for node in self._shared.values()])
        changed, affected = set(), []
        for value, node in self._values.items():
            if label := labels[node.number]:
                self._forecast.held[value] = node.layouts[label]
                changed.add(value)
        for site, (number, solutions) in choices.items():
            if labels[number] or not changed.isdisjoint(site.values):
                site.solution = solutions[labels[number]]
                self._forecast.find_moves(site)
                affected.append(site)
        return affected

    def _add_site(self, site: Site) -> tuple[int, Sequence[Solution]]:
        """Adds the node of `site` and its edges. Returns its number, and what its labels mean."""
        sources = {i: self._source(v, site) for i, v in enumerate(site.operands) if v.ndim}
        solutions, costs = [site.solution], np.zeros(1)
        if site.rule and site not in self._freedom.pinned:
            split, read = tuple(site.solution.split.items()), site.solution.operands
            solutions += solutions_along(
                self._axes, self._mesh, site.rule, site.lengths, split, read, site.is_product
            )
            costs = np.zeros(len(solutions))
            if site.op and site.computes:
                once = self._seconds.running(site.op, site.rule.operands, solutions)
                costs = self._forecast.runs(site.results[0]) * once
        number = self._graph.add_node(costs)

        for i, source in sources.items():
            wanted = tuple([each.operands[i] for each in solutions])
            self._connect(site.operands[i], source, _Options(number, wanted))
        for i, value in enumerate(site.results):
            if value.ndim:
                made = tuple([each.results[i] for each in solutions])
                self._connect(value, _Options(number, made), self._held(value))
        return number, solutions

    def _held(self, value: Value) -> _Options:
        """The node for the layout in which `value` is held."""
        if value not in self._values:
            freedom, now = self._freedom, self._forecast.held[value]
            layouts: tuple[Layout, ...] = (now,)
            if value in freedom.free:
                may_grow = value not in freedom.stored or value in freedom.gatherable
                may_sum = self._forecast.may_be_partial(value)
                layouts = layouts_along(self._axes, self._mesh, value.shape, now, may_grow, may_sum)
            costs = self._forecast.runs(value) * self._seconds.holding(value, layouts)
            self._values[value] = _Options(self._graph.add_node(costs), layouts)
        return self._values[value]

    def _source(self, value: Value, site: Site) -> _Options:
        """The node that `site` reads `value` from. Several readers in one job share a reshard."""
        held, key = self._held(value), (value, self._forecast.job(value, site))
        if self._readers[key] < 2 or (site.is_product and value in self._freedom.fsdp_weights):
            return held
        if key not in self._shared:
            now, may_sum = held.layouts[0], self._forecast.may_be_partial(value)
            layouts = layouts_along(self._axes, self._mesh, value.shape, now, True, may_sum)
            self._shared[key] = _Options(self._graph.add_node(np.zeros(len(layouts))), layouts)
            self._connect(value, held, self._shared[key])
        return self._shared[key]

    def _connect(self, value: Value, source: _Options, target: _Options) -> None:
        once = self._seconds.resharding(value, source.layouts, target.layouts)
        self._graph.add_edge(source.number, target.number, self._forecast.runs(value) * once)
