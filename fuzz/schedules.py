"""Drawing a schedule: a name, or any valid order of jobs."""

from fuzz.case import Job
from fuzz.dice import Dice

DEFAULT_CHUNKS = {
    **dict.fromkeys(["auto", "gpipe", "fthenb", "eager_1f1b", "1f1b", "zb_h1", "zb_eager"], 1),
    **dict.fromkeys(["interleaved", "vpp", "zb_interleaved", "zb_v", "v_half"], 2),
}
_V_SHAPES = "zb_v", "v_half"


def draw_schedule(
    dice: Dice, ranks: int, microbatches: int
) -> tuple[str | tuple[tuple[Job, ...], ...], int | None, int]:
    """The options `schedule` and `chunks`, and the number of chunks in the whole model."""
    if dice.chance(0.25):
        extra = [dice.pick(range(ranks)) for _ in range(dice.pick([0, 0, 1, 2, ranks]))]
        placement = [*range(ranks), *extra]
        placement = dice.shuffled(placement) if dice.chance(0.5) else placement
        return _random_order(dice, placement, microbatches), None, len(placement)
    name = dice.pick([*DEFAULT_CHUNKS, "auto", "auto"])
    if name in _V_SHAPES or dice.chance(0.6):
        return name, None, ranks * DEFAULT_CHUNKS[name]
    chunks = dice.pick([1, 2, 3] if ranks <= 2 else [1, 2])
    return name, chunks, ranks * chunks


def _random_order(
    dice: Dice, placement: list[int], microbatches: int
) -> tuple[tuple[Job, ...], ...]:
    """Takes any job that is ready, again and again, so the order can't deadlock."""
    splits_backward = dice.chance(0.5)
    orders: list[list[Job]] = [[] for _ in range(max(placement) + 1)]
    ready: list[Job] = [("F", 0, i) for i in range(microbatches)]
    while ready:
        kind, chunk, i = job = dice.pick(ready)
        ready.remove(job)
        orders[placement[chunk]].append(job)
        if kind == "F":
            ready.append(("F", chunk + 1, i) if chunk + 1 < len(placement) else ("B", chunk, i))
        if kind == "B" and chunk:
            ready.append(("B", chunk - 1, i))
        if kind == "B" and splits_backward:
            ready.append(("W", chunk, i))
    return tuple(map(tuple, orders))
