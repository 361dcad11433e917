"""Lists the primitives that run in the low type, in float32, or as their operands do.

A primitive that no list names keeps the types it was traced with. That covers bit tricks, random
numbers, linear algebra, callbacks, `shard_map` and a user's own primitives.
"""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxpipe.errors import JaxpipeError
from jaxpipe.ir.program import Op
from jaxpipe.ir.traits import Trait, names_with

FLOAT32 = jnp.dtype("float32")

PRODUCTS = names_with(Trait.PRODUCT)
"""Run low at every level."""

SENSITIVE = frozenset(
    {"exp", "exp2", "expm1", "sinh", "cosh", "log", "log2", "log1p", "lgamma", "erf_inv"}
    | {"pow", "integer_pow", "square", "sqrt", "rsqrt", "cbrt"}
    | {"reduce_sum", "reduce_prod", "reduce_window_sum", "scatter-add", "psum", "psum_invariant"}
    | {"cumsum", "cumprod", "cumlogsumexp"}
)
"""Run in float32 at every level, for its range or its digits."""

REARRANGING = names_with(Trait.REARRANGES)
"""Only move entries, so a cast can as well come before them as after."""

LOOKUPS = frozenset({"gather", "dynamic_slice"})
"""Read their table as it is, so that the gradient of a float32 table is summed in float32."""

ARITHMETIC = frozenset(
    {"add", "add_any", "sub", "mul", "div", "neg", "abs", "max", "min", "clamp", "select_n"}
    | {"reduce_max", "reduce_min", "reduce_window_max", "reduce_window_min", "cummax", "cummin"}
    | {"dynamic_update_slice", "scatter"}
)
"""Follow their operands, but count as part of a sensitive op if they serve nothing else."""

BOUNDED = frozenset({"tanh", "logistic", "erf", "erfc", "atan", "sign"})
"""Follow their operands, and give results that fit any type."""

EXACT = frozenset(
    {"eq", "ne", "lt", "le", "gt", "ge", "is_finite", "argmax", "argmin", "sort", "top_k"}
    | {"floor", "ceil", "round", "rem", "sin", "cos"}
)
"""Follow their operands, but never round a float32 one: its last digits can decide the result."""

FOLLOWERS = REARRANGING | LOOKUPS | ARITHMETIC | BOUNDED | EXACT

_CALLS = frozenset(
    {"jit", "remat2", "scan", "while", "cond", "custom_jvp_call", "custom_vjp_call"}
    | {"call", "closed_call", "eval_jaxpr"}
)
"""Only call other ops, so neither `allow` nor `deny` may name them."""

_FIXED_TYPES = frozenset(
    {"bitcast_convert_type", "convert_element_type", "nextafter", "complex", "fft"}
    | {"reduce", "reduce_window", "select_and_scatter", "custom_linear_solve", "shard_map"}
    | {"scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max"}
)
"""Work only on the types that they were traced with, so `allow` may not name them."""


@dataclass(frozen=True)
class Policy:
    """The arguments of `autocast`, checked.

    Attributes:
      dtype: The low type.
      eager: Whether ops that follow their operands go low as soon as they may (level O2).
      low: The primitives that run low.
      sensitive: The primitives that run in float32.
    """

    dtype: Any
    eager: bool
    low: frozenset[str]
    sensitive: frozenset[str]

    @staticmethod
    def parse(dtype: Any, level: str, allow: Any, deny: Any) -> Policy:
        if not isinstance(level, str) or level not in ("O1", "O2"):
            raise JaxpipeError(
                f"autocast has no level {level!r}. Use 'O1' to run matmuls and convolutions in "
                "the low type, or 'O2' to run all but the sensitive ops in it."
            )
        allowed, denied = _names(allow, "allow"), _names(deny, "deny")
        if both := allowed & denied:
            raise JaxpipeError(f"{min(both)!r} is in both allow= and deny=. Take it out of one.")
        if fixed := allowed & _FIXED_TYPES:
            raise JaxpipeError(
                f"{min(fixed)!r} only works on the types it was traced with. "
                "Take it out of allow=, and cast its operands yourself."
            )
        low, sensitive = (PRODUCTS | allowed) - denied, (SENSITIVE | denied) - allowed
        return Policy(_low_type(dtype), level == "O2", low, sensitive)

    def is_sensitive(self, op: Op) -> bool:
        if op.name == "mul" and op.inputs[0] is op.inputs[1] and "mul" not in self.low:
            return not self.sensitive.isdisjoint({"square", "mul"})
        return op.name in self.sensitive


def rearranges(op: Op) -> bool:
    """Whether `op` is one of `REARRANGING`, or a conversion that only drops a weak type."""
    if op.name == "convert_element_type":
        return op.inputs[0].dtype == op.outputs[0].dtype
    return op.name in REARRANGING


def is_outer_product(op: Op) -> bool:
    """Whether `op` is a product that sums nothing, as that of positions and frequencies."""
    if op.name != "dot_general":
        return False
    (contracted, _), _ = op.params["dimension_numbers"]
    return all(op.inputs[0].shape[dim] == 1 for dim in contracted)


def _low_type(dtype: Any) -> Any:
    try:
        name = jnp.dtype(dtype).name
    except TypeError:
        name = repr(dtype)
    if name not in ("bfloat16", "float16"):
        raise JaxpipeError(f"autocast can't run in {name}. Use jnp.bfloat16 or jnp.float16.")
    return jnp.dtype(name)


def _names(primitives: Any, argument: str) -> frozenset[str]:
    if isinstance(primitives, str) or not isinstance(primitives, Iterable):
        primitives = [primitives]
    return frozenset(_name(primitive, argument) for primitive in primitives)


def _name(primitive: Any, argument: str) -> str:
    if isinstance(primitive, core.Primitive):
        name = primitive.name
    elif isinstance(primitive, str) and primitive in _known_names():
        name = primitive
    else:
        written = getattr(primitive, "__name__", str(primitive))
        close = _OTHER_NAMES.get(written) or difflib.get_close_matches(written, _known_names())
        guess = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
        raise JaxpipeError(
            f"{argument}= has {primitive!r}, which is not the name of a JAX primitive.{guess}\n"
            "Use the names that jax.make_jaxpr prints, or the Primitive itself if it is your own."
        )
    if name in _CALLS:
        raise JaxpipeError(
            f"{argument}= has {name!r}, which only calls other ops. Name those ops instead."
        )
    return name


_OTHER_NAMES = {
    **dict.fromkeys(["matmul", "dot", "einsum"], ("dot_general",)),
    **dict.fromkeys(["sum", "mean"], ("reduce_sum",)),
    "conv": ("conv_general_dilated",),
    "sigmoid": ("logistic",),
    "softmax": ("exp", "reduce_sum"),
}
"""The primitives to suggest, for the names of functions that users may write in their place."""


def _known_names() -> set[str]:
    exported = (
        item for module in (lax, lax.linalg, core.primitives) for item in vars(module).values()
    )
    names = {item.name for item in exported if isinstance(item, core.Primitive)}
    return names | PRODUCTS | SENSITIVE | FOLLOWERS | _CALLS | _FIXED_TYPES
