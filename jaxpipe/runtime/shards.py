"""Taking arrays apart into this process's shards, and making arrays of shards, without copies.

A typed key's shards are its raw data, since JAX can't upload or assemble keys everywhere.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, Sharding

from jaxpipe.ir import compat
from jaxpipe.runtime import caching
from jaxpipe.trees import is_key


def raw(leaf: Any) -> Any:
    """The data of a typed key, real or abstract. Any other leaf is returned as it is."""
    if not is_key(leaf):
        return leaf
    if isinstance(leaf, jax.Array):
        return jax.random.key_data(leaf)
    data = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(leaf.shape, leaf.dtype))
    return jax.ShapeDtypeStruct(data.shape, data.dtype)


def typed(data: jax.Array, like: Any) -> jax.Array:
    """Undoes `raw`, and gives `data` the weak type of `like`, without which a step retraces."""
    if is_key(like):
        return jax.random.wrap_key_data(data, dtype=like.dtype)
    if like.weak_type and not data.weak_type:
        with jax.set_mesh(None), caching.only_if_safe([data.sharding]):
            return _weakener(data.sharding if data.committed else None)(data)
    return data


@functools.lru_cache(maxsize=256)
def _weakener(sharding: Sharding | None) -> Any:
    """A jitted function that gives an array a weak type, and keeps it on `sharding`."""

    def weaken(x: jax.Array) -> jax.Array:
        return lax.convert_element_type_p.bind(x, new_dtype=x.dtype, weak_type=True, sharding=None)

    return jax.jit(weaken, out_shardings=sharding)


def local_devices(sharding: NamedSharding) -> list[Any]:
    return list(sharding.mesh.local_devices)  # type: ignore[union-attr]


def by_device(array: jax.Array) -> dict[Any, jax.Array]:
    return {shard.device: shard.data for shard in array.addressable_shards}


def assemble(like: Any, sharding: Sharding, parts: Sequence[jax.Array]) -> jax.Array:
    """The array of `like`'s shape and dtype. There are no `parts` on a process that holds none."""
    dtype = None if parts else like.dtype  # Given one, JAX spends time on checking it.
    return jax.make_array_from_single_device_arrays(like.shape, sharding, parts, dtype=dtype)


def padding(shape: tuple[int, ...], dtype: Any, device: Any, kind: str | None = None) -> jax.Array:
    """What stands in for a shard on a device that has none, in the memory of that `kind`."""
    sharding = compat.on_one_device(device, kind)
    return jax.device_put(np.zeros(shape, dtype), sharding, may_alias=False)
