"""Unusual dtypes, and JAX's extended ones other than those of PRNG keys.

Flax's fp8 layers return their new state as the gradient of the old. Its type `fp32_max_grad` is a
float32 whose cotangents combine by their maximum. Only differentiating can tell the two apart, so
a program that has been differentiated has the float in its place.
"""

from typing import Any

import jax
import numpy as np


def combines_by_max(dtype: Any) -> bool:
    """Whether `dtype` is Flax's type for fp8 state."""
    return hasattr(dtype, "float_dtype")


def stored_dtype(dtype: Any) -> Any:
    """The float behind Flax's type, and any other type as it is."""
    return np.dtype(dtype.float_dtype) if combines_by_max(dtype) else dtype


def is_unknown(dtype: Any) -> bool:
    """Whether `dtype` is an extended type that jaxpipe knows nothing of."""
    is_known = combines_by_max(dtype) or jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
    return jax.dtypes.issubdtype(dtype, jax.dtypes.extended) and not is_known


def has_zero(dtype: Any) -> bool:
    """Only a type of pure exponents, as for the scales of MXFP8, has none."""
    return stored_dtype(dtype) != jax.numpy.float8_e8m0fnu
