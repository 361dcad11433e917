"""Moving an array between any two sets of devices across hosts, which `device_put` can't do.

Say 12 rows lie in shards of 6 on two devices, and are wanted in shards of 4 on three others. They
are cut into *cells* of 2 rows, each of which lies within one shard both before and after. Cells
travel in rounds of `ppermute`, so a device holds only its old shard, its new one and a cell.
"""

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jaxpipe.errors import JaxpipeError
from jaxpipe.runtime import hosts, shards

Index = tuple[int, ...]


@dataclass(frozen=True)
class Hop:
    """One cell's journey. Devices are given by position, and offsets are within their shards."""

    sender: int
    receiver: int
    read_at: Index
    write_at: Index


def send(array: jax.Array, target: Sharding) -> jax.Array:
    """`array` on `target`, bit for bit. Every process must call this, whatever it holds."""
    if array.ndim == 0:  # Shards are joined along a dimension, so a scalar borrows one.
        return _reshaped(send(_reshaped(array, (1,)), target), ())
    return _mover(array.shape, array.dtype, array.sharding, target)(array)


def _reshaped(replicated: jax.Array, shape: Index) -> jax.Array:
    parts = [part.reshape(shape) for part in shards.by_device(replicated).values()]
    like = jax.ShapeDtypeStruct(shape, replicated.dtype)
    return shards.assemble(like, replicated.sharding, parts)


class _Mover:
    """The program that moves arrays of one type from `source` to `target`."""

    def __init__(self, shape: Index, dtype: Any, source: Sharding, target: Sharding) -> None:
        self._target = target
        self._before, self._after = source.shard_shape(shape), target.shard_shape(shape)
        self._cell = tuple(map(math.gcd, self._before, self._after))
        devices: list[Any] = sorted(source.device_set | target.device_set, key=attrgetter("id"))
        cells = [list(_cells(each, shape, self._cell, devices)) for each in (source, target)]
        _refuse_disagreement(shape, dtype, ([device.id for device in devices], cells))
        self._rounds = _rounds(_hops(cells[0], cells[1], devices))

        mesh, spec = Mesh(np.array(devices), ("devices",)), PartitionSpec("devices")
        self._wide = NamedSharding(mesh, spec)
        run = jax.shard_map(self._run, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
        self._program = jax.jit(run)

    def __call__(self, array: jax.Array) -> jax.Array:
        held, count = shards.by_device(array), self._wide.num_devices
        devices = shards.local_devices(self._wide)
        zeros = functools.partial(shards.padding, self._before, array.dtype)
        parts = [held[device] if device in held else zeros(device) for device in devices]
        wide = jax.ShapeDtypeStruct((count * self._before[0], *self._before[1:]), array.dtype)
        # Waiting frees this leaf's padding before the next leaf's is made.
        moved = self._program(shards.assemble(wide, self._wide, parts)).block_until_ready()
        arrived = shards.by_device(moved)
        wanted = self._target.addressable_devices_indices_map(array.shape)
        return shards.assemble(array, self._target, [arrived[device] for device in wanted])

    def _run(self, shard: jax.Array) -> jax.Array:
        # A CPU would widen bfloat16 for the journey, which changes the bits of a NaN.
        bits = shard.view(jnp.uint16) if shard.dtype == jnp.bfloat16 else shard
        result, me = jnp.zeros(self._after, bits.dtype), lax.axis_index("devices")
        for hops in self._rounds:
            reads, writes = np.zeros((2, self._wide.num_devices, shard.ndim), np.int32)
            receives = np.zeros(self._wide.num_devices, bool)
            for hop in hops:
                reads[hop.sender], writes[hop.receiver] = hop.read_at, hop.write_at
                receives[hop.receiver] = True
            read_at, write_at, is_receiver = (jnp.asarray(x)[me] for x in (reads, writes, receives))
            cell = lax.dynamic_slice(bits, read_at, self._cell)
            cell = lax.ppermute(cell, "devices", [(hop.sender, hop.receiver) for hop in hops])
            cell = lax.select(is_receiver, cell, lax.dynamic_slice(result, write_at, self._cell))
            result = lax.dynamic_update_slice(result, cell, write_at)
        return result.view(shard.dtype)


_mover = functools.lru_cache(maxsize=1024)(_Mover)

Cell = tuple[Index, int, Index]
"""Where a cell starts in the array, a device that has it, and where it starts in that shard."""


def _cells(sharding: Sharding, shape: Index, cell: Index, devices: Sequence[Any]) -> Iterator[Cell]:
    regions, size = sharding.devices_indices_map(shape), sharding.shard_shape(shape)
    offsets = list(itertools.product(*map(range, [0] * len(shape), size, cell)))
    for position, device in enumerate(devices):
        if device not in regions:
            continue
        for offset in offsets:
            start = tuple((s.start or 0) + i for s, i in zip(regions[device], offset, strict=True))
            yield start, position, offset


def _hops(had: Sequence[Cell], wanted: Sequence[Cell], devices: Sequence[Any]) -> Iterator[Hop]:
    """A cell comes from the nearest device that has it, and among those from the least busy."""
    copies = defaultdict(list)
    for start, position, offset in had:
        copies[start].append((position, offset))
    sent: Counter[int] = Counter()
    for start, receiver, write_at in wanted:
        host = devices[receiver].process_index
        *_, sender, read_at = min(
            (i != receiver, devices[i].process_index != host, sent[i], i, offset)
            for i, offset in copies[start]
        )
        sent[sender] += 1
        yield Hop(sender, receiver, read_at, write_at)


def _rounds(hops: Iterator[Hop]) -> list[list[Hop]]:
    """Groups `hops` into rounds, in each of which a device sends and receives at most once."""
    rounds, sending, receiving = defaultdict(list), set(), set()
    for hop in hops:
        number = 0
        while (number, hop.sender) in sending or (number, hop.receiver) in receiving:
            number += 1
        rounds[number].append(hop)
        sending.add((number, hop.sender))
        receiving.add((number, hop.receiver))
    return list(rounds.values())


def _refuse_disagreement(shape: Index, dtype: Any, plan: Any) -> None:
    if difference := hosts.first_difference([repr((shape, dtype, plan)).encode()]):
        raise JaxpipeError(
            f"Processes 0 and {difference[1]} disagree on where a {dtype} array of shape {shape} "
            "is, or is to go. An array that each process put on its own devices is not a global "
            "array. Pass the same NumPy array on every host, or join each host's rows with "
            "jax.make_array_from_process_local_data."
        )
