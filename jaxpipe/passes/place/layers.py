"""Padding an optimizer's batch of layers, where the ranks don't divide their number.

With 30 layers on 4 ranks, each rank would gather the stack and run Muon on all of it. Padded to 32
around the optimizer's expensive ops, each takes 8. The state keeps its shape.
"""

from collections.abc import Collection

from jaxpipe.ir.loop import Loop
from jaxpipe.ir.ops import JoinStack
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.rewrite import ancestors, descendants
from jaxpipe.partitioner.gaps import Gaps, Padded, Padder, Padding
from jaxpipe.sharding.rules import rule_for

_TAKE_ZEROS = "cholesky", "eigh", "lu", "qr", "svd", "triangular_solve"
"""These might never return from a NaN in a gap, but do from zeros."""


def pad_layers(program: Program, ranks: int) -> Program:
    """`program`, in which the batched ops that follow a stack's gradient divide over the ranks."""
    outside = [op for op in program.ops if not isinstance(op, Loop)]
    updates = {op.outputs[0] for op in program.find(JoinStack)}
    for op in outside:  # A global norm doesn't make another weight's update a stack's.
        if any(value.ndim and value in updates for value in op.inputs):
            updates.update(op.outputs)
    expensive: set[Op] = set()
    lengths: set[int] = set()
    for op in (op for op in outside if not updates.isdisjoint(op.inputs)):
        if own := {n for inner in op.walk() if (n := _uneven_length(inner, ranks))}:
            expensive.add(op)
            lengths |= own
    if not expensive:
        return program
    after = descendants(outside, (value for op in expensive for value in op.outputs))
    between = (op for op in ancestors(outside, (), expensive) if not after.isdisjoint(op.outputs))
    ops = {inner for op in between for inner in op.walk()}
    return _LayerPadder(ops, lengths, ranks).rewritten(program)


def _uneven_length(op: Op, ranks: int) -> int | None:
    """The length of the first dimension, if `op` is batched over it and the ranks can't share it.

    They can if they divide any dimension that all its arrays have.
    """
    rule = rule_for(op) if op.is_expensive and not op.bodies else None
    if rule is None or op.inputs[0].ndim < 3:
        return None
    arrays, first = [*rule.operands, *rule.results], rule.operands[0][0]
    batch = {x: n for x, n in rule.lengths(op).items() if all(x in labels for labels in arrays)}
    is_first = first in batch and all(labels[0] == first for labels in arrays)
    is_uneven = is_first and batch[first] > 1 and all(n % ranks for n in batch.values())
    return batch[first] if is_uneven else None


class _LayerPadder(Padder):
    """Pads each first dimension of one of `lengths`, in `ops`."""

    def __init__(self, ops: Collection[Op], lengths: Collection[int], ranks: int) -> None:
        super().__init__()
        self._ranks = ranks
        self._ops, self._paddings = ops, {n: Padding(n, 1, -n % ranks) for n in lengths}

    def gaps(self, value: Value) -> Gaps:
        return tuple(None if d else self._paddings.get(n) for d, n in enumerate(value.shape))

    def pads(self, op: Op) -> bool:
        return op in self._ops

    def add_primitive(self, op: Op) -> None:
        if op.name not in _TAKE_ZEROS or _uneven_length(op, self._ranks) is None:
            return super().add_primitive(op)
        inputs = [self.get(value, self.gaps(value), op.tag) for value in op.inputs]
        zeroed = [self.masked(x, [0], "sum", op.tag) for x in inputs]
        return self._add(op, zeroed, [Padded.new(value, self.gaps(value)) for value in op.outputs])
