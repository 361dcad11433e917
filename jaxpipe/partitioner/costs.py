"""What a partitioned step costs one device, by which two tries at partitioning it are compared."""

from collections.abc import Iterator
from typing import NamedTuple

from jaxpipe.ir.ops import Collective
from jaxpipe.ir.program import Op, Program
from jaxpipe.target.links import SENT
from jaxpipe.target.memory import MemoryModel
from jaxpipe.target.timer import Timer
from jaxpipe.target.work import work_of

_WORK, _MADE = 1.5, 0.5
"""What 1% of a step's operations, and of its arrays' bytes, is worth in 1% of the bytes sent."""

_GAIN = 0.05
"""The least saving, in those terms, for which a first try is given up."""


class Cost(NamedTuple):
    """Three amounts in a step, or a price for each.

    Attributes:
      sent: The bytes that a device sends.
      work: Its operations.
      made: The bytes of all its results, which stand for its use of memory and its traffic to it.
    """

    sent: float
    work: float
    made: float

    @staticmethod
    def of(program: Program, timer: Timer) -> "Cost":
        sent = work = made = 0.0
        for op, runs in _with_runs(program, 1):
            if isinstance(op, Collective) and op.name in SENT:
                share = SENT[op.name](timer.links.devices(op))
                sent += runs * share * sum(value.nbytes for value in op.inputs)
            work += runs * operations(op)
            made += runs * sum(value.nbytes for value in op.outputs)
        return Cost(max(sent, 1), max(work, 1), max(made, 1))

    def at(self, prices: "Cost") -> float:
        return sum(amount * price for amount, price in zip(self, prices, strict=True))


def relative_prices(first: Cost) -> Cost:
    """Prices by share of `first`. They choose the same layouts for a small model as for a large."""
    return Cost(1 / first.sent, _WORK / first.work, _MADE / first.made)


def seconds_each(timer: Timer) -> Cost:
    """Prices in seconds. Alone, they would have every device run all of a small model."""
    hardware = timer.hardware
    return Cost(1 / hardware.link_bandwidth, 1 / hardware.flops, 1 / hardware.memory_bandwidth)


def improves(second: Program, first: Program, timer: Timer) -> bool:
    """Whether `second` is clearly cheaper than `first`, no slower, and needs no more memory."""
    new, old = Cost.of(second, timer), Cost.of(first, timer)
    prices = relative_prices(old)
    if new.at(prices) > old.at(prices) - _GAIN or timer.seconds(second) > timer.seconds(first):
        return False
    peak = MemoryModel(timer.platform, lambda model, loop: 0).peak
    negligible = 0.01 * timer.hardware.memory
    return new.made < negligible or peak(second) < peak(first) + negligible


def operations(op: Op) -> float:
    work = work_of(op)
    return work.flops + work.elementwise


def _with_runs(program: Program, runs: int) -> Iterator[tuple[Op, int]]:
    for op in program.ops:
        yield op, runs
        for body in op.bodies:
            yield from _with_runs(body, runs * op.trips)
