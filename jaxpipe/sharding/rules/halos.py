"""The rules of the ops that the pad pass leaves where entries shift along a split dimension."""

from dataclasses import dataclass

from jaxpipe.ir.program import Op
from jaxpipe.sharding.halos import Blockwise, Splice
from jaxpipe.sharding.rule import Factor, Rule
from jaxpipe.sharding.rules.common import RuleTable, labels, linear_in


def _splice(op: Op) -> Rule:
    """Where the spliced dimension is split, the partitioner adds an exchange of halos."""
    assert isinstance(op, Splice)
    each = zip((*op.inputs[1:], *op.outputs), op.short, strict=True)
    *arrays, result = (labels(value, [op.dim] if is_short else ()) for value, is_short in each)
    return Rule(((), *arrays), (result,), linear=linear_in(op, range(len(op.inputs))))


@dataclass(frozen=True, kw_only=True)
class _InBlocks(Rule):
    """A rule whose blocks are split only between each other. Other factors are as in `plain`."""

    plain: Rule

    def lengths(self, op: Op) -> dict[Factor, int]:
        assert isinstance(op, Blockwise)
        lengths = self.plain.lengths(op)
        lengths.update((("block", i), blocks.number) for i, blocks in enumerate(op.blocks))
        return lengths


def in_blocks(op: Op, plain: Rule | None) -> Rule | None:
    """The rule of `op`, if that of its primitive is `plain`."""
    if plain is None or not isinstance(op, Blockwise):
        return plain
    arrays = [list(factors) for factors in plain.operands + plain.results]
    for i, blocks in enumerate(op.blocks):
        for factors, dim in zip(arrays, (*blocks.operands, blocks.result), strict=True):
            if dim is not None:
                factors[dim] = "block", i
    *operands, result = map(tuple, arrays)
    return _InBlocks(tuple(operands), (result,), "sum", plain.linear, plain.local, plain=plain)


RULES: RuleTable = {"splice": _splice}
