"""The schedules that have names, and the choice among them."""

from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches

from jaxpipe.errors import JaxpipeError
from jaxpipe.schedules import round_robin, v_shape
from jaxpipe.schedules.greedy import Blueprint, fill
from jaxpipe.schedules.jobs import Orders, check_counts, check_size
from jaxpipe.schedules.packing import ALTERNATING, SPLIT_RHYTHMS, Rhythm, pack
from jaxpipe.schedules.search import search
from jaxpipe.schedules.simulator import Costs, check_costs, duration
from jaxpipe.schedules.table import Table, Ticks

_Recipe = Callable[[int, int, int, Costs], Ticks | None]
"""One way to lay a schedule out, given ranks, chunks on each, micro-batches and costs."""


@dataclass(frozen=True)
class _Family:
    recipes: tuple[_Recipe, ...]
    own_chunks: int = 1
    is_v_shape: bool = False


def _packed(orders: Callable[[int, int, int], Orders], *rhythms: Rhythm) -> tuple[_Recipe, ...]:
    def recipe(rhythm: Rhythm) -> _Recipe:
        return lambda p, v, m, _: pack(orders(p, v, m), p * v, rhythm)

    return tuple(map(recipe, rhythms))


def _zero_bubble(blueprint: Callable[[int, int, int], Blueprint]) -> tuple[_Recipe, ...]:
    """The first recipe wins a tie, so those that suffer least from wrong costs come first."""
    return (
        lambda p, v, m, costs: search(blueprint(p, v, m), m, costs),
        lambda p, v, m, _: fill(blueprint(p, v, m), line_up=True),
        lambda p, v, m, _: fill(blueprint(p, v, m), line_up=False),
    )


_FAMILIES = {
    "gpipe": _Family(_packed(round_robin.gpipe, ALTERNATING)),
    "eager_1f1b": _Family(_packed(round_robin.eager, ALTERNATING)),
    "interleaved": _Family(_packed(round_robin.eager, ALTERNATING), own_chunks=2),
    "1f1b": _Family(_packed(round_robin.one_f_one_b, *SPLIT_RHYTHMS)),
    "zb_h1": _Family(_zero_bubble(round_robin.zero_bubble)),
    "zb_interleaved": _Family(_zero_bubble(round_robin.zero_bubble), own_chunks=2),
    "zb_v": _Family(_zero_bubble(v_shape.zero_bubble), v_shape.CHUNKS, is_v_shape=True),
    "v_half": _Family(_zero_bubble(v_shape.half), v_shape.CHUNKS, is_v_shape=True),
}
_ALIASES = {"fthenb": "gpipe", "vpp": "interleaved"}
NAMES = (*_FAMILIES, *_ALIASES)


def placement(name: str, ranks: int, chunks: int | None) -> tuple[int, ...]:
    """The rank of each chunk. `chunks` counts one rank's; None is the schedule's own number."""
    family = _family("eager_1f1b" if name == "auto" else name)
    chunks = family.own_chunks if chunks is None else chunks
    check_counts(ranks=ranks, chunks=chunks)
    check_size(ranks, ranks * chunks, 1)
    if not family.is_v_shape:
        return round_robin.placement(ranks, chunks)
    if chunks != v_shape.CHUNKS:
        raise JaxpipeError(
            f"Schedule {name!r} puts {v_shape.CHUNKS} chunks on each rank, but chunks={chunks}.\n"
            "Leave chunks out, or use 'zb_interleaved', which takes any number."
        )
    return v_shape.placement(ranks)


def build(name: str, ranks: int, chunks: int | None, microbatches: int, costs: Costs) -> Table:
    """The table of a named schedule, laid out in the way that simulates fastest.

    The ways are compared on a short step of fixed length. That is cheap, and it keeps the winner,
    and so the memory that a step needs, from changing with the number of micro-batches.
    """
    recipes = _family(name).recipes
    owners = placement(name, ranks, chunks)
    check_counts(microbatches=microbatches)
    check_size(ranks, len(owners), microbatches)
    check_costs(costs, name, len(owners))

    def lay_out(recipe: _Recipe, count: int) -> Table | None:
        ticks = recipe(ranks, len(owners) // ranks, count, costs)
        return Table(_ALIASES.get(name, name), owners, ticks) if ticks else None

    short = min(microbatches, max(4 * ranks, 12))
    trials = {recipe: table for recipe in recipes if (table := lay_out(recipe, short))}
    ranking = sorted(trials, key=lambda recipe: duration(trials[recipe], costs))
    if short == microbatches:
        return trials[ranking[0]]
    return next(table for recipe in ranking if (table := lay_out(recipe, microbatches)))


def choose(
    ranks: int,
    chunks: int | None,
    microbatches: int,
    costs: Costs,
    memory: Callable[[Table], float],
    *,
    v_shapes: bool,
) -> Table:
    """The fastest named schedule that needs no more `memory` than the eager one, which wins ties.

    `gpipe` is left out: it has the same ticks as the eager schedule, in another order.
    """
    chunks = 1 if chunks is None else chunks
    if chunks == 1:
        names = ["eager_1f1b", "1f1b", "zb_h1"]
    else:
        names = ["interleaved", "1f1b", "zb_interleaved"]
    if v_shapes and chunks == v_shape.CHUNKS:
        # On two ranks, both have the same capacity, so one search serves.
        names += ["zb_v", "v_half"] if ranks > 2 else ["zb_v"]
    tables = [build(name, ranks, chunks, microbatches, costs) for name in names]
    eager = tables[0]
    tables.sort(key=lambda table: duration(table, costs))
    faster = tables[: tables.index(eager)]
    if not faster:
        return eager
    budget = memory(eager)
    return next((table for table in faster if memory(table) <= budget), eager)


def _family(name: str) -> _Family:
    if name not in NAMES:
        closest = get_close_matches(str(name).lower(), ("auto", *NAMES), n=1)
        guess = f" Did you mean {closest[0]!r}?" if closest else ""
        raise JaxpipeError(
            f"There is no schedule named {name!r}.{guess}\n"
            f"Use 'auto', a jaxpipe.Schedule, or one of {', '.join(NAMES)}."
        )
    return _FAMILIES[_ALIASES.get(name, name)]
