"""The loss and the gradient of a plain step, on the whole batch. There is no jaxpipe in them.

The decorated step and its reference both call these.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fuzz.case import Case
from fuzz.model import loss_count


def evaluate(case: Case, loss_fn: Callable[..., Any], *args: Any) -> Any:
    """The loss and `aux`. `args` are the weights, the frozen weights, the batch and the key."""
    params, frozen, batch, key = args
    batch = _rows_first(case, batch)
    loss, aux = loss_fn(params, frozen, batch, key)
    return _averaged(case, batch, loss), aux


def differentiate(case: Case, loss_fn: Callable[..., Any], *args: Any, scale: Any = None) -> Any:
    """As `evaluate`, with the gradient. `scale` multiplies the backward pass."""
    assert case.plain
    params, frozen, batch, key = args
    batch = _rows_first(case, batch)

    def closed(params: Any) -> Any:
        return loss_fn(params, frozen, batch, key)

    def scaled(params: Any) -> Any:
        loss, aux = closed(params)
        return loss if scale is None else loss * scale, (loss, aux)

    if case.plain.gradient == "vjp":
        loss, pullback, aux = jax.vjp(closed, params, has_aux=True)
        (grads,) = pullback(jnp.float32(1 if scale is None else scale))
    elif case.plain.gradient == "grad":
        grads, (loss, aux) = jax.grad(scaled, has_aux=True)(params)
    else:
        (loss, (_, aux)), grads = jax.value_and_grad(scaled, has_aux=True)(params)
        loss = loss if scale is None else loss / scale
    if scale is not None:
        grads = jax.tree.map(lambda x: x / scale, grads)
    loss, grads = _averaged(case, batch, (loss, grads))
    return (loss, aux), grads


def _rows_first(case: Case, batch: Any) -> Any:
    assert case.plain
    return {name: x.T if name in case.plain.time_major else x for name, x in batch.items()}


def _averaged(case: Case, batch: Any, tree: Any) -> Any:
    assert case.plain
    if not case.plain.summed:
        return tree
    count = loss_count(case, batch)
    return jax.tree.map(lambda x: x / count, tree)
