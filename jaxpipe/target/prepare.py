"""Rewrites that bring a program closer to what a chip runs, before its kernels are found."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from jaxpipe.ir.ops import Collective, Constant, Scan
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.rewrite import ancestors, descendants, free_values
from jaxpipe.ir.scopes import declared_kernel


@dataclass(frozen=True, eq=False, kw_only=True)
class Declared(Op):
    """Stands for the ops of one call of `as_kernel`, or of its backward pass.

    Attributes:
      scale: The share of the `members`' operations that the real kernel does.
    """

    name: str = "as_kernel"
    members: tuple[Op, ...]
    scale: float


def as_compiled(program: Program) -> Program:
    """`program` with a `Declared` op for each declared kernel, and broadcasts in its scans."""
    return _with_broadcasts_in_scans(_with_declared_kernels(program))


def _with_broadcasts_in_scans(program: Program) -> Program:
    """JAX moves a broadcast that no step changes out of a scan, and XLA moves it back in."""
    ops, moved = list(program.ops), set[Value]()
    for i, scan in enumerate(ops):
        if not isinstance(scan, Scan):
            continue
        makers = [program.producers.get(value) for value in scan.inputs[: scan.consts]]
        found = {n: op for n, op in enumerate(makers) if op and op.name == "broadcast_in_dim"}
        if found:
            key = _sunk, *((n, op.inputs[0].type) for n, op in found.items())
            body = scan.body.once(key, partial(_sunk, scan.body, found))
            inputs = tuple(
                found[n].inputs[0] if n in found else v for n, v in enumerate(scan.inputs)
            )
            ops[i] = replace(scan, inputs=inputs, bodies=(body,))
            moved.update(op.outputs[0] for op in found.values())
    if not moved:
        return program
    unread = moved - {*program.outputs, *(value for op in ops for value in op.inputs)}
    return program.with_ops([op for op in ops if unread.isdisjoint(op.outputs)])


def _sunk(body: Program, broadcasts: Mapping[int, Op]) -> Program:
    """`body`, making some of its inputs itself, by the `broadcasts` at their positions."""
    inputs, before = list(body.inputs), []
    for n, op in broadcasts.items():
        inputs[n] = op.inputs[0].fresh()
        before.append(op.rewired([inputs[n]], [body.inputs[n]], op.tag))
    return Program(tuple(inputs), (*before, *body.ops), body.outputs)


def _with_declared_kernels(program: Program, masks: Collection[Value] = ()) -> Program:
    """`program` with one op for each run of ops that `as_kernel` wrapped.

    JAX moves what a kernel makes of nothing, such as a causal mask, out of a scan around it. The
    real kernel would never store those `masks`, so they become constants that no kernel reads.
    """

    def call(op: Op) -> object:
        return (kernel := declared_kernel(op.tag.scope)) and (kernel, op.tag.role, op.tag.chunk)

    def key(op: Op) -> object:
        return not isinstance(op, Collective | Declared) and call(op)

    if not masks and not any(map(key, program.ops)):
        return program
    # Passes put constants wherever is handy, which must not split a kernel in two.
    ops: list[Op] = [op for op in program.ops if isinstance(op, Constant)]
    masks, constants = set(masks), {op.outputs[0] for op in ops}
    calls = itertools.groupby((op for op in program.ops if not isinstance(op, Constant)), call)
    others = [op for inside, run in calls for op in (_reshards_outside([*run]) if inside else run)]
    for is_kernel, group in itertools.groupby(others, key):
        if not is_kernel:
            ops += (_without_masks(op, masks) if isinstance(op, Scan) else op for op in group)
            continue
        kernel = _declared(tuple(group), program, masks)
        if constants.issuperset(kernel.inputs) and not any(x.is_expensive for x in kernel.members):
            masks.update(kernel.outputs)
            ops += (Constant((), (value,), kernel.tag, value=None) for value in kernel.outputs)
        else:
            ops.append(kernel)
    return program.with_ops(ops)


def _reshards_outside(ops: Sequence[Op]) -> list[Op]:
    """The ops of a kernel, with its operands' reshards first and its results' last.

    The partitioner puts a reshard right before its reader, such as a gather of attention's values
    after the scores. A real kernel would have all its operands before it starts.
    """
    heavy, reshards = (
        {op for op in ops if op.is_expensive},
        [x for x in ops if isinstance(x, Collective)],
    )
    computed = descendants(ops, (value for op in heavy for value in op.outputs))
    first = set(ancestors(ops, (), also=[op for op in reshards if computed.isdisjoint(op.inputs)]))
    inside = first.union(ancestors(ops, (), also=heavy))
    after = descendants(ops, (v for op in reshards if op not in inside for v in op.outputs))
    last = {op for op in ops if not after.isdisjoint((*op.inputs, *op.outputs))}
    return sorted(ops, key=lambda op: (op not in first, op in last))


def _declared(members: tuple[Op, ...], program: Program, masks: Collection[Value]) -> Declared:
    own, tag = set(members), members[-1].tag
    results = tuple(
        value
        for op in members
        for value in op.outputs
        if value in program.outputs or not own.issuperset(program.consumers[value])
    )
    kernel = declared_kernel(tag.scope)
    assert kernel is not None
    inputs = tuple(value for value in free_values(members) if value not in masks)
    return Declared(inputs, results, tag, members=members, scale=kernel.scale)


def _without_masks(scan: Scan, masks: Collection[Value]) -> Scan:
    inner = tuple(
        x for x, outer in zip(scan.body.inputs, scan.inputs, strict=True) if outer in masks
    )
    if not inner:
        return scan
    body = scan.body.once((_without_masks, inner), lambda: _with_declared_kernels(scan.body, inner))
    return replace(scan, bodies=(body,))
