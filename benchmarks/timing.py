"""Timing contenders in turns, so that a machine's drift cancels in their paired ratios."""

import gc
import random
import sys
import time
from collections.abc import Callable, Mapping

import jax
import numpy as np
from jax.experimental import multihost_utils


def alternate(runs: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, np.ndarray]:
    """The seconds that each of `runs` takes in each round, on the slowest process.

    Every round has an order of its own, the same on all processes, and one untimed round comes
    first. A process with nothing to do sleeps until the others have finished.
    """
    seconds = np.zeros((1 + rounds, len(runs)), np.float32)
    order = list(enumerate(runs.values()))
    gc.collect()
    gc.disable()
    for number in range(1 + rounds):
        progress(f"round {number} of {rounds}")
        random.Random(number).shuffle(order)
        for column, run in order:
            barrier()
            start = time.perf_counter()
            jax.block_until_ready(run())
            seconds[number, column] = time.perf_counter() - start
    gc.enable()
    progress("")
    slowest = multihost_utils.process_allgather(seconds[1:]).max(0).astype(float)
    return dict(zip(runs, slowest.T, strict=True))


def barrier() -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("benchmark")


def progress(text: str) -> None:
    if jax.process_index() == 0 and sys.stderr.isatty():
        print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)
