"""Llama 3 8B with 131,072 tokens in a row, split over a sequence axis, planned for 64 H100s.

The model is written for one device. Each device keeps its own queries, and gathers the keys and the
values. To shift the logits and the labels by a token, neighbours exchange one label.
A small version of the same step then trains, and is compared with one device.
"""

import sys
from dataclasses import dataclass

import common
import jax
import jax.numpy as jnp
import optax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P
from plan_llama import HEAD, SPECS, attention, rms_norm, rotary

import jaxpipe as jp


@dataclass(frozen=True)
class Config:
    layers: int = 32
    width: int = 4096
    heads: int = 32
    kv_heads: int = 8
    mlp: int = 14336
    vocabulary: int = 128256
    rows: int = 16
    context: int = 131072
    dtype: str = "bfloat16"


CLUSTER = AbstractMesh((2, 8, 4), ("pipe", "seq", "model"))
SMALL = Config(2, 16, 4, 2, 32, vocabulary=61, rows=4, context=32, dtype="float32")

# This stands in for a flash attention kernel. A causal one skips half of the scores, but hardly any
# on the device with the last tokens, and the others wait for that one.
fused_attention = jp.as_kernel(attention)


def init_params(key, config):
    keys, width = iter(jax.random.split(key, 9)), config.width

    def weight(*shape):
        return jax.random.normal(next(keys), shape) / shape[-2] ** 0.5

    queries, pairs, mlp = config.heads * HEAD, config.kv_heads * HEAD, config.mlp
    inputs = {"q": queries, "k": pairs, "v": pairs, "gate": mlp, "up": mlp}
    layers = {name: weight(config.layers, width, n) for name, n in inputs.items()}
    layers |= {
        name: weight(config.layers, n, width) for name, n in [("out", queries), ("down", mlp)]
    }
    layers |= {name: jnp.ones((config.layers, width)) for name in ("attention_norm", "mlp_norm")}
    ends = {"embed": weight(config.vocabulary, width), "head": weight(width, config.vocabulary)}
    return {"layers": layers, "norm": jnp.ones(width), **ends}


def block(x, layer):
    h = rms_norm(x, layer["attention_norm"])
    q, k, v = ((h @ layer[name]).reshape(*x.shape[:2], -1, HEAD) for name in "qkv")
    x += fused_attention(rotary(q), rotary(k), v).reshape(*x.shape[:2], -1) @ layer["out"]
    h = rms_norm(x, layer["mlp_norm"])
    return x + (jax.nn.silu(h @ layer["gate"]) * (h @ layer["up"])) @ layer["down"], None


def build(mesh, config, optimizer, **options):
    """The train step. Its optimizer's state is split over the sequence axis too."""

    def loss_fn(params, tokens):
        params = optax.tree.cast(params, config.dtype)
        x, _ = jax.lax.scan(block, params["embed"][tokens], params["layers"])
        logits = (rms_norm(x, params["norm"]) @ params["head"]).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:]).mean()

    @jp.parallelize(mesh, in_specs=(SPECS, None, P(None, "seq")), zero_axis="seq", **options)
    def train_step(params, opt_state, tokens):
        loss, grads = jp.value_and_grad(loss_fn, microbatches=config.rows)(params, tokens)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss

    return train_step


def plan():
    config, optimizer = Config(), optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-5))
    params = jax.eval_shape(lambda: init_params(jax.random.key(0), config))
    tokens = jax.ShapeDtypeStruct((config.rows, config.context), jnp.int32)
    step = build(CLUSTER, config, optimizer, hardware="h100", donate_argnums=(0, 1))
    return step.plan(params, jax.eval_shape(optimizer.init, params), tokens)


def check(mesh):
    optimizer, params = optax.sgd(0.1, momentum=0.9), init_params(jax.random.key(0), SMALL)
    tokens = jax.random.randint(jax.random.key(1), (SMALL.rows, SMALL.context), 0, SMALL.vocabulary)
    common.check(build(mesh, SMALL, optimizer), (params, optimizer.init(params), tokens))


def main():
    mesh = common.fit_mesh(pipe=2, seq=2, model=2)
    common.say(f"{(full := plan())}\n")
    if not full.fits:
        sys.exit("The step doesn't fit in an H100's memory.")
    check(mesh)


if __name__ == "__main__":
    main()
