"""The benchmarks' models, in plain JAX."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

ADAMW = {"learning_rate": 3e-4, "b1": 0.9, "b2": 0.999, "eps": 1e-8, "weight_decay": 0.01}
OPTIMIZER = optax.adamw(**ADAMW)


@dataclass(frozen=True)
class Transformer:
    """A causal pre-norm transformer, on micro-batches of `rows` sequences of `length` tokens.

    With a `vocabulary` it is a language model whose embedding is also its head. Without one it
    maps vectors to vectors. `scanned` layers are stacked, and run under `lax.scan`.
    """

    layers: int = 8
    width: int = 256
    heads: int = 4
    vocabulary: int = 0
    scanned: bool = False
    rows: int = 2
    length: int = 128

    def init(self) -> dict[str, Any]:
        rng, width = np.random.default_rng(0), self.width

        def matrix(*shape: int) -> np.ndarray:
            return rng.standard_normal(shape, np.float32) * (2 * shape[0]) ** -0.5

        def layer() -> dict[str, np.ndarray]:
            return (
                {name: np.ones(width, np.float32) for name in ("norm1", "norm2")}
                | {name: matrix(width, width) for name in ("q", "k", "v", "out")}
                | {"up": matrix(width, 4 * width), "down": matrix(4 * width, width)}
            )

        layers = [layer() for _ in range(self.layers)]
        params = {"layers": stack(layers) if self.scanned else layers}
        if self.vocabulary:
            params["embed"] = matrix(width, self.vocabulary).T.copy()
        return params

    def batch(self, microbatches: int) -> dict[str, np.ndarray]:
        rng, shape = np.random.default_rng(1), (microbatches * self.rows, self.length)
        if self.vocabulary:
            return {name: rng.integers(self.vocabulary, size=shape, dtype="i4") for name in "xy"}
        return {name: rng.standard_normal((*shape, self.width), np.float32) for name in "xy"}

    def loss(self, params: Any, batch: Any) -> jax.Array:
        x = self.embed(params, batch["x"])
        return self.head(params, run_layers(self.layer, params["layers"], x), batch["y"])

    def embed(self, params: Any, x: jax.Array) -> jax.Array:
        return params["embed"][x] if self.vocabulary else x

    def layer(self, p: Any, x: jax.Array) -> jax.Array:
        h = normalize(x) * p["norm1"]
        q, k, v = ((h @ p[name]).reshape(*x.shape[:2], self.heads, -1) for name in "qkv")
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
        weights = jax.nn.softmax(jnp.where(jnp.tri(self.length, dtype=bool), scores, -1e4))
        x = x + jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape) @ p["out"]
        return x + jax.nn.gelu((normalize(x) * p["norm2"]) @ p["up"]) @ p["down"]

    def head(self, params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        if not self.vocabulary:
            return jnp.mean((x - y) ** 2)
        logits = jnp.einsum("btd,vd->btv", normalize(x), params["embed"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def named(name: str, tiny: bool = False) -> Transformer:
    model = {
        "transformer": Transformer(),
        "gpt": Transformer(vocabulary=16384),
        "scanned": Transformer(scanned=True),
    }[name]
    small = {"layers": 4, "width": 16, "length": 8, "vocabulary": min(model.vocabulary, 64)}
    return dataclasses.replace(model, **small) if tiny else model


def normalize(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)


def run_layers(layer: Any, layers: Any, x: jax.Array) -> jax.Array:
    """`layers` is a list, or a stack."""
    if not isinstance(layers, list):
        return jax.lax.scan(lambda x, p: (layer(p, x), None), x, layers)[0]
    for p in layers:
        x = layer(p, x)
    return x


def stack(trees: list[Any]) -> Any:
    def stacked(*leaves: Any) -> Any:
        return (np if isinstance(leaves[0], np.ndarray) else jnp).stack(leaves)

    return jax.tree.map(stacked, *trees)


def train_step(value_and_grad: Any, optimizer: Any = OPTIMIZER) -> Any:
    def step(params: Any, state: Any, batch: Any) -> tuple[Any, Any, jax.Array]:
        loss, grads = value_and_grad(params, batch)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    return step


def initial_state(params: Any) -> tuple[Any, Any]:
    """The parameters and AdamW's state, as NumPy arrays."""
    state = jax.eval_shape(OPTIMIZER.init, params)
    return params, jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), state)
