"""What layouts mean, in NumPy: an array as a stack of every device's part, and back."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

COMBINE = {"sum": np.add, "max": np.maximum, "min": np.minimum}


def devices(sizes):
    """Each device's coordinates."""
    places = itertools.product(*map(range, sizes.values()))
    return [dict(zip(sizes, place, strict=True)) for place in places]


def position(device, axes, sizes):
    return functools.reduce(lambda index, axis: index * sizes[axis] + device[axis], axes, 0)


def window(device, layout, shape, sizes):
    """The index of a device's part in the whole array."""
    starts = [position(device, axes, sizes) for axes in layout.dims]
    lengths = layout.local_shape(shape[: len(starts)], sizes)
    return (*(slice(i * n, (i + 1) * n) for i, n in zip(starts, lengths, strict=True)), ...)


def terms(x, count, combine, rng):
    """`count` random arrays that combine to `x`."""
    if count == 1:
        return [x]
    if combine == "sum" and x.dtype != bool:
        spread = 100 if jnp.issubdtype(x.dtype, jnp.integer) else 3  # Narrow integers wrap.
        others = rng.integers(-spread, spread + 1, (count - 1, *x.shape)).astype(x.dtype)
        return [np.subtract(x, others.sum(0, dtype=x.dtype)), *others]
    losing = np.nanmax if combine == "min" else np.nanmin
    owner = rng.integers(count, size=x.shape)
    return [np.where(owner == i, x, losing(x)) for i in range(count)]


def distribute(x, layout, sizes, rng):
    split = terms(x, math.prod(sizes[axis] for axis in layout.partial), layout.combine, rng)
    return np.stack(
        [
            split[position(device, layout.partial, sizes)][window(device, layout, x.shape, sizes)]
            for device in devices(sizes)
        ]
    )


def assemble(parts, layout, sizes):
    """The whole array, once for each set of devices that should hold a copy of it."""
    ndim = len(layout.dims)
    each = zip(parts.shape[1 : 1 + ndim], layout.dims, strict=True)
    shape = *(n * math.prod(sizes[a] for a in axes) for n, axes in each), *parts.shape[1 + ndim :]
    copying = [axis for axis in sizes if axis not in layout.sharded + layout.partial]
    counts = [math.prod(sizes[axis] for axis in axes) for axes in (layout.partial, copying)]
    whole = np.zeros((*counts, *shape), parts.dtype)
    for device, part in zip(devices(sizes), parts, strict=True):
        place = position(device, layout.partial, sizes), position(device, copying, sizes)
        whole[(*place, *window(device, layout, shape, sizes))] = part
    with np.errstate(invalid="ignore"):
        return functools.reduce(COMBINE[layout.combine], whole)


def on_devices(fn, sizes):
    """`fn` for one device's parts, as a function of stacks of all devices' parts."""
    grid = np.array(jax.devices()[: math.prod(sizes.values())]).reshape(*sizes.values())
    spec = P(tuple(sizes))

    def local(parts):
        results = fn(jax.tree.map(lambda x: jax.lax.squeeze(x, [0]), parts))
        return jax.tree.map(lambda x: jax.lax.expand_dims(x, [0]), results)

    mesh = Mesh(grid, tuple(sizes))
    return jax.jit(jax.shard_map(local, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False))
