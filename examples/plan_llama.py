"""Plan a 70-billion-parameter Llama on 1,024 chips, without any, and compare the schedules."""

import argparse
import sys
import time

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import jaxpipe as jp

LAYERS, WIDTH, HEADS, KV_HEADS, MLP, VOCABULARY = 80, 8192, 64, 8, 28672, 128256
HEAD = WIDTH // HEADS
ROWS, CONTEXT, MICROBATCHES = 512, 4096, 64

MESH = AbstractMesh((16, 8, 8), ("pipe", "data", "model"))
SPECS = jp.rules(
    {
        r"/(q|k|v|gate|up)$": P(None, None, "model"),
        r"/(out|down)$": P(None, "model", None),
        r"embed$": P("model", None),
        r"head$": P(None, "model"),
    }
)
SCHEDULES = "eager_1f1b", "1f1b", "zb_h1", "interleaved"


def abstract_params(layers=LAYERS, width=WIDTH, mlp=MLP):
    def weight(*shape):
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    stack = {
        "attention_norm": weight(layers, width),
        "q": weight(layers, width, width),
        "k": weight(layers, width, KV_HEADS * HEAD),
        "v": weight(layers, width, KV_HEADS * HEAD),
        "out": weight(layers, width, width),
        "mlp_norm": weight(layers, width),
        "gate": weight(layers, width, mlp),
        "up": weight(layers, width, mlp),
        "down": weight(layers, mlp, width),
    }
    ends = {"embed": weight(VOCABULARY, width), "head": weight(width, VOCABULARY)}
    return {"layers": stack, "norm": weight(width), **ends}


def rms_norm(x, scale):
    wide = x.astype(jnp.float32)
    normed = wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-5)
    return normed.astype(x.dtype) * scale


def rotary(x):
    angles = jnp.arange(x.shape[1])[:, None, None] * 5e5 ** -(jnp.arange(0, HEAD, 2) / HEAD)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)


def attention(q, k, v):
    groups = q.reshape(*k.shape[:3], -1, HEAD)
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", groups, k).astype(jnp.float32) * HEAD**-0.5
    weights = jax.nn.softmax(jnp.where(jnp.tri(q.shape[1], dtype=bool), scores, -jnp.inf))
    return jnp.einsum("bhgqk,bkhd->bqhgd", weights.astype(v.dtype), v)


# On a cluster this would be a flash attention kernel, which a laptop can't trace.
fused_attention = jp.as_kernel(attention, flops=0.5)


def block(x, layer):
    h = rms_norm(x, layer["attention_norm"])
    q, k, v = ((h @ layer[name]).reshape(*x.shape[:2], -1, HEAD) for name in "qkv")
    x += fused_attention(rotary(q), rotary(k), v).reshape(x.shape) @ layer["out"]
    h = rms_norm(x, layer["mlp_norm"])
    return x + (jax.nn.silu(h @ layer["gate"]) * (h @ layer["up"])) @ layer["down"], None


def loss_fn(params, tokens):
    params = optax.tree.cast(params, jnp.bfloat16)
    x, _ = jax.lax.scan(block, params["embed"][tokens[:, :-1]], params["layers"])
    logits = (rms_norm(x, params["norm"]) @ params["head"]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def plan(schedule, hardware="h100", fsdp=None, context=CONTEXT):
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1.5e-4))
    layout = {"in_specs": (SPECS, None, P("data")), "zero_axis": "data"}
    layout |= {"fsdp_axis": "data", "fsdp_gather": fsdp} if fsdp else {}

    @jp.parallelize(MESH, **layout, schedule=schedule, hardware=hardware, donate_argnums=(0, 1))
    def train_step(params, opt_state, tokens):
        loss, grads = jp.value_and_grad(loss_fn, microbatches=MICROBATCHES)(params, tokens)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss

    params, tokens = abstract_params(), jax.ShapeDtypeStruct((ROWS, context + 1), jnp.int32)
    return train_step.plan(params, jax.eval_shape(optimizer.init, params), tokens)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("schedules", nargs="*", default=SCHEDULES, help="default: %(default)s")
    parser.add_argument("--hardware", default="h100", help="a chip's name (default: %(default)s)")
    parser.add_argument("--fsdp", choices=["auto", "step", "job"], help="split the weights too")
    flags = parser.parse_args()
    try:
        plans = {name: plan(name, flags.hardware, flags.fsdp) for name in flags.schedules}
    except jp.JaxpipeError as error:
        sys.exit(str(error))
    fastest = min(plans.values(), key=lambda plan: plan.seconds)
    print(fastest, end="\n\n")

    row = "{:<16}{:>8}{:>9}{:>8}{:>8}{:>11}{:>10}{:>11}".format
    print(row("schedule", "chunks", "seconds", "MFU", "busy", "stash GiB", "peak GiB", "moved GiB"))
    for schedule, each in plans.items():
        [loop], moved = each.loops, sum(transfer.sent for transfer in each.moved)
        speed = f"{each.seconds:.2f}", f"{each.mfu:.1%}", f"{loop.efficiency:.1%}"
        sizes = (f"{n / 2**30:.1f}" for n in (each.memory.stash, each.memory.total, moved))
        chunks = sum(not chunk.spans for chunk in each.ranks[0].chunks)
        print(row(schedule, chunks, *speed, *sizes))
    print(f"\nThat took {time.process_time():.0f} s of CPU time.")


if __name__ == "__main__":
    main()
