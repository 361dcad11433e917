"""Joining the leaves of different ranks into the program's arguments, and splitting its results.

Neither copies anything: a joined array and its leaves are two views of the same device buffers.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from jaxpipe.ir.layout import Layout
from jaxpipe.ir.program import Value
from jaxpipe.pipeline.overlay import Slot
from jaxpipe.runtime.mesh import Stages


def slot_type(slot: Slot, value: Value, stages: Stages) -> jax.ShapeDtypeStruct:
    """The array of a slot whose leaves are like `value`: theirs, end to end along dimension 0."""
    shape, layout = value.shape, slot.layout
    if slot.ranks and stages.axis:
        shape = (stages.count * shape[0], *shape[1:])
        layout = Layout(((stages.axis, *layout.dims[0]), *layout.dims[1:]))
    return jax.ShapeDtypeStruct(shape, value.dtype, sharding=stages.sharding(layout))


class Joint:
    """Joins and splits one slot whose leaves are on ranks."""

    def __init__(self, slot: Slot, value: Value, stages: Stages) -> None:
        self.slot, self.value = slot, value
        self.joined = slot_type(slot, value, stages)
        self.shardings = [stages.sharding(slot.layout.on(rank)) for rank in slot.ranks]
        self.part_shape = slot.layout.local_shape(value.shape, stages.sizes)

        # Shards are listed in the order of the mesh's local devices, on the whole and on a rank.
        devices = _local_devices(self.joined.sharding)
        position = {device: i for i, device in enumerate(devices)}
        self.positions = [[position[d] for d in _local_devices(s)] for s in self.shardings]
        held = {i for positions in self.positions for i in positions}
        self.vacant = {i: device for i, device in enumerate(devices) if i not in held}
        self.count = len(devices)

    def new_filler(self) -> list[jax.Array]:
        """What stands in on the devices whose rank has no leaf in the slot."""
        shape, dtype = self.part_shape, self.value.dtype
        return [jax.device_put(np.zeros(shape, dtype), device) for device in self.vacant.values()]

    def join(self, leaves: Sequence[Any], filler: Sequence[jax.Array]) -> jax.Array:
        parts: list[Any] = [None] * self.count
        for i, positions in zip(self.slot.leaves, self.positions, strict=True):
            for position, part in zip(positions, _parts(leaves[i], len(positions)), strict=True):
                parts[position] = part
        for position, part in zip(self.vacant, filler, strict=True):
            parts[position] = part
        shape, sharding = self.joined.shape, self.joined.sharding
        return jax.make_array_from_single_device_arrays(
            shape, sharding, parts, dtype=self.value.dtype
        )

    def split(self, joined: jax.Array, leaves: list[Any]) -> list[jax.Array]:
        """Puts the slot's leaves in their places in `leaves`, and returns the filler."""
        parts = [joined.addressable_data(i) for i in range(self.count)]
        shape, dtype = self.value.shape, self.value.dtype
        each = zip(self.slot.leaves, self.shardings, self.positions, strict=True)
        for i, sharding, positions in each:
            own = [parts[position] for position in positions]
            leaves[i] = jax.make_array_from_single_device_arrays(shape, sharding, own, dtype=dtype)
        return [parts[position] for position in self.vacant]


def _local_devices(sharding: NamedSharding) -> list[Any]:
    return list(sharding.mesh.local_devices)  # type: ignore[union-attr]


def _parts(leaf: jax.Array, count: int) -> list[Any]:
    if count == 1 and len(leaf.sharding.device_set) == 1:
        return [leaf]
    return [shard.data for shard in leaf.addressable_shards]
