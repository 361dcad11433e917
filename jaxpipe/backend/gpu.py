"""Letting cuBLAS add each gradient to its accumulator, in the matmul that makes it.

    total += float32(transpose(dy.T @ x))     ->     total += transpose(dy.T @ x, result in float32)

XLA makes one call of the second form. For the first, it stores the gradient in bfloat16, and then
reads it and the accumulator again. A gradient in float16 stays so, since loss scaling watches for
its overflow.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from functools import partial

import jax.numpy as jnp

from jaxpipe.ir.loop import Loop, Result
from jaxpipe.ir.ops import Alias, Layer, Scan
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.reductions import Reduction
from jaxpipe.ir.rewrite import renamed
from jaxpipe.ir.traits import Trait

_WIDE = jnp.dtype("float32")

_TYPES = jnp.dtype(jnp.bfloat16), _WIDE

_ONLY_MOVE = "transpose", "reshape", "squeeze", "broadcast_in_dim"


def adapt_to_gpus(program: Program) -> Program:
    """Gives a float32 result to each bfloat16 matmul that a loop does nothing with but sum."""

    def adapt(loop: Loop) -> Loop:
        positions = loop.accumulator_of or range(len(loop.body.outputs))
        summed = [i for i, at in enumerate(positions) if loop.reductions[at] is Reduction.SUM]
        return loop.with_bodies(_widened(loop.body, summed))

    return _with_matmuls_first(program.replacing(Loop, adapt))


def _with_matmuls_first(program: Program) -> Program:
    """Writes `total + x @ w` as `x @ w + total`.

    XLA offers an addition only to the matmul on its left. In a sum of three matmuls, that one has
    taken the first addition already, so the second would be a kernel of its own.
    """

    def is_matmul(value: Value) -> bool:
        return value in program.producers and program.producers[value].name == "dot_general"

    ops = []
    for op in program.ops:
        if op.has(Trait.ADDS) and is_matmul(op.inputs[1]) and not is_matmul(op.inputs[0]):
            op = op.rewired(op.inputs[::-1], op.outputs, op.tag)
        elif isinstance(op, Loop | Scan):
            body = op.body.once(_with_matmuls_first, partial(_with_matmuls_first, op.body))
            op = op.with_bodies(body)
        ops.append(op)
    return program.with_ops(ops)


def _widened(program: Program, positions: Collection[int]) -> Program:
    """`program`, in which those outputs at `positions` that matmuls make are in float32."""
    returned = Counter(program.outputs)
    wide: dict[Value, Value] = {}
    in_layers: dict[Op, list[int]] = {}
    for position in positions:
        chain = _chain(program, program.outputs[position], returned)
        wide.update((value, replace(value, dtype=_WIDE)) for value in chain)
        if chain and isinstance(layer := program.producers[chain[-1]], Layer):
            in_layers.setdefault(layer, []).append(layer.outputs.index(chain[-1]))

    ops = []
    for op in program.ops:
        new = op if wide.keys().isdisjoint(op.outputs) else renamed(op, wide)
        if inner := in_layers.get(op):
            new = new.with_bodies(
                op.body.once((_widened, *inner), partial(_widened, op.body, inner))
            )
        elif new is not op and op.name == "dot_general":
            new = replace(new, params={**op.params, "preferred_element_type": _WIDE})
        elif new is not op and op.name == "convert_element_type":
            new = Alias(new.inputs, new.outputs, op.tag)
        ops.append(new)
    return Program(program.inputs, tuple(ops), tuple(wide.get(x, x) for x in program.outputs))


def _chain(program: Program, output: Value, returned: Counter[Value]) -> list[Value]:
    """The values from `output` back to the matmul that makes it, if nothing else uses any."""
    chain, value = [], output
    while value.dtype in _TYPES and len(program.consumers[value]) + returned[value] == 1:
        chain.append(value)
        op = program.producers.get(value)
        if op is None:
            break
        if isinstance(op, Layer):
            inner = op.body.outputs[op.outputs.index(value)]
            return chain if _chain(op.body, inner, Counter(op.body.outputs)) else []
        if op.name == "dot_general":
            is_plain = type(op) is Op and all(x.dtype == jnp.bfloat16 for x in op.inputs)
            return chain if is_plain and _may_widen(op) else []
        widens = op.name == "convert_element_type" and value.dtype == _WIDE
        keeps = isinstance(op, Result) or op.name in _ONLY_MOVE or widens
        if not keeps or op.inputs[0].size != value.size:
            break
        value = op.inputs[0]
    return []


def _may_widen(matmul: Op) -> bool:
    """An algorithm in its `precision` fixes the type in which a matmul sums."""
    return isinstance(matmul.params["precision"], tuple | None)
