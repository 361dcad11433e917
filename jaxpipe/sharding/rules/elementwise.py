"""Ops that compute each element of the result from the same element of their operands."""

from functools import lru_cache, partial

from jaxpipe.ir.program import Op
from jaxpipe.sharding.rule import Rule
from jaxpipe.sharding.rules.common import Groups, Table, batched, linear_in

_NONLINEAR = """
    abs acos acosh acospi and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e
    bessel_i1e cbrt ceil clamp clz cos cosh cospi digamma eq eq_to erf erf_inv erfc exp exp2 exp2m1
    expm1 floor fma fmuladd ge gt igamma igamma_grad_a igammac integer_pow is_finite le le_to lgamma
    log log1p log2 log2p1 logistic lt lt_to max min mulhi ne nextafter not one_minus_square or
    polygamma polynomial population_count pow random_gamma_grad reduce_precision
    regularized_incomplete_beta rem round rsqrt shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sinpi sqrt square tan tanh tanpi xor zeta
"""

_LINEAR: dict[str, Groups] = {
    **dict.fromkeys(("conj", "convert_element_type", "imag", "neg", "real"), ((0,),)),
    **dict.fromkeys(("add", "add_any", "complex", "sub"), ((0, 1),)),
    "mul": ((0,), (1,)),
}


def elementwise(op: Op, groups: Groups = ()) -> Rule:
    shapes = tuple([value.shape for value in op.inputs])
    linear = linear_in(op, *groups) if groups else ()
    return _broadcasting(shapes, op.outputs[0].shape, len(op.outputs), linear)


@lru_cache(maxsize=4096)
def _broadcasting(
    shapes: tuple[tuple[int, ...], ...], result: tuple[int, ...], results: int, linear: Groups
) -> Rule:
    """Every device needs all of a scalar, and of a dimension of length 1."""
    operands = tuple(
        tuple(d if length == result[d] else None for d, length in enumerate(shape))
        for shape in shapes
    )
    return Rule(operands, (tuple(range(len(result))),) * results, linear=linear)


def _div(op: Op) -> Rule:
    return elementwise(op, ((0,),) if op.outputs[0].is_inexact else ())


def _select_n(op: Op) -> Rule:
    return elementwise(op, (tuple(range(1, len(op.inputs))),))


def reinterpret(op: Op) -> Rule:
    """The same bits as another dtype. The narrower one has more dimensions, at the end."""
    return batched(op, min(op.inputs[0].ndim, op.outputs[0].ndim))


RULES: Table = {
    **dict.fromkeys(_NONLINEAR.split(), elementwise),
    **{name: partial(elementwise, groups=groups) for name, groups in _LINEAR.items()},
    "bitcast_convert_type": reinterpret,
    "div": _div,
    "select_n": _select_n,
}
