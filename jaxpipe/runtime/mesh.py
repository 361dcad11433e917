"""`make_mesh`: arranging the devices so that the busiest axes get the fastest links."""

import itertools
import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from jaxpipe.errors import JaxpipeError, warn
from jaxpipe.schedules.jobs import checked_count, is_index
from jaxpipe.target.platform import slice_of


def make_mesh(**sizes: int) -> Mesh:
    """A mesh with the given axes, such as `make_mesh(pipe=4, data=-1, model=8)`.

    The axis named "pipe", which carries the least traffic, goes across hosts, and the last axis
    goes on the fastest links.

    >>> dict(jp.make_mesh(pipe=2, data=4).shape)
    {'pipe': 2, 'data': 4}

    Args:
      sizes: The size of each axis, by its name. One may be -1, for all the devices that are left.

    Returns:
      A `jax.sharding.Mesh` with Auto axes, in the order given.
    """
    sizes = _resolved(sizes, jax.device_count())
    names = sorted(sizes, key=lambda name: name != "pipe")
    shape = [sizes[name] for name in names]
    devices = _arranged(_spread_over_hosts(math.prod(shape)), shape)
    devices = devices.transpose([names.index(name) for name in sizes])
    return Mesh(devices, tuple(sizes), axis_types=(AxisType.Auto,) * len(sizes))


def warn_of_device_order(mesh: Mesh) -> None:
    """XLA runs a program on GPUs whose ids don't count up by one, but doesn't vouch for it."""
    ids = mesh.device_ids.ravel()
    if mesh.devices.flat[0].platform == "gpu" and np.any(np.diff(ids) != 1):
        warn(
            "XLA supports only meshes whose GPUs' ids count up by one, and says that others may "
            f"give incorrect results. This mesh's start {ids[:16].tolist()}. Put the pipe axis "
            "first in make_mesh, use all GPUs of each process, and number the processes node by "
            "node."
        )


def _resolved(sizes: dict[str, int], available: int) -> dict[str, int]:
    """`sizes`, checked, with a -1 replaced by what is left of the `available` devices."""
    asked = ", ".join(f"{name}={size!r}" for name, size in sizes.items())
    valid = all(
        (is_index(n) and n > 0) or (isinstance(n, numbers.Integral) and n == -1)
        for n in sizes.values()
    )
    if not sizes or not valid or list(sizes.values()).count(-1) > 1:
        raise JaxpipeError(
            f"make_mesh({asked}) needs a positive size for each axis, such as pipe=2, data=4. "
            "At most one may be -1."
        )
    sizes = {name: int(size) for name, size in sizes.items()}  # NumPy's integers would overflow.
    known = checked_count("devices", abs(math.prod(sizes.values())))
    if known > available:
        raise JaxpipeError(
            f"make_mesh({asked}) needs {known} devices, but JAX has {available}. Use smaller "
            f"sizes. On a CPU, set JAX_NUM_CPU_DEVICES={known} before JAX starts."
        )
    if -1 in sizes.values() and available % known:
        raise JaxpipeError(
            f"make_mesh({asked}) can't use all {available} devices: {known} doesn't divide that. "
            "Give every size."
        )
    return {name: available // known if size == -1 else size for name, size in sizes.items()}


def _spread_over_hosts(count: int) -> list[Any]:
    """`count` devices, equally many from each process, which must all take part in a step."""
    hosts = jax.process_count()
    if count % hosts:
        raise JaxpipeError(
            f"A mesh of {count} devices can't have equally many on each of {hosts} processes. "
            f"Make its size a multiple of {hosts}."
        )
    devices = []
    for host in range(hosts):
        devices += [d for d in jax.devices() if d.process_index == host][: count // hosts]
    return devices


def _arranged(devices: Sequence[Any], shape: Sequence[int]) -> np.ndarray:
    """`devices` as an array of `shape`, with the last axis on the fastest links.

    JAX knows the best layout for whole TPU slices, but refuses a part with gaps in it.
    """
    if devices[0].platform != "tpu" or len(devices) < jax.device_count():
        return np.array(_nearby(devices, shape)).reshape(shape)
    slices = len(set(map(slice_of, devices)))
    if slices == 1:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    across: list[int] = []  # The first axes go across slices.
    for size in shape:
        across.append(math.gcd(size, slices // math.prod(across)))
    within = [size // part for size, part in zip(shape, across, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(
        within, across, devices, allow_split_physical_axes=True
    )


def _nearby(devices: Sequence[Any], shape: Sequence[int]) -> list[Any]:
    """`devices`, in an order that gives the last axis of `shape` neighbours.

    For the shape (2, 4) on a grid of 4 x 2 chips, the first axis halves the grid's longer side. The
    second is then left with two squares of 2 x 2, which it halves twice more.
    """
    groups = [list(devices)]
    for size in shape:
        for parts in _prime_factors(size):
            groups = list(itertools.chain.from_iterable(_divided(x, parts) for x in groups))
    return [device for [device] in groups]


def _divided(devices: Sequence[Any], parts: int) -> list[list[Any]]:
    """Equal groups, cut between slices if there are several, and else across the longest side."""
    places = np.array(list(map(_place_of, devices)))
    # A side that `parts` divides goes first, since it leaves whole blocks.
    sides = [(len(set(column)) % parts == 0, np.ptp(column)) for column in places.T]
    dims = sorted(range(len(sides)), key=sides.__getitem__, reverse=True)
    order = sorted(
        range(len(devices)), key=lambda i: (slice_of(devices[i]), places[i, dims].tolist())
    )
    ordered, size = [devices[i] for i in order], len(devices) // parts
    return [ordered[start : start + size] for start in range(0, len(devices), size)]


def _place_of(device: Any) -> tuple[int, ...]:
    """A TPU chip's coordinates in its slice. Other devices have none, and keep their order."""
    return tuple(device.coords) if device.platform == "tpu" else ()


def _prime_factors(n: int) -> list[int]:
    smallest = next((factor for factor in range(2, n + 1) if n % factor == 0), None)
    return [smallest, *_prime_factors(n // smallest)] if smallest else []
