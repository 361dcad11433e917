"""The options that a step gives XLA, so that its user sets no `XLA_FLAGS`."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from jaxpipe.errors import JaxpipeError
from jaxpipe.ir.loop import Loop
from jaxpipe.ir.program import Program
from jaxpipe.sharding.ops import Grouped
from jaxpipe.target import nccl
from jaxpipe.target.platform import Platform

_DISABLED_PASSES = "xla_disable_hlo_passes"

_FOR_GPUS: dict[str, Any] = {
    # Puts kernels between a collective's start and its end. Only some chips have it by default.
    "xla_gpu_enable_latency_hiding_scheduler": True,
    # cuBLAS adds a gradient to its accumulator as it makes it. Triton's kernels take another pass.
    "xla_gpu_enable_triton_gemm": False,
    # To merge matmuls, XLA would join their weights in every job, and add their gradients apart.
    "xla_gpu_dot_merger_threshold_mb": 0,
    # Past a limit of its own, XLA would compute products again, and the plan would be wrong.
    _DISABLED_PASSES: "rematerialization",
}

_FOR_OVERLAP: dict[str, Any] = {
    # With the default of 1, no hand-off travels beside a job that has collectives. It must be
    # more than a job ever has in flight.
    "xla_gpu_experimental_parallel_collective_overlap_limit": 64,
}


def _for_groups(program: Program) -> dict[str, Any]:
    """What lets XLA make one collective of each of the `Grouped` gathers of `program`."""
    bodies = program, *(loop.body for loop in program.find(Loop))
    groups = [op for body in bodies for op in body.find(Grouped) if op.name == "all_gather"]
    if all(len(op.inputs) == 1 for op in groups):
        return {}
    largest = max(sum(value.nbytes for value in op.outputs) for op in groups)
    return {
        "xla_gpu_all_gather_combine_threshold_bytes": 1 << largest.bit_length(),
        "xla_gpu_enable_all_gather_combine_by_dim": False,
    }


def options_for(
    platform: Platform, given: Mapping[str, Any], program: Program | None = None
) -> dict[str, Any]:
    """The step's own options, with the user's on top: first `XLA_FLAGS`, and then those `given`.

    Passes that the user disables are added to the step's. An empty string enables them all.
    """
    own: dict[str, Any] = {}
    if platform.uses_nccl:
        own = _FOR_GPUS | (_FOR_OVERLAP if nccl.ORDERS_LAUNCHES else {})
        own |= _for_groups(program) if program else {}
    flags = dict(re.findall(r"--(\w+)=?(\S*)", os.environ.get("XLA_FLAGS", "")))
    options = {name: x for name, x in own.items() if name not in flags and _is_known(name, x)}
    options.update(given)

    disabled = given.get(_DISABLED_PASSES, flags.get(_DISABLED_PASSES, "").strip("'\""))
    if disabled and isinstance(disabled, str) and _DISABLED_PASSES in own:
        passes = [*disabled.split(","), own[_DISABLED_PASSES]]
        options[_DISABLED_PASSES] = ",".join(dict.fromkeys(passes))
    return options


@contextlib.contextmanager
def naming_unknown(given: Mapping[str, Any]) -> Iterator[None]:
    """If compiling fails in the block, and XLA doesn't take an option that was `given`, says so."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, TypeError, ValueError) as error:
        for name, value in given.items():
            if not _is_known(name, value):
                raise JaxpipeError(
                    f"XLA doesn't take the compiler option {name}={value!r}: {error}"
                ) from None
        raise


@functools.cache
def _is_known(name: str, value: Any) -> bool:
    """Whether the installed XLA takes an option. They come and go, and JAX doesn't list them."""
    try:
        with jax.set_mesh(None):
            jax.jit(lambda: None).lower().compile({name: value})
    except (jax.errors.JaxRuntimeError, TypeError, ValueError):
        return False
    return True
