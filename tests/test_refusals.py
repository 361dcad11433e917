"""What can't be done right gets an error that says what to change, and nothing is donated."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import dense, flax_nnx, mlp, mlp_loss, normal, regression
from jax import lax
from jax.experimental import io_callback

import jaxpipe as jp


def refusal(loss_fn=mlp_loss, batch=None, grad=None, wrap=lambda fn: fn, ranks=2, **options):
    """The message with which a step is refused."""
    params = jax.device_put(mlp([8] * 4))
    with pytest.raises(jp.JaxpipeError) as caught:
        fn = wrap(jp.value_and_grad(loss_fn, **{"microbatches": 2} | (grad or {})))
        step = jp.parallelize(jp.make_mesh(pipe=ranks), donate_argnums=0, **options)(
            lambda params, batch: fn(params, batch)
        )
        step(params, regression(8) if batch is None else batch)
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(params))
    return str(caught.value)


def marked_cond(params, batch):
    return lax.cond(batch["x"].sum() > 0, mlp_loss, mlp_loss, params, batch)


def ordered_print(params, batch):
    jax.debug.print("{}", batch["x"], ordered=True)
    return mlp_loss(params, batch)


def with_io(params, batch):
    io_callback(lambda x: None, None, batch["x"])
    return mlp_loss(params, batch)


def over_the_pipe_axis(params, batch):
    double = jax.shard_map(lambda x: 2 * x, in_specs=jax.P("pipe"), out_specs=jax.P("pipe"))
    return mlp_loss(params, batch | {"x": double(batch["x"])})


def closing_rule(params, batch):
    reverse = jax.custom_vjp(lambda x: x)
    reverse.defvjp(lambda x: (x, None), lambda _, g: (-batch["x"].mean() * g,))
    return reverse(mlp_loss(params, batch))


def indexed_layers(params, batch):
    stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), *params)

    def layer(i, x):
        return jnp.tanh(x @ stack["w"][i])

    return lax.fori_loop(0, 3, layer, batch["x"]).sum()


def in_a_scan(fn):
    return lambda params, batch: lax.scan(lambda c, _: (c, fn(params, batch)), 0, length=2)


HERE = "test_refusals.py:"
CASES = {
    "unknown schedule": ({"schedule": "interleave"}, ["'interleave'", "'interleaved'"]),
    "too few devices": ({"ranks": 64}, ["needs 64 devices", "has 8"]),
    "no chunks": ({"chunks": 0}, ["chunks=0"]),
    "too many chunks": ({"chunks": 2}, ["3 segments", "4 chunks", HERE]),
    "wrong counts": ({"cut": [1, 1]}, ["2 segments", "has 3"]),
    "too few counts": ({"cut": [3]}, ["1 counts for 2 chunks"]),
    "unmatched cut": ({"cut": "block"}, ["'block' matches no", "'0/w'"]),
    "broken regex": ({"cut": "("}, ["not a regex"]),
    "crossed pins": ({"cut": {"^0/": 1, "^2/": 0}}, ["No cut satisfies"]),
    "remat": ({"remat": "yes"}, ["remat='yes'"]),
    "zero axis": ({"zero_axis": "data"}, ["zero_axis='data'"]),
    "too few specs": ({"in_specs": (None,)}, ["1 entries", "2 positional"]),
    "other schedule": (
        {"schedule": jp.Schedule([[("F", 0, 0), ("B", 0, 0)]])},
        ["1 ranks", "has 2"],
    ),
    "vector loss": ({"loss_fn": lambda p, b: dense(p[0], b["x"])}, ["scalar", "(4, 8)", HERE]),
    "forgotten aux": ({"loss_fn": lambda p, b: (mlp_loss(p, b), 1)}, ["has_aux=True"]),
    "missing aux": ({"grad": {"has_aux": True}}, ["(loss, aux)"]),
    "no microbatches": ({"grad": {"microbatches": 0}}, ["microbatches=0"]),
    "rows left over": (
        {"grad": {"microbatches": 3}},
        ["batch['x'] has 8", "3 micro", "2 or 4", HERE],
    ),
    "unequal rows": (
        {"batch": {"x": normal(0, 8, 8), "y": normal(0, 6, 8)}},
        ["batch['y'] has 6 rows", "batch['x'] has 8"],
    ),
    "scalar in batch": ({"batch": regression(8) | {"rate": 0.1}}, ["batch['rate'] has no rows"]),
    "string in batch": ({"batch": regression(8) | {"id": "a"}}, ["batch['id'] is a str"]),
    "no such argument": ({"grad": {"rng_argnums": 2}}, ["rng_argnums names argument 2"]),
    "unknown reduction": ({"grad": {"reduce": "median"}}, ["'median'", "mean"]),
    "vector weight": ({"grad": {"weight": lambda batch: batch["x"]}}, ["one scalar"]),
    "integer gradient": ({"grad": {"grad_dtype": "int32"}}, ["grad_dtype"]),
    "mark in a cond": ({"loss_fn": marked_cond}, ["inside cond", "helpers.py:"]),
    "ordered effect": ({"loss_fn": ordered_print}, ["ordered", HERE]),
    "effect under remat": ({"loss_fn": with_io, "remat": True}, ["io_callback", HERE]),
    "pipe axis in a chunk": ({"loss_fn": over_the_pipe_axis}, ["pipe axis", HERE]),
    "rule with a closure": ({"loss_fn": closing_rule}, ["closes over a traced", HERE]),
    "layers by index": ({"loss_fn": indexed_layers}, ["1 segments", "scan over its weights"]),
    "loop in a scan": ({"wrap": in_a_scan}, ["inside scan", HERE]),
}


@pytest.mark.parametrize("case", CASES)
def test_refusal(case):
    options, words = CASES[case]
    message = refusal(**options)
    assert all(word in message for word in words), message


def test_an_integer_parameter():
    with pytest.raises(jp.JaxpipeError, match=r"params\['count'\] is int32"):
        jp.value_and_grad(mlp_loss, microbatches=1)({"count": np.int32(0)}, regression(2))


def test_a_step_under_jit():
    step = jp.parallelize(jp.make_mesh(pipe=1))(jnp.sin)
    with pytest.raises(jp.JaxpipeError, match="under jit"):
        jax.jit(step)(1.0)


def test_the_decorator_without_a_mesh():
    with pytest.raises(jp.JaxpipeError, match="takes a mesh first"):
        jp.parallelize(jnp.sin)


def test_a_change_in_place_that_isnt_returned():
    nnx = flax_nnx()

    def fn(model, x):
        return model(x).sum()

    model, mesh = nnx.BatchNorm(8, rngs=nnx.Rngs(0)), jp.make_mesh(pipe=1)
    with pytest.raises(jp.JaxpipeError, match=r"changes model\.mean.* in place"):
        jp.parallelize(mesh)(fn)(model, normal(0, 4, 8))
    _, updated = jp.parallelize(mesh)(lambda model, x: (fn(model, x), model))(
        model, normal(0, 4, 8)
    )
    assert updated.mean[...].any() and not model.mean[...].any()


def test_a_large_array_that_the_step_closes_over_gets_a_warning():
    table = np.ones((1024, 256), "float32")
    with pytest.warns(jp.JaxpipeWarning, match=r"closes over .* \(1024, 256\)"):
        jp.parallelize(jp.make_mesh(pipe=1))(lambda x: x @ table).lower(normal(0, 1024))


@pytest.mark.parametrize("in_cond", [False, True])
def test_no_branch_for_this_platform(in_cond):
    def elsewhere(x):
        return lax.platform_dependent(x, tpu=jnp.cos, rocm=jnp.sin)

    def fn(x):
        return lax.cond(x[0] > 0, elsewhere, jnp.tanh, x) if in_cond else elsewhere(x)

    with pytest.raises(jp.JaxpipeError, match=r"(?s)no branch for .*test_refusals.py"):
        jp.parallelize(jp.make_mesh(data=1))(fn)(np.ones(2))
