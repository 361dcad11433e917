"""Guards: running a job only on the ranks whose turn it is, without a copy of what it writes.

A guard carries only the arrays that its jobs write. One `switch` over all state would make XLA copy
the stashes, since one branch would write what another reads.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from jax import lax

from jaxpipe.target.platform import Platform

Run = Callable[[Any, list[Any]], list[Any]]
"""Takes a row of a table and some arrays, and returns those arrays as it has changed them."""

Guard = Callable[[Any, Run, Any, list[Any]], list[Any]]
"""`run(row, written)` if its first argument is true, and else `written` as it is."""


def guard_on(platform: Platform) -> Guard:
    return by_while if platform.guards_with_while else by_cond


def by_cond(due: Any, run: Run, row: Any, written: list[Any]) -> list[Any]:
    return lax.cond(due, partial(run, row), lambda same: same, written)


def by_while(due: Any, run: Run, row: Any, written: list[Any]) -> list[Any]:
    """A `while_loop` of no trips or one. A GPU's `cond` copies what a loop in it writes."""

    def once(carried: Any) -> Any:
        # The job's row is carried and changed, or XLA could move the whole job out of the loop.
        _, row, written = carried
        return np.False_, row + 1, run(row, written)

    return lax.while_loop(lambda carried: carried[0], once, (due, row, written))[2]


def by_switch(due: Sequence[Any], runs: Sequence[Run], row: Any, written: list[Any]) -> list[Any]:
    """One guard for several `runs`, of which at most one is due.

    A GPU's host reads each guard's condition from the device, and can launch nothing meanwhile.
    """
    index = sum(flag * np.int32(number) for number, flag in enumerate(due, 1))
    return lax.switch(index, [lambda _, same: same, *runs], row, written)
