"""The schedules that have names, and the choice among them."""

from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches

from jaxpipe.errors import JaxpipeError
from jaxpipe.schedules import round_robin
from jaxpipe.schedules.jobs import Orders, check_counts, check_size
from jaxpipe.schedules.packing import ALTERNATING, EARLIEST, Rhythm, pack
from jaxpipe.schedules.simulator import Costs, duration
from jaxpipe.schedules.table import Table


@dataclass(frozen=True)
class _Family:
    orders: Callable[[int, int, int], Orders]
    rhythm: Rhythm
    chunks: int = 1


_FAMILIES = {
    "gpipe": _Family(round_robin.gpipe, ALTERNATING),
    "1f1b": _Family(round_robin.one_f_one_b, EARLIEST),
    "eager_1f1b": _Family(round_robin.eager, ALTERNATING),
    "interleaved": _Family(round_robin.eager, ALTERNATING, chunks=2),
}
_ALIASES = {"fthenb": "gpipe", "vpp": "interleaved"}
NAMES = (*_FAMILIES, *_ALIASES)


def placement(name: str, ranks: int, chunks: int | None) -> tuple[int, ...]:
    """The rank of each chunk. `chunks` counts one rank's; None is the schedule's own number."""
    family = _family("eager_1f1b" if name == "auto" else name)
    chunks = family.chunks if chunks is None else chunks
    check_counts(ranks=ranks, chunks=chunks)
    check_size(ranks, ranks * chunks, 1)
    return tuple(range(ranks)) * chunks


def build(name: str, ranks: int, chunks: int | None, microbatches: int, costs: Costs) -> Table:
    """The table of a named schedule."""
    family = _family(name)
    owners = placement(name, ranks, chunks)
    check_counts(microbatches=microbatches)
    check_size(ranks, len(owners), microbatches)
    orders = family.orders(ranks, len(owners) // ranks, microbatches)
    (ticks,) = pack(orders, len(owners), [family.rhythm])
    return Table(_ALIASES.get(name, name), owners, ticks)


def choose(
    ranks: int,
    chunks: int | None,
    microbatches: int,
    costs: Costs,
    memory: Callable[[Table], float],
    *,
    v_shapes: bool,
) -> Table:
    """The fastest named schedule that needs no more `memory` than the eager one, which wins ties."""
    chunks = 1 if chunks is None else chunks
    names = ["eager_1f1b" if chunks == 1 else "interleaved", "1f1b"]
    tables = [build(name, ranks, chunks, microbatches, costs) for name in names]
    eager = tables[0]
    tables.sort(key=lambda table: duration(table, costs))
    if tables[0] is eager:
        return eager
    budget = memory(eager)
    return next(table for table in tables if table is eager or memory(table) <= budget)


def _family(name: str) -> _Family:
    if name not in NAMES:
        closest = get_close_matches(str(name).lower(), ("auto", *NAMES), n=1)
        guess = f" Did you mean {closest[0]!r}?" if closest else ""
        raise JaxpipeError(
            f"There is no schedule named {name!r}.{guess}\n"
            f"Use 'auto', a jaxpipe.Schedule, or one of {', '.join(NAMES)}."
        )
    return _FAMILIES[_ALIASES.get(name, name)]
