"""The JAX primitives by which a step tells the compiler about its pipeline and its layouts.

Each means something without `parallelize` too, so no mode has to be switched on.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import checkify
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec

from jaxpipe.errors import JaxpipeError
from jaxpipe.ir import compat
from jaxpipe.ir.program import Value
from jaxpipe.ir.reductions import Reduction, accumulate
from jaxpipe.ir.source import users_line
from jaxpipe.trees import is_key


def _primitive(
    name: str, meaning: Callable[..., Sequence[Any]], kind: type[Primitive] = Primitive
) -> Primitive:
    """A primitive that runs as the JAX function `meaning`, which returns a list."""
    primitive = kind(name)
    primitive.multiple_results = True
    primitive.def_impl(meaning)
    mlir.register_lowering(primitive, mlir.lower_fun(meaning, multiple_results=True))
    return primitive


mark_p = _primitive("boundary", lambda *args, **_: args)
"""Returns its operands, and marks a place where the model may be cut."""
mark_p.def_abstract_eval(lambda *args, **_: args)
ad.primitive_jvps[mark_p] = lambda args, tangents: (mark_p.bind(*args), list(tangents))
ad.primitive_transposes[mark_p] = lambda cotangents, *_: cotangents
batching.primitive_batchers[mark_p] = lambda args, dims: (mark_p.bind(*args), dims)


def _constrain_rows(args: Any, dims: Any, spec: PartitionSpec) -> Any:
    """The `vmap` rule of `constraint_p`: the new dimension comes first, and is left free."""
    rows = PartitionSpec(PartitionSpec.UNCONSTRAINED, *spec)
    return constraint_p.bind(jnp.moveaxis(args[0], dims[0], 0), spec=rows), 0


constraint_p = Primitive("pin_layout")
"""Asks for a layout. Unlike JAX's own constraint, it needs no mesh to be traced."""
constraint_p.def_impl(lambda x, spec: x)
constraint_p.def_abstract_eval(lambda x, spec: x)
mlir.register_lowering(constraint_p, lambda _, x, spec: [x])
ad.deflinear2(constraint_p, lambda cotangent, _, spec: [constraint_p.bind(cotangent, spec=spec)])
batching.primitive_batchers[constraint_p] = _constrain_rows


retype_p = Primitive("retype_sharding")
"""Changes only the sharding in a value's type. Importing a jaxpr drops it, so it never runs."""
retype_p.def_abstract_eval(lambda x, sharding: x.update(sharding=sharding))
ad.deflinear2(
    retype_p, lambda cotangent, x, sharding: [retype_p.bind(cotangent, sharding=x.aval.sharding)]
)


def _with_length(aval: Any, length: int) -> Any:
    return aval.update(shape=(length, *aval.shape[1:]))


split_stack_p = _primitive("split_stack", lambda x, ranks: lax.split(x, [len(x) // ranks] * ranks))
"""Splits stacked layers into one equal part for each rank."""
split_stack_p.def_abstract_eval(lambda x, ranks: [_with_length(x, x.shape[0] // ranks)] * ranks)

join_stack_p = _primitive("join_stack", lambda *parts: [jnp.concatenate(parts)])
"""The transpose of `split_stack_p`."""
join_stack_p.def_abstract_eval(lambda *xs: [_with_length(xs[0], xs[0].shape[0] * len(xs))])
ad.deflinear2(
    split_stack_p, lambda parts, x, ranks: join_stack_p.bind(*map(ad.instantiate_zeros, parts))
)


def _plain_loop(
    seed: Any,
    coefficients: Any,
    *args: Any,
    jaxpr: Any,
    trained: int,
    shared: int,
    reductions: Sequence[Reduction],
) -> list[Any]:
    """The micro-batch loop, as gradient accumulation. `ir.loop.Loop` explains the arguments."""
    fn = jaxpr_as_fun(jaxpr)

    def one(*slices: Any) -> Any:
        def loss(*weights: Any) -> Any:
            results = fn(*weights, *args[trained:shared], *slices)
            return results[0], results

        if not trained:
            return fn(*args[:shared], *slices)
        value, pull_back, results = jax.vjp(loss, *args[:trained], has_aux=True)
        # The product gives the seed the type of the loss, which in a `shard_map` has manual axes.
        return [*results, *pull_back(jnp.ones_like(value) * seed.astype(value.dtype))]

    types = _accumulator_types(jaxpr, trained, reductions, len(coefficients))
    zeros = [_zeros(aval.update(memory_space=jax.memory.Space.Device)) for aval in types]

    def fetched(*slices: Any) -> Any:
        """The gradient of a weight in host memory is there too, but is summed on the device."""
        return [_in_memory(x, jax.memory.Space.Device) for x in one(*slices)]

    sums = accumulate(fetched, args[shared:], reductions, zeros, coefficients)
    return [_in_memory(x, aval.memory_space) for x, aval in zip(sums, types, strict=True)]


def _in_memory(x: Any, space: Any) -> Any:
    return x if jax.typeof(x).memory_space == space else jax.device_put(x, space)


def _zeros(aval: Any) -> jax.Array:
    """Zeros with the sharding and the manual axes of `aval`."""
    if is_key(aval):  # `zeros_like_aval` would make a key's tangent.
        sharding = aval.sharding if any(aval.sharding.spec) else None
        return jnp.zeros(aval.shape, aval.dtype, out_sharding=sharding)
    return ad.zeros_like_aval(aval)


def _accumulator_types(
    jaxpr: Any, trained: int, reductions: Sequence[Reduction], microbatches: int
) -> list[Any]:
    """Each has the sharding of what it accumulates, which on an Explicit mesh is in its type."""
    types = []
    for reduction, aval in zip(
        reductions, [*jaxpr.out_avals, *jaxpr.in_avals[:trained]], strict=True
    ):
        shape, dtype = reduction.accumulator(Value.of(aval), microbatches).type
        spec = aval.sharding.spec
        if reduction is Reduction.STACK:
            spec = spec.update(partitions=(None, *compat.spec_entries(spec)))
        sharding = aval.sharding.update(spec=spec)
        types.append(aval.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding))
    return types


def _loop_types(_: Any, coefficients: Any, *args: Any, jaxpr: Any, **params: Any) -> Any:
    [microbatches] = coefficients.shape
    types = _accumulator_types(jaxpr, params["trained"], params["reductions"], microbatches)
    return types, jaxpr.effects


def _loop_jvp(args: Any, tangents: Any, **params: Any) -> Any:
    tangents = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(partial(_plain_loop, **params), tuple(args), tangents)


def _loop_vmap(args: Any, dims: Any, **params: Any) -> Any:
    results = jax.vmap(partial(_plain_loop, **params), tuple(dims))(*args)
    return results, [0] * len(results)


class _LoopPrimitive(Primitive):
    """Refuses a `checkify` that would check something inside the loop, since it can't see there."""

    def bind(self, *args: Any, **params: Any) -> Any:
        if (errors := compat.checkify_errors()) is not None:
            checked = checkify.checkify(partial(_plain_loop, **params), errors)
            if jax.tree.leaves(jax.eval_shape(checked, *args)[0]):
                raise JaxpipeError(
                    "checkify can't see into value_and_grad or microbatched. Put it around the "
                    "function that you give them, and return its error among the results that are "
                    'reduced by "stack". Its throw() then reports the micro-batches that failed.',
                    where=users_line(),
                )
        return super().bind(*args, **params)


loop_p = _primitive("microbatch_loop", _plain_loop, _LoopPrimitive)
"""What `value_and_grad` and `microbatched` leave in a jaxpr."""
loop_p.def_effectful_abstract_eval(_loop_types)
ad.primitive_jvps[loop_p] = _loop_jvp
batching.primitive_batchers[loop_p] = _loop_vmap
