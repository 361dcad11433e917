"""Splits the backward pass into input-gradient and weight-gradient jobs, by dataflow.

For `y = x @ w`, the previous chunk waits for `dx = dy @ w.T`, but no job waits for `dw = x.T @ dy`.
A zero-bubble schedule runs that when its rank would be idle.

The weight gradient is the expensive ops that nothing is waiting for, and what follows from them.
Cheap leftovers, such as a bias's gradient, stay with the input gradient, which has their operands
at hand.
"""

from collections.abc import Collection, Sequence
from functools import partial

from jaxpipe.ir.control import restricted, stacked_results
from jaxpipe.ir.fission import connected
from jaxpipe.ir.ops import Scan
from jaxpipe.ir.program import Op, Program, Role, Value
from jaxpipe.ir.rewrite import alike_once, prune
from jaxpipe.ir.traits import Trait


def split_backward(body: Program, gradients: int, spanning: Collection[int]) -> Program:
    """`body`, with the backward ops that can wait given the role `WEIGHT_GRADIENT`.

    The last `gradients` outputs of `body` are the weights' gradients. No schedule has a place for
    those of the `spanning` chunks, so they don't wait.
    """
    count = len(body.outputs) - gradients
    awaited = set(body.outputs[:count])
    for op in body.ops:
        if op.tag.chunk in spanning:
            awaited.update(op.outputs)
        for value in op.inputs:
            if value in body.producers and body.tag_of(value).chunk != op.tag.chunk:
                awaited.add(value)
    early, late = _split([op for op in body.ops if op.tag.role is Role.BACKWARD], awaited)
    forward = [op for op in body.ops if op.tag.role is Role.FORWARD]
    late = [op.tagged(role=Role.WEIGHT_GRADIENT) for op in late]
    return prune(body.with_ops([*forward, *early, *late]))


def _split(ops: Sequence[Op], awaited: Collection[Value]) -> tuple[list[Op], list[Op]]:
    """`ops` as those that come first and those that can wait. Other jobs read the `awaited`."""
    urgent = set(awaited)
    ordered: list[Op] = []
    postponed = set()
    for op in reversed(ops):
        parts = [op]
        if isinstance(op, Scan):
            key = _split_scan, *(value in urgent for value in op.outputs)
            parts = alike_once([op], key, partial(_split_scan, op, urgent))
        for part in reversed(parts):
            needed = part.effect or not urgent.isdisjoint(part.outputs)
            if not needed and _is_heavy(part):
                postponed.add(part)
            if needed or part in postponed:
                urgent.update(part.inputs)
            ordered.append(part)

    early, late = [], []
    delayed: set[Value] = set()
    for op in reversed(ordered):
        if op in postponed or not delayed.isdisjoint(op.inputs):
            delayed.update(op.outputs)
            late.append(op)
        else:
            early.append(op)
    return early, late


def _is_heavy(op: Op) -> bool:
    return op.is_expensive or op.has(Trait.SCATTERS)


def _split_scan(scan: Scan, urgent: Collection[Value]) -> tuple[Op, ...]:
    """Splits a backward scan in two: its recurrence, and a map over the layers' weight gradients.

    If no op can wait, `scan` is returned alone.
    """
    body = scan.body
    awaited = list(body.outputs[: scan.carries])
    awaited += [inner for outer, inner in stacked_results(scan).items() if outer in urgent]
    early, late = _split(body.ops, awaited)
    if not (late and scan.carries):
        return (scan,)

    delayed = {value for op in late for value in op.outputs}
    waits, count = [value in delayed for value in body.outputs], len(body.inputs)
    first = restricted(scan, [early], [True] * count, [not flag for flag in waits])
    return connected(first, restricted(scan, [late], [False] * count, waits))
