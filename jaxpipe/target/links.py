"""How long a collective takes: a latency, and its bytes over the slowest link that it crosses."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from jaxpipe.ir.layout import Axes, Sizes, ways
from jaxpipe.ir.ops import Collective
from jaxpipe.target.hardware import Hardware
from jaxpipe.target.torus import links_used

SENT: dict[str, Callable[[int], float]] = {
    **dict.fromkeys(("all_gather", "all_gather_invariant"), lambda n: n - 1),
    **dict.fromkeys(("all_to_all", "ragged_all_to_all"), lambda n: (n - 1) / n),
    **dict.fromkeys(("reduce_scatter", "psum_scatter"), lambda n: (n - 1) / n),
    **dict.fromkeys(("psum", "psum_invariant", "pmax", "pmin"), lambda n: 2 * (n - 1) / n),
    "ppermute": lambda n: n > 1,
}
"""What each device of a ring of n sends, as a multiple of its operand."""


@dataclass(frozen=True, eq=False)
class Links:
    """The connections between the devices of a mesh.

    Attributes:
      nodes: The number of the node that each device is in, in the shape of the mesh.
    """

    hardware: Hardware
    sizes: Sizes
    nodes: np.ndarray
    _spanned: dict[Axes, int] = field(default_factory=dict)

    def devices(self, op: Collective) -> int:
        """How many devices take part in one run of `op`."""
        return op.devices(self.sizes)

    def named(self, axes: Axes) -> Axes:
        """Those of `axes` that have several devices, in the mesh's order."""
        return tuple(axis for axis, size in self.sizes.items() if axis in axes and size > 1)

    def nodes_spanned(self, axes: Axes) -> int:
        """The most nodes that the devices along `axes` are in."""
        if axes not in self._spanned:
            dims = [list(self.sizes).index(axis) for axis in axes]
            groups = np.moveaxis(self.nodes, dims, range(len(dims)))
            groups = np.sort(groups.reshape(ways(axes, self.sizes), -1), axis=0)
            self._spanned[axes] = 1 + int((np.diff(groups, axis=0) > 0).sum(0).max())
        return self._spanned[axes]

    def seconds(self, kind: str, axes: Axes, nbytes: float, devices: int | None = None) -> float:
        """One run of the collective `kind` over `axes`, where each device has `nbytes`."""
        hardware, count = self.hardware, devices or ways(axes, self.sizes)
        if count == 1:
            return 0.0
        sent, nodes = nbytes * SENT[kind](count), min(self.nodes_spanned(axes), count)
        near = count / nodes  # The devices of the group that share a node.
        if kind == "ppermute":
            inside, across = sent, sent
        elif "all_to_all" in kind:
            inside = sent / links_used(near, hardware.torus_dims, pairwise=True)
            across = nbytes * (1 - 1 / nodes)
        else:
            # Each device of a node carries its share of what leaves the node.
            inside = sent / links_used(near, hardware.torus_dims, pairwise=False)
            across = sent * (1 - 1 / nodes) / (1 - 1 / count) / near
        time = max(
            inside / hardware.link_bandwidth / hardware.sustained_links if near > 1 else 0,
            across / hardware.network_bandwidth / hardware.sustained_network if nodes > 1 else 0,
        )
        latency = hardware.network_latency if nodes > 1 else hardware.link_latency
        rounds = 1 if kind == "ppermute" else math.ceil(math.log2(count))
        hops = 0 if kind == "ppermute" or SENT[kind] is SENT["psum"] else count - 1
        return max(rounds * latency, hops * hardware.hop_latency) + time
