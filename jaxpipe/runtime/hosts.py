"""Making all processes take the same path, since one that goes its own way hangs the others."""

import contextlib
import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Sharding

from jaxpipe.errors import JaxpipeError

_MESSAGE_BYTES = 2048


def holders(sharding: Sharding) -> set[int]:
    """The processes that hold a shard."""
    devices: set[Any] = sharding.device_set
    return {device.process_index for device in devices}


def spans_all(sharding: Sharding) -> bool:
    """Whether there are several processes, and each holds a shard."""
    return 1 < jax.process_count() == len(holders(sharding))


def first_difference(contents: Iterable[bytes]) -> tuple[int, int] | None:
    """The first of these buffers that isn't the same everywhere, and a process where it differs.

    Every process calls this with equally many buffers, and gets the same answer.
    """
    digests = _exchange(b"".join(hashlib.sha256(each).digest() for each in contents))
    digests = digests.reshape(jax.process_count(), -1, hashlib.sha256().digest_size)
    items, processes = np.nonzero((digests != digests[0]).any(-1).T)
    return (int(items[0]), int(processes[0])) if items.size else None


def total(own: np.ndarray) -> np.ndarray:
    """The sum of every process's array. It travels as bytes, so JAX can't narrow it."""
    if jax.process_count() == 1:
        return own
    rows = np.frombuffer(_exchange(own.tobytes()).tobytes(), own.dtype)
    return rows.reshape(-1, *own.shape).sum(0)


@contextlib.contextmanager
def together() -> Iterator[None]:
    """All processes leave the block at once, and if it fails on one, it fails on all."""
    try:
        yield
    except Exception as error:
        _first_failure(str(error) or repr(error))
        raise
    if failure := _first_failure(""):
        raise JaxpipeError(failure)


def _first_failure(own: str) -> str:
    """Exchanges error messages, and returns the first. An empty one means no failure."""
    if jax.process_count() == 1:
        return own
    messages = _exchange(own.encode()[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0"))
    for process, message in enumerate(messages):
        if text := message.tobytes().rstrip(b"\0").decode(errors="ignore"):
            return f"{text}\n  on process {process}"
    return ""


def _exchange(data: bytes) -> np.ndarray:
    """A row of bytes from each process."""
    with jax.set_mesh(None):
        return multihost_utils.process_allgather(np.frombuffer(data, np.uint8))
