"""Staging the final program as one fully manual `shard_map` under `jit`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax import lax

from jaxpipe.backend.checks import check_guards
from jaxpipe.backend.groups import LeafGroup
from jaxpipe.backend.overlapped import with_overlapped_loops
from jaxpipe.backend.scatters import without_guarded_scatters
from jaxpipe.ir.evaluate import evaluate
from jaxpipe.ir.jaxprs import from_jaxpr
from jaxpipe.ir.ops import ShardMap
from jaxpipe.ir.program import Program, gc_paused
from jaxpipe.target.target import Target


@gc_paused()
def emit(
    name: str,
    program: Program,
    inputs: Sequence[LeafGroup],
    outputs: Sequence[LeafGroup],
    target: Target,
    without_scatters: bool = False,
) -> jax.stages.Traced:
    """Stages `program`, and checks that no collective in it could hang under a guard.

    `program` is one device's. It has an input for each of the groups `inputs`, and an output for
    each of `outputs`. If `without_scatters`, a rank's guard holds no reduce-scatter.
    """
    arguments = [group.joined_type(target) for group in inputs]
    results = [group.joined_type(target) for group in outputs]
    weak = [group.like.weak for group in outputs]

    def device(*args: Any) -> list[Any]:
        staged = with_overlapped_loops(program)
        if without_scatters:
            jaxpr = jax.make_jaxpr(partial(evaluate, staged))(*args)
            primitives = from_jaxpr(jaxpr, final=True, keep_layouts=True)
            differ = [group.differs_between_ranks(target) for group in inputs]
            staged = without_guarded_scatters(primitives, differ, target.pipe_axis)
        return list(map(_with_weakness, evaluate(staged, *args), weak))

    step = jax.shard_map(
        device,
        mesh=target.mesh,
        in_specs=tuple(x.sharding.spec for x in arguments),
        out_specs=[x.sharding.spec for x in results],
        check_vma=False,
    )
    step.__name__ = name
    jitted = jax.jit(
        step,
        out_shardings=[x.sharding for x in results],
        donate_argnums=[i for i, group in enumerate(inputs) if group.donated],
        keep_unused=True,
    )
    traced = jitted.trace(*arguments)
    if target.pipe_axis:
        for op in from_jaxpr(traced.jaxpr, final=True, platform=target.platform.name).find(
            ShardMap
        ):
            differ = [target.pipe_axis in jax.tree.leaves(list(spec)) for spec in op.in_specs]
            check_guards(op.body, differ, target.pipe_axis)
    return traced


def _with_weakness(x: Any, weak: bool) -> Any:
    """A result that the plain step types weakly stays so, or feeding it back would retrace."""
    aval = jax.typeof(x)
    if aval.weak_type == weak:
        return x
    return lax.convert_element_type_p.bind(x, new_dtype=aval.dtype, weak_type=weak, sharding=None)
