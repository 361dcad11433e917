"""Running on CPUs the form of program that a step has on another platform."""

import math
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any
from unittest import mock

import jax

from jaxpipe.target.platform import Platform


def programs_as_on(name: str) -> AbstractContextManager[Any]:
    """Gives steps the guards, buffers, hand-offs and layers that they have on a "gpu" or "tpu"."""
    platform = replace(Platform.named(name), name=jax.default_backend())
    if platform.smallest_piece < math.inf:  # Small models then take the way of large ones.
        platform = replace(platform, smallest_piece=0)
    return mock.patch.object(Platform, "named", lambda _: platform)
