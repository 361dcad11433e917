"""Meshes, and the sub-meshes of their ranks."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding

from jaxpipe.errors import JaxpipeError
from jaxpipe.ir.layout import Layout, Sizes
from jaxpipe.sharding.specs import spec_axes


def make_mesh(**sizes: int) -> Mesh:
    """A mesh with the given axes, such as `make_mesh(pipe=4, data=-1, model=8)`.

    The axis named "pipe", which carries the least traffic, goes across hosts, and the last axis
    goes on the fastest links. One size may be -1, for all the devices that are left.
    """
    sizes = _resolved(sizes, jax.device_count())
    names = sorted(sizes, key=lambda name: name != "pipe")
    shape = [sizes[name] for name in names]
    devices = _arranged(_spread_over_hosts(math.prod(shape)), shape)
    devices = devices.transpose([names.index(name) for name in sizes])
    return Mesh(devices, tuple(sizes), axis_types=(AxisType.Auto,) * len(sizes))


def _resolved(sizes: dict[str, int], available: int) -> dict[str, int]:
    asked = ", ".join(f"{name}={size!r}" for name, size in sizes.items())
    valid = all(isinstance(n, numbers.Integral) and (n > 0 or n == -1) for n in sizes.values())
    if not sizes or not valid or list(sizes.values()).count(-1) > 1:
        raise JaxpipeError(
            f"make_mesh({asked}) needs a positive size for each axis, such as pipe=2, data=4. "
            "At most one may be -1."
        )
    known = abs(math.prod(sizes.values()))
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
    owned = [[d for d in jax.devices() if d.process_index == host] for host in range(hosts)]
    return [device for devices in owned for device in devices[: count // hosts]]


def _arranged(devices: Sequence[Any], shape: Sequence[int]) -> np.ndarray:
    """Host after host, but for TPUs, whose links follow the chips' coordinates."""
    if devices[0].platform != "tpu" or len(devices) < jax.device_count():
        return np.array(devices).reshape(shape)
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    if slices == 1:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    across: list[int] = []  # The first axes go across slices.
    for size in shape:
        across.append(math.gcd(size, slices // math.prod(across)))
    within = [size // part for size, part in zip(shape, across, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(
        within, across, devices, allow_split_physical_axes=True
    )


@dataclass(frozen=True)
class Stages:
    """A mesh, seen as ranks along its pipe axis. `axis` is None if there is only one rank."""

    mesh: Mesh | AbstractMesh
    axis: str | None
    _shardings: dict[Layout, NamedSharding] = field(default_factory=dict, compare=False)

    @staticmethod
    def of(mesh: Mesh | AbstractMesh, pipe_axis: str) -> "Stages":
        return Stages(mesh, pipe_axis if mesh.shape.get(pipe_axis, 1) > 1 else None)

    @cached_property
    def sizes(self) -> Sizes:
        return dict(self.mesh.shape)

    @property
    def count(self) -> int:
        return self.sizes[self.axis] if self.axis else 1

    @property
    def platform(self) -> str:
        is_real = isinstance(self.mesh, Mesh)
        return self.mesh.devices.flat[0].platform if is_real else jax.default_backend()  # type: ignore[union-attr]

    @cached_property
    def meshes(self) -> list[Mesh]:
        """Each rank's devices, as a mesh whose pipe axis has size 1."""
        if not isinstance(self.mesh, Mesh) or self.axis is None:
            return []
        names, types = self.mesh.axis_names, self.mesh.axis_types
        parts = np.split(self.mesh.devices, self.count, names.index(self.axis))
        return [Mesh(part, names, axis_types=types) for part in parts]

    def sharding(self, layout: Layout) -> NamedSharding:
        """Always the same object for the same layout, which makes comparing them fast."""
        if layout not in self._shardings:
            mesh = self.mesh if layout.stage is None else self.meshes[layout.stage]
            self._shardings[layout] = NamedSharding(mesh, layout.spec)
        return self._shardings[layout]

    def layout(self, leaf: Any) -> Layout | None:
        """The layout that `leaf` has, if it is on this mesh or on one of its ranks."""
        if isinstance(leaf, jax.Array) and not leaf.committed:
            return None
        sharding = getattr(leaf, "sharding", None)
        if not isinstance(sharding, NamedSharding):
            return None
        for stage, mesh in [(None, self.mesh), *enumerate(self.meshes)]:
            if _same_devices(sharding.mesh, mesh):
                dims = spec_axes(sharding.spec, len(leaf.shape), mesh.shape, "an argument")
                return Layout(dims, stage=stage)
        return None


def _same_devices(a: Mesh | AbstractMesh, b: Mesh | AbstractMesh) -> bool:
    """Axis types don't count, and an abstract mesh stands for any of its shape."""
    if a is b or a.shape_tuple != b.shape_tuple:
        return a is b
    return not (isinstance(a, Mesh) and isinstance(b, Mesh)) or bool((a.devices == b.devices).all())
