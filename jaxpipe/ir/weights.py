"""Tells which of a step's inputs are weights, and which are state.

In `step(params, opt_state, frozen, batch)`, which returns new `params` and `opt_state`:

- `params` and `opt_state` are `updated_inputs`.
- `params` and `frozen` are `model_inputs`, since the micro-batch loop reads them. Adam's moments
  have the same types, but only the optimizer reads those.
- In the loop, `params["w"].astype(jnp.bfloat16)` is among the `forms_of_weights`.

Nothing in a jaxpr says what is a weight, so these answers decide only speed and memory.
"""

from collections.abc import Collection, Mapping, Sequence

import jax.numpy as jnp

from jaxpipe.ir.invariants import invariant
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.ops import Scan
from jaxpipe.ir.program import Op, Program, Value
from jaxpipe.ir.rewrite import descendants, inputs_behind


def is_weight(value: Value) -> bool:
    """Whether `value` has a weight's type: an array of floats, or of quantized bytes."""
    quantized = jnp.issubdtype(value.dtype, jnp.integer) and value.dtype.itemsize == 1
    return value.ndim > 0 and (value.is_inexact or quantized)


def updated_inputs(program: Program, successors: Mapping[int, int]) -> set[Value]:
    """The inputs that get a new value. `successors` maps outputs to inputs, by position."""
    found = set()
    for output, position in successors.items():
        if program.outputs[output] is not program.inputs[position]:
            found.add(program.inputs[position])
    return found


def model_inputs(program: Program) -> set[Value]:
    """The inputs that all micro-batches read. Without a loop, those that expensive ops read."""
    if loops := program.find(Loop):
        around = [op for op in program.ops if not isinstance(op, Loop)]
        return inputs_behind(around, (value for loop in loops for value in loop.shared_operands))
    expensive = (op for op in program.ops if op.is_expensive)
    return inputs_behind(program.ops, (value for op in expensive for value in op.inputs))


def forms_of_weights(body: Program, shared: Sequence[Value]) -> set[Value]:
    """The weights among a loop's `shared` inputs, and the arrays that are made from them alone."""
    found = descendants(body.ops, filter(is_weight, shared)) & invariant(body.ops, shared)
    return {value for value in found if value.ndim}


def forms_of_inputs(program: Program) -> set[Value]:
    """Likewise for a step without a loop: its float inputs, and what cheap ops make of them."""
    cheap = [op for op in program.ops if not op.is_expensive]
    found = forms_of_weights(program.with_ops(cheap), program.inputs)
    looked_up = [op.outputs[0] for op in cheap if op.name == "gather"]
    return found - descendants(cheap, looked_up)


def runs_layers(op: Op, weights: Collection[Value]) -> bool:
    """Whether `op` is a scan over several layers of `weights`, each of which could run twice."""
    if not (isinstance(op, Scan) and op.carries and op.length > 1):
        return False
    effects = [inner for inner in op.walk() if inner.effect and not inner.bodies]
    if not all(effect.name.startswith("debug_") for effect in effects):
        return False
    return any(value in weights and is_weight(value) for value in op.stacked_inputs)
