"""Steps written for NNX, Equinox and Linen equal `jax.jit`'s, with only the decorator added."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState
from helpers import check_training, flax_nnx, normal, regression, tokens
from jax.sharding import PartitionSpec as P
from ported import assert_pipelined

import jaxpipe as jp

SGD = optax.sgd(0.1, momentum=0.9)
FP8_STATE = "_overwrite_with_gradient"


def train(fn, state, batch, *, layers, specs=None):
    """The results of three steps, which must be pipelined and equal `jax.jit`'s."""
    mesh = jp.make_mesh(pipe=2, data=2, model=2 if specs else 1)
    in_specs = specs and jp.rules(specs), *[None] * (len(state) - 1), P("data")
    step, results = check_training(fn, mesh, state, batch, microbatches=4, in_specs=in_specs)
    assert_pipelined(step.plan(*results[: len(state)], batch), layers)
    return results


def test_nnx_with_an_optimizer_and_rngs():
    nnx = flax_nnx()

    class Block(nnx.Module):
        def __init__(self, rngs):
            self.linear = nnx.Linear(8, 8, rngs=rngs)
            self.with_own_stream = nnx.Dropout(0.2, rngs=rngs)
            self.with_given_stream = nnx.Dropout(0.2)

        def __call__(self, x, rngs):
            x = self.with_given_stream(x, rngs=rngs)
            return self.with_own_stream(jnp.tanh(self.linear(x)))

    def step(model, optimizer, rngs, batch):
        def loss_fn(model, rngs):
            return jnp.mean((model(batch["x"], rngs=rngs) - batch["y"]) ** 2)

        loss, grads = nnx.value_and_grad(loss_fn)(model, rngs)
        optimizer.update(model, grads)
        return model, optimizer, rngs, loss, grads

    model = nnx.Sequential(*(Block(nnx.Rngs(i)) for i in range(2)))
    state = model, nnx.Optimizer(model, SGD, wrt=nnx.Param), nnx.Rngs(dropout=2)
    model, optimizer, rngs, *_ = train(step, state, regression(16), layers="linear/")
    assert optimizer.step[...] == model.layers[1].with_own_stream.rngs.count[...] == 3
    assert rngs.dropout.count[...] == 6


def test_equinox_with_a_key_and_a_result_for_each_row():
    first, second = (eqx.nn.MLP(8, 8, 16, 1, key=jax.random.key(i)) for i in range(2))
    model = eqx.nn.Sequential([first, eqx.nn.Dropout(0.2), second])
    params, static = eqx.partition(model, eqx.is_array)

    @eqx.filter_value_and_grad(has_aux=True)
    def loss_fn(model, batch, key):
        keys = jax.random.split(key, len(batch["x"]))
        predicted = jax.vmap(lambda x, key: model(x, key=key))(batch["x"], keys)
        errors = jnp.sum((predicted - batch["y"]) ** 2, -1)
        return errors.mean(), errors

    def step(params, opt_state, key, batch):
        key, dropout_key = jax.random.split(key)
        (loss, errors), grads = loss_fn(eqx.combine(params, static), batch, dropout_key)
        updates, opt_state = SGD.update(grads, opt_state)
        return eqx.apply_updates(params, updates), opt_state, key, loss, errors, grads

    state = params, SGD.init(params), jax.random.key(2)
    specs = {r"layers/\d/layers/0/weight": P("model", None)}
    train(step, state, regression(16), layers="layers/", specs=specs)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        h = nn.gelu(nn.Dense(16, name="up")(nn.LayerNorm()(x)))
        return x + nn.Dropout(0.2, deterministic=False)(nn.Dense(8, name="down")(h)), None


class Decoder(nn.Module):
    @nn.compact
    def __call__(self, ids):
        embed = nn.Embed(16, 8)
        layers = nn.scan(
            nn.remat(Block),
            length=4,
            variable_axes={"params": 0},
            split_rngs={"params": True, "dropout": True},
        )
        return embed.attend(layers(name="layers")(embed(ids), None)[0])


def test_linen_with_scan_remat_dropout_a_tied_head_and_a_masked_mean():
    def step(state, batch):
        rngs = {"dropout": jax.random.fold_in(jax.random.key(1), state.step)}

        def loss_fn(params):
            logits = state.apply_fn({"params": params}, batch["ids"][:, :-1], rngs=rngs)
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["ids"][:, 1:])
            return jnp.sum(losses * batch["mask"]) / jnp.sum(batch["mask"])

        loss, grads = jax.value_and_grad(loss_fn)(state.params)
        return state.apply_gradients(grads=grads), loss, grads

    # The micro-batches have 0, 4, 8 and 12 tokens.
    batch = {"ids": tokens(16), "mask": np.arange(4) < np.arange(16)[:, None] // 4}
    model = Decoder()
    params = jax.jit(model.init)(jax.random.key(0), batch["ids"])["params"]
    state = TrainState.create(apply_fn=model.apply, params=params, tx=SGD)
    specs = {"up/kernel": P(None, None, "model"), "down/kernel": P(None, "model", None)}
    train(step, (state,), batch, layers="layers/", specs=specs)


def test_fp8_state_is_the_whole_batchs():
    def dense():
        return nn.Dense(8, dot_general_cls=nn.Fp8DirectDotGeneralOp)

    def step(state, x):
        loss, grads = jax.value_and_grad(lambda v: jnp.mean(state.apply_fn(v, x) ** 2))(
            state.params
        )
        return state.apply_gradients(grads=grads), loss, grads["params"], grads[FP8_STATE]

    # The largest entry is in neither the first micro-batch nor the last.
    x = normal(0, 16, 8) * np.float32([1, 8, 2, 1]).repeat(4)[:, None]
    model = nn.Sequential([dense(), jnp.tanh, dense()])
    variables = jax.jit(model.init)(jax.random.key(0), x)
    state = TrainState.create(apply_fn=model.apply, params=variables, tx=SGD)
    state, *_ = train(step, (state,), x, layers="kernel")
    [first] = state.params[FP8_STATE]["layers_0"].values()
    assert np.count_nonzero(first["input_amax_history"] == np.abs(x).max()) == 3
