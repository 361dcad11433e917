"""The ops that only a partitioned program has, each with how it runs on one device."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxpipe.ir.layout import Axes
from jaxpipe.ir.program import Op, Value
from jaxpipe.sharding import reshards
from jaxpipe.sharding.rule import Shard


def move(op: Op, x: Any) -> Sequence[Any]:
    return [reshards.apply(op.params["move"], x)]


def local(op: Op, *args: Any) -> Sequence[Any]:
    """One device's part of the op `whole`, by its rule's `local` function."""
    shard = Shard(op.params["whole"], op.params["split"], tuple(v.shape for v in op.outputs))
    return op.params["local"](shard, *args)


def from_stage(op: Op, x: Any) -> Sequence[Any]:
    """One rank's value as a partial sum over the pipe axis. Adding -0.0 changes no float."""
    nothing = -jnp.zeros_like(x) if op.inputs[0].is_inexact else jnp.zeros_like(x)
    return [lax.select(lax.axis_index(op.params["axis"]) == op.params["rank"], x, nothing)]


def send(op: Op, x: Any) -> Sequence[Any]:
    return [permute(x, op.params["axis_name"], op.params["perm"])]


def permute(x: Any, axis: str, pairs: Sequence[tuple[int, int]]) -> Any:
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        data = lax.ppermute(jax.random.key_data(x), axis, pairs)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    return lax.ppermute(x, axis, pairs)


def same_array(op: Op, x: Any) -> Sequence[Any]:
    """What is a shard of one value on each rank is also that rank's own value."""
    return [x] * len(op.outputs)


def by_rank(op: Op, *args: Any) -> Sequence[Any]:
    """On each rank, the operand that `choices` gives it."""
    choice = jnp.asarray(op.params["choices"])[lax.axis_index(op.params["axis"])]
    return [lax.select_n(choice, *args)]


def on_one_device(op: Op, axes: Axes, index: int = 0) -> Op:
    """`op`, run only where the index along `axes` is `index`. Elsewhere its results are zeros."""
    params = {"op": op, "on_axes": axes, "index": index}
    return replace(op, run=_guarded, params=params)


def _guarded(op: Op, *args: Any) -> Sequence[Any]:
    inner: Op = op.params["op"]

    def zeros(value: Value) -> Any:
        return jnp.zeros(value.shape, value.dtype)

    here = lax.axis_index(op.params["on_axes"]) == op.params["index"]
    return lax.cond(here, lambda: list(inner.run(inner, *args)), lambda: [*map(zeros, op.outputs)])
