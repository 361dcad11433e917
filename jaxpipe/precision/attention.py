"""Lets a float32 model under `autocast` ask for cuDNN's attention.

`autocast` traces a function in float32, and then rewrites its ops. But JAX refuses float32 for
cuDNN in Python, before there is an op to rewrite, and has no hook there. So while `autocast`
traces, `jax.nn.dot_product_attention` is a wrapper that casts the operands of such a call. It
passes on all other calls as they are, and those of other threads too.
"""

import contextlib
import functools
import inspect
import threading
import traceback
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxpipe.errors import JaxpipeError
from jaxpipe.precision.policy import FLOAT32

_LOW_TYPE = jax.make_user_context(None)
"""The type to cast to, in this thread. JAX's caches of traces tell its values apart."""

_LOCK = threading.Lock()

_FOUND: list[Any] = []
"""What each trace that is under way has replaced. The first is JAX's own function."""


@contextlib.contextmanager
def casting_attention(low: Any) -> Iterator[None]:
    """In the block, cuDNN's attention gets its float32 operands in the type `low`."""
    with _LOCK:
        _FOUND.append(jax.nn.dot_product_attention)
        original = _FOUND[0]
        jax.nn.dot_product_attention = _with_casts(original)
    try:
        with _LOW_TYPE(low):
            yield
    except (NotImplementedError, ValueError) as error:
        if _came_from_uncast_call(error, original):
            raise JaxpipeError(
                "cuDNN's attention needs 16-bit operands, and autocast can cast them only in a "
                "call that is written jax.nn.dot_product_attention(...), not through an imported "
                "name or a partial. Call it that way, or cast its operands with "
                f".astype(jnp.{low.name})."
            ) from error
        raise
    finally:
        with _LOCK:
            jax.nn.dot_product_attention = _FOUND.pop()


def _needs_casts(query: Any, options: Any) -> bool:
    return options.get("implementation") == "cudnn" and query.dtype == FLOAT32


def _came_from_uncast_call(error: Exception, attention: Any) -> bool:
    code = getattr(inspect.unwrap(attention), "__code__", None)
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code is code:
            return _needs_casts(frame.f_locals["query"], frame.f_locals)
    return False


def _with_casts(attention: Any) -> Any:
    @functools.wraps(attention)
    def cast(query: Any, key: Any, value: Any, bias: Any = None, *args: Any, **kwargs: Any) -> Any:
        low = _LOW_TYPE.value
        if low is None or not _needs_casts(query, kwargs):
            return attention(query, key, value, bias, *args, **kwargs)
        if bias is not None:  # A mask of -1e9 would be infinite in float16.
            limit = float(jnp.finfo(low).max) / 2
            bias = jnp.clip(bias, -limit, limit).astype(low)
        results = attention(*(x.astype(low) for x in (query, key, value)), bias, *args, **kwargs)
        return jax.tree.map(lambda x: x.astype(FLOAT32), results)

    return cast
