"""What differs between the JAX versions that jaxpipe supports, or has no stable API in them."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import compute_on
from jax.extend import core

CACHE_CAN_HANG_CPUS = jax.__version_info__ >= (0, 11)
"""Whether a CPU's `ppermute` hangs if just one end loaded its program from the persistent cache.

Seen on 0.12.1. CPU processes each have their own cache key, and only the first writes.
"""

CACHE_HALTS_SUBSETS_ON = ("tpu",)
"""Where a program on only some of the devices can halt a core, if loaded from the persistent cache.

Reported in jax-ml/jax#38004, with no version known to fix it.
"""

CPU_DROPS_BARRIERS = jax.__version_info__ < (0, 12)
"""Whether a CPU merges ops across an `optimization_barrier`, undoing a checkpoint or FSDP."""

GPU_COND_COPIES = jax.__version_info__ < (0, 12, 2)
"""Whether a GPU copies the arrays that a `cond` updates in place, even with no loop in it."""

CPU_READS_TRANSPOSED = jax.__version_info__ >= (0, 12)
"""Whether a CPU multiplies by a transposed matrix at full speed, without copying it."""

GPU_POOL_GROWS = jax.__version_info__ >= (0, 12, 1)
"""Whether the allocator goes on to all of a GPU's memory, after the 75% that it takes at first."""


def unclose(jaxpr: Any) -> tuple[Any, Sequence[Any], Sequence[Any]]:
    """A jaxpr, closed or not, as (jaxpr, the variables of its constants, their values)."""
    consts = getattr(jaxpr, "consts", ())
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    return jaxpr, jaxpr.constvars, consts


def constants_as_inputs(closed: Any, after: int) -> Any:
    """A closed jaxpr that takes the constants of `closed` as inputs, `after` its first ones."""
    jaxpr, constvars, _ = unclose(closed)
    inputs = [*jaxpr.invars[:after], *constvars, *jaxpr.invars[after:]]
    names = jaxpr.debug_info.with_unknown_names()
    return core.ClosedJaxpr(
        core.Jaxpr([], inputs, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, names), []
    )


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "ft_in" in params:  # 0.12
        consts, carries, _ = params["ft_in"].unpack()
        return len(consts), len(carries)
    return params["num_consts"], params["num_carry"]


def is_array_type(aval: Any) -> bool:
    """Whether an abstract value is an array's, and not a `Ref`'s or a token's."""
    return isinstance(aval, jax.core.ShapedArray)


def has_effect(eqn: Any) -> bool:
    """Whether `eqn` has a side effect, such as a print.

    JAX counts the use of a mesh axis as an effect too, by a class that it doesn't export.
    """
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)


def is_rematerialized(eqn: Any) -> bool:
    """Whether `jax.checkpoint` repeats `eqn` in a backward pass.

    The repeated ops and the transposed ones are in one jaxpr. An entry in the name stack is all
    that JAX leaves to tell them apart.
    """
    return any(entry.name == "rematted_computation" for entry in eqn.source_info.name_stack.stack)


def context_of(eqn: Any) -> tuple[dict[str, Any], str | None, bool]:
    """An equation's XLA metadata, compute type, and value of `jax.threefry_partitionable`."""
    context = eqn.ctx
    compute_type = getattr(context, "compute_type", None)  # From 0.12 on it is a primitive.
    return context.xla_metadata or {}, compute_type, _is_partitionable(context)


@functools.lru_cache(maxsize=256)
def _is_partitionable(context: Any) -> bool:
    with context.manager:
        return jax.threefry_partitionable.value


def computing_on(compute_type: str) -> Any:
    """JAX 0.10's context manager."""
    return compute_on.compute_on(compute_type)  # type: ignore[call-arg]


def checkify_errors() -> Any:
    """The errors that `checkify` looks for, if it is what called the caller's `bind`, else None.

    It has no public way to learn of a primitive that holds a jaxpr. It binds one as it is, and
    would report nothing of what happens inside.
    """
    frame: Any = inspect.currentframe()
    binder = frame.f_back.f_back
    if binder.f_code.co_name != "default_checkify_rule":
        return None
    return binder.f_back.f_locals["enabled_errors"]  # The rule itself deletes its copy.


def on_one_device(device: Any, memory_kind: str | None) -> jax.sharding.Sharding:
    """The sharding of an array that is whole in one of the memories of `device`."""
    make = getattr(jax.sharding, "make_single_device_sharding", None)
    return (make or jax.sharding.SingleDeviceSharding)(device, memory_kind=memory_kind)


def spec_entries(spec: Any) -> Sequence[Any]:
    """The entries of a `PartitionSpec`, also of one with reduced or unreduced axes."""
    return spec.partitions if spec.unreduced or spec.reduced else spec
