"""Clusters of TPUs and GPUs that XLA can compile for, though they aren't there.

Import this module before JAX: it sets the environment that JAX and libtpu read as they load.
"""

import os
from dataclasses import dataclass
from pathlib import Path

# Without these, libtpu asks a cloud metadata server what it runs on.
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["TPU_ACCELERATOR_TYPE"] = "v5litepod-4"
os.environ["TPU_WORKER_HOSTNAMES"] = "localhost"
os.environ["ENABLE_RUNTIME_UPTIME_TELEMETRY"] = "0"
os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import numpy as np
from jax.experimental import mesh_utils, topologies

AXES = "pipe", "data", "model"


@dataclass(frozen=True)
class Cluster:
    """`shape` has a size for each of `AXES`, and `memory` is one device's, in bytes."""

    chip: str
    topology: str
    shape: tuple[int, int, int]
    memory: int

    @property
    def flags(self) -> dict[str, bool | int]:
        """The XLA flags that the manual recommends."""
        if self.chip != "H100":
            return {}
        return {
            "xla_gpu_enable_latency_hiding_scheduler": True,
            "xla_gpu_experimental_parallel_collective_overlap_limit": 8,
        }

    def mesh(self) -> jax.sharding.Mesh:
        if self.chip == "H100":
            description = Path(__file__).with_name("h100.txtpb").read_text()
            found = topologies.get_topology_desc(
                platform="cuda", topology=self.topology, target_config=description
            )
            return jax.sharding.Mesh(np.reshape(found.devices, self.shape), AXES)
        found = topologies.get_topology_desc(f"{self.chip}:{self.topology}", "tpu")
        return jax.sharding.Mesh(mesh_utils.create_device_mesh(self.shape, found.devices), AXES)


_V5P_MEMORY, _H100_MEMORY = 95 * 2**30, 79 * 2**30

SMALL = {
    "tpu": Cluster("v5p", "2x2x4", (4, 2, 2), _V5P_MEMORY),
    "gpu": Cluster("H100", "1x2x8", (4, 2, 2), _H100_MEMORY),
}
RANKS_ONLY = {
    "tpu": Cluster("v5p", "2x2x1", (4, 1, 1), _V5P_MEMORY),
    "gpu": Cluster("H100", "1x1x4", (4, 1, 1), _H100_MEMORY),
}
FULL = {
    "tpu": Cluster("v5p", "4x4x4", (4, 4, 4), _V5P_MEMORY),
    "gpu": Cluster("H100", "1x4x8", (4, 2, 4), _H100_MEMORY),
}
