"""Chooses the precision of one op, from those of its operands and the need of its results.

In `softmax(x @ w)`, the matmul is `LOW` and the `exp` is `PRECISE`. The division by the sum follows
its operands, and stays in float32. A value's *kind* is its member of `Precision`.
"""

import enum
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpipe.ir.ops import Constant
from jaxpipe.ir.program import Op, Value
from jaxpipe.precision import policy as lists
from jaxpipe.precision.needs import Need
from jaxpipe.precision.policy import FLOAT32, Policy


class Precision(enum.IntEnum):
    """Why a value has its type. An op that follows its operands takes the greatest of their kinds.

    Only `LOW` changes a type, and only that of a float32.
    """

    CONSTANT = enum.auto()
    """Made from constants and integers alone: a literal, a mask, a rotary table, a random draw."""

    LOW = enum.auto()
    """A float32 that is held in the low type."""

    PLAIN = enum.auto()
    """As the user passed it. It promotes at O1, and is cast down at O2."""

    PRECISE = enum.auto()
    """From a sensitive op. It promotes, until O2 adds it to something that is not precise."""

    HUGE = enum.auto()
    """May hold a constant that overflows the low type. It always promotes."""


def dtype_of(value: Value, kind: Precision, policy: Policy) -> Any:
    return policy.dtype if kind is Precision.LOW and value.dtype == FLOAT32 else value.dtype


def input_kind(value: Value) -> Precision:
    return Precision.PLAIN if value.is_inexact else Precision.CONSTANT


def result_kind(value: Value, kind: Precision) -> Precision:
    """The kind of a result of an op of `kind`. An integer can be a huge mask, as in `-10**9`."""
    if kind is Precision.LOW and value.dtype != FLOAT32:
        return input_kind(value)
    if value.is_inexact or (
        kind is Precision.HUGE and jnp.issubdtype(value.dtype, jnp.signedinteger)
    ):
        return kind
    return Precision.CONSTANT


def constant_kind(op: Constant, policy: Policy) -> Precision:
    value, data = op.outputs[0], op.value
    if isinstance(data, jax.core.Tracer) or not jnp.issubdtype(value.dtype, jnp.number):
        return input_kind(value)
    sizes = np.abs(np.asarray(data))
    largest, limits = float(sizes[np.isfinite(sizes)].max(initial=0)), jnp.finfo(policy.dtype)
    if largest > float(limits.max):
        return Precision.HUGE
    return (
        Precision.PRECISE if 0 < largest < float(limits.tiny) else Precision.CONSTANT
    )  # An epsilon.


def op_kind(op: Op, operands: Sequence[Precision], need: Need, policy: Policy) -> Precision:
    """The kind that `op` runs as. If it is `LOW`, its float32 operands and results go low."""
    floats = [kind for value, kind in zip(op.inputs, operands, strict=True) if value.is_inexact]
    kinds = floats or operands
    top = max(kinds, default=Precision.CONSTANT)
    if not any(value.dtype == FLOAT32 for value in op.inputs):
        return top
    if op.name in policy.low:
        return _product_kind(op, kinds, need, policy)
    if top is Precision.CONSTANT:
        return top
    if policy.is_sensitive(op):
        return Precision.PRECISE
    if top is Precision.HUGE:
        return Precision.PRECISE if op.name in lists.BOUNDED else top
    if op.name in lists.EXACT:
        pairs = zip(op.inputs, operands, strict=True)
        rounds = any(
            v.dtype == FLOAT32 and v.ndim and kind is not Precision.LOW for v, kind in pairs
        )
        return max(top, Precision.PLAIN) if rounds else top
    if op.name not in lists.FOLLOWERS and not lists.rearranges(op):
        return max(top, Precision.PLAIN)
    if need.wide and op.name in lists.ARITHMETIC:
        return Precision.PRECISE
    return Precision.LOW if policy.eager and _goes_low(op, kinds, need) else top


def is_activation(value: Value, kind: Precision, need: Need, policy: Policy) -> bool:
    """Whether O2 holds `value` low though it was made in float32: a looked-up row, or a carry."""
    fits = (
        value.dtype == FLOAT32 and value.size > 1 and kind in (Precision.PLAIN, Precision.PRECISE)
    )
    return policy.eager and fits and need.product and not (need.wide or need.exact)


def _product_kind(op: Op, kinds: Sequence[Precision], need: Need, policy: Policy) -> Precision:
    """The kind of a product, or of another op that the policy runs low: `LOW` if that is safe."""
    if Precision.HUGE in kinds:
        return Precision.PRECISE
    if need.exact and lists.is_outer_product(op) and Precision.LOW not in kinds:
        return max(kinds)
    if op.name in lists.PRODUCTS and any(v.dtype not in (FLOAT32, policy.dtype) for v in op.inputs):
        return Precision.PLAIN
    return Precision.LOW


def _goes_low(op: Op, kinds: Sequence[Precision], need: Need) -> bool:
    """Whether O2 casts the float32 operands of an op that would follow them at O1."""
    if all(value.size <= 1 for value in op.outputs):
        return False
    if Precision.LOW not in kinds and (
        need.exact or lists.rearranges(op) or op.name in lists.LOOKUPS
    ):
        return False
    if Precision.PRECISE in kinds:  # A norm ends where it joins its bias or the residual stream.
        joins = op.name == "add" and all(value.size > 1 for value in op.inputs)
        return joins and need.product and (Precision.LOW in kinds or Precision.PLAIN in kinds)
    return True
