"""What an op's name scopes say: which pass of a gradient it is in, and whether in an `as_kernel`.

Of all that JAX records about an op, only its scope passes to the ops of its derivative, and leaves
the compiled program as it is.
"""

import functools
import re
from typing import Literal, NamedTuple

_SCOPE = re.compile(r"as_kernel_(\w*?)_flops_([\d.]+(?:e[+-]\d+)?)")
_TRANSFORM = re.compile(r"\b(jvp|transpose)\(")

DIRECTION_SCOPES = {None: "", "forward": "jvp()", "backward": "transpose(jvp())"}
"""A scope for each answer of `direction`."""

ROLLED_SCOPE = "jaxpipe_rolled_layers"
"""Is around a `Rolled` op while JAX differentiates it as a scan."""


@functools.lru_cache(maxsize=4096)
def direction(scope: str) -> Literal["forward", "backward", None]:
    """Which pass of its outermost gradient an op with the name scopes `scope` is in, if any.

    A user's scope can say the same, so no result may depend on the answer, only speed.
    """
    found = _TRANSFORM.search(scope)
    return None if found is None else "forward" if found[1] == "jvp" else "backward"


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
