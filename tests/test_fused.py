"""A fused QKV or gate-and-up weight is rearranged once in a step, and not in every block."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import check, normal
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import jaxpipe as jp

LENGTH = 5
CUTS = {
    "split": (48, lambda h: jnp.split(h, 3, -1)),
    "slices": (32, lambda h: (h[..., :16], h[..., 16:24], h[..., 24:])),
    "reshape": (48, lambda h: h.reshape(*h.shape[:2], 3, 4, 4).transpose(2, 0, 1, 3, 4)),
}


def model(cut, stacked=False, extra=lambda h: h):
    width, pieces = CUTS[cut]

    def block(x, p):
        h = extra(x @ p["fused"] + p["bias"])
        q, k, v = (each.reshape(*x.shape[:2], -1, 4) for each in pieces(h))
        return x + jax.nn.dot_product_attention(q, k, v).reshape(*x.shape[:2], -1) @ p["out"], None

    def loss(layers, x):
        if stacked:
            return jnp.mean(jax.lax.scan(jax.checkpoint(block), x, layers)[0] ** 2)
        for p in layers:
            x, _ = block(x, p)
        return jnp.mean(x**2)

    shapes = {"fused": (8, width), "bias": (width,), "out": (16, 8)}
    layers = [{x: normal(i, *shape, scale=0.3) for x, shape in shapes.items()} for i in range(2)]
    first = (None,) * stacked
    specs = {"fused": P(*first, None, "model"), "out": P(*first, "model")}
    layers = jax.tree.map(lambda *xs: np.stack(xs), *layers) if stacked else layers
    return loss, (layers, normal(9, 2, LENGTH, 8)), (jp.rules(specs), P())


def moved_activations(plan):
    return [
        each
        for each in plan.collectives
        if LENGTH in each.shape and each.kind != "psum" and each.axes == ("model",)
    ]


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("form", ["no loop", "plain", "value_and_grad"])
def test_no_activation_is_rearranged(cut, stacked, form):
    loss, args, specs = model(cut, stacked)
    fn = jax.value_and_grad(loss)
    fn = jp.value_and_grad(loss, microbatches=2) if form == "value_and_grad" else fn
    mesh = AbstractMesh((1 if form == "no loop" else 2, 2), ("pipe", "model"))
    step = jp.parallelize(mesh, in_specs=specs, microbatches=2 if form == "plain" else None)(fn)
    plan = step.plan(*args)
    assert not moved_activations(plan)
    assert all(x.kind == "psum" or x.phase in ("step", "hand-off") for x in plan.collectives)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("cut", "stacked", "sizes"),
    [
        ("split", True, {"pipe": 2, "model": 2}),
        ("slices", False, {"model": 4}),
        ("reshape", True, {"model": 4}),
    ],
)
def test_results_and_gradients_keep_their_order(cut, stacked, sizes):
    loss, args, specs = model(cut, stacked)
    options = {"in_specs": specs, "microbatches": sizes.get("pipe")}
    check(jax.value_and_grad(loss), jp.make_mesh(**sizes), *args, **options)


@pytest.mark.parametrize(
    "extra", [lambda h: h * jnp.arange(48) / 48, lambda h: h + jnp.cumsum(h, -1) / 9]
)
def test_an_op_that_depends_on_the_order(extra):
    loss, args, specs = model("split", True, extra)
    check(jp.value_and_grad(loss, microbatches=2), jp.make_mesh(model=2), *args, in_specs=specs)
