"""Ops that compute each element of the result from the same element of their operands."""

from functools import lru_cache, partial

from jaxpipe.ir.program import Op
from jaxpipe.ir.traits import Trait, names_with
from jaxpipe.sharding.rule import Rule
from jaxpipe.sharding.rules.common import Groups, RuleTable, batched, linear_in

_LINEAR: dict[str, Groups] = {
    **dict.fromkeys(("conj", "convert_element_type", "imag", "neg", "real"), ((0,),)),
    **dict.fromkeys(("add", "add_any", "complex", "sub"), ((0, 1),)),
    "change_memory": ((0,),),
    "mul": ((0,), (1,)),
}
"""The operands in which these ops are linear. See `Rule.linear`."""


def elementwise(op: Op, groups: Groups = ()) -> Rule:
    shapes = tuple([value.shape for value in op.inputs])
    linear = linear_in(op, *groups) if groups else ()
    return _broadcasting(shapes, op.outputs[0].shape, len(op.outputs), linear)


@lru_cache(maxsize=4096)
def _broadcasting(
    shapes: tuple[tuple[int, ...], ...], result: tuple[int, ...], results: int, linear: Groups
) -> Rule:
    """An elementwise rule. Scalars and dimensions that are broadcast are not split."""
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


RULES: RuleTable = {
    **dict.fromkeys(names_with(Trait.ELEMENTWISE), elementwise),
    **{name: partial(elementwise, groups=groups) for name, groups in _LINEAR.items()},
    "bitcast_convert_type": reinterpret,
    "div": _div,
    "select_n": _select_n,
}
