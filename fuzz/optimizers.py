"""The optimizers. Those that divide by a gradient's size have a large epsilon, to damp rounding."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax


class Optimizer(NamedTuple):
    make: Callable[[], Any]
    odds: int = 1
    adaptive: bool = False
    """Whether it divides by the gradient's size, as Adam does."""
    skips: bool = False
    """Whether it skips a step whose gradient isn't finite."""


def _momentum() -> Any:
    return optax.sgd(0.05, momentum=0.9)


def _adam() -> Any:
    return optax.adamw(0.01, eps=1e-2)


def _by_rank() -> Any:
    def labels(params: Any) -> Any:
        return jax.tree.map(lambda x: "matrix" if x.ndim > 1 else "other", params)

    return optax.multi_transform({"matrix": _momentum(), "other": optax.set_to_zero()}, labels)


def _preconditioned() -> Any:
    """Has products, and a loop that would never end on an infinite gradient."""

    def precondition(g: Any) -> Any:
        if g.ndim < 2 or not g.size:
            return g
        # The loop's result is 1 for any gradient that a case can have.
        steps = lax.while_loop(
            lambda n: n < 1 + jnp.floor(jnp.abs(g).max() / 1e9), lambda n: n + 1, 0.0
        )
        return steps * (g - 0.1 * g @ jnp.tanh(g.mT @ g) / g.shape[-1])

    each = optax.stateless(lambda grads, _: jax.tree.map(precondition, grads))
    return optax.chain(each, _momentum())


def _orthogonalized() -> Any:
    """Muon's Newton-Schulz steps on each matrix of a stack, damped so that rounding can't grow."""

    def orthogonalize(g: Any) -> Any:
        if g.ndim < 2 or not g.size:
            return g
        x = g / (1 + jnp.linalg.norm(g, axis=(-2, -1), keepdims=True))
        return lax.fori_loop(0, 2, lambda _, x: 1.5 * x - 0.5 * x @ x.mT @ x, x)

    each = optax.stateless(lambda grads, _: jax.tree.map(orthogonalize, grads))
    return optax.chain(optax.trace(0.9), each, optax.sgd(0.05))


def _rarely_preconditioned() -> Any:
    """As in Shampoo, one `cond` over all weights inverts matrices, here in every other step."""
    matrix = jnp.atleast_2d

    def identity(x: Any) -> Any:
        *stack, rows, _ = matrix(x).shape
        return jnp.broadcast_to(jnp.eye(rows), (*stack, rows, rows))

    def inverse(g: Any) -> Any:
        gram = matrix(g) @ matrix(g).mT
        return jnp.linalg.inv(identity(g) + gram / (1 + jnp.sum(g * g)))

    def update(grads: Any, state: Any, params: Any = None) -> Any:
        count, old = state
        new = lax.cond(count % 2 == 0, lambda: jax.tree.map(inverse, small(grads)), lambda: old)
        scaled = jax.tree.map(lambda x, g: (x @ matrix(g)).reshape(g.shape), new, small(grads))
        return grads | scaled, (count + 1, new)

    def small(tree: Any) -> Any:
        return {name: x for name, x in tree.items() if name != "embed"}

    def init(params: Any) -> Any:
        return jnp.zeros((), "int32"), jax.tree.map(identity, small(params))

    return optax.chain(optax.GradientTransformation(init, update), optax.sgd(0.05))


OPTIMIZERS = {
    "sgd": Optimizer(lambda: optax.sgd(0.05), odds=6),
    "momentum": Optimizer(_momentum, odds=2),
    "scheduled": Optimizer(lambda: optax.sgd(optax.linear_schedule(0.05, 0.01, 3))),
    "clipped": Optimizer(lambda: optax.chain(optax.clip_by_global_norm(0.2), _momentum()), odds=2),
    "ema": Optimizer(lambda: optax.chain(optax.sgd(0.05), optax.ema(0.5))),
    "multi_transform": Optimizer(_by_rank),
    "multi_steps": Optimizer(lambda: optax.MultiSteps(optax.sgd(0.05), every_k_schedule=2)),
    "apply_if_finite": Optimizer(lambda: optax.apply_if_finite(_momentum(), 3), skips=True),
    "preconditioned": Optimizer(_preconditioned),
    "preconditioned_if_finite": Optimizer(
        lambda: optax.apply_if_finite(_preconditioned(), 3), skips=True
    ),
    "orthogonalized": Optimizer(_orthogonalized, odds=2),
    "rarely_preconditioned": Optimizer(_rarely_preconditioned),
    "adam": Optimizer(_adam, odds=2, adaptive=True),
    "lamb": Optimizer(lambda: optax.lamb(0.01, eps=1e-2, weight_decay=0.1), adaptive=True),
    "adafactor": Optimizer(lambda: optax.adafactor(0.01, 8, eps=1e-4), adaptive=True),
}

LOSS_SCALE = 256.0
"""The fixed loss scale, and the first value of the dynamic one."""

GROWTH_INTERVAL = 2
