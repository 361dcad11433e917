"""Lists the other places that one mesh axis could have in a layout, or in an op's split.

Along "model", an array that is split as P("data", "model") could also be P("data"), a partial sum,
P(("data", "model")) or P(("model", "data")). Several axes can also move as one.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import lru_cache

from jaxpipe.ir.layout import Axes, Layout, ways
from jaxpipe.sharding.reshards import without
from jaxpipe.sharding.rule import Factor, Rule, Split, operand_layout, result_layout
from jaxpipe.sharding.solver import Solution

_SizeItems = tuple[tuple[str, int], ...]


@lru_cache(maxsize=1 << 12)
def layouts_along(
    axes: Axes, mesh: _SizeItems, shape: tuple[int, ...], now: Layout, may_grow: bool, may_sum: bool
) -> tuple[Layout, ...]:
    """`now`, and then the layouts that differ from it only in where `axes` are.

    Only if it `may_grow` does a part get larger, and only if it `may_sum` is one newly partial.
    """
    rest, found = now.without(*axes), [now]
    if may_grow or rest.dims == now.dims:
        found += [rest, rest.with_partial((*rest.partial, *axes))] if may_sum else [rest]
    for d, held in enumerate(rest.dims):
        for more in _with_axes(held, axes, shape[d], mesh):
            found.append(replace(rest, dims=(*rest.dims[:d], more, *rest.dims[d + 1 :])))
    return tuple(dict.fromkeys(found))


@lru_cache(maxsize=1 << 12)
def solutions_along(
    axes: Axes,
    mesh: _SizeItems,
    rule: Rule,
    lengths: tuple[tuple[Factor, int], ...],
    split: tuple[tuple[Factor, Axes], ...],
    operands: tuple[Layout, ...],
    is_product: bool,
) -> list[Solution]:
    """The other ways to run an op than with `split` on `operands`, as far as `axes` go.

    A product that they split stays split by them.
    """
    other_sums = [without(layout.partial, axes) for layout in operands]

    def solution(split: Split, summed: Collection[int] = ()) -> Solution:
        read, passing = [], set[str]()
        for i, factors in enumerate(rule.operands):
            partial = (*other_sums[i], *axes) if i in summed else other_sums[i]
            read.append(operand_layout(factors, split).with_partial(partial))
            passing.update(partial)
        made = (result_layout(factors, split, rule.combine) for factors in rule.results)
        results = tuple(x.with_partial((*x.partial, *passing), rule.combine) for x in made)
        return Solution(split, tuple(read), results)

    rest = {factor: kept for factor, held in split if (kept := without(held, axes))}
    found = []
    for factor, length in lengths:
        for more in _with_axes(rest.get(factor, ()), axes, length, mesh):
            found.append(solution(rest | {factor: more}))
    if not is_product or rest == dict(split):
        groups = rule.linear if rule.combine == "sum" else ()
        found += [solution(rest, group) for group in ((), *groups)]
    return [each for each in found if (each.split, each.operands) != (dict(split), operands)]


def _with_axes(held: Axes, axes: Axes, length: int, mesh: _SizeItems) -> list[Axes]:
    """The ways to add `axes` to those `held` on a dimension of `length`."""
    if length % ways((*held, *axes), dict(mesh)):
        return []
    return [(*held[:i], *axes, *held[i:]) for i in range(len(held), -1, -1)]
