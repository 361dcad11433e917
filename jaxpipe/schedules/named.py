"""Builds the table of a schedule from its name, and chooses a schedule for "auto".

A name fixes where the chunks are and how many activations a rank may hold. There can still be
several ways to assign its jobs to ticks, and the jobs' costs decide which is fastest. So each name
has one or more *builders*, whose tables the simulator compares. The schedules themselves, and their
papers, are in `round_robin` and `v_shape`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from jaxpipe.errors import JaxpipeError, did_you_mean
from jaxpipe.schedules import round_robin, v_shape
from jaxpipe.schedules.greedy import Constraints, fill
from jaxpipe.schedules.jobs import Orders, check_size, checked_count
from jaxpipe.schedules.packing import (
    ALTERNATING,
    SPLIT_BACKWARD_PATTERNS,
    Pattern,
    pack,
    with_w_jobs,
)
from jaxpipe.schedules.search import search
from jaxpipe.schedules.simulator import Costs, check_costs, duration
from jaxpipe.schedules.table import Table, Ticks

_BuildTicks = Callable[[int, int, int, Costs], Ticks | None]
"""Takes (ranks, chunks on each rank, micro-batches, costs). Gives None where it doesn't apply."""


@dataclass(frozen=True)
class _Definition:
    builders: tuple[_BuildTicks, ...]
    default_chunks: int = 1
    is_v_shape: bool = False


def _packed(
    orders: Callable[[int, int, int], Orders], *patterns: Pattern
) -> tuple[_BuildTicks, ...]:
    """The builders of a schedule whose orders are fixed: one for each pattern of ticks."""

    def build_with(
        pattern: Pattern, ranks: int, chunks: int, microbatches: int, costs: Costs
    ) -> Ticks:
        return pack(orders(ranks, chunks, microbatches), ranks * chunks, pattern)

    return tuple(partial(build_with, pattern) for pattern in patterns)


def _zero_bubble(constraints: Callable[[int, int, int], Constraints]) -> tuple[_BuildTicks, ...]:
    """The builders of a zero-bubble schedule.

    Where their tables simulate equally fast, the earlier builder wins. Costs are only estimates, so
    the builders whose tables lose least to a wrong estimate come first.
    """

    def by_search(ranks: int, chunks: int, microbatches: int, costs: Costs) -> Ticks | None:
        return search(constraints(ranks, chunks, microbatches), microbatches, costs)

    def greedily(
        ranks: int, chunks: int, microbatches: int, costs: Costs, *, match_kinds: bool
    ) -> Ticks:
        return fill(constraints(ranks, chunks, microbatches), match_kinds=match_kinds)

    return by_search, partial(greedily, match_kinds=True), partial(greedily, match_kinds=False)


def _eager_with_w_jobs(ranks: int, chunks: int, microbatches: int, costs: Costs) -> Ticks:
    orders = round_robin.eager(ranks, chunks, microbatches)
    return with_w_jobs(pack(orders, ranks * chunks, ALTERNATING))


_DEFINITIONS = {
    "gpipe": _Definition(_packed(round_robin.gpipe, ALTERNATING)),
    "eager_1f1b": _Definition(_packed(round_robin.eager, ALTERNATING)),
    "interleaved": _Definition(_packed(round_robin.eager, ALTERNATING), default_chunks=2),
    "1f1b": _Definition(_packed(round_robin.one_f_one_b, *SPLIT_BACKWARD_PATTERNS)),
    "zb_h1": _Definition(_zero_bubble(round_robin.zero_bubble)),
    "zb_interleaved": _Definition(_zero_bubble(round_robin.zero_bubble), default_chunks=2),
    "zb_eager": _Definition((_eager_with_w_jobs,)),
    "zb_v": _Definition(_zero_bubble(v_shape.zero_bubble), v_shape.CHUNKS, is_v_shape=True),
    "v_half": _Definition(_zero_bubble(v_shape.half), v_shape.CHUNKS, is_v_shape=True),
}
_ALIASES = {"fthenb": "gpipe", "vpp": "interleaved"}
NAMES = (*_DEFINITIONS, *_ALIASES)


def placement(name: str, ranks: int, chunks: int | None) -> tuple[int, ...]:
    """The rank of each chunk. `chunks` is the number on each rank, or None for the default."""
    definition = _look_up("eager_1f1b" if name == "auto" else name)
    chunks = definition.default_chunks if chunks is None else chunks
    ranks, chunks = checked_count("ranks", ranks), checked_count("chunks", chunks)
    check_size(ranks, ranks * chunks, 1)
    if not definition.is_v_shape:
        return round_robin.placement(ranks, chunks)
    if chunks != v_shape.CHUNKS:
        raise JaxpipeError(
            f"Schedule {name!r} puts {v_shape.CHUNKS} chunks on each rank, but chunks={chunks}.\n"
            "Leave chunks out, or use 'zb_interleaved', which takes any number."
        )
    return v_shape.placement(ranks)


def goes_by_costs(name: str) -> bool:
    """Whether the table of a schedule, or the choice of "auto", depends on the jobs' costs."""
    return name == "auto" or len(_look_up(name).builders) > 1


def build(name: str, ranks: int, chunks: int | None, microbatches: int, costs: Costs) -> Table:
    """The table of a named schedule, from whichever of its builders simulates fastest.

    The builders are compared on a trial with a bounded number of micro-batches. That is cheap. It
    also means that the same builder wins for every larger number, so adding micro-batches doesn't
    change the memory that a table needs, unless that builder's search finds no cycle to repeat.
    """
    builders = _look_up(name).builders
    owners = placement(name, ranks, chunks)
    microbatches = checked_count("microbatches", microbatches)
    check_size(ranks, len(owners), microbatches)
    check_costs(costs, name, len(owners))

    def table_from(builder: _BuildTicks, count: int) -> Table | None:
        ticks = builder(ranks, len(owners) // ranks, count, costs)
        return Table(_ALIASES.get(name, name), owners, ticks) if ticks else None

    trial_size = min(microbatches, max(4 * ranks, 12))
    trials = {builder: table for builder in builders if (table := table_from(builder, trial_size))}
    ranking = sorted(trials, key=lambda builder: duration(trials[builder], costs))
    if trial_size == microbatches:
        return trials[ranking[0]]
    return next(table for builder in ranking if (table := table_from(builder, microbatches)))


def contenders(ranks: int, chunks: int, *, v_shapes: bool) -> list[str]:
    """The schedules that may be the best for `chunks` on each rank, the simplest first.

    `gpipe` isn't one, since it takes as long as the first and holds more activations.
    """
    if chunks == 1:
        return ["eager_1f1b", "1f1b", "zb_h1", "zb_eager"]
    names = ["interleaved", "1f1b", "zb_interleaved", "zb_eager"]
    if v_shapes and chunks == v_shape.CHUNKS:
        # On two ranks, v_half has the capacity of zb_v, so its search would find the same table.
        names += ["zb_v", "v_half"] if ranks > 2 else ["zb_v"]
    return names


def choose(
    ranks: int,
    chunks: int,
    microbatches: int,
    costs: Costs,
    memory: Callable[[Table], float],
    *,
    v_shapes: bool,
) -> Table:
    """The table for `schedule="auto"`: the fastest that needs no more memory than the baseline.

    The baseline is the first of the `contenders`, and it wins ties.

    Args:
      ranks: The size of the pipe axis.
      chunks: The number on each rank.
      microbatches: The number in a step.
      costs: The time of each chunk's jobs.
      memory: Estimates the memory that a table needs, in any unit.
      v_shapes: Whether `zb_v` and `v_half` may be chosen, which put the chunks on other ranks.
    """
    names = contenders(ranks, chunks, v_shapes=v_shapes)
    tables = [build(name, ranks, chunks, microbatches, costs) for name in names]
    baseline = tables[0]
    tables.sort(key=lambda table: duration(table, costs))
    faster = tables[: tables.index(baseline)]
    if not faster:
        return baseline
    budget = memory(baseline)
    return next((table for table in faster if memory(table) <= budget), baseline)


def _look_up(name: str) -> _Definition:
    if name not in NAMES:
        guess = did_you_mean(name, ("auto", *NAMES))
        raise JaxpipeError(
            f"There is no schedule named {name!r}.{guess}\n"
            f"Use 'auto', a jaxpipe.Schedule, or one of {', '.join(NAMES)}."
        )
    return _DEFINITIONS[_ALIASES.get(name, name)]
