"""Timing contenders in turns, so that a machine's drift cancels in their paired ratios."""

import gc
import itertools
import math
import random
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import jax
import numpy as np
from jax.experimental import multihost_utils

Seconds = Mapping[str, np.ndarray]

TOLERANCE = 0.03
RISK = 0.05
"""The chance that copies which differ by more than `TOLERANCE` are said to agree, at any check."""


@dataclass(frozen=True)
class Control:
    """Two copies of one contender, whose paired ratio shows what difference a run can resolve.

    They agree when the confidence interval of its median lies within `TOLERANCE` of 1. Each check
    is a chance to agree by luck, so the rounds double between checks, and the checks share `RISK`.
    """

    original: str
    copy: str
    least_rounds: int
    most_rounds: int

    @property
    def checks(self) -> list[int]:
        doubled = (self.least_rounds * 2**n for n in itertools.count())
        return [*itertools.takewhile(lambda n: n < self.most_rounds, doubled), self.most_rounds]

    def ratios(self, seconds: Seconds) -> np.ndarray:
        return seconds[self.copy] / seconds[self.original]

    def interval(self, seconds: Seconds) -> tuple[float, float]:
        return median_interval(self.ratios(seconds), RISK / len(self.checks))

    def agrees(self, seconds: Seconds) -> bool:
        low, high = self.interval(seconds)
        return low >= 1 - TOLERANCE and high <= 1 + TOLERANCE

    def rounds_wanted(self, seconds: Seconds) -> int:
        taken = len(seconds[self.copy])
        return taken if self.agrees(seconds) else next((n for n in self.checks if n > taken), taken)

    def notes(self, seconds: Seconds) -> list[str]:
        ratios, (low, high) = self.ratios(seconds), self.interval(seconds)
        interval = f"{low:.3f}-{high:.3f}" if math.isfinite(high) else "unbounded"
        confidence = 1 - 2 * RISK / len(self.checks)
        within = f"within {TOLERANCE:.0%} in {len(ratios)} rounds"
        return [
            f"The control is a second copy of {self.original}. Its time against the first is",
            f"{np.median(ratios):.3f}, and that median's {confidence:.0%} interval is {interval}.",
            f"The two agreed {within}."
            if self.agrees(seconds)
            else f"The two NEVER AGREED {within}: a difference of that size may be noise.",
        ]


def median_interval(samples: np.ndarray, tail: float) -> tuple[float, float]:
    """Bounds on the median by the sign test. Each is wrong with a chance of at most `tail`."""
    n = len(samples)
    ways = itertools.accumulate(math.comb(n, k) for k in range(n))
    rank = sum(count / 2**n <= tail for count in ways)
    ordered = [-math.inf, *sorted(map(float, samples)), math.inf]
    return ordered[rank], ordered[-1 - rank]


def alternate(
    runs: Mapping[str, Callable[[], object]], rounds: int, control: Control | None = None
) -> dict[str, np.ndarray]:
    """The seconds that each of `runs` takes in each round, on the slowest process.

    Every round has an order of its own, the same on all processes, and one untimed round comes
    first. A process with nothing to do sleeps until the others have finished. A `control` may ask
    for more rounds. It sees the gathered times, so all processes decide alike.
    """
    taken: list[np.ndarray] = []
    order = list(enumerate(runs.values()))
    gc.collect()
    gc.disable()
    while (number := len(taken)) <= rounds:
        progress(f"round {number} of {rounds}")
        random.Random(number).shuffle(order)
        taken.append(np.zeros(len(runs), np.float32))
        for column, run in order:
            barrier()
            start = time.perf_counter()
            jax.block_until_ready(run())
            taken[number][column] = time.perf_counter() - start
        if number == rounds:
            slowest = multihost_utils.process_allgather(np.stack(taken[1:])).max(0).astype(float)
            seconds = dict(zip(runs, slowest.T, strict=True))
            rounds = control.rounds_wanted(seconds) if control else rounds
    gc.enable()
    progress("")
    return seconds


def barrier() -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("benchmark")


def progress(text: str) -> None:
    if jax.process_index() == 0 and sys.stderr.isatty():
        print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)
