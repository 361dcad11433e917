"""Staging a tick loop together with the collectives around it that travel beside its jobs.

The passes and the plan see those collectives before and after the loop. Only the program that is
emitted has them inside it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from jaxpipe.backend.pieces import Pieces
from jaxpipe.backend.stretches import completions, first_reads
from jaxpipe.backend.ticks import TickLoop, Ticks
from jaxpipe.ir.evaluate import run_op, staging
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.rewrite import ancestors, free_values


def with_overlapped_loops(program: Program) -> Program:
    """`program`, with one op in place of each tick loop and the ops that run among its ticks."""
    for loop in program.find(TickLoop):
        around = loop.surroundings
        inside = *around.before, loop, *around.after
        if len(inside) > 1:
            moved = set(inside)
            made = (value for op in inside for value in op.outputs)
            kept = [op for op in program.ops if op not in moved or op is loop]
            used = {*program.outputs, *(x for op in kept if op is not loop for x in op.inputs)}
            body = Program(tuple(free_values(inside)), inside, tuple(x for x in made if x in used))
            merged = _Overlapped(body.inputs, body.outputs).with_bodies(body)
            program = program.with_ops([merged if op is loop else op for op in kept])
    return program


@dataclass(frozen=True, eq=False, kw_only=True)
class _Overlapped(Op):
    """Its body has a tick loop, its transfers, and other ops, which run when they are needed."""

    name: str = "overlapped"

    def run(self, *args: Any) -> Sequence[Any]:
        body, [loop] = self.body, self.body.find(TickLoop)
        env = dict(zip(body.inputs, args, strict=True))

        def make(values: Iterable[Value]) -> None:
            pending = [op for op in body.ops if op.outputs[0] not in env and op is not loop]
            for op in ancestors(pending, values):
                run_op(op, env)

        needed, complete = first_reads(loop, loop.plan), completions(loop, loop.plan)
        state = None
        for iterations, transfers in loop.surroundings.stretches:
            make(value for value, first in needed.items() if first < iterations.stop)
            make(value for op in transfers for value in op.inputs)
            pieces = Pieces.of(transfers, len(iterations), env)
            with staging(loop):
                ticks = Ticks.of(loop, [env.get(value) for value in loop.inputs], iterations)
                state, results = ticks.run(state or ticks.start(), pieces)
                env.update(results)
                for position, value in enumerate(loop.outputs):
                    if complete[value] <= iterations.stop and value not in env:
                        env[value] = ticks.accumulated(state, position)
        make(body.outputs)
        return [env[value] for value in body.outputs]
