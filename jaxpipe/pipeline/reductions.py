"""How the results of micro-batches combine into one.

The kinds are "sum", "weighted" (a sum with a coefficient for each micro-batch), "stack", "max",
"min" and "last". None depends on the order in which micro-batches finish, beyond rounding.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxpipe.ir.program import Value

SUMS = ("sum", "weighted")


def wide(dtype: Any) -> Any:
    """The type in which values of `dtype` are summed."""
    return jnp.promote_types(dtype, "float32" if jnp.issubdtype(dtype, jnp.inexact) else "int32")


def total_of(kind: str, value: Value, length: int) -> Value:
    """The type of the combined result."""
    if kind == "stack":
        return Value((length, *value.shape), value.dtype)
    if kind == "weighted":
        return Value(value.shape, jnp.promote_types(value.dtype, "float32"))
    if kind == "sum":
        unsigned = jnp.issubdtype(value.dtype, jnp.unsignedinteger)
        dtype = jnp.promote_types(value.dtype, "uint32") if unsigned else wide(value.dtype)
        return Value(value.shape, dtype)
    return Value(value.shape, value.dtype)


def start(kind: str, total: Value) -> jax.Array:
    """The total of no micro-batches."""
    if kind not in ("max", "min"):
        return jnp.zeros(total.shape, total.dtype)
    ends: tuple[Any, Any] = (-jnp.inf, jnp.inf) if total.is_inexact else (False, True)
    if jnp.issubdtype(total.dtype, jnp.integer):
        ends = jnp.iinfo(total.dtype).min, jnp.iinfo(total.dtype).max
    return jnp.full(total.shape, ends[kind == "min"], total.dtype)


def update(kind: str, total: Any, x: Any, index: Any, coefficients: Any) -> jax.Array:
    """`total` with `x`, the result of micro-batch `index`."""
    if kind == "stack":
        return lax.dynamic_update_index_in_dim(total, x, index, 0)
    if kind == "last":
        return jnp.where(index == len(coefficients) - 1, x, total)
    if kind in ("max", "min"):
        return jnp.maximum(total, x) if kind == "max" else jnp.minimum(total, x)
    x = lax.convert_element_type(x, total.dtype)
    if kind == "sum":
        return total + x
    coefficient = coefficients[index].astype(total.dtype)
    return total + jnp.where(coefficient != 0, coefficient * x, 0)  # Times 0, a NaN would stay.


def accumulate(
    fn: Callable[..., Sequence[Any]],
    stacked: Sequence[Any],
    kinds: Sequence[str],
    totals: Sequence[Value],
    coefficients: Any,
) -> list[Any]:
    """The plain loop: `fn` on each micro-batch of `stacked` in turn, its results combined."""

    def step(sofar: Any, item: Any) -> Any:
        index, slices = item
        each = zip(kinds, sofar, fn(*slices), strict=True)
        return [update(kind, total, x, index, coefficients) for kind, total, x in each], None

    indices = jnp.arange(len(coefficients), dtype="int32")
    return lax.scan(step, list(map(start, kinds, totals)), (indices, list(stacked)))[0]
