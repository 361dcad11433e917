"""Chooses how one op is split, from its rule and the layouts of its operands and results.

In `x + bias`, `x` may be split by rows and the bias by features, over the same axis. Each array
offers its split to the op. Rows would gather the bias, and features would exchange all of `x`, so
rows win. Only this op is looked at: `partitioner/choose.py` settles what concerns several.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from jaxpipe.ir.layout import Axes, Layout, Sizes, ways
from jaxpipe.sharding import reshards
from jaxpipe.sharding.rule import Factor, Factors, Rule, Split, operand_layout, result_layout

_LATER = 0.999
"""Of two equal reshards, take the later one: by then it may be shared, or not needed."""

_Offer = tuple[Factor, Axes]


class Array(NamedTuple):
    """An operand or a result, as the solver sees it.

    An operand's `layouts` are those in which it is at hand, the one that its op made first. A
    result has one, its goal: the layout that propagation inferred for it.
    """

    shape: tuple[int, ...]
    itemsize: int
    layouts: tuple[Layout, ...]


class Solution(NamedTuple):
    """A split, with the layouts in which the op then reads its operands and makes its results."""

    split: Split
    operands: tuple[Layout, ...]
    results: tuple[Layout, ...]


def reshard_bytes(array: Array, source: Layout, target: Layout, sizes: Sizes) -> float:
    moves = reshards.plan(array.shape, source, target, sizes)
    return array.itemsize * sum(move.sent for move in moves)


@lru_cache(maxsize=1 << 14)
def solve(
    rule: Rule,
    lengths: tuple[tuple[Factor, int], ...],
    operands: tuple[Array, ...],
    results: tuple[Array, ...],
    mesh: tuple[tuple[str, int], ...],
    excluded: str | None,
    may_defer: bool,
    is_product: bool = False,
    chosen: tuple[_Offer, ...] | None = None,
) -> Solution:
    """The split that sends the fewest bytes, now and to bring the results to their goals.

    A split that the arrays agree on is kept if the operands are ready for it. Its partial results
    may look dear here, but a gradient is reduced only once in a step. If an operand has to move,
    any split may win, so the smaller operands move. A product is the exception. It keeps what is
    agreed, since one op's cost would often favour gathering the batch over gathering a weight. And
    it is split over as many devices as its arrays are.

    Args:
      rule: The op's rule.
      lengths: What each factor's count of parts must divide.
      operands: See `Array`.
      results: See `Array`.
      mesh: The size of each axis.
      excluded: An axis that the op may not use.
      may_defer: Whether a partial result could stay partial for a while. If so, partial operands
        stay partial even where that saves nothing yet.
      is_product: Whether the op's arithmetic matters more than its bytes.
      chosen: The split, if only what stays partial is left to decide.
    """
    sizes = dict(mesh)

    def now(option: Solution) -> float:
        return sum(
            min(reshard_bytes(array, source, target, sizes) for source in array.layouts)
            for array, target in zip(operands, option.operands, strict=True)
        )

    def price(option: Solution) -> tuple[int, float, int, bool]:
        later = sum(
            reshard_bytes(array, source, array.layouts[0], sizes)
            for array, source in zip(results, option.results, strict=True)
        )
        kept = any(layout.partial for layout in option.operands)
        parts = math.prod(ways(axes, sizes) for axes in option.split.values())
        sent = now(option) + later * (1.001 if kept and not may_defer else _LATER)
        return -parts if is_product else 0, sent, -parts, kept

    def best(splits: Iterable[Split]) -> Solution:
        options = (x for split in splits for x in _options(rule, split, operands, excluded))
        return min(options, key=price)

    # A copy of a spanning chunk's op may run on one rank, and then can't use the chosen split.
    if chosen is not None and all(
        excluded not in axes and dict(lengths)[factor] % ways(axes, sizes) == 0
        for factor, axes in chosen
    ):
        return best([dict(chosen)])
    held = _offers(operands, rule.operands, dict(lengths), sizes, excluded)
    inferred = _offers(results, rule.results, dict(lengths), sizes, excluded)
    splits, agreed = list(_splits([*held, *inferred])), _agreed(held, inferred)
    found = best(
        split
        for split in splits
        if all(split.get(factor, ())[: len(axes)] == axes for factor, axes in agreed.items())
    )
    return best(splits) if agreed and not is_product and now(found) else found


def _offers(
    arrays: Sequence[Array],
    labels: Sequence[Factors],
    lengths: Mapping[Factor, int],
    sizes: Sizes,
    excluded: str | None,
) -> list[_Offer]:
    """The axes that `arrays` have on each factor, and each shorter run of them."""
    offers = []
    for array, factors in zip(arrays, labels, strict=True):
        for factor, axes in zip(factors, array.layouts[0].dims, strict=True):
            for count in range(1, len(axes) + 1) if factor is not None else ():
                first = axes[:count]
                if excluded not in first and lengths[factor] % ways(first, sizes) == 0:
                    offers.append((factor, first))
    return offers


def _agreed(held: Sequence[_Offer], inferred: Sequence[_Offer]) -> Split:
    """The splits that an operand shares with a result's goal or with another operand."""
    found: dict[Factor, Axes] = {}
    for factor, axes in held:
        has_rival = any(other != factor and set(theirs) & set(axes) for other, theirs in held)
        agreed = (factor, axes) in inferred or (held.count((factor, axes)) > 1 and not has_rival)
        taken = {axis for other, theirs in found.items() if other != factor for axis in theirs}
        if agreed and taken.isdisjoint(axes):
            found[factor] = axes
    return found


def _splits(offers: Sequence[_Offer]) -> Iterator[Split]:
    """Every way to take some of `offers`."""
    choices: dict[Factor, dict[Axes, None]] = {}
    for factor, axes in offers:
        choices.setdefault(factor, {(): None})[axes] = None
    for picked in itertools.product(*choices.values()):
        used = [axis for axes in picked for axis in axes]
        if len(set(used)) == len(used):
            yield {factor: axes for factor, axes in zip(choices, picked, strict=True) if axes}


def _options(
    rule: Rule, split: Split, operands: Sequence[Array], excluded: str | None
) -> Iterator[Solution]:
    """The solutions with `split`.

    In the first, every partial operand is reduced before the op. In the others, the operands of one
    of the rule's `linear` groups stay partial on some axes.
    """
    inputs = [operand_layout(factors, split) for factors in rule.operands]
    outputs = [result_layout(factors, split, rule.combine) for factors in rule.results]
    yield Solution(split, tuple(inputs), tuple(outputs))

    used = {excluded, *(axis for axes in split.values() for axis in axes)}
    for group in rule.linear if rule.combine == "sum" else ():
        sums = [operands[i].layouts[0] for i in group if operands[i].layouts[0].combine == "sum"]
        axes = sorted({axis for layout in sums for axis in layout.partial} - used)
        for count in range(len(axes), 0, -1):
            for kept in itertools.combinations(axes, count):
                yield Solution(
                    split,
                    tuple(x.with_partial(kept) if i in group else x for i, x in enumerate(inputs)),
                    tuple(x.with_partial((*x.partial, *kept)) for x in outputs),
                )
