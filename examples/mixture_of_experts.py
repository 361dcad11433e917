"""A mixture of experts in plain JAX, on pipe x data, with the experts spread over the data axis.

Tokens travel to their experts and back by `all_to_all`. Every layer adds a term to the loss.
"""

import common
import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P

import jaxpipe as jp

LAYERS, WIDTH, VOCABULARY = 4, 32, 64
EXPERTS, CHOICES, CAPACITY = 4, 2, 10  # An expert takes at most CAPACITY tokens from each row.


def init_params(key):
    keys = iter(jax.random.split(key, 3 * LAYERS + 2))

    def weight(*shape):
        return jax.random.normal(next(keys), shape) / shape[-2] ** 0.5

    def layer():
        return {
            "router": weight(WIDTH, EXPERTS),
            "up": weight(EXPERTS, WIDTH, 2 * WIDTH),
            "down": weight(EXPERTS, 2 * WIDTH, WIDTH),
        }

    return {
        "embed": jax.random.normal(next(keys), (VOCABULARY, WIDTH)),
        "layers": [layer() for _ in range(LAYERS)],
        "head": weight(WIDTH, VOCABULARY),
    }


def experts(layer, x):
    """The layer's output and its balance loss. Indices: row, token, expert, slot, width, hidden."""
    gates = jax.nn.softmax(x @ layer["router"])
    _, choices = jax.lax.top_k(gates, CHOICES)
    chosen = jax.nn.one_hot(choices, EXPERTS, dtype=int).sum(axis=2)
    slots = jnp.cumsum(chosen, axis=1) * chosen - 1
    dispatch = jax.nn.one_hot(slots, CAPACITY)  # All zero if the expert is full or wasn't chosen.

    x = jp.shard(jnp.einsum("rtes,rtw->resw", dispatch, x), P("data"))
    x = jp.shard(x, P(None, "data"))  # From split by row to split by expert,
    x = jax.nn.gelu(jnp.einsum("resw,ewh->resh", x, layer["up"]))
    x = jp.shard(jnp.einsum("resh,ehw->resw", x, layer["down"]), P(None, "data"))
    x = jp.shard(x, P("data"))  # and back.

    balance = EXPERTS / CHOICES * jnp.sum(chosen.mean(axis=(0, 1)) * gates.mean(axis=(0, 1)))
    return jnp.einsum("rtes,resw->rtw", dispatch * gates[..., None], x), balance


def loss_fn(params, tokens):
    x, penalty = params["embed"][tokens[:, :-1]], 0.0
    for layer in params["layers"]:
        update, balance = experts(layer, jax.nn.standardize(x))
        x, penalty = x + update, penalty + 0.01 * balance
    logits = jax.nn.standardize(x) @ params["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean() + penalty


def build(mesh):
    """The train step and its arguments."""
    optimizer = optax.sgd(0.1, momentum=0.9)
    specs = jp.rules({r"/(up|down)$": P("data")})

    @jp.parallelize(mesh, in_specs=(specs, None, P("data")))
    def train_step(params, opt_state, tokens):
        loss, grads = jp.value_and_grad(loss_fn, microbatches=4)(params, tokens)
        updates, opt_state = optimizer.update(grads, opt_state)
        return optax.apply_updates(params, updates), opt_state, loss

    params = init_params(jax.random.key(0))
    tokens = jax.random.randint(jax.random.key(1), (16, 17), 0, VOCABULARY)
    return train_step, (params, optimizer.init(params), tokens)


if __name__ == "__main__":
    common.check(*build(common.fit_mesh(pipe=2, data=4)))
