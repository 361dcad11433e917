"""Starting the processes of a benchmark: one for each core, talking over loopback."""

import functools
import os
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

LOOPBACK = "127.0.0.1"
ROOT = Path(__file__).parents[1]

_KEEP_MEMORY = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
}
"""Makes glibc reuse freed memory, as an accelerator's allocator does, and not fault it in anew."""


@dataclass(frozen=True)
class Cluster:
    """`processes` with `devices` CPU devices each. No `devices` means the host's accelerators."""

    processes: int
    devices: int | None


@functools.cache
def count_accelerators() -> int:
    """Asks a child, since a process that has opened the accelerators keeps them from others."""
    ask = "import jax; print(sum(d.platform != 'cpu' for d in jax.devices()))"
    return int(subprocess.check_output([sys.executable, "-c", ask], timeout=300))


def launch(arguments: Sequence[str], cluster: Cluster, seconds: float, keep_memory: bool) -> None:
    """Runs `python *arguments --process i --port p` in each process, and leaves none behind."""
    cores = sorted(os.sched_getaffinity(0))
    environment = dict(os.environ)
    if cluster.devices:
        if len(cores) < cluster.processes:
            sys.exit(f"This benchmark needs {cluster.processes} cores, and has {len(cores)}.")
        environment |= _one_thread(cluster.devices) | (_KEEP_MEMORY if keep_memory else {})

    def start(process: int, port: int) -> subprocess.Popen:
        pin = functools.partial(os.sched_setaffinity, 0, [cores[process]])
        command = [sys.executable, *arguments, f"--process={process}", f"--port={port}"]
        return subprocess.Popen(
            command, cwd=ROOT, env=environment, preexec_fn=pin if cluster.devices else None
        )

    port, children = free_port(), []
    try:
        for process in range(cluster.processes):
            children.append(start(process, port))
        _wait(children, seconds)
    finally:
        for child in children:
            child.kill()
            child.wait()


def join(process: int, processes: int, port: int, **options: Any) -> None:
    """Connects a launched process to the others. `options` go to `jax.distributed.initialize`."""
    import jax
    from jaxlib import _jax

    if processes == 1:
        return
    # JAX has no option for gloo's address, and would listen on that of the host's name.
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname=LOOPBACK
    )
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        coordinator_address=f"{LOOPBACK}:{port}",
        coordinator_bind_address=f"{LOOPBACK}:{port}",
        num_processes=processes,
        process_id=process,
        cluster_detection_method="deactivate",
        **options,
    )


def _one_thread(devices: int) -> dict[str, str]:
    """XLA sizes its thread pools by the cores that a process may use, so pinning limits them."""
    return {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(devices),
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


def _wait(children: Sequence[subprocess.Popen], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while (codes := {child.poll() for child in children}) != {0}:
        if failed := codes - {None, 0}:
            sys.exit(f"A benchmark process ended with status {failed.pop()}.")
        if time.monotonic() > deadline:
            sys.exit(f"The benchmark took over {seconds:.0f} s. Raise --time-limit.")
        time.sleep(0.5)
