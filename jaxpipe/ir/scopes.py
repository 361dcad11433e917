"""The name scope by which `as_kernel` marks its ops.

Of all that JAX records about an op, only its scope passes to the ops of its derivative, and leaves
the compiled program as it is.
"""

import functools
import re
from typing import NamedTuple

_SCOPE = re.compile(r"as_kernel_(\w*?)_flops_([\d.]+(?:e[+-]\d+)?)")


class DeclaredKernel(NamedTuple):
    """The name of the function that was given to `as_kernel`, and its `flops`."""

    name: str
    scale: float

    @property
    def scope(self) -> str:
        name = re.sub(r"\W", "", self.name)
        return f"as_kernel_{name}_flops_{self.scale!r}"


@functools.lru_cache(maxsize=4096)
def declared_kernel(scope: str) -> DeclaredKernel | None:
    """The outermost kernel that an op with the name scopes `scope` is in."""
    found = _SCOPE.search(scope)
    return DeclaredKernel(found[1], float(found[2])) if found else None
