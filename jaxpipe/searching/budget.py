"""How long a search may go on, and its reports on the way.

A search that stopped by the clock would give each process of a job another answer. So it counts its
work, by the size of what it compiles. The clock only stops a lone process on a slow machine.

With a limit of 55 seconds, a plan is started only if it is expected to end within 38 seconds of
work, unless it is the first with a pipeline or without one. One that takes much longer than
expected is given up at 55, as soon as a pass ends.
"""

import sys
import time

import jax

from jaxpipe.ir.loop import Pipeline
from jaxpipe.ir.program import Program

_PER_PASS, _PER_OP, _PER_BODY_OP, _PER_TICK = 5e-3, 4.5e-5, 2.2e-5, 4e-5
"""Seconds on one core of a server: for each pass, each op in it, each further use of an op in a
shared body, and each entry of a schedule's table."""

_PER_TRACED_OP = 5e-4

_SHARE = 0.7
"""Plans are started within this share of the time limit, so a slower machine finishes them too."""

_QUIET_SECONDS = 5.0


class OutOfTime(Exception):
    """Ends a compilation that the search can do without."""


class Budget:
    """Counts the work that is `spent`, in seconds on such a core, against a limit."""

    def __init__(self, seconds: float, progress: bool) -> None:
        self.spent, self.allowed, self._limit = 0.0, _SHARE * seconds, seconds
        self._is_alone = not jax.distributed.is_initialized()
        self._is_shown = progress and (self._is_alone or jax.process_index() == 0)
        self._start = self._last_report = time.monotonic()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def left(self) -> float:
        return self.allowed - self.spent

    @property
    def left_of_limit(self) -> float:
        return self._limit - self.spent

    def raise_limit_to(self, seconds: float) -> None:
        self._limit = max(self._limit, seconds)

    def is_too_late_for(self, work: float) -> bool:
        """Whether more `work` would pass the limit, or would at this machine's pace so far."""
        pace = self.elapsed / max(self.spent, 1.0)
        by_the_clock = self._is_alone and self.elapsed + pace * work > self._limit
        return by_the_clock or self.spent + work > self._limit

    def count_trace(self, program: Program) -> None:
        self.spent += _PER_TRACED_OP * _distinct_ops(program, set())

    def count_pass(self, name: str, program: Program, *, may_give_up: bool) -> None:
        """Counts the pass `name`, which has made `program`.

        Raises:
          OutOfTime: If the caller `may_give_up`, and there is no time for another such pass.
        """
        distinct = _distinct_ops(program, set())
        repeated = sum(1 for _ in program.walk()) - distinct
        work = _PER_PASS + _PER_OP * distinct + _PER_BODY_OP * repeated
        self.spent += work
        if name == "schedule":
            for loop in program.find(Pipeline):
                self.spent += _PER_TICK * len(loop.table.ticks) * loop.table.ranks
        if may_give_up and self.is_too_late_for(work):
            raise OutOfTime

    def report(self, text: str, *, is_news: bool = True) -> None:
        """What isn't news is shown only after a silence."""
        now = time.monotonic()
        if self._is_shown and (is_news or now - self._last_report > _QUIET_SECONDS):
            print(f"search, {self.elapsed:.0f} s: {text}", file=sys.stderr, flush=True)
            self._last_report = now


def _distinct_ops(program: Program, seen: set[Program]) -> int:
    if program in seen:
        return 0
    seen.add(program)
    return sum(1 + sum(_distinct_ops(body, seen) for body in op.bodies) for op in program.ops)
