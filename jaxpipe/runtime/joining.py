"""Joining the leaves of different ranks into the program's arguments, and splitting its results.

Say layer 0's weight lives on rank 0, and layer 1's on rank 1. All devices run one program, which
has one argument for both: an array whose shards are the first weight's on rank 0, and the second's
on rank 1. A rank without such a weight has zeros there, as padding.

Nothing is copied: a joined array and its leaves are two views of the same device buffers.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax

from jaxpipe.backend.groups import LeafGroup, sharding_in
from jaxpipe.runtime import shards
from jaxpipe.target.target import Target
from jaxpipe.trees import is_key


class Joiner:
    """Joins and splits one group of leaves that are on ranks.

    It remembers the last joined array for as long as all its leaves are alive, so leaves that come
    back need no joining and no new padding.
    """

    def __init__(self, group: LeafGroup, target: Target) -> None:
        value = group.like
        self._like, self._raw = value.struct, shards.raw(value.struct)
        self._is_plain = not (value.is_key or value.weak)
        joined = group.joined_type(target)
        self._joined, self._sharding = shards.raw(joined), joined.sharding
        self._last: tuple[list[weakref.ref[jax.Array]], jax.Array] | None = None
        self._forget = partial(_forget, weakref.ref(self))

        # Shards are in the order of a mesh's local devices, for the whole mesh as for a rank's.
        self._devices = shards.local_devices(self._sharding)
        position = {device: i for i, device in enumerate(self._devices)}
        self._ranks = []
        for rank in group.ranks:
            sharding = sharding_in(target, group.layout.on(rank), group.in_host)
            self._ranks.append((sharding, [position[d] for d in shards.local_devices(sharding)]))

    def join(self, leaves: Sequence[jax.Array], padding: Callable[..., jax.Array]) -> jax.Array:
        """One array of `leaves`. `padding` fills in for the other ranks, as `shards.padding`."""
        if last := self._last:
            references, joined = last
            if all(leaf is known() for leaf, known in zip(leaves, references, strict=True)):
                return joined
        held: dict[Any, jax.Array] = {}
        for leaf in leaves:
            held |= shards.by_device(shards.raw(leaf))
        shape, dtype = self._sharding.shard_shape(self._joined.shape), self._joined.dtype
        kind = self._sharding.memory_kind
        parts = [held[d] if d in held else padding(shape, dtype, d, kind) for d in self._devices]
        joined = shards.assemble(self._joined, self._sharding, parts)
        joined = shards.typed(joined, self._like) if is_key(self._like) else joined
        self.remember(leaves, joined)
        return joined

    def split(self, joined: jax.Array) -> list[jax.Array]:
        """The group's leaves, each on its rank, from the array `joined`."""
        part = (joined if self._is_plain else shards.raw(joined)).addressable_data
        leaves = [shards.assemble(self._raw, s, list(map(part, at))) for s, at in self._ranks]
        return leaves if self._is_plain else [shards.typed(leaf, self._like) for leaf in leaves]

    def remember(self, leaves: Sequence[jax.Array], joined: jax.Array) -> None:
        """Notes that `joined` holds `leaves`, until one of those is freed."""
        self._last = [weakref.ref(leaf, self._forget) for leaf in leaves], joined


def _forget(reference: weakref.ref[Joiner], _: Any) -> None:
    """Drops a joiner's last joined array, when one of its leaves is freed.

    The joiner is held weakly, or a dropped step would keep its arrays until a garbage collection.
    """
    if joiner := reference():
        joiner._last = None
