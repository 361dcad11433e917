"""The context managers around a primitive that change what XLA makes of it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxpipe.ir import compat


@dataclass(frozen=True)
class OpContext:
    """What has to be put back around a primitive when it is staged again.

    Attributes:
      metadata: The items of `set_xla_metadata`.
      compute_type: That of `compute_on`, in the versions of JAX where it is a context manager.
      partitionable: The value of `jax.threefry_partitionable`, if the step itself changes it.
    """

    metadata: tuple[tuple[str, Any], ...] = ()
    compute_type: str | None = None
    partitionable: bool | None = None

    def inside(self, eqn: Any) -> "OpContext":
        """The context of `eqn`, which is in a function that was called in this context."""
        metadata, compute_type, partitionable = compat.context_of(eqn)
        changed = partitionable != jax.threefry_partitionable.value
        if not (metadata or compute_type or changed or self.partitionable is not None):
            return self
        return OpContext(
            tuple(sorted((dict(self.metadata) | metadata).items())),
            compute_type or self.compute_type,
            partitionable if changed else None,
        )

    def with_default(self, name: str, value: str) -> "OpContext":
        """The context with an item of metadata, unless the user has set that one."""
        return replace(self, metadata=tuple(sorted(({name: value} | dict(self.metadata)).items())))

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.metadata:
                stack.enter_context(set_xla_metadata(**dict(self.metadata)))
            if self.compute_type:
                stack.enter_context(compat.computing_on(self.compute_type))
            if self.partitionable is not None:
                stack.enter_context(jax.threefry_partitionable(self.partitionable))
            yield


PLAIN = OpContext()
