"""The figures of a chip and its links, from which a plan's seconds are estimated."""

import contextlib
import dataclasses
import math
import numbers
from dataclasses import dataclass, replace
from typing import Any

from jax.sharding import Mesh

from jaxpipe.errors import JaxpipeError, did_you_mean
from jaxpipe.schedules.jobs import is_index
from jaxpipe.target.chips import CHIPS, figures_of, is_card
from jaxpipe.target.measure import measure_figures

_PLATFORMS = "cpu", "gpu", "tpu"

_SHARES = {
    "flops": "sustained_flops",
    "memory_bandwidth": "sustained_memory",
    "link_bandwidth": "sustained_links",
    "network_bandwidth": "sustained_network",
}
"""For each peak, the figure that says how much of it is reached."""


@dataclass(frozen=True)
class Hardware:
    """A chip and its links. Units are bytes, seconds and operations, and all are for one device.

    Start from `Hardware.named` or `Hardware.measure`, and change any figure with
    `dataclasses.replace`. A *node* is the chips that fast links connect: a server or an NVLink
    domain of GPUs, or a slice of TPUs.

    >>> import dataclasses
    >>> dataclasses.replace(jp.Hardware.named("h100"), network_bandwidth=12.5e9).node_size
    8

    Attributes:
      name: What a plan calls it.
      platform: "gpu", "tpu" or "cpu": which of XLA's compilers builds for it.
      flops: The peak operations in a second, in products of 16-bit floats.
      memory: The bytes that a step may use, at most. It gets less if the allocator offers less of
        the `capacity`, or if the runtime and the communicators leave less.
      memory_bandwidth: The peak bytes in a second.
      link_bandwidth: One way, within a node: to the switch, or along one link of a torus.
      network_bandwidth: One way, between nodes.
      node_size: The most chips in a node.
      torus_dims: The dimensions of a node's torus, or 0 if its chips share a switch.
      float32_speed: The speed of float32 products at JAX's default precision, relative to `flops`.
      float8_speed: Likewise for products of 8-bit types.
      vector_flops: Elementwise operations in a second.
      tile: Each side of a product is padded to a multiple of this.
      wave: The entries of a product's result that the chip computes at once. A small product can't
        keep all of a GPU's cores busy.
      sustained_flops: The share of `flops` that a large product reaches.
      sustained_memory: The share of `memory_bandwidth` that a kernel reaches.
      sustained_links: The share of `link_bandwidth` that a collective reaches.
      sustained_network: Likewise for `network_bandwidth`.
      overlap: The share of a collective that can hide behind kernels that don't depend on it.
      kernel_latency: The seconds that any kernel takes, however little it does.
      link_latency: The seconds of each of the log2(n) rounds of a collective within a node.
      network_latency: Likewise between nodes.
      hop_latency: The seconds for each device that a gather or a reduce-scatter passes on its ring.
        They count in place of the rounds', if they are more.
      host_memory: The chip's share of its host's memory, for what a step offloads.
      host_bandwidth: The bytes in a second that a copy to or from host memory reaches.
      cache: The bytes that a CPU's cache holds for a device, or 0 to leave caches out.
      cache_bandwidth: The bytes in a second that a kernel reaches there.
      capacity: All bytes of the chip, or 0 if `memory` already allows for JAX's allocator. A larger
        `memory` counts in its place, and so does what real devices report.
      runtime_memory: The bytes of those that CUDA and its libraries, or a TPU's runtime, take.
      communicator_memory: The bytes that NCCL takes for each group of devices that communicates.
      workspace_memory: The most bytes that XLA gives to a call of cuBLAS, as part of the step's.
    """

    name: str
    platform: str
    flops: float
    memory: float
    memory_bandwidth: float
    link_bandwidth: float
    network_bandwidth: float
    node_size: int = 8
    torus_dims: int = 0
    float32_speed: float = 1.0
    float8_speed: float = 1.0
    vector_flops: float = 1e13
    tile: int = 1
    wave: int = 1
    sustained_flops: float = 1.0
    sustained_memory: float = 1.0
    sustained_links: float = 1.0
    sustained_network: float = 1.0
    overlap: float = 0.0
    kernel_latency: float = 0.0
    link_latency: float = 0.0
    network_latency: float = 0.0
    host_memory: float = 250e9
    host_bandwidth: float = 25e9
    cache: float = 0.0
    cache_bandwidth: float = 1e11
    capacity: float = 0.0
    runtime_memory: float = 0.0
    communicator_memory: float = 0.0
    hop_latency: float = 0.0
    workspace_memory: float = 0.0

    def __post_init__(self) -> None:
        for name, figure in vars(self).items():
            object.__setattr__(self, name, _checked(name, figure))
        if self.cache and self.cache_bandwidth < self.memory_bandwidth * self.sustained_memory:
            raise JaxpipeError(
                "The hardware's cache is slower than its memory. Give its cache_bandwidth too."
            )

    @staticmethod
    def named(name: str, **changes: Any) -> "Hardware":
        """The figures of a known chip.

        >>> jp.Hardware.named("a100", memory=40e9).flops
        312000000000000.0

        Args:
          name: "a100", "a100-40gb", "h100", "h200", "b200", "b300", "gb200" or "gb300"; one of the
            cards "a100-pcie", "h100-pcie", "h100-nvl", "h200-nvl" and "l40s"; or "v4", "v5e",
            "v5p", "v6e" or "tpu7x", which is half a chip, as JAX's devices are.
          changes: Figures that differ from that chip's.

        Returns:
          A `Hardware`.
        """
        if not isinstance(name, str) or name.lower() not in CHIPS:
            guess = did_you_mean(name, CHIPS)
            raise JaxpipeError(
                f"There is no hardware named {name!r}.{guess} Use one of {', '.join(CHIPS)}, or "
                "a Hardware: Hardware.measure(mesh) makes one for any devices."
            )
        figures = [each.name for each in dataclasses.fields(Hardware)]
        for unknown in sorted(changes.keys() - figures):
            guess = did_you_mean(unknown, figures)
            raise JaxpipeError(
                f"Hardware has no figure {unknown!r}.{guess} It has {', '.join(figures)}."
            )
        return Hardware(**CHIPS[name.lower()] | changes)

    @staticmethod
    def measure(mesh: Mesh) -> "Hardware":
        """Times products, memory and collectives on real devices, in under a minute.

        All devices work at once, as they do in a step. Every process must call this, and all get
        the same figures. A kind of link that the mesh lacks keeps the figures of the named chip.

        >>> hardware = jp.Hardware.measure(jp.make_mesh(data=2))
        >>> step = jp.parallelize(jp.make_mesh(data=2), in_specs=P("data"), hardware=hardware)
        >>> step(jnp.sum).plan(jnp.ones(4)).seconds > 0
        True

        Args:
          mesh: The devices to time. Only their number and their places matter, not its axes.

        Returns:
          A `Hardware`. Its `repr` can be pasted into a script on another machine.
        """
        if not isinstance(mesh, Mesh) or mesh.empty:
            raise JaxpipeError(
                f"Hardware.measure takes a mesh of real devices, such as make_mesh(data=-1), not "
                f"{mesh!r}. Without devices, use Hardware.named."
            )
        device = mesh.devices.flat[0]
        known = hardware_of(device.device_kind)
        start = known or stand_in(device.platform, device.device_kind)
        figures = measure_figures(mesh, start.torus_dims)
        figures |= {share: 1.0 for peak, share in _SHARES.items() if peak in figures}
        if known and figures["flops"] < known.flops:  # Utilization is of the maker's peak.
            figures |= {"flops": known.flops, "sustained_flops": figures["flops"] / known.flops}
        return replace(start, name=f"{device.device_kind}, as measured", **figures)

    @property
    def peak(self) -> float:
        """The rate that utilization is a share of. Only a CPU is faster in float32."""
        return self.flops * max(1.0, self.float32_speed)


def _checked(name: str, figure: Any) -> Any:
    """The attribute `name`, with a number as one of Python's, if `figure` makes sense for it.

    Every range is bounded, so that no product or quotient of figures overflows.
    """
    number = math.nan
    if isinstance(figure, numbers.Real) and not isinstance(figure, bool):
        with contextlib.suppress(OverflowError):
            number = float(figure)
    whole = int(figure) if is_index(figure) else -1
    if name == "name":
        holds, wanted = isinstance(figure, str), "a string"
    elif name == "platform":
        holds, wanted = isinstance(figure, str) and figure in _PLATFORMS, f"one of {_PLATFORMS}"
    elif name == "torus_dims":
        holds, wanted = 0 <= whole <= 20, "a whole number up to 20, or 0 for a switch"
    elif name in ("node_size", "tile", "wave"):
        holds, wanted = 1 <= whole <= 1e12, "a whole number from 1 to 1e12"
    elif name.startswith("sustained"):
        holds, wanted = 1e-9 <= number <= 1, "a share from 1e-9 to 1"
    elif name == "overlap":
        holds, wanted = 0 <= number <= 1, "a share from 0 to 1"
    elif name.endswith("speed"):
        holds, wanted = 1e-9 <= number <= 1e9, "a factor from 1e-9 to 1e9"
    elif name.endswith("latency"):
        holds, wanted = 0 <= number < 1, "seconds, from 0 to below 1, such as 5e-6"
    elif name in ("cache", "capacity", "runtime_memory", "communicator_memory", "workspace_memory"):
        holds = number == 0 or 1e3 <= number <= 1e30
        wanted = "0, or bytes from 1e3 to 1e30, such as 32e6 for 32 MB"
    elif name.endswith("memory"):
        holds, wanted = 1e3 <= number <= 1e30, "bytes from 1e3 to 1e30, such as 80e9 for 80 GB"
    else:
        holds = 1e6 <= number <= 1e30
        wanted = "bytes or operations in a second, from 1e6 to 1e30, such as 450e9 for 450 GB/s"
    if not holds:
        raise JaxpipeError(f"The hardware's {name} is {figure!r}. Give {wanted}.")
    return figure if isinstance(figure, str) else whole if whole >= 0 else number


_SOME_CPU = Hardware("cpu", "cpu", 1e11, 1e10, 1e10, 5e8, 5e8, vector_flops=2e10)
"""Only its ratios count. It has no latencies, so a model is cut alike at any size."""


def hardware_of(device_kind: str) -> Hardware | None:
    """The named hardware that JAX calls `device_kind`, such as "NVIDIA A100-SXM4-40GB"."""
    figures = figures_of(device_kind)
    return Hardware(**figures) if figures else None


def stand_in(platform: str, device_kind: str = "") -> Hardware:
    """The figures by which a step is cut and scheduled for an unknown chip of `platform`."""
    if platform == "cpu":
        return _SOME_CPU
    if platform == "tpu":
        return Hardware.named("v5p")
    return Hardware.named("l40s" if is_card(device_kind) else "h100")
