"""How long a search may go on, and its reports on the way.

A search that stopped by the clock would give each process of a job another answer. So it counts its
work, by the size of what it compiles. The clock only stops a lone process on a slow machine.
"""

import sys
import time

import jax

from jaxpipe.ir.loop import Pipeline
from jaxpipe.ir.program import Program
from jaxpipe.passes.compilation import Compilation

_PER_PASS, _PER_OP, _PER_BODY_OP, _PER_TICK = 5e-3, 4.5e-5, 2.2e-5, 4e-5
"""Seconds on one core of a server: for each pass, each op in it, each further use of an op in a
shared body, and each entry of a schedule's table."""

_PER_TRACED_OP = 5e-4

_SHARE = 0.7
"""The work may come to this share of the time limit, so a slower machine finishes it too."""

_QUIET_SECONDS = 5.0


class Budget:
    """Counts the work that is `spent`, in seconds on such a core, against a limit."""

    def __init__(self, seconds: float, progress: bool) -> None:
        is_alone = not jax.distributed.is_initialized()
        self.spent, self.allowed, self._start = 0.0, _SHARE * seconds, time.monotonic()
        self._limit = seconds if is_alone else float("inf")
        self._is_shown = progress and (is_alone or jax.process_index() == 0)
        self._last_report = self._start

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def left(self) -> float:
        return self.allowed - self.spent

    def is_too_late_for(self, work: float) -> bool:
        """Whether the clock would pass the limit, at this machine's pace so far."""
        return self.elapsed * (1 + work / max(self.spent, 1.0)) > self._limit

    def charge_trace(self, program: Program) -> None:
        self.spent += _PER_TRACED_OP * _distinct_ops(program, set())

    def charge(self, compilation: Compilation) -> None:
        for program in compilation.history.values():
            distinct = _distinct_ops(program, set())
            repeated = sum(1 for _ in program.walk()) - distinct
            self.spent += _PER_PASS + _PER_OP * distinct + _PER_BODY_OP * repeated
        for loop in compilation.program.find(Pipeline):
            self.spent += _PER_TICK * len(loop.table.ticks) * loop.table.ranks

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
