"""The figures of a chip and its links, from which a plan's seconds are estimated."""

import dataclasses
import math
import numbers
import re
from dataclasses import dataclass, replace
from typing import Any

from jax.sharding import Mesh

from jaxpipe.errors import JaxpipeError, did_you_mean
from jaxpipe.schedules.jobs import is_index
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
    """A chip and its links. Units are bytes, seconds and operations, and all are for one chip.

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
      memory: The bytes that a step may use.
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
      host_memory: The chip's share of its host's memory, for what a step offloads.
      host_bandwidth: The bytes in a second that a copy to or from host memory reaches.
      cache: The bytes that a CPU's cache holds for a device, or 0 to leave caches out.
      cache_bandwidth: The bytes in a second that a kernel reaches there.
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

    def __post_init__(self) -> None:
        for name, figure in vars(self).items():
            if wanted := _complaint(name, figure):
                raise JaxpipeError(f"The hardware's {name} is {figure!r}. Give {wanted}.")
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
          name: "a100", "h100", "h200", "b200", "v4", "v5e", "v5p" or "v6e".
          changes: Figures that differ from that chip's.

        Returns:
          A `Hardware`.
        """
        if not isinstance(name, str) or name.lower() not in _NAMED:
            guess = did_you_mean(name, _NAMED)
            raise JaxpipeError(
                f"There is no hardware named {name!r}.{guess} Use one of {', '.join(_NAMED)}, or "
                "a Hardware: Hardware.measure(mesh) makes one for any devices."
            )
        figures = [each.name for each in dataclasses.fields(Hardware)]
        for unknown in sorted(changes.keys() - figures):
            guess = did_you_mean(unknown, figures)
            raise JaxpipeError(
                f"Hardware has no figure {unknown!r}.{guess} It has {', '.join(figures)}."
            )
        return replace(_NAMED[name.lower()], **changes)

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
        start = known or stand_in(device.platform)
        figures = measure_figures(mesh, start.torus_dims)
        figures |= {share: 1.0 for peak, share in _SHARES.items() if peak in figures}
        if known and figures["flops"] < known.flops:  # Utilization is of the maker's peak.
            figures |= {"flops": known.flops, "sustained_flops": figures["flops"] / known.flops}
        return replace(start, name=f"{device.device_kind}, as measured", **figures)

    @property
    def peak(self) -> float:
        """The rate that utilization is a share of. Only a CPU is faster in float32."""
        return self.flops * max(1.0, self.float32_speed)


def _complaint(name: str, figure: Any) -> str:
    """What the attribute `name` should be, or "" if `figure` is that."""
    is_number = isinstance(figure, numbers.Real) and not isinstance(figure, bool)
    number = figure if is_number and math.isfinite(figure) else math.nan
    if name == "name":
        holds, wanted = isinstance(figure, str), "a string"
    elif name == "platform":
        holds, wanted = isinstance(figure, str) and figure in _PLATFORMS, f"one of {_PLATFORMS}"
    elif name == "torus_dims":
        holds, wanted = is_index(figure), "a whole number, or 0 for a switch"
    elif name in ("node_size", "tile", "wave"):
        holds, wanted = is_index(figure) and figure > 0, "a whole number of 1 or more"
    elif name.startswith("sustained"):
        holds, wanted = 0 < number <= 1, "a share above 0 and at most 1"
    elif name == "overlap":
        holds, wanted = 0 <= number <= 1, "a share from 0 to 1"
    elif name.endswith("speed"):
        holds, wanted = number > 0, "a positive factor"
    elif name.endswith("latency"):
        holds, wanted = 0 <= number < 1, "seconds, from 0 to below 1, such as 5e-6"
    elif name == "cache":
        holds, wanted = number == 0 or number >= 1e3, "bytes, such as 32e6 for 32 MB, or 0"
    elif name.endswith("memory"):
        holds, wanted = number >= 1e3, "bytes, such as 80e9 for 80 GB"
    else:
        holds, wanted = number >= 1e6, "bytes or operations in a second, such as 450e9 for 450 GB/s"
    return "" if holds else wanted


_GPU: dict[str, Any] = {
    "platform": "gpu",
    "float32_speed": 0.5,
    "tile": 64,
    "wave": 2**20,
    "sustained_flops": 0.82,
    "sustained_memory": 0.9,
    "sustained_links": 0.6,
    "sustained_network": 0.4,
    "overlap": 0.2,
    "kernel_latency": 6e-6,
    "link_latency": 8e-6,
    "network_latency": 15e-6,
}
"""The shares and the latencies are one set that suits the published runs on A100s."""

_TPU: dict[str, Any] = {
    "platform": "tpu",
    "tile": 128,
    "sustained_flops": 0.9,
    "sustained_memory": 0.4,
    "sustained_links": 0.8,
    "sustained_network": 0.8,
    "kernel_latency": 1e-6,
    "link_latency": 3e-6,
    "network_latency": 50e-6,
}
"""The shares of a chip's peaks follow the compiler's estimates for a v5p. The rest is assumed."""

_COLUMNS = "flops", "memory", "memory_bandwidth", "link_bandwidth", "network_bandwidth"

# The columns are from Austin et al., "How to Scale Your Model", 2025.
# fmt: off
_PEAKS = {
    "a100": (312e12,  80e9,  2.0e12,  300e9, 25e9),
    "h100": (990e12,  80e9,  3.35e12, 450e9, 50e9),
    "h200": (990e12,  141e9, 4.8e12,  450e9, 50e9),
    "b200": (2250e12, 192e9, 8.0e12,  900e9, 50e9),
    "v4":   (275e12,  32e9,  1.2e12,  45e9,  6.25e9),
    "v5e":  (197e12,  16e9,  0.82e12, 45e9,  3.125e9),
    "v5p":  (459e12,  96e9,  2.8e12,  90e9,  6.25e9),
    "v6e":  (920e12,  32e9,  1.6e12,  90e9,  12.5e9),
}
# fmt: on

_OTHER_FIGURES: dict[str, dict[str, Any]] = {
    "a100": _GPU | {"vector_flops": 19.5e12},
    "h100": _GPU | {"vector_flops": 67e12, "float8_speed": 2.0, "host_bandwidth": 50e9},
    "h200": _GPU | {"vector_flops": 67e12, "float8_speed": 2.0, "host_bandwidth": 50e9},
    "b200": _GPU | {"vector_flops": 75e12, "float8_speed": 2.0, "host_bandwidth": 50e9},
    "v4": _TPU | {"vector_flops": 4e12, "node_size": 4096, "torus_dims": 3},
    "v5e": _TPU | {"vector_flops": 6e12, "node_size": 256, "torus_dims": 2},
    "v5p": _TPU | {"vector_flops": 14e12, "node_size": 8960, "torus_dims": 3},
    "v6e": _TPU | {"vector_flops": 7e12, "node_size": 256, "torus_dims": 2, "tile": 256},
}
"""The host's figures vary with the server. These assume PCIe 4, and PCIe 5 from the H100 on."""

_NAMED = {
    name: Hardware(
        name, **dict[str, Any](zip(_COLUMNS, peaks, strict=True)), **_OTHER_FIGURES[name]
    )
    for name, peaks in _PEAKS.items()
}

_SOME_CPU = Hardware("cpu", "cpu", 1e11, 1e10, 1e10, 5e8, 5e8, vector_flops=2e10)
"""Only its ratios count. It has no latencies, so a model is cut alike at any size."""

_DEVICE_KINDS = {
    r"\bA100\b": "a100",
    r"\bH100\b": "h100",
    r"\bH200\b": "h200",
    r"\bG?B200\b": "b200",
    r"TPU v4$": "v4",
    r"TPU v5 ?(lite|e)": "v5e",
    r"TPU v5p?$": "v5p",
    r"TPU v6 ?(lite|e)": "v6e",
}


def hardware_of(device_kind: str) -> Hardware | None:
    """The named hardware that JAX calls `device_kind`, such as "NVIDIA A100-SXM4-40GB"."""
    if "GH200" in device_kind:  # The gigabytes in its name are the host's.
        return _NAMED["h200"] if "144G" in device_kind else Hardware.named("h100", memory=96e9)
    for pattern, name in _DEVICE_KINDS.items():
        if re.search(pattern, device_kind):
            stated = re.search(r"(\d+)GB", device_kind)
            return Hardware.named(name, **({"memory": int(stated[1]) * 1e9} if stated else {}))
    return None


def stand_in(platform: str) -> Hardware:
    """The figures by which a step is cut and scheduled for an unknown chip of `platform`."""
    return {"cpu": _SOME_CPU, "tpu": _NAMED["v5p"]}.get(platform, _NAMED["h100"])
