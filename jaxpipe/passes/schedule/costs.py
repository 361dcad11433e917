"""The times of a loop's jobs and hand-offs, before the loop has a table or buffers."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence

from jaxpipe.ir.loop import Loop, Result, Task, ops_by_task
from jaxpipe.ir.ops import Scan
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.rewrite import free_values
from jaxpipe.schedules import Costs
from jaxpipe.target.buffers import summed_outputs, with_buffers
from jaxpipe.target.target import Target
from jaxpipe.target.timer import Timer


def estimate_costs(unsplit: Loop, split: Loop, target: Target) -> Costs:
    """The two loops have one device's shapes, and `split` has the weight gradients' tasks."""
    timer, chunks = target.timer, range(len(unsplit.placement))
    whole, parts = _task_seconds(unsplit, "FB", timer), _task_seconds(split, "BW", timer)
    assert target.pipe_axis is not None
    return Costs(
        forward=tuple(whole[Task("F", chunk)] for chunk in chunks),
        backward=tuple(parts[Task("B", chunk)] for chunk in chunks),
        weight=tuple(parts[Task("W", chunk)] for chunk in chunks),
        whole=tuple(whole[Task("B", chunk)] for chunk in chunks),
        tick=timer.tick_seconds,
        hand_off=timer.links.seconds("ppermute", (target.pipe_axis,), _most_sent(unsplit)),
        overlaps=target.platform.overlaps_hand_offs,
    )


def _task_seconds(loop: Loop, kinds: str, timer: Timer) -> dict[Task, float]:
    """The time of each task of the given `kinds`. Those with like ops are timed once."""
    found: dict[Task, float] = defaultdict(float)
    known: dict[Hashable, float] = {}
    summed = summed_outputs(loop)
    for task, ops in ops_by_task(loop.body).items():
        if task.kind in kinds:
            key = tuple(
                (op.name, op.bodies, *(v.type for v in op.inputs + op.outputs)) for op in ops
            )
            if key not in known:
                known[key] = timer.seconds(_job(loop, task, ops, summed))
            found[task] = known[key]
    return found


def _job(loop: Loop, task: Task, ops: Sequence[Op], summed: Mapping[Value, Value]) -> Program:
    """The `ops` of `task`, with what they read from other jobs and write for them."""
    body = loop.body
    results = [op.outputs[0] for op in ops if isinstance(op, Result)]
    made = (value for op in ops for value in op.outputs)
    leaving = [v for v in made if any(Task.of(reader) != task for reader in body.consumers[v])]
    job = Program(tuple(free_values(ops)), tuple(ops), (*results, *leaving))
    streamed = {
        value
        for scan in job.find(Scan)
        for value in (*scan.stacked_inputs, *scan.outputs[scan.carries :])
        if all(isinstance(reader, Scan | Result) for reader in job.consumers[value])
        and (value in job.inputs or not any(isinstance(x, Scan) for x in job.consumers[value]))
    }
    loaded = set(job.inputs).difference(loop.shared_inputs)
    return with_buffers(
        job,
        [value for value in job.inputs if value in loaded],
        [value for value in job.outputs if value not in summed],
        {value: summed[value] for value in results if value in summed},
        streamed,
    )


def _most_sent(loop: Loop) -> int:
    """The most bytes that one task hands to other chunks. A spanning one sends nothing."""
    body, sent = loop.body, Counter[Task]()
    for op in (op for op in body.ops if op.tag.chunk not in loop.spanning):
        for value in op.outputs:
            if any(reader.tag.chunk != op.tag.chunk for reader in body.consumers[value]):
                sent[Task.of(op)] += value.nbytes
    return max(sent.values(), default=0)
