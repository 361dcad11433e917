"""Factorizations, solves and Fourier transforms, which split along their batch dimensions."""

from dataclasses import replace
from functools import partial

from jaxpipe.ir.program import Op
from jaxpipe.sharding.rule import Rule
from jaxpipe.sharding.rules.common import Groups, RuleTable, batched, labels, linear_in


def _stacked(op: Op, ndim: int = 2, groups: Groups = ()) -> Rule:
    """An op whose first operand is a stack of arrays with `ndim` dimensions."""
    return batched(op, op.inputs[0].ndim - ndim, linear_in(op, *groups))


def _triangular_solve(op: Op) -> Rule:
    """Each of the right-hand sides is solved for by itself."""
    rule, b = _stacked(op, groups=((1,),)), op.inputs[1]
    sides = labels(b, [b.ndim - (2 if op.params["left_side"] else 1)])
    return replace(rule, operands=(rule.operands[0], sides), results=(sides,))


def _fft(op: Op) -> Rule:
    return _stacked(op, len(op.params["fft_lengths"]), ((0,),))


RULES: RuleTable = {
    **dict.fromkeys(("cholesky", "eig", "eigh", "lu", "qr", "svd"), _stacked),
    "lu_pivots_to_permutation": partial(_stacked, ndim=1),
    "triangular_solve": _triangular_solve,
    "fft": _fft,
}
