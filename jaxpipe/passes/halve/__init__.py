"""The halve pass: lets one half of a collective travel beside the other half's matmuls.

In `psum(x @ w)` the links wait for the matmul, and then the chip waits for the links. With the rows
of `x` in two halves, the first half's sum travels while the second half is multiplied:

    chip    x0 @ w | x1 @ w | next(y0) | next(y1)
    links          | psum   | psum     |

`regions.py` finds the ops that can run in halves together, and `rewrite.py` doubles them.
`order.py` guides XLA's scheduler. A job or a scan's body is halved only if the time model finds
that faster. A backward pass mostly isn't, since its collectives hide behind the matmuls of its
weights' gradients.

It needs a partitioned program whose layers are unrolled. It changes only programs for GPUs.
"""

import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

from jaxpipe.ir.loop import Loop
from jaxpipe.ir.ops import Scan
from jaxpipe.ir.program import Op, Program
from jaxpipe.ir.rewrite import part_of_body
from jaxpipe.ir.traits import Trait
from jaxpipe.passes.compilation import Compilation
from jaxpipe.passes.halve.order import with_durations
from jaxpipe.passes.halve.regions import find_cuts
from jaxpipe.passes.halve.rewrite import in_halves
from jaxpipe.sharding.ops import Reshard
from jaxpipe.target.timer import Timer

_LEAST_GAIN = 0.005
"""Times are estimates. So halving has to save this share of a job's time, or of a body's."""


def run(compilation: Compilation) -> Compilation:
    timer = compilation.target.timer
    if not (timer.platform.uses_nccl and timer.hardware.overlap):
        return compilation
    assert compilation.layouts is not None
    halver = _Halver(timer, {*compilation.layouts.data_axes, *compilation.options.fsdp_axes})
    return compilation.with_program(halver.in_jobs(compilation.program))


@dataclass(frozen=True, eq=False)
class _Halver:
    """`data_axes` are those over which weights are gathered, and their gradients reduced."""

    timer: Timer
    data_axes: Collection[str]

    def in_jobs(self, program: Program) -> Program:
        """The step or a loop's body. No value is left in halves for another job or rank."""
        program = program.with_ops(list(map(self._inside, program.ops)))
        ops: list[Op] = []
        for _, group in itertools.groupby(program.ops, _job):
            job = list(group)
            if self._collectives(job):
                job = list(self._fastest(part_of_body(job, program), self.timer.seconds).ops)
            ops += job
        return program.with_ops(ops)

    def _inside(self, op: Op) -> Op:
        if isinstance(op, Loop):
            return op.with_bodies(self.in_jobs(op.body))
        if isinstance(op, Scan):
            key = self, op.name, op.consts, op.carries
            return op.with_bodies(op.body.once(key, partial(self._step, op)))
        return op

    def _step(self, scan: Scan) -> Program:
        def seconds(body: Program) -> float:
            inputs = tuple(dict.fromkeys(scan.inputs))
            return self.timer.seconds(Program(inputs, (scan.with_bodies(body),), scan.outputs))

        body = scan.body.with_ops(list(map(self._inside, scan.body.ops)))
        return self._fastest(body, seconds)

    def _fastest(self, program: Program, seconds: Callable[[Program], float]) -> Program:
        """`program` as it is, or halved along one dimension of its collectives but the last."""
        collectives, options = self._collectives(program.ops), []
        for dim in range(max((op.inputs[0].ndim - 1 for op in collectives), default=0)):
            if cuts := find_cuts(program, collectives, dim):
                options.append(in_halves(program, cuts))
        best = min(options, key=seconds, default=None)
        if best and seconds(best) < (1 - _LEAST_GAIN) * seconds(program):
            program = best
        return with_durations(program, self.timer) if collectives else program

    def _collectives(self, ops: Collection[Op]) -> list[Reshard]:
        """Those of `ops` that move activations, if there is a matmul to hide them behind."""
        if not any(op.has(Trait.PRODUCT) for op in ops):
            return []
        found = []
        for op in ops:
            if isinstance(op, Reshard) and op.has(Trait.COMMUNICATES):
                moves_weights = all(axis in self.data_axes for axis in op.moves[0].axes)
                if op.name == "all_to_all" or not moves_weights:
                    found.append(op)
        return found


def _job(op: Op) -> object:
    return op.tag.role, op.tag.chunk, op.tag.rank
