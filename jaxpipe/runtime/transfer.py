"""Moving arrays between the host, the ranks and the whole mesh, outside a step.

Which way a leaf takes depends only on what all processes know: its type and the two shardings.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jaxpipe.errors import JaxpipeError
from jaxpipe.ir import compat
from jaxpipe.ir.layout import Axes, Layout, spec_axes, ways
from jaxpipe.ir.memories import HOST_KIND
from jaxpipe.runtime import caching, hosts, routes, shards
from jaxpipe.trees import Structure, is_array, is_key, named_leaves


def reshard(tree: Any, sharding: Any) -> Any:
    """`tree`, moved between layouts, ranks and the whole mesh. Every process must call it.

    An abstract leaf comes back abstract, with its sharding.

    >>> tree = jp.reshard({"w": np.ones(4)}, jp.make_mesh(data=2))
    >>> tree["w"].sharding.shard_shape((4,))
    (2,)

    Args:
      tree: A pytree of arrays, on the host or on any devices.
      sharding: A `Sharding` or a `Mesh`, or a prefix tree of them, in which None leaves a part
        where it is. Given a `Mesh`, a leaf that doesn't span it yet is split over as many of its
        axes as divide the leaf's shape, and replicated over the others.

    Returns:
      A tree with the same structure and values, in which each leaf has its new sharding.
    """
    structure: Structure
    leaves, structure = jax.tree.flatten(tree)
    try:
        spelled_out = jax.tree.broadcast(sharding, tree, is_leaf=lambda x: x is None)
    except ValueError as error:
        raise JaxpipeError(f"reshard's shardings aren't a prefix of its tree: {error}") from None
    asked, positions, targets = structure.flatten_up_to(spelled_out), [], []
    for i, (name, leaf) in enumerate(named_leaves("tree", tree)):
        if asked[i] is not None:
            positions.append(i)
            targets.append(_target(name, leaf, asked[i]))
    for i, moved in zip(positions, put([leaves[i] for i in positions], targets), strict=True):
        leaves[i] = moved
    return structure.unflatten(leaves)


def gather(tree: Any) -> Any:
    """Copies every leaf of `tree` to every host. Every process must call it.

    >>> sharded = jp.reshard({"w": np.arange(4.0)}, jp.make_mesh(data=2))
    >>> jp.gather(sharded)
    {'w': array([0., 1., 2., 3.], dtype=float32)}

    Args:
      tree: A pytree of arrays, on the host or on any devices.

    Returns:
      The same tree of NumPy arrays. Typed PRNG keys stay JAX's keys.
    """
    refuse_unreadable(named_leaves("tree", tree))
    with jax.set_mesh(None), caching.only_if_safe():
        return jax.tree.map(_fetch, tree)


def put(leaves: Sequence[Any], shardings: Sequence[Sharding]) -> list[Any]:
    """Each leaf with its sharding. A device receives only its own part.

    A leaf that moves is copied, so donating the result spares the original.
    """
    placed = list(leaves)
    real = []
    for i, (leaf, sharding) in enumerate(zip(leaves, shardings, strict=True)):
        if isinstance(leaf, jax.ShapeDtypeStruct):
            placed[i] = leaf.update(sharding=sharding)
        elif has(leaf, sharding):
            continue
        elif _is_offloaded(leaf) or _is_in_host(sharding):
            # One leaf at a time, so that the devices never hold more of what is offloaded.
            placed[i] = _put_through_devices(leaf, sharding)
        else:
            real.append(i)
    arrays, targets = [leaves[i] for i in real], [shardings[i] for i in real]
    sources = [array.sharding for array in arrays if is_placed(array)]
    with jax.set_mesh(None), caching.only_if_safe([*sources, *targets]):
        if jax.process_count() == 1:
            moved = jax.device_put(arrays, targets, may_alias=False)
        else:
            moved = list(map(_put_across_hosts, arrays, targets))
    for i, leaf in zip(real, moved, strict=True):
        placed[i] = leaf
    return placed


def has(leaf: Any, sharding: Sharding) -> bool:
    """Whether `leaf` is already there."""
    if not is_placed(leaf):
        return False
    own = leaf.sharding
    return own is sharding or (
        getattr(own, "mesh", None) == getattr(sharding, "mesh", None)
        and own.is_equivalent_to(sharding, leaf.ndim)
    )


def is_placed(leaf: Any) -> bool:
    """Whether `leaf` is committed to devices. If not, every process has its own copy of it."""
    return isinstance(leaf, jax.Array) and leaf.committed


def refuse_unreadable(named: Sequence[tuple[str, Any]]) -> None:
    for name, leaf in named:
        if isinstance(leaf, jax.core.Tracer):
            raise JaxpipeError(
                f"{name} is being traced, so it has no entries to move or save. Call this outside "
                "jit, grad, vmap and steps. Inside a step, jaxpipe's shard sets a layout."
            )
        if isinstance(leaf, jax.Array) and jax.typeof(leaf).sharding.spec.unreduced:
            raise JaxpipeError(
                f"{name} has unreduced axes, so no device has its entries. Sum it with jax.reshard."
            )
        if isinstance(leaf, jax.Array) and leaf.is_deleted():
            raise JaxpipeError(
                f"{name} has been deleted, probably by a step that it was donated to. "
                "Use what that step returned, or take the argument out of donate_argnums."
            )


def spread(leaf: Any, mesh: Mesh) -> Sharding:
    """A sharding over all of `mesh` that keeps the splits and the memory of `leaf`.

    Each other axis goes to the dimension whose shards are longest, among those that it divides.
    """
    shape, dims = np.shape(leaf), list[Axes]([()] * np.ndim(leaf))
    own = getattr(leaf, "sharding", None)
    if isinstance(own, NamedSharding):
        if own.mesh == mesh:
            return own
        split = spec_axes(own.spec, len(shape), own.mesh.shape, "a leaf")
        if all(own.mesh.shape[axis] == mesh.shape.get(axis) for axis in Layout(split).sharded):
            dims = list(split)
    for axis, size in mesh.shape.items():
        lengths = [n // ways(axes, mesh.shape) for n, axes in zip(shape, dims, strict=True)]
        fits = [dim for dim, n in enumerate(lengths) if n and n % size == 0]
        if fits and size > 1 and axis not in Layout(tuple(dims)).sharded:
            dims[max(fits, key=lengths.__getitem__)] += (axis,)
    kind = HOST_KIND if _is_in_host(own) else None
    return NamedSharding(mesh, Layout(tuple(dims)).spec, memory_kind=kind)


def _is_offloaded(leaf: Any) -> bool:
    return is_placed(leaf) and _is_in_host(leaf.sharding)


def _is_in_host(sharding: Sharding | None) -> bool:
    return sharding is not None and sharding.memory_kind == HOST_KIND


def _target(name: str, leaf: Any, asked: Any) -> Sharding:
    """The sharding that `reshard` gives the leaf `name`, for the mesh or sharding `asked`."""
    refuse_unreadable([(name, leaf)])
    if not is_array(leaf):
        raise JaxpipeError(f"{name} is a {type(leaf).__name__}, not an array. Give None for it.")
    if isinstance(asked, Mesh):
        return spread(leaf, asked)
    if not isinstance(asked, Sharding):
        raise JaxpipeError(
            f"reshard got {asked!r} for {name}. It takes a Mesh, or a Sharding such as "
            "NamedSharding(mesh, spec)."
        )
    is_abstract = isinstance(getattr(asked, "mesh", None), jax.sharding.AbstractMesh)
    if is_abstract and not isinstance(leaf, jax.ShapeDtypeStruct):
        raise JaxpipeError(
            f"reshard can't put {name} on an AbstractMesh, which has no devices. Use a Mesh."
        )
    try:
        asked.shard_shape(np.shape(leaf))
    except (ValueError, IndexError, AssertionError):
        raise JaxpipeError(
            f"{name} has shape {np.shape(leaf)}, which {asked} doesn't divide. Give it another "
            "sharding in a tree of them, or pass the Mesh."
        ) from None
    return asked


def _put_across_hosts(leaf: Any, target: Sharding) -> jax.Array:
    """`device_put` for several processes. Every process must call it, whatever it holds."""
    like, data = jax.typeof(leaf), shards.raw(leaf)
    if not is_placed(leaf):
        moved = _upload(data, target)
    elif data.size == 0:
        moved = _upload(np.zeros(data.shape, data.dtype), target)
    elif len(hosts.holders(data.sharding) | hosts.holders(target)) == 1:
        if target.is_fully_addressable:
            moved = jax.device_put(data, target, may_alias=False)
        else:  # It moves within another process.
            moved = shards.assemble(data, target, [])
    elif isinstance(target, NamedSharding) and getattr(data.sharding, "mesh", None) == target.mesh:
        moved = _relayout(target)(data)
    else:
        moved = routes.send(data, target)
    return shards.typed(moved, like)


def _put_through_devices(leaf: Any, target: Sharding) -> jax.Array:
    """`put` for a leaf that is in host memory, or is to be. Only devices talk to each other."""
    on_devices = _in_memory(leaf, "device") if _is_offloaded(leaf) else leaf
    [moved] = put([on_devices], [target.with_memory_kind("device")])
    return jax.block_until_ready(_in_memory(moved, HOST_KIND)) if _is_in_host(target) else moved


def _in_memory(leaf: jax.Array, kind: str) -> jax.Array:
    """`leaf`, with each of this process's shards in the memory `kind` of its device."""
    data = shards.raw(leaf)
    held: dict[Any, Any] = shards.by_device(data)
    if kind != HOST_KIND:  # A CPU can't `device_put` what a program has returned in host memory.
        held = {device: np.asarray(part) for device, part in held.items()}
    with jax.set_mesh(None):
        places = [compat.on_one_device(device, kind) for device in held]
        parts = jax.device_put(list(held.values()), places, may_alias=False)
    moved = shards.assemble(data, data.sharding.with_memory_kind(kind), parts)
    return shards.typed(moved, jax.typeof(leaf))


def _upload(value: Any, target: Sharding) -> jax.Array:
    """Puts a host value on `target`. `device_put` would send it to every host to compare it."""
    dtype = jax.typeof(value).dtype
    array = np.asarray(value, dtype)
    # On a CPU the result would share the caller's memory, which a data loader may write again.
    return jax.make_array_from_callback(array.shape, target, lambda i: np.array(array[i]), dtype)


@functools.lru_cache(maxsize=256)
def _relayout(target: Sharding) -> Any:
    return jax.jit(jnp.copy, out_shardings=target)


def _fetch(leaf: Any) -> Any:
    if is_key(leaf):
        return shards.typed(jnp.asarray(_fetch(shards.raw(leaf))), leaf)
    if is_placed(leaf) and jax.process_count() > 1:
        if not (hosts.spans_all(leaf.sharding) and leaf.is_fully_replicated):
            on_devices = _in_memory(leaf, "device") if _is_offloaded(leaf) else leaf
            leaf = _put_across_hosts(on_devices, _on_each_host())
        leaf = leaf.addressable_data(0)
    return np.array(leaf)


def _on_each_host() -> Sharding:
    devices = {device.process_index: device for device in jax.devices()}
    return NamedSharding(Mesh(np.array([*devices.values()]), ("hosts",)), PartitionSpec())
