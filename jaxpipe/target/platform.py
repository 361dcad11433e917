"""The kinds of device, and the ways in which their compilers need different programs."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax

from jaxpipe.errors import warn

RowShape = tuple[int, ...]
"""The shape of one row of a buffer."""

TPU_TILE = 8, 128
"""How a TPU's memory holds a matrix. Flattening one in that order moves nothing."""

_LINE = (1024,)
"""The row of a buffer of flattened values, where the platform has no better shape for one."""

_COMPILING_FOR: ContextVar["Platform | None"] = ContextVar("platform", default=None)


@dataclass(frozen=True)
class Platform:
    """One of XLA's back ends.

    Attributes:
      name: The name that JAX lowers for, such as "cpu", "cuda" or "tpu".
      overlaps_hand_offs: Whether a `ppermute` can travel while a job runs. A CPU's blocks.
      weighs_fusions: Whether an op is fused into several readers only if that saves traffic to
        memory. A CPU fuses whatever is cheap to compute.
      fuses_products: Whether a product's kernel can hold the elementwise ops around it.
      lends_results: Whether the room of a program's results serves for other arrays until they
        are made.
      guards_with_while: Whether a guard around a loop must be a `while_loop` of no trips or one,
        because a `cond` would copy the stashes. Other jobs then share a `switch`.
      adds_in_products: Whether a matmul can add its result to an array, as cuBLAS does, if both
        that and its operands are whole arrays. Layers in a job then get arrays of their own.
      fixes_buffer_layouts: Whether a buffer's order in memory must be stated, because the compiler
        would choose one for each job and copy the buffer between them.
      uses_nccl: Whether collectives run on NCCL's communicators, or on RCCL's.
      overlaps_transfers: Whether the collectives around a pipeline can travel beside its jobs.
      checks_compiled: Whether the compiler may add or move collectives, so that a step must look
        for hangs in its compiled program too.
      flat_rows: The shapes that a row of flattened values may have. The first is used unless it
        makes for more rows than a 32-bit index can count.
    """

    name: str
    overlaps_hand_offs: bool = True
    weighs_fusions: bool = True
    fuses_products: bool = False
    lends_results: bool = True
    guards_with_while: bool = False
    adds_in_products: bool = False
    fixes_buffer_layouts: bool = False
    uses_nccl: bool = False
    overlaps_transfers: bool = False
    checks_compiled: bool = True
    flat_rows: tuple[RowShape, ...] = (_LINE,)

    @staticmethod
    def named(name: str) -> "Platform":
        """JAX's "gpu" is taken for NVIDIA's."""
        if name == "cpu":
            return Platform(
                name,
                overlaps_hand_offs=False,
                weighs_fusions=False,
                checks_compiled=False,
                flat_rows=((), _LINE),
            )
        if name == "tpu":
            return Platform(
                name,
                fuses_products=True,
                lends_results=False,
                fixes_buffer_layouts=True,
                flat_rows=(TPU_TILE,),
            )
        name = "cuda" if name == "gpu" else name
        if name not in ("cuda", "rocm"):
            return Platform(name)
        return Platform(
            name,
            guards_with_while=True,
            adds_in_products=True,
            uses_nccl=True,
            overlaps_transfers=True,
        )

    @staticmethod
    def of(device: Any) -> "Platform":
        """The platform of a real device, or of a mesh's `AbstractDevice`."""
        is_amd = device.platform == "gpu" and "AMD" in device.device_kind
        return Platform.named("rocm" if is_amd else device.platform)

    @staticmethod
    def current() -> "Platform":
        """The platform of the step that is being compiled, or else that of JAX's default device."""
        return _COMPILING_FOR.get() or Platform.of(jax.devices()[0])

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Makes this the current platform, for code that rewrites a function as it is traced."""
        token = _COMPILING_FOR.set(self)
        try:
            yield
        finally:
            _COMPILING_FOR.reset(token)

    @property
    def is_cpu(self) -> bool:
        return self.name == "cpu"


def slice_of(device: Any) -> int:
    """Which devices share fast links: a TPU slice, or a node or NVLink domain of GPUs.

    Processes say nothing about that. A launcher may spread them over the nodes in turn.
    """
    index = getattr(device, "partition_index", getattr(device, "slice_index", None))
    if device.platform != "gpu":
        return index or 0  # CPUs and a lone slice of TPUs have none.
    if index is None:
        warn("The GPUs have no partition_index, so each process is taken to be a node.")
        return int(device.process_index)
    # A GPU that is only compiled for has the index 0, and its domain as its first coordinate.
    coords = getattr(device, "coords", ())
    return int(index or (coords[0] if coords else 0))


def capacity_of(devices: Sequence[Any]) -> float:
    """The memory of the smallest of some accelerators, or 0. Every process sees all of them."""
    return float(min((getattr(d, "device_memory_bytes_limit", 0) for d in devices), default=0))
