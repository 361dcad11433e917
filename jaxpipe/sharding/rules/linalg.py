"""Factorizations, solves and Fourier transforms, which split along their batch dimensions."""

from functools import partial

from jaxpipe.ir.program import Op
from jaxpipe.sharding.rule import Rule
from jaxpipe.sharding.rules.common import Groups, Table, batched, linear_in


def _stacked(op: Op, ndim: int = 2, groups: Groups = ()) -> Rule:
    """An op whose first operand is a stack of arrays with `ndim` dimensions."""
    return batched(op, op.inputs[0].ndim - ndim, linear_in(op, *groups))


def _fft(op: Op) -> Rule:
    return _stacked(op, len(op.params["fft_lengths"]), ((0,),))


RULES: Table = {
    **dict.fromkeys(("cholesky", "eig", "eigh", "lu", "qr", "svd"), _stacked),
    "lu_pivots_to_permutation": partial(_stacked, ndim=1),
    "triangular_solve": partial(_stacked, groups=((1,),)),
    "fft": _fft,
}
