"""The self-test's language model, in plain JAX. Its sizes follow the mesh, so all axes divide."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

_VOCABULARY = 120

Mixer = Literal["none", "attention", "cudnn", "window"]


def microbatches(ranks: int) -> int:
    """Enough for every schedule to reach its steady state."""
    return 2 * ranks


@dataclass(frozen=True)
class Model:
    """An embedding, residual layers, and a head that is tied to the embedding.

    Attributes:
      ranks: The size of the mesh's pipe axis. Each rank gets two layers.
      shards: Into how many parts the mesh splits a micro-batch's rows.
      parts: Into how many parts it splits the heads, the sequence or the experts.
      width: That of the residual stream.
      scanned: Whether the layers are stacked under a `scan`, or listed.
      mixer: How a layer's tokens read the earlier ones.
      experts: Whether a layer has several MLPs, and how a token gets its own: by sorting the tokens
        for `ragged_dot`, or by running all and masking.
    """

    ranks: int
    shards: int
    parts: int
    width: int = 32
    scanned: bool = True
    mixer: Mixer = "none"
    experts: Literal["none", "ragged", "dense"] = "none"

    @staticmethod
    def on(sizes: Mapping[str, int], **form: Any) -> "Model":
        """The model for a mesh with these `sizes`."""
        ranks, shards = sizes.get("pipe", 1), sizes.get("data", 1)
        return Model(ranks, shards, math.prod(sizes.values()) // (ranks * shards), **form)

    def init(self) -> dict[str, Any]:
        random = np.random.default_rng(0)

        def weight(*shape: int, inputs: int) -> np.ndarray:
            return random.standard_normal(shape, np.float32) / np.float32(inputs**0.5)

        width, heads, features = self.width, 2 * self.parts, 64
        pieces = self.shards * self.parts
        hidden = pieces * math.ceil(64 / pieces)
        experts = () if self.experts == "none" else (2 * self.parts,)

        def layer() -> dict[str, np.ndarray]:
            weights = {
                "up": weight(*experts, width, hidden, inputs=width),
                "down": weight(*experts, hidden, width, inputs=4 * hidden),
            }
            if self.mixer in ("attention", "cudnn"):
                weights |= {name: weight(width, heads, features, inputs=width) for name in "qkv"}
                weights["out"] = weight(heads, features, width, inputs=4 * heads * features)
            return weights

        layers: Any = [layer() for _ in range(2 * self.ranks)]
        if self.scanned:
            layers = jax.tree.map(lambda *each: np.stack(each), *layers)
        return {"embed": weight(_VOCABULARY, width, inputs=width), "layers": layers}

    def batch(self, number: int) -> dict[str, np.ndarray]:
        shape = microbatches(self.ranks) * self.shards, 16 * self.parts + 1
        tokens = np.random.default_rng(number).integers(_VOCABULARY, size=shape, dtype=np.int32)
        return {"tokens": tokens[:, :-1], "labels": tokens[:, 1:]}

    def loss(self, params: Any, batch: Any) -> jax.Array:
        return self.token_losses(params, batch).mean()

    def token_losses(self, params: Any, batch: Any) -> jax.Array:
        def layer(x: jax.Array, weights: Any) -> tuple[jax.Array, None]:
            if self.mixer != "none":
                x += self._mix(weights, _norm(x))
            return x + self._mlp(weights, _norm(x), batch["tokens"]), None

        x = params["embed"][batch["tokens"]]
        if self.scanned:
            x, _ = lax.scan(layer, x, params["layers"])
        else:
            for weights in params["layers"]:
                x, _ = layer(x, weights)
        logits = _norm(x) @ params["embed"].T
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"])

    def _mix(self, weights: Any, x: jax.Array) -> jax.Array:
        if self.mixer == "window":  # On a split sequence, this needs a halo of two tokens.
            padded = jnp.pad(x, ((0, 0), (2, 0), (0, 0)))
            return padded[:, 1:-1] / 4 - padded[:, :-2] / 8
        q, k, v = (jnp.einsum("btw,whf->bthf", x, weights[name]) for name in "qkv")
        kernel: Any = "cudnn" if self.mixer == "cudnn" else "xla"
        heads = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=kernel)
        return jnp.einsum("bthf,hfw->btw", heads, weights["out"])

    def _mlp(self, weights: Any, x: jax.Array, tokens: jax.Array) -> jax.Array:
        up, down = weights["up"], weights["down"]
        if self.experts == "none":
            return jax.nn.gelu(x @ up) @ down
        # A token's number picks its expert, since rounding could change a router's choice.
        chosen, rows = tokens.ravel() % len(up), x.reshape(tokens.size, -1)
        if self.experts == "dense":
            by_each = jax.nn.gelu(rows @ up) @ down
            return by_each[chosen, jnp.arange(len(rows))].reshape(x.shape)
        order, counts = jnp.argsort(chosen), jnp.bincount(chosen, length=len(up))
        hidden = jax.nn.gelu(lax.ragged_dot(rows[order], up, counts))
        results = lax.ragged_dot(hidden, down, counts)
        return jnp.zeros_like(rows).at[order].add(results).reshape(x.shape)


def _norm(x: jax.Array) -> jax.Array:
    return x * lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6)
