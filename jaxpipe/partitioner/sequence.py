"""Chooses sequence parallelism: splits by tokens what tensor parallelism has each device repeat.

In `x + mlp(norm(x))`, with the MLP's weights split over "model", the last matmul leaves a partial
sum. After its all-reduce, every device adds and normalizes all tokens. An all-reduce is a
reduce-scatter and then a gather, and between those two each device has only its share of the
tokens. So the addition and the next norm can go there, and cost a share of their time and memory
(V. Korthikanti et al., "Reducing activation recomputation in large transformer models", 2022).

No single op gains by that, since it would need a gather of its own. So a dimension of the sum is
followed through all the ops that can be split along it, up to those that read split weights. That
*region* is mostly the residual stream of all layers, with its gradient. It is priced as a whole.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence, Set
from dataclasses import replace

from jaxpipe.ir.layout import Axes, Layout, ways
from jaxpipe.ir.ops import Constraint
from jaxpipe.ir.program import Value
from jaxpipe.partitioner.forecast import Forecast, Site
from jaxpipe.partitioner.inferred import Inferred, Requests
from jaxpipe.partitioner.seconds import Seconds
from jaxpipe.sharding.alternatives import solutions_along
from jaxpipe.sharding.reshards import without
from jaxpipe.sharding.rule import Factor, Factors
from jaxpipe.sharding.solver import Solution
from jaxpipe.target.timer import Timer

_Reshard = tuple[Value, Layout, Layout, Hashable]
"""A value, its layouts before and after, and the job whose readers share that reshard."""


def axes_for_tokens(inferred: Inferred, requests: Requests, timer: Timer) -> set[str]:
    """The axes that split some arrays but not the batch, if the hardware is GPUs."""
    if not timer.platform.uses_nccl:
        return set()
    used = {axis for dims in set(inferred.dims.values()) for axes in dims for axis in axes}
    return used - {requests.pipe_axis, *inferred.data_axes}


def part_for_rows(forecast: Forecast, allowed: Set[str]) -> tuple[str, int] | None:
    """An axis and the size of a sub-axis for the rows, if the largest sum has too few for it all.

    With 2 rows on `model=4`, a quarter of each row would have to be copied into place after every
    gather. Half of one row is consecutive in memory.
    """
    sums = _sums(forecast, allowed) if allowed else {}
    if not sums:
        return None
    value, (axis, *_) = next(iter(sums.items()))
    sizes = forecast.inferred.sizes
    shape = forecast.held[value].without(*allowed).local_shape(value.shape, sizes)
    are_few = value.ndim > 2 and 1 < shape[0] < sizes[axis] and sizes[axis] % shape[0] == 0
    return (axis, shape[0]) if are_few else None


def split_tokens(
    forecast: Forecast, allowed: Set[str], fixed: Set[Value], seconds: Seconds
) -> dict[Site, Axes]:
    """Splits the regions that pay in `forecast`. Returns the sites that change, with their axes."""
    graph = _Graph(forecast, allowed, fixed)
    changed: dict[Site, Axes] = {}
    tried: set[tuple[Value, int, Axes]] = set()
    used: dict[Value, Axes] = defaultdict(tuple)
    for value, summed in graph.sums.items():
        # The first dimension is the best, since its parts are consecutive in memory.
        for dim in range(value.ndim - 1):
            axes = _dividing(forecast, value, dim, without(summed, used[value]))
            if not axes or (value, dim, axes) in tried:
                continue
            region = _Region(graph, axes, value, dim)
            tried.update((member, its_dim, axes) for member, its_dim in region.dims.items())
            if sites := region.split_if_faster(seconds):
                changed |= dict.fromkeys(sites, axes)
                for member in region.dims:
                    used[member] += axes
    return changed


def _dividing(forecast: Forecast, value: Value, dim: int, axes: Axes) -> Axes:
    """As many of the first `axes` as can split the dimension `dim` of `value` further."""
    held = forecast.held[value].without(*axes).dims[dim]
    while axes and value.shape[dim] % ways((*held, *axes), forecast.inferred.sizes):
        axes = axes[:-1]
    return axes


def _sums(forecast: Forecast, allowed: Set[str]) -> dict[Value, Axes]:
    """The activations that are reduced over some `allowed` axes, with those, the largest first."""
    found = {}
    for site in forecast.sites:
        for value, move in site.moves:
            is_activation = value not in forecast.inferred.weights and value not in forecast.terms
            is_sum = is_activation and value.ndim > 1 and move.kind in ("psum", "psum_scatter")
            if is_sum and (axes := tuple(axis for axis in move.axes if axis in allowed)):
                found[value] = axes
    return dict(sorted(found.items(), key=lambda each: -each[0].size))


class _Graph:
    """Which sites read and make each value of a forecast.

    Attributes:
      fixed: The values that keep their layouts.
      pinned: Those that the user has pinned. Their readers don't take a slice in their place.
      sums: The values from which a region can start.
    """

    def __init__(self, forecast: Forecast, allowed: Set[str], fixed: Set[Value]) -> None:
        self.forecast = forecast
        self.fixed = {*fixed, *forecast.inferred.weights, *forecast.program.outputs}
        self.pinned = {x.results[0] for x in forecast.sites if isinstance(x.op, Constraint)}
        self.order = {site: i for i, site in enumerate(forecast.sites)}
        self.readers: dict[Value, list[Site]] = defaultdict(list)
        self.makers: dict[Value, list[Site]] = defaultdict(list)
        for site in forecast.sites:
            for value in site.operands:
                self.readers[value].append(site)
            for value in site.results:
                self.makers[value].append(site)
        self.sums = _sums(forecast, allowed)


class _Region:
    """The values and sites that `axes` could split together with the dimension `dim` of `start`.

    Attributes:
      dims: The dimension of each value.
      factors: The factor of each site.
    """

    def __init__(self, graph: _Graph, axes: Axes, start: Value, dim: int) -> None:
        self._graph, self._forecast, self._axes = graph, graph.forecast, axes
        self._sizes = graph.forecast.inferred.sizes
        self.dims: dict[Value, int] = {}
        self.factors: dict[Site, Factor] = {}
        due = [(start, dim)]
        for value, dim in due:  # It grows meanwhile.
            if value in self.dims or not self._can_split(value, dim):
                continue
            self.dims[value] = dim
            for site in (*graph.readers[value], *graph.makers[value]):
                factor = None if site in self.factors else self._factor(site, value, dim)
                if factor is not None:
                    self.factors[site] = factor
                    due += self._reached(site, factor)

    def split_if_faster(self, seconds: Seconds) -> Sequence[Site]:
        """Puts the split into the forecast if it saves time. Returns the sites that it affects."""
        forecast, graph = self._forecast, self._graph
        around = {x for value in self.dims for x in (*graph.readers[value], *graph.makers[value])}
        sites = sorted(around, key=graph.order.__getitem__)
        layouts = {value: forecast.held[value] for value in self.dims}
        solutions = {site: site.solution for site in sites}
        before = self._seconds(sites, seconds)
        self._split(sites)
        if self._seconds(sites, seconds) < before:
            for site in sites:
                forecast.find_moves(site)
            return sites
        forecast.held.update(layouts)
        for site, solution in solutions.items():
            site.solution = solution
        return ()

    def _can_split(self, value: Value, dim: int) -> bool:
        divides = _dividing(self._forecast, value, dim, self._axes) == self._axes
        return divides and value.size > 0 and value not in self._graph.fixed

    def _factor(self, site: Site, value: Value, dim: int) -> Factor | None:
        """The factor of `site` that is the dimension `dim` of `value`, if the axes may split it."""
        arrays = _labelled(site)
        factor = next((factors[dim] for array, factors in arrays if array is value), None)
        if factor is None or not self._graph.fixed.isdisjoint(site.results):
            return None
        if any(array in self._graph.pinned and factor in factors for array, factors in arrays):
            return None
        kept = without(site.solution.split.get(factor, ()), self._axes)
        if dict(site.lengths)[factor] % ways((*kept, *self._axes), self._sizes):
            return None

        # An op on split weights, or on the columns that those made, stays as it is. Only a norm's
        # scale, which is no larger than one token, may be gathered for the region.
        is_split = bool(self._forecast.splitting(value, self._axes))
        for array, factors in arrays:
            if self._forecast.splitting(array, self._axes):
                is_scale = array.size <= value.size // value.shape[dim] and not site.is_product
                is_scale &= sum(length > 1 for length in array.shape) <= 1
                if not (is_split if factor in factors else is_scale):
                    return None
        return factor

    def _reached(self, site: Site, factor: Factor) -> Iterator[tuple[Value, int]]:
        """The arrays of `site` that are split with it. Other operands are only sliced for it."""
        largest = max(value.size for value in site.values)
        for value, factors in _labelled(site):
            if factor not in factors or value in self.dims:
                continue
            dim = factors.index(factor)
            is_whole = self._forecast.held[value] == self._forecast.held[value].without(*self._axes)
            if value in site.results or value in self._graph.sums or not is_whole:
                yield value, dim
            elif value.size == largest:
                readers = self._graph.readers[value]
                if all(self._factor(reader, value, dim) is not None for reader in readers):
                    yield value, dim

    def _split(self, sites: Sequence[Site]) -> None:
        """Terms of a sum are still added up before they are reduce-scattered, once."""
        held = self._forecast.held
        for value in self.dims:
            if not self._is_partial(held[value]):
                held[value] = self._with_axes(value)
        for site in sites:
            arrays = [value for value in site.operands if value.ndim]
            adds_terms = arrays and all(self._is_partial(held[value]) for value in arrays)
            adds_terms = adds_terms and all(map(self._is_partial, site.solution.results))
            if site in self.factors and not adds_terms:
                site.solution = self._solution(site)
                for value in self.dims.keys() & site.results:
                    held[value] = self._with_axes(value)

    def _is_partial(self, layout: Layout) -> bool:
        return set(self._axes).issubset(layout.partial)

    def _with_axes(self, value: Value) -> Layout:
        rest = self._forecast.held[value].without(*self._axes)
        dims = list(rest.dims)
        dims[self.dims[value]] += self._axes
        return replace(rest, dims=tuple(dims))

    def _solution(self, site: Site) -> Solution:
        assert site.rule is not None
        now, mesh, factor = site.solution, tuple(self._sizes.items()), self.factors[site]
        split = tuple(now.split.items())
        others = solutions_along(
            self._axes, mesh, site.rule, site.lengths, split, now.operands, True
        )
        wanted = *without(now.split.get(factor, ()), self._axes), *self._axes
        return next(each for each in (now, *others) if each.split.get(factor) == wanted)

    def _seconds(self, sites: Sequence[Site], seconds: Seconds) -> float:
        """The time of `sites` and their reshards in a step."""
        forecast, total = self._forecast, 0.0
        for value in self.dims:
            total += forecast.runs(value) * seconds.holding(value, (forecast.held[value],)).item()
        for site in sites:
            if site.op and site.rule and site.computes:
                once = seconds.running(site.op, site.rule.operands, [site.solution]).item()
                total += forecast.runs(site.results[0]) * once
        for (value, source, target, _), is_awaited in self._reshards(sites).items():
            once = seconds.resharding(value, (source,), (target,)).item()
            once *= 1 if is_awaited else seconds.exposed
            once += seconds.transposing(value, source, target)
            is_gradient = value in forecast.terms and value not in self.dims
            is_after_loop = is_gradient and source.dims == target.dims
            total += once if is_after_loop else forecast.runs(value) * once
        return total

    def _reshards(self, sites: Sequence[Site]) -> dict[_Reshard, bool]:
        """The reshards around `sites`, and whether a job has to wait for each.

        It needn't for the operand of a weight's gradient, which is a matmul that sums over tokens.
        """
        forecast, found = self._forecast, defaultdict[_Reshard, bool](bool)
        for site in sites:
            for i, (value, factors) in enumerate(_labelled(site)[: len(site.operands)]):
                can_wait = site.is_product and value in self.dims
                can_wait = can_wait and factors[self.dims[value]] not in _labelled(site)[-1][1]
                job = forecast.job(value, site)
                found[value, forecast.held[value], site.solution.operands[i], job] |= not can_wait
            for value, made in zip(site.results, site.solution.results, strict=True):
                found[value, made, forecast.held[value], None] = True
        return {key: is_awaited for key, is_awaited in found.items() if key[1] != key[2]}


def _labelled(site: Site) -> list[tuple[Value, Factors]]:
    """The operands and results of `site`, with their labels. Without a rule, those are None."""
    if site.rule is None:
        return [(value, (None,) * value.ndim) for value in site.values]
    return list(zip(site.values, (*site.rule.operands, *site.rule.results), strict=True))
