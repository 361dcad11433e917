"""Takes control flow apart, into what needs no loop, what runs in it, and what waits for it.

A scan over layers may log `sqrt(mean(h**2))` for each. The layer and the sum of squares can run on
one micro-batch, but the root must wait for all. So the scan becomes two: one in the loop, which
stacks each layer's sum, and one after it, which takes the roots.
"""

from collections.abc import Sequence
from dataclasses import replace

import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxpipe.ir.control import NEW_CONSTANT, carried, carries_of, inputs_read, rebuilt, restricted
from jaxpipe.ir.fission import connected
from jaxpipe.ir.layout import ways
from jaxpipe.ir.ops import Alias, Barrier, Scan, ShardMap
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.rewrite import Builder, free_values, rewrite, rewrite_innermost, select, substitute
from jaxpipe.microbatching.kinds import RowKind, Sorting
from jaxpipe.target.target import Target


def with_constant_carries(program: Program) -> Program:
    """`program`, whose scans take as a constant any carry that they only pass on.

    The transpose of a running sum is such a carry. It would seem to tie each step to the last.
    """

    def rule(builder: Builder, op: Op) -> Sequence[Value] | None:
        if not op.bodies:
            return None
        bodies = tuple(map(with_constant_carries, op.bodies))
        op = op if bodies == op.bodies else op.with_bodies(*bodies)
        if not (isinstance(op, Scan) and (constant := _only_passed_on(op))):
            return builder.add(op)
        body = op.body
        first = [op.consts + i for i in constant]
        order = first + [i for i in range(len(op.inputs)) if i not in first]
        made = [i not in constant for i in range(len(op.outputs))]
        body = Program(tuple(body.inputs[i] for i in order), body.ops, select(body.outputs, made))
        operands = [(NEW_CONSTANT if i in first else i, op.inputs[i]) for i in order]
        builder.add(rebuilt(op, [body], operands, select(list(enumerate(op.outputs)), made)))
        return [y if made[i] else op.inputs[op.consts + i] for i, y in enumerate(op.outputs)]

    new = rewrite(program, rule)
    return program if new.ops == program.ops else new


def _only_passed_on(scan: Scan) -> list[int]:
    """The positions of the carries that only pass barriers, or gain or lose a weak type."""
    behind: dict[Value, Value] = {}
    for op in scan.body.ops:
        if isinstance(op, Barrier) or op.name == "convert_element_type":
            for old, new in zip(op.inputs, op.outputs, strict=True):
                if old.type == new.type:
                    behind[new] = behind.get(old, old)
    return [i for i, (start, end) in enumerate(carried(scan)) if behind.get(end, end) is start]


def free_part(op: Op, sorting: Sorting) -> Op | None:
    """What is left of `op` if only its free results are computed."""
    if op not in sorting.looped:
        return None if op in sorting.late else op
    keep = list(map(sorting.is_free, op.outputs))
    if not any(keep):
        return None
    if isinstance(op, Barrier):
        return Alias(select(op.inputs, keep), select(op.outputs, keep), op.tag)
    ops = [list(filter(None, (free_part(x, sorting) for x in body.ops))) for body in op.bodies]
    return restricted(op, ops, list(map(sorting.is_free, op.body.inputs)), keep)


def without_late_parts(program: Program, sorting: Sorting, target: Target) -> Program | None:
    """`program`, with the innermost looped ops that have a late part split, or None if none has."""

    def enters(op: Op) -> bool:
        return op in sorting.looped and (isinstance(op, Barrier) or op in sorting.entered)

    def rule(builder: Builder, op: Op) -> Sequence[Value] | None:
        if isinstance(op, Barrier):
            keep = _are_early(op.outputs, sorting)
            if all(keep):
                return None
            builder.add(op.rewired(select(op.inputs, keep), select(op.outputs, keep), op.tag))
            return [
                y if flag else x for flag, x, y in zip(keep, op.inputs, op.outputs, strict=True)
            ]
        if not _has_late_part(op, sorting):
            return None
        builder.ops += (
            _two_scans(op, sorting) if isinstance(op, Scan) else _two_calls(op, sorting, target)
        )
        return op.outputs

    return rewrite_innermost(program, enters, rule)


def _are_early(values: Sequence[Value], sorting: Sorting) -> list[bool]:
    return [sorting.kinds[value] is not RowKind.LATE for value in values]


def _has_late_part(op: Op, sorting: Sorting) -> bool:
    kinds = (sorting.kinds[value] for value in (*op.body.inputs, *op.outputs))
    return RowKind.LATE in kinds or any(x in sorting.late for body in op.bodies for x in body.ops)


def _two_scans(scan: Scan, sorting: Sorting) -> tuple[Op, Op]:
    """A scan for the loop, and one for after it, which reads what the first one stacks for it."""
    body = scan.body
    early = [op for op in body.ops if op not in sorting.late]
    late = [op for op in body.ops if op in sorting.late]
    stays, made = _are_early(body.inputs, sorting), _are_early(scan.outputs, sorting)
    waits = [not flag for flag in made]
    read = set(free_values(late, select(body.outputs, waits))).difference(carries_of(scan))
    taken = [not flag or value in read for value, flag in zip(body.inputs, stays, strict=True)]
    return connected(restricted(scan, [early], stays, made), restricted(scan, [late], taken, waits))


def _two_calls(op: Op, sorting: Sorting, target: Target) -> tuple[Op, Op]:
    """Likewise for a cond, a call or a `shard_map`.

    The first op also returns what the late ops of each body read, and its other branches return
    zeros in that place. A `shard_map` returns each device's own value, along a new first dimension.
    """
    stays, made = _are_early(op.body.inputs, sorting), _are_early(op.outputs, sorting)
    waits = [not flag for flag in made]
    lates = [[inner for inner in body.ops if inner in sorting.late] for body in op.bodies]
    passed = []
    for body, late in zip(op.bodies, lates, strict=True):
        read = free_values(late, select(body.outputs, waits))
        passed += [(body, value) for value in read if value not in body.inputs]

    firsts, seconds = [], []
    for body, late in zip(op.bodies, lates, strict=True):
        early, rest = Builder(), Builder()
        early.ops += [inner for inner in body.ops if inner not in sorting.late]
        outputs = list(select(body.outputs, made))
        new = {value: value.fresh() for value in body.inputs}
        inputs = list(new.values())
        for owner, value in passed:
            inputs.append(value.stacked(1))
            if owner is body:
                outputs += early.call(lambda x: [x[None]], [value], tag := body.tag_of(value))
                [new[value]] = rest.call(lambda x: [x.squeeze(0)], inputs[-1:], tag)
            else:
                outputs += early.call(lambda x=inputs[-1]: [jnp.zeros(*x.type)], [], op.tag)
        rest.ops += [substitute(inner, new) for inner in late]
        firsts.append(early.program(select(body.inputs, stays), outputs))
        seconds.append(rest.program(inputs, [new.get(x, x) for x in select(body.outputs, waits)]))

    operands, results = list(enumerate(op.body_operands())), list(enumerate(op.outputs))
    devices = 1
    if isinstance(op, ShardMap):
        # A chunk runs on one rank, so nothing in it differs along the pipe axis.
        manual = op.params["newly_manual_axes"] - {target.pipe_axis}
        axes = tuple(axis for axis in target.sizes if axis in manual)
        devices, spec = ways(axes, target.sizes), PartitionSpec(axes or None)
        specs = {"in_specs": (*op.in_specs, spec), "out_specs": (*op.out_specs, spec)}
        op = replace(op, params={**op.params, **specs})
    between = [value.stacked(devices) for _, value in passed]
    given = [*select(results, made), *((len(results), value) for value in between)]
    taken = [*operands, *((len(operands), value) for value in between)]
    first = rebuilt(op, firsts, select(operands, stays), given)
    second = rebuilt(op, seconds, taken, select(results, waits))
    ops = [body.ops for body in seconds]
    return first, restricted(second, ops, inputs_read(seconds), [True] * len(second.outputs))
