"""The settings that NCCL needs before two collectives may be in flight on one GPU.

A hand-off travels beside a job, which has collectives of its own on another communicator. NCCL
promises that both make progress only if `NCCL_LAUNCH_ORDER_IMPLICIT=1` was in the environment when
it started. And XLA asks NCCL to share resources among communicators, which then take turns, unless
`NCCL_COMM_SPLIT_SHARE_RESOURCES=0` overrides that. No compiler option stands for either, so
importing this module sets them.
"""

import os
import sys

import jax

from jaxpipe.errors import warn

VARIABLE = "NCCL_LAUNCH_ORDER_IMPLICIT"


def order_launches() -> bool:
    """Sets the variables, unless the user has, and returns whether NCCL is sure to keep order."""
    os.environ.setdefault("NCCL_COMM_SPLIT_SHARE_RESOURCES", "0")
    if VARIABLE in os.environ:
        return os.environ[VARIABLE].strip() not in ("", "0")
    os.environ[VARIABLE] = "1"
    # JAX imports its plugins as it starts its back ends. Asking for one before would start them.
    has_started = any(name.startswith("jax_plugins.") for name in list(sys.modules))
    return not (has_started and jax.default_backend() == "gpu")


ORDERS_LAUNCHES = order_launches()
"""Without it, a step runs one collective at a time, as XLA does by default."""


def warn_if_unordered() -> None:
    """Tells the user why a step on GPUs is slower than it could be."""
    if not ORDERS_LAUNCHES:
        warn(
            "This step runs one collective at a time, so hand-offs can't travel beside jobs that "
            f"have their own. More could hang unless NCCL starts with {VARIABLE}=1. Set that in "
            "the environment, or import jaxpipe before JAX first uses the GPUs."
        )
