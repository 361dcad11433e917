"""Fingerprints of arrays, which don't depend on how an array is sharded.

The fingerprint of [a, b, c, d] is hash(0, a) + hash(1, b) + hash(2, c) + hash(3, d). So a device
that holds [c, d] sums its two terms where they lie, and only the sums travel. Changing one entry of
up to 32 bits always changes the fingerprint. Checkpoints store fingerprints, so the definition must
never change: it is part of their format, in docs/checkpoints.md.
"""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxpipe.runtime import caching, hosts, shards

_BLOCK = 2**16
"""NumPy hashes this many entries at a time. A shard no larger isn't worth compiling for."""

_GOLDEN, _NAN = np.uint32(0x9E3779B9), np.uint32(0xFFFFFFFF)

Strides = tuple[int, ...]
"""How far a step along each dimension moves an entry's position in the whole array."""


@dataclass(frozen=True)
class Fingerprint:
    """What is known of an array's contents.

    Attributes:
      digest: 16 hexadecimal digits, from the first replica of each shard.
      replicas_agree: Whether the other replicas are equal to the first.
    """

    digest: str
    replicas_agree: bool


def of(leaves: Sequence[Any], dtypes: Sequence[Any] | None = None) -> list[Fingerprint | None]:
    """The fingerprint of each leaf, as if cast to its entry in `dtypes`. Every process calls this.

    A leaf that several processes hold has the same one on all. A host value has that of this
    process's copy, and a leaf that only one other process holds has None.
    """
    arrays = [shards.raw(x) if isinstance(x, jax.Array) else np.asarray(x) for x in leaves]
    dtypes = dtypes or [array.dtype for array in arrays]
    holders = list(map(_holders, arrays))
    with hosts.together(), jax.set_mesh(None):
        sums = np.array(list(map(_local_sums, arrays, dtypes)))
    if shared := [i for i, processes in enumerate(holders) if len(processes) > 1]:
        sums[shared] = hosts.total(sums[shared])
    found: list[Fingerprint | None] = []
    for (first, excess), processes in zip(sums, holders, strict=True):
        is_known = len(processes) > 1 or jax.process_index() in processes
        digest = "{:08x}{:08x}".format(*first % 2**32)
        found.append(Fingerprint(digest, not excess.any()) if is_known else None)
    return found


def _holders(array: Any) -> set[int]:
    return hosts.holders(array.sharding) if isinstance(array, jax.Array) else {jax.process_index()}


def replicas(array: jax.Array) -> int:
    """How many devices hold each entry."""
    held = array.sharding.num_devices * math.prod(array.sharding.shard_shape(array.shape))
    return held // array.size if array.size else 1


def _local_sums(array: Any, dtype: Any) -> np.ndarray:
    """This process's share of two totals, each a pair of sums.

    One is over the first replicas. The other is what all replicas add up to beyond as many copies
    of the first, which is zero if they are equal.
    """
    strides = tuple(math.prod(array.shape[dim + 1 :]) for dim in range(array.ndim))
    if not isinstance(array, jax.Array):
        return np.array([_on_host(array, dtype, 0, strides), (0, 0)], np.int64)
    parts = array.addressable_shards
    starts = []
    for part in parts:
        corner = [span.start or 0 for span in part.index]
        starts.append(sum(map(operator.mul, corner, strides)))
    if parts and dtype == array.dtype and _suits_a_device(parts[0].data):
        sums = _on_devices([part.data for part in parts], starts, strides)
    else:
        sums = [
            _on_host(jax.device_get(part.data), dtype, start, strides)
            for part, start in zip(parts, starts, strict=True)
        ]
    pairs = np.array(sums, np.int64).reshape(-1, 2)
    first = pairs[[part.replica_id == 0 for part in parts]].sum(0)
    return np.array([first, pairs.sum(0) - replicas(array) * first])


def _suits_a_device(shard: jax.Array) -> bool:
    """A TPU only emulates 64-bit numbers, and an offloaded shard is in the host's memory."""
    [device] = shard.devices()
    is_offloaded = shard.sharding.memory_kind != device.default_memory().kind
    return shard.size > _BLOCK and shard.dtype.itemsize <= 4 and not is_offloaded


def _on_host(x: np.ndarray, dtype: Any, start: int, strides: Strides) -> np.ndarray:
    if x.size <= _BLOCK:
        with np.errstate(all="ignore"):
            native = x.astype(np.dtype(dtype).newbyteorder("="))
            return _sums(native, np.uint32(start % 2**32), strides)
    dim = next(dim for dim, size in enumerate(x.shape) if size > 1)
    head, tail = np.split(x, [x.shape[dim] // 2], dim)
    middle = start + head.shape[dim] * strides[dim]
    return _on_host(head, dtype, start, strides) + _on_host(tail, dtype, middle, strides)


def _on_devices(parts: Sequence[jax.Array], starts: Sequence[int], strides: Strides) -> Any:
    """This process's shards are stacked, without a copy, so that one program serves them all."""
    mesh = Mesh(np.array([part.device for part in parts]), ("shards",))
    sharding, (rows, *rest) = NamedSharding(mesh, PartitionSpec("shards")), parts[0].shape
    stacked = jax.ShapeDtypeStruct((len(parts) * rows, *rest), parts[0].dtype)
    offsets = jax.device_put(np.array([start % 2**32 for start in starts], np.uint32), sharding)
    with caching.only_if_safe([sharding]):
        sums = _program(sharding, strides)(shards.assemble(stacked, sharding, parts), offsets)
    return jax.device_get(sums)


@functools.lru_cache(maxsize=256)
def _program(sharding: NamedSharding, strides: Strides) -> Any:
    def sums(shard: jax.Array, start: jax.Array) -> jax.Array:
        return _sums(shard, start[0], strides)

    spec = sharding.spec
    return jax.jit(jax.shard_map(sums, mesh=sharding.mesh, in_specs=spec, out_specs=spec))


def _sums(x: Any, start: Any, strides: Strides) -> Any:
    """The two sums of a block whose first entry is at `start`, by NumPy or by JAX as `x` is."""
    xp = x.__array_namespace__()
    position = start
    for index, stride in zip(xp.indices(x.shape, np.uint32, sparse=True), strides, strict=True):
        position = position + index * np.uint32(stride % 2**32)
    hashes = position * _GOLDEN
    for word in _words(x):
        hashes = _mixed(hashes + word)
    return xp.stack([hashes.sum(dtype=np.uint32), _mixed(hashes).sum(dtype=np.uint32)])


def _words(x: Any) -> list[Any]:
    """The bits of each entry, 32 at a time. All NaNs count as one, whatever their sign or bits."""
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        return _words(x.real) + _words(x.imag)
    if x.dtype == bool or jax.dtypes.itemsize_bits(x.dtype) < 8:
        return _words(x.astype(np.float32))
    bits = x.view(f"uint{8 * x.dtype.itemsize}")
    words = [bits] if x.dtype.itemsize <= 4 else [bits, bits >> 32]
    return [x.__array_namespace__().where(x != x, _NAN, word.astype(np.uint32)) for word in words]


def _mixed(x: Any) -> Any:
    """MurmurHash3's finalizer, which maps no two words to the same one."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
