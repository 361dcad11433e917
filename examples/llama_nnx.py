"""A Llama-style model in Flax NNX, with scanned layers and dropout, on pipe x data x model."""

import common
import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import PartitionSpec as P

import jaxpipe as jp

LAYERS, WIDTH, HEADS, KV_HEADS, VOCABULARY = 4, 32, 4, 2, 128
HEAD_WIDTH = WIDTH // HEADS


def rotary(x):
    half = HEAD_WIDTH // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 10_000 ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


class Block(nnx.Module):
    def __init__(self, rngs):
        def linear(inputs, outputs):
            return nnx.Linear(inputs, outputs, use_bias=False, rngs=rngs)

        self.attention_norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.q = linear(WIDTH, WIDTH)
        self.k = linear(WIDTH, KV_HEADS * HEAD_WIDTH)
        self.v = linear(WIDTH, KV_HEADS * HEAD_WIDTH)
        self.out = linear(WIDTH, WIDTH)
        self.mlp_norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.gate = linear(WIDTH, 3 * WIDTH)
        self.up = linear(WIDTH, 3 * WIDTH)
        self.down = linear(3 * WIDTH, WIDTH)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        h = self.attention_norm(x)
        q, k, v = (f(h).reshape(*x.shape[:2], -1, HEAD_WIDTH) for f in (self.q, self.k, self.v))
        h = jax.nn.dot_product_attention(rotary(q), rotary(k), v, is_causal=True)
        x += self.dropout(self.out(h.reshape(x.shape)))
        h = self.mlp_norm(x)
        return x + self.dropout(self.down(nnx.silu(self.gate(h)) * self.up(h)))


class Llama(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.layers = nnx.vmap(Block)(rngs.split(LAYERS))
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.head = nnx.Linear(WIDTH, VOCABULARY, use_bias=False, rngs=rngs)

    def __call__(self, tokens):
        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        def apply_layers(x, layer):
            return layer(x)

        return self.head(self.norm(apply_layers(self.embed(tokens), self.layers)))


def build(mesh):
    """The train step and its arguments."""
    graph, params, rng_state = nnx.split(Llama(nnx.Rngs(0)), nnx.Param, nnx.RngState)
    optimizer = optax.sgd(0.1, momentum=0.9)
    specs = jp.rules(
        {
            r"/(q|k|v|gate|up)/kernel": P(None, None, "model"),
            r"/(out|down)/kernel": P(None, "model", None),
            r"embed/embedding": P("model", None),
            r"head/kernel": P(None, "model"),
        }
    )

    def loss_fn(params, tokens, rng_state):
        model = nnx.merge(graph, params, rng_state, copy=True)
        logits = model(tokens[:, :-1])
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()
        return loss, nnx.state(model, nnx.RngCount)

    @jp.parallelize(mesh, in_specs=(specs, None, None, P("data")))
    def train_step(params, opt_state, rng_state, tokens):
        # Dropout differs by micro-batch through `rng_argnums`, and by step through the counts.
        (loss, counts), grads = jp.value_and_grad(
            loss_fn, microbatches=4, has_aux=True, rng_argnums=2, reduce="last"
        )(params, tokens, rng_state)
        updates, opt_state = optimizer.update(grads, opt_state)
        params = optax.apply_updates(params, updates)
        return params, opt_state, nnx.merge_state(rng_state, counts), loss

    tokens = jax.random.randint(jax.random.key(1), (16, 17), 0, VOCABULARY)
    return train_step, (params, optimizer.init(params), rng_state, tokens)


if __name__ == "__main__":
    common.check(*build(common.fit_mesh(pipe=2, data=2, model=2)))
