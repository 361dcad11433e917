"""The schedule pass: splits each loop's body into jobs, and picks the table that runs them."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

from jaxpipe import schedules
from jaxpipe.errors import JaxpipeError, located
from jaxpipe.ir import loop as loops
from jaxpipe.ir.costs import MEMORY_BYTE, cost
from jaxpipe.ir.program import Op, Program, Role
from jaxpipe.ir.trace import LOOP
from jaxpipe.pipeline.buffers import Task, allocate
from jaxpipe.pipeline.split import split_backward
from jaxpipe.pipeline.stash import job_of, thin_stashes
from jaxpipe.schedules import Costs, Schedule, Table

_TICK = 0.03
"""What a tick costs beyond its job, as a share of a forward job: hand-offs, guards, waiting."""


def schedule(program: Program, wanted: str | Schedule, may_fold: bool) -> Program:
    """Adds a `table` and the jobs' `costs` to each loop.

    `may_fold` lets "auto" move the chunks to a V shape, unless dealt layers or another loop rely
    on their ranks.
    """
    one_loop = len(loops.loops(program)) == 1
    may_fold &= one_loop and not any(op.name == "deal" for op in program.ops)
    ops = [_schedule_loop(op, wanted, may_fold) if op.name == LOOP else op for op in program.ops]
    return program.with_ops(ops)


@dataclass(frozen=True)
class _Bodies:
    """A loop's body with whole backward jobs, and with split ones."""

    loop: Op

    @cached_property
    def whole(self) -> Program:
        roles = Role.FORWARD, Role.BACKWARD
        return thin_stashes(self.loop.body, loops.whole_inputs(self.loop), roles)

    @cached_property
    def split(self) -> Program:
        body = split_backward(self.whole, self.loop.params["gradients"])
        return thin_stashes(body, loops.whole_inputs(self.loop), [Role.WEIGHT_GRADIENT])

    def of(self, table: Table) -> Program:
        return self.split if table.splits_backward else self.whole

    def costs(self) -> Costs:
        chunks = range(len(self.loop.params["placement"]))
        split, whole = job_costs(self.split), job_costs(self.whole)

        def of(costs: Counter[Task], kind: str) -> tuple[float, ...]:
            return tuple(costs[kind, chunk] for chunk in chunks)

        tick = _TICK * sum(of(whole, "F")) / len(chunks)
        return Costs(of(whole, "F"), of(split, "B"), of(split, "W"), of(whole, "B"), tick)


def job_costs(body: Program) -> Counter[Task]:
    """Each job's ops, what it accumulates, and what it writes for other jobs and reads of them."""
    costs: Counter[Task] = Counter()
    for op in body.ops:
        task = job_of(op)
        costs[task] += round(cost(op))
        for value in op.outputs:
            readers = set(map(job_of, body.consumers[value])) - {task}
            for payer in (*readers, *([task] if readers or op.name == "result" else [])):
                costs[payer] += round(MEMORY_BYTE * value.nbytes)
    return costs


def _schedule_loop(loop: Op, wanted: str | Schedule, may_fold: bool) -> Op:
    placement, length = loop.params["placement"], loops.length(loop)
    ranks = max(placement) + 1
    if loop.params["trained"] and isinstance(wanted, Schedule) and wanted.microbatches != length:
        message = (
            f"The Schedule has {wanted.microbatches} micro-batches, but the loop has {length}. "
            "Make them equal."
        )
        raise JaxpipeError(located(message, loop.tag.where))
    if ranks == 1:
        return loop

    bodies = _Bodies(loop)
    costs, chunks = bodies.costs(), len(placement) // ranks
    if not loop.params["trained"]:
        table = schedules.forward_only(placement, length)
    elif isinstance(wanted, Schedule):
        table = schedules.tabulate(wanted, costs)
    elif wanted != "auto":
        table = schedules.build(wanted, ranks, chunks, length, costs)
    else:

        def memory(table: Table) -> int:
            return allocate(bodies.of(table), table, lane=()).nbytes

        table = schedules.choose(ranks, chunks, length, costs, memory, v_shapes=may_fold)
    params = {**loop.params, "table": table, "costs": costs, "placement": table.placement}
    return replace(loop, params=params, bodies=(bodies.of(table),))
