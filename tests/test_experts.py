"""Dropless experts: `ragged_dot` with weights that are split by expert."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import check, check_gradient, normal
from jax import lax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import jaxpipe as jp

EXPERTS = 4
BY_EXPERT = jp.rules({"/(gate|up|down)$": P("expert")})
WITH_MODEL = jp.rules({"/(gate|up)$": P("expert", None, "model"), "/down$": P("expert", "model")})


def layers(count, width=8, hidden=12):
    def layer(seed):
        shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
        each = enumerate(shapes.items())
        return {name: normal(seed + i, EXPERTS, *shape, scale=0.3) for i, (name, shape) in each}

    return [layer(10 * i) for i in range(count)]


def experts(layer, x, chosen):
    order, sizes = jnp.argsort(chosen), jnp.bincount(chosen, length=EXPERTS)
    gate, up = (lax.ragged_dot(x[order], layer[name], sizes) for name in ("gate", "up"))
    # The cosine is not 0 in the rows of other devices' experts.
    y = lax.ragged_dot(jnp.cos(gate) * jax.nn.relu(up), layer["down"], sizes)
    return x + y[jnp.argsort(order)]


def loss_fn(params, batch):
    x = batch["x"]
    for i, layer in enumerate(params):
        x = experts(layer, jp.boundary(x) if i else x, (batch["chosen"] + i) % EXPERTS)
    return jnp.mean(x**2)


def batch(rows, width=8):
    chosen = np.random.default_rng(0).choice(EXPERTS, rows, p=[0.6, 0, 0.3, 0.1])
    return {"x": normal(1, rows, width), "chosen": chosen.astype("int32")}


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("mesh", "weights", "rows"),
    [
        ({"pipe": 2, "expert": 4}, BY_EXPERT, P("expert")),
        ({"pipe": 2, "expert": 2, "model": 2}, WITH_MODEL, P("expert")),
        ({"data": 3, "expert": 2}, BY_EXPERT, P(("data", "expert"))),
        ({"data": 4}, None, P("data")),
    ],
    ids=["pipeline", "model", "data", "whole weights"],
)
def test_gradients_match_one_device(mesh, weights, rows):
    args = jp.make_mesh(**mesh), layers(2 if "pipe" in mesh else 1), batch(24)
    check_gradient(loss_fn, *args, microbatches=2, in_specs=(weights, rows))


def numbers(summed, batched, ragged, groups=()):
    return lax.RaggedDotDimensionNumbers((summed, batched), [ragged], list(groups))


NONE = (), ()
# Some rows come after the last group.
SIZES, NESTED = np.int32([3, 0, 1, 2]), np.int32([[3, 0, 1, 2], [0, 7, 0, 1]])
MODES = {
    "rows": (numbers(([1], [1]), NONE, 0, [0]), (8, 6), (4, 6, 2), SIZES, P("e")),
    "late groups": (numbers(([0], [0]), NONE, 1, [1]), (6, 8), (6, 4, 2), SIZES, P(None, "e")),
    "leading rows": (numbers(([2], [1]), NONE, 1, [0]), (2, 8, 6), (4, 6, 2), NESTED, P("e")),
    "terms": (numbers(([0], [0]), NONE, 0), (8, 6), (8, 2), SIZES, P()),
    "batched terms": (numbers(([1], [1]), ([0], [0]), 1), (2, 8, 6), (2, 8, 2), NESTED, P()),
    "batch": (numbers(([2], [1]), ([0], [0]), 0), (4, 3, 6), (4, 6, 2), np.int32([1, 3]), P("e")),
}


@pytest.mark.parametrize("mode", MODES)
def test_every_mode_leaves_its_weights_in_place(mode):
    dims, left, right, sizes, spec = MODES[mode]

    def product(w, sizes, x):
        y = lax.ragged_dot_general(x, w, sizes, dims)
        return jp.shard(y, P("e")) if "terms" in mode else jnp.cos(y)

    args = normal(0, *right), sizes, normal(1, *left)
    step, _ = check(product, jp.make_mesh(d=2, e=2), *args, in_specs=(spec, P(), P("d")))
    assert not step.plan(*args).moved


def planned(mesh, weights, rows, fn=loss_fn):
    optimizer = optax.sgd(0.1)
    mesh = AbstractMesh(tuple(mesh.values()), tuple(mesh))

    @jp.parallelize(mesh, in_specs=(weights, rows), hardware="h100")
    def step(params, batch):
        grads = jp.value_and_grad(fn, microbatches=2)(params, batch)[1]
        return optax.apply_updates(params, optimizer.update(grads, optimizer.init(params))[0])

    shapes = {"gate": (4096, 14336), "up": (4096, 14336), "down": (14336, 4096)}
    layer = {name: jax.ShapeDtypeStruct((EXPERTS, *x), "float32") for name, x in shapes.items()}
    x, chosen = jax.ShapeDtypeStruct((2**16, 4096), "float32"), np.zeros(2**16, "int32")
    return step.plan([layer, layer], {"x": x, "chosen": chosen})


@pytest.mark.parametrize(
    ("mesh", "weights", "fn"),
    [
        ({"pipe": 2, "expert": 4}, BY_EXPERT, loss_fn),
        ({"pipe": 2, "expert": 4}, BY_EXPERT, jax.checkpoint(loss_fn)),
        ({"pipe": 2, "expert": 4, "model": 2}, WITH_MODEL, loss_fn),
    ],
    ids=["stashed", "checkpointed", "model"],
)
def test_neither_weights_nor_hidden_activations_travel(mesh, weights, fn):
    plan = planned(mesh, weights, P("expert"), fn)
    assert not [each for each in plan.collectives if {14336, 7168} & set(each.shape)]


@pytest.mark.parametrize(
    ("mesh", "weights"),
    [({"expert": 4}, BY_EXPERT), ({"data": 2, "expert": 2}, BY_EXPERT), ({"data": 4}, None)],
)
def test_the_plan_counts_only_a_devices_own_rows(mesh, weights):
    alone = planned({"expert": 1}, None, None).time["compute"]
    assert planned(mesh, weights, P(tuple(mesh))).time["compute"] < 0.35 * alone
