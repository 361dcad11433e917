"""A Mixtral with dropless experts inside a pipeline.

It plans the 8x7B model on 64 H100s, without any, and then checks a small one against one device.
Tokens are sorted by expert and multiplied by `ragged_dot`, so no expert has a capacity.
"""

import argparse
from functools import partial
from typing import NamedTuple

import common
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import jaxpipe as jp


class Config(NamedTuple):
    layers: int
    width: int
    heads: int
    kv_heads: int
    hidden: int
    vocabulary: int
    dtype: str
    experts: int = 8
    choices: int = 2


MIXTRAL = Config(32, 4096, 32, 8, 14336, 32000, "bfloat16")
SMALL = Config(4, 16, 4, 2, 24, 64, "float32")

# The axis that splits the experts also splits the batch, for attention and the model's ends.
SPECS = jp.rules({r"/(gate|up|down)$": P(None, "expert")}), None, P("expert")


def init_params(config, key):
    width, keys = config.width, iter(jax.random.split(key, 10))
    kv = width // config.heads * config.kv_heads

    def weight(*shape):
        return jax.random.normal(next(keys), shape) / shape[-2] ** 0.5

    per_layer = partial(weight, config.layers)
    layers = {
        "attention_norm": jnp.ones((config.layers, width)),
        "q": per_layer(width, width),
        "k": per_layer(width, kv),
        "v": per_layer(width, kv),
        "out": per_layer(width, width),
        "experts_norm": jnp.ones((config.layers, width)),
        "router": per_layer(width, config.experts),
        "gate": per_layer(config.experts, width, config.hidden),
        "up": per_layer(config.experts, width, config.hidden),
        "down": per_layer(config.experts, config.hidden, width),
    }
    ends = {"embed": weight(config.vocabulary, width), "head": weight(width, config.vocabulary)}
    return {"layers": layers, "norm": jnp.ones(width), **ends}


def rms_norm(x, scale):
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-5)).astype(x.dtype) * scale


def rotary(x):
    head = x.shape[-1]
    angles = jnp.arange(x.shape[1])[:, None, None] * 1e6 ** -(jnp.arange(0, head, 2) / head)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)


# On a cluster this would be a flash attention kernel, which a laptop can't trace.
attention = jp.as_kernel(partial(jax.nn.dot_product_attention, is_causal=True), flops=0.5)


def experts(config, layer, x):
    """The output for the tokens `x`, and the loss that keeps the experts' loads even."""
    logits = (x @ layer["router"]).astype(jnp.float32)
    best, chosen = lax.top_k(logits, config.choices)
    order = jnp.argsort(chosen.ravel())
    sizes = jnp.bincount(chosen.ravel(), length=config.experts)

    rows = x[order // config.choices]
    gate, up = (lax.ragged_dot(rows, layer[name], sizes) for name in ("gate", "up"))
    rows = lax.ragged_dot(jax.nn.silu(gate) * up, layer["down"], sizes)
    rows *= jax.nn.softmax(best).astype(x.dtype).ravel()[order, None]
    y = jnp.zeros_like(x).at[order // config.choices].add(rows)

    return y, config.experts * jnp.sum(sizes / chosen.size * jax.nn.softmax(logits).mean(0))


def block(config, x, layer):
    h, head = rms_norm(x, layer["attention_norm"]), config.width // config.heads
    q, k, v = ((h @ layer[name]).reshape(*x.shape[:2], -1, head) for name in "qkv")
    x += attention(rotary(q), rotary(k), v).reshape(x.shape) @ layer["out"]
    h = rms_norm(x, layer["experts_norm"])
    y, balance = experts(config, layer, h.reshape(-1, config.width))
    return x + y.reshape(x.shape), balance


def loss_fn(config, params, tokens):
    params = optax.tree.cast(params, config.dtype)
    # A device has room for every token of a micro-batch, since all might choose its expert. That
    # is too much to keep for the backward pass, so each layer is computed again.
    layer = jax.checkpoint(partial(block, config))
    x, balances = lax.scan(layer, params["embed"][tokens[:, :-1]], params["layers"])
    logits = (rms_norm(x, params["norm"]) @ params["head"]).astype(jnp.float32)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
    return losses.mean() + 0.02 * balances.mean()


def make_step(config, mesh, optimizer, microbatches, **options):
    @jp.parallelize(mesh, in_specs=SPECS, zero_axis="expert", **options)
    def train_step(params, opt_state, tokens):
        gradient = jp.value_and_grad(partial(loss_fn, config), microbatches=microbatches)
        loss, grads = gradient(params, tokens)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss

    return train_step


def plan():
    """The 8x7B model, with 512 rows of 4,096 tokens in a step."""
    mesh = AbstractMesh((8, 8), ("pipe", "expert"))
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1.5e-4))
    step = make_step(MIXTRAL, mesh, optimizer, 64, hardware="h100", donate_argnums=(0, 1))
    params = jax.eval_shape(partial(init_params, MIXTRAL), jax.random.key(0))
    tokens = jax.ShapeDtypeStruct((512, 4097), jnp.int32)
    return step.plan(params, jax.eval_shape(optimizer.init, params), tokens)


def build(mesh):
    """The small model's train step and its arguments."""
    optimizer = optax.sgd(0.1, momentum=0.9)
    params = init_params(SMALL, jax.random.key(0))
    tokens = jax.random.randint(jax.random.key(1), (16, 9), 0, SMALL.vocabulary)
    return make_step(SMALL, mesh, optimizer, 4), (params, optimizer.init(params), tokens)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    small_mesh = common.fit_mesh(pipe=2, expert=4)
    print(plan(), end="\n\n")
    common.check(*build(small_mesh))
