"""Llamas of real size, each with a batch and a cluster, and their train step in plain JAX.

Attention's own kernel is left out, since cuDNN's can't be compiled without a GPU. An elementwise
product of the queries, keys and values stands in for it, so all four projections remain.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from benchmarks.models import normalize, train_step
from checks.replay.links import NETWORK_BANDWIDTH

OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4))
HEAD_SIZE = 128

_ALL_PRODUCTS = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
_PROJECTIONS = jax.checkpoint_policies.save_only_these_names("q", "k", "v", "out")
_ALL_BUT_UP = jax.checkpoint_policies.save_only_these_names("q", "k", "v", "out", "gate")


def _unchanged(x: Any) -> Any:
    return x


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The defaults are the shape of Llama 3 70B.

    Attributes:
      query_width: That of all query heads together, if it isn't `width`.
      listed: Whether the layers are a Python list, and not stacked and scanned.
      rows: The sequences in a batch, of `length` tokens each.
      network_bandwidth: The bytes a second that each device can send to other nodes.
      fsdp_policy: What each layer saves for its backward pass under `jax.jit`: the most that fits.
        Without one, only jaxpipe is timed.
      sizes: The mesh's axes that jaxpipe's search may not choose.
    """

    layers: int = 80
    width: int = 8192
    hidden: int = 28672
    query_width: int | None = None
    kv_width: int = 1024
    vocabulary: int = 128256
    listed: bool = False
    devices: int
    rows: int
    length: int = 4096
    network_bandwidth: float = NETWORK_BANDWIDTH
    fsdp_policy: Any = _ALL_PRODUCTS
    sizes: Mapping[str, int] = field(default_factory=dict)

    @property
    def flops(self) -> int:
        """Each weight in a product takes 2 operations a token forwards, and 4 backwards."""
        queries = self.query_width or self.width
        layer = self.width * (2 * queries + 2 * self.kv_width + 3 * self.hidden)
        return 6 * self.rows * self.length * (self.layers * layer + self.width * self.vocabulary)

    def arguments(self) -> tuple[Any, Any, jax.ShapeDtypeStruct]:
        """The types of the weights, the optimizer's state and the batch."""

        def weight(*shape: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, jnp.float32)

        width, queries = self.width, self.query_width or self.width
        layer = {
            "norm1": weight(width),
            "q": weight(width, queries),
            "k": weight(width, self.kv_width),
            "v": weight(width, self.kv_width),
            "out": weight(queries, width),
            "norm2": weight(width),
            "gate": weight(width, self.hidden),
            "up": weight(width, self.hidden),
            "down": weight(self.hidden, width),
        }
        stacks = {name: weight(self.layers, *each.shape) for name, each in layer.items()}
        params = {
            "embed": weight(self.vocabulary, width),
            "layers": [layer] * self.layers if self.listed else stacks,
            "norm": weight(width),
            "head": weight(width, self.vocabulary),
        }
        tokens = jax.ShapeDtypeStruct((self.rows, self.length + 1), jnp.int32)
        return params, jax.eval_shape(OPTIMIZER.init, params), tokens

    def step(
        self,
        constrain: Callable[[jax.Array], jax.Array] = _unchanged,
        checkpoint: Callable[[Any], Any] = _unchanged,
    ) -> Any:
        """`constrain` is applied to the activations between blocks, and `checkpoint` to a layer."""

        def layer(x: jax.Array, p: Any) -> tuple[jax.Array, None]:
            x = constrain(x + _attention(p, _norm(constrain(x), p["norm1"])))
            h = _norm(x, p["norm2"])
            gate = checkpoint_name(h @ p["gate"], "gate")
            return x + (jax.nn.silu(gate) * (h @ p["up"])) @ p["down"], None

        def loss(params: Any, tokens: jax.Array) -> jax.Array:
            params = optax.tree.cast(params, jnp.bfloat16)
            x = constrain(params["embed"][tokens[:, :-1]])
            if self.listed:
                for p in params["layers"]:
                    x, _ = checkpoint(layer)(x, p)
            else:
                x, _ = lax.scan(checkpoint(layer), x, params["layers"])
            logits = (_norm(constrain(x), params["norm"]) @ params["head"]).astype(jnp.float32)
            is_next = tokens[:, 1:, None] == jnp.arange(self.vocabulary)
            right = jnp.where(is_next, logits, 0).sum(-1)
            return (jax.nn.logsumexp(logits, -1) - right).mean()

        return train_step(jax.value_and_grad(loss), OPTIMIZER)


WORKLOADS = {
    "8b": Workload(layers=32, width=4096, hidden=14336, devices=64, rows=256),
    "70b": Workload(devices=512, rows=512),
    "maxtext": Workload(vocabulary=32000, devices=64, rows=128, fsdp_policy=_PROJECTIONS),
    "slow-network": Workload(devices=256, rows=256, network_bandwidth=11e9),
    "megatron": Workload(devices=64, rows=128, fsdp_policy=None, sizes={"pipe": 4, "model": 4}),
    "13b": Workload(
        layers=40, width=5120, hidden=13824, kv_width=5120, vocabulary=32000, devices=128, rows=256
    ),
    "27b": Workload(
        layers=46,
        width=4608,
        hidden=36864,
        query_width=4096,
        kv_width=2048,
        vocabulary=256000,
        devices=128,
        rows=256,
        fsdp_policy=_ALL_BUT_UP,
    ),
    "32b": Workload(layers=64, width=5120, hidden=27648, vocabulary=152064, devices=256, rows=256),
}


def _norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    return normalize(x.astype(jnp.float32)).astype(x.dtype) * scale


def _attention(p: Any, x: jax.Array) -> jax.Array:
    rows, length, _ = x.shape

    def heads(name: str) -> jax.Array:
        return checkpoint_name(x @ p[name], name).reshape(rows, length, -1, HEAD_SIZE)

    q, k, v = heads("q"), heads("k"), heads("v")
    mixed = q.reshape(*k.shape[:3], -1, HEAD_SIZE) * (k * v)[:, :, :, None]
    return checkpoint_name(mixed.reshape(rows, length, -1) @ p["out"], "out")
