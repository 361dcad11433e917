"""Splitting the backward pass into input-gradient and weight-gradient jobs, by dataflow.

The weight gradient is the expensive ops that nothing is waiting for, and what follows from them.
Cheap leftovers, such as a bias's gradient, stay with the input gradient, which has their operands
at hand.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from jaxpipe.ir.ops import Scan
from jaxpipe.ir.program import Op, Program, Role, Value
from jaxpipe.ir.rewrite import alike_once, free_values, prune, substitute
from jaxpipe.ir.traits import Trait


def split_backward(body: Program, gradients: int, spanning: Collection[int]) -> Program:
    """`body`, with the backward ops that can wait given the role `WEIGHT_GRADIENT`.

    The last `gradients` outputs of `body` are the weights' gradients. No schedule has a place for
    those of the `spanning` chunks, so they don't wait.
    """
    count = len(body.outputs) - gradients
    awaited = set(body.outputs[:count])
    for op in body.ops:
        awaited.update(op.outputs if op.tag.chunk in spanning else ())
        awaited.update(
            value
            for value in op.inputs
            if value in body.producers and body.producers[value].tag.chunk != op.tag.chunk
        )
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

    The first scan stacks what the second needs of each step. If no op can wait, `scan` is returned
    alone.
    """
    body, count = scan.body, scan.carries
    results = list(zip(body.outputs, scan.outputs, strict=True))
    awaited = [inner for i, (inner, outer) in enumerate(results) if i < count or outer in urgent]
    early, late = _split(body.ops, awaited)
    if not (late and count):
        return (scan,)

    delayed = {value for op in late for value in op.outputs}
    consts, _, stacked = map(dict, scan.parts(list(zip(body.inputs, scan.inputs, strict=True))))
    read = free_values(late)
    passed = {
        value: value.stacked(scan.length)
        for value in read
        if value not in consts and value not in stacked
    }
    inner, outer = zip(*(p for p in results if p[0] not in delayed), *passed.items(), strict=True)
    first = replace(scan, outputs=outer, bodies=(Program(body.inputs, tuple(early), inner),))

    read.sort(key=lambda value: value not in consts)
    fresh = {value: value.fresh() for value in read}
    inner, outer = zip(*(pair for pair in results if pair[0] in delayed), strict=True)
    mapped = Program(tuple(fresh.values()), tuple(substitute(op, fresh) for op in late), inner)
    second = replace(
        scan,
        inputs=tuple((consts | stacked | passed)[value] for value in read),
        outputs=outer,
        consts=sum(value in consts for value in read),
        carries=0,
        bodies=(mapped,),
        effect=False,
    )
    return first, second
