"""The time of a collective among H100s, which have NVLink in a node and a network between nodes."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from jaxpipe.compiled.hlo import Group, Instruction

NODE_SIZE = 8
NVLINK_BANDWIDTH = 360e9
NETWORK_BANDWIDTH = 45e9
"""Bytes a second from each device, which is 90% of a link of 400 Gb/s."""
LATENCY = {"nvlink": 10e-6, "network": 30e-6}
HOP_SECONDS = {"nvlink": 1.9e-6, "network": 4e-6}
"""What each step of a ring adds, by NCCL's own model of its protocol LL128, in tuning.cc."""


@dataclass(frozen=True)
class Route:
    """One device's part in a collective.

    Attributes:
      label: What its time is counted as.
      link: The slowest kind of link that it uses.
      seconds: Its time, once all have come.
      meetings: The sets of replayed devices that wait for each other. A permute has one for the
        pair that this device sends in, and one for the pair that it receives in.
    """

    label: str
    link: str
    seconds: float
    meetings: list[Group]


@dataclass(frozen=True)
class Links:
    """A cluster of that many `devices`, of which those in `played` are replayed."""

    devices: int
    played: Collection[int]
    network_bandwidth: float

    def route(self, op: Instruction, nbytes: int, device: int) -> Route:
        """`nbytes` is the size of the operands on one device."""
        if op.collective == "collective-permute":
            return self._permute(op, nbytes, device)
        group = next(each for each in op.groups(self.devices) if device in each)
        link = "nvlink" if _count_nodes(group) == 1 else "network"
        seconds = LATENCY[link] + _hops(op, group) + self._sending_seconds(op, nbytes, group)
        meeting = tuple(each for each in group if each in self.played)
        return Route(f"{op.collective} of {len(group)}", link, seconds, [meeting])

    def _permute(self, op: Instruction, nbytes: int, device: int) -> Route:
        pairs = [pair for pair in op.pairs if device in pair and pair[0] != pair[1]]
        link, bandwidth = "nvlink", NVLINK_BANDWIDTH
        if any(_count_nodes(pair) > 1 for pair in pairs):
            link, bandwidth = "network", self.network_bandwidth
        seconds = LATENCY[link] + nbytes / bandwidth if pairs else 0.0
        meetings = [pair for pair in pairs if all(each in self.played for each in pair)]
        return Route("collective-permute", link, seconds, meetings)

    def _sending_seconds(self, op: Instruction, nbytes: int, group: Group) -> float:
        size, nodes = len(group), _count_nodes(group)
        in_node = size // nodes
        part = nbytes / size
        if op.collective == "all-to-all":  # Each peer gets a part, over both links at once.
            near, far = (in_node - 1) * part, (size - in_node) * part
            return max(near / NVLINK_BANDWIDTH, far / self.network_bandwidth)

        # The others are rings. There is one for each member in a node, so all their links are used.
        per_hop = {"all-gather": nbytes, "reduce-scatter": part, "all-reduce": 2 * part}
        if op.collective not in per_hop:
            raise NotImplementedError(f"The replay can't time {op.name}, a {op.collective}.")
        bandwidth = NVLINK_BANDWIDTH
        if nodes > 1:
            bandwidth = min(bandwidth, in_node * self.network_bandwidth)
        return (size - 1) * per_hop[op.collective] / bandwidth


def _hops(op: Instruction, group: Group) -> float:
    """The seconds of the steps from member to member. Between nodes, an all-reduce takes a tree."""
    size, nodes = len(group), _count_nodes(group)
    near, far = size - nodes, nodes - 1
    if op.collective == "all-reduce":
        near, far = 2 * (size // nodes - 1), 2 * math.ceil(math.log2(nodes))
    return near * HOP_SECONDS["nvlink"] + far * HOP_SECONDS["network"]


def _count_nodes(group: Group) -> int:
    return len({device // NODE_SIZE for device in group})
