"""Runs a backward program on summed gradients without rounding them to 16 bits again.

A loop sums the gradient of a cast weight in float32. The transpose of that cast expects the
narrow type, and rounding the sum to it would lose what the summing kept.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jax import lax

from jaxpipe.ir.ops import Barrier
from jaxpipe.ir.program import Op, Program, Role, Tag, Value
from jaxpipe.ir.reductions import wide
from jaxpipe.ir.rewrite import Builder, select
from jaxpipe.ir.traits import Trait
from jaxpipe.ir.verify import BrokenProgram


def widen(
    builder: Builder,
    program: Program,
    weights: Sequence[Value],
    cotangents: Sequence[Value],
    dtypes: Sequence[Any],
) -> list[Value]:
    """Inlines `program` on `weights` and `cotangents`. Its results get `dtypes`.

    All that it computes from the cotangents is at least float32. The cut pass has left in the loop
    whatever can't be transposed in that type.
    """
    env = dict(zip(program.inputs, (*weights, *cotangents), strict=True))
    summed = set(program.inputs[len(weights) :])
    results: Sequence[Value]
    for op in program.ops:
        tag = replace(op.tag, role=Role.BACKWARD)
        inputs = [env[value] for value in op.inputs]
        is_narrow = any(_wide(value) != value.dtype for value in (*op.inputs, *op.outputs))
        if isinstance(op, Barrier) and is_narrow:  # A checkpoint's, which has no use here.
            summed.update(select(op.outputs, [value in summed for value in op.inputs]))
            env.update(zip(op.outputs, inputs, strict=True))
            continue
        if summed.isdisjoint(op.inputs) or not is_narrow:
            results = builder.copy(op, inputs, tag)
        elif op.name == "convert_element_type":
            results = [_cast(builder, inputs[0], _wide(op.outputs[0]), tag)]
        elif op.has(Trait.ANY_FLOAT):
            inputs = [_cast(builder, env[value], _wide(value), tag) for value in op.inputs]
            outputs = [replace(value, dtype=_wide(value)) for value in op.outputs]
            params = dict(op.params)
            for key in params.keys() & {"preferred_element_type", "out_dtype"}:
                params[key] = None
            results = builder.add(replace(op.rewired(inputs, outputs, tag), params=params))
        else:
            raise BrokenProgram(op, "would round a gradient that has been summed in float32")
        if not summed.isdisjoint(op.inputs):
            summed.update(op.outputs)
        env.update(zip(op.outputs, results, strict=True))
    wanted = zip(program.outputs, dtypes, strict=True)
    return [_cast(builder, env[value], dtype, Tag(Role.BACKWARD)) for value, dtype in wanted]


def _wide(value: Value) -> Any:
    return wide(value.dtype) if value.is_inexact else value.dtype


def _cast(builder: Builder, value: Value, dtype: Any, tag: Tag) -> Value:
    if value.dtype == dtype:
        return value
    params = {"new_dtype": dtype, "weak_type": False, "sharding": None}
    primitive = lax.convert_element_type_p
    cast = Value(value.shape, dtype)
    builder.add(Op((value,), (cast,), tag, name=primitive.name, primitive=primitive, params=params))
    return cast
