"""Runs some ops of a program twice, each time on one half of their arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from jax import lax

from jaxpipe.ir.ops import Barrier
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.rewrite import Builder, ancestors
from jaxpipe.passes.halve.order import staggered
from jaxpipe.passes.halve.regions import Cut, Cuts, local_function
from jaxpipe.sharding.ops import Local, Reshard


@dataclass(frozen=True, eq=False, kw_only=True)
class Half(Op):
    """The first half of its operand, or the second."""

    name: str = "half"
    cut: Cut
    index: int

    def run(self, *args: Any) -> Sequence[Any]:
        blocks, dim = _as_blocks(args[0], self.cut), self.cut.dim + 1
        length = blocks.shape[dim] // 2
        half = lax.slice_in_dim(blocks, self.index * length, (self.index + 1) * length, axis=dim)
        return [half.reshape(self.outputs[0].shape)]


@dataclass(frozen=True, eq=False, kw_only=True)
class JoinHalves(Op):
    """The array whose halves are its operands."""

    name: str = "join_halves"
    cut: Cut

    def run(self, *args: Any) -> Sequence[Any]:
        blocks = lax.concatenate([_as_blocks(x, self.cut) for x in args], self.cut.dim + 1)
        return [blocks.reshape(self.outputs[0].shape)]


def _as_blocks(x: Any, cut: Cut) -> Any:
    return x.reshape(*x.shape[: cut.dim], cut.blocks, -1, *x.shape[cut.dim + 1 :])


def in_halves(program: Program, cuts: Cuts) -> Program:
    """`program`, with two ops for each that has `cuts`. Arrays are joined only where needed."""
    builder = Builder()
    halves: dict[tuple[Value, Cut | None], Sequence[Value]] = {}

    def operand(op: Op, value: Value, cut: Cut | None) -> Sequence[Value]:
        if cut is None and (op.is_expensive or not value.ndim):
            return value, value
        if (value, cut) in halves:
            return halves[value, cut]
        if cut is None:
            # XLA would fuse two kernels that read one array, and so wait for both halves.
            halves[value, cut] = value, *builder.add(Barrier.on([value], op.tag))
        else:
            halves[value, cut] = _halves(value, cut)
            for index, half in enumerate(halves[value, cut]):
                builder.add(Half((value,), (half,), op.tag, cut=cut, index=index))
        return halves[value, cut]

    for op in program.ops:
        if op not in cuts:
            builder.add(op)
            continue
        inputs = [operand(op, *each) for each in zip(op.inputs, cuts[op], strict=False)]
        outputs, joins = [], []
        for value, cut in zip(op.outputs, cuts[op][len(op.inputs) :], strict=True):
            assert cut is not None
            halves[value, cut] = _halves(value, cut)
            outputs.append(halves[value, cut])
            joins.append(JoinHalves(tuple(halves[value, cut]), (value,), op.tag, cut=cut))
        for i in 0, 1:
            builder.add(
                _for_half(op, i).rewired([x[i] for x in inputs], [x[i] for x in outputs], op.tag)
            )
        builder.ops += joins
    kept = {op for op in program.ops if op not in cuts}
    program = program.with_ops(ancestors(builder.ops, program.outputs, also=kept))
    sent = [halves[op.outputs[0], cuts[op][-1]] for op in cuts if isinstance(op, Reshard)]
    return staggered(program, [(x[0], x[1]) for x in sent if x[0] in program.producers])


def _halves(value: Value, cut: Cut) -> list[Value]:
    shape = list(value.shape)
    shape[cut.dim] //= 2
    return [Value(tuple(shape), value.dtype, value.weak, value.layout) for _ in range(2)]


def _for_half(op: Op, index: int) -> Op:
    """Collectives get a key for each half, or XLA would merge the two again."""
    if isinstance(op, Reshard):
        moves = tuple(replace(move, sent=move.sent / 2) for move in op.moves)
        context = op.context.with_default("combiner_key", f"half_{index}")
        return replace(op, moves=moves, context=context)
    function = local_function(op)
    return Local.of(op, {}, function) if function and not isinstance(op, Local) else op
