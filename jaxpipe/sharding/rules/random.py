"""Random keys and bits. A draw has the same values however it is split."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p

from jaxpipe.ir.program import Op
from jaxpipe.sharding.rule import Rule, Shard
from jaxpipe.sharding.rules.common import RuleTable, batched, labels
from jaxpipe.sharding.rules.elementwise import elementwise, reinterpret


def _is_threefry(op: Op) -> bool:
    """Whether the op's keys are threefry keys, so that a batch of them can be split.

    With other generators, such as "rbg", a key's values can depend on the rest of its batch.
    """
    return op.inputs[0].dtype.name == "key<fry>"


def _per_key(op: Op) -> Rule:
    return batched(op, op.inputs[0].ndim if _is_threefry(op) else 0)


def _fold_in(op: Op) -> Rule:
    return elementwise(op) if _is_threefry(op) else batched(op, 0)


def _draw(op: Op) -> Rule:
    """Partitionable threefry hashes each element's position, so any part can be drawn alone."""
    partitionable = op.context.partitionable
    partitionable = jax.threefry_partitionable.value if partitionable is None else partitionable
    if _is_threefry(op) and partitionable and len(op.outputs) == 1:
        return Rule((labels(op.inputs[0]),), (labels(op.outputs[0]),), local=_local_draw)
    return _per_key(op)


def _local_draw(shard: Shard, keys: Any) -> Sequence[Any]:
    """Draws this device's part, by hashing the global positions as JAX's threefry does."""
    [y], [shape] = shard.op.outputs, shard.shapes
    drawn = range(keys.ndim, y.ndim)
    if not any(d in shard.split for d in drawn):
        return shard.bind(keys)
    coordinates = [
        lax.broadcasted_iota(np.uint32, shape, d) + jnp.uint32(shard.index(d)) * np.uint32(shape[d])
        for d in drawn
    ]
    words = jnp.unstack(jax.random.key_data(keys), axis=-1)
    words = tuple(lax.expand_dims(word, drawn) for word in words)
    high, low = flat_position(coordinates, y.shape[keys.ndim :])
    # Under `vmap`, the hash needs both words batched.
    first, second = threefry2x32_p.bind(*words, high | (low & 0), low)
    if y.is_key:
        data = jnp.stack([first, second], axis=-1)
        return [jax.random.wrap_key_data(data, impl=jax.random.key_impl(keys))]
    if y.dtype.itemsize == 8:
        return [first.astype(y.dtype) << 32 | second.astype(y.dtype)]
    return [(first ^ second).astype(y.dtype)]


def flat_position(coordinates: Sequence[Any], shape: tuple[int, ...]) -> tuple[Any, Any]:
    """Row-major positions in `shape`, as high and low words, since JAX may lack 64-bit integers."""
    high, low = jnp.zeros_like(coordinates[0]), coordinates[0]
    for coordinate, length in zip(coordinates[1:], map(np.uint32, shape[1:]), strict=True):
        before, low = low, low * length + coordinate
        if math.prod(shape) > 2**32:
            high = high * length + _high_word(before, length) + (low < coordinate).astype(np.uint32)
    return high, low


def _high_word(x: Any, y: Any) -> Any:
    """The high 32 bits of a product of uint32s.

    In jax 0.10, `lax.mulhi` doesn't compile inside `shard_map`.
    """
    (x_high, x_low), (y_high, y_low) = ((word >> 16, word & 0xFFFF) for word in (x, y))
    first = x_high * y_low + (x_low * y_low >> 16)
    second = x_low * y_high + (first & 0xFFFF)
    return x_high * y_high + (first >> 16) + (second >> 16)


RULES: RuleTable = {
    "random_bits": _draw,
    "random_split": _draw,
    "random_fold_in": _fold_in,
    "random_gamma": _per_key,
    **dict.fromkeys(("random_clone", "random_seed", "threefry2x32"), elementwise),
    **dict.fromkeys(("random_unwrap", "random_wrap"), reinterpret),
}
