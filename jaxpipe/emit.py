"""The emit pass: the final program, staged as one fully manual `shard_map` under `jit`."""

from typing import Any

import jax
from jax import lax

from jaxpipe.compiler import Compilation
from jaxpipe.ir.evaluate import evaluate
from jaxpipe.ir.program import few_collections
from jaxpipe.ir.trace import from_jaxpr
from jaxpipe.ir.verify import check_guards
from jaxpipe.runtime.slots import slot_type
from jaxpipe.tracing import under_mesh


@few_collections()
def emit(compilation: Compilation) -> jax.stages.Traced:
    stages, whole = compilation.stages, compilation.traced.program
    inputs = [slot_type(s, whole.inputs[s.leaves[0]], stages) for s in compilation.input_slots]
    outputs = [slot_type(s, whole.outputs[s.leaves[0]], stages) for s in compilation.output_slots]
    weak = [whole.outputs[slot.leaves[0]].weak for slot in compilation.output_slots]

    def device(*args: Any) -> list[Any]:
        return list(map(_with_weakness, evaluate(compilation.program, *args), weak))

    step = jax.shard_map(
        device,
        mesh=stages.mesh,
        in_specs=tuple(x.sharding.spec for x in inputs),
        out_specs=[x.sharding.spec for x in outputs],
        check_vma=False,
    )
    step.__name__ = compilation.name
    jitted = jax.jit(
        step,
        out_shardings=[x.sharding for x in outputs],
        donate_argnums=[i for i, s in enumerate(compilation.input_slots) if compilation.donates(s)],
        keep_unused=True,
    )
    with under_mesh(None):
        traced = jitted.trace(*inputs)
        if stages.axis:
            _check_guards(traced.jaxpr, stages.axis)
    return traced


def _with_weakness(x: Any, weak: bool) -> Any:
    """A result that the plain step types weakly stays so, or feeding it back would retrace."""
    aval = jax.typeof(x)
    if aval.weak_type == weak:
        return x
    return lax.convert_element_type_p.bind(x, new_dtype=aval.dtype, weak_type=weak, sharding=None)


def _check_guards(jaxpr: Any, pipe_axis: str) -> None:
    for op in from_jaxpr(jaxpr, final=True).ops:
        if op.name == "shard_map":
            names = (jax.tree.leaves(list(spec)) for spec in op.params["in_specs"])
            check_guards(op.body, [pipe_axis in axes for axes in names], pipe_axis)
