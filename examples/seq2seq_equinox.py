"""An encoder-decoder in Equinox, with padded targets, on pipe x data x model.

Every decoder layer reads the encoder's output, and both halves read one embedding.
"""

import common
import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P

import jaxpipe as jp

LAYERS, WIDTH, HEADS, LENGTH, VOCABULARY, PAD = 2, 32, 4, 12, 64, 0


class Attention(eqx.Module):
    norm: eqx.nn.LayerNorm
    heads: eqx.nn.MultiheadAttention

    def __init__(self, key):
        self.norm = eqx.nn.LayerNorm(WIDTH)
        self.heads = eqx.nn.MultiheadAttention(HEADS, WIDTH, key=key)

    def __call__(self, x, memory=None, mask=None):
        h = jax.vmap(self.norm)(x)
        memory = h if memory is None else memory
        return x + self.heads(h, memory, memory, mask)


class Layer(eqx.Module):
    attention: Attention
    cross_attention: Attention | None
    norm: eqx.nn.LayerNorm
    mlp: eqx.nn.MLP

    def __init__(self, key, *, cross):
        keys = jax.random.split(key, 3)
        self.attention = Attention(keys[0])
        self.cross_attention = Attention(keys[1]) if cross else None
        self.norm = eqx.nn.LayerNorm(WIDTH)
        self.mlp = eqx.nn.MLP(WIDTH, WIDTH, 4 * WIDTH, 1, jax.nn.gelu, key=keys[2])

    def __call__(self, x, memory=None, mask=None):
        x = self.attention(x, mask=mask)
        if self.cross_attention is not None:
            x = self.cross_attention(x, memory)
        return x + jax.vmap(self.mlp)(jax.vmap(self.norm)(x))


class Seq2Seq(eqx.Module):
    embed: eqx.nn.Embedding
    position: jax.Array
    encoder: list[Layer]
    decoder: list[Layer]
    head: eqx.nn.Linear

    def __init__(self, key):
        keys = iter(jax.random.split(key, 2 * LAYERS + 3))
        self.embed = eqx.nn.Embedding(VOCABULARY, WIDTH, key=next(keys))
        self.position = jax.random.normal(next(keys), (LENGTH, WIDTH))
        self.encoder = [Layer(next(keys), cross=False) for _ in range(LAYERS)]
        self.decoder = [Layer(next(keys), cross=True) for _ in range(LAYERS)]
        self.head = eqx.nn.Linear(WIDTH, VOCABULARY, key=next(keys))

    def __call__(self, source, target):
        memory = jax.vmap(self.embed)(source) + self.position[: len(source)]
        for layer in self.encoder:
            memory = layer(memory)
        x = jax.vmap(self.embed)(target) + self.position[: len(target)]
        for layer in self.decoder:
            x = layer(x, memory, mask=jnp.tri(len(target), dtype=bool))
        return jax.vmap(self.head)(x)


def build(mesh):
    """The train step and its arguments."""
    model_key, source_key, length_key = jax.random.split(jax.random.key(0), 3)
    params, static = eqx.partition(Seq2Seq(model_key), eqx.is_inexact_array)
    optimizer = optax.sgd(0.1, momentum=0.9)
    # Equinox stores a weight as (outputs, inputs).
    specs = jp.rules(
        {
            r"/((query|key|value)_proj|mlp/layers/0)/weight": P("model", None),
            r"/(output_proj|mlp/layers/1)/weight": P(None, "model"),
        }
    )

    def loss_fn(params, batch):
        inputs, labels = batch["target"][:, :-1], batch["target"][:, 1:]
        logits = jax.vmap(eqx.combine(params, static))(batch["source"], inputs)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return losses.mean(where=labels != PAD)

    def label_count(batch):
        return jnp.sum(batch["target"][:, 1:] != PAD)

    @jp.parallelize(mesh, in_specs=(specs, None, P("data")), chunks=2)
    def train_step(params, opt_state, batch):
        # With `weight`, the loss is the mean over the batch's labels, however they are spread.
        loss, grads = jp.value_and_grad(loss_fn, microbatches=4, weight=label_count)(params, batch)
        updates, opt_state = optimizer.update(grads, opt_state)
        return eqx.apply_updates(params, updates), opt_state, loss

    # The task is to write the end of the source backwards.
    source = jax.random.randint(source_key, (16, LENGTH), 1, VOCABULARY)
    lengths = jax.random.randint(length_key, (16, 1), 2, LENGTH + 1)
    target = jnp.where(jnp.arange(LENGTH) < lengths, source[:, ::-1], PAD)
    return train_step, (params, optimizer.init(params), {"source": source, "target": target})


if __name__ == "__main__":
    common.check(*build(common.fit_mesh(pipe=2, data=2, model=2)))
