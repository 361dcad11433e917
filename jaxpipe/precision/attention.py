"""Tracing a float32 model that asks for cuDNN's attention.

`autocast` traces a function in float32, and then rewrites it. But JAX refuses float32 for cuDNN in
Python, before there is an op to rewrite. So a function that is refused is traced once more, while
`jax.nn.dot_product_attention` is wrapped to cast its arrays. Other functions never see the wrapper.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxpipe.errors import JaxpipeError
from jaxpipe.precision.policy import FLOAT32

_REFUSALS = "Q must be fp16", "Unsupported dtype for inputs"
"""How JAX's messages start, for a call without a mask and for one with a mask."""

_LOW_TYPE = jax.make_user_context(None)
"""The type to cast to, in this thread. JAX's caches of traces tell its values apart."""

_WRAPPING = threading.RLock()


def trace_with_attention(fn: Callable[[], Any], low: Any) -> Any:
    """The jaxpr of `fn`, in which cuDNN's attention gets operands of the type `low`."""
    try:
        return jax.make_jaxpr(fn)()
    except (NotImplementedError, ValueError) as error:
        if not str(error).startswith(_REFUSALS):
            raise
    try:
        with _casting(low):
            return jax.make_jaxpr(fn)()
    except (NotImplementedError, ValueError) as error:
        if not str(error).startswith(_REFUSALS):
            raise
        raise JaxpipeError(
            "cuDNN's attention needs 16-bit operands, and autocast can cast them only in a call "
            "that is written jax.nn.dot_product_attention(...), not through an imported name or a "
            f"partial. Call it that way, or cast its operands with .astype(jnp.{low.name})."
        ) from error


@contextlib.contextmanager
def _casting(low: Any) -> Iterator[None]:
    with _WRAPPING, _LOW_TYPE(low):
        attention = jax.nn.dot_product_attention
        jax.nn.dot_product_attention = _with_casts(attention)
        try:
            yield
        finally:
            jax.nn.dot_product_attention = attention


def _with_casts(attention: Any) -> Any:
    @functools.wraps(attention)
    def cast(query: Any, key: Any, value: Any, bias: Any = None, *args: Any, **kwargs: Any) -> Any:
        low = _LOW_TYPE.value
        if low is None or kwargs.get("implementation") != "cudnn" or query.dtype != FLOAT32:
            return attention(query, key, value, bias, *args, **kwargs)
        if bias is not None:  # A mask of -1e9 would be infinite in float16.
            limit = float(jnp.finfo(low).max) / 2
            bias = jnp.clip(bias, -limit, limit).astype(low)
        results = attention(*(x.astype(low) for x in (query, key, value)), bias, *args, **kwargs)
        return jax.tree.map(lambda x: x.astype(FLOAT32), results)

    return cast
