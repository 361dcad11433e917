"""The times of a loop's jobs and hand-offs, before the loop has a table or buffers."""

from collections import Counter, defaultdict
from collections.abc import Hashable

from jaxpipe.ir.loop import Loop, Task, ops_by_task
from jaxpipe.schedules import Costs
from jaxpipe.target.buffers import one_job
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
        contention=timer.contention,
    )


def _task_seconds(loop: Loop, kinds: str, timer: Timer) -> dict[Task, float]:
    """The time of each task of the given `kinds`. Those with like ops are timed once."""
    found: dict[Task, float] = defaultdict(float)
    known: dict[Hashable, float] = {}
    for task, ops in ops_by_task(loop.body).items():
        if task.kind in kinds:
            key = tuple(
                (op.name, op.bodies, *(v.type for v in op.inputs + op.outputs)) for op in ops
            )
            if key not in known:
                known[key] = timer.seconds(one_job(loop, ops))
            found[task] = known[key]
    return found


def _most_sent(loop: Loop) -> int:
    """The most bytes that one task hands to other chunks. A spanning one sends nothing."""
    body, sent = loop.body, Counter[Task]()
    for op in (op for op in body.ops if op.tag.chunk not in loop.spanning):
        for value in op.outputs:
            if any(reader.tag.chunk != op.tag.chunk for reader in body.consumers[value]):
                sent[Task.of(op)] += value.nbytes
    return max(sent.values(), default=0)
