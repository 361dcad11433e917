"""`remat` acts on each layer, with or without a pipeline."""

import jax
import jax.numpy as jnp
import pytest
from helpers import check, normal
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import jaxpipe as jp

LAYERS = 8
NAMED = jax.checkpoint_policies.save_only_these_names("up")
PRODUCTS = jax.checkpoint_policies.dots_saveable


def layer(x, p):
    return x + jnp.sin(jnp.sin(checkpoint_name(x @ p["up"], "up")) @ p["down"]), None


def loss_fn(params, x):
    x = x @ params["embed"]
    if isinstance(params["layers"], list):
        for p in params["layers"]:
            x, _ = layer(x, p)
    else:
        x, _ = jax.lax.scan(layer, x, params["layers"])
    return jnp.mean(jnp.sin(x @ params["head"]))


def weights(listed, width=8):
    up, down = normal(0, LAYERS, width, 4 * width), normal(1, LAYERS, 4 * width, width)
    layers = {"up": up / width, "down": down / width}
    if listed:
        layers = [{name: stack[i] for name, stack in layers.items()} for i in range(LAYERS)]
    return {"embed": normal(2, width, width), "layers": layers, "head": normal(3, width, 4)}


def gradient(form):
    """The step, and its options."""
    if form == "traced":
        return jp.value_and_grad(loss_fn, microbatches=2), {}
    return jax.value_and_grad(loss_fn), {"microbatches": 2 if form == "plain" else None}


def products(plan, after="differentiate"):
    """How many matmuls one micro-batch takes."""

    def count(program):
        return sum(
            (op.name == "dot_general") + getattr(op, "length", 1) * sum(map(count, op.bodies))
            for op in program.ops
        )

    return count(plan._passes[after])


FORMS = [(1, "no loop"), (1, "plain"), (1, "traced"), (2, "plain"), (2, "traced")]


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize(("ranks", "form"), FORMS)
def test_results_are_those_of_one_device(ranks, form, listed):
    fn, options = gradient(form)
    mesh, args = jp.make_mesh(pipe=ranks, data=2), (weights(listed), normal(4, 8, 8))
    check(fn, mesh, *args, in_specs=(None, P("data")), remat=NAMED, **options)


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize(("ranks", "form"), FORMS)
def test_each_layer_repeats_the_products_that_are_not_saved(ranks, form, listed):
    def plan(remat):
        fn, options = gradient(form)
        step = jp.parallelize(AbstractMesh((ranks,), ("pipe",)), remat=remat, **options)(fn)
        return step.plan(weights(listed), normal(4, 8, 8))

    # Forward and backward, but for the gradient of the batch. The head never runs twice.
    once = 3 * (2 * LAYERS + 2) - 1
    assert products(plan(False)) == products(plan(PRODUCTS)) == once
    assert products(plan(NAMED)) == once + LAYERS
    assert products(plan(True)) == once + 2 * LAYERS


@pytest.mark.parametrize("form", ["no loop", "plain", "traced"])
def test_one_rank_holds_the_activations_of_one_layer(form):
    def temporaries(remat):
        fn, options = gradient(form)
        step = jp.parallelize(jp.make_mesh(data=1), remat=remat, **options)(fn)
        compiled = step.lower(weights(listed=False), normal(4, 2048, 8)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporaries(True) < 0.4 * temporaries(False)


def test_frozen_layers_before_a_trained_head_run_once():
    def fn(head, params, x):
        return jax.grad(lambda head: loss_fn(params | {"head": head}, x))(head)

    params = weights(listed=False)
    step = jp.parallelize(AbstractMesh((1,), ("pipe",)), remat=True, microbatches=2)(fn)
    assert products(step.plan(params["head"], params, normal(4, 8, 8))) == 2 * LAYERS + 3
